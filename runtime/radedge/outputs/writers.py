"""What `classify` and `screen` write besides their lines. A new output is a further ``Writer``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from radedge.core.findings import Screening
from radedge.core.frames import Pixels
from radedge.core.results import Classification
from radedge.core.volumes import Volume
from radedge.outputs.explanations import Explanations
from radedge.pipelines.dbt.pictures import draw_finding
from radedge.pipelines.radformer.pictures import draw

Keys = Mapping[str, Any]  # To add to a result's lines.


@dataclass
class Writer:
    """It is told of every result, and overrides what it has a use for."""

    folder: Explanations

    def add_frame(self, result: Classification) -> Keys:
        return {}

    def add_file(self, result: Classification, pixels: Callable[[], Pixels], lines: Sequence[Keys]) -> Keys:
        """``result`` and ``pixels`` are of the file's most suspicious frame, and ``lines`` of all."""
        return {}

    def findings_wanted(self, result: Screening) -> int:
        """How many of the best ``add_finding`` is to be given. Each may cost the decoding of a slice."""
        return 0

    def add_finding(self, result: Screening, number: int, pixels: Pixels) -> None:
        """``pixels`` is its slice's preview. Findings come on any thread, before their volume."""

    def add_volume(self, result: Screening, volume: Volume) -> Keys:
        return {}


class ArrayWriter(Writer):
    def add_frame(self, result: Classification) -> Keys:
        return {"arrays": self.folder.add_arrays(result)}


class PictureWriter(Writer):
    def add_file(self, result: Classification, pixels: Callable[[], Pixels], lines: Sequence[Keys]) -> Keys:
        name = self.folder.picture_name(result.source)
        self.folder.add_picture(name, draw(pixels(), result, len(lines)))
        return {"picture": name}

    def findings_wanted(self, result: Screening) -> int:
        return len(result.findings)

    def add_finding(self, result: Screening, number: int, pixels: Pixels) -> None:
        name = self.folder.picture_name(result.source, number)
        self.folder.add_picture(name, draw_finding(pixels, result, number))

    def add_volume(self, result: Screening, volume: Volume) -> Keys:
        return {"pictures": [self.folder.picture_name(result.source, n) for n in range(len(result.findings))]}
