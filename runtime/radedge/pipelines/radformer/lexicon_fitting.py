"""The paper's Algorithm 1, and its section 5.3. Nothing here depends on the order of the images."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb
from pathlib import Path
from typing import NamedTuple

from radedge.core.results import Ranking
from radedge.errors import UsageError
from radedge.pipelines.radformer.lexicon import is_term
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers.files import read_frames
from radedge.readers.labels import PATH, image_of, split_of
from radedge.readers.tables import read_table

TOP, FREQUENT = 10, 0.25  # The paper's appendix D lists words in the top 10 of a quarter of the images.
_CHANCE = 0.05

Terms = frozenset[str]
Words = frozenset[int]


@dataclass(frozen=True)
class Observation:
    """What a reader and the model each saw in one image."""

    terms: Terms
    label: str
    """The predicted class."""
    leading: Words
    top: Words
    held_out: bool = False

    @classmethod
    def of(cls, terms: Terms, label: str, ranking: Ranking, epsilon: float) -> Observation:
        """``ranking`` has every word. ``epsilon`` is a fraction of the best weight."""
        # A word with no weight for the class is no evidence, and dead words all tie at zero.
        ids, weights = ranking.ids[ranking.weights > 0], ranking.weights[ranking.weights > 0]
        leading = ids[weights >= (1 - epsilon) * weights.max(initial=0)]
        return cls(terms, label, frozenset(leading.tolist()), frozenset(ids[:TOP].tolist()))


class Evidence(NamedTuple):
    """How often a word is among the top ten of held-out images that have a term, and of the others."""

    hits: int
    images: int
    false_hits: int
    others: int

    @classmethod
    def of(cls, word: int, term: str, held_out: Sequence[Observation]) -> Evidence:
        with_term, without = ([word in o.top for o in held_out if (term in o.terms) == has] for has in (1, 0))
        return cls(sum(with_term), len(with_term), sum(without), len(without))

    @property
    def holds(self) -> bool:
        """Most images that show the word have the term, and not by chance: Fisher's exact test, one-sided."""
        shown = self.hits + self.false_hits
        ways = sum(comb(self.images, n) * comb(self.others, shown - n) for n in range(self.hits, shown + 1))
        return self.hits > self.false_hits and ways / comb(self.images + self.others, shown) < _CHANCE


def map_terms(observations: Iterable[Observation]) -> dict[str, Words]:
    """The words of each term that can be separated from the others. They may be none."""
    seen: dict[Terms, Words] = defaultdict(frozenset)  # The paper's S.
    for observation in observations:
        seen[observation.terms] |= observation.leading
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


def unmatched(
    observations: Sequence[Observation], label: str, named: Collection[int]
) -> list[tuple[int, float]]:
    """Frequent words with no term, each with its share of the images predicted as ``label``. Most first."""
    tops = [observation.top for observation in observations if observation.label == label]
    counts = Counter(word for top in tops for word in top if word not in named)
    shares = [(word, count / len(tops)) for word, count in counts.items() if count >= FREQUENT * len(tops)]
    return sorted(shares, key=lambda pair: (-pair[1], pair[0]))


TERMS = "terms|term|lexicons|lexicon"

_NO_TERM = ("", "-", "n/a", "na", "none")
# With the Arabic and East Asian commas and semicolons.
_SEPARATORS = re.compile(r"[;,|\r\n\u060c\u061b\u3001\uff0c\uff1b]")


@dataclass(frozen=True)
class AnnotatedImage:
    path: Path
    where: str
    """For messages: the table, and the image's first line in it."""
    terms: Terms
    held_out: bool = False
    """Whether it tests the mapping, and has no part in making it."""

    def look(self, model: RadFormerModel, epsilon: float) -> Observation:
        """A clip counts once, by the frame that decides it. Raises ``InputError``."""
        result = model(read_frames(self.path))
        seen = Observation.of(self.terms, result.label, result.rankings[result.rank], epsilon)
        return replace(seen, held_out=self.held_out)


def read_annotated(table: Path, images: Path | None = None) -> list[AnnotatedImage]:
    """Each image once, with the terms of all its rows. A term has its commonest spelling."""
    first: dict[str, tuple[Path, str]] = {}
    keys: dict[str, set[str]] = defaultdict(set)
    held_out: set[str] = set()
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read_table(table, (PATH, TERMS), ("split",)):
        path = image_of(row, images)
        first.setdefault(image := os.path.realpath(path), (path, row.where))
        if split_of(row) in ("val", "test"):
            held_out.add(image)
        for part in _SEPARATORS.split(unicodedata.normalize("NFC", row[TERMS])):
            if (term := " ".join(part.split())).casefold() not in _NO_TERM:
                if not is_term(term):
                    raise row.error(TERMS, "it has a control character. Type it again.")
                keys[image].add(key := term.replace(" ", "").casefold())
                spellings[key][term] += 1
    if not spellings:
        raise UsageError(f"{table}: no image has a term. Fill in the terms column.")
    names = {key: max((n, term) for term, n in counts.items())[1] for key, counts in spellings.items()}
    return [
        AnnotatedImage(*first[image], frozenset(names[key] for key in keys[image]), image in held_out)
        for image in first
    ]
