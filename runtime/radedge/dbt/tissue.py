"""Where in a slice there is anything to see.

Tissue is whatever the stretch leaves brighter than black. So nothing that a detector could tell from
the background is ever outside its box: a label, a marker or a noisy background only makes it larger.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from radedge.bundle import GraphFile
from radedge.contrast import Span
from radedge.cuda.arrays import DeviceArray, GpuImage
from radedge.geometry import Box, Window
from radedge.running.contract import BufferSpec, Picture, Runner
from radedge.running.stream import run_one
from radedge.volumes import Stored

if TYPE_CHECKING:
    from radedge.cuda.gpu import Gpu
    from radedge.dbt.cuda_steps import CudaTissue


def survey(values: Stored) -> tuple[Span, Box]:
    """The least and largest value, and the tissue's box. That is empty if the slice is flat."""
    if values.strides[1] < 0:  # NumPy is many times slower against the grain.
        span, box = survey(values[::-1, ::-1])
        return span, box.turned(values.shape[:2]) if box.width else box
    by_row = values.max(axis=1)
    low, high = int(values.min()), int(by_row.max())
    if low == high:
        return (low, high), Box(0, 0, 0, 0)
    faintest = low - (low - high) // 255
    rows, columns = (np.flatnonzero(line >= faintest).tolist() for line in (by_row, values.max(axis=0)))
    return (low, high), Box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)


def tissue_on_gpu(runner: Runner, image: GpuImage) -> Box:
    """``runner`` runs a ``TissuePipeline``. Only the box comes to the host."""
    picture = Picture(image, Window.whole((image.shape[0], image.shape[1]), 1))
    x0, x1, y0, y1 = run_one(runner, picture)["tissue"].tolist()
    return Box(x0, y0, x1 + 1, y1 + 1) if x0 <= x1 else Box(0, 0, 0, 0)


class TissuePipeline:
    """Apart from detection, because its answer chooses which of the detectors' graphs is replayed."""

    graphs: ClassVar[Mapping[str, GraphFile]] = {}
    buffers: ClassVar[Mapping[str, BufferSpec]] = {"tissue": BufferSpec((4,), "int32", returned=True)}

    def run(
        self,
        steps: CudaTissue,
        engines: Mapping[str, Callable[[], None]],
        frames: DeviceArray,
        buffers: Mapping[str, DeviceArray],
    ) -> None:
        steps.find_tissue(frames, buffers["tissue"])

    def host_steps(self) -> Any:
        raise NotImplementedError("A slice on the host goes to survey.")

    def cuda_steps(self, gpu: Gpu, batch: int) -> CudaTissue:
        from radedge.dbt.cuda_steps import CudaTissue

        return CudaTissue(gpu)
