"""What a pipeline is. Runs, the node and outputs ask it, and never test which one it is.

Another package adds a pipeline by naming an instance in the entry-point group ``radedge.pipelines``.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.folder import Metric
from radedge.core.frames import SourceFile
from radedge.core.results import Line, Summary, Unanswered
from radedge.core.volumes import Identity
from radedge.errors import BundleError, InputError, MachineError, UsageError
from radedge.outputs.tables import Table
from radedge.outputs.writer import Writer
from radedge.readers import FilePaths, InputFile

if TYPE_CHECKING:
    from radedge.execution.model import Model, Setup
    from radedge.pipelines.tensors import TensorModel
    from radedge.readers.dicom.header import Header

M = TypeVar("M", bound="Model")

Progress = Callable[[int], None]  # Is told of further frames or slices, and given 0 for any other work.

Role = Literal["whole", "slice"]  # A DICOM instance is an input by itself, or one slice of a series.

# Options that turn safeguards off. Every built-in pipeline has both.
SWITCHES = {"as_published": False, "any_image": False}

_BUILT_IN = {
    "radformer": "radedge.pipelines.radformer.pipeline:PIPELINE",
    "dbt": "radedge.pipelines.dbt.pipeline:PIPELINE",
}


@dataclass(frozen=True)
class Input:
    """A file, or the files of one volume in order, whose headers have been read."""

    files: Sequence[Path]
    named: bool
    fault: Unanswered | None = None
    identity: Identity = Identity()  # noqa: RUF009 (a tuple)
    laterality: str | None = None
    notes: Sequence[str] = ()
    disputed: bool = False
    """Whether its fault is a series', which a file beside it may have caused."""
    sources: Sequence[SourceFile] = ()
    """Its files as they were read. Their UIDs tell which inputs may be duplicates."""
    machine_fault: str | None = None
    """Why it could not be read just now. It is then neither run nor failed."""

    @classmethod
    def unusable(
        cls,
        found: InputFile,
        files: Sequence[Path],
        error: InputError | MachineError,
        table: FilePaths | None = None,
    ) -> Input:
        """It names its study if it can, so that the study does not pass for whole."""
        if isinstance(error, MachineError):
            return cls(files, found.named, machine_fault=str(error))
        fault = found.unanswered(error)
        if fault.status == "skipped":
            return cls(files, found.named, fault)
        listed = table.identity_of(str(found.path)) if table else None
        return cls(files, found.named, fault, listed or Identity(*error.identity))


class Job(NamedTuple):
    """An input on its way to a worker, with what discovery learnt from its surroundings."""

    id: int
    files: Sequence[str]
    laterality: str | None = None
    notes: Sequence[str] = ()
    view: str = ""

    @property
    def source(self) -> str:
        return self.files[0]


class Finished(Hashable, Protocol):
    """An input that an earlier run has done."""

    @property
    def files(self) -> int: ...


Recall = Callable[[InputFile], Finished | None]  # The finished input that an unchanged file is part of.


class Pipeline(ABC, Generic[M]):
    """Holds no state. A subclass sets the names, and fills in ``load``, ``run`` and ``summarise``."""

    name: str
    """As a manifest gives it."""
    command: str
    """The command that runs it over files, as a run folder records it."""
    images: str
    """What it looks at, such as "ultrasound"."""
    modality = ""
    """DICOM's code for that, by which a PACS is asked."""
    input_noun = "file"
    step_noun = "frame"
    """What its progress is counted in."""
    result_noun = "frame"
    """What has a label."""
    suspicion = ""
    """A sentence for the worklist, which follows "Suspicion is". ``{}`` stands for the positive class."""
    options: Mapping[str, Any] = {}
    """The defaults of those options of ``load`` that are its own. All of them change a result."""
    left_to_model: Sequence[str] = ()
    """Options whose default lets the model choose. It has each as an attribute, and a run keeps to that."""
    tables: Sequence[Table] = ()
    """Besides those that every run has."""
    plain_pictures = False
    """Whether its images often come as PNG or video, with no header. The API offers it such files first."""
    by_breast = False
    """Whether each side of a study gets a verdict of its own."""

    @abstractmethod
    def load(self, setup: Setup, **options: Any) -> M:
        """A model that is ready to run. On a ``DeviceError``, loading tries another variant or engine."""

    def mode(self, options: Mapping[str, Any]) -> str | None:
        """The way of running that ``options`` ask for, if it has gate reports of its own."""
        return None

    def metric(self, output: str) -> Metric:
        """How an output of one of its graphs is compared with the known answers."""
        return Metric()

    def tensor_model(self) -> type[TensorModel] | None:
        """What serves its model over the Open Inference Protocol. With None, the API takes only files."""
        return None

    def takes(self, header: Header) -> Role | None:
        """What an instance that was sent to the node is to this pipeline. None if it is not its own.

        A pipeline that takes any writes DICOM objects for each result, with its report last.
        """
        return None

    def sop_classes(self) -> Collection[str]:
        """Those that an instance which it takes may have. No other is fetched from a PACS."""
        return ()

    def discover(
        self, inputs: Sequence[Path], files: Iterable[InputFile], recall: Recall, table: FilePaths | None
    ) -> Iterator[Input | None]:
        """Sorts the ``files`` under ``inputs`` into inputs, reading only headers. By default each is one.

        It yields None for a file that is done or held back, so that no step takes long.
        """
        for found in files:
            try:
                item = None if recall(found) else self.inspect(found)
            except (InputError, MachineError) as error:
                item = Input.unusable(found, [found.path], error)
            yield item

    def inspect(self, found: InputFile) -> Input:
        """For the default ``discover``. Raises ``WrongKindError`` for a file that is not its own."""
        file, identity = found.inspect()
        return Input([found.path], found.named, identity=identity, sources=[file])

    @abstractmethod
    def run(self, model: M, jobs: Sequence[Job], writer: Writer, progress: Progress) -> Iterator[list[Line]]:
        """Each job's lines in order, once it is drawn. A bad input gets a line, and costs only itself."""

    @abstractmethod
    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary:
        """One input's verdict, from its ``ok`` lines. There is at least one. They can be read only once."""

    def tipping_point(self, lines: Sequence[Line], classes: Sequence[str], least_score: float) -> float:
        """The highest threshold at which the input of these ``ok`` lines would get the positive class.

        It is in the model's own log odds, whatever was fitted before. Findings below ``least_score`` do not
        count. A pipeline has it only if its model applies a ``Decision``.
        """
        raise UsageError(f"Nothing can be fitted for {self.images}. Leave out --fit.")

    def name_lines(self) -> Callable[[Identity, Sequence[Line]], list[Line]]:
        """A function that adds each input's study and view to its lines. It is given a run's in order."""
        return lambda identity, lines: [line | identity.names for line in lines]

    def chunk(self, batch: int | None) -> int:
        """How many jobs a worker is given at a time."""
        return 1

    def in_flight(self, model: M) -> int:
        """How many jobs are worth running side by side, each on a thread."""
        return 1

    def describe(self, model: M) -> dict[str, Any]:
        """The bundle's settings, for run.json. They include ``classes``."""
        return dict(model.bundle.manifest.settings)

    def remarks(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """What to tell the user as a run starts. ``settings`` are ``describe``'s, with the run's options."""
        return ()


@cache
def pipeline_named(name: str) -> Pipeline[Any] | None:
    if name in _BUILT_IN:
        found: Pipeline[Any] = resolve_name(_BUILT_IN[name])
        return found
    return next((entry.load() for entry in entry_points(group="radedge.pipelines", name=name)), None)


def pipeline_of(bundle: Bundle, wanted: str | None = None) -> Pipeline[Any]:
    """Refuses a bundle whose pipeline is not installed, or is not the one that is wanted."""
    name = bundle.manifest.pipeline
    if (pipeline := pipeline_named(name)) is None:
        raise BundleError(f"{bundle.path}: this radedge has no {name!r} pipeline. Upgrade radedge.")
    if wanted not in (None, name):
        raise UsageError(
            f"{bundle.path}: the bundle is for {pipeline.images}. Run it with `radedge {pipeline.command}`."
        )
    return pipeline


def graphs_of(bundle: Bundle, precision: str) -> dict[str, GraphFile]:
    """A variant's graphs, with their pipeline's way of comparing each output."""
    return bundle.graphs(precision, pipeline_of(bundle).metric)


def built_in() -> Iterator[Pipeline[Any]]:
    return map(resolve_name, _BUILT_IN.values())


@cache
def pipeline_for(command: str) -> Pipeline[Any]:
    """The pipeline behind a run folder or a job, which record its command."""
    for pipeline in built_in():
        if pipeline.command == command:
            return pipeline
    for entry in entry_points(group="radedge.pipelines"):
        if (added := pipeline_named(entry.name)) and added.command == command:
            return added
    raise UsageError(f"This radedge has no pipeline for `{command}`. Upgrade radedge.")
