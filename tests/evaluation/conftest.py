import sys

import pytest

from support.runs import finding, volume_line, write_run

HEADERS = {
    "predictions": "StudyUID,View,X,Y,Width,Height,Z,Depth,Score",
    "boxes": "StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices",
    "labels": "StudyUID,View,Cancer",
}


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
        lines = [
            volume_line(
                study, "lcc", [finding(0.5) for row in predictions if row.startswith(f"{study or ''},")]
            )
            | {"slices": slices}
            for study in screened
        ]
        folder = write_run(tmp_path / "run", lines, "screen", complete=complete)
        table.replace(folder / table.name)
        with (folder / "results.jsonl").open("a") as file:
            file.write(tail)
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
