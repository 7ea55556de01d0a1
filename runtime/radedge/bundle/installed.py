"""Bundles that are installed as packages, and so have a name."""

from __future__ import annotations

from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

DEMO_ULTRASOUND, DEMO_DBT = "demo-ultrasound", "demo-dbt"
REMEDIES = {
    DEMO_ULTRASOUND: "Install radedge again.",
    DEMO_DBT: "Its detectors are AGPL-3.0, so it is a package of its own. "
    "In a clone of radedge, run: pip install ./engines/demo-dbt",
}


def installed(name: str) -> Path | None:
    """An entry point in ``radedge.bundles`` names a package that is the bundle. It is not imported."""
    for entry in entry_points(group="radedge.bundles", name=name):
        if (spec := find_spec(entry.module)) and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations)))
    return None
