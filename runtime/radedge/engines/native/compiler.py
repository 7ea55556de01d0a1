"""From an ONNX graph to a plan. It needs no GPU."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, pairwise
from pathlib import Path

from radedge.bundle import GraphFile
from radedge.bundle.manifest import Shape
from radedge.cuda import nvrtc
from radedge.engines.graphs import gpu_model
from radedge.engines.native.loops import Kernel, Loop, kernel_of
from radedge.engines.native.plan import SCRATCH, WEIGHTS, GpuSpec, Launch, Plan
from radedge.engines.native.planner import Planner
from radedge.engines.native.product import Product
from radedge.engines.native.values import Buffer, ceiling
from radedge.engines.static import StaticGraph
from radedge.system.cores import usable_cores

_ALIGNMENT = 256
_SOURCE = Path(__file__).parent / "kernels" / "graph.cu"  # Written here, and never saved.
_HEADERS = '#include "convolution.cuh"\n#include "loops.cuh"\n#include "product.cuh"\n'
_LARGE = 2 << 20  # Bytes of weights that take longer to read than a launch does.


def build_plan(graph: GraphFile, shapes: Mapping[str, Shape], target: GpuSpec) -> tuple[Plan, bytes]:
    """The plan, and its packed weights."""
    kernels = list(kernels_of(StaticGraph(gpu_model(graph), shapes), target))
    distinct = list({kernel.definition: kernel for kernel in kernels}.values())
    modules = min(usable_cores(), len(distinct))
    names = {each.definition: (n % modules, f"{each.label}_{n}") for n, each in enumerate(distinct)}
    sources = [_HEADERS] * modules
    for kernel in distinct:
        module, name = names[kernel.definition]
        bounds = f"__launch_bounds__({kernel.threads}, {kernel.resident})"
        sources[module] += f'extern "C" __global__ void {bounds} {name}{kernel.definition}\n'
    with ThreadPoolExecutor(modules) as pool:
        cubins = list(
            pool.map(lambda text: nvrtc.compiled(_SOURCE, text.encode(), target.capability), sources)
        )

    addresses, scratch = _share_scratch(kernels)
    weights = bytearray()
    for buffer in (buffer for kernel in kernels for buffer in kernel.buffers):
        if buffer.tensor:
            addresses[buffer] = buffer.tensor, 0
        elif buffer.content is not None and buffer not in addresses:
            addresses[buffer] = WEIGHTS, len(weights)
            weights += buffer.content.tobytes().ljust(_size(buffer), b"\0")
    launches = [
        Launch(*names[k.definition], k.blocks, k.threads, k.shared, [addresses[each] for each in k.buffers])
        for k in kernels
    ]
    return Plan(cubins, launches, scratch, hashlib.sha256(weights).hexdigest()), bytes(weights)


def kernels_of(graph: StaticGraph, target: GpuSpec) -> Iterator[Kernel]:
    frames, steps = _frames(graph), Planner(graph).steps
    coming = _weights_to_send_for([step.matrix.tiles for step in steps if isinstance(step, Product)])
    for small, group in groupby(steps, lambda step: isinstance(step, Loop) and step.is_small(frames)):
        if small:
            yield kernel_of([step for step in group if isinstance(step, Loop)], frames)
            continue
        for step in group:
            if isinstance(step, Loop):
                yield kernel_of([step], frames)
            else:
                yield step.kernel(next(coming)) if isinstance(step, Product) else step.kernel(target)


def _frames(graph: StaticGraph) -> int:
    """The batch, if every value keeps it as its first axis. Otherwise all is taken for one frame."""
    first = {graph.shapes[name][:1] for node in graph.nodes for name in node.outputs}
    moved = any(node.attributes.get("perm", [0])[0] for node in graph.nodes)
    batch = graph.shapes[graph.inputs[0]][0]
    return batch if first == {(batch,)} and not moved else 1


def _weights_to_send_for(weights: Sequence[Buffer]) -> Iterator[Sequence[Buffer]]:
    """For each product. A large one sends for all up to the next, as small ones leave memory idle."""
    large = [number for number, each in enumerate(weights) if each.bytes >= _LARGE]
    ends = dict(pairwise(large))
    return (weights[number + 1 : ends.get(number, number) + 1] for number in range(len(weights)))


def _share_scratch(kernels: Sequence[Kernel]) -> tuple[dict[Buffer, tuple[str, int]], int]:
    """Each buffer takes the first gap among those still in use, which also keeps them in the cache."""
    last_use = {buffer: number for number, kernel in enumerate(kernels) for buffer in kernel.buffers}
    starts: dict[Buffer, int] = {}
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer.tensor or buffer.content is not None or buffer in starts:
                continue
            start = 0
            for other in sorted(
                (each for each in starts if last_use[each] >= number - kernel.beside), key=starts.__getitem__
            ):
                if starts[other] >= start + _size(buffer):
                    break
                start = starts[other] + _size(other)
            starts[buffer] = start
    total = max((start + _size(buffer) for buffer, start in starts.items()), default=0)
    return {buffer: (SCRATCH, start) for buffer, start in starts.items()}, total


def _size(buffer: Buffer) -> int:
    if buffer.elements >= 1 << 31:  # Kernels index with 32 bits.
        raise MemoryError(f"a tensor has {buffer.elements:,} elements")
    return ceiling(buffer.bytes, _ALIGNMENT) * _ALIGNMENT
