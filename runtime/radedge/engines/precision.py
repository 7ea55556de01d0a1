"""Which of a bundle's variants to run."""

from __future__ import annotations

import logging

from radedge.bundle import Bundle
from radedge.bundle.manifest import LOWER, PRECISIONS, Variant
from radedge.engines.choice import Place
from radedge.engines.table import ENGINES, function, kind_of
from radedge.errors import UsageError

log = logging.getLogger(__name__)

WITHOUT_INT8 = tuple(name for name, kind in ENGINES.items() if not kind.int8)


def candidates(bundle: Bundle, wanted: str, place: Place, *, region: bool = False) -> list[str]:
    """In the order to try them. For ``auto``: those that passed their gate, fastest first, then FP32.

    If DBT's ``region`` was asked for, ``auto`` takes only those that passed with it.
    """
    variants, where = bundle.manifest.variants, (place.engine, place.hardware)
    if wanted == "auto":
        verdict = Variant.region_gate_on if region else Variant.gate_on
        speeds = {
            name: variants[name].speed_up_on(*where)
            for name in LOWER
            if name in variants and verdict(variants[name], *where) == "passed" and accelerates(place, name)
        }
        if all(speeds.values()):
            order = sorted(speeds, key=lambda name: -(speeds[name] or 0))
        else:  # Speeds from another machine say little. On a GPU, FP32 layers cost INT8 its lead.
            order = sorted(speeds, key=lambda name: place.gpu is not None and _is_mixed(variants[name]))
        return [*(name for name in order if (speed := speeds[name]) is None or speed > 1), "fp32"]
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


def _is_mixed(variant: Variant) -> bool:
    share = variant.calibration.get("share")
    return isinstance(share, float) and share < 0.9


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
    return kind.int8 if precision == "int8" else precision == "fp16" or place.gpu.capability >= (8, 0)
