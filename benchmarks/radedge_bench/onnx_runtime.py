"""ONNX Runtime as an engine inside radedge's host pipeline, so that it has the same image steps."""

from __future__ import annotations

import numpy as np

from radedge.bundle import GraphFile
from radedge.engines.base import Engine, Executable, HostBuffers
from radedge.engines.selection import ordinal_of
from radedge_calibration.graphs import import_onnxruntime
from radedge_calibration.lint import FREE_AXES


class OnnxRuntime(Engine):
    """Its buffers are the host's even on a GPU, where it copies them itself."""

    name, on_cpu, int8, verified = "onnxruntime", True, True, False

    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        onnxruntime, on_gpu = import_onnxruntime(), self._device != "cpu"
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, self._threads
        # Its threads spin within a run, but not while the next session's work.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        shape = buffers[next(iter(graph.signature.inputs))].shape
        for axis, size in zip(("batch", *FREE_AXES), (shape[0], *shape[2:]), strict=False):
            options.add_free_dimension_override_by_name(axis, size)  # Fixed shapes let it fold more.
        cuda = "CUDAExecutionProvider", {"device_id": ordinal_of(self._device), "use_tf32": 0}
        session = onnxruntime.InferenceSession(
            graph.path, options, [cuda if on_gpu else "CPUExecutionProvider"]
        )
        if on_gpu and cuda[0] not in session.get_providers():
            raise RuntimeError("its CUDA provider did not start")
        binding = session.io_binding()
        for name in graph.signature.outputs:
            binding.bind_output(name, "cpu", 0, np.float32, buffers[name].shape, buffers[name].ctypes.data)

        def run() -> None:
            for name in graph.signature.inputs:  # Binding is what sends an input to a GPU.
                binding.bind_cpu_input(name, buffers[name])
            session.run_with_iobinding(binding)

        return Executable(run)
