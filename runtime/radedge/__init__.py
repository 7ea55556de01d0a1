"""An edge inference runtime for explainable cancer imaging.

with radedge.load("engines/gbc") as model:
    for result in model.stream(radedge.read("cine.dcm")):
        print(result.label)
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from radedge._version import __version__
from radedge.errors import RadedgeError

if TYPE_CHECKING:
    from radedge.core.findings import Finding, Lesion, Screening
    from radedge.core.frames import Frame
    from radedge.core.results import Classification, Unanswered
    from radedge.core.volumes import Volume
    from radedge.pipelines.loading import load
    from radedge.readers import read, read_volume

__all__ = [
    "Classification",
    "Finding",
    "Frame",
    "Lesion",
    "RadedgeError",
    "Screening",
    "Unanswered",
    "Volume",
    "__version__",
    "load",
    "read",
    "read_volume",
]

_HOMES = {
    "Classification": "core.results",
    "Finding": "core.findings",
    "Frame": "core.frames",
    "Lesion": "core.findings",
    "Screening": "core.findings",
    "Unanswered": "core.results",
    "Volume": "core.volumes",
    "load": "pipelines.loading",
    "read": "readers",
    "read_volume": "readers",
}


def __getattr__(name: str) -> object:
    # On first use, so that `radedge --help` does not wait for NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module 'radedge' has no attribute {name!r}")
    return getattr(import_module(f"radedge.{_HOMES[name]}"), name)
