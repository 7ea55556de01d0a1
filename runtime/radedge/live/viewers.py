"""What the open pages are looking at. Each asks for the newest frame when ready, so none has a queue."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from radedge.core.results import Provenance
from radedge.errors import RadedgeError
from radedge.live import messages
from radedge.live.captures import Gap
from radedge.live.messages import Message
from radedge.live.saving import save
from radedge.live.session import Analysis, Session

log = logging.getLogger(__name__)

TABS = FROZEN = 8  # Beyond these, the least recently used is forgotten.
_WAIT = 0.5  # Seconds that a request waits for a change.

T = TypeVar("T")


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
        message["counts"] = session.analysed, session.dropped
        if isinstance(current, Gap):
            return message | {"state": current.state, "reason": current.reason}
        with self._lock:
            # A page has one request under way, so it shows one of the last two frames that it was sent.
            sent = _recall(self._sent, tab, deque(maxlen=2), TABS)
            if not sent or sent[-1][1] is not current:
                sent.append((message["id"], current))
        with self._encoding:
            if self._encoded[0] is not current:
                self._encoded = current, messages.moving(current)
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
            return messages.frozen(analysis)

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

    def finish(self) -> None:
        """Waits for a save that is under way."""
        with self._drawing, self._lock:
            self._frozen.clear()


def _recall(store: dict[str, T], key: str, new: T, limit: int) -> T:
    store[key] = store.pop(key, new)
    if len(store) > limit:
        del store[next(iter(store))]
    return store[key]
