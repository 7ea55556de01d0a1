"""Variants under trial, and storing the one that is kept.

Each draft is a real bundle in a scratch folder, so the gate runs what would ship.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors, error_of, probes_of
from radedge.bundle.folder import Metric, sha256_of
from radedge.bundle.manifest import Variant
from radedge.bundle.rewrite import rewrite
from radedge.errors import RadedgeError
from radedge.pipelines.dbt.settings import REGION
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.lint import lint
from radedge_calibration.measures import Margins
from radedge_calibration.report import Sheet
from radedge_calibration.stages import Plan, Stage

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
        self, plan: Plan, calibration: Mapping[str, Any] | None = None, margins: Margins | None = None
    ) -> Bundle:
        manifest = self._bundle.manifest
        reference = manifest.variants["fp32"].graphs
        graphs, answers = dict(reference), dict[str, str]()
        for name, layers in plan.items():
            if layers:
                if (key := (name, frozenset(layers))) not in self._written:
                    stage = self._stages[name]
                    shared = stage.shares_file(layers)
                    self._written[key] = (graphs[name], {}) if shared else self._write(name, layers)
                graphs[name], own = self._written[key]
                answers |= own
        narrowed = tuple(name for name in plan if plan[name] and graphs[name] == reference[name])
        # Even a draft must say where a device may use 16 bits.
        stages = {name: each.describe(plan.get(name, ())) for name, each in self._stages.items()}
        record = calibration or {"stages": stages}
        variant = Variant("passed", graphs, answers, record, narrowed=narrowed, margins=margins or {})
        return Bundle(self._folder, manifest.with_variant(self._precision, variant, dict(self._files)))

    def _write(self, name: str, layers: Collection[str]) -> tuple[str, dict[str, str]]:
        stage = self._stages[name]
        if faults := lint(model := stage.lowered(layers)):
            raise RadedgeError(
                f"The {self._precision} graph of {name} is unsound: {faults[0]}. Please report this."
            )
        place, signature = f"draft-{len(self._written)}", self._bundle.manifest.graphs[name]
        (self._folder / place).mkdir()
        (self._folder / (graph := f"{place}/{name}.onnx")).write_bytes(model.SerializeToString())
        run, own = OrtRunner.of(model), {}
        others = [OrtRunner.of(narrow)] if (narrow := stage.with_bf16(model, layers)) else []
        for file in self._bundle.manifest.files:  # A detector has answers for several sizes.
            if file == signature.answers or file.startswith(f"answers/{name}-"):
                inputs = probes_of(self._bundle.file(file), signature.inputs)
                own[file] = f"{place}/{Path(file).name}"
                answers_of(run, inputs, stage.metric, others).save_own(self._folder / own[file])
        self._files |= {file: sha256_of(self._folder / file) for file in (graph, *own.values())}
        return graph, own


def link_files(bundle: Bundle, folder: Path) -> None:
    for name in bundle.manifest.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to((bundle.path / name).resolve())


def unused_name(bundle: Bundle, name: str, taken: Collection[str]) -> str:
    """``name``, with a number if it is ``taken`` or the bundle's folder has such a file."""
    stem, suffix = re.sub(r"(\.\d+)?\.\w+$", "", name), Path(name).suffix
    names = (f"{stem}{f'.{n}' if n > 1 else ''}{suffix}" for n in count(1))
    return next(each for each in names if each not in taken and not (bundle.path / each).exists())


def added_files(bundle: Bundle, draft: Bundle) -> dict[str, Path]:
    """Those of the draft's files that the bundle lacks, or has with other content."""
    old = bundle.manifest.files
    return {
        name: draft.path / name
        for name, checksum in draft.manifest.files.items()
        if old.get(name) != checksum
    }


def answers_of(
    run: OrtRunner, inputs: Tensors, metric: Callable[[str], Metric], others: Sequence[OrtRunner] = ()
) -> KnownAnswers:
    """``others`` are further right ways to run the graph."""
    answers, random = KnownAnswers.record(inputs, run(inputs)), np.random.default_rng(0)
    noise = dict.fromkeys(answers.outputs, 0.0)
    for runner in (*[run] * _SHAKES, *others):
        shaken = {
            key: x * (1 + _SHAKE * random.standard_normal(x.shape, np.float32)) for key, x in inputs.items()
        }
        with np.errstate(all="ignore"):
            for name, value in KnownAnswers.record(shaken, runner(shaken)).outputs.items():
                noise[name] = max(noise[name], _MARGIN * error_of(value, answers.outputs[name], metric(name)))
    return replace(answers, noise=noise)


def store(
    original: Bundle, bundle: Bundle, source: Bundle, plots: Sequence[tuple[Sheet, Path]], copy: Path | None
) -> tuple[Path, str]:
    """Replaces ``original`` by ``bundle``, which may be a draft of it, with the variant that ``source`` has.

    Returns its folder, and the last plot's name there.
    Each sheet's report replaces any other of its mode from the same engine and device.
    """
    precision = plots[0][0].precision
    old, variant = bundle.manifest, source.manifest.variants[precision]
    files, added = dict(old.files), added_files(original, bundle)

    def adopt(path: Path, name: str, checksum: str, folder: str = precision) -> str:
        """Under the name of an equal file, or else under one that no file has."""
        for twin in (bundle.path / other for other in old.files if old.files[other] == checksum):
            if twin.is_file() and sha256_of(twin) == checksum:
                return twin.relative_to(bundle.path).as_posix()
        name = unused_name(original, f"{folder}/{Path(name).name}", files)
        files[name], added[name] = checksum, path
        return name

    def take(name: str, folder: str = precision) -> str:
        return adopt(source.path / name, name, source.manifest.files[name], folder)

    # A second look may need FP32's known answers for further sizes.
    fp32, further = old.variants["fp32"], source.manifest.variants["fp32"].answers
    answers = {key: take(file, "fp32") for key, file in further.items() if precision != "fp32"}
    fp32 = replace(fp32, answers={**fp32.answers, **answers})

    gate, reports = variant.gate, {False: variant.reports, True: variant.modes.get(REGION, ())}
    for sheet, plot in plots:
        report, kind = sheet.report, "region" if sheet.region else "gate"
        picture = adopt(plot, f"{kind}-{report.engine}.png", sha256_of(plot))
        others = [r for r in reports[sheet.region] if (r.engine, r.device) != (report.engine, report.device)]
        reports[sheet.region] = (*others, replace(report, figures={**report.figures, "plot": picture}))
    if reports[False]:
        gate = "passed" if all(each.gate == "passed" for each in reports[False]) else "failed"
    new = replace(
        variant,
        gate=gate,
        graphs={name: take(file) for name, file in variant.graphs.items()},
        answers={original: take(file) for original, file in variant.answers.items()},
        reports=reports[False],
        modes={REGION: reports[True]},
    )
    variants = {**old.variants, "fp32": fp32, precision: new}
    used = {name for each in variants.values() for name in _files(each)}
    dropped = (_files(old.variants[precision]) if precision in old.variants else set()) - used
    kept = {name: checksum for name, checksum in files.items() if name not in dropped}
    added = {name: path for name, path in added.items() if name in kept}
    return rewrite(original, replace(old, variants=variants, files=kept), copy, added), picture


def _files(variant: Variant) -> set[str]:
    plots = (str(report.figures.get("plot")) for report in (*variant.reports, *variant.modes.get(REGION, ())))
    return {*variant.graphs.values(), *variant.answers.values(), *plots}
