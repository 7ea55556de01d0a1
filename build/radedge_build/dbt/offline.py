"""The one way to import Ultralytics."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module
from typing import Any

import cv2
import torch
from PIL import Image

from radedge.system import cache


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
