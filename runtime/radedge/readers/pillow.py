"""A Pillow image of any mode as 8-bit grey or RGB."""

from __future__ import annotations

import numpy as np
from PIL import Image

from radedge.frames import Pixels
from radedge.readers.depth import to_eight_bits


def from_pillow(image: Image.Image) -> Pixels:
    """A new array, H×W or H×W×3. For 8-bit modes it equals ``convert("RGB")``, which drops alpha."""
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these at 255
        return to_eight_bits(np.asarray(image))
    if image.mode in ("L", "RGB"):
        return np.array(image)
    if image.mode in ("1", "LA", "La"):
        return np.array(image.getchannel(0).convert("L"))
    if image.mode == "P":  # straight to RGB, Pillow warns about a palette's transparency
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))
