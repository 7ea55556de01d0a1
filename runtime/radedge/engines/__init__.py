"""An engine runs one ONNX graph on buffers that it is given.

Once made, an engine is a function of no arguments: it reads and writes the buffers named after
its graph's tensors. On the CPU it returns when done; on a GPU it only queues work on the stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.bundle.folder import sha256_of
from radedge.engines.table import ENGINES, function, kind_of
from radedge.errors import DeviceError, RadedgeError
from radedge.system.cache import Entry, key_of
from radedge.system.cores import usable_cores

if TYPE_CHECKING:
    from radedge.cuda.arrays import DeviceArray
    from radedge.cuda.gpu import Gpu

Engine = Callable[[], None]


class HostEngine:
    """An engine on the CPU."""

    identity: str | None = None
    """Names its compilation, if that is cached."""
    narrows = True
    """Whether it runs a ``narrowed`` graph as a GPU does, and not as the file is written."""

    def __init__(self, run: Engine) -> None:
        self._run = run

    def __call__(self) -> None:
        self._run()

    def complete(self) -> None:
        """Work out what the graph's floor let the last run leave out, as the known answers need."""


class Custom(NamedTuple):
    """An engine from outside the runtime, such as the one that emulates a precision for the gate."""

    name: str
    make: Callable[..., Engine]
    """Takes a graph and its buffers, and on a GPU the ``Gpu`` too."""
    proved: bool = True
    """Whether it is held to the known answers. A benchmark's peer is not: its agreement is reported."""
    on_gpu: bool = False

    def __str__(self) -> str:
        return self.name


def host_engine(name: str | Custom, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> HostEngine:
    with blame(f"{graph.path}: {name} cannot load it"):
        if isinstance(name, Custom):
            return HostEngine(name.make(graph, buffers))
        return cast(HostEngine, function(ENGINES[name].host)(graph, buffers))


def host_engines(
    name: str | Custom, graphs: Mapping[str, GraphFile], buffers: Mapping[str, NDArray[Any]]
) -> dict[str, HostEngine]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        each = pool.map if kind_of(name).side_by_side else map
        return dict(
            zip(graphs, each(lambda graph: host_engine(name, graph, buffers), graphs.values()), strict=True)
        )


def cuda_engine(name: str | Custom, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> Engine:
    with blame(f"{graph.path}: {name} cannot load it"):
        make = name.make if isinstance(name, Custom) else function(ENGINES[name].cuda)
        return cast(Engine, make(graph, buffers, gpu))


def prove(
    graph: GraphFile, run: Callable[[Tensors], Tensors], engine: str, batch: int, identity: str | None = None
) -> None:
    """Hold an engine to the bundle's known answers.

    An engine with an ``identity``, which names one cached compilation, is held to the same answers only once.
    """
    receipt = None
    if identity:
        receipt = _receipt(
            identity, *(sha256_of(path) for path in (graph.answers, graph.own_answers) if path)
        )
        if receipt.read() is not None:
            return
    hold_to(KnownAnswers.load(graph), graph, run, engine, batch)
    if receipt:
        receipt.note(b"")


def hold_to(
    answers: KnownAnswers, graph: GraphFile, run: Callable[[Tensors], Tensors], engine: str, batch: int
) -> None:
    with blame(f"{graph.path}: {engine} cannot run it"):
        cause = answers.disagreement(run, graph.arithmetic, batch)
    if cause:
        raise DeviceError(
            f"{graph.path}: {engine} does not reproduce the bundle's known answers: {cause}. "
            "Use another --engine or --precision, and report this with the output of `radedge doctor`."
        )


def receipt_for(engine: str | Custom, *subject: str) -> Entry | None:
    """Where to note that an engine, as installed here, has passed. None if it must pass on every load."""
    recipe = kind_of(engine).recipe
    return _receipt(function(recipe)(), *subject) if recipe else None


def _receipt(*subject: object) -> Entry:
    return Entry("proved", key_of(*subject))


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns a library's own exception into a ``DeviceError`` that starts with ``what``."""
    try:
        yield
    except RadedgeError:
        raise
    except Exception as error:
        full = "OutOfMemory" in type(error).__name__ or isinstance(error, MemoryError)
        remedy = "Use a smaller batch" if full else "Use another --engine, or rebuild the bundle"
        raise DeviceError(f"{what}: {str(error).strip().rstrip('.')}. {remedy}.") from error
