"""What a pipeline gives a runner, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.core.geometry import Window
from radedge.cuda.arrays import GpuImage

if TYPE_CHECKING:
    from radedge.cuda.gpu import Gpu

Outputs = Mapping[str, NDArray[Any]]

EARLY = ".early"  # On the CPU, ends the name of a further engine, which gives a graph's ``early`` output.


class Picture(NamedTuple):
    """A whole frame, and the part of it that the network sees."""

    pixels: NDArray[Any] | GpuImage
    window: Window

    def is_beside(self, other: Picture) -> bool:
        """Whether it is another window on the same pixels. The same window again may be a refilled buffer."""
        own, others = self.window, other.window
        return self.pixels is other.pixels and own.region == others.region and own != others


@dataclass(frozen=True)
class BufferSpec:
    shape: tuple[int, ...]
    """For one frame."""
    dtype: str = "float32"
    returned: bool = False
    """Whether it comes back to the caller."""
    any_strides: bool = False
    """For an engine's C×H×W output: whether the host steps, its only readers, take it in any layout."""


class StepSequence(Protocol):
    @property
    def graphs(self) -> Mapping[str, GraphFile]: ...

    @property
    def buffers(self) -> Mapping[str, BufferSpec]: ...

    def host_steps(self) -> Any: ...

    def cuda_steps(self, gpu: Gpu, batch: int) -> Any: ...

    def run(
        self, steps: Any, engines: Mapping[str, Callable[[], None]], frames: Any, buffers: Mapping[str, Any]
    ) -> None:
        """The sequence. It may not look at the data, because on a GPU it is only recorded."""


class Slot(Protocol):
    """Carries one batch at a time from frames to outputs."""

    def add(self, picture: Picture) -> None:
        """Take the next frame of the batch."""

    def launch(self) -> None: ...

    def collect(self) -> list[Outputs]:
        """Wait for the batch. Gives each frame's outputs, in new arrays."""

    def pixels(self, row: int) -> NDArray[Any] | GpuImage:
        """The region of a frame of the batch just collected. It is valid until the next ``add``."""


class Runner(Protocol):
    @property
    def sequence(self) -> Any:
        """The ``StepSequence`` that it runs."""

    @property
    def batch(self) -> int: ...

    @property
    def depth(self) -> int:
        """How many batches are worth having under way at once."""

    def slot(self, *, streaming: bool) -> AbstractContextManager[Slot]:
        """Borrow a slot, from any thread.

        A streaming slot is done with a frame's memory when ``add`` returns. Any other may read it
        until ``collect`` does.
        """

    def close(self) -> None: ...


def graph_buffers(graphs: Mapping[str, GraphFile], *returned: str) -> dict[str, BufferSpec]:
    """A buffer for each tensor. A name is one buffer, whichever graphs use it."""
    return {
        name: BufferSpec(shape, returned=name in returned)
        for graph in graphs.values()
        for name, shape in graph.signature.tensors.items()
    }


def with_known_answers(sequence: StepSequence) -> list[GraphFile]:
    """The graphs that run at the shapes of their known answers."""
    return [
        graph
        for graph in sequence.graphs.values()
        if all(sequence.buffers[name].shape == shape for name, shape in graph.signature.inputs.items())
    ]
