"""From whatever a caller passes to the tomosynthesis model to a volume."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.errors import InputError, WrongKindError
from radedge.frames import Frame
from radedge.readers.faults import check_volume, reading
from radedge.readers.grey import image_volume, plain_volume
from radedge.readers.sequence import Frames, Page
from radedge.volumes import Slice, Volume

_MAX_CHANNELS = 4


def as_volume(item: object) -> Volume:
    """A volume or one of its slices, an image from ``radedge.read``, or an array.

    An array is uint8 or uint16, H×W or slices×H×W. It is not copied until a slice is decoded.
    """
    if isinstance(item, Volume):
        return item
    if isinstance(item, Slice):
        return _alone(item.volume, item.index)
    if isinstance(item, Frames | Page) and item.image:
        with reading(item.source):
            pages = [item.index] if isinstance(item, Page) else range(len(item))
            return image_volume(item.source, item.image, pages)
    if isinstance(item, Frames | Frame):
        raise WrongKindError(
            f"{item.source}: this is ultrasound, not tomosynthesis. Give it to `radedge classify`, or to "
            "an ultrasound model."
        )
    if isinstance(item, list) and item and isinstance(item[0], Slice):
        raise InputError(f"{item[0].volume.source}: these are some slices. Give the volume, or one slice.")
    if isinstance(item, np.ndarray):
        return _from_array(item)
    if isinstance(item, str | os.PathLike):
        raise InputError(f"{item} is a path, not a volume. Open it with radedge.read().")
    raise InputError(
        f"the input is of type {type(item).__name__}, not a volume. Give what radedge.read() returns, or a "
        "NumPy array."
    )


def _alone(volume: Volume, index: int) -> Volume:
    return replace(
        volume,
        depths=(0,),
        decode=lambda _: volume.decode(index),
        display=lambda _: volume.display(index),
        codestreams=None,
    )


def _from_array(array: NDArray[Any]) -> Volume:
    found = f"the array is {array.dtype} of shape {array.shape}"
    if array.dtype.kind != "u" or array.itemsize > 2 or array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{found}, not uint8 or uint16 of H×W or slices×H×W. Convert it.")
    if array.ndim == 3 and array.shape[2] <= _MAX_CHANNELS:
        raise InputError(
            f"{found}, which could be a colour picture. Give one channel as H×W, or put the slices first."
        )
    slices = array if array.ndim == 3 else array[None]
    with reading(f"the array of shape {array.shape}"):
        check_volume(len(slices), slices.shape[2], slices.shape[1])
    return plain_volume(None, len(slices), lambda index: np.array(slices[index], np.uint16, order="C"))
