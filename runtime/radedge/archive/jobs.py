"""What passes between a run and its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from radedge.core.results import Line
from radedge.pipelines.base import Job, Pipeline, pipeline_for


@dataclass(frozen=True)
class RunConfig:
    """All that a worker needs to know. Its paths are absolute."""

    command: str
    bundle: str
    bundle_hash: str
    output: str
    working_folder: str
    """Where relative sources start."""
    device: str
    engine: str
    batch: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of ``load``'s options that change a result."""
    pictures: bool = True
    arrays: bool = False
    timeout: float | None = None
    """Seconds without a finished frame, slice or picture, after which a worker is taken to hang."""
    dicom: bool = False
    review: bool = True
    """Whether ``pictures`` includes the slices and frames for the worklist."""

    @property
    def pipeline(self) -> Pipeline[Any]:
        return pipeline_for(self.command)


class Loaded(NamedTuple):
    options: dict[str, Any]
    """The config's, with what the model chose where they left it free."""
    description: dict[str, Any]
    """For run.json."""
    in_flight: int = 1
    """How many jobs the worker has under way at once."""


class Done(NamedTuple):
    """A job's outcome. Its pictures are on disk."""

    id: int
    lines: list[Line]
    digest: str | None = None
    """Of its files."""
    machine_fault: str | None = None
    """Why the lines must not be kept. The input is not at fault, and stays pending."""


More = Callable[[], Job | None]  # Gives a further job, if one comes within a moment.


class WorkerLostError(Exception):
    """The worker ended or hung. Its message is a clause, such as "crashed (SIGSEGV)"."""


class WorkerKilledError(WorkerLostError):
    """The system ended the worker, or it left its cluster. No input fails for that."""


class WorkerStoppedError(WorkerLostError):
    """The worker was closed, which is no job's fault."""


class Worker(Protocol):
    """Holds one loaded model. One thread uses it at a time, but any may close it."""

    @property
    def name(self) -> str: ...

    def load(self, config: RunConfig) -> Loaded:
        """Quick, once it has been done."""

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        """``beat`` is told of further steps done. Raises ``WorkerLostError`` or ``MachineError``.

        A worker that keeps several jobs in flight asks ``more`` whenever it has room.
        """

    def close(self) -> None: ...


class WorkerPool(Protocol):
    """A machine or a cluster."""

    def workers(self) -> Sequence[Worker]:
        """Those that are there now. None does anything until it is asked."""

    def close(self) -> None: ...
