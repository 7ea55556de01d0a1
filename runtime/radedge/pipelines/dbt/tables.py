"""The two tables of findings: ours, and the DBTex challenge's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from radedge.core.findings import suspicion_of
from radedge.core.geometry import Box
from radedge.core.results import Line, short
from radedge.core.volumes import Identity
from radedge.outputs.folder import FINDINGS, PREDICTIONS
from radedge.outputs.tables import Cells, Table

_DBTEX = ("PatientID", "StudyUID", "View", "X", "Width", "Y", "Height", "Z", "Depth", "Score")
_COLUMNS = (
    *("source", "study", "view", "finding", "label", "suspicion", "score", "detector_class"),
    *("slice", "slice_start", "slice_end", "slice_file", "x0", "y0", "x1", "y1", "width_mm", "height_mm"),
    "picture",
)


def box_of(finding: Line, line: Line) -> Box:
    """In the turned image, as BCS-DBT's boxes are."""
    return Box(*finding["box"]).turned(line["shape"]) if line["turned"] else Box(*finding["box"])


def _predictions(identity: Identity, lines: Sequence[Line], classes: Sequence[str]) -> Iterator[Cells]:
    """The challenge's metric takes only the middle of Z and Depth."""
    (line,) = lines
    for finding in line.get("findings", ()):
        box, names = box_of(finding, line), (identity.patient, line["study"], line["view"])
        yield *names, box.x0, box.width, box.y0, box.height, finding["slice"], 1, finding["score"]


def _findings(identity: Identity, lines: Sequence[Line], classes: Sequence[str]) -> Iterator[Cells]:
    """Boxes and slices are those of ``results.jsonl``. Findings count from 1, as in pictures."""
    (line,) = lines
    pictures, spacing = dict(enumerate(line.get("pictures", ()))), line.get("spacing")
    for number, finding in enumerate(line.get("findings", ())):
        box, probabilities = Box(*finding["box"]), finding["probabilities"]
        size = (round(box.width * spacing[1], 1), round(box.height * spacing[0], 1)) if spacing else ("", "")
        yield (
            *(line["source"], identity.study, line["view"], number + 1, finding["label"]),
            *(short(suspicion_of(finding, classes), 6), short(finding["score"], 6)),
            *(finding.get("detector_class"), finding["slice"], *finding["slice_range"]),
            line.get("slice_files", {}).get(str(finding["slice"]), {}).get("name"),
            *(*box, *size, pictures.get(number)),
            *(short(probabilities[name], 6) for name in classes),
        )


TABLES = (
    Table(FINDINGS, _COLUMNS, _findings, by_class="probability_{}"),
    Table(PREDICTIONS, _DBTEX, _predictions, foreign=True),
)
