"""What a PACS is to a run, whichever protocol it speaks, and how its faults are waited out."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydicom import uid

from radedge.errors import UsageError
from radedge.pacs.network import DeniedError, PacsError
from radedge.pacs.scp import Limits

log = logging.getLogger(__name__)

T = TypeVar("T")

CLASSES = {
    "sr": uid.ComprehensiveSRStorage,
    "sc": uid.SecondaryCaptureImageStorage,
    "pr": uid.GrayscaleSoftcopyPresentationStateStorage,
}

Level = Literal["STUDY", "SERIES", "IMAGE"]
UNIQUE: dict[Level, str] = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}
MOST_MATCHES = 2_000_000
NO_STUDY = "2.25.1"  # A UID to ask for when any answer will do.

Match = dict[str, str]  # By keyword. What the PACS does not know is empty.
# Is given a whole file, and its UID if that is known. Says whether it was wanted, and then has moved it.
Keep = Callable[[Path, str], bool]

_TRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 0.25, 30


class Reply(NamedTuple):
    matches: list[Match]
    cut: bool = False
    """Whether the PACS showed that there are more. Many cut a reply short without a word."""


class GoneError(PacsError):
    """A PACS has been given up for this run."""


class Pacs(ABC):
    """Each of its three services may be used by another thread. They raise ``PacsError``."""

    particulars = "its address"
    """What to check if it never answers."""
    connections = 1
    """How many threads may fetch at once."""
    batch = 1
    """The most instances that are worth asking for together."""

    def __init__(self, address: str, patience: float) -> None:
        """``patience`` is how many seconds an outage may last."""
        self.address, self._patience = address, patience
        self._closing, self._waiting = threading.Event(), threading.Lock()
        self._gone = ""

    @abstractmethod
    def find(self, level: Level, keys: Match, expected: int | None = None) -> Reply:
        """An empty key is only asked for. With ``expected`` matches, no further page is."""

    @abstractmethod
    def fetch(
        self,
        study: str,
        series: str,
        uids: Sequence[str],
        classes: Collection[str],
        limits: Limits,
        keep: Keep,
    ) -> None:
        """These instances as they are stored, or with no ``uids`` the whole series. Not all need come.

        ``classes`` are the SOP classes that they may have. Raises ``OSError`` for a fault of the disk.
        """

    @abstractmethod
    def store(self, files: Mapping[Path, uid.UID]) -> Iterator[tuple[Path, str | None]]:
        """Is given each file's SOP class. Gives each with None, or with a clause that says why it failed."""

    @abstractmethod
    def check(self) -> None:
        """Raises ``PacsError`` unless it is up. A destination need not answer queries."""

    def close(self) -> None:
        """Any thread that waits for it gives up."""
        self._closing.set()

    def patiently(self, action: Callable[[], T]) -> T:
        """Tries a few times, and waits while the PACS is down. Raises ``GoneError`` if it stays so."""
        tries = 0
        while not (self._gone or self._closing.is_set()):
            try:
                return action()
            except DeniedError as error:
                self._gone = str(error)
            except PacsError:
                self._wait_until_up()
                if (tries := tries + 1) >= _TRIES and not self._gone:
                    raise
                self._closing.wait(_FIRST_PAUSE * (tries - 1))
        raise GoneError(self._gone or "the run was stopped")

    def _wait_until_up(self) -> None:
        with self._waiting:  # One thread asks for all.
            deadline, pause = time.monotonic() + self._patience, _FIRST_PAUSE
            while not (self._gone or self._closing.is_set()):
                try:
                    self.check()
                except PacsError as error:
                    if isinstance(error, DeniedError) or (left := deadline - time.monotonic()) <= 0:
                        self._gone = str(error)
                        return
                    if pause == _FIRST_PAUSE and not self._closing.is_set():
                        log.warning("%s. Waiting for it, for up to %g s.", error, self._patience)
                    self._closing.wait(min(pause, left))
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    if pause > _FIRST_PAUSE:
                        log.info("%s answers again.", self.address)
                    return


def classes_named(kinds: str) -> set[uid.UID]:
    """From the text of ``--send``."""
    names = {kind.strip().lower() for kind in kinds.split(",")}
    if not names <= CLASSES.keys():
        raise UsageError(f"--send: {kinds!r} is not known. Give any of {','.join(CLASSES)}.")
    return {CLASSES[name] for name in names}
