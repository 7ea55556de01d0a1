"""From whatever a caller passes as a frame to pixels that a runner can trust."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np
from PIL import Image

from radedge.core.frames import MAX_PIXELS, MAX_SIDE, Frame, Pixels, past_limits
from radedge.core.geometry import Box, Window
from radedge.core.volumes import Slice, Volume
from radedge.cuda.arrays import GpuImage
from radedge.errors import InputError, UsageError, WrongKindError
from radedge.execution.sequence import Picture
from radedge.readers import from_pillow
from radedge.readers.faults import SCREEN_REMEDY

# The short side is scaled to the network's, so a sliver would swell to gigabytes.
MAX_ASPECT = 50


def is_frames(item: object) -> TypeGuard[Sequence[Frame]]:
    return isinstance(item, Sequence) and len(item) > 0 and isinstance(item[0], Frame)


def single(item: object) -> object:
    """The frame of a file that has just one, so that ``model(radedge.read(path))`` works."""
    if not is_frames(item):
        return item
    if len(item) > 1:
        raise InputError(f"{item[0].source}: it has {len(item)} frames. Pass them to model.stream().")
    return item[0]


def check_stream(frames: object) -> None:
    """A path and a lone image can be iterated too, but their letters and rows are not frames."""
    if isinstance(frames, Volume | Slice):
        raise _tomosynthesis(frames)
    if isinstance(frames, str | os.PathLike):
        raise UsageError(f"{frames} is a path, not frames. Open it with radedge.read().")
    shape = tuple(getattr(frames, "shape", ()))
    if isinstance(frames, Frame | Image.Image) or len(shape) == 2 or shape[2:] in ((1,), (3,), (4,)):
        raise UsageError("stream() takes frames, and this is one image. Call the model with it instead.")


def pixels_of(item: object) -> Pixels | GpuImage:
    pixels = _array_of(item)
    _check_frame(pixels.dtype, pixels.shape)
    return pixels


def picture_of(item: object, side: int) -> Picture:
    """The centre square of the frame or of its tissue region, as the authors' code takes it."""
    pixels = pixels_of(item)
    region = (item.region if isinstance(item, Frame) else None) or Box.whole(pixels.shape)
    check_region(region, pixels.shape)
    return Picture(pixels, Window.centre_crop(region, side))


@lru_cache(maxsize=256)  # A stream's frames are alike.
def check_region(region: Box, shape: tuple[int, ...], aspect: float = 1) -> None:
    if min(region) < 0 or region.x1 > shape[1] or region.y1 > shape[0]:
        raise InputError(f"the region {tuple(region)} leaves the {shape[1]}×{shape[0]} frame. Clip it.")
    short, long = sorted((region.width, region.height * aspect))
    if min(region.width, region.height) < 1 or long > MAX_ASPECT * short:
        raise InputError(
            f"the frame is {region.width}×{region.height}, too thin to be a scan "
            f"(the limit is {MAX_ASPECT}:1). Check its shape."
        )


@lru_cache(maxsize=256)
def _check_frame(dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if dtype != np.uint8 or not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))):
        raise InputError(
            f"the frame is {dtype} of shape {shape}, not uint8 H×W or H×W×3. Convert it to grey or RGB."
        )
    if past_limits(shape[1], shape[0]):
        raise InputError(
            f"the frame is {shape[1]}×{shape[0]}, past the limit of {MAX_SIDE} a side "
            f"and {MAX_PIXELS:,} pixels. Scale it down."
        )


def _tomosynthesis(item: Volume | Slice) -> WrongKindError:
    source = (item if isinstance(item, Volume) else item.volume).source or "the input"
    return WrongKindError(f"{source}: this is breast tomosynthesis, not an ultrasound image. {SCREEN_REMEDY}")


def _array_of(item: object) -> Pixels | GpuImage:
    if isinstance(item, (np.ndarray, Frame)):
        return np.asarray(item)
    if isinstance(item, Volume | Slice):
        raise _tomosynthesis(item)
    if isinstance(item, Image.Image):
        return from_pillow(item)
    if isinstance(item, str | os.PathLike):
        raise InputError(f"{item} is a path, not a frame. Open it with radedge.read().")
    interface = getattr(item, "__cuda_array_interface__", None)
    return np.asarray(item) if interface is None else GpuImage.from_interface(interface, owner=item)
