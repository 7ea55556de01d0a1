"""A table of images and their terms, and what the model sees in each."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from radedge.errors import BlankFrameError, InputError, UsageError
from radedge.labels import PATH, image_of
from radedge.radformer.lexicon import is_term
from radedge.radformer.lexicon_mapping import Sighting, Terms
from radedge.radformer.model import RadFormerModel
from radedge.readers import Found
from radedge.results import Classification
from radedge.tables import read_table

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

    def look(self, model: RadFormerModel, epsilon: float) -> Sighting:
        """A cine counts once, by the frame that ``classify`` draws. Raises ``InputError``."""
        result = max(self._verdicts(model), key=lambda each: each.suspicion, default=None)
        if result is None:
            raise BlankFrameError(f"{self.path}: it is blank, so it has no words. Check the export.")
        return Sighting.of(self.terms, result.label, result.rankings[result.rank], epsilon)

    def _verdicts(self, model: RadFormerModel) -> Iterator[Classification]:
        with closing(model.stream(Found(self.path, named=True).read())) as results:
            for result in results:
                if isinstance(result, Classification):
                    yield result
                elif result.status == "failed":
                    raise InputError(result.reason)


def read_annotated(table: Path, images: Path | None = None) -> list[AnnotatedImage]:
    """Each image once, with the terms of all its rows. A term has its commonest spelling."""
    first: dict[str, tuple[Path, str]] = {}
    keys: dict[str, set[str]] = defaultdict(set)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read_table(table, (PATH, TERMS)):
        path = image_of(row, images)
        first.setdefault(image := os.path.realpath(path), (path, row.where))
        for part in _SEPARATORS.split(unicodedata.normalize("NFC", row[TERMS])):
            if (term := " ".join(part.split())).casefold() not in _NO_TERM:
                if not is_term(term):
                    raise row.error(TERMS, "it has a control character. Type it again.")
                keys[image].add(key := term.replace(" ", "").casefold())
                spellings[key][term] += 1
    if not spellings:
        raise UsageError(f"{table}: no image has a term. Fill in the terms column.")
    names = {key: max((n, term) for term, n in counts.items())[1] for key, counts in spellings.items()}
    return [AnnotatedImage(*first[image], frozenset(names[key] for key in keys[image])) for image in first]
