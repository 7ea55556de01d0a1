"""An engine runs one ONNX graph on buffers that it is given.

Once made, an engine is a function of no arguments: it reads and writes the buffers named after
its graph's tensors. On the CPU it returns when done; on a GPU it only queues work on the stream.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.bundle.checksums import sha256_of
from radedge.cache import Entry
from radedge.errors import DeviceError, RadedgeError
from radedge.volumes import usable_cores

if TYPE_CHECKING:
    from radedge.cuda.arrays import DeviceArray
    from radedge.cuda.gpu import Gpu

Engine = Callable[[], None]


class Custom(NamedTuple):
    """A CPU engine from outside the runtime, such as the one that emulates a precision for the gate."""

    name: str
    make: Callable[[GraphFile, Mapping[str, NDArray[Any]]], Engine]
    proved: bool = True
    """Whether it is held to the known answers. A benchmark's peer is not: its agreement is reported."""

    def __str__(self) -> str:
        return self.name


def host_engine(name: str | Custom, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> Engine:
    with blame(f"{graph.path}: {name} cannot load it"):
        if isinstance(name, Custom):
            return name.make(graph, buffers)
        if name == "openvino":
            from radedge.engines.openvino.engine import OpenVinoEngine

            return OpenVinoEngine(graph, buffers)
        from radedge.engines.torch.engine import HostTorchEngine

        return HostTorchEngine(graph, buffers)


def host_engines(
    name: str | Custom, graphs: Mapping[str, GraphFile], buffers: Mapping[str, NDArray[Any]]
) -> dict[str, Engine]:
    """OpenVINO prepares a graph mostly on one core, so it is given all of them at once."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        each = pool.map if name == "openvino" else map
        return dict(
            zip(graphs, each(lambda graph: host_engine(name, graph, buffers), graphs.values()), strict=True)
        )


def cuda_engine(name: str, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> Engine:
    with blame(f"{graph.path}: {name} cannot load it"):
        if name == "tensorrt":
            from radedge.engines.tensorrt.engine import TensorRtEngine

            return TensorRtEngine(graph, buffers, gpu)
        if name == "native":
            from radedge.engines.native.engine import native_engine

            return native_engine(graph, buffers, gpu)
        from radedge.engines.torch.engine import CudaTorchEngine

        return CudaTorchEngine(graph, buffers, gpu)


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
    with blame(f"{graph.path}: {engine} cannot run it"):
        cause = KnownAnswers.load(graph).disagreement(run, graph.precision, batch)
    if cause:
        raise DeviceError(
            f"{graph.path}: {engine} does not reproduce the bundle's known answers: {cause}. "
            "Use another --engine or --precision, and report this with the output of `radedge doctor`."
        )
    if receipt:
        receipt.note(b"")


def receipt_for(engine: str | Custom, *subject: str) -> Entry | None:
    """Where to note that an engine, as installed here, has passed. None if it must pass on every load."""
    if engine != "openvino":
        return None
    from radedge.engines.openvino.plans import recipe

    return _receipt(recipe(), *subject)


def _receipt(*subject: object) -> Entry:
    return Entry("proved", hashlib.sha256(repr(subject).encode()).hexdigest()[:32])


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
