"""What must stay the same for all the results in one folder."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from radedge.archive.jobs import Recipe
from radedge.errors import UsageError
from radedge.readers import FilePaths

_FREE = {"precision": "auto", "region": None}  # Left to the model, these are whatever the run began with.


def request_of(recipe: Recipe, table: FilePaths | None) -> dict[str, Any]:
    """The device, the engine and the batch are not in it: each line says what gave it."""
    rows = sorted((tail, sorted(names)) for tail, names in table.tails.items()) if table else None
    return {
        "command": recipe.command,
        "bundle": recipe.bundle_hash,
        **recipe.choices,
        "pictures": recipe.pictures,
        "npz": recipe.arrays,
        "dicom": recipe.dicom or None,  # As in the ledgers from before the option.
        "paths": rows and hashlib.sha256(repr(rows).encode()).hexdigest(),
    }


def adopt(recipe: Recipe, table: FilePaths | None, stored: Mapping[str, Any], folder: Path) -> Recipe:
    """The recipe that goes on with a stored request. Refuses one that would give other results."""
    free = {name for name, value in _FREE.items() if recipe.choices.get(name, "") == value}
    recipe = replace(recipe, choices={**recipe.choices, **{name: stored.get(name) for name in free}})
    for name, value in request_of(recipe, table).items():
        if stored.get(name) != value:
            raise UsageError(
                f"{folder}: its results were made {_how(name, stored.get(name))}, and are never mixed with "
                "others. Do the same to resume, change -o, or replace them with --force."
            )
    return recipe


def _how(name: str, value: object) -> str:
    if name == "command":
        return f"by `radedge {value}`"
    if name == "bundle":
        return f"with another bundle ({value!s:.12})"
    if name == "paths":
        return "with another --paths table" if value else "without --paths"
    if name in ("npz", "dicom"):
        return f"with --{name}" if value else f"without --{name}"
    return f"with --{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"with --{name} {value}"
