"""What the open pages are sent, and the frames that they freeze and save.

Each page asks for the newest frame when it is ready, so none has a queue. A picture and its overlay are one
message, so they cannot be mismatched.
"""

from __future__ import annotations

import base64
import json
import logging
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import imagecodecs
import numpy as np
from PIL import Image

from radedge.core.geometry import Box
from radedge.core.results import Classification, Provenance, softmax
from radedge.errors import RadedgeError, UsageError
from radedge.live.session import WINDOW, Analysis, Session
from radedge.live.sources import Gap
from radedge.outputs.drawing import colour_of
from radedge.outputs.folder import RESULTS
from radedge.outputs.writer import Writer
from radedge.pipelines.radformer.pictures import draw
from radedge.system.files import create, sync

log = logging.getLogger(__name__)

TABS = FROZEN = 8  # Beyond these, the least recently used is forgotten.
SCAN = "scan.png"
_LONGEST_SIDE = 1600  # A larger region is sent at a whole fraction of its size.
_STILL = 2.0  # Seconds. A scanner slower than its video output repeats each picture a few times.
_WAIT = 0.5  # Seconds that a request waits for a change.

T = TypeVar("T")
Message = dict[str, Any]


class GoneError(RadedgeError):
    """A page has asked for a frame that is no longer held."""


@dataclass
class _Frozen:
    analysis: Analysis
    folder: Path | None = None


class Viewers:
    """Any thread may call it. It takes no lock that the model's thread waits on for more than a moment."""

    def __init__(self, session: Session, provenance: Provenance, output: Path) -> None:
        self._session, self._output = session, output
        source = session.source
        self._about = provenance.to_dict() | {"source": source.title, "recorded": source.recorded}
        self._run = secrets.token_hex(4)  # A page outlives a restart, and its ids must not name new frames.
        self._lock, self._encoding, self._drawing = threading.Lock(), threading.Lock(), threading.Lock()
        self._sent: dict[str, deque[tuple[str, Analysis]]] = {}
        self._frozen: dict[str, _Frozen] = {}
        self._encoded: tuple[Analysis | None, Message] = None, {}

    def next(self, tab: str, id: str) -> Message:
        """What is current, once it is not ``id``, or after a short wait."""
        asked, session = time.monotonic(), self._session
        run, _, last = id.partition("-")
        turn, current = session.watch(int(last) if run == self._run and last.isdecimal() else -1, _WAIT)
        message: Message = {"id": f"{self._run}-{turn}", "about": self._about}
        message["counts"] = session.analysed, session.declined, session.dropped
        message["has_screen"] = session.screen is not None
        if isinstance(current, Gap):
            return message | {"state": current.state, "reason": current.reason}
        with self._lock:
            # A page has one request under way, so it shows one of the last two frames that it was sent.
            sent = _recall(self._sent, tab, deque(maxlen=2), TABS)
            if not sent or sent[-1][1] is not current:
                sent.append((message["id"], current))
        with self._encoding:
            if self._encoded[0] is not current:
                self._encoded = current, moving_message(current)
            message |= self._encoded[1]
        # Counted from the request, so that time in transit is not added to a verdict's life.
        return message | {"state": "live", "life": current.captured + session.max_age - asked}

    def freeze(self, tab: str, id: str) -> Message:
        """Holds the frame that this page shows, however many have come since. Other pages go on."""
        with self._lock:
            if not (analysis := dict(self._sent.get(tab, ())).get(id)):
                raise GoneError("That frame is no longer held. Freeze another.")
            _recall(self._frozen, id, _Frozen(analysis), FROZEN)
        with self._drawing:
            return frozen_message(analysis)

    def save(self, tab: str, id: str) -> Message:
        """A second tap, or another page that froze the same frame, gets the same folder."""
        with self._lock:
            if not (frozen := self._frozen.get(id)):
                raise GoneError("That frame is no longer held. Freeze another.")
        with self._drawing:
            if not (frozen.folder and frozen.folder.exists()):
                frozen.folder = save(frozen.analysis, self._output)
                log.info("Saved %s", frozen.folder)
            return {"folder": frozen.folder.name}

    def screen(self, tab: str, id: str) -> Message:
        """The whole frame, banner and all, for a user who has asked to drag out a region on it."""
        if (pixels := self._session.screen) is None:
            raise GoneError("There is no screen to show: no frame has come, or the scan area is fixed.")
        return {"jpeg": _jpeg(pixels, 85), "size": pixels.shape[1::-1], "region": Box.whole(pixels.shape)}

    def finish(self) -> None:
        """Waits for a save that is under way."""
        with self._drawing, self._lock:
            self._frozen.clear()


def moving_message(analysis: Analysis) -> Message:
    """The page draws the overlay, to spare the CPU here."""
    result, now = analysis.result, analysis.captured
    scan = analysis.scan()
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
        "region": analysis.shown,
        "aspect": result.aspect,
        "covered": result.covered,
        "windows": len(result.windows),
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


def frozen_message(analysis: Analysis) -> Message:
    """This frame alone, with no smoothing: just what Save writes."""
    result = analysis.result
    heads = {head: softmax(logits) for head, logits in result.logits.items()}
    return _verdict(result, tuple(result.probabilities.tolist())) | {
        "jpeg": _jpeg(np.asarray(draw(analysis.pixels, result)), 95),
        "clock": f"{analysis.clock:%Y-%m-%d %H:%M:%S}",
        "heads": [[head, result.classes[odds.argmax()], float(odds.max())] for head, odds in heads.items()],
        "attention": result.attention[..., 1].mean(axis=(1, 2)).tolist(),  # To the ROI's token, by layer.
    }


def check_output(output: Path) -> None:
    """At the start, and not when there is something to lose. It makes nothing."""
    existing = next(path for path in (output.absolute(), *output.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{output}: frames could not be saved there. Give a folder that you may write with -o."
        )


def save(analysis: Analysis, output: Path) -> Path:
    """Gives the folder, which is whole and on the disk, or raises ``OSError`` and leaves none."""
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The random ending keeps two saves apart even on a cart whose clock starts afresh at each boot.
    folder = Path(tempfile.mkdtemp(prefix=f"{analysis.clock:%Y%m%d-%H%M%S}-", dir=output))
    try:
        _write(analysis, folder)
        for path in (*folder.rglob("*"), folder, output):  # A cart is switched off at the wall.
            sync(path)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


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


def _write(analysis: Analysis, folder: Path) -> None:
    result = analysis.result
    writer = Writer(folder, {str(result.source): 0})
    line = result.to_dict() | {
        "captured": analysis.clock.isoformat(timespec="milliseconds"),
        "picture": writer.add_picture(result.source, draw(analysis.pixels, result)),
        "arrays": writer.add_arrays(result.source, result.frame, result.to_arrays()),
        "scan": SCAN,
    }
    with create(folder / SCAN) as file:
        Image.fromarray(analysis.scan()).save(file, "PNG", compress_level=1)
    with create(folder / RESULTS) as file:
        file.write(json.dumps(line).encode() + b"\n")


def _recall(store: dict[str, T], key: str, new: T, limit: int) -> T:
    store[key] = store.pop(key, new)
    if len(store) > limit:
        del store[next(iter(store))]
    return store[key]
