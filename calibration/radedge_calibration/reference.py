"""ONNX Runtime, as a second opinion on a graph at build time."""

from __future__ import annotations

import os
from pathlib import Path

from radedge.bundle.answers import Tensors


class ReferenceRunner:
    def __init__(self, graph: Path | bytes, *, optimised: bool = False) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        if not optimised:  # The graph is judged as written, not as this runtime would rewrite it.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        options.intra_op_num_threads = min(os.cpu_count() or 1, 8)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Tensors) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, dict(inputs)), strict=True))
