"""The CPU engine."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines.openvino.winograd import apply_winograd
from radedge.engines.openvino.yolo import rewrite_yolo


def import_openvino() -> Any:
    """``import openvino`` reports usage over the network, through its converter, so that is kept out."""
    converter = "openvino.tools.ovc"
    if "openvino" not in sys.modules:
        sys.modules[converter] = None  # type: ignore[assignment]
        try:
            import_module("openvino")
        finally:
            del sys.modules[converter]
    return import_module("openvino")


@cache
def _core() -> Any:
    return import_openvino().Core()


class OpenVinoEngine:
    def __init__(self, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> None:
        openvino, signature = import_openvino(), graph.signature
        model = _core().read_model(graph.path)
        model.reshape({name: buffers[name].shape for name in signature.inputs})
        apply_winograd(model, openvino.opset13)
        rewrite_yolo(model, openvino.opset13)
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left alone, OpenVINO computes in BF16 or FP16 wherever the CPU can.
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": "NO",  # A pinned thread cannot step aside for a decoder.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        }
        if "TBB_PARTITIONER" in _core().get_property("CPU", "SUPPORTED_PROPERTIES"):
            # With equal shares, every layer waits for the core that a decoder or a neighbour slows.
            options["TBB_PARTITIONER"] = "AUTO"
        self._request = _core().compile_model(model, "CPU", options).create_infer_request()
        self._buffers = {name: buffers[name] for name in signature.tensors}  # Keeps them alive.
        for name, buffer in self._buffers.items():
            self._request.set_tensor(name, openvino.Tensor(buffer, shared_memory=True))

    def __call__(self) -> None:
        self._request.infer(share_outputs=True)
