"""Which layers to give back their precision when the gate fails."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache

from radedge_calibration.drafts import Plan
from radedge_calibration.stage import Stage

Layer = tuple[str, str]  # Its stage, and its name.

# Each step leaves this share of the error's power, and gives up at least this share of the work.
# Few, large steps matter: each looks at the gate's cases again, and enough looks would pass by luck.
_LEFT, _LEAST_STEP = 0.4, 0.05
_WORTHWHILE = 0.1  # The least share of the work in the lower precision that is still a gain.
_BLAMELESS = 0.01  # A stage with less of the blame is not examined layer by layer.


class Fallback:
    """``runs`` counts each stage's runs on the calibration cases. ``drift`` measures a plan on those."""

    def __init__(
        self,
        stages: Mapping[str, Stage],
        runs: Mapping[str, int],
        drift: Callable[[Plan], Mapping[str, float]],
    ) -> None:
        self._stages = stages
        self._drift_of = cache(lambda name: drift({name: stages[name].layers}))
        work = {(name, layer): runs[name] * n for name in stages for layer, n in stages[name].work.items()}
        total = sum(work.values()) or 1.0
        self._work = {layer: n / total for layer, n in work.items()}

    def share(self, plan: Plan) -> float:
        """Of the pipeline's multiplications, those in the lower precision."""
        return sum(self._work[layer] for layer in _layers(plan))

    def after(self, plan: Plan, symptoms: Collection[str]) -> Plan | None:
        """The plan to try next, or None if nothing is left to gain. ``symptoms`` name kinds of drift."""
        harm = dict.fromkeys(_layers(plan), 0.0)
        for symptom in sorted(symptoms):
            for layer, share in self._blame(plan, symptom).items():
                harm[layer] += share
        left, freed, goal = sum(harm.values()), 0.0, _LEFT * sum(harm.values())
        kept = set(harm)
        for layer in sorted(harm, key=lambda layer: -harm[layer] / (self._work[layer] + 1e-9)):
            if left <= goal and freed >= _LEAST_STEP:
                break
            kept.remove(layer)
            left, freed = left - harm[layer], freed + self._work[layer]
        result = {name: [layer for layer in layers if (name, layer) in kept] for name, layers in plan.items()}
        for name, stage in self._stages.items():  # A remnant would cost a file, and gain nothing.
            if sum(stage.work[layer] for layer in result[name]) < _WORTHWHILE * sum(stage.work.values()):
                result[name] = []
        return result if self.share(result) >= _WORTHWHILE else None

    def _blame(self, plan: Plan, symptom: str) -> dict[Layer, float]:
        """Each layer's share of one kind of drift: its stage's, end to end, by its own within the stage."""
        drifts = {name: self._drift_of(name)[symptom] for name, layers in plan.items() if layers}
        if not any(drifts.values()):  # The calibration cases do not show it.
            drifts = dict.fromkeys(drifts, 1.0)
        harm: dict[Layer, float] = {}
        for name in sorted(drifts, key=lambda name: -drifts[name]):
            if drifts[name] > _BLAMELESS * sum(harm.values()):
                sensitivity = self._stages[name].sensitivity
                harm |= {(name, layer): drifts[name] * sensitivity[layer] for layer in plan[name]}
        total = sum(harm.values()) or 1.0
        return {layer: value / total for layer, value in harm.items()}


def _layers(plan: Plan) -> list[Layer]:
    return [(name, layer) for name, layers in plan.items() for layer in layers]
