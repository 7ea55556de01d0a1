"""Decodes a volume's slices. Those that a GPU decodes stay there, and are cut and reduced there too."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from radedge.core.contrast import Span, is_blank
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.volumes import DECODERS, Slice, Stored, Volume
from radedge.cuda.arrays import DeviceArray, GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.cuda.jpeg2000 import GpuDecoder
from radedge.errors import BlankFrameError, DeclinedError, DeviceError, NonFiniteError
from radedge.execution.stream import feed
from radedge.pipelines.dbt.cuda_steps import TASKS, CudaSlices
from radedge.pipelines.dbt.previews import reduction
from radedge.pipelines.dbt.tissue import Surveyed, cleaned, may_need_cleaning, read_slice
from radedge.system.cores import usable_cores

log = logging.getLogger(__name__)

_ALIGNMENT = 256
_SPARE = 2  # Further slice-sized buffers: one for crops and previews, one for the slice that is checked.
_SHORT_BATCH = 8  # Slices decoded at once, if the volume does not fit.


Slices = Generator[tuple[int, Surveyed], None, None]
Shortcut = Callable[[int], Surveyed | None]  # Gives a slice for less than decoding it whole, if it can.


class DecoderError(Exception):
    """The GPU cannot decode a volume, or was wrong, so nothing that came from it may be used."""


class _Decoded(NamedTuple):
    slice: Surveyed
    suspect: bool
    """Whether it may need cleaning, which is done on the host."""


class _Held(NamedTuple):
    score: float
    image: GpuImage
    span: Span


class SliceMemory:
    """Streams and memory for one volume at a time. The memory grows to ``budget`` bytes, and is kept."""

    def __init__(self, device: Device, decoder: GpuDecoder, budget: int) -> None:
        self.gpu, self.decoder, self.budget = Gpu(device), decoder, budget
        self._address = self._size = 0
        with self.gpu.in_use():
            self.gpu.resources.callback(self._free)
            self.steps = CudaSlices(self.gpu)

    @contextmanager
    def holding(self, volume: Volume, searching: int, as_published: bool) -> Iterator[GpuSlices]:
        """Raises ``DecoderError``, in place of whatever the block gave, if the decoder was wrong."""
        with closing(GpuSlices(volume, self, searching, as_published)) as slices:
            try:
                yield slices
            except (BlankFrameError, DeclinedError, NonFiniteError):
                slices.confirm()
                raise
            slices.confirm()

    def reserve(self, size: int) -> int:
        with self.gpu.in_use() as device:
            if size > self._size:
                self._free()  # It waits for the whole GPU, so the memory doubles.
                size = max(size, min(1 << size.bit_length(), self.budget))
                try:
                    self._address, self._size = device.allocate(size), size
                except DeviceError:  # Another program may have taken the memory.
                    raise DecoderError(f"the GPU has no {size >> 20} MiB for its slices") from None
        return self._address

    def _free(self) -> None:
        if self._size:
            self._size = 0
            self.gpu.device.free(self._address)


class GpuSlices:
    """``searching`` is how many slices the detectors may have taken and not yet given to ``keep``."""

    def __init__(self, volume: Volume, memory: SliceMemory, searching: int, as_published: bool) -> None:
        assert volume.codestreams is not None
        self._as_published = as_published
        self._volume, self._codestreams, self._memory = volume, volume.codestreams, memory
        self._shape = volume.codestreams.shape
        self._size = -(-2 * math.prod(self._shape) // _ALIGNMENT) * _ALIGNMENT
        passing = 2 * _SHORT_BATCH + searching
        places = min(max(memory.budget // self._size - _SPARE, passing), len(volume))
        # A volume that fits is decoded as early as can be. Any other keeps one batch ahead.
        self._batch, self._ahead, self._room = (
            (TASKS, places, places) if places == len(volume) else (_SHORT_BATCH, 1, places - passing)
        )
        start = memory.reserve((places + _SPARE) * self._size)
        self._scratch, self._sample, *self._free = (start + n * self._size for n in range(places + _SPARE))
        self._held: dict[int, _Held] = {}
        self._reference: tuple[int, Future[Stored]] | None = None
        self._warned = False
        self._reading, self._decoding, self._checking = (
            ThreadPoolExecutor(1, f"radedge-{job}") for job in ("read", "decode", "check")
        )

    def __contains__(self, index: int) -> bool:
        return index in self._held

    def decode(self, indices: Sequence[int]) -> Slices:
        """In order. The CPU decodes again any slice that comes back missing, blank or too bright."""
        self._free += [self._held.pop(index).image.address for index in indices if index in self._held]
        coming: deque[tuple[Sequence[int], Future[list[_Decoded | None]]]] = deque()
        for start in range(0, len(indices), self._batch):
            batch = indices[start : start + self._batch]
            data = self._reading.submit(list, map(self._codestreams.fetch, batch))
            coming.append((batch, self._decoding.submit(self._decode, batch, data)))
            while len(coming) > (self._ahead if start + self._batch < len(indices) else 0):
                batch, slices = coming.popleft()
                yield from self._completed(dict(zip(batch, slices.result(), strict=True)))

    def keep(self, index: int, image: GpuImage, span: Span, score: float) -> None:
        """Once the detectors are done with it. ``score`` is its best box's, or 0. The best slices stay."""
        self._held[index] = _Held(score, image, span)
        if len(self._held) > self._room:
            weakest = min(self._held, key=lambda each: self._held[each].score) if score else index
            self._free.append(self._held.pop(weakest).image.address)

    def crops(self, squares: Mapping[int, tuple[int, Box]]) -> Iterator[tuple[int, GpuImage]]:
        """Stretched twice, by number, from each slice's index and a square in its stored pixels.

        They are as stored too. Each must be copied on its stream before the next is asked for.
        """
        numbers, step = list(squares), max((box.area for _, box in squares.values()), default=1)
        for group, targets in self._groups(numbers, step):
            parts: list[tuple[GpuImage, Span]] = []
            for index, box in map(squares.__getitem__, group):
                parts.append((self._held[index].image.part(box), self._held[index].span))
            with self._memory.gpu.in_use():
                crops = self._memory.steps.cut_crops(parts, targets)
            yield from zip(group, crops, strict=True)

    def previews(self, indices: Sequence[int]) -> dict[int, Pixels]:
        """Of those slices that are held."""
        factor = reduction(self._shape)
        previews: dict[int, Pixels] = {}
        rows, columns = (-(-side // factor) for side in self._shape)
        for group, targets in self._groups([index for index in indices if index in self], rows * columns):
            slices = [self._held[index] for index in group]
            shades = [self._codestreams.shades(index, self._held[index].span) for index in group]
            target = DeviceArray(targets[0], (len(group), rows, columns), np.dtype(np.uint8))
            with self._memory.gpu.in_use():
                reduced = self._memory.steps.reduce([each.image for each in slices], shades, factor, target)
            previews |= dict(zip(group, reduced, strict=True))
        return previews

    def confirm(self) -> None:
        """Raises ``DecoderError`` unless the first slice that was used is the CPU's, to the bit."""
        if self._reference:
            index, values = self._reference[0], self._reference[1].result()
            with self._memory.gpu.in_use():
                if self._memory.steps.differs(self._image(self._sample), values, self._scratch):
                    raise DecoderError(f"nvImageCodec does not reproduce frame {index}")

    def close(self) -> None:
        for pool in (self._decoding, self._reading, self._checking):
            pool.shutdown(cancel_futures=True)
        self._memory.gpu.drain()

    def _decode(self, indices: Sequence[int], data: Future[list[bytes]]) -> list[_Decoded | None]:
        gpu, steps, codestreams = self._memory.gpu, self._memory.steps, data.result()
        images = [self._image(self._free.pop()) for _ in indices]
        targets = [DeviceArray(image.address, (*self._shape, 1), image.dtype) for image in images]
        with gpu.in_use():
            steps.clear(images)
            decoded = self._memory.decoder.decode(codestreams, targets, gpu.stream)
            surveys = steps.survey(images)
        slices: list[_Decoded | None] = []
        for index, image, done, (survey, cells) in zip(indices, images, decoded, surveys, strict=True):
            if not done or is_blank(survey.span) or survey.span[1] > self._codestreams.largest:
                self._free.append(image.address)
                slices.append(None)
                continue
            if self._reference is None:
                with gpu.in_use() as device:
                    device.copy(self._sample, image.address, self._size, gpu.stream)
                self._reference = index, self._checking.submit(self._volume.decode, index)
            suspect = not self._as_published and may_need_cleaning(cells, self._volume.padding)
            slices.append(_Decoded(Surveyed(image, survey), suspect))
        return slices

    def _completed(self, slices: Mapping[int, _Decoded | None]) -> Slices:
        def on_host(item: Slice, position: int) -> Surveyed:
            decoded = slices[item.index]
            if decoded is None:
                return read_slice(self._volume, item.index, self._as_published)
            image = decoded.slice.pixels
            assert isinstance(image, GpuImage)
            with self._memory.gpu.in_use():
                values = self._memory.gpu.read(DeviceArray(image.address, self._shape, image.dtype))
            if not (clean := cleaned(values, self._volume.padding)).set_aside:
                return decoded.slice
            self._free.append(image.address)
            return clean

        doubted = [self._volume[index] for index, item in slices.items() if item is None or item.suspect]
        with closing(feed(doubted, on_host, _decoders())) as again:
            for index, item in slices.items():
                ready = item.slice if item and not item.suspect else next(again)
                if not (item or ready.blank or self._warned):
                    self._warned = True
                    message = "%s: nvImageCodec fails on frame %d, so the CPU decodes any such frame."
                    log.warning(message, self._volume.source, index)
                yield index, ready

    def _groups(self, items: Sequence[int], size: int) -> Iterator[tuple[Sequence[int], range]]:
        """As many items of ``size`` bytes at a time as the scratch memory holds, and their addresses."""
        count = min(self._size // size, TASKS)
        for start in range(0, len(items), count):
            group = items[start : start + count]
            yield group, range(self._scratch, self._scratch + len(group) * size, size)

    def _image(self, address: int) -> GpuImage:
        # A slice is whole before it is handed on. So its readers wait for a stream that is idle, and not
        # for the one on which later slices are being decoded.
        strides, idle = (2 * self._shape[1], 2), self._memory.gpu.copy_stream
        return GpuImage(address, self._shape, strides, np.dtype(np.uint16), idle, None)


def on_cpu(
    volume: Volume, indices: Sequence[int], as_published: bool, shortcut: Shortcut | None = None
) -> Slices:
    def read(item: Slice, position: int) -> tuple[int, Surveyed]:
        quick = shortcut(item.index) if shortcut else None
        return item.index, quick or read_slice(volume, item.index, as_published)

    return feed([volume[index] for index in indices], read, _decoders())


def _decoders() -> int:
    return min(usable_cores(), DECODERS)
