"""A model as the Open Inference Protocol shows it: named tensors in, and named tensors out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from radedge.errors import InputError

Tensors = Mapping[str, NDArray[Any]]


class InputTensor(NamedTuple):
    name: str
    datatype: str
    """The protocol's name for it, such as UINT8. BYTES is text."""
    shape: tuple[int, ...]
    """-1 is any length."""
    optional: bool = False


class OutputTensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    of: Callable[[Any], ArrayLike]
    """Takes its values from a result."""


class TensorModel(ABC):
    """Wraps a loaded model, and does not own it. One thread at a time calls ``run``."""

    inputs: Sequence[InputTensor]
    outputs: Sequence[OutputTensor]
    max_bytes: int
    """Of the largest input that it takes."""

    @abstractmethod
    def __init__(self, model: Any, batch: int | None) -> None:
        """``batch`` is the most requests to run at once. None leaves it to the model."""

    @abstractmethod
    def item(self, tensors: Tensors) -> object:
        """What ``run`` takes for one request, whose names and types are right. It must be quick.

        Raises ``InputError`` for a shape or a value that is wrong.
        """

    @abstractmethod
    def run(self, items: Sequence[Any]) -> Iterator[Any | InputError]:
        """For each item in order, its result or why it has none. A result has ``to_dict``."""

    def batch_for(self, waiting: int) -> int:
        """How many of the waiting requests to run next."""
        return 1
