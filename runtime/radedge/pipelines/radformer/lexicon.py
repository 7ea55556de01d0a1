"""The radiological terms that a bundle gives its visual words. docs/methods.md describes them."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from radedge.bundle import Bundle, Manifest
from radedge.bundle.manifest import FILE_NAME, field
from radedge.core.results import RANKINGS
from radedge.errors import BundleError

KEY = "lexicon"  # In the manifest's settings.


@dataclass(frozen=True)
class Lexicon:
    rank: str
    """The ranking that chose the words."""
    epsilon: float
    terms: Mapping[str, Sequence[int]]
    """Each term's words: the paper's R."""

    @classmethod
    def of(cls, bundle: Bundle) -> Lexicon | None:
        if KEY not in bundle.manifest.settings:
            return None
        width = word_count(bundle)
        try:
            stored = field(bundle.manifest.settings, KEY, dict)
            rank, terms = field(stored, "rank", str), field(stored, "terms", dict)
            epsilon = stored.get("epsilon")
            if rank not in RANKINGS:
                raise ValueError(f"there is no ranking {rank!r:.40}")
            if not isinstance(epsilon, int | float) or not 0 <= epsilon < 1:
                raise ValueError(f"its epsilon is {epsilon!r:.40}, not from 0 to below 1")
            for term in terms:
                if not is_term(term):
                    raise ValueError(f"the term {term!r:.40} is blank or has control characters")
                if not all(type(word) is int and 0 <= word < width for word in field(terms, term, list)):
                    raise ValueError(f"the words of {term!r:.40} are not all ids from 0 to {width - 1}")
        except ValueError as error:
            raise BundleError(
                f"{bundle.path / FILE_NAME}: the lexicon is damaged: {error}. "
                "Make it again with `radedge lexicon --force`, or drop it with `radedge lexicon --remove`."
            ) from None
        return cls(rank, epsilon, terms)

    def claims(self) -> dict[int, list[str]]:
        """Each word's terms, in alphabetical order: the paper's M, with no term overwriting another."""
        claims: dict[int, list[str]] = {}
        for term in sorted(self.terms, key=str.casefold):
            for word in set(self.terms[term]):
                claims.setdefault(word, []).append(term)
        return dict(sorted(claims.items()))

    def names(self) -> dict[int, str]:
        """What results call each word."""
        return {word: " / ".join(terms) for word, terms in self.claims().items()}


def is_term(text: str) -> bool:
    return bool(text.strip()) and not any(unicodedata.category(each) in ("Cc", "Cs") for each in text)


def word_count(bundle: Bundle) -> int:
    """Of a bundle that ``Settings.of`` has accepted."""
    return bundle.manifest.graphs["local"].outputs["local_pooled"][0]


def with_lexicon(manifest: Manifest, lexicon: Lexicon | None) -> Manifest:
    """With none, the manifest is as it was built, and so is its hash."""
    settings = {key: value for key, value in manifest.settings.items() if key != KEY}
    return replace(manifest, settings=settings | ({KEY: asdict(lexicon)} if lexicon else {}))
