"""Importing OpenVINO, compiling a model, storing the result, and running it on buffers."""

from __future__ import annotations

import io
import json
import mmap
import os
import secrets
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.openvino.rewrites import apply_winograd, rewrite_yolo, tile_products
from radedge.system.cores import usable_cores

_IMPORTING = threading.Lock()
_LENGTH = 8  # Bytes at the end of a stored plan, which give the length of its table.


def import_openvino() -> Any:
    """``import openvino`` reports usage over the network, through its converter, so that is kept out."""
    with _IMPORTING:
        return _imported()


@cache
def _imported() -> Any:
    converter = "openvino.tools.ovc"
    if "openvino" not in sys.modules:
        sys.modules[converter] = None  # type: ignore[assignment]
        try:
            import_module("openvino")
        finally:
            del sys.modules[converter]
    openvino = import_module("openvino")
    # Its tables of NumPy's types are filled on first use, and two threads that do so at once deadlock.
    openvino.opset13.constant(openvino.Tensor(np.zeros(1, np.float32), shared_memory=True).data).get_data()
    return openvino


@cache
def core() -> Any:
    return import_openvino().Core()


def options() -> dict[str, str]:
    """For compiling a model, and for importing a compiled one."""
    chosen = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, OpenVINO computes in BF16 or FP16 wherever the CPU can. Now only the graph says.
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": "NO",  # A pinned thread cannot step aside for a decoder.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    }
    if "RADEDGE_THREADS" in os.environ:
        chosen["INFERENCE_NUM_THREADS"] = str(usable_cores())
    if "TBB_PARTITIONER" in core().get_property("CPU", "SUPPORTED_PROPERTIES"):
        # With equal shares, every layer waits for the core that a decoder or a neighbour slows.
        chosen["TBB_PARTITIONER"] = "AUTO"
    return chosen


def compile_model(model: Any, *, rewrite: bool = True) -> Any:
    """For a statically shaped model."""
    if rewrite:
        for apply in (tile_products, apply_winograd, rewrite_yolo):
            apply(model, import_openvino().opset13)
    chosen = options()
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        # Or residual sums are taken out of their convolutions, which must then write float.
        chosen["SNIPPETS_MODE"] = "DISABLE"
    return core().compile_model(model, "CPU", chosen)


def channels_last(value: Any) -> Any:
    """An N×C×H×W value as N×H×W×C. It lies so in memory already, so as an output it is not copied."""
    opset = import_openvino().opset13
    if value.get_node().get_type_name() == "FakeQuantize":
        # This changes nothing, but keeps the return to floats from moving past the transposition.
        value = opset.maximum(value, np.finfo(np.float32).min)
    return opset.transpose(value, [0, 2, 3, 1]).output(0)


class Request:
    """A compiled model that reads and writes these buffers, given in the order of its tensors."""

    def __init__(
        self, compiled: Any, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> None:
        openvino = import_openvino()
        self._request = compiled.create_infer_request()
        self._kept_alive = compiled, inputs, outputs
        for index, buffer in enumerate(inputs):
            self._request.set_input_tensor(index, openvino.Tensor(buffer, shared_memory=True))
        for index, buffer in enumerate(outputs):
            self._request.set_output_tensor(index, openvino.Tensor(buffer, shared_memory=True))

    def __call__(self) -> None:
        self._request.infer(share_outputs=True)


class Plan(NamedTuple):
    parts: Sequence[Any]
    """Compiled models."""
    reaches: Sequence[int] = ()
    """Of the branches, if the parts are those of ``SparseBoxes``."""
    identity: str | None = None
    """Of one cached compilation, run in one way. None until it has been stored."""


def export_plan(plan: Plan) -> list[bytes | memoryview]:
    """The parts, each on a page of its own; then a table, and its length."""
    pieces: list[bytes | memoryview] = []
    spans = []
    for part in plan.parts:
        part.export_model(stream := io.BytesIO())
        blob = stream.getbuffer()
        spans.append((sum(map(len, pieces)), len(blob)))
        pieces += blob, bytes(-len(blob) % mmap.PAGESIZE)
    table = json.dumps({"spans": spans, "reaches": plan.reaches, "serial": secrets.token_hex()}).encode()
    return [*pieces, table, len(table).to_bytes(_LENGTH, "little")]


def import_plan(content: memoryview) -> Plan:
    length = int.from_bytes(content[-_LENGTH:], "little")
    table, parts = json.loads(bytes(content[-_LENGTH - length : -_LENGTH])), []
    for start, size in table["spans"]:
        blob = import_openvino().Tensor(np.frombuffer(content, np.uint8, size, start), shared_memory=True)
        parts.append(core().import_model(blob, "CPU", options()))
        parts[-1].blob = blob  # It reads weights from there, but does not keep it alive.
    # Kernels are chosen on import, by the number of threads among other things.
    threads = parts[0].get_property("INFERENCE_NUM_THREADS")
    return Plan(parts, table["reaches"], f"{table['serial']} {threads}")
