"""What the commands that write a run folder have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from radedge.cli.terminal import printable, say
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.archive.jobs import Line, Recipe
    from radedge.archive.run import Run, Summary

_CAUSES = 10  # Shown for each status.


def recipe_of(command: str, bundle: Path | str, output: Path, **fields: Any) -> Recipe:
    from radedge.archive.analyst import PIPELINES
    from radedge.archive.jobs import Recipe
    from radedge.bundle import Bundle
    from radedge.engines.choice import ordinal_of
    from radedge.loading import check_pipeline

    opened = Bundle.open(bundle)
    check_pipeline(opened, PIPELINES[command])
    ordinal_of(fields["device"])
    if fields.get("dicom"):
        require("highdicom", "Writing DICOM")
    return Recipe(
        command, str(opened.path.absolute()), opened.hash, str(output.absolute()), str(Path.cwd()), **fields
    )


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}, which is not installed. Run: pip install {package}")


def say_unfiled(line: Line) -> None:
    if cause := line.get("no_dicom"):
        say(printable(f"no DICOM results for {line['source']}: {cause}"))


def carry_out(run: Run, output: Path, report: Callable[[Sequence[Line]], None]) -> NoReturn:
    from radedge.cli.progress import Progress
    from radedge.outputs.folder import REPORT, RESULTS, RunFolder

    if run.scheduler and run.workers is not None:
        raise UsageError("A cluster has its own workers. Leave out --workers or --scheduler.")
    screening = run.recipe.command == "screen"
    folder = RunFolder(output, screening=screening)
    with Progress(*(("volumes", "slices") if screening else ("files", "frames")), report) as progress:
        try:
            summary = run(folder, progress)
        except KeyboardInterrupt:
            if progress.has_started:
                say("Stopped. Run the same command to resume" + (", without --force." if run.force else "."))
            raise
    totals = _say_causes(summary)
    if pace := progress.pace():
        say(pace)
    if summary.earlier:
        again = (
            " To try its failures again, add --retry-failed." if totals["failed"] and not run.retry else ""
        )
        say(f"An earlier run had done {summary.earlier:,} of the inputs.{again}")
    if not totals["ok"]:
        say(f"Nothing was {'screened' if screening else 'classified'}.")
    counts = f"{totals['ok']} ok, {totals['skipped']} skipped, {totals['failed']} failed"
    say(f"{counts}. Results are in {output / RESULTS}, and the worklist is {output / REPORT}")
    raise typer.Exit(1 if totals["failed"] else 0)


def _say_causes(summary: Summary) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (status, _), count in summary.tally.items():
        totals[status] += count
    for status in ("skipped", "failed"):
        causes = Counter({cause: n for (own, cause), n in summary.tally.items() if own == status})
        shown = causes.most_common(_CAUSES)
        if rest := totals[status] - sum(count for _, count in shown):
            shown.append(("other reasons", rest))
        for cause, count in shown:
            say(printable(f"{count:>7,} {status}: {cause}"))
    return totals
