"""The paper's Algorithm 1, and its section 5.3. Nothing here depends on the order of the images."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from radedge.results import Ranking

TOP, FREQUENT = 10, 0.25  # The paper's appendix D lists words in the top 10 of a quarter of the images.

Terms = frozenset[str]
Words = frozenset[int]


@dataclass(frozen=True)
class Sighting:
    """What a reader and the model each saw in one image."""

    terms: Terms
    label: str
    """The predicted class."""
    leading: Words
    top: Words

    @classmethod
    def of(cls, terms: Terms, label: str, ranking: Ranking, epsilon: float) -> Sighting:
        """``ranking`` has every word. ``epsilon`` is a fraction of the best weight."""
        # A word with no weight for the class is no evidence, and dead words all tie at zero.
        ids, weights = ranking.ids[ranking.weights > 0], ranking.weights[ranking.weights > 0]
        leading = ids[weights >= (1 - epsilon) * weights.max(initial=0)]
        return cls(terms, label, frozenset(leading.tolist()), frozenset(ids[:TOP].tolist()))


def map_terms(sightings: Iterable[Sighting]) -> dict[str, Words]:
    """The words of each term that can be separated from the others. They may be none."""
    seen: dict[Terms, Words] = defaultdict(frozenset)  # The paper's S.
    for sighting in sightings:
        seen[sighting.terms] |= sighting.leading
    solved: dict[str, Words] = {}
    while True:
        # Each round reads only the rounds before it, so no term gains by coming first.
        known = {**seen, **{frozenset([term]): words for term, words in solved.items()}}
        found = {}
        for term in frozenset().union(*seen) - solved.keys():
            if (words := _separate(term, seen, known)) is not None:
                found[term] = words
        if not found:
            return dict(sorted(solved.items()))
        solved |= found


def _separate(term: str, seen: Mapping[Terms, Words], known: Mapping[Terms, Words]) -> Words | None:
    if (alone := frozenset([term])) in seen:
        return seen[alone]
    remainders = []
    for terms in (terms for terms in seen if term in terms):
        others = [group for group in known if term not in group and group & terms]
        if terms.difference(*others) == alone:
            remainders.append(seen[terms].difference(*(known[group] for group in others)))
    return frozenset().union(*remainders) if remainders else None


def unmatched(sightings: Sequence[Sighting], label: str, named: Collection[int]) -> list[tuple[int, float]]:
    """Frequent words with no term, each with its share of the images predicted as ``label``. Most first."""
    tops = [sighting.top for sighting in sightings if sighting.label == label]
    counts = Counter(word for top in tops for word in top if word not in named)
    shares = [(word, count / len(tops)) for word, count in counts.items() if count >= FREQUENT * len(tops)]
    return sorted(shares, key=lambda pair: (-pair[1], pair[0]))
