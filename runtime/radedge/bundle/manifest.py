"""The manifest: all that decides a result. docs/api.md describes the format."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

FORMAT = 1
FILE_NAME = "manifest.json"
PRECISIONS = ("int8", "fp16", "bf16", "fp32")  # Fastest first.
GATES = ("reference", "passed", "failed", "not run")

Shape = tuple[int, ...]
T = TypeVar("T")

# No part can be "..", a drive or a root, so a manifest cannot point outside its bundle.
_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class NewerFormatError(ValueError):
    """The manifest comes from a later radedge."""


@dataclass(frozen=True)
class Signature:
    """A graph's float32 tensors, without their batch axis, and the file of its known answers."""

    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    answers: str

    @property
    def tensors(self) -> dict[str, Shape]:
        return {**self.inputs, **self.outputs}


@dataclass(frozen=True)
class Variant:
    """The graphs of one precision, and whether they have been shown to agree with FP32."""

    gate: str
    graphs: Mapping[str, str]


@dataclass(frozen=True)
class Weights:
    origin: str
    sha256: str
    licence: str

    @classmethod
    def from_json(cls, data: object) -> Weights:
        return cls(*(field(data, key, str) for key in ("origin", "sha256", "licence")))


@dataclass(frozen=True)
class Manifest:
    name: str
    pipeline: str
    built_by: str
    weights: Weights
    settings: Mapping[str, Any]
    graphs: Mapping[str, Signature]
    variants: Mapping[str, Variant]
    files: Mapping[str, str]
    """The SHA-256 of every other file in the bundle."""
    notice: str = ""
    """What every result, picture and report must say about these weights."""

    def __post_init__(self) -> None:
        if "fp32" not in self.variants:
            raise ValueError("it has no fp32 variant")
        needed = [signature.answers for signature in self.graphs.values()]
        for precision, variant in self.variants.items():
            if precision not in PRECISIONS or variant.gate not in GATES:
                raise ValueError(f"variant {precision!r} with gate {variant.gate!r} is unknown")
            if (variant.gate == "reference") != (precision == "fp32"):
                raise ValueError(f"the gate of {precision} cannot be {variant.gate!r}")
            if set(variant.graphs) != set(self.graphs):
                raise ValueError(f"variant {precision} does not have the graphs {sorted(self.graphs)}")
            needed += variant.graphs.values()
        for path in needed:
            if not _RELATIVE_PATH.fullmatch(path):
                raise ValueError(f"{path!r} is not a path inside the bundle")
            if path not in self.files:
                raise ValueError(f"{path!r} has no checksum")

    def to_dict(self) -> dict[str, Any]:
        """An absent notice is no part of a bundle's hash."""
        return {key: value for key, value in asdict(self).items() if key != "notice" or value}

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **self.to_dict()}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Manifest:
        """Raises ``ValueError`` with what is wrong."""
        data = json.loads(text)
        version = field(data, "format", int)
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this radedge reads up to {FORMAT}")
        if version < 1:
            raise ValueError(f"there is no format {version}")
        return cls(
            name=field(data, "name", str),
            pipeline=field(data, "pipeline", str),
            built_by=field(data, "built_by", str),
            weights=Weights.from_json(field(data, "weights", dict)),
            settings=field(data, "settings", dict),
            graphs={
                name: Signature(
                    _shapes(item, "inputs"), _shapes(item, "outputs"), field(item, "answers", str)
                )
                for name, item in field(data, "graphs", dict).items()
            },
            variants={
                name: Variant(field(item, "gate", str), _strings(item, "graphs"))
                for name, item in field(data, "variants", dict).items()
            },
            files=_strings(data, "files"),
            notice=field({"notice": "", **data}, "notice", str),
        )


def field(data: object, key: str, kind: type[T]) -> T:
    """``data[key]``, which must be there and be of this JSON type."""
    if not isinstance(data, dict) or key not in data:
        raise ValueError(f"{key!r} is missing")
    value = data[key]
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} is {value!r:.40}, not of type {kind.__name__}")
    return value


def _strings(data: object, key: str) -> dict[str, str]:
    table = field(data, key, dict)
    return {name: field(table, name, str) for name in table}


def _shapes(data: object, key: str) -> dict[str, Shape]:
    table = field(data, key, dict)
    shapes = {name: tuple(field(table, name, list)) for name in table}
    for name, shape in shapes.items():
        if not all(type(size) is int and size > 0 for size in shape):
            raise ValueError(f"{name!r} has the shape {shape}")
    return shapes
