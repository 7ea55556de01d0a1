"""ONNX Runtime as an engine inside radedge's host pipeline, so that it has the same image steps."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines import Custom, Engine
from radedge.engines.selection import ordinal_of
from radedge_bench.seat import Job
from radedge_calibration.graphs import import_onnxruntime
from radedge_calibration.lint import FREE_AXES


def onnx_runtime(job: Job) -> Custom:
    return Custom("onnxruntime", partial(_engine, job), proved=False)


def _engine(job: Job, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> Engine:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, job.threads
    # Its threads spin within a run, but not while the next session's work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    shape = buffers[next(iter(graph.signature.inputs))].shape
    for axis, size in zip(("batch", *FREE_AXES), (shape[0], *shape[2:]), strict=False):
        options.add_free_dimension_override_by_name(axis, size)  # Fixed shapes let it fold more.
    cuda = "CUDAExecutionProvider", {"device_id": ordinal_of(job.device), "use_tf32": 0}
    session = onnxruntime.InferenceSession(
        graph.path, options, [cuda if job.on_gpu else "CPUExecutionProvider"]
    )
    if job.on_gpu and cuda[0] not in session.get_providers():
        raise RuntimeError("its CUDA provider did not start")
    binding = session.io_binding()
    for name in graph.signature.outputs:
        binding.bind_output(name, "cpu", 0, np.float32, buffers[name].shape, buffers[name].ctypes.data)

    def run() -> None:
        for name in graph.signature.inputs:  # Binding is what sends an input to a GPU.
            binding.bind_cpu_input(name, buffers[name])
        session.run_with_iobinding(binding)

    return run
