"""The storage SCU. What the destination does not take stays in the outbox, and is tried again."""

from __future__ import annotations

import logging
import ssl
from pathlib import Path

from pydicom import uid

from radedge.node.jobs import results_of
from radedge.node.spool import Spool
from radedge.pacs.network import Peer, UnreachableError
from radedge.pacs.scu import SCU

log = logging.getLogger(__name__)

_LONGEST_WAIT = 3600


class StoreSCU:
    """Objects that are not of the ``wanted`` SOP classes are dropped."""

    def __init__(
        self,
        title: str,
        destination: Peer,
        tls: ssl.SSLContext | None,
        wanted: set[uid.UID],
        spool: Spool,
    ) -> None:
        self._destination, self._wanted, self._spool = destination, wanted, spool
        self._scu = SCU(title, destination, tls)
        self._waits: dict[Path, float] = {}  # The last wait of each job that was refused, in seconds.

    def step(self) -> bool:
        """Whether there was a job. One that was refused waits, and does not hold up the others."""
        if (job := self._spool.next_delivery()) is None:
            return False
        count = len(results_of(job))
        refusals = self._deliver(job) if count else []
        left = len(results_of(job))
        if left < count or not left:  # A class that is never taken must not keep the images here.
            self._spool.release(job)
        last = self._waits.pop(job, 0.5)
        if left:
            self._waits[job] = wait = min(2 * last, _LONGEST_WAIT)
            self._spool.delay_delivery(job, wait)
            causes = "; ".join(dict.fromkeys(refusals))
            log.warning(
                "%s: %s %s. %d left, to try again in %g s.", job.stem, self._destination, causes, left, wait
            )
        elif count:
            log.info("%s: delivered", job.stem)
        return True

    def close(self) -> None:
        self._scu.close()

    def _deliver(self, job: Path) -> list[str]:
        refusals = []
        try:
            for result, refusal in self._scu.store(results_of(job), self._wanted):
                if refusal:
                    refusals.append(refusal)
                else:
                    self._spool.delivered(result)
        except UnreachableError as error:
            raise UnreachableError(f"{error}. Results wait") from None
        return refusals
