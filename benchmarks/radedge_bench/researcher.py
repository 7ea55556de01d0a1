"""The DBT baseline: what a researcher would write with pydicom, OpenCV, Ultralytics and PyTorch."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import pydicom
import torch
import torchvision
from numpy.typing import NDArray
from PIL import Image

from radedge.bundle import Bundle, GraphFile
from radedge.core.classes import Floats, softmax
from radedge.core.findings import REASONS, Finding, Lesion, Prototype, Screening
from radedge.core.geometry import Box, Letterbox, Size
from radedge.core.volumes import Volume
from radedge.pipelines.dbt import slices as decoding
from radedge.pipelines.dbt.host_steps import HostDetection
from radedge.pipelines.dbt.lesions import NamedBox, detector_class, in_pixels, nms_3d, square_around
from radedge.pipelines.dbt.model import MAX_FINDINGS
from radedge.pipelines.dbt.settings import (
    CLASS_CONFIDENCE,
    CLASSIFIER,
    CONFIDENCE,
    MAX_BOXES,
    SIDE,
    Detector,
    Settings,
)
from radedge.pipelines.dbt.tissue import surveyed
from radedge_bench.contender import baseline_provenance
from radedge_bench.runtimes import import_nncf
from radedge_build.dbt.build import restore_protopnet, restore_yolo
from radedge_build.dbt.yolo import import_ultralytics
from radedge_calibration.graphs import OrtRunner

Array = NDArray[Any]


class Researcher:
    """Of radedge it borrows only the header's facts and the rules for boxes, which take next to no time."""

    def __init__(self, bundle: Bundle, device: str) -> None:
        graphs = bundle.graphs("fp32")
        self._settings, self._device = Settings.of(bundle), device
        self._detectors = [
            self._detector(graphs[name], each) for name, each in self._settings.named_detectors.items()
        ]
        self._classifier = restore_protopnet(graphs[CLASSIFIER]).to(device) if CLASSIFIER in graphs else None
        self._weights = np.array(self._settings.classifier.last_layer if self._settings.classifier else ())
        self._provenance = baseline_provenance(bundle, device)
        self._clahe = cv2.createCLAHE(2.0, (8, 8))
        self.read: Callable[[Volume], Array] = read_pixels

    def __call__(self, volume: Volume) -> Screening:
        settings, stored = self._settings, self.read(volume)
        shape, turned = stored.shape[1:], surveyed(stored[0]).survey.needs_turning(volume.laterality)
        slices = stored[:, ::-1, ::-1] if turned else stored
        found, named = zip(*(self._detect(self._equalise(values)) for values in slices), strict=True)
        boxes = [in_pixels(each, shape) for each in found]
        merged = list(nms_3d(boxes, volume.depths, shape, settings.merge_iou, settings.merge_reach))[
            :MAX_FINDINGS
        ]
        prepare = self._equalise if settings.crop_clahe else _stretch
        images = {index: prepare(slices[index]) for index in {each.slice for each in merged}}
        findings = []
        for start in range(0, len(merged), 32):
            batch = merged[start : start + 32]
            squares = [square_around(each.box, shape) for each in batch]
            crops = [images[each.slice][square.slices] for each, square in zip(batch, squares, strict=True)]
            for each, square, lesion in zip(batch, squares, self._classify(crops), strict=True):
                box, area = (part.turned(shape) if turned else part for part in (each.box, square))
                place, kind = each._replace(box=box)._asdict(), detector_class(each.box, named[each.slice])
                findings.append(Finding(**vars(lesion), **place, crop_area=area, detector_class=kind))
        return Screening(volume.source, self._provenance, len(volume), shape, turned, tuple(findings))

    def warm_up(self, volume: Volume) -> None:
        """Lets the libraries prepare for this volume's shape."""
        first, threads = volume.decode(0), torch.get_num_threads()
        self._detect(self._equalise(first))
        torch.set_num_threads(threads)  # On its first prediction, Ultralytics gives up a core.
        self._classify([first[:SIDE, :SIDE]])

    def _equalise(self, values: Array) -> Array:
        return _stretch(self._clahe.apply(_stretch(values)))

    def _detect(self, grey: Array) -> tuple[Array, list[NamedBox]]:
        image = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)
        lists, named, scale = np.zeros((2, 1, MAX_BOXES, 5)), [], (*grey.shape[::-1] * 2, 1)
        for kept, detect, detector in zip(lists, self._detectors, self._settings.detectors, strict=False):
            boxes = detect(image)
            kept[0, : len(boxes)] = boxes[:, :5]
            if detector.classes:
                named += [NamedBox(row[:5] * scale, detector.classes[int(row[5])]) for row in boxes]
        if len(self._detectors) == 1:
            return lists[0, 0], named
        found = np.zeros((1, 2 * MAX_BOXES, 5))
        HostDetection(self._settings).ensemble(lists[0], lists[1], found)
        return found[0], named

    @torch.no_grad()
    def _classify(self, crops: list[Array]) -> list[Lesion]:
        resized = [
            Image.fromarray(_stretch(crop)).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for crop in crops
        ]
        if self._classifier is None:
            return [Lesion.unclassified(np.asarray(crop)) for crop in resized]
        images = torch.from_numpy(np.array(resized)).to(self._device)[:, None].repeat(1, 3, 1, 1) / 127.5 - 1
        outputs = {name: value.cpu().numpy() for name, value in self._classifier(images).items()}
        return list(
            map(self._explain, outputs["logits"], outputs["similarity_maps"], map(np.asarray, resized))
        )

    def _explain(self, logits: Floats, maps: Floats, crop: Array) -> Lesion:
        """Only the prototypes that a picture would show get a box: the most similar, and the weightiest."""
        classes, similarity = self._settings.classes, maps.max(axis=(1, 2))
        weights, prototypes = self._weights[logits.argmax()], []
        ranked = np.argsort(-similarity, kind="stable").tolist()
        shown = {*ranked[:REASONS], *np.argsort(-similarity * weights, kind="stable")[:REASONS].tolist()}
        for number in filter(shown.__contains__, ranked):
            large = cv2.resize(maps[number], (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
            x, y, width, height = cv2.boundingRect((large >= np.percentile(large, 95)).astype(np.uint8))
            own, box = classes[self._weights[:, number].argmax()], Box(x, y, x + width, y + height)
            prototypes.append(Prototype(number, own, float(similarity[number]), float(weights[number]), box))
        return Lesion(classes, logits, softmax(logits), tuple(prototypes), maps, crop)

    def _detector(self, graph: GraphFile, detector: Detector) -> Callable[[Array], Array]:
        """From an image to rows of x0, y0, x1, y1, as fractions, confidence and class."""
        model, settings = restore_yolo(graph), self._settings
        if model is None:
            return _onnx_detector(graph, detector, settings)
        with tempfile.TemporaryDirectory() as folder:
            return self._predictor(open_yolo(model, Path(folder)), detector, detector.limit[0])

    def _predictor(self, yolo: Any, detector: Detector, size: int | Size) -> Callable[[Array], Array]:
        settings, options = self._settings, {"imgsz": size, "device": self._device, "verbose": False}
        iou = 1.0 if detector.nms == "none" else settings.nms_iou

        def detect(image: Array) -> Array:
            boxes = yolo.predict(image, conf=settings.confidence, iou=iou, **options)[0].boxes
            return torch.column_stack([boxes.xyxyn, boxes.conf, boxes.cls]).cpu().numpy()

        return detect


class Exported(Researcher):
    """The same, with Ultralytics' OpenVINO or TensorRT export as its detectors, and radedge's decoders.

    Each shape of slice gets its own export, with the least padding. INT8 is calibrated on ``samples``.
    """

    def __init__(self, bundle: Bundle, device: str, precision: str, samples: Sequence[Volume]) -> None:
        self._precision, self._samples = precision, samples
        super().__init__(bundle, device)
        self.read = read_in_parallel

    def _detector(self, graph: GraphFile, detector: Detector) -> Callable[[Array], Array]:
        if (model := restore_yolo(graph)) is None:
            raise ValueError("Ultralytics cannot export a detector that came as ONNX")

        @cache
        def for_canvas(canvas: Size) -> Callable[[Array], Array]:
            with TemporaryDirectory() as folder, ExitStack() as stack:
                options: dict[str, Any] = {"format": "openvino"}
                if self._device == "cpu":
                    stack.enter_context(_openvino_in(self._precision))
                    if self._precision == "int8":
                        stack.enter_context(self._calibrating(canvas))
                        options["quantize"] = 8
                else:
                    options = {"format": "engine", "simplify": False, "quantize": int(self._precision[2:])}
                path = open_yolo(model, Path(folder)).export(imgsz=canvas, device=self._device, **options)
                detect = self._predictor(import_ultralytics().YOLO(path, task="detect"), detector, canvas)
                detect(np.zeros((*canvas, 3), np.uint8))  # It loads the export only now.
            return detect

        return lambda image: for_canvas(detector.canvas(image.shape[:2]))(image)

    def _calibrating(self, canvas: Size) -> Any:
        """Hands the export its images, since its own loader would fetch a font."""
        import_nncf()
        fit = import_module("ultralytics.data.augment").LetterBox(canvas)
        slices = (cv2.cvtColor(self._equalise(each.decode(0)), cv2.COLOR_GRAY2BGR) for each in self._samples)
        images = [torch.from_numpy(fit(image=image)).permute(2, 0, 1) for image in slices]
        exporter = import_module("ultralytics.engine.exporter").Exporter
        return patch.object(exporter, "get_int8_calibration_dataloader", return_value=images)


def open_yolo(model: Any, folder: Path) -> Any:
    torch.save({"model": model, "train_args": {}}, path := folder / "detector.pt")
    return import_ultralytics().YOLO(path)


def read_in_parallel(volume: Volume) -> Array:
    return np.stack([item.values for _, item in decoding.on_cpu(volume, range(len(volume)), True)])


def read_pixels(volume: Volume) -> Array:
    """pydicom reads a whole DICOM volume. What it cannot, radedge's reader does, a slice at a time."""
    path = Path(str(volume.source))
    if len(volume) > 1 and pydicom.misc.is_dicom(path):
        dataset = pydicom.dcmread(path)
        if (
            dataset.get("NumberOfFrames") == len(volume)
            and dataset.PhotometricInterpretation == "MONOCHROME2"
        ):
            with suppress(RuntimeError):  # It has no plug-in for this syntax.
                return dataset.pixel_array
    return np.stack([np.asarray(item) for item in volume])


def _stretch(values: Array) -> Array:
    low, high = int(values.min()), int(values.max())
    return ((values - low).astype(np.uint32) * 255 // max(high - low, 1)).astype(np.uint8)


def _onnx_detector(graph: GraphFile, detector: Detector, settings: Settings) -> Callable[[Array], Array]:
    """There is no PyTorch model, so ONNX Runtime runs it on the CPU, as YOLOv5's detect.py would."""
    runner, (name,) = OrtRunner(graph.path, optimised=True), graph.signature.inputs

    def detect(image: Array) -> Array:
        canvas = np.full(detector.canvas(image.shape[:2]), 114, np.float32)
        place = Letterbox.fit(image.shape[:2], detector.limit, canvas.shape[:2])
        canvas[place.box.slices] = cv2.resize(image[:, :, 0], (place.width, place.height))
        found = {
            key: torch.from_numpy(value[0]) for key, value in runner({name: canvas[None, None] / 255}).items()
        }
        scores, classes = found.get(graph.name + CLASS_CONFIDENCE, found[graph.name + CONFIDENCE][None]).max(
            dim=0
        )
        sure = scores > settings.confidence
        corners = torchvision.ops.box_convert(found[f"{graph.name}_boxes"].T[sure], "cxcywh", "xyxy")
        scores, classes, iou = (
            scores[sure],
            classes[sure],
            1.0 if detector.nms == "none" else settings.nms_iou,
        )
        kept = torchvision.ops.batched_nms(corners, scores, classes * (detector.nms == "by class"), iou)[
            :MAX_BOXES
        ]
        return np.column_stack([place.to_fractions(corners[kept].numpy()), scores[kept], classes[kept]])

    return detect


def _openvino_in(precision: str) -> Any:
    """Gives OpenVINO its converter, with no telemetry. Left alone it would use BF16 wherever it can."""
    from radedge.engines.openvino.compiling import import_openvino

    openvino = import_openvino()
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = openvino.Core()
    if precision != "int8":
        core.set_property("CPU", {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")})
    convert = import_module("openvino.tools.ovc").convert_model
    return patch.multiple(openvino, create=True, convert_model=convert, Core=lambda: core)
