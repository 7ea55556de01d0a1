"""Puts a variant and its reports into a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from radedge.bundle import Bundle
from radedge.bundle.folder import sha256_of
from radedge.bundle.manifest import Variant
from radedge.bundle.rewrite import rewrite
from radedge_calibration.report import Sheet


def store(
    bundle: Bundle, source: Bundle, plots: Sequence[tuple[Sheet, Path]], copy: Path | None
) -> tuple[Path, str]:
    """Gives ``bundle`` the variant that ``source`` has. Returns its folder, and the last plot's name there.

    Each sheet's report replaces any other of its mode from the same engine and device.
    """
    precision = plots[0][0].precision
    old, variant = bundle.manifest, source.manifest.variants[precision]
    files, added = dict(old.files), dict[str, Path]()

    def adopt(path: Path, name: str, checksum: str) -> str:
        """Under the name of an equal file, or else under one that no file has."""
        for twin in (bundle.path / other for other in old.files if old.files[other] == checksum):
            if twin.is_file() and sha256_of(twin) == checksum:
                return twin.relative_to(bundle.path).as_posix()
        stem, suffix = Path(name).stem, Path(name).suffix
        names = (f"{precision}/{stem}{f'.{n}' if n > 1 else ''}{suffix}" for n in count(1))
        name = next(each for each in names if each not in files and not (bundle.path / each).exists())
        files[name], added[name] = checksum, path
        return name

    def take(name: str) -> str:
        return adopt(source.path / name, name, source.manifest.files[name])

    gate, reports = variant.gate, {False: variant.reports, True: variant.region}
    for sheet, plot in plots:
        report, kind = sheet.report, "region" if sheet.region else "gate"
        picture = adopt(plot, f"{kind}-{report.engine}.png", sha256_of(plot))
        others = [r for r in reports[sheet.region] if (r.engine, r.device) != (report.engine, report.device)]
        reports[sheet.region] = (*others, replace(report, figures={**report.figures, "plot": picture}))
    if reports[False]:
        gate = "passed" if all(each.gate == "passed" for each in reports[False]) else "failed"
    new = replace(
        variant,
        gate=gate,
        graphs={name: take(file) for name, file in variant.graphs.items()},
        answers={original: take(file) for original, file in variant.answers.items()},
        reports=reports[False],
        region=reports[True],
    )
    variants = {**old.variants, precision: new}
    used = {name for each in variants.values() for name in _files(each)}
    dropped = (_files(old.variants[precision]) if precision in old.variants else set()) - used
    kept = {name: checksum for name, checksum in files.items() if name not in dropped}
    return rewrite(bundle, replace(old, variants=variants, files=kept), copy, added), picture


def _files(variant: Variant) -> set[str]:
    plots = (str(report.figures.get("plot")) for report in (*variant.reports, *variant.region))
    return {*variant.graphs.values(), *variant.answers.values(), *plots}
