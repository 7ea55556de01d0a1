"""Puts a variant and its report into a bundle."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from pathlib import Path

from radedge.bundle import Bundle
from radedge.bundle.folder import sha256_of
from radedge.bundle.manifest import Report, Variant
from radedge.bundle.rewrite import rewrite


def store(
    bundle: Bundle, source: Bundle, precision: str, report: Report, plot: Path, copy: Path | None
) -> tuple[Path, str]:
    """Gives ``bundle`` the variant that ``source`` has. Returns its folder, and the plot's name there.

    The report replaces any other from the same engine and device.
    """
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

    picture = adopt(plot, f"gate-{report.engine}.png", sha256_of(plot))
    others = [
        each for each in variant.reports if (each.engine, each.device) != (report.engine, report.device)
    ]
    reports = (*others, replace(report, figures={**report.figures, "plot": picture}))
    new = Variant(
        "passed" if all(each.gate == "passed" for each in reports) else "failed",
        {name: take(file) for name, file in variant.graphs.items()},
        {original: take(file) for original, file in variant.answers.items()},
        variant.calibration,
        reports,
    )
    variants = {**old.variants, precision: new}
    used = {name for each in variants.values() for name in _files(each)}
    dropped = (_files(old.variants[precision]) if precision in old.variants else set()) - used
    kept = {name: checksum for name, checksum in files.items() if name not in dropped}
    return rewrite(bundle, replace(old, variants=variants, files=kept), copy, added), picture


def _files(variant: Variant) -> set[str]:
    plots = (str(report.figures.get("plot")) for report in variant.reports)
    return {*variant.graphs.values(), *variant.answers.values(), *plots}
