"""Which labelled file each source of a run is. Sources are paths as they were typed."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from radedge.errors import UsageError
from radedge.evaluation.cases import some


def match_sources(
    sources: Collection[str], start: Path | None, files: Collection[Path], root: Path
) -> tuple[dict[str, Path], list[str]]:
    """The file of each source that has one, and warnings.

    ``start`` is the run's working folder, if known. ``root`` is where the labels' paths start.
    """
    real = {os.path.realpath(file): file for file in files}
    places = {
        source: os.path.realpath(Path(start or "", source))
        for source in sources
        if start or Path(source).is_absolute()
    }
    if same := {source: real[place] for source, place in places.items() if place in real}:
        return same, []
    # A source that is still where it was is another file, whatever its name.
    moved = [source for source in sources if not os.path.exists(places.get(source, ""))]  # noqa: PTH110
    doubt = (
        "The images are not where the run read them, so they are matched by the ends of their paths. "
        "Check that they are the same images."
    )
    return _by_ends(moved, files, root), [doubt]


def _by_ends(sources: Collection[str], files: Collection[Path], root: Path) -> dict[str, Path]:
    """The file's path ends in the whole source, or the source in the file's path from ``root``'s name on.

    A shorter end, such as ``benign/1.png``, is shared by the splits of many data sets.
    """
    above = Path(os.path.normpath(root.absolute())).parent
    by_name = defaultdict(list)
    for file in files:
        whole = Path(os.path.normpath(file.absolute()))
        own = whole.relative_to(above) if whole.is_relative_to(above) else whole
        by_name[file.name].append((file, whole.parts, own.parts))

    claims: dict[Path, str] = {}
    remedy = "Run `radedge classify` again on the images where they are now."
    for source in sources:
        path = PurePosixPath(os.path.normpath(source.replace("\\", "/")).replace("\\", "/"))
        typed = tuple(part for part in path.parts if part != "..")
        fits = [
            file
            for file, whole, own in by_name[path.name]
            if whole[-len(typed) :] == typed or typed[-len(own) :] == own
        ]
        if len(fits) > 1:
            raise UsageError(f"{source}: this result could be for any of {some(fits)}. {remedy}")
        if fits and (rival := claims.setdefault(fits[0], source)) != source:
            raise UsageError(f"{fits[0]}: its result could be that of {rival} or of {source}. {remedy}")
    return {source: file for file, source in claims.items()}
