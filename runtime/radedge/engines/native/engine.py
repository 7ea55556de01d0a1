"""Loads a cached plan, or builds one, and queues its kernels on the pipeline's stream."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from radedge.bundle import GraphFile
from radedge.bundle.manifest import Shape
from radedge.cuda import nvrtc
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines import Engine
from radedge.engines.native.plan import SCRATCH, WEIGHTS, Plan, Target
from radedge.errors import UnavailableError
from radedge.system.cache import Entry, key_of, key_of_code

log = logging.getLogger(__name__)


def describe_native(device: Device) -> str:
    if device.capability < (8, 0):
        raise UnavailableError(f"The native engine needs an Ampere GPU or later, which {device.name} is not.")
    if not find_spec("onnx"):
        raise UnavailableError("The native engine needs onnx. Run: pip install onnx.")
    return "radedge's kernels on NVRTC {}.{}".format(*nvrtc.version())


def native_engine(graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> Engine:
    plan, weights = _load(graph, {name: buffers[name].shape for name in graph.signature.inputs}, gpu.device)
    memory = {
        **buffers,
        SCRATCH: gpu.array((plan.scratch,), np.uint8),
        WEIGHTS: gpu.array((len(weights),), np.uint8),
    }
    gpu.write(memory[WEIGHTS], np.frombuffer(weights, np.uint8))
    return bind(plan, {name: array.address for name, array in memory.items()}, gpu)


def bind(plan: Plan, addresses: Mapping[str, int], gpu: Gpu) -> Engine:
    device, stream = gpu.device, gpu.stream
    modules = [gpu.module(cubin) for cubin in plan.cubins]
    functions = [device.function(modules[each.module], each.name, each.shared) for each in plan.launches]

    def enqueue() -> None:
        for function, each in zip(functions, plan.launches, strict=True):
            arguments = [addresses[name] + offset for name, offset in each.arguments]
            device.launch(function, (each.blocks, 1, 1), each.threads, arguments, stream, each.shared, True)

    return enqueue


def _load(graph: GraphFile, shapes: Mapping[str, Shape], device: Device) -> tuple[Plan, bytes | memoryview]:
    target = Target(device.capability, device.processors, device.shared_bytes)
    code = map(key_of_code, (*Path(__file__).parents[:2], nvrtc.HEADERS.parent))  # With all that it uses.
    key = key_of(graph.sha256, graph.narrowed, shapes, target, nvrtc.version(), *code)
    entry = Entry("native", f"{graph.name}-{key}.plan")
    if content := entry.read():
        plan = Plan.from_bytes(content)
        if (mapped := _weights_entry(plan).view()) is not None:
            return plan, mapped
    from radedge.engines.native.compiler import build_plan  # Only this imports onnx.

    log.info(
        "Compiling the %s graph (%s) for %s. This is done once.", graph.name, graph.precision, device.name
    )
    plan, weights = build_plan(graph, shapes, target)
    graph.confirm()
    _weights_entry(plan).write(weights)
    entry.write(plan.to_bytes())
    return plan, weights


def _weights_entry(plan: Plan) -> Entry:
    return Entry("native", f"{plan.weights[:32]}.weights")
