"""The sequence from a batch of crops to their classes and explanations, written once for every device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from radedge.bundle import GraphFile
from radedge.dbt.settings import CLASSIFIER, MAX_RANKED
from radedge.running.contract import BufferSpec, graph_buffers

if TYPE_CHECKING:
    from radedge.cuda.arrays import DeviceArray
    from radedge.cuda.gpu import Gpu
    from radedge.dbt.host_detection import Array, HostSlices

F = TypeVar("F", contravariant=True)
B = TypeVar("B", contravariant=True)

LEVELS = (np.arange(256, dtype=np.float32) / np.float32(127.5) - np.float32(1))[None]


class ClassificationSteps(Protocol[F, B]):
    def prepare_crops(self, crops: F, images: B) -> None:
        """Resize as Pillow does, and look up ``LEVELS``."""

    def rank_prototypes(self, maps: B, ids: B) -> None:
        """By their best similarity, with the lowest id on a tie."""

    def box_prototypes(self, maps: B, ids: B, boxes: B) -> None:
        """x0, y0, x1, y1 around the top 5% of each ranked map, once enlarged to the crop."""


class ClassificationPipeline:
    def __init__(self, graphs: Mapping[str, GraphFile]) -> None:
        self.graphs = {CLASSIFIER: graphs[CLASSIFIER]}
        ranked = min(graphs[CLASSIFIER].signature.outputs["similarity_maps"][0], MAX_RANKED)
        self.buffers = graph_buffers(self.graphs, "crop", "similarity_maps", "logits") | {
            "prototype_ids": BufferSpec((ranked,), "int32", returned=True),
            "prototype_boxes": BufferSpec((ranked, 4), "int32", returned=True),
        }

    def run(
        self,
        steps: ClassificationSteps[F, B],
        engines: Mapping[str, Callable[[], None]],
        frames: F,
        buffers: Mapping[str, B],
    ) -> None:
        b = buffers
        steps.prepare_crops(frames, b["crop"])
        engines[CLASSIFIER]()  # crop → similarity_maps, logits
        steps.rank_prototypes(b["similarity_maps"], b["prototype_ids"])
        steps.box_prototypes(b["similarity_maps"], b["prototype_ids"], b["prototype_boxes"])

    def host_steps(self) -> ClassificationSteps[HostSlices, Array]:
        from radedge.dbt.host_classification import HostClassification

        return HostClassification()

    def cuda_steps(self, gpu: Gpu, batch: int) -> ClassificationSteps[DeviceArray, DeviceArray]:
        from radedge.dbt.cuda_steps import CudaClassification

        return CudaClassification(gpu, batch)
