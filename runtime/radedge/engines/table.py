"""Every engine. A new one is a package beside these, and a row here."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """Its functions are named ``module:function`` within ``radedge.engines``, and imported on first use."""

    install: str
    """What pip is given for it."""
    describe: str
    """Takes the GPU or None. Gives the library and its version, or raises ``DeviceError``."""
    cuda: str = ""
    """Makes an ``Engine`` from a graph, its buffers and the ``Gpu``."""
    host: str = ""
    """Makes a ``HostEngine`` from a graph and its buffers."""
    int8: bool = False
    without_bf16: tuple[tuple[int, int], ...] = ()
    """Compute capabilities that have BF16, on which this engine does not support it."""
    plan_for_each_shape: bool = False
    """Whether a new shape means new kernels, which must pass even where the bundle has no answers for it."""
    second_best: bool = False
    """Whether ``auto`` warns when it comes to this one."""
    caution: str = ""
    """What users are told when it is chosen for them."""
    host_gains: str = ""
    """Takes a lower precision, and tells whether this CPU runs it faster."""
    recipe: str = ""
    """Names all that decides its results here, so that it need pass the known answers only once."""
    side_by_side: bool = False
    """Whether it prepares a graph mostly on one core, and so is given all of them at once."""
    channels_last: bool = False
    """Whether it writes outputs so, and would have to reorder them."""


# In the order that `auto` tries them until `radedge compile` has timed them. The native engine is before
# TensorRT since it builds in seconds, and TensorRT's licence bars medical use without an agreement.
ENGINES = {
    "native": Kind(
        "onnx",
        "native.engine:describe_native",
        cuda="native.engine:native_engine",
        int8=True,
        plan_for_each_shape=True,
    ),
    "tensorrt": Kind(
        "radedge[tensorrt]",
        "tensorrt.library:describe_tensorrt",
        cuda="tensorrt.engine:TensorRtEngine",
        int8=True,
        without_bf16=((8, 7),),
        caution="TensorRT's licence bars medical use without an agreement with NVIDIA.",
    ),
    "openvino": Kind(
        "openvino",
        "openvino.compiling:describe_openvino",
        host="openvino.engine:OpenVinoEngine",
        int8=True,
        host_gains="openvino.compiling:gains_from",
        recipe="openvino.plans:recipe",
        side_by_side=True,
        channels_last=True,
    ),
    "torch": Kind(
        "radedge[torch]",
        "torch.engine:describe_torch",
        cuda="torch.engine:CudaTorchEngine",
        host="torch.engine:HostTorchEngine",
        second_best=True,
    ),
}


def kind_of(engine: object) -> Kind:
    """A ``Custom`` engine has no row, and nothing special."""
    return ENGINES.get(engine, Kind("", "")) if isinstance(engine, str) else Kind("", "")


def function(name: str) -> Any:
    return resolve_name(f"radedge.engines.{name}")
