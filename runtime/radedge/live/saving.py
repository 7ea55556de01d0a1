"""Save: one frame's explanation, in a new folder."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from radedge.errors import UsageError
from radedge.live.session import Analysis
from radedge.outputs.folder import RESULTS
from radedge.outputs.writer import Writer
from radedge.pipelines.radformer.pictures import draw
from radedge.system.files import create, sync

SCAN = "scan.png"


def check_output(output: Path) -> None:
    """At the start, and not when there is something to lose. It makes nothing."""
    existing = next(path for path in (output.absolute(), *output.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{output}: frames could not be saved there. Give a folder that you may write with -o."
        )


def save(analysis: Analysis, output: Path) -> Path:
    """Gives the folder, which is whole and on the disk, or raises ``OSError`` and leaves none."""
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The random ending keeps two saves apart even on a cart whose clock starts afresh at each boot.
    folder = Path(tempfile.mkdtemp(prefix=f"{analysis.clock:%Y%m%d-%H%M%S}-", dir=output))
    try:
        _write(analysis, folder)
        for path in (*folder.rglob("*"), folder, output):  # A cart is switched off at the wall.
            sync(path)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _write(analysis: Analysis, folder: Path) -> None:
    result = analysis.result
    writer = Writer(folder, {str(result.source): 0})
    line = result.to_dict() | {
        "captured": analysis.clock.isoformat(timespec="milliseconds"),
        "picture": writer.add_picture(result.source, draw(analysis.pixels, result)),
        "arrays": writer.add_arrays(result.source, result.frame, result.to_arrays()),
        "scan": SCAN,
    }
    with create(folder / SCAN) as file:
        Image.fromarray(analysis.pixels[result.region.slices]).save(file, "PNG", compress_level=1)
    with create(folder / RESULTS) as file:
        file.write(json.dumps(line).encode() + b"\n")
