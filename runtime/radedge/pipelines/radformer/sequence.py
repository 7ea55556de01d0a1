"""RadFormer's sequence of steps, written once for every device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeVar

from radedge.bundle import GraphFile
from radedge.bundle.folder import Early
from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.results import RANKINGS
from radedge.execution.sequence import EARLY, BufferSpec, graph_buffers
from radedge.pipelines.radformer.settings import GLOBAL, HEAT_SIDE, MAP_SIDE, Settings

if TYPE_CHECKING:
    from radedge.cuda.arrays import DeviceArray
    from radedge.cuda.gpu import Gpu
    from radedge.pipelines.radformer.host_steps import Array, HostFrames

F = TypeVar("F", contravariant=True)
B = TypeVar("B", contravariant=True)


class Steps(Protocol[F, B]):
    """The image steps, over a batch of frames ``F`` and buffers ``B``. Outputs come last."""

    def flag_blank(self, frames: F, blank: B) -> None:
        """1 where the analysed area spans at most two grey levels."""

    def prepare_input(self, frames: F, image: B) -> None:
        """Resize as Pillow does, keep the centre square, and normalise."""

    def find_roi(self, channel_sum: B, heat_map: B, roi: B) -> None:
        """``roi`` is x0, y0, x1, y1 in the input, and the threshold."""

    def crop_release(self, image: B, roi: B, crop: B) -> None:
        """The local input as the authors' code makes it."""

    def crop_paper(self, frames: F, roi: B, crop: B) -> None:
        """The local input as their paper describes it."""

    def top_words(self, word_scores: B, features: B, ids: B, weights: B, maps: B) -> None:
        """Best first, with the lowest id on a tie."""


class RadFormerSequence:
    def __init__(self, settings: Settings, graphs: Mapping[str, GraphFile], words: int) -> None:
        self.settings = settings
        # The global head is in the fusion's graph, where it does not depend on the local branch.
        self.graphs = {**graphs, "fusion": replace(graphs["fusion"], early=Early("global_pooled", "logits"))}
        top = (len(RANKINGS), words)
        self.buffers = graph_buffers(graphs, "logits", "attention", STAGE_MEANS) | {
            "features": BufferSpec(graphs["local"].signature.outputs["features"], any_strides=True),
            "blank": BufferSpec((1,), "int32", returned=True),
            "heat_map": BufferSpec((HEAT_SIDE, HEAT_SIDE), returned=True),
            "roi": BufferSpec((5,), "int32", returned=True),
            "word_ids": BufferSpec(top, "int32", returned=True),
            "word_weights": BufferSpec(top, returned=True),
            "word_maps": BufferSpec((*top, MAP_SIDE, MAP_SIDE), returned=True),
        }

    def run(
        self,
        steps: Steps[F, B],
        engines: Mapping[str, Callable[[], None]],
        frames: F,
        buffers: Mapping[str, B],
    ) -> None:
        self._globally(steps, engines, frames, buffers)
        self._locally(steps, engines, frames, buffers)

    def run_if(
        self,
        wanted: Callable[[Array], bool],
        steps: Steps[HostFrames, Array],
        engines: Mapping[str, Callable[[], None]],
        frames: HostFrames,
        buffers: Mapping[str, Array],
    ) -> bool:
        """For one window on the CPU: the costly local branch runs only if the global head says so."""
        self._globally(steps, engines, frames, buffers)
        engines["fusion" + EARLY]()
        if going_on := wanted(buffers["logits"][0, GLOBAL]):
            self._locally(steps, engines, frames, buffers)
        return going_on

    def run_global(
        self, steps: Steps[F, B], engines: Mapping[str, Callable[[], None]], frames: F, b: Mapping[str, B]
    ) -> bool:
        """All that a reference needs. The outputs of the later stages are stale."""
        self._globally(steps, engines, frames, b)
        return True

    def _globally(
        self, steps: Steps[F, B], engines: Mapping[str, Callable[[], None]], frames: F, b: Mapping[str, B]
    ) -> None:
        steps.flag_blank(frames, b["blank"])
        steps.prepare_input(frames, b["image"])
        engines["global"]()  # image → global_pooled, channel_sum

    def _locally(
        self, steps: Steps[F, B], engines: Mapping[str, Callable[[], None]], frames: F, b: Mapping[str, B]
    ) -> None:
        steps.find_roi(b["channel_sum"], b["heat_map"], b["roi"])
        if self.settings.crop == "release":
            steps.crop_release(b["image"], b["roi"], b["crop"])
        else:
            steps.crop_paper(frames, b["roi"], b["crop"])
        engines["local"]()  # crop → local_pooled, features
        engines["fusion"]()  # global_pooled, local_pooled → logits, word_scores, attention
        steps.top_words(b["word_scores"], b["features"], b["word_ids"], b["word_weights"], b["word_maps"])

    def host_steps(self) -> Steps[HostFrames, Array]:
        from radedge.pipelines.radformer.host_steps import HostSteps

        return HostSteps(self.settings)

    def cuda_steps(self, gpu: Gpu, batch: int) -> Steps[DeviceArray, DeviceArray]:
        from radedge.pipelines.radformer.cuda_steps import CudaSteps

        return CudaSteps(self.settings, gpu, batch)
