"""What an engine is: it runs one ONNX graph on buffers that it is given.

A subclass of ``Engine`` fills in ``_load_on_cpu``, ``_load_on_gpu`` or both. The four back ends are
subclasses, and so are the gate's emulator and the benchmark's peers.
"""

from __future__ import annotations

import logging
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.bundle.folder import sha256_of
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.errors import DeviceError, RadedgeError, UnavailableError
from radedge.system.cache import Entry, key_of, key_of_code, trim
from radedge.system.cores import cpu_name

log = logging.getLogger(__name__)

T = TypeVar("T")

HostBuffers = Mapping[str, NDArray[Any]]
GpuBuffers = Mapping[str, DeviceArray]

Enqueue = Callable[[], None]
"""A graph that is loaded on a GPU. A call queues its work on the stream, and does not wait."""

# For each engine. Every shape, batch size and trial of calibration has its own plans.
PLAN_BYTES = 4 << 30


class Executable:
    """A graph that is loaded on the CPU. A call reads and writes the buffers named after its tensors."""

    def __init__(self, run: Callable[[], None], identity: str | None = None) -> None:
        self._run = run
        self.identity = identity
        """Names its compilation, if that is cached. Each compilation is verified only once."""

    def __call__(self) -> None:
        self._run()

    def early(self) -> None:
        """Give at least the first row of the graph's ``early`` output."""
        self()

    def complete(self) -> None:
        """Work out what the last call left out of a ``sparse`` output, which the known answers need."""


class Engine:
    """Holds nothing that belongs to one graph. Its library is imported only when it is used."""

    name: str
    install = ""
    """What pip is given for it."""
    on_cpu = on_gpu = False
    int8 = False
    verified = True
    """Whether it is held to the known answers. A benchmark's peer is not: its agreement is reported."""
    narrows = True
    """Whether it runs a ``narrowed`` graph in FP16, and not as the file is written."""
    plan_for_each_shape = False
    """Whether a new shape means new kernels, which must pass even where the bundle has no answers for it."""
    loads_in_parallel = False
    """Whether it loads a graph mostly on one core, and so is given all of them at once."""
    channels_last = False
    """Whether it writes outputs in that layout, and would have to reorder them for any other."""
    last_resort = False
    """Whether ``auto`` warns when it comes to this one."""
    caution = ""
    """What users are told when it is chosen for them."""

    def __str__(self) -> str:
        return self.name

    def describe(self, gpu: Device | None) -> str:
        """The library behind it, with its version. Raises ``DeviceError`` with what to install."""
        try:
            return self._describe(gpu)
        except (ImportError, OSError) as error:
            fault = UnavailableError if isinstance(error, ModuleNotFoundError) else DeviceError
            raise fault(f"{self} cannot be imported ({error}). Run: pip install '{self.install}'.") from None

    def accelerates(self, gpu: Device | None, precision: str) -> bool:
        """Whether it has faster arithmetic on this device for a lower precision."""
        return (
            gpu is not None and {"fp16": True, "bf16": gpu.capability >= (8, 0), "int8": self.int8}[precision]
        )

    def installation(self) -> object:
        """All that decides its results on this machine, or None if it must be verified on every load."""
        return None

    def load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        with blame(f"{graph.path}: {self} cannot load it"):
            return self._load_on_cpu(graph, buffers)

    def load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        with blame(f"{graph.path}: {self} cannot load it"):
            return self._load_on_gpu(graph, buffers, gpu)

    def _describe(self, gpu: Device | None) -> str:
        return self.name

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        raise NotImplementedError("it does not run on the CPU")

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        raise NotImplementedError("it does not run on a GPU")


class Target(NamedTuple):
    """An engine on a device. With no ``gpu``, that is the CPU."""

    gpu: Device | None
    engine: Engine

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu.ordinal}"

    @property
    def hardware(self) -> str:
        return hardware_of(self.gpu)

    @property
    def where(self) -> tuple[str, str]:
        """The engine and the hardware, as a gate's report names them."""
        return self.engine.name, self.hardware

    def describe(self) -> str:
        return self.engine.describe(self.gpu)

    def accelerates(self, precision: str) -> bool:
        return precision != "fp32" and self.engine.accelerates(self.gpu, precision)


def hardware_of(gpu: Device | None) -> str:
    """With the number of SMs, since every Orin module has the same name."""
    return cpu_name() if gpu is None else f"{gpu.name}, {gpu.processors} SMs"


def cached_plan(
    folder: str,
    name: str,
    key: object,
    graph: GraphFile,
    build: Callable[[], Sequence[bytes | memoryview]],
    load: Callable[[memoryview], T],
) -> T:
    """What ``load`` makes of a compiled plan, whose pieces ``build`` gives if the cache has no usable one.

    ``key`` is all that decides the plan, besides the code in this folder. ``load`` gets bytes that start on
    a page. A new plan is loaded from those too, so that the one which is verified is the one that is kept.
    """
    entry = Entry(folder, f"{name}-{key_of(key, key_of_code(Path(__file__).parent))}.plan")
    if (content := entry.view()) is not None:
        entry.touch()
        try:
            return load(content)
        except Exception as error:  # A library may refuse a plan from another driver in any way.
            log.warning("%s no longer loads (%s), so it is being rebuilt.", entry.path, error)
    pieces = build()
    graph.confirm()
    if not entry.write(*pieces) or (content := entry.view()) is None:
        size = sum(map(len, pieces))
        memory = mmap.mmap(-1, size + 1)  # It cannot be empty.
        for piece in pieces:
            memory.write(piece)
        content = memoryview(memory)[:size]
    del pieces
    trim(folder, f"*-{'[0-9a-f]' * 32}.plan", PLAN_BYTES)
    return load(content)


def verify(
    graph: GraphFile,
    run: Callable[[Tensors], Tensors],
    engine: str,
    batch: int,
    *,
    identity: str | None = None,
    answers: KnownAnswers | None = None,
) -> None:
    """Hold an engine to ``answers``, or else to the bundle's known answers.

    A compilation that has an ``identity`` is held to the bundle's only once.
    """
    record = None
    if identity:
        record = pass_record(identity, *(sha256_of(p) for p in (graph.answers, graph.own_answers) if p))
        if record.read() is not None:
            return
    answers = answers or KnownAnswers.load(graph)
    with blame(f"{graph.path}: {engine} cannot run it"):
        cause = answers.disagreement(run, graph, batch)
    if cause:
        raise DeviceError(
            f"{graph.path}: {engine} does not reproduce the bundle's known answers: {cause}. "
            "Use another --engine or --precision, and report this with the output of `radedge doctor`."
        )
    if record:
        record.note(b"")


def pass_record(*subject: object) -> Entry:
    """The cache entry that exists once ``subject`` has given the known answers."""
    return Entry("passed", key_of(*subject))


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
