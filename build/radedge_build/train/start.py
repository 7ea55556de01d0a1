"""Starting from a user's checkpoint, which may have had other classes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from radedge.bundle.folder import sha256_of
from radedge.core.classes import class_index
from radedge_build.checkpoint import STARTED_FROM, Checkpoint, as_text
from radedge_build.train.presets import ProtoPNetRecipe, RadFormerRecipe

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)
R = TypeVar("R", RadFormerRecipe, ProtoPNetRecipe)

_GENTLER = 5  # A rate that suits random layers would undo trained ones.


@dataclass(frozen=True)
class Start(Generic[M]):
    model: M
    checkpoint: Checkpoint
    classes: tuple[str, ...]
    """The checkpoint's own. Empty if it does not say, and they cannot be the usual ones."""
    prototype_classes: tuple[int, ...] = ()

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.checkpoint.path)

    @property
    def options(self) -> dict[str, Any]:
        """What a training folder records, so that it resumes only from the same weights."""
        return {"weights": str(self.checkpoint.path), "weights_sha256": self.sha256}

    @property
    def metadata(self) -> dict[str, str]:
        """For the new checkpoint, and so for its bundle."""
        own = f"{self.checkpoint.path.name} (sha256 {self.sha256})"
        earlier = self.checkpoint.recorded(STARTED_FROM, as_text)
        return {STARTED_FROM: f"{own}, from {earlier}" if earlier else own}

    def rows(self, classes: Sequence[str]) -> dict[int, int]:
        """For each of ``classes`` that the checkpoint has too, its number there."""
        found = ((new, class_index(self.classes, name)) for new, name in enumerate(classes))
        return {new: old for new, old in found if old is not None}

    def announce(self, classes: Sequence[str]) -> None:
        for line in self.checkpoint.notes.lines():
            log.info("%s", line)
        new = [name for number, name in enumerate(classes) if number not in self.rows(classes)]
        fresh = f", but for the classes that it lacks: {', '.join(new)}" if new else ""
        log.info("All weights start from %s%s.", self.checkpoint.path, fresh)

    def load_into(self, model: nn.Module, by_class: Sequence[str], classes: Sequence[str]) -> None:
        """``by_class`` names the layers that have a row for each class. A new class's row stays as it is."""
        state: dict[str, Tensor] = model.state_dict()
        for key, given in self.model.state_dict().items():
            if key.rpartition(".")[0] not in by_class:
                state[key].copy_(given)
                continue
            for new, old in self.rows(classes).items():
                state[key][new] = given[old]


def fine_tuning(recipe: R, rate: float | None) -> R:
    """``rate`` is the user's, if one was given."""
    return replace(recipe, imagenet="as in --weights", rate=rate or recipe.rate / _GENTLER)
