"""A Pillow image of any mode as grey or RGB."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.frames import Pixels
from radedge.readers.depth import Samples


def from_pillow(image: Image.Image) -> Pixels:
    """A new array, H×W or H×W×3. For 8-bit modes it equals ``convert("RGB")``, which drops alpha."""
    return Samples(full_depth(image)).narrow()


def full_depth(image: Image.Image) -> NDArray[Any]:
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these at 255
        return np.asarray(image)
    if image.mode in ("L", "RGB"):
        return np.array(image)
    if image.mode in ("1", "LA", "La"):
        return np.array(image.getchannel(0).convert("L"))
    if image.mode == "P":  # straight to RGB, Pillow warns about a palette's transparency
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))
