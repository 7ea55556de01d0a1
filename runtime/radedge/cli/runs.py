"""``radedge classify`` and ``radedge screen``: the commands that write a run folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from radedge.cli.options import (
    TIMEOUT,
    Batch,
    BundlePath,
    Device,
    Dicom,
    Engine,
    Force,
    Inputs,
    Output,
    Paths,
    Precision,
    Rank,
    Region,
    RetryFailed,
    Scheduler,
    Stride,
    Timeout,
    Words,
    Workers,
)
from radedge.cli.terminal import printable, say, show
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.archive.jobs import Recipe
    from radedge.archive.run import Run, Summary
    from radedge.core.results import Line

_CAUSES = 10  # Shown for each status.


def classify(
    bundle: BundlePath,
    inputs: Inputs,
    output: Output,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    rank: Rank = "contribution",
    words: Words = 10,
    batch: Batch = 1,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each file.")] = True,
    npz: Annotated[bool, typer.Option("--npz", help="Save each frame's explanation as arrays.")] = False,
    dicom: Dicom = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Classify and explain ultrasound images and cine loops. Run it again to resume."""
    from radedge.archive.run import Run

    how = {"device": device, "engine": engine, "batch": batch, "timeout": timeout}
    outputs = {"pictures": pictures, "arrays": npz, "dicom": dicom}
    recipe = recipe_of(bundle, "radformer", output, how | outputs, precision, rank=rank, words=words)
    _carry_out(Run(recipe, inputs, None, workers, scheduler, force, retry_failed), output, _say_file)


def screen(
    bundle: BundlePath,
    inputs: Inputs,
    output: Output,
    paths: Paths = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    batch: Batch = None,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each finding.")] = True,
    region: Region = None,
    stride: Stride = 1,
    dicom: Dicom = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Find, classify and explain lesions in breast tomosynthesis. Run it again to resume."""
    from radedge.archive.run import Run
    from radedge.readers import FilePaths

    how = {"device": device, "engine": engine, "batch": batch, "timeout": timeout}
    outputs = {"pictures": pictures, "dicom": dicom}
    recipe = recipe_of(bundle, "dbt", output, how | outputs, precision, region=region, stride=stride)
    table = FilePaths.read(paths) if paths else None
    _carry_out(Run(recipe, inputs, table, workers, scheduler, force, retry_failed), output, _say_volume)


def recipe_of(
    bundle: Path | str,
    pipeline: str | None,
    output: Path,
    how: Mapping[str, Any],
    precision: str,
    **choices: Any,
) -> Recipe:
    """``how`` has the recipe's further fields. A choice that is left out has its default."""
    from radedge.archive.jobs import Recipe
    from radedge.bundle import Bundle
    from radedge.engines.selection import ordinal_of
    from radedge.pipelines.base import PIPELINES, check_pipeline

    opened = Bundle.open(bundle)
    _, command, defaults = PIPELINES[check_pipeline(opened, pipeline)]
    ordinal_of(how["device"])
    if how.get("dicom"):
        require("highdicom", "Writing DICOM")
    places = str(opened.path.absolute()), opened.hash, str(output.absolute()), str(Path.cwd())
    return Recipe(command, *places, choices={"precision": precision, **defaults, **choices}, **how)


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}, which is not installed. Run: pip install {package}")


def _say_unfiled(line: Line) -> None:
    if cause := line.get("no_dicom"):
        say(printable(f"no DICOM results for {line['source']}: {cause}"))


def _carry_out(run: Run, output: Path, report: Callable[[Sequence[Line]], None]) -> NoReturn:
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


def _say_file(lines: Sequence[Line]) -> None:
    from radedge.core.results import suspicion

    by_status = {
        each: [line for line in lines if line["status"] == each] for each in ("ok", "failed", "skipped")
    }
    if faults := by_status["failed"] or by_status["skipped"]:
        some = f" {len(faults)} of {len(lines)} frames" if by_status["ok"] else ""
        say(f"{faults[0]['status']}{some}: {printable(faults[0]['reason'])}")
    if by_status["ok"]:
        line = max(
            by_status["ok"], key=lambda each: suspicion(each["logits"]["fusion"], list(each["probabilities"]))
        )
        frame = f" (frame {line['frame']}, the most suspicious of {len(lines)})" if len(lines) > 1 else ""
        show(f"{line['label']:<10} {line['probabilities'][line['label']]:.3f}  {line['source']}{frame}")
        _say_unfiled(line)


def _say_volume(lines: Sequence[Line]) -> None:
    (line,) = lines
    if line["status"] != "ok":
        say(f"{line['status']}: {printable(line['reason'])}")
        return
    findings = line["findings"]
    labels = Counter(finding["label"] for finding in findings)
    found = ", ".join(f"{count} {label}" for label, count in sorted(labels.items())) or "no findings"
    best = f" (best score {findings[0]['score']:.2f})" if findings else ""
    show(f"{found}{best}  {line['source']}")
    for note in line["notes"]:
        say(printable(f"note: {line['source']}: {note}"))
    _say_unfiled(line)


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
