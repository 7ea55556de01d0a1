"""Fitting the reference by which a bundle declines images that are unlike its own, and storing it."""

from __future__ import annotations

import logging
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.folder import sha256_of
from radedge.bundle.manifest import FILE_NAME, STAGE_MEANS
from radedge.bundle.rewrite import check_rewritable, rewrite
from radedge.cli.terminal import counter
from radedge.core.frames import ANATOMIES
from radedge.engines.base import Engine
from radedge.errors import (
    BlankFrameError,
    BundleError,
    CheckpointError,
    DeclinedError,
    InputError,
    UsageError,
)
from radedge.pipelines.domain import SETTING, Gaussians, Reference, profiles
from radedge.pipelines.loading import load
from radedge.system.files import create
from radedge_calibration.cases import Case, Data, patient_of, read_cases
from radedge_calibration.drafts import added_files, unused_name
from radedge_calibration.gate import Backbone, comparator_of, without_reference
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.stage_means import add_output, only_stage_means, stage_ends, with_stage_means

log = logging.getLogger(__name__)

LEAST_PATIENTS = 20  # With fewer, a new input is beyond the furthest of them more than one time in twenty.
# The limit lies between these multiples of a set's median distance. So images that are much alike still get
# some room, and a stray one does not let everything in.
_SPREADS = 1.3, 2.0

_SET = "reference/set.npz"
_FOLDS = 5
_RANK = 32  # Directions for each stage.
_ROWS_EACH = 8  # Of one input, so that a long one does not outweigh the others.
_MOST_ROWS = 1024  # More would slow the fit, and hardly change it.
# Shares of a stage's mean variance that are added to each channel's, and then to each direction's.
_CHANNEL_SHRINKAGE, _SHRINKAGE = 0.1, 0.05

T = TypeVar("T")
Rows = NDArray[np.float32]


class TooFewError(UsageError):
    """The inputs do not suffice for a reference."""


class Example(NamedTuple):
    """One input's features: a row for each pane of each frame, or for each slice."""

    rows: Rows
    patient: str


@dataclass(frozen=True)
class Addition:
    """A set that was added to a reference."""

    bundle: Bundle
    inputs: int
    declined: int
    """How many of its inputs the reference declined before. Zero if there was none."""
    failures: int


def add_reference(
    bundle: Bundle,
    data: Data,
    *,
    copy: Path | None = None,
    anatomy: str | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> Addition:
    """Gives the bundle a reference, or widens the one that it has."""
    comparator, named = comparator_of(bundle), bundle
    if anatomy is not None:
        if anatomy not in ANATOMIES:
            raise UsageError(f"There is no anatomy {anatomy!r}. Choose from {', '.join(ANATOMIES)}.")
        named = _with_settings(bundle, anatomy=anatomy)
    check_rewritable(bundle, copy)
    cases, failures = read_cases(comparator.cases(data), data)
    with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
        done = with_reference(named, cases, Path(scratch), device, engine, in_place=not copy)
        folder = rewrite(bundle, done.bundle.manifest, copy, added_files(bundle, done.bundle))
    return replace(done, bundle=Bundle.open(folder), failures=failures + done.failures)


def with_reference(
    bundle: Bundle, cases: Sequence[Case], folder: Path, device: str, engine: str | Engine, *, in_place: bool
) -> Addition:
    """The bundle again, in an empty ``folder``, with one more set. Raises ``TooFewError``."""
    if training := [case for case in cases if case.trained_on]:
        log.info("The reference gets the %d inputs of the train split.", len(cases := training))
    _check_enough({patient_of(case) for case in cases})
    before = Reference.of(bundle)
    draft, channels = _prepared(bundle, folder, in_place=in_place)

    found, failures = _features(draft, cases, device, engine)
    examples = [Example(np.vstack(each), patient_of(case)) for case, each in found.items()]
    _check_enough({example.patient for example in examples})
    name = unused_name(bundle, _SET, bundle.manifest.files)
    fit(examples, channels, comparator_of(bundle).backbone.kept).save(folder / name)
    declined = (
        sum(any(before.distance(rows) > 1 for rows in each) for each in found.values()) if before else 0
    )
    stored = _with_set(draft, name, len(found))
    return Addition(stored, len(found), declined, failures)


def reference_beside(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".reference.npz")


def write_reference(
    checkpoint: Path,
    export: Callable[[], onnx.ModelProto],
    inputs: Sequence[tuple[T, str]],
    prepare: Callable[[T], NDArray[Any]],
    backbone: Backbone,
) -> None:
    """Beside a checkpoint that was trained on ``inputs``, each with its patient, if they suffice.

    ``export`` gives the checkpoint's graph, and ``prepare`` what the pipeline would give that graph.
    """
    inputs = [inputs[place] for place in _places(len(inputs), _MOST_ROWS)]
    try:
        _check_enough({patient for _, patient in inputs})
    except TooFewError as error:
        log.warning("The checkpoint gets no reference. %s", error)
        return
    log.info("Making the reference from %d inputs", len(inputs))
    ends = stage_ends(graph := export(), prepare(inputs[0][0]).shape)
    add_output(graph, ends, backbone.padding)
    run, name = (
        OrtRunner(only_stage_means(graph).SerializeToString(), optimised=True),
        graph.graph.input[0].name,
    )
    examples = [Example(run({name: prepare(item)[None]})[STAGE_MEANS], patient) for item, patient in inputs]
    made_for: dict[str, Any] = {"checkpoint": sha256_of(checkpoint), "inputs": len(examples)}
    with create(reference_beside(checkpoint), durable=True) as file:
        fit(examples, [end.channels for end in ends], backbone.kept).save(file, **made_for)


def carry_reference(folder: Path, checkpoint: Path) -> None:
    """Into a bundle that is being built, from beside its checkpoint, if there is one."""
    if not (path := reference_beside(checkpoint)).exists():
        log.info("The bundle has no reference, so it will judge any scan. Add one with `radedge reference`.")
        return
    bundle = Bundle.open(folder)
    with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
        draft, channels = _prepared(bundle, Path(scratch), in_place=False)
        try:
            with np.load(path) as stored:
                made_for, count = str(stored["checkpoint"]), int(stored["inputs"])
            gaussians = Gaussians.load(path, sum(channels))
        except (BundleError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            made_for = ""
        if made_for != sha256_of(checkpoint):
            raise CheckpointError(
                f"{path}: it is damaged, or not the reference of {checkpoint.name}. "
                "Delete it, and run `radedge reference` on the built bundle."
            )
        gaussians.save(draft.path / _SET)
        draft = _with_set(draft, _SET, count)
        for name, source in added_files(bundle, draft).items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
    (folder / FILE_NAME).write_text(draft.manifest.to_json(), encoding="utf-8")
    log.info(
        "The bundle has the reference in %s, and will decline what is unlike its %d inputs.", path.name, count
    )


def fit(examples: Sequence[Example], channels: Sequence[int], kept: float) -> Gaussians:
    """The threshold comes from each row's distance to a fit that has not seen its patient."""
    folds = {name: place % _FOLDS for place, name in enumerate(dict.fromkeys(e.patient for e in examples))}
    without = [
        Reference([_fit([each for each in examples if folds[each.patient] != fold], channels)])
        for fold in range(_FOLDS)
    ]
    distances = [without[folds[each.patient]].distances(_spaced(each.rows, _ROWS_EACH)) for each in examples]
    held_out = np.sort(np.concatenate(distances))
    least, most = (max(spread * float(np.median(held_out)), 1e-3) for spread in _SPREADS)
    # A new input is beyond the k-th nearest of n with a chance of (n + 1 - k) / (n + 1).
    rank = min(math.ceil(kept * (len(held_out) + 1)), len(held_out))
    threshold = np.clip(held_out[rank - 1], least, most)
    alike = [each for each, own in zip(examples, distances, strict=True) if own.min() <= most]
    if strays := len(examples) - len(alike):
        log.warning(
            "Left out as far from all the others: %d inputs. If they belong, give their kind a set.",
            strays,
        )
    whole = _fit(alike, channels)
    return whole._replace(scale=whole.scale / np.float32(threshold))


def _check_enough(patients: set[str]) -> None:
    if len(patients) < LEAST_PATIENTS:
        raise TooFewError(
            f"A reference needs scans of at least {LEAST_PATIENTS} patients, and these inputs have "
            f"{len(patients)}. Give more."
        )


def _prepared(bundle: Bundle, folder: Path, *, in_place: bool) -> tuple[Bundle, list[int]]:
    """A draft that gives stage means and has room for a set, and each stage's number of channels."""
    backbone = comparator_of(bundle).backbone
    graph = bundle.graphs("fp32")[backbone.graph]
    (shape,) = graph.signature.inputs.values()
    if not (ends := stage_ends(onnx.load(graph.path, load_external_data=False), shape)):
        raise UsageError(
            f"{graph.path}: it has no convolutional backbone to take a reference from. "
            "Build the bundle from another checkpoint, or run it with --any-image."
        )
    draft = with_stage_means(bundle, graph.name, ends, backbone.padding, folder, in_place=in_place)
    (folder / _SET).parent.mkdir(exist_ok=True)
    return draft, [end.channels for end in ends]


def _features(
    bundle: Bundle, cases: Sequence[Case], device: str, engine: str | Engine
) -> tuple[dict[Case, Sequence[Rows]], int]:
    """Through the real pipeline in FP32, which still declines what is no scan. Also counts the failures."""
    comparator, found, failures = comparator_of(bundle), {}, 0
    with (
        load(without_reference(bundle), device, "fp32", engine=engine, **comparator.quick_options) as model,
        counter(f"of {len(cases)} for the reference") as advance,
    ):
        for case in cases:
            try:
                found[case] = comparator.features(model, case)
            except (BlankFrameError, DeclinedError) as error:
                log.info("left out: %s", error)
            except InputError as error:
                log.warning("failed: %s", error)
                failures += 1
            advance(1)
    return found, failures


def _fit(examples: Sequence[Example], channels: Sequence[int]) -> Gaussians:
    counts = np.array(channels, np.int64)
    rows = _spaced(np.vstack([_spaced(each.rows, _ROWS_EACH) for each in examples]), _MOST_ROWS)
    starts = counts.cumsum() - counts
    floor = 2 * np.minimum.reduceat(rows.min(axis=0, initial=0), starts).repeat(counts)
    shares = profiles(rows, counts, floor).astype(np.float64)
    mean = shares.mean(axis=0)
    scales, directions = zip(*map(_fit_stage, np.split(shares - mean, starts[1:], axis=1)), strict=True)
    arrays = floor, mean, np.hstack(scales), np.hstack(directions)
    return Gaussians(counts, *(each.astype(np.float32) for each in arrays))


def _fit_stage(centred: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Probabilistic PCA of the standardised channels, shrunk towards equal variances."""
    count, channels = centred.shape
    variances = centred.var(axis=0)
    scale = (variances + _CHANNEL_SHRINKAGE * variances.mean() + 1e-20) ** -0.5
    _, singular, basis = np.linalg.svd(centred * scale, full_matrices=False)
    # A few examples must leave most directions to the equal spread, or any new one would seem far off.
    spreads, rank = singular**2 / count, min(_RANK, count // 2, channels // 2)
    shrinkage = _SHRINKAGE * spreads.sum() / channels + 1e-20
    rest = spreads[rank:].sum() / (channels - rank) + shrinkage
    directions = np.zeros((_RANK, channels))
    directions[:rank] = basis[:rank] * np.sqrt(np.maximum(1 - rest / (spreads[:rank, None] + shrinkage), 0))
    return scale / np.sqrt(rest * channels), directions


def _spaced(rows: Rows, most: int) -> Rows:
    return rows[_places(len(rows), most)]


def _places(count: int, most: int) -> list[int]:
    return [round(place) for place in np.linspace(0, count - 1, min(count, most))]


def _with_set(bundle: Bundle, name: str, inputs: int) -> Bundle:
    """The set's file is in the bundle's folder already."""
    files = {**bundle.manifest.files, name: sha256_of(bundle.path / name)}
    sets = [*bundle.manifest.settings.get(SETTING, ()), {"file": name, "inputs": inputs}]
    return _with_settings(replace(bundle, manifest=replace(bundle.manifest, files=files)), **{SETTING: sets})


def _with_settings(bundle: Bundle, **settings: object) -> Bundle:
    manifest = replace(bundle.manifest, settings={**bundle.manifest.settings, **settings})
    return replace(bundle, manifest=manifest)
