"""DBT's two sequences of steps, written once for every device: from a slice to its boxes, and from a
batch of crops to their classes and explanations. Between them, ``DbtModel`` merges boxes and cuts crops.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.folder import Sparse
from radedge.bundle.manifest import STAGE_MEANS, Signature
from radedge.core.geometry import Size
from radedge.execution.sequence import BufferSpec, Outputs, graph_buffers
from radedge.pipelines.dbt.lesions import NamedBox
from radedge.pipelines.dbt.settings import (
    CLASS_CONFIDENCE,
    CLASSIFIER,
    CONFIDENCE,
    MAX_BOXES,
    MAX_RANKED,
    NMS,
    SIDE,
    USUAL_SLICE,
    Settings,
    answers_file,
)

if TYPE_CHECKING:
    from radedge.cuda.arrays import DeviceArray
    from radedge.cuda.gpu import Gpu
    from radedge.pipelines.dbt.host_steps import Array, HostSlices

F = TypeVar("F", contravariant=True)
B = TypeVar("B", contravariant=True)


class DetectionSteps(Protocol[F, B]):
    """The image steps, over slices ``F`` from ``Surveyed.picture``, and buffers ``B``.

    The host's take one slice. The kernels take a batch, and treat each slice by itself.

    A list of boxes is rows of x0, y0, x1, y1, as fractions of the slice, and confidence. A row
    whose confidence is 0 is empty.
    """

    def equalise(self, slices: F) -> None:
        """Stretch, CLAHE and stretch again, for ``letterbox``."""

    def letterbox(self, slices: F, limit: Size | None, image: B) -> None:
        """Resize as OpenCV does, pad with 114, and divide by 255. With no limit, by the slice's window."""

    def select_boxes(
        self,
        slices: F,
        canvas: Size | None,
        boxes: B,
        confidence: B,
        kept: B,
        flags: B,
        nms: str = NMS[0],
        by_class: B | None = None,
        kept_classes: B | None = None,
    ) -> None:
        """Threshold, decode and suppress. Best first, with the lowest cell on a tie.

        With no canvas, the cells are those of the slice's window. Given the confidences ``by_class``,
        a cell's class is the first of its best.
        """

    def ensemble(self, first: B, second: B, found: B) -> None:
        """Rows for ``second``'s boxes, merged with any partner, and then rows for ``first``'s.

        The authors' code loses a slice's pairs if ``first``'s boxes run out first. They are kept here.
        """


class DetectionSequence:
    """From a slice to its boxes. It serves every slice that has the same canvases.

    Given the size of a ``window``, it serves every such window, wherever it lies in whatever slice.
    ``variant`` is the precision whose known answers for that size are used, if it has any.
    """

    def __init__(
        self,
        bundle: Bundle,
        settings: Settings,
        graphs: Mapping[str, GraphFile],
        shape: Size,
        window: Size | None = None,
        variant: str = "fp32",
    ) -> None:
        self.settings, self._windowed = settings, window is not None
        self.canvases = {
            name: window or each.canvas(shape) for name, each in settings.named_detectors.items()
        }
        self.graphs = {
            name: replace(
                graphs[name], sparse=Sparse(f"{name}_boxes", name + CONFIDENCE, settings.confidence)
            )
            for name in self.canvases
        }
        self.buffers = graph_buffers(self.graphs, STAGE_MEANS)
        for name, detector in settings.named_detectors.items():
            self.buffers[f"{name}_kept"] = BufferSpec((MAX_BOXES, 5), "float64", returned=True)
            self.buffers[f"{name}_flags"] = BufferSpec((1,), "int32", returned=True)
            if detector.classes:
                self.buffers[f"{name}_kept_classes"] = BufferSpec((MAX_BOXES,), "int32", returned=True)
            if not detector.fixed:
                canvas, least = self.canvases[name], detector.step
                inputs, outputs = detector.tensors(name, canvas)
                self.buffers |= {key: BufferSpec(value) for key, value in (inputs | outputs).items()}
                outputs = {**graphs[name].signature.outputs, **outputs}
                # One TensorRT plan serves every canvas, so a new size of slice starts no build.
                sizes = (1, least, least), (1, *detector.canvas(USUAL_SLICE)), (1, *detector.limit)
                graph = replace(self.graphs[name], profile=dict.fromkeys(inputs, sizes))
                if (answers := answers_file(name, canvas)) in bundle.manifest.files:
                    graph = replace(
                        graph,
                        signature=Signature(inputs, outputs, answers),
                        answers=bundle.file(answers),
                        own_answers=bundle.own_answers(graph.precision, answers),
                    )
                elif window and (own := bundle.own_answers(variant, answers)):
                    signature = replace(graph.signature, inputs=inputs, outputs=outputs)
                    graph = replace(graph, signature=signature, own_answers=own)
                self.graphs[name] = graph
        self.found = "found" if len(self.graphs) == 2 else "detector0_kept"
        """The buffer that holds the slice's boxes."""
        self.buffers.setdefault(self.found, BufferSpec((2 * MAX_BOXES, 5), "float64", returned=True))

    def run(
        self,
        steps: DetectionSteps[F, B],
        engines: Mapping[str, Callable[[], None]],
        frames: F,
        buffers: Mapping[str, B],
    ) -> None:
        b = buffers
        steps.equalise(frames)
        for name, detector in self.settings.named_detectors.items():
            limit, canvas = (None, None) if self._windowed else (detector.limit, self.canvases[name])
            steps.letterbox(frames, limit, b[f"{name}_image"])
            engines[name]()  # image → boxes, confidence
            raw = b[f"{name}_boxes"], b[name + CONFIDENCE]
            kept, classes = (
                (b[f"{name}_kept"], b[f"{name}_flags"]),
                (b.get(name + CLASS_CONFIDENCE), b.get(f"{name}_kept_classes")),
            )
            steps.select_boxes(frames, canvas, *raw, *kept, detector.nms, *classes)
        if len(self.graphs) == 2:
            steps.ensemble(b["detector0_kept"], b["detector1_kept"], b["found"])

    def named(self, outputs: Outputs, shape: Size) -> list[NamedBox]:
        """The boxes of those detectors that have several classes."""
        scale = np.array([*shape[::-1] * 2, 1])
        return [
            NamedBox(row * scale, detector.classes[number])
            for name, detector in self.settings.named_detectors.items()
            if detector.classes
            for row, number in zip(outputs[f"{name}_kept"], outputs[f"{name}_kept_classes"], strict=True)
            if row[4]
        ]

    def host_steps(self) -> DetectionSteps[HostSlices, Array]:
        from radedge.pipelines.dbt.host_steps import HostDetection

        return HostDetection(self.settings)

    def cuda_steps(self, gpu: Gpu, batch: int) -> DetectionSteps[DeviceArray, DeviceArray]:
        from radedge.pipelines.dbt.cuda_steps import CudaDetection

        cells = max(self.buffers[name + CONFIDENCE].shape[0] for name in self.graphs)
        return CudaDetection(self.settings, gpu, cells, batch)


class ClassificationSteps(Protocol[F, B]):
    def prepare_crops(self, crops: F, images: B) -> None:
        """Resize as Pillow does, and look up ``LEVELS``."""

    def rank_prototypes(self, maps: B, ids: B) -> None:
        """By their best similarity, with the lowest id on a tie."""

    def box_prototypes(self, maps: B, ids: B, boxes: B) -> None:
        """x0, y0, x1, y1 around the top 5% of each ranked map, once enlarged to the crop."""


class ClassificationSequence:
    """With no classifier among the graphs, it only prepares the crops, for their pictures."""

    def __init__(self, graphs: Mapping[str, GraphFile]) -> None:
        self.graphs = {name: graph for name, graph in graphs.items() if name == CLASSIFIER}
        self.buffers = graph_buffers(self.graphs, "similarity_maps", "logits")
        self.buffers["crop"] = BufferSpec((1, SIDE, SIDE), returned=True)
        if self.graphs:
            ranked = min(self.buffers["similarity_maps"].shape[0], MAX_RANKED)
            self.buffers["prototype_ids"] = BufferSpec((ranked,), "int32", returned=True)
            self.buffers["prototype_boxes"] = BufferSpec((ranked, 4), "int32", returned=True)

    def run(
        self,
        steps: ClassificationSteps[F, B],
        engines: Mapping[str, Callable[[], None]],
        frames: F,
        buffers: Mapping[str, B],
    ) -> None:
        b = buffers
        steps.prepare_crops(frames, b["crop"])
        if not self.graphs:
            return
        engines[CLASSIFIER]()  # crop → similarity_maps, logits
        steps.rank_prototypes(b["similarity_maps"], b["prototype_ids"])
        steps.box_prototypes(b["similarity_maps"], b["prototype_ids"], b["prototype_boxes"])

    def host_steps(self) -> ClassificationSteps[HostSlices, Array]:
        from radedge.pipelines.dbt.host_steps import HostClassification

        return HostClassification()

    def cuda_steps(self, gpu: Gpu, batch: int) -> ClassificationSteps[DeviceArray, DeviceArray]:
        from radedge.pipelines.dbt.cuda_steps import CudaClassification

        return CudaClassification(gpu, batch)
