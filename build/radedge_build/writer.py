"""Writing a bundle: each graph is checked against its original, and the folder appears only when whole."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from radedge._version import __version__
from radedge.bundle import Bundle, Manifest
from radedge.bundle.answers import KnownAnswers, Tensors, compare
from radedge.bundle.folder import sha256_of
from radedge.bundle.manifest import FILE_NAME, Signature, Variant, Weights
from radedge.engines.graphs import to_half
from radedge.errors import BundleError, CheckpointError, UsageError
from radedge.pipelines.base import Pipeline
from radedge_build.checkpoint import started_from
from radedge_calibration.graphs import OrtRunner, stored_in_half
from radedge_calibration.lint import lint

log = logging.getLogger(__name__)


class BundleWriter:
    """With ``half``, the FP32 variant's weights are stored in FP16, and the FP16 variant shares its files."""

    def __init__(self, folder: Path, pipeline: Pipeline[Any], *, half: bool = False) -> None:
        self._folder, self._pipeline, self._half = folder, pipeline, half
        self._signatures: dict[str, Signature] = {}
        self._in_fp16: list[str] = []

    def add(
        self, name: str, model: onnx.ModelProto, inputs: Tensors, outputs: Tensors, checkpoint: Path
    ) -> None:
        """Write a graph in each precision, given what the original model makes of ``inputs``."""
        if not all(np.isfinite(value).all() for value in outputs.values()):
            raise CheckpointError(
                f"{checkpoint}: the {name} stage gives NaN or infinity. "
                "Use a checkpoint from before the training diverged."
            )
        if cause := self._write(name, "fp32", model, inputs, outputs):
            raise CheckpointError(
                f"{checkpoint}: the {name} graph does not match the original: {cause}. "
                "No bundle was written; please report this."
            )
        if self._half:
            path = self._folder / "fp32" / f"{name}.onnx"
            path.write_bytes(stored_in_half(model).SerializeToString())
            if cause := compare(OrtRunner(path)(inputs), outputs, "fp16", self._pipeline.metric):
                raise CheckpointError(
                    f"{checkpoint}: its weights do not bear rounding: {cause}. Leave out --half."
                )
        if cause := self._write(name, "fp16", to_half(model, "fp16"), inputs, outputs):
            log.warning("The %s stage does not suit FP16, so it stays in FP32: %s.", name, cause)
            (self._folder / "fp16" / f"{name}.onnx").unlink(missing_ok=True)
        else:
            self._in_fp16.append(name)
        signature = Signature(
            {key: value.shape[1:] for key, value in inputs.items()},
            {key: value.shape[1:] for key, value in outputs.items()},
            answers=f"answers/{name}.npz",
        )
        self.add_answers(name, signature.answers, inputs, outputs)
        self._signatures[name] = signature

    def add_answers(self, name: str, file: str, inputs: Tensors, outputs: Tensors) -> None:
        if self._half:  # The rounded weights are this bundle's reference.
            outputs = OrtRunner(self._folder / "fp32" / f"{name}.onnx")(inputs)
        (self._folder / file).parent.mkdir(exist_ok=True)
        KnownAnswers.record(inputs, outputs).save(self._folder / file)

    def finish(self, name: str, settings: Mapping[str, Any], weights: Weights, notice: str) -> None:
        files = sorted(path for path in self._folder.rglob("*") if path.is_file())
        graphs = {stage: f"fp32/{stage}.onnx" for stage in self._signatures}
        variants = {"fp32": Variant("reference", graphs)}
        if self._in_fp16 and self._half:
            variants["fp16"] = Variant("not run", graphs, narrowed=tuple(self._in_fp16))
        elif self._in_fp16:
            variants["fp16"] = Variant("not run", graphs | {s: f"fp16/{s}.onnx" for s in self._in_fp16})
        manifest = Manifest(
            name=name,
            pipeline=self._pipeline.name,
            built_by=f"radedge {__version__}",
            weights=weights,
            settings=settings,
            graphs=self._signatures,
            variants=variants,
            files={path.relative_to(self._folder).as_posix(): sha256_of(path) for path in files},
            notice=notice,
        )
        (self._folder / FILE_NAME).write_text(manifest.to_json(), encoding="utf-8")

    def _write(
        self, name: str, precision: str, model: onnx.ModelProto, inputs: Tensors, outputs: Tensors
    ) -> str | None:
        log.info("Exporting the %s graph in %s and checking it against the original", name, precision)
        path = self._folder / precision / f"{name}.onnx"
        if not (self._half and precision == "fp16"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(model.SerializeToString())
        runner = OrtRunner.of(model) if precision == "fp16" else OrtRunner(path)
        return "; ".join(lint(model)) or compare(runner(inputs), outputs, precision, self._pipeline.metric)


def weights_of(checkpoint: Path, licence: str) -> Weights:
    start = started_from(checkpoint)
    return Weights(
        checkpoint.name + (f", fine-tuned from {start}" if start else ""), sha256_of(checkpoint), licence
    )


def arrays(values: Mapping[str, Tensor]) -> Tensors:
    return {name: value.numpy() for name, value in values.items()}


@contextmanager
def staged(target: Path, *, replace: bool) -> Iterator[Path]:
    """An empty folder that becomes ``target`` if the block ends well, and vanishes if it does not."""
    target = target.resolve()
    try:
        _check_target(target, replace)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            _check_target(target, replace)  # Something may have been put there meanwhile.
            try:
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise UsageError(
            f"{target}: the bundle cannot be written: {error.strerror}. Choose another place with -o."
        ) from None


def _check_target(target: Path, replace: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        own = {FILE_NAME, *Bundle.open(target).manifest.files}
    except BundleError:
        raise UsageError(
            f"{target}: it exists and is not a readable bundle. Delete it, or choose another place with -o."
        ) from None
    if not replace:
        raise UsageError(f"{target}: a bundle is already there. Replace it with --force, or change -o.")
    for path in target.rglob("*"):
        if not path.is_dir() and path.relative_to(target).as_posix() not in own:
            raise UsageError(f"{path}: not part of the bundle, and --force would delete it. Move it first.")
