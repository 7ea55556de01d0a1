"""``report.html``: a run's studies, most suspicious first, as one page that works offline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import IO, Any

from radedge.core.results import Line
from radedge.outputs.worklist.page import write_page
from radedge.pipelines.base import pipeline_for


def write_worklist(file: IO[bytes], run: Mapping[str, Any], lines: Iterable[Line]) -> None:
    """Writes the whole page, which belongs in the run folder, beside ``pictures``.

    ``run`` is the content of ``run.json``. ``lines`` are those of ``results.jsonl``, with the lines of one
    source adjacent. They are read once, and only each input's verdict is kept.
    """
    write_page(file, run, pipeline_for(run["command"]), lines)
