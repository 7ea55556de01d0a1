"""What the commands that write a run folder have in common."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from radedge.cli.terminal import say
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.outputs.folder import RunFolder
    from radedge.results import Provenance


def run_folder(output: Path, inputs: Sequence[Path], *, force: bool, screening: bool = False) -> RunFolder:
    from radedge.outputs.folder import RunFolder

    if force and not any(os.path.exists(path) for path in inputs):  # noqa: PTH110 (it never raises)
        raise UsageError(f"{inputs[0]}: no such file or folder, so nothing was replaced. Check the path.")
    return RunFolder(output, replace=force, screening=screening)


@contextmanager
def recorded(
    command: str, folder: RunFolder, origin: Provenance, settings: Mapping[str, Any]
) -> Iterator[Counter[str]]:
    """Opens the folder, and marks the run complete if the block ends well. Gives a count of statuses."""
    run = {"command": command, **origin.to_dict(), "settings": settings}
    with folder:
        say_running(origin)
        if origin.notice:
            say(origin.notice)
        folder.describe({**run, "complete": False})
        yield Counter()
        folder.describe({**run, "complete": True})


def say_running(origin: Provenance) -> None:
    say(f"Running {origin.bundle_name} on {origin.device} with {origin.engine} in {origin.precision}")


def finish(totals: Counter[str], folder: RunFolder, done: str) -> NoReturn:
    from radedge.outputs.folder import RESULTS

    if not totals["ok"]:
        say(f"Nothing was {done}.")
    counts = f"{totals['ok']} ok, {totals['skipped']} skipped, {totals['failed']} failed"
    say(f"{counts}. Results are in {folder.path / RESULTS}")
    raise typer.Exit(1 if totals["failed"] else 0)
