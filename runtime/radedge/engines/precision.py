"""Which of a bundle's variants to run, and on which engine: by their gates, and by what `compile` timed."""

from __future__ import annotations

import json
import logging
from contextlib import suppress

from radedge._version import __version__
from radedge.bundle import Bundle
from radedge.bundle.manifest import LOWER, PRECISIONS, Manifest, Variant
from radedge.cache import Entry, key_of
from radedge.cuda import nvrtc
from radedge.engines.choice import Place, describe
from radedge.engines.table import ENGINES, function, kind_of
from radedge.errors import DeviceError, UsageError

log = logging.getLogger(__name__)

WITHOUT_INT8 = tuple(name for name, kind in ENGINES.items() if not kind.int8)


def arranged(bundle: Bundle, wanted: str, places: list[Place]) -> list[Place]:
    """One device's engines, in the order to try them.

    The fastest on record is first. One that lacks the precision is left out if another has it, and
    one on which that precision failed its gate is last.
    """
    able = [place for place in places if wanted != "int8" or kind_of(place.engine).int8] or places
    variant = bundle.manifest.variants.get(wanted)

    def rank(place: Place) -> tuple[bool, bool]:
        failed = variant is not None and variant.gate_on(place.engine, place.hardware) == "failed"
        return failed, recorded(bundle, wanted, place) is None

    return sorted(able, key=rank)


def record(bundle: Bundle, wanted: str, place: Place, precision: str) -> bool:
    """Notes the fastest way to run ``wanted``, which may be ``auto``. False if the cache is not writable."""
    content = [place.engine, describe(place.engine, place.gpu), precision]
    return _entry(bundle, wanted, place).write(json.dumps(content).encode())


def recorded(bundle: Bundle, wanted: str, place: Place) -> str | None:
    """The precision that was fastest, if that was on this engine as it is now installed."""
    if content := _entry(bundle, wanted, place).read():
        engine, library, precision = json.loads(content)
        with suppress(DeviceError):  # It is reported if this engine's turn comes.
            if engine == place.engine and library == describe(engine, place.gpu):
                return str(precision)
    return None


def _entry(bundle: Bundle, wanted: str, place: Place) -> Entry:
    """By the graphs, so that a new lexicon or gate report keeps it. Gates are read on every load."""
    files = bundle.manifest.files
    graphs = sorted(
        files[path] for each in bundle.manifest.variants.values() for path in each.graphs.values()
    )
    cuda = place.gpu and (place.gpu.cuda_version, nvrtc.version())
    return Entry("fastest", key_of(graphs, wanted, place.hardware, cuda, __version__))


def candidates(
    bundle: Bundle, wanted: str, place: Place, *, region: bool = False, timed: bool = True
) -> list[str]:
    """In the order to try them. For ``auto``: those that passed their gate, fastest first, then FP32.

    If DBT's ``region`` was asked for, ``auto`` takes only those that passed with it.
    Unless ``timed`` is off, the one that `compile` recorded comes first.
    """
    variants, where = bundle.manifest.variants, (place.engine, place.hardware)
    if wanted == "auto":
        verdict = Variant.region_gate_on if region else Variant.gate_on
        speeds = {
            name: variants[name].speed_up_on(*where)
            for name in LOWER
            if name in variants and verdict(variants[name], *where) == "passed" and accelerates(place, name)
        }
        order = list(speeds)
        if all(speeds.values()):  # Speeds from another machine say little.
            order.sort(key=lambda name: -(speeds[name] or 0))
        elif place.gpu and "int8" in order and _is_mixed(bundle.manifest):
            order.sort(key=lambda name: name == "int8")
        usable = [*(name for name in order if (speed := speeds[name]) is None or speed > 1), "fp32"]
        fastest = recorded(bundle, wanted, place) if timed else None
        return sorted(usable, key=lambda name: name != fastest)
    check_engine(place, wanted)
    if wanted not in variants:
        choices = ", ".join(["auto", *variants])
        remedy = ", or add it with `radedge calibrate`" if wanted in PRECISIONS else ""
        raise UsageError(f"{bundle.path}: the bundle has no {wanted} variant. Choose from {choices}{remedy}.")
    if (gate := variants[wanted].gate_on(*where)) not in ("passed", "reference"):
        log.warning(
            "%s has not been shown to agree with fp32 (gate: %s): boxes, words and classes may differ.",
            wanted,
            gate,
        )
    return [wanted]


def _is_mixed(manifest: Manifest) -> bool:
    """Whether a GPU runs so much of the INT8 variant in FP32 that it loses to 16 bits."""
    share = manifest.variants["int8"].calibration.get("share")
    narrowed = all(manifest.narrows("int8", stage) for stage in manifest.graphs)
    return isinstance(share, float) and share < 0.9 and not narrowed


def check_engine(place: Place, precision: str) -> None:
    if precision == "int8" and place.engine in WITHOUT_INT8:
        other = next(
            name for name, kind in ENGINES.items() if kind.int8 and (kind.cuda if place.gpu else kind.host)
        )
        raise UsageError(
            f"The {place.engine} engine does not run INT8. Use --engine {other}, or another --precision."
        )


def accelerates(place: Place, precision: str) -> bool:
    """Whether the engine has faster arithmetic here for a lower precision."""
    kind = kind_of(place.engine)
    if place.gpu is None:
        return bool(kind.host_gains and function(kind.host_gains)(precision))
    if precision == "bf16":
        return place.gpu.capability >= (8, 0) and place.gpu.capability not in kind.without_bf16
    return precision == "fp16" or kind.int8
