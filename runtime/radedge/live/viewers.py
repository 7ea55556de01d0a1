"""What the open pages ask for: the newest picture, a frozen frame, a save, and the scan area.

Each page asks for a picture when it is ready, so none has a queue. A picture and its verdict are one message,
so they cannot be mismatched.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from radedge.core.geometry import Box
from radedge.core.results import Classification, Provenance
from radedge.errors import InputError, RadedgeError, UsageError
from radedge.live import messages
from radedge.live.messages import Message
from radedge.live.scans import Scan, Screen
from radedge.live.session import Session, View
from radedge.live.sources import Gap
from radedge.live.verdicts import Analysis
from radedge.outputs.folder import RESULTS
from radedge.outputs.writer import Writer
from radedge.pipelines.radformer.pictures import draw
from radedge.system.files import create, sync

log = logging.getLogger(__name__)

TABS = FROZEN = 8  # Beyond these, the least recently used is forgotten.
SCAN = "scan.png"
_WAIT = 0.5  # Seconds that a request waits for a change.
_GONE = "That frame is no longer held. Freeze another."

T = TypeVar("T")


class GoneError(RadedgeError):
    """A page has asked for a frame that is no longer held."""


class Request(NamedTuple):
    tab: str
    id: str
    """Of the message that the page shows."""
    box: Box | None = None
    room: tuple[int, int] = (1920, 1200)
    """The width and height, in the screen's own pixels, that the page has for a picture."""


@dataclass
class Frozen:
    scan: Scan
    result: Classification
    warning: str
    """That the picture was stuck, if the page said so."""
    folder: Path | None = None


class Viewers:
    """Any thread may call it. It takes no lock that the model's thread waits on for more than a moment."""

    def __init__(self, session: Session, provenance: Provenance, output: Path) -> None:
        self._session, self._output = session, output
        source = session.source
        self._about = provenance.to_dict() | {"source": source.title, "recorded": source.recorded}
        self._run = secrets.token_hex(4)  # A page outlives a restart, and its ids must not name new frames.
        self._lock, self._encoding, self._drawing = threading.Lock(), threading.Lock(), threading.Lock()
        self._sent: dict[str, deque[tuple[str, View]]] = {}
        self._frozen: dict[str, Frozen] = {}
        self._encoded: tuple[Scan | None, dict[int, Message]] = None, {}

    def next(self, request: Request) -> Message:
        """What is current, once it is not what the page shows, or after a short wait."""
        asked, session = time.monotonic(), self._session
        run, _, last = request.id.partition("-")
        turn, current = session.watch(int(last) if run == self._run and last.isdecimal() else -1, _WAIT)
        message: Message = {"id": f"{self._run}-{turn}", "about": self._about}
        message["counts"] = session.analysed, session.declined, session.dropped
        message["has_screen"] = session.area.screen is not None
        if isinstance(current, Gap):
            return message | {"state": current.state, "reason": current.reason}
        with self._lock:
            # A page has one request under way, so it shows one of the last two pictures that it was sent.
            sent = _recall(self._sent, request.tab, deque(maxlen=2), TABS)
            if not sent or sent[-1][0] != message["id"]:
                sent.append((message["id"], current))
        scan, verdict, figures = current
        message |= self._picture(scan, request.room) | {"warning": messages.warning(scan), "figures": figures}
        # Counted from the request, so that time in transit is not added to it.
        message["life"] = scan.captured + session.max_age - asked
        if isinstance(verdict, Gap):
            return message | {"state": verdict.state, "reason": verdict.reason}
        life = verdict.scan.captured + session.max_age - asked
        return message | {"state": "live", "verdict": messages.moving(verdict) | {"life": life}}

    def freeze(self, request: Request) -> Message:
        """Holds the frame whose verdict this page shows, however many have come since. Other pages go on.

        If it shows none yet, its picture is analysed now.
        """
        with self._lock:
            if not (view := dict(self._sent.get(request.tab, ())).get(request.id)):
                raise GoneError(_GONE)
        scan, result = view.scan, view.verdict
        if isinstance(result, Analysis):
            frozen = Frozen(result.scan, result.result, messages.warning(scan))
        elif isinstance(own := self._session.analyse(scan), Gap):
            raise InputError(own.reason)
        else:
            frozen = Frozen(scan, own, messages.warning(scan))
        with self._lock:
            frozen = _recall(self._frozen, request.id, frozen, FROZEN)
        factor = messages.reduction(frozen.scan.shown, request.room)
        return messages.picture(frozen.scan, factor, quality=95) | {
            "verdict": messages.still(frozen.result),
            "warning": frozen.warning,
            "clock": f"{frozen.scan.clock:%Y-%m-%d %H:%M:%S}",
        }

    def save(self, request: Request) -> Message:
        """A second tap, or another page that froze the same frame, gets the same folder."""
        with self._lock:
            if not (frozen := self._frozen.get(request.id)):
                raise GoneError(_GONE)
        with self._drawing:
            if not (frozen.folder and frozen.folder.exists()):
                frozen.folder = save(frozen, self._output)
                log.info("Saved %s", frozen.folder)
            return {"folder": frozen.folder.name}

    def screen(self, request: Request) -> Message:
        """The whole frame, banner and all, for a user who has asked to drag out the scan area on it."""
        screen = self._screen()
        return {
            "id": screen.size,
            "jpeg": messages.jpeg(screen.picture(), 85),
            "region": reduce(Box.joined, screen.bounds),
            "aspect": screen.aspect,
            "area": reduce(Box.joined, screen.panes) if screen.panes else None,
            "by_hand": screen.by_hand,
        }

    def area(self, request: Request) -> Message:
        """Sets the scan area for every page, or with no box goes back to the usual one."""
        if (screen := self._screen()).size != request.id:
            raise GoneError("The screen's size has changed. Press Done, and then Scan area again.")
        try:
            self._session.area.choose(screen, request.box)
        except OSError as error:
            return {"unkept": f"{error.strerror}. Check the output folder."}
        return {}

    def finish(self) -> None:
        """Waits for a save that is under way."""
        with self._drawing, self._lock:
            self._frozen.clear()

    def _screen(self) -> Screen:
        if (screen := self._session.area.screen) is None:
            raise GoneError("There is no screen to show, as no usable frame has come.")
        return screen

    def _picture(self, scan: Scan, room: tuple[int, int]) -> Message:
        """Pages of one size share one encoding."""
        factor = messages.reduction(scan.shown, room)
        with self._encoding:
            if self._encoded[0] is not scan:
                self._encoded = scan, {}
            if factor not in (sizes := self._encoded[1]):
                sizes[factor] = messages.picture(scan, factor, quality=85)
            return sizes[factor]


def check_output(output: Path) -> None:
    """At the start, and not when there is something to lose. It makes nothing."""
    existing = next(path for path in (output.absolute(), *output.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{output}: frames could not be saved there. Give a folder that you may write with -o."
        )


def save(frozen: Frozen, output: Path) -> Path:
    """Gives the folder, which is whole and on the disk, or raises ``OSError`` and leaves none."""
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The random ending keeps two saves apart even on a cart whose clock starts afresh at each boot.
    folder = Path(tempfile.mkdtemp(prefix=f"{frozen.scan.clock:%Y%m%d-%H%M%S}-", dir=output))
    try:
        _write(frozen, folder)
        for path in (*folder.rglob("*"), folder, output):  # A cart is switched off at the wall.
            sync(path)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _write(frozen: Frozen, folder: Path) -> None:
    scan, result = frozen.scan, frozen.result
    if frozen.warning:
        result = replace(result, notes=(frozen.warning, *result.notes))
    writer = Writer(folder, {str(result.source): 0})
    line = result.to_dict() | {
        "captured": scan.clock.isoformat(timespec="milliseconds"),
        **({"stuck": True} if frozen.warning else {}),
        "picture": writer.add_picture(result.source, draw(scan.pixels, result, warning=frozen.warning)),
        "arrays": writer.add_arrays(result.source, result.frame, result.to_arrays()),
        "scan": SCAN,
    }
    with create(folder / SCAN) as file:
        Image.fromarray(scan.picture()).save(file, "PNG", compress_level=1)
    with create(folder / RESULTS) as file:
        file.write(json.dumps(line).encode() + b"\n")


def _recall(store: dict[str, T], key: str, new: T, limit: int) -> T:
    store[key] = store.pop(key, new)
    if len(store) > limit:
        del store[next(iter(store))]
    return store[key]
