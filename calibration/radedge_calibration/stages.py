"""A bundle's graphs under calibration: their inputs, their layers' cost and harm, and which to raise."""

from __future__ import annotations

import heapq
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx

from radedge.bundle import GraphFile
from radedge.bundle.answers import KnownAnswers, Tensors, compare
from radedge.bundle.manifest import Signature
from radedge.engines.graphs import Index, halvable, layer_of, to_half, widened
from radedge_calibration.activations import METHODS
from radedge_calibration.graphs import OrtRunner, stored_in_half, with_outputs
from radedge_calibration.headroom import near_overflow, peaks_of
from radedge_calibration.int8 import Quantiser, quantisable
from radedge_calibration.measures import relative_error

log = logging.getLogger(__name__)

# Measured on a CPU: reading a weight from memory takes as long as this many multiplications.
_READ = 15
# The multiplications that measuring one error may take. It runs from 2 to 16 samples.
_BUDGET = 5e10
# And that the pass for INT8's ranges and rounding may take, unless that leaves too few samples.
_STATISTICS, _LEAST_SAMPLES = 8e11, 12

MAX_SAMPLES, MAX_BYTES = 128, 256 << 20  # For each stage.

Plan = Mapping[str, Collection[str]]  # By stage, the layers that have the lower precision.
Layer = tuple[str, str]  # Its stage, and its name.

# Each step leaves this share of the squared error, and raises at least this share of the work. The steps
# are large, because each runs calibration's cases again.
_LEFT, _LEAST_STEP = 0.4, 0.05
_WORTHWHILE = 0.1  # The least share of the work in the lower precision that is still a gain.
_BLAMELESS = 0.01  # A stage with less of the blame is not examined layer by layer.


class Sampler:
    """An observer for a model with a batch of one. Keeps a weighted random sample of each graph's inputs."""

    def __init__(self, graphs: Mapping[str, Signature], weight: Callable[[str, Tensors], float]) -> None:
        self._graphs, self._weight = graphs, weight
        self._random = np.random.default_rng(0)
        self._kept: dict[str, list[tuple[float, int, Tensors]]] = {name: [] for name in graphs}
        self.runs: Counter[str] = Counter()

    def __call__(self, buffers: Tensors) -> None:
        for name, graph in self._graphs.items():
            if buffers.keys() >= graph.tensors.keys():
                self.runs[name] += 1
                priority = self._random.random() ** (1 / self._weight(name, buffers))
                inputs, kept = {key: buffers[key].copy() for key in graph.inputs}, self._kept[name]
                heapq.heappush(kept, (priority, self.runs[name], inputs))
                while len(kept) > MAX_SAMPLES or (len(kept) > 1 and _size(kept) > MAX_BYTES):
                    heapq.heappop(kept)

    def of(self, name: str) -> list[Tensors]:
        """In an order whose every beginning is a fair sample too."""
        return [inputs for *_, inputs in sorted(self._kept[name], reverse=True)]


class Stage:
    def __init__(
        self,
        graph: GraphFile,
        precision: str,
        samples: Sequence[Tensors],
        narrow: bool = False,
        *,
        lower: bool = True,
        bf16: bool = False,
    ) -> None:
        """``bf16`` is for a variant that is judged with its raised layers in BF16. No other may run so."""
        self._bf16 = bf16 and precision == "int8"
        self.name, self._precision, self._samples = graph.name, precision, samples
        self._answers, self.metric = KnownAnswers.load(graph), graph.metric
        model = onnx.load(graph.path, load_external_data=False)
        self._was_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
        self._model = widened(model)
        self._index = index = Index(self._model)
        lowerable = quantisable(index) if precision == "int8" else halvable(index, precision)
        self.layers = list(dict.fromkeys(map(layer_of, lowerable))) if samples and lower else []
        """Those that may have the lower precision, in order."""
        # INT8 has few layers in FP16, and the gate measures those again.
        measured = samples[: None if precision == "fp16" else _LEAST_SAMPLES] if narrow else ()
        self.near_overflow = near_overflow(index, peaks_of(self._model, measured) if measured else {})
        """Those whose activations come too near FP16's limit, if a GPU would ``narrow`` them."""
        self.method: str | None = None
        self._quantiser: Quantiser | None = None

    @cached_property
    def work(self) -> dict[str, float]:
        """Multiplications by layer, for every layer that has weights."""
        stored = self._index.stored
        nodes = [n for n in self._index.nodes if n.op_type in ("Conv", "MatMul") and n.input[1] in stored]
        if not self._samples:
            return dict.fromkeys(map(layer_of, nodes), 0.0)
        found = OrtRunner(with_outputs(self._model, [node.output[0] for node in nodes]))(self._samples[0])
        work: Counter[str] = Counter()
        for node in nodes:
            shape = stored[node.input[1]].dims
            uses = found[node.output[0]].size // shape[0] if node.op_type == "Conv" else _READ
            work[layer_of(node)] += uses * math.prod(shape)
        return dict(work)

    def calibrate(self, method: str) -> None:
        """Finds the ranges and the rounding for INT8."""
        if self._precision != "int8" or not self.layers:
            return
        count = max(int(_STATISTICS / sum(self.work.values())), _LEAST_SAMPLES)
        samples, method = self._samples[:count], METHODS[0] if method == "auto" else method
        log.info("Calibrating %s on %d inputs", self.name, len(samples))
        self._quantiser = Quantiser(self._model, samples, method)
        self.method = method if self._quantiser.ranges else None

    def lowered(self, layers: Collection[str]) -> onnx.ModelProto:
        if self._precision == "int8":
            model = self._quantiser(layers) if self._quantiser else self._model
        else:
            model = to_half(self._model, self._precision, layers)
        return stored_in_half(model) if self._was_half else model

    def with_bf16(self, model: onnx.ModelProto, layers: Collection[str]) -> onnx.ModelProto | None:
        """A lowered graph as a CPU with BF16 runs it, if that differs."""
        convs = {layer_of(node) for node in self._index.nodes if node.op_type == "Conv"}
        raised = convs.intersection(self.layers).difference(layers)
        if not (self._bf16 and raised):
            return None
        return to_half(widened(deepcopy(model)), "bf16", raised)

    def shares_file(self, layers: Collection[str]) -> bool:
        """Whether FP32's file, narrowed on loading, can serve for these layers, with FP32's known answers."""
        if not (self._precision == "fp16" and self._was_half and set(layers) == set(self.layers)):
            return False
        inputs, run = self._answers.inputs, OrtRunner.of(to_half(self._model, "fp16"))
        return not compare(
            KnownAnswers.record(inputs, run(inputs)).outputs, self._answers.outputs, "fp16", self.metric
        )

    def describe(self, lowered: Collection[str]) -> dict[str, Any]:
        """For the manifest."""
        return {
            "method": self.method,
            "layers": len(self.work),
            "share": sum(self.work[layer] for layer in lowered) / (sum(self.work.values()) or 1.0),
            "raised": [layer for layer in self.layers if layer not in lowered],
            "always_float": [layer for layer in self.work if layer not in self.layers],
            "bf16": self._bf16,
            "near_overflow": bool(self.near_overflow),
        }

    @cached_property
    def sensitivity(self) -> dict[str, float]:
        """Each layer's share of the squared error that the layers cause when lowered one at a time."""
        log.info("Measuring how sensitive each of the %d layers of %s is", len(self.layers), self.name)
        errors = {layer: min(self._error(self.lowered([layer])), 1e6) for layer in self.layers}
        total = sum(errors.values()) or 1.0
        return {layer: error / total for layer, error in errors.items()}

    @cached_property
    def _expected(self) -> list[Tensors]:
        count = int(np.clip(_BUDGET / sum(self.work.values()), 2, 16))
        return list(map(OrtRunner.of(self._model), self._samples[:count]))

    def _error(self, model: onnx.ModelProto) -> float:
        run = OrtRunner.of(model)
        if self._precision == "fp16" and not all(
            np.isfinite(x).all() for x in run(self._answers.inputs).values()
        ):
            return math.inf
        with np.errstate(all="ignore"):
            errors = [
                relative_error(run(inputs), expected)
                for inputs, expected in zip(self._samples, self._expected, strict=False)
            ]
        return float(np.nan_to_num(np.mean(errors), nan=math.inf))


class Fallback:
    """Chooses the layers to raise to FP32 when a draft strays too far.

    ``runs`` counts each stage's runs on the calibration cases. ``drift`` measures a plan on those.
    """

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
        kept, raised = set(harm), set()
        for layer in sorted(harm, key=lambda layer: -harm[layer] / (self._work[layer] + 1e-9)):
            # A small stage cannot make up the least step, and no other stage or harmless layer pays.
            if left <= goal and (freed >= _LEAST_STEP or layer[0] not in raised or not harm[layer]):
                continue
            raised.add(layer[0])
            kept.remove(layer)
            left, freed = left - harm[layer], freed + self._work[layer]
        result = {name: [layer for layer in layers if (name, layer) in kept] for name, layers in plan.items()}
        for name, stage in self._stages.items():  # So few layers would cost a file, and gain nothing.
            if sum(stage.work[layer] for layer in result[name]) < _WORTHWHILE * sum(stage.work.values()):
                result[name] = []
        return result if self.share(result) >= _WORTHWHILE else None

    def _blame(self, plan: Plan, symptom: str) -> dict[Layer, float]:
        """Each layer's share of one kind of drift: its stage's share, times its own within the stage."""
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


def _size(kept: list[tuple[float, int, Tensors]]) -> int:
    return sum(value.nbytes for *_, inputs in kept for value in inputs.values())


def _layers(plan: Plan) -> list[Layer]:
    return [(name, layer) for name, layers in plan.items() for layer in layers]
