"""The host's twin of resample.cuh, which both classifiers' inputs go through."""

from __future__ import annotations

import numpy as np
from PIL import Image

from radedge.frames import Pixels
from radedge.geometry import Window


def resample(pixels: Pixels, window: Window) -> Pixels:
    """The window's square."""
    source = as_image(pixels[window.region.slices])
    # One pass a call: given both at once, Pillow swaps their order for a very tall picture.
    wide = source.resize((window.width, source.height), Image.Resampling.BILINEAR)
    kept = wide.crop((window.left, 0, window.left + window.side, source.height))
    tall = kept.resize((window.side, window.height), Image.Resampling.BILINEAR)
    return np.asarray(tall)[window.top : window.top + window.side]


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels))
