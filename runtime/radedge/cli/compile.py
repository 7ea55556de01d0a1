"""``radedge compile``."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from radedge.cli.options import BundlePath
from radedge.cli.terminal import say, show
from radedge.errors import DeviceError, UnavailableError

if TYPE_CHECKING:
    from radedge.bundle import Bundle
    from radedge.engines.base import Target


class _Timed(NamedTuple):
    milliseconds: float
    target: Target
    precision: str


def compile_bundle(
    bundle: BundlePath,
    device: Annotated[str, typer.Option(help="cuda, cuda:N, cpu or auto.")] = "cuda",
    engine: Annotated[
        str, typer.Option(help="auto for every one that is installed, or only the one named.")
    ] = "auto",
    precision: Annotated[
        str, typer.Option(help="auto for those that passed their gate, or the one named.")
    ] = "auto",
    batch: Annotated[int | None, typer.Option(help="The --batch that you will run with.")] = None,
) -> None:
    """Build, check and time this device's engines. From then on, auto takes the fastest."""
    from radedge.bundle import Bundle
    from radedge.engines.base import Target
    from radedge.engines.selection import arranged, choose, engines_for, record
    from radedge.system import cache

    opened, gpu = Bundle.open(bundle), choose(device, engine).gpu
    engines = engines_for(device, engine)[0 if gpu else 1]
    targets = arranged(opened, precision, [Target(gpu, each) for each in engines])
    timed = [each for target in targets for each in _time_engine(opened, target, precision, batch)]
    if not timed:
        raise DeviceError(f"{bundle}: no engine can run it on {targets[0].device}. The causes are above.")

    def failed_its_gate(each: _Timed) -> bool:
        return opened.manifest.variants[each.precision].gate_on(*each.target.where) == "failed"

    timed.sort(key=lambda each: (failed_its_gate(each), each.milliseconds))
    best = timed[0]
    say(f"The fastest on {best.target.device} is {best.target.engine} in {best.precision}.")
    # Each precision has its own record too, since a run's workers name the one that auto gave.
    winners = {each.precision: each for each in reversed(timed)} | {precision: best}
    if all(record(opened, wanted, each.target, each.precision) for wanted, each in winners.items()):
        say(f"--engine auto now takes it. That record and the built engines are in {cache.folder()}")
    if engine == "auto" and (caution := best.target.engine.caution):
        say(f"{caution} To do without it, compile again with another --engine.")


def _time_engine(bundle: Bundle, target: Target, wanted: str, batch: int | None) -> list[_Timed]:
    """Each precision that ``wanted`` allows on one engine. As on loading, FP32 is only the last resort."""
    from radedge.engines.selection import candidates

    try:
        target.describe()
    except DeviceError as error:
        show(f"{target.engine.name:<9} {'':<5} {error}")
        return []
    timed: list[_Timed] = []
    for precision in candidates(bundle, wanted, target, timed=False) if wanted == "auto" else [wanted]:
        if precision != "fp32" or not timed:
            try:
                timed.append(_Timed(_time(bundle, target, precision, batch), target, precision))
                outcome = f"{timed[-1].milliseconds:.2f} ms, and gives the known answers"
            except DeviceError as error:
                outcome = f"failed: {error}"
            show(f"{target.engine.name:<9} {precision:<5} {outcome}")
    return timed


def _time(bundle: Bundle, target: Target, precision: str, batch: int | None) -> float:
    from radedge.acceptance.checks import overflow
    from radedge.acceptance.timing import latency
    from radedge.pipelines.loading import load

    with load(
        bundle,
        target.device,
        precision,
        engine=target.engine.name,
        batch=batch,
        any_image=True,
    ) as model:
        model.prepare()  # With default settings, so that no later run waits for a build.
        milliseconds = latency(model, batch)["p50_ms"]
    if precision == "fp16":
        with suppress(UnavailableError):
            overflow(bundle, target)
    return milliseconds
