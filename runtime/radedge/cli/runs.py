"""``radedge classify`` and ``radedge screen``: the commands that write a run folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from radedge.cli.options import (
    TIMEOUT,
    AnyImage,
    AsPublished,
    BundlePath,
    Device,
    Dicom,
    Engine,
    Force,
    Output,
    Paths,
    Precision,
    Rank,
    Region,
    RetryFailed,
    ScanArea,
    Scheduler,
    Stride,
    Timeout,
    Words,
    Workers,
    parse_region,
)
from radedge.cli.pacs import PacsOptions, Sources, with_pacs_options
from radedge.cli.terminal import printable, say, show
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.archive.delivery import Delivered
    from radedge.archive.jobs import RunConfig
    from radedge.archive.run import Run, Totals
    from radedge.core.results import Line
    from radedge.pipelines.base import Pipeline

_CAUSES = 10  # Shown for each status.
_COUNTED = ("ok", "partial", "declined", "skipped", "failed", "pending")
_EVEN_IF_NONE = ("ok", "skipped", "failed")


@with_pacs_options
def classify(
    bundle: BundlePath,
    inputs: Sources,
    output: Output,
    pacs: PacsOptions,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    rank: Rank = "contribution",
    words: Words = 10,
    region: ScanArea = None,
    batch: Annotated[int, typer.Option(help="Frames run at once. More gives throughput on a GPU.")] = 1,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each file.")] = True,
    npz: Annotated[bool, typer.Option("--npz", help="Save each frame's explanation as arrays.")] = False,
    dicom: Dicom = False,
    as_published: AsPublished = False,
    any_image: AnyImage = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Classify and explain ultrasound images and clips. Run it again to resume."""
    how = {"device": device, "engine": engine, "batch": batch, "timeout": timeout}
    outputs = {"pictures": pictures, "arrays": npz, "dicom": dicom}
    options: dict[str, Any] = {
        "rank": rank,
        "words": words,
        "as_published": as_published,
        "any_image": any_image,
    }
    options["region"] = list(parse_region(region)) if region else None
    config = config_of(bundle, "radformer", output, how | outputs, precision, **options)
    run = pacs.run(config, inputs, workers=workers, scheduler=scheduler, force=force, retry=retry_failed)
    carry_out(run, output)


@with_pacs_options
def screen(
    bundle: BundlePath,
    inputs: Sources,
    output: Output,
    pacs: PacsOptions,
    paths: Paths = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    batch: Annotated[
        int | None, typer.Option(help="Findings classified at once. Default: 8 on a GPU, else 1.")
    ] = None,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each finding.")] = True,
    region: Region = None,
    stride: Stride = 1,
    dicom: Dicom = False,
    as_published: AsPublished = False,
    any_image: AnyImage = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Find, classify and explain lesions in breast tomosynthesis. Run it again to resume."""
    from radedge.readers import FilePaths

    how = {"device": device, "engine": engine, "batch": batch, "timeout": timeout}
    outputs = {"pictures": pictures, "dicom": dicom}
    options = {"region": region, "stride": stride, "as_published": as_published, "any_image": any_image}
    config = config_of(bundle, "dbt", output, how | outputs, precision, **options)
    table = FilePaths.read(paths) if paths else None
    more = {"table": table, "workers": workers, "scheduler": scheduler, "force": force, "retry": retry_failed}
    carry_out(pacs.run(config, inputs, **more), output)


def config_of(
    bundle: Path | str,
    pipeline: str | None,
    output: Path,
    how: Mapping[str, Any],
    precision: str,
    **options: Any,
) -> RunConfig:
    """``how`` has the config's further fields. An option that is left out has its default."""
    from radedge.archive.jobs import RunConfig
    from radedge.bundle import Bundle
    from radedge.engines.selection import ordinal_of
    from radedge.pipelines.base import pipeline_of

    opened = Bundle.open(bundle)
    kind = pipeline_of(opened, pipeline)
    ordinal_of(how["device"])
    if how.get("dicom"):
        require("highdicom", "Writing DICOM")
    places = str(opened.path.absolute()), opened.hash, str(output.absolute()), str(Path.cwd())
    return RunConfig(
        kind.command, *places, options={"precision": precision, **kind.options, **options}, **how
    )


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}, which is not installed. Run: pip install {package}")


def carry_out(run: Run, output: Path) -> NoReturn:
    """Runs it, tells the terminal, and exits. Another package's command can call it for its own pipeline."""
    from radedge.cli.progress import Progress
    from radedge.outputs.folder import REPORT, RESULTS, RunFolder

    if run.scheduler and run.workers is not None:
        raise UsageError("A cluster has its own workers. Leave out --workers or --scheduler.")
    pipeline = run.config.pipeline
    folder = RunFolder(output, [table.name for table in pipeline.tables])
    nouns = f"{pipeline.input_noun}s", f"{pipeline.step_noun}s"
    resume = "Run the same command to resume" + (", without --force." if run.force else ".")
    with Progress(*nouns, lambda lines: _say_input(pipeline, lines, progress.classes)) as progress:
        try:
            totals = run(folder, progress)
        except KeyboardInterrupt:
            if progress.has_started:
                say(f"Stopped. {resume}")
            raise
    for reason in islice(totals.postponed, _CAUSES):
        say(printable(f"pending: {reason}"))
    counts = _say_causes(totals)
    answered = counts["ok"] + counts["partial"]
    if pace := progress.pace():
        say(pace)
    if totals.earlier:
        again = " To try its failures again, add --retry-failed." if totals.failed and not run.retry else ""
        say(f"An earlier run had done {totals.earlier:,} of the inputs.{again}")
    unsent = _say_delivery(totals.delivered) if totals.delivered else 0
    if counts["pending"]:
        say(f"The run is incomplete, through no fault of the inputs that are pending. {resume}")
    elif not answered:
        say("No input got a verdict.")
    tally = ", ".join(f"{counts[each]} {each}" for each in _COUNTED if counts[each] or each in _EVEN_IF_NONE)
    say(f"{tally}. Results are in {output / RESULTS}, and the worklist is {output / REPORT}")
    raise typer.Exit(1 if totals.failed or counts["pending"] or unsent or not answered else 0)


def _say_input(pipeline: Pipeline[Any], lines: Sequence[Line], classes: Sequence[str]) -> None:
    from radedge.core.results import status_of
    from radedge.outputs.studies import Outcome

    answered = [line for line in lines if line["status"] == "ok"]
    if faults := [line for line in lines if line["status"] != "ok"]:
        status = status_of(faults)
        faults = [line for line in faults if line["status"] == status]
        some = f" {len(faults)} of {len(lines)} {pipeline.step_noun}s" if answered else ""
        say(f"{status}{some}: {printable(faults[0]['reason'])}")
    if answered:
        summary, source = pipeline.summarise(answered, classes), lines[0]["source"]
        outcome = Outcome.of(answered[0], summary, faults[:1], classes)
        doubtful = len(lines) == 1 and outcome.verdict != outcome.label
        show(f"incomplete: {summary.headline}" if doubtful else summary.headline)
        for note in summary.notes:
            say(printable(f"note: {source}: {note}"))
        if cause := answered[0].get("no_dicom"):
            say(printable(f"no DICOM results for {source}: {cause}"))


def _say_delivery(delivered: Delivered) -> int:
    """Gives how many objects are not stored."""
    say(f"DICOM objects stored in {delivered.address}: {delivered.stored:,}.")
    for cause, count in Counter(delivered.refusals).most_common(_CAUSES):
        say(f"{count:>7,} not stored: {cause}")
    if delivered.refusals:
        say("They are kept in the folder. Run the same command, without --force, to send them.")
    return len(delivered.refusals)


def _say_causes(totals: Totals) -> Counter[str]:
    """Gives the counts by status."""
    counts: Counter[str] = Counter()
    for status in _COUNTED:
        causes = Counter({cause: count for (own, cause), count in totals.tally.items() if own == status})
        counts[status], shown = causes.total(), causes.most_common(_CAUSES)
        if rest := counts[status] - sum(count for _, count in shown):
            shown.append(("other reasons", rest))
        for cause, count in shown if status != "ok" else ():
            say(printable(f"{count:>7,} {status}: {cause}"))
    return counts
