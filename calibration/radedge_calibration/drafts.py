"""Variants under trial. Each is a real bundle in a scratch folder, so the gate runs what would ship."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors, error_of, probes_of
from radedge.bundle.folder import sha256_of
from radedge.bundle.manifest import Variant
from radedge.errors import RadedgeError
from radedge_calibration.lint import lint
from radedge_calibration.reference import ReferenceRunner
from radedge_calibration.stage import Stage

Plan = Mapping[str, Collection[str]]  # By stage, the layers that have the lower precision.

# One value that rounds the other way tips others, until two right engines differ about as much as
# either does from FP32. Shaking the input by less than a step shows how much that is.
_SHAKE, _SHAKES, _MARGIN = 2.0**-9, 8, 3.0


class Drafts:
    def __init__(self, bundle: Bundle, precision: str, stages: Mapping[str, Stage], folder: Path) -> None:
        self._bundle, self._precision, self._stages, self._folder = bundle, precision, stages, folder
        self._files = dict(bundle.manifest.files)
        self._written: dict[tuple[str, frozenset[str]], tuple[str, dict[str, str]]] = {}
        link_files(bundle, folder)

    def bundle(
        self, plan: Plan, calibration: Mapping[str, Any] | None = None, second_look: float | None = None
    ) -> Bundle:
        manifest = self._bundle.manifest
        reference = manifest.variants["fp32"].graphs
        graphs, answers = dict(reference), dict[str, str]()
        for name, layers in plan.items():
            if layers:
                if (key := (name, frozenset(layers))) not in self._written:
                    stage = self._stages[name]
                    shared = stage.shares_file(layers)
                    self._written[key] = (
                        (graphs[name], {}) if shared else self._write(name, stage.lowered(layers))
                    )
                graphs[name], own = self._written[key]
                answers |= own
        narrowed = tuple(name for name in plan if plan[name] and graphs[name] == reference[name])
        # Even a draft must say where a GPU may not use FP16.
        stages = {name: {"near_overflow": bool(each.near_overflow)} for name, each in self._stages.items()}
        record = calibration or {"stages": stages}
        variant = Variant("passed", graphs, answers, record, narrowed=narrowed, second_look=second_look)
        return Bundle(self._folder, manifest.with_variant(self._precision, variant, dict(self._files)))

    def _write(self, name: str, model: onnx.ModelProto) -> tuple[str, dict[str, str]]:
        if faults := lint(model):
            raise RadedgeError(
                f"The {self._precision} graph of {name} is unsound: {faults[0]}. Please report this."
            )
        place, signature = f"draft-{len(self._written)}", self._bundle.manifest.graphs[name]
        (self._folder / place).mkdir()
        (self._folder / (graph := f"{place}/{name}.onnx")).write_bytes(model.SerializeToString())
        run, own = ReferenceRunner.of(model), {}
        for file in self._bundle.manifest.files:  # A detector has answers for several sizes.
            if file == signature.answers or file.startswith(f"answers/{name}-"):
                inputs = probes_of(self._bundle.file(file), signature.inputs)
                own[file] = f"{place}/{Path(file).name}"
                answers_of(run, inputs).save_own(self._folder / own[file])
        self._files |= {file: sha256_of(self._folder / file) for file in (graph, *own.values())}
        return graph, own


def link_files(bundle: Bundle, folder: Path) -> None:
    for name in bundle.manifest.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to((bundle.path / name).resolve())


def answers_of(run: ReferenceRunner, inputs: Tensors) -> KnownAnswers:
    answers, random = KnownAnswers.record(inputs, run(inputs)), np.random.default_rng(0)
    noise = dict.fromkeys(answers.outputs, 0.0)
    for _ in range(_SHAKES):
        shaken = {
            key: x * (1 + _SHAKE * random.standard_normal(x.shape, np.float32)) for key, x in inputs.items()
        }
        with np.errstate(all="ignore"):
            for name, value in KnownAnswers.record(shaken, run(shaken)).outputs.items():
                noise[name] = max(noise[name], _MARGIN * error_of(name, value, answers.outputs[name]))
    return replace(answers, noise=noise)
