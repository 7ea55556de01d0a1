"""Requests and responses of the Open Inference Protocol, with Triton's extension for binary tensors.

A body is a JSON header, and then the bytes of each binary tensor in order. No error quotes a request.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.errors import UsageError
from radedge.pipelines.tensors import InputTensor, OutputTensor, Tensors

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_JSON = 32 << 20  # It holds a 1920×1080 RGB frame as numbers. Parsing takes several times the memory.

# Every model has it, for what its other tensors leave out.
RESULT = OutputTensor("result", "BYTES", (1,), lambda result: json.dumps(result.to_dict()))

_CODES = {"UINT8": "u1", "UINT16": "<u2", "INT32": "<i4", "FP32": "<f4", "BYTES": "O"}
_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(code) for name, code in _CODES.items()}
_LENGTH = struct.Struct("<I")
_MAX_RANK, _MAX_TEXTS = 8, 1024
_UNSUPPORTED = {"shared_memory_region", "classification"}
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a number"}
_REQUIRED = object()


class Inference(NamedTuple):
    id: str | None
    tensors: Tensors
    """Binary ones are views of the body."""
    outputs: Sequence[tuple[OutputTensor, bool]]
    """Each that is wanted, and whether in binary."""


def parse(
    body: memoryview,
    header_length: str | None,
    inputs: Sequence[InputTensor],
    outputs: Sequence[OutputTensor],
) -> Inference:
    """Raises ``UsageError`` for a request that is malformed, or is not for these tensors."""
    header, rest = _split(body, header_length)
    tensors: dict[str, NDArray[Any]] = {}
    for entry in _field(header, "inputs", list):
        spec = _named(entry, inputs, "input")
        if spec.name in tensors:
            raise UsageError(f"The input {spec.name} is given twice. Send a request for each.")
        if entry.get("datatype") != spec.datatype:
            raise UsageError(f"The input {spec.name} must have the datatype {spec.datatype}. Convert it.")
        shape = _field(entry, "shape", list)
        if len(shape) > _MAX_RANK or not all(type(each) is int and 0 < each < 1 << 31 for each in shape):
            raise UsageError(f"The shape of {spec.name} is not a short list of lengths from 1.")
        size = _field(_parameters(entry), "binary_data_size", int, None)
        if size is None:
            values = _from_json(spec, _field(entry, "data", list))
        elif 0 <= size <= len(rest):
            values, rest = _from_binary(spec, rest[:size]), rest[size:]
        else:
            raise UsageError(f"The body ends before the binary_data_size of {spec.name}. Check both lengths.")
        if values.size != math.prod(shape):
            raise UsageError(
                f"The input {spec.name} has {values.size:,} values, and its shape needs {math.prod(shape):,}."
            )
        tensors[spec.name] = values.reshape(shape)
    if rest:
        raise UsageError(f"{len(rest):,} bytes of the body are in no input. Check each binary_data_size.")
    if missing := [each.name for each in inputs if not each.optional and each.name not in tensors]:
        raise UsageError(f"The request lacks the input {', '.join(missing)}.")
    binary = _field(_parameters(header), "binary_data_output", bool, False)
    wanted = {
        _named(entry, outputs, "output"): _field(_parameters(entry), "binary_data", bool, binary)
        for entry in _field(header, "outputs", list, [])
    } or dict.fromkeys(outputs, binary)
    return Inference(_field(header, "id", str, None), tensors, list(wanted.items()))


def encode(request: Inference, result: object, about: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """A response's body and HTTP headers. ``about`` has the keys that name the model."""
    entries, parts = [], []
    for spec, binary in request.outputs:
        values = np.asarray(spec.of(result), _DTYPES[spec.datatype])
        shape = (values.shape or (1,)) if values.size else tuple(max(length, 0) for length in spec.shape)
        if binary:
            parts.append(_to_binary(values))
            entries.append(_binary_entry(spec.name, spec.datatype, shape, len(parts[-1])))
        else:
            entry = {"name": spec.name, "datatype": spec.datatype, "shape": shape}
            entries.append(json.dumps(entry | {"data": values.ravel().tolist()}))
    opening = json.dumps(about if request.id is None else {**about, "id": request.id}).removesuffix("}")
    header = f'{opening}, "outputs": [{", ".join(entries)}]}}'.encode()
    if not parts:
        return header, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    return b"".join([header, *parts]), headers


def metadata_of(tensors: Sequence[InputTensor] | Sequence[OutputTensor]) -> list[dict[str, Any]]:
    return [{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors]


def config_of(tensors: Sequence[InputTensor] | Sequence[OutputTensor]) -> list[dict[str, Any]]:
    """As Triton's model configuration lists them."""
    return [
        {"name": each.name, "data_type": f"TYPE_{each.datatype}".replace("BYTES", "STRING")}
        | {"dims": each.shape}
        | ({"optional": each.optional} if isinstance(each, InputTensor) else {})
        for each in tensors
    ]


def _split(body: memoryview, header_length: str | None) -> tuple[Any, memoryview]:
    length = len(body)
    if header_length is not None:
        if not (header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= length):
            raise UsageError(f"{HEADER_LENGTH} is not a length within the body. Give that of the JSON.")
        length = int(header_length)
    if length > MAX_JSON:
        raise UsageError(f"The JSON is over {MAX_JSON >> 20} MiB. Send the tensors as binary data.")
    try:
        return json.loads(bytes(body[:length])), body[length:]
    except (ValueError, RecursionError):
        raise UsageError(
            f"The body does not start with JSON. If binary data follows it, give its length as "
            f"{HEADER_LENGTH}. Files go to /v1/analyse."
        ) from None


def _field(entry: Any, key: str, kind: type, default: object = _REQUIRED) -> Any:
    if not isinstance(entry, dict):
        raise UsageError(f"The request has no object where it needs one with the key {key}.")
    value = entry.get(key)
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise UsageError(f"The request's {key} must be {_JSON_TYPES[kind]}.")
    return value


def _parameters(entry: Any) -> Any:
    parameters = _field(entry, "parameters", dict, {})
    if unsupported := _UNSUPPORTED & parameters.keys():
        raise UsageError(f"This server does not offer {', '.join(sorted(unsupported))}. Leave it out.")
    return parameters


def _named(entry: Any, specs: Sequence[Any], role: str) -> Any:
    name = _field(entry, "name", str)
    for spec in specs:
        if spec.name == name:
            return spec
    raise UsageError(f"The model has no such {role}. Its {role}s are {', '.join(s.name for s in specs)}.")


def _from_json(spec: InputTensor, data: list[Any]) -> NDArray[Any]:
    """Flat or nested. A value that the type cannot hold is refused, where NumPy would wrap or round it."""
    wrong = UsageError(
        f"The data of {spec.name} are not all values of {spec.datatype}, in rows of one length."
    )
    try:
        given = np.array(data, object).ravel()
        kinds = set(map(type, given))
        if not kinds <= ({str} if spec.datatype == "BYTES" else {int, float}):
            raise wrong
        values = given.astype(_DTYPES[spec.datatype])
    except (ValueError, OverflowError):
        raise wrong from None
    if values.dtype.kind in "iu" and not np.array_equal(values, given):
        raise wrong
    return values


def _from_binary(spec: InputTensor, data: memoryview) -> NDArray[Any]:
    try:
        if spec.datatype == "BYTES":
            return np.array(list(_texts(data)), object)
        # The header may have any length, and libraries expect wider values to be aligned.
        values = np.frombuffer(data, _DTYPES[spec.datatype])
        return values if values.flags.aligned else values.copy()
    except (ValueError, struct.error):
        raise UsageError(f"The binary data of {spec.name} are not whole values of {spec.datatype}.") from None


def _texts(data: memoryview) -> Iterator[str]:
    for _ in range(_MAX_TEXTS):
        if not data:
            return
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > len(data):
            break
        yield str(data[_LENGTH.size : end], "utf-8")
        data = data[end:]
    raise ValueError("a text is cut short, or there are too many")


@lru_cache(maxsize=256)  # A stream's answers are alike, and every microsecond here is added to a frame.
def _binary_entry(name: str, datatype: str, shape: tuple[int, ...], size: int) -> str:
    parameters = {"binary_data_size": size}
    return json.dumps({"name": name, "datatype": datatype, "shape": shape, "parameters": parameters})


def _to_binary(values: NDArray[Any]) -> bytes:
    if not values.dtype.hasobject:
        return values.tobytes()
    return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, values.flat))
