"""Starts the node's parts, keeps them going, and stops them."""

from __future__ import annotations

import ipaddress
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydicom.uid import UID

from radedge.archive.jobs import RunConfig, WorkerLostError
from radedge.archive.pool import ProcessWorker
from radedge.errors import RadedgeError, UsageError
from radedge.node.analyser import Analyser
from radedge.node.jobs import Instance
from radedge.node.scu import StoreSCU
from radedge.node.spool import Spool
from radedge.pacs.network import Caller, Peer
from radedge.pacs.scp import STORED, UID_TAKEN, Limits, StoreSCP
from radedge.pipelines.base import Pipeline
from radedge.readers.faults import quiet
from radedge.system.tls import Tls

log = logging.getLogger(__name__)

_IDLE_SECONDS, _LONGEST_WAIT, _MINUTE, _DAY = 0.2, 60, 60, 86400


@dataclass(frozen=True)
class Service:
    configs: Sequence[RunConfig]
    spool: Path
    title: str
    host: str
    port: int
    callers: Sequence[Caller]
    destination: Peer
    classes: set[UID]
    tls_in: Tls | None
    tls_out: Tls | None
    settle: float
    keep: float
    largest: int
    reserve: int
    retry_failed: bool

    def __post_init__(self) -> None:
        if not _is_loopback(self.host) and not self.callers:
            raise UsageError(
                f"--host {self.host} opens the node to a network. Name its callers with --allow."
            )
        if len({config.command for config in self.configs}) < len(self.configs):
            raise UsageError("Two bundles are for the same kind of image. Give one for each kind.")

    def run(self, loaded: Callable[[dict[str, Any]], None]) -> None:
        """Runs until a signal raises an exception. ``loaded`` is given each model's description."""
        inward = self.tls_in.context(server=True) if self.tls_in else None
        outward = self.tls_out.context(server=False) if self.tls_out else None
        stopping = threading.Event()
        threads: list[threading.Thread] = []
        with quiet, closing(Spool(self.spool, self.settle, self.keep)) as spool, ExitStack() as stack:
            stack.callback(_join, threads)  # It runs last, as a thread may wait on something that closes.
            steps = [_every(_MINUTE, spool.delete_old_slices), _every(_DAY, spool.forget_old)]
            for config in self.configs:
                open_worker = partial(ProcessWorker, f"The {config.command} worker", None)
                analyser = stack.enter_context(closing(Analyser(config, open_worker, spool)))
                loaded(analyser.load())
                steps.append(analyser.step)
            scu = StoreSCU(self.title, self.destination, outward, self.classes, spool)
            steps.append(stack.enter_context(closing(scu)).step)
            if self.retry_failed:
                spool.retry_failed()
            _log_backlog(spool, {config.command for config in self.configs})
            receive = partial(spool_instance, spool, [config.pipeline for config in self.configs])
            limits = Limits(spool.scratch, self.largest, self.reserve)
            scp = stack.enter_context(closing(StoreSCP(self.title, self.callers, receive, limits)))
            port = scp.open(self.host, self.port, inward)
            stack.callback(stopping.set)
            for step in steps:
                thread = threading.Thread(target=_repeat, args=(step, stopping), daemon=True)
                thread.start()
                threads.append(thread)
            secure = [" with TLS" if context else "" for context in (inward, outward)]
            log.info("Results go to %s%s", self.destination, secure[1])
            log.info("Listening as %s on %s:%d%s", self.title, self.host, port, secure[0])
            while all(thread.is_alive() for thread in threads):
                time.sleep(_IDLE_SECONDS)
            # The node ends, or it would go on acknowledging images that nothing will analyse.
            raise RadedgeError("A part of the node has stopped. Its work is in the spool: start it again.")


def spool_instance(spool: Spool, pipelines: Sequence[Pipeline[Any]], file: Path, _: str) -> tuple[int, str]:
    """Keeps what one of the pipelines takes. Gives the sender's status, and a clause for the log."""
    instance = Instance.read(file, pipelines)
    novelty = spool.admit(file, instance)
    if novelty == "different":
        return UID_TAKEN, f"another image, or another encoding, came first with the UID {instance.uid}"
    if novelty == "same":
        return STORED, f"ignored {instance.uid}, which came before"
    return STORED, f"received {instance.uid} as {instance.job}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise UsageError(f"--host: {host!r} is no IP address. Give one of this machine's.") from None


def _join(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        thread.join(10)


def _every(seconds: float, chore: Callable[[], None]) -> Callable[[], bool]:
    """A step that does a chore at the start, and then at this interval."""
    due = 0.0

    def step() -> bool:
        nonlocal due
        if time.monotonic() >= due:
            chore()
            due = time.monotonic() + seconds
        return False

    return step


def _repeat(step: Callable[[], bool], stopping: threading.Event) -> None:
    """A full disk, a lost GPU and a destination that is down may all come right, so they are waited out."""
    wait, pause, told = 0.0, 1.0, ""
    while not stopping.wait(wait):
        try:
            wait, pause, told = 0 if step() else _IDLE_SECONDS, 1, ""
        except (RadedgeError, WorkerLostError, OSError) as error:
            wait, pause = pause, min(2 * pause, _LONGEST_WAIT)
            if str(error) != told and not stopping.is_set():
                told = str(error)
                log.warning("%s. This is tried again, at least once a minute.", told.rstrip("."))


def _log_backlog(spool: Spool, commands: set[str]) -> None:
    waiting, *others = spool.backlog()
    counts = sum(waiting.values()), *others
    if any(counts):
        log.info("Jobs in %s: %d to analyse, %d to deliver, %d failed", spool.path, *counts)
    for command in waiting.keys() - commands:
        log.warning("%d of them wait for a bundle for `radedge %s`.", waiting[command], command)
