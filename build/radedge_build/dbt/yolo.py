"""From an Ultralytics checkpoint to Ultralytics' own model, with none of its constructors called.

The pickle is reduced to a tree of class names and plain attributes, and a state dict. The tree is
JSON, so a bundle can carry it for the benchmark.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import torch
from PIL import Image
from torch import Tensor, nn

from radedge.errors import CheckpointError
from radedge.system import cache
from radedge_build.pickles import Record, RefusedClassError, read_pickle, torch_layers

Tree = dict[str, Any]

_OWN = {
    "conv": "Conv Concat DWConv",
    "block": "Attention Bottleneck C2f C2PSA C3 C3k C3k2 DFL PSABlock SPPF",
    "head": "Detect",
}
_TORCH = torch_layers(
    activation="ReLU SiLU",
    batchnorm="BatchNorm2d",
    container="ModuleList Sequential",
    conv="Conv2d",
    linear="Identity",
    pooling="MaxPool2d",
    upsampling="Upsample",
)
_CLASSES = (
    "ultralytics.nn.tasks.DetectionModel",
    *(
        f"ultralytics.nn.modules.{home}{name}"
        for module, names in _OWN.items()
        for name in names.split()
        for home in (f"{module}.", "")  # Early releases had them all in one module.
    ),
    *_TORCH,
    # The rest is left over from training, or from fusing, and is never looked at.
    *(
        f"ultralytics.{utils}.{name}"
        for utils in ("utils", "yolo.utils")
        for name in (
            "IterableSimpleNamespace",
            "tal.TaskAlignedAssigner",
            "loss.v8DetectionLoss",
            "loss.E2ELoss",
            "loss.BboxLoss",
            "loss.DFLoss",
        )
    ),
    *("torch.nn.modules.loss.BCEWithLogitsLoss", "builtins.getattr", "getattr"),
)
_REMEDY = "Give a YOLOv5u, YOLOv8, YOLO11 or YOLO26 detector as Ultralytics saved it, or export it to ONNX."
_CLASSIC = "This is a classic YOLOv5. Export it with its own export.py --include onnx --dynamic."
# Caches and modes that the model had when it was saved.
_STALE = {"anchors", "dynamic", "export", "format", "pt_path", "shape", "strides", "training", "xyxy"}


class Yolo(NamedTuple):
    model: Any
    tree: Tree
    licence: str | None
    trained_at: object
    """The image size in its training options."""
    averaged: bool
    """Whether these are the EMA weights, which Ultralytics takes if a file has them."""
    names: object
    """Of its classes, as recorded."""
    nms_free: bool
    """Whether the head is a one-to-one head, whose boxes need no suppression."""


def read_yolo(path: Path) -> tuple[Record, dict[str, Any]]:
    """The model, and all that was saved with it."""
    try:
        content = read_pickle(path, _CLASSES)
    except RefusedClassError as error:
        name = error.args[0]
        cause = f"it needs {name}, and radedge never runs code from a pickle" if name else "not a checkpoint"
        raise CheckpointError(
            f"{path}: {cause}. {_CLASSIC if str(name).startswith('models.') else _REMEDY}"
        ) from None
    saved = content if isinstance(content, dict) else {"model": content}
    record = saved.get("ema") or saved.get("model")
    if not (isinstance(record, Record) and record.kind == "DetectionModel"):
        raise CheckpointError(f"{path}: the file holds no whole detection model. {_REMEDY}")
    return record, saved


def load_yolo(path: Path, nms_free: bool = False) -> Yolo:
    """Of two heads, Ultralytics takes the one-to-many one unless it is asked to run ``nms_free``."""
    record, saved = read_yolo(path)
    try:
        nms_free = _keep_one_head(record, nms_free)
        tree = _tree(record)
        model = revive(tree, record.tensors())
        if type(model.model[-1]).__name__ != "Detect":
            raise LookupError("Detect")
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path}: its model is not whole ({error!r}). {_REMEDY}") from None
    licence, options = saved.get("license"), saved.get("train_args") or record.state.get("args")
    options = options.state if isinstance(options, Record) else options
    return Yolo(
        model,
        tree,
        licence if isinstance(licence, str) else None,
        options.get("imgsz") if isinstance(options, dict) else None,
        record is saved.get("ema"),
        record.state.get("names"),
        nms_free,
    )


def revive(tree: Tree, tensors: Mapping[str, Tensor], prefix: str = "") -> Any:
    kind, library = tree["kind"], import_ultralytics().nn
    if not any(name.endswith(f".{kind}") for name in _CLASSES):
        raise LookupError(kind)
    own = (getattr(library.modules, module) for module, names in _OWN.items() if kind in names.split())
    cls = getattr(next(own, library.tasks if kind == "DetectionModel" else nn), kind)
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    for name, value in tree["attributes"].items():
        if not name.startswith("_") and not callable(getattr(cls, name, None)):
            vars(module)[name] = tuple(value) if isinstance(value, list) else value
    for name in ("weight", "bias") if kind in ("Conv2d", "BatchNorm2d") else ():
        value = tensors.get(prefix + name)
        module.register_parameter(name, None if value is None else nn.Parameter(value.float(), False))
    if kind == "BatchNorm2d":
        for name in ("running_mean", "running_var"):
            module.register_buffer(name, tensors[prefix + name].float())
        module.register_buffer("num_batches_tracked", torch.tensor(0))
    for name, child in tree["children"].items():
        module.add_module(name, revive(child, tensors, f"{prefix}{name}."))
    if kind in ("Detect", "DetectionModel"):
        module.stride = torch.tensor(module.stride)
    if kind in ("Conv", "DWConv") and "bn" not in tree["children"]:
        module.forward = module.forward_fuse
    return module.eval()


def import_ultralytics() -> Any:
    """It is kept from reporting usage, downloading and installing, and from changing other libraries."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    with suppress(OSError):  # Its settings file then goes where it would have gone.
        cache.folder().mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("YOLO_CONFIG_DIR", str(cache.folder()))
    threads, opener = (cv2.getNumThreads(), torch.get_num_threads()), Image.open
    limited = "OMP_NUM_THREADS" in os.environ
    import_module("ultralytics.nn.tasks")
    cv2.setNumThreads(threads[0])
    torch.set_num_threads(threads[1])
    Image.open = opener
    if not limited:
        os.environ.pop("OMP_NUM_THREADS", None)
    return import_module("ultralytics")


def _keep_one_head(model: Record, nms_free: bool) -> bool:
    """It takes the usual head's names. Gives whether it is the one-to-one head, all that fusing may leave."""
    *_, head = model.children["model"].children.values()
    branches = head.state["_modules"]
    one_to_one = {name: branches.pop(f"one2one_{name}", None) for name in ("cv2", "cv3")}
    if chosen := all(one_to_one.values()) and (nms_free or branches.get("cv2") is None):
        branches.update(one_to_one)
    return chosen


def _tree(record: Record) -> Tree:
    def plain(value: object) -> bool:
        return (
            all(map(plain, value))
            if isinstance(value, list | tuple)
            else isinstance(value, int | float | str | None)
        )

    state = {
        name: value.tolist() if name == "stride" and isinstance(value, Tensor) else value
        for name, value in record.state.items()
    }
    return {
        "kind": record.kind,
        "attributes": {name: value for name, value in state.items() if plain(value) and name not in _STALE},
        "children": {name: _tree(child) for name, child in record.children.items()},
    }
