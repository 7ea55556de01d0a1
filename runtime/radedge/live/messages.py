"""What the page is told. A picture and its overlay are one message, so they cannot be mismatched."""

from __future__ import annotations

import base64
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from radedge.core.results import Classification, softmax
from radedge.live.history import WINDOW
from radedge.live.session import Analysis
from radedge.outputs.drawing import colour_of
from radedge.pipelines.radformer.pictures import draw

Message = dict[str, Any]

_LONGEST_SIDE = 1600  # A larger region is sent at a whole fraction of its size.
_STILL = 2.0  # Seconds. A scanner slower than its video output repeats each picture a few times.


def moving(analysis: Analysis) -> Message:
    """Only the region's pixels leave the process. The page draws the overlay, to spare the CPU here."""
    result, now = analysis.result, analysis.captured
    scan = analysis.pixels[result.region.slices]
    if (factor := -(-max(scan.shape[:2]) // _LONGEST_SIDE)) > 1:
        scan = np.asarray(Image.fromarray(scan).reduce(factor))
    message = _verdict(result, analysis.smoothed)
    if analysis.unchanged >= _STILL:
        message["notes"].append(
            f"The picture has not changed for {analysis.unchanged:.0f} s: the scanner is frozen, or its "
            "signal is lost."
        )
    return message | {
        "jpeg": _jpeg(scan, 85),
        "size": analysis.pixels.shape[1::-1],
        "region": result.region,
        "analysed_area": result.analysed_area,
        "roi": result.roi.box,
        "heat_map": result.heat_map.tolist(),
        # From 0, the oldest that is shown, to 1, this frame.
        "trace": [
            [round(1 + (time - now) / WINDOW, 3), values and [round(value, 3) for value in values]]
            for time, values in analysis.trace
        ],
        "figures": analysis.figures,
    }


def frozen(analysis: Analysis) -> Message:
    """This frame alone, with no smoothing: just what Save writes."""
    result = analysis.result
    heads = {head: softmax(logits) for head, logits in result.logits.items()}
    return _verdict(result, tuple(result.probabilities.tolist())) | {
        "jpeg": _jpeg(np.asarray(draw(analysis.pixels, result)), 95),
        "clock": f"{analysis.clock:%Y-%m-%d %H:%M:%S}",
        "heads": [[head, result.classes[odds.argmax()], float(odds.max())] for head, odds in heads.items()],
        "attention": result.attention[..., 1].mean(axis=(1, 2)).tolist(),  # To the ROI's token, by layer.
    }


def _verdict(result: Classification, probabilities: tuple[float, ...]) -> Message:
    return {
        "frame": result.frame,
        "classes": [[name, "#{:02x}{:02x}{:02x}".format(*colour_of(name))] for name in result.classes],
        "probabilities": probabilities,
        "words": [[word.id, word.weight, word.lexicon] for word in result.words],
        "notes": list(result.notes),
    }


def _jpeg(pixels: Any, quality: int) -> str:
    # imagecodecs releases the GIL.
    return base64.b64encode(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=quality)).decode()
