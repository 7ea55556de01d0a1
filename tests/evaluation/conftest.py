import json
import sys

import pytest

HEADERS = {
    "predictions": "StudyUID,View,X,Y,Width,Height,Z,Depth,Score",
    "boxes": "StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices",
    "labels": "StudyUID,View,Cancer",
}


@pytest.fixture
def no_plot(monkeypatch):
    """As on a base install. It is quicker, too."""
    monkeypatch.delitem(sys.modules, "radedge.evaluation.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def tables(tmp_path):
    """Writes the three tables from their rows. By default S1 and S2 have a lesion each, and S3 has none."""

    def write(
        predictions,
        boxes=("S1,lcc,100,100,50,50,20,40", "S2,lcc,100,100,50,50,20,40"),
        labels=("S1,lcc,1", "S2,lcc,1", "S3,lcc,0"),
    ):
        for (name, header), rows in zip(HEADERS.items(), (predictions, boxes, labels), strict=True):
            (tmp_path / f"{name}.csv").write_text("\n".join([header, *rows]))
        return [tmp_path / f"{name}.csv" for name in HEADERS]

    return write


@pytest.fixture
def run(tmp_path, tables):
    """Writes a run folder that screened these studies. Gives the arguments that evaluate it."""

    def write(predictions, screened, *, complete=True, slices=40, tail=""):
        table, boxes, labels = tables(predictions)
        folder = tmp_path / "run"
        folder.mkdir(exist_ok=True)
        table.replace(folder / table.name)
        (folder / "run.json").write_text(json.dumps({"format": 1, "command": "screen", "complete": complete}))
        lines = [
            {"status": "ok", "study": study, "view": "lcc", "slices": slices}
            | {"findings": [{} for row in predictions if row.startswith(f"{study or ''},")]}
            for study in screened
        ]
        (folder / "results.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + tail)
        return "evaluate", folder, "--boxes", boxes, "--labels", labels

    return write


@pytest.fixture
def drawn(monkeypatch):
    """The heading of each figure that is saved. Nothing is rendered, which is the slow part."""
    from matplotlib.figure import Figure

    headings = []

    def save(figure, file, *, metadata, **options):
        headings.append(figure.get_suptitle())
        file.write(b"Software\0" + metadata["Software"].encode())

    monkeypatch.setattr(Figure, "savefig", save)
    return headings
