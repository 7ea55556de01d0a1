"""The engine on which the gate runs a precision that the CPU lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines import Custom, Engine
from radedge.engines.graphs import gpu_model
from radedge_calibration.reference import ReferenceRunner


def _emulate(graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> Engine:
    runner = ReferenceRunner.of(gpu_model(graph))

    def run() -> None:
        for name, value in runner({name: buffers[name] for name in graph.signature.inputs}).items():
            buffers[name][...] = value

    return run


EMULATOR = Custom("onnxruntime", _emulate)
