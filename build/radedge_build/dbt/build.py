"""From detectors and a ProtoPNet to a bundle, and from a bundle back to PyTorch."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from PIL import Image
from torch import Tensor

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import Tensors
from radedge.bundle.manifest import Weights
from radedge.core.findings import Example
from radedge.core.geometry import Size
from radedge.engines.torch.program import Program
from radedge.errors import UsageError
from radedge.pipelines.dbt.pipeline import PIPELINE
from radedge.pipelines.dbt.settings import (
    CLASSIFIER,
    FAMILIES,
    LEVELS,
    MAX_INPUT_SIDE,
    NARROW_SLICE,
    SIDE,
    USUAL_SLICE,
    Classifier,
    Detector,
    Settings,
    answers_file,
    picture_file,
)
from radedge_build.checkpoint import Notes
from radedge_build.dbt.classifier import check_clahe, load_protopnet, unpruned_classes
from radedge_build.dbt.detector import Imported, from_ultralytics
from radedge_build.dbt.onnx_detector import from_onnx
from radedge_build.dbt.protopnet import BERTI, Normalisation, ProtoPNet, export_protopnet
from radedge_build.dbt.yolo import Tree, revive
from radedge_build.graph import unfolded
from radedge_build.writer import BundleWriter, arrays, staged, weights_of
from radedge_calibration.reference import carry_reference

log = logging.getLogger(__name__)

_STEMS = ("features.conv1", "features.features.0", "features.features.conv0")


def build_dbt(
    detectors: Sequence[Path],
    classifier: Path | None,
    output: Path,
    *,
    prototypes: Path | None = None,
    weights: str | None = None,
    classes: Sequence[str] | None = None,
    positive: str | None = None,
    size: int | None = None,
    confidence: float | None = None,
    nms_iou: float | None = None,
    nms_free: bool = False,
    crop_clahe: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    detector_licence: str | None = None,
    classifier_licence: str = "not stated",
    notice: str = "",
    half: bool = False,
    force: bool = False,
    notes: Notes | None = None,
) -> Bundle:
    """What ``radedge build dbt`` does. What is read and assumed is added to ``notes``."""
    if len(detectors) not in (1, 2):
        raise UsageError(f"There are {len(detectors)} detectors. Give --detector once or twice.")
    if size is not None and (size % 32 or not 32 <= size <= MAX_INPUT_SIDE):
        raise UsageError(f"A size of {size} cannot be used. Give a multiple of 32, up to {MAX_INPUT_SIDE}.")
    notes = notes or Notes()
    model = described = None
    examples: list[Example] = []
    names: tuple[str, ...] = ()
    if classifier:
        model, owners, checkpoint, examples = load_protopnet(
            classifier, weights=weights, pictures=prototypes, mean=mean, std=std, notes=notes
        )
        check_clahe(checkpoint, crop_clahe)
        names, positive = checkpoint.classes(
            model.last_layer.out_features, classes, positive, Settings.classes
        )
        described = Classifier(
            weights_of(classifier, classifier_licence),
            owners or unpruned_classes(model, classifier),
            tuple(map(tuple, model.last_layer.weight.tolist())),
            tuple(example.box for example in examples),
        )
        if not owners:
            notes.assumed.append(f"{classifier.name}: each class has an equal run of the prototypes")
        if not examples:
            log.warning("Without --prototypes, pictures cannot show what each prototype looks like.")
    elif any((prototypes, weights, classes, positive, crop_clahe, mean, std)):
        raise UsageError(
            "--prototypes, --weights, --classes, --positive, --crop-clahe, --mean and --std are about the "
            "classifier. Give one with --classifier, or leave them out."
        )
    try:
        # The ensemble is not symmetric, and the order on the command line must not change it.
        imported = sorted(
            (
                from_onnx(path, size, detector_licence, notes)
                if path.suffix.lower() == ".onnx"
                else from_ultralytics(path, size, detector_licence, notes, nms_free)
                for path in detectors
            ),
            key=lambda each: (FAMILIES.index(each.settings.family), each.settings.weights.sha256),
        )
        suppressing = [each for each in imported if each.settings.nms != "none"]
        if nms_free and len(suppressing) == len(imported):
            raise ValueError("no detector has a one-to-one head for --nms-free")
        confidence = _threshold("confidence", confidence, imported, notes)
        settings = Settings(
            tuple(each.settings for each in imported),
            described,
            names,
            confidence=confidence,
            nms_iou=_threshold("nms_iou", nms_iou, suppressing, notes),
            # Or halving would drop boxes that a detector was asked to keep.
            ensemble_confidence=min(Settings.ensemble_confidence, confidence / 2),
            crop_clahe=crop_clahe,
            positive=positive,
        )
    except ValueError as error:
        raise UsageError(f"{output}: not built: {error}. See `radedge build dbt --help`.") from None
    for each in imported:
        notes.read.append(f"{each.path.name}: {_described(each.settings)}")
        notes.assumed.append(f"{each.path.name}: slices are stretched and equalised as in the paper")

    with staged(output, replace=force) as folder:
        writer = BundleWriter(folder, PIPELINE, half=half)
        for name, detector in zip(settings.named_detectors, imported, strict=True):
            _add_detector(writer, folder, name, detector)
        if classifier and model:
            crops = torch.from_numpy(LEVELS[0, _probes((SIDE, SIDE), 2)])
            outputs = arrays(model(crops.expand(-1, 3, -1, -1)))
            writer.add(CLASSIFIER, export_protopnet(model), {"crop": crops.numpy()}, outputs, classifier)
        for number, example in enumerate(examples):
            (path := folder / picture_file(number)).parent.mkdir(exist_ok=True)
            Image.fromarray(example.pixels).save(path)
        stored = settings.to_dict() | ({"format": settings.format} if settings.format > 1 else {})
        writer.finish(output.resolve().name, stored, _together(settings), notice)
        carry_reference(folder, imported[0].path)
    return Bundle.open(output)


def restore_yolo(graph: GraphFile) -> Any | None:
    """Ultralytics' model, or None if the detector came as ONNX."""
    model, recorded = _load(graph)
    if "modules" not in recorded:
        return None
    tree: Tree = json.loads(recorded["modules"])
    stem = tree["children"]["model"]["children"]["0"]["children"]
    state = unfolded(model, stem["bn"]["attributes"]["eps"] if "bn" in stem else 0)
    channels = stem["conv"]["attributes"]["in_channels"]
    state["model.0.conv.weight"] = _spread(state["model.0.conv.weight"], channels)
    index, head = list(tree["children"]["model"]["children"].items())[-1]
    state[f"model.{index}.dfl.conv.weight"] = torch.arange(head["attributes"]["reg_max"]).view(1, -1, 1, 1)
    yolo = revive(tree, state)
    yolo.names = {number: str(number) for number in range(head["attributes"]["nc"])}
    yolo.yaml, yolo.task = {"channels": channels}, "detect"
    return yolo


def restore_protopnet(graph: GraphFile) -> ProtoPNet:
    model, recorded = _load(graph)
    state = unfolded(model)
    for key, value in list(state.items()):
        layer = key.rpartition(".")[0]
        if value.ndim != 4:
            continue
        if ".norm" in layer:  # One that follows no convolution.
            state[key] = value = value.flatten()
            state[f"{layer}.running_mean"], state[f"{layer}.running_var"] = (
                0 * value,
                torch.full_like(value, 1 - 1e-5),
            )
        elif ".transition" in layer:  # Its pooling was folded in.
            state[key] = value.sum(dim=(2, 3), keepdim=True)
        elif re.fullmatch(
            r"(add_on_layers|features\.features)\.\d+", layer
        ):  # Its bias may have gone to a batch norm.
            state.setdefault(f"{layer}.bias", torch.zeros(len(value)))
        if layer in _STEMS and value.shape[1] == 1:
            state[key] = _spread(value, 3)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    centre, offsets = (
        numpy_helper.to_array(stored[f"prototype_vectors.{part}"]) for part in ("centre", "offsets")
    )
    state["prototype_vectors"] = torch.tensor(centre - offsets / 2)
    net = ProtoPNet.from_tensors(state, recorded["activation"], float(recorded["epsilon"]))
    net.normalisation = Normalisation(*map(tuple, json.loads(recorded.get("normalisation", "[]")) or BERTI))
    return net


def _threshold(name: str, given: float | None, detectors: Sequence[Imported], notes: Notes) -> float:
    """What is given, or else what the files have built in, or else the paper's."""
    default, option = getattr(Settings, name), name.replace("_", "-")
    built_in = {each.path.name: value for each in detectors if (value := getattr(each, name)) is not None}
    for file, value in built_in.items():
        replaced = "" if given is None else f", which --{option} replaces with {given}"
        notes.read.append(f"{file}: {option} {value}{replaced}")
    values = {built_in.get(each.path.name, default) for each in detectors} or {default}
    if given is None and len(values) > 1:
        raise ValueError(
            f"the detectors' {option} differs, {min(values)} and {max(values)}; give --{option} for both"
        )
    return float(values.pop() if given is None else given)


def _described(detector: Detector) -> str:
    count, listed = len(detector.classes), ", ".join(detector.classes[:8])
    classes = f"{count} classes ({listed}{', …' * (count > 8)})" if count else "one class"
    nms = {"none": ", and a one-to-one head that needs no NMS", "agnostic": ", and NMS across classes"}
    return f"a {detector.family} with {classes}{nms.get(detector.nms, '')}"


def _add_detector(writer: BundleWriter, folder: Path, name: str, detector: Imported) -> None:
    def known(canvas: Size) -> tuple[Tensors, Tensors]:
        (image,), names = detector.settings.tensors(name, canvas)
        probe = _probes(canvas, 1) / np.float32(255)  # One, as every load runs it.
        found = detector.original(probe)
        return {image: probe}, dict(
            zip(names, (found[:, :4], found[:, 4:].max(axis=1), found[:, 4:]), strict=False)
        )

    graph, usual = detector.export(name), detector.settings.canvas(USUAL_SLICE)
    inputs, outputs = known(usual)
    writer.add(name, graph, inputs, outputs, detector.path)
    if (narrow := detector.settings.canvas(NARROW_SLICE)) != usual:
        writer.add_answers(name, answers_file(name, narrow), *known(narrow))
    try:
        Program(
            graph,
            {key: x.shape for key, x in inputs.items()},
            torch.device("meta"),
        )
    except ValueError as error:
        log.warning(
            "%s will run on OpenVINO and TensorRT, but not on the torch or native engine: %s. "
            "Give its .pt file instead, or export a classic YOLOv5 without --inplace.",
            detector.path,
            error,
        )


def _probes(shape: Size, count: int) -> NDArray[Any]:
    """Texture at several scales, like tissue. No patient's image enters the known answers."""
    random = np.random.default_rng(0)
    layers = [
        [
            cv2.resize(random.normal(size=(shape[0] // scale + 2, shape[1] // scale + 2)), shape[::-1])
            * scale**0.5
            for scale in (2, 8, 32, 128)
        ]
        for _ in range(count)
    ]
    return np.asarray(np.clip(120 + 5 * np.sum(layers, axis=1, keepdims=True), 0, 255), np.uint8)


def _together(settings: Settings) -> Weights:
    parts = [each.weights for each in (*settings.detectors, settings.classifier) if each]
    return Weights(
        ", ".join(part.origin for part in parts),
        hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest(),
        "; ".join(f"{part.origin}: {part.licence}" for part in parts),
    )


def _load(graph: GraphFile) -> tuple[onnx.ModelProto, dict[str, str]]:
    model = onnx.load(graph.path, load_external_data=False)
    return model, {entry.key: entry.value for entry in model.metadata_props}


def _spread(weight: Tensor, channels: int) -> Tensor:
    return (weight / channels).repeat(1, channels, 1, 1)
