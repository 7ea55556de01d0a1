"""Pictures and verdicts as the page gets them. It draws the overlay itself, to spare the CPU here."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import cv2
import imagecodecs
import numpy as np

from radedge.core.classes import Floats, about_probabilities, decision_of, positive_class, softmax
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.results import Classification
from radedge.live.scans import Scan
from radedge.live.verdicts import WINDOW, Analysis
from radedge.outputs.drawing import HEAT, colour_of
from radedge.pipelines.radformer.pictures import is_clear, named_first

Message = dict[str, Any]

STUCK = 2.0  # Seconds. A scanner slower than its video output repeats each picture a few times.
_STRETCH = 1.15  # A page may enlarge a picture this much, if a quarter of the pixels will then do.


def reduction(box: Box, room: tuple[int, int]) -> int:
    """By what whole factor a picture is sent smaller. Encoding and drawing take time from the model."""
    wanted = int(_STRETCH * max(box.width / room[0], box.height / room[1]))
    return max(min(wanted, box.width, box.height), 1)


def picture(scan: Scan, factor: int, quality: int) -> Message:
    pixels = scan.picture()
    if factor > 1:
        rows, columns = (side // factor for side in pixels.shape[:2])
        whole = pixels[: rows * factor, : columns * factor]  # OpenCV is quick only on whole blocks.
        pixels = np.asarray(cv2.resize(whole, (columns, rows), interpolation=cv2.INTER_AREA), np.uint8)
    return {
        "jpeg": jpeg(pixels, quality),
        "frame": scan.frame.index,
        "region": scan.shown,
        "aspect": scan.frame.aspect,
        "by_hand": scan.by_hand,
        "notes": scan.frame.notes,
    }


def jpeg(pixels: Pixels, quality: int) -> str:
    # imagecodecs releases the GIL.
    return base64.b64encode(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=quality)).decode()


def warning(scan: Scan) -> str:
    if scan.unchanged < STUCK:
        return ""
    return (
        f"The picture has not changed for {scan.unchanged:.0f} s. "
        "The scanner is frozen, or its signal is lost."
    )


def moving(analysis: Analysis) -> Message:
    now = analysis.scan.captured
    return _verdict(analysis.result, analysis.smoothed, maps=False) | {
        "scene": analysis.scene,
        # From 0, the oldest that is shown, to 1, this frame.
        "trace": [
            [round(1 + (time - now) / WINDOW, 3), values and [round(value, 2) for value in values]]
            for time, values in analysis.trace
        ],
    }


def still(result: Classification) -> Message:
    """This frame alone, with no smoothing: just what Save writes."""
    return _verdict(result, result.probabilities.tolist(), maps=True)


def _verdict(result: Classification, probabilities: Sequence[float], *, maps: bool) -> Message:
    classes, decision = result.classes, decision_of(result.classes)
    heads = {head: softmax(logits) for head, logits in result.logits.items()}
    return {
        "frame": result.frame,
        "label": result.label,
        "classes": [[name, "#{:02x}{:02x}{:02x}".format(*colour_of(name))] for name in classes],
        "probabilities": probabilities,
        "calibrated": bool(decision and decision.calibrated),
        "cut_off": decision and decision.cut_off is not None and [positive_class(classes), decision.cut_off],
        "covered": [box for box in result.covered if box not in result.panes],
        "notes": result.notes,
        "lesion": None if is_clear(result) else _lesion(result, maps=maps),
        "details": {
            "meaning": about_probabilities(classes),
            "heads": [[head, classes[odds.argmax()], float(odds.max())] for head, odds in heads.items()],
            "attention": result.attention[..., 1].mean(axis=(1, 2)).tolist(),  # To the ROI, by layer.
            "words": [[word.id, word.weight] for word in result.words],
            "windows": len(result.windows),
            "second_look": result.second_look,
        },
    }


def _lesion(result: Classification, *, maps: bool) -> Message:
    """All that points at a part of the scan. Words that share a term are one reason."""
    words = result.words
    groups: dict[str, list[int]] = {}
    for place in named_first(words):
        groups.setdefault(words[place].lexicon or f"Unnamed pattern {words[place].id}", []).append(place)
    weights = {name: sum(words[place].weight for place in places) for name, places in groups.items()}
    strongest = max(*weights.values(), 1e-30)
    return {
        "roi": result.roi.box,
        "colours": HEAT.tolist(),
        "heat": _map(result.heat_map, result.analysed_area),
        "reasons": [
            {
                "name": name,
                "named": bool(words[places[0]].lexicon),
                "strength": max(weights[name] / strongest, 0),
                "heat": maps and _map(result.word_maps[places].sum(axis=0), result.word_area),
            }
            for name, places in groups.items()
        ],
    }


def _map(values: Floats, area: Sequence[float]) -> Message:
    """Levels from 0 to 100, the map's own peak."""
    levels = 100 * np.clip(values / max(values.max(), 1e-30), 0, 1)
    return {"levels": levels.round().astype(int).tolist(), "area": area}
