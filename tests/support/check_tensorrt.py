"""Run as a program: holds the fake TensorRT, and so the product's calls, to the real bindings."""

import enum
import inspect
import re
from importlib import import_module
from importlib.util import find_spec

from radedge.engines.tensorrt import is_rtx, logger_of, progress_monitor
from support import fake_tensorrt

RTX_ONLY = {
    *("ComputeCapability", "DynamicShapesKernelSpecializationStrategy", "IRuntimeCache"),
    *("REQUIRE_USER_ALLOCATION", "num_compute_capabilities", "set_compute_capability"),
    *("create_runtime_cache", "set_runtime_cache", "dynamic_shapes_kernel_specialization_strategy"),
}
AFTER_10_3 = {"STRICT_NANS", "IRuntimeConfig", "create_runtime_config"}


def accepts(method, fake):
    """Whether one of the overloads that pybind11 lists takes the fake's arguments."""
    _, *ours = inspect.signature(fake).parameters.values()
    for line in re.findall(r"\(self: (.*)\) -> ", method.__doc__):
        line = re.sub(r"<[^<>]*>", "", line)
        theirs = re.findall(r", (\w+): ((?:(?!, \w+: ).)*)", line)
        required = sum(" = " not in annotation for _, annotation in theirs)
        names = all(p.kind is p.POSITIONAL_ONLY or p.name in dict(theirs) for p in ours)
        if names and required <= len(ours) <= len(theirs):
            return True
    return False


def compare(fake, real, lacking):
    members = fake.__members__ if issubclass(fake, enum.Enum) else vars(fake)
    for name, member in members.items():
        if name.startswith("_") and (name != "__init__" or not inspect.isfunction(member)):
            continue
        if name in lacking:
            assert not hasattr(real, name), f"{real.__name__} has {name}"
            continue
        assert hasattr(real, name), f"{real.__name__} has no {name}"
        if inspect.isfunction(member):
            assert accepts(getattr(real, name), member), getattr(real, name).__doc__
        elif inspect.isclass(member):
            compare(member, getattr(real, name), lacking)
        elif inspect.ismemberdescriptor(member):
            assert getattr(real, name).fset, f"{name} cannot be set"


if __name__ == "__main__":
    trt = import_module("tensorrt_bindings" if find_spec("tensorrt_bindings") else "tensorrt_rtx")
    # TensorRT-RTX's builder is checked by really building.
    building = {"IBuilderConfig", "ITimingCache"} if is_rtx(trt) else set()
    lacking = set() if is_rtx(trt) else RTX_ONLY | (AFTER_10_3 if trt.__version__ < "11" else set())
    for name, fake in vars(fake_tensorrt).items():
        if (
            inspect.isclass(fake)
            and fake.__module__ == fake_tensorrt.__name__
            and name[0] != "_"
            and name not in building | lacking
        ):
            compare(fake, getattr(trt, name), lacking)
    assert hasattr(trt.ParserError, "desc")

    logger = logger_of(trt)
    trt.ILogger.log(logger, trt.ILogger.Severity.ERROR, "Out of memory.")
    trt.ILogger.log(logger, trt.ILogger.Severity.WARNING, "Only a warning.")
    assert logger.last_error == "Out of memory"
    with progress_monitor(trt, "graph") as monitor:
        trt.IProgressMonitor.phase_start(monitor, "Building", None, 2)
        assert trt.IProgressMonitor.step_complete(monitor, "Building", 0)
        trt.IProgressMonitor.phase_finish(monitor, "Building")
    print(trt.__name__, trt.__version__)
