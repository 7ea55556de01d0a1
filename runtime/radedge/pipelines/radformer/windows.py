"""Runs a frame's windows as its verdict comes to need them: in the variant, and in FP32 for a second look."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from radedge.bundle.manifest import STAGE_MEANS, Variant
from radedge.core.classes import Floats
from radedge.core.geometry import Window
from radedge.core.results import Doubt, Provenance
from radedge.errors import NonFiniteError
from radedge.execution.host import HostRunner
from radedge.execution.sequence import Outputs, Runner
from radedge.execution.stream import run_many
from radedge.pipelines.domain import NEAR_THE_LIMIT
from radedge.pipelines.radformer.layout import Pane
from radedge.pipelines.radformer.settings import GLOBAL

_CHECKED = ("heat_map", "logits", "attention", "word_weights", "word_maps", STAGE_MEANS)


class Margins(NamedTuple):
    """How far a variant may move what decisions are made from. Any decision that is nearer goes to FP32."""

    logits: float
    """The log odds of a class, by the fusion head."""
    scout: float
    """The same by the global head, which says whether a side window is worth a look."""
    distance: float
    """From the reference, near its limit of 1."""

    @classmethod
    def of(cls, variant: Variant) -> Margins | None:
        """None if it takes no second look."""
        if not (margin := variant.margins.get("logits", variant.second_look)):
            return None
        defaults = cls(margin, margin, NEAR_THE_LIMIT)._asdict()
        return cls(*(variant.margins.get(name, default) for name, default in defaults.items()))


class Answer(NamedTuple):
    """The whole model's outputs for one window, all finite."""

    pane: Pane
    window: Window
    outputs: Outputs
    second_look: Doubt | None = None


class Windows:
    """Of one frame. ``known`` has the outputs that a batch has already given.

    ``runner`` gives a precision's runner for single windows.
    """

    def __init__(
        self,
        known: Mapping[Window, Outputs],
        runner: Callable[[str], Runner],
        origin: Provenance,
        margins: Margins | None,
    ) -> None:
        self._known, self._runner, self._origin, self.margins = known, runner, origin, margins
        self.doubts: list[Doubt] = []
        """Why second looks were taken."""

    def answer(
        self, pane: Pane, window: Window, wanted: Callable[[Floats], bool] | None = None
    ) -> Answer | None:
        """None if it is blank, or is not ``wanted`` by the global head's logits."""
        outputs = self._known.get(window)
        if outputs is None:
            runner = self._runner(self._origin.precision)
            part = partial(runner.sequence.run_if, wanted) if wanted else None
            assert isinstance(runner, HostRunner)  # A GPU has run every window.
            outputs = next(iter(runner.run([pane.picture(window)], part)), None)
        elif wanted and not wanted(outputs["logits"][GLOBAL]):
            return None
        if outputs is None or outputs["blank"][0]:
            return None
        answer = Answer(pane, window, outputs)
        if self.margins and _not_finite(outputs):
            return self.again(answer, "overflow")
        return answer if self.margins else _finite(answer, self._origin)

    def again(self, answer: Answer, doubt: Doubt) -> Answer:
        """FP32's answer for the same window."""
        if answer.second_look:
            return answer
        self.doubts.append(doubt)
        (outputs,) = run_many(self._runner("fp32"), [answer.pane.picture(answer.window)])
        answer = answer._replace(outputs=outputs, second_look=doubt)
        return _finite(answer, replace(self._origin, precision="fp32"))


def _finite(answer: Answer, origin: Provenance) -> Answer:
    if name := _not_finite(answer.outputs):
        raise NonFiniteError(origin.overflow(f"{name} is not finite"))
    return answer


def _not_finite(outputs: Outputs) -> str | None:
    # Several times quicker than all().
    return next(
        (name for name in _CHECKED if name in outputs and 0 in np.isfinite(outputs[name]).tobytes()), None
    )
