"""The reference data, which lies beside the checkout and is not part of it."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("RADEDGE_SHARED", ROOT.parent / "shared"))


def shared(relative):
    """The path of a reference file. Skips the test if it is not there."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs the reference data: {path} is missing (set RADEDGE_SHARED)")
    return path


def shared_json(relative):
    return json.loads(shared(relative).read_text())
