"""The native engine: ONNX graphs compiled to radedge's own kernels. It needs only the driver and NVRTC.

planner.py      a graph → steps: convolutions, products with weights, and loops for all else
operators.py    each operator, as a formula for one element of its result (values.py)
convolution.py  a convolution's tile and kernel
product.py      a product's weights and kernel
loops.py        the other kernels
compiler.py     steps → a plan: machine code, launches and memory
plan.py         a plan, as it is cached and queued

- A tensor is a formula until something must store it, so element-wise work, slices and transposes fold into
  the kernel that reads them. Casts and Q/DQ pairs only decide how a value is stored.
- One convolution kernel serves all layers, with its bias, residual, activation and requantisation. INT8
  sums in integers and 16 bits in FP32, both on tensor cores. FP32 uses no TF32. INT8 has no NaN, so an
  overflow in an FP16 layer before it sets a flag, which makes that frame's outputs NaN.
- A product's weights are stored once, in tiles that a gradient reads transposed. The steps between two
  products, such as attention, run in one block for each frame.
- From Hopper on, each kernel starts while the one before it runs, and fetches its weights meanwhile.
- Tiles come from a model of the GPU and not from timing, so every build sums in the same order. The model
  leaves room for two blocks on each processor. Its rates for INT8 and for warpgroup instructions are
  estimates.
"""

from __future__ import annotations

import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from radedge.bundle import GraphFile
from radedge.cuda import nvrtc
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, GpuBuffers, cached_plan
from radedge.engines.native.plan import SCRATCH, WEIGHTS, GpuSpec, Plan
from radedge.errors import UnavailableError
from radedge.system.cache import key_of_code

log = logging.getLogger(__name__)


class Native(Engine):
    name, install = "native", "onnx"
    on_gpu = int8 = plan_for_each_shape = True

    def _describe(self, gpu: Device | None) -> str:
        assert gpu is not None
        if gpu.capability < (8, 0):
            raise UnavailableError(
                f"The native engine needs an Ampere GPU or later, which {gpu.name} is not."
            )
        if not find_spec("onnx"):
            raise UnavailableError("The native engine needs onnx. Run: pip install onnx.")
        return "radedge's kernels on NVRTC {}.{}".format(*nvrtc.version())

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        device, shapes = gpu.device, {name: buffers[name].shape for name in graph.signature.inputs}
        spec = GpuSpec(device.capability, device.processors, device.shared_bytes)

        @cache
        def built() -> tuple[Plan, bytes]:
            from radedge.engines.native.compiler import build_plan  # Only this imports onnx.

            message = "Compiling the %s graph (%s) for %s. This is done once."
            log.info(message, graph.name, graph.precision, device.name)
            return build_plan(graph, shapes, spec)

        code = map(key_of_code, (Path(__file__).parent, nvrtc.HEADERS.parent))
        key = graph.sha256, graph.narrowed, shapes, spec, nvrtc.version(), *code
        plan = cached_plan(
            self.name, graph.name, key, graph, lambda: [built()[0].to_bytes()], Plan.from_bytes
        )
        # The weights are cached apart, since the plans for all batch sizes share them.
        weights = cached_plan(self.name, "weights", plan.weights, graph, lambda: [built()[1]], np.asarray)
        memory = {
            **buffers,
            SCRATCH: gpu.array((plan.scratch,), np.uint8),
            WEIGHTS: gpu.array(weights.shape, np.uint8),
        }
        gpu.write(memory[WEIGHTS], weights)
        return plan.bind({name: array.address for name, array in memory.items()}, gpu)
