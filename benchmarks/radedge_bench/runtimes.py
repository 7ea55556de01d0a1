"""Other runtimes, as engines inside radedge's host pipeline, so that they have the same image steps."""

from __future__ import annotations

import logging
import sys
from collections import defaultdict
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines.base import Engine, Executable, HostBuffers
from radedge.engines.openvino.compiling import import_openvino
from radedge.engines.selection import ordinal_of
from radedge.pipelines.dbt.settings import CLASSIFIER

_MOST_SAMPLES = 300  # NNCF's own default.


class OnnxRuntime(Engine):
    """The bundle's own graphs. On a GPU it copies buffers."""

    name, on_cpu, int8, verified = "onnxruntime", True, True, False

    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        from radedge_calibration.graphs import import_onnxruntime
        from radedge_calibration.lint import FREE_AXES

        onnxruntime, on_gpu = import_onnxruntime(), self._device != "cpu"
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, self._threads
        # Its threads spin within a run, but not while the next session works.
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


class Samples(defaultdict[str, list[list[NDArray[Any]]]]):
    """By graph, the inputs of each of its runs."""

    def __init__(self) -> None:
        super().__init__(list)


class PlainOpenVino(Engine):
    """The FP32 graphs as OpenVINO's manual has them compiled, with none of radedge's rewrites.

    In INT8, NNCF quantises each on its ``samples``, with its default options. In FP32 they are collected.
    """

    name, on_cpu, verified = "OpenVINO", True, False

    def __init__(self, threads: int, precision: str, samples: Samples | None = None) -> None:
        self._threads, self._precision, self._samples = threads, precision, samples
        self._core, self.models = import_openvino().Core(), dict[str, Any]()

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        if graph.name not in self.models:
            self.models[graph.name] = self._read(graph)
        model = self.models[graph.name].clone()
        inputs = {name: buffers[name] for name in graph.signature.inputs}
        model.reshape({name: buffer.shape for name, buffer in inputs.items()})
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self._threads}
        if self._precision != "int8":  # Around INT8 layers it keeps its default, which may be BF16.
            options["INFERENCE_PRECISION_HINT"] = self._precision.replace("fp", "f")
        request = self._core.compile_model(model, "CPU", options).create_infer_request()
        kept = self._samples if self._precision == "fp32" else None

        def run() -> None:
            if kept is not None and len(kept[graph.name]) < _MOST_SAMPLES:
                kept[graph.name].append([buffer.copy() for buffer in inputs.values()])
            results = request.infer(inputs, share_outputs=True)
            for name in graph.signature.outputs:
                buffers[name][...] = results[name]

        return Executable(run)

    def _read(self, graph: GraphFile) -> Any:
        model = self._core.read_model(graph.path)
        # ProtoPNet is a hundredth of the work, and NNCF's rounding makes its distances negative.
        if self._precision == "int8" and self._samples and graph.name != CLASSIFIER:
            samples = self._samples[graph.name]
            nncf = import_nncf()
            model = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples))
        return model


def import_nncf() -> Any:
    """It reports usage over the network if it can import OpenVINO's telemetry, so that is kept out."""
    import_openvino()
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    nncf = import_module("nncf")
    nncf.set_log_level(logging.ERROR)
    return nncf
