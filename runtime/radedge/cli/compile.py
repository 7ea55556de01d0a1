"""``radedge compile``."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from radedge.cli.options import Batch, BundlePath, Precision
from radedge.cli.terminal import say, show
from radedge.errors import DeviceError, UnavailableError

if TYPE_CHECKING:
    from radedge.bundle import Bundle
    from radedge.engines.selection import Place


class _Timed(NamedTuple):
    milliseconds: float
    place: Place
    precision: str


def compile_bundle(
    bundle: BundlePath,
    device: Annotated[str, typer.Option(help="cuda or cuda:N; auto and cpu also accept the CPU.")] = "cuda",
    engine: Annotated[
        str, typer.Option(help="auto for every one that is installed, or only the one named.")
    ] = "auto",
    precision: Precision = "auto",
    batch: Batch = None,
) -> None:
    """Build, check and time this device's engines. From then on, auto takes the fastest."""
    from radedge.bundle import Bundle
    from radedge.engines.selection import Place, arranged, choose, engines_for, record
    from radedge.engines.table import ENGINES
    from radedge.system import cache

    opened, gpu = Bundle.open(bundle), choose(device, engine).gpu
    names = engines_for(device, engine)[0 if gpu else 1]
    places = arranged(opened, precision, [Place(gpu, name) for name in names])
    timed = [each for place in places for each in _time_engine(opened, place, precision, batch)]
    if not timed:
        raise DeviceError(f"{bundle}: no engine can run it on {places[0].device}. The causes are above.")

    def failed_its_gate(each: _Timed) -> bool:
        return (
            opened.manifest.variants[each.precision].gate_on(each.place.engine, each.place.hardware)
            == "failed"
        )

    timed.sort(key=lambda each: (failed_its_gate(each), each.milliseconds))
    best = timed[0]
    say(f"The fastest on {best.place.device} is {best.place.engine} in {best.precision}.")
    # Each precision has its own record too, since a run's workers name the one that auto gave.
    winners = {each.precision: each for each in reversed(timed)} | {precision: best}
    if all(record(opened, wanted, each.place, each.precision) for wanted, each in winners.items()):
        say(f"--engine auto now takes it. That record and the built engines are in {cache.folder()}")
    if engine == "auto" and (caution := ENGINES[best.place.engine].caution):
        say(f"{caution} To do without it, compile again with another --engine.")


def _time_engine(bundle: Bundle, place: Place, wanted: str, batch: int | None) -> list[_Timed]:
    """Each precision that ``wanted`` allows on one engine. As on loading, FP32 is only the last resort."""
    from radedge.engines.selection import candidates, describe

    try:
        describe(place.engine, place.gpu)
    except DeviceError as error:
        show(f"{place.engine:<9} {'':<5} {error}")
        return []
    timed: list[_Timed] = []
    for precision in candidates(bundle, wanted, place, timed=False) if wanted == "auto" else [wanted]:
        if precision != "fp32" or not timed:
            try:
                timed.append(_Timed(_time(bundle, place, precision, batch), place, precision))
                outcome = f"{timed[-1].milliseconds:.2f} ms, and gives the known answers"
            except DeviceError as error:
                outcome = f"failed: {error}"
            show(f"{place.engine:<9} {precision:<5} {outcome}")
    return timed


def _time(bundle: Bundle, place: Place, precision: str, batch: int | None) -> float:
    from radedge.acceptance.checks import overflow
    from radedge.acceptance.timing import latency
    from radedge.pipelines.dbt.model import DbtModel
    from radedge.pipelines.loading import load

    with load(bundle, place.device, precision, engine=place.engine, batch=batch) as model:
        if isinstance(model, DbtModel):
            model.prepare()
        milliseconds = latency(model, batch)["p50_ms"]
    if precision == "fp16":
        with suppress(UnavailableError):
            overflow(bundle, place)
    return milliseconds
