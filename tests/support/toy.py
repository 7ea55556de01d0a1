"""A third pipeline, as another package would add one: it judges text files by how often they say "lump"."""

import json
import math
from pathlib import Path

import typer
from PIL import Image

from radedge.archive.run import Run
from radedge.cli.runs import carry_out, config_of
from radedge.core.results import Summary, Unanswered
from radedge.core.volumes import Identity
from radedge.errors import DeclinedError, InputError, WrongKindError
from radedge.execution.model import Model
from radedge.outputs.tables import Table
from radedge.outputs.writer import url_of
from radedge.pipelines.base import Input, Pipeline
from radedge.readers.faults import reading

_ENTRY_POINTS = """
[radedge.pipelines]
toy = support.toy:PIPELINE
[radedge.commands]
tally = support.toy:app
"""
_MANIFEST = {
    "format": 1,
    "name": "toy",
    "pipeline": "toy",
    "built_by": "toy 1.0",
    "weights": {"origin": "none", "sha256": "0" * 64, "licence": "CC0-1.0"},
    "settings": {"classes": ["normal", "malignant"]},
    "graphs": {},
    "variants": {"fp32": {"gate": "reference", "graphs": {}}},
    "files": {},
}


class Counter(Model):
    def __init__(self, setup, word):
        super().__init__(setup)
        self.word = word or "lump"

    def __call__(self, text):
        if not text.split():
            raise DeclinedError("the note has no words. Write some.")
        return text.count(self.word)


def _counts(identity, lines, classes):
    return [(line["source"], line["count"]) for line in lines if line["status"] == "ok"]


class Toy(Pipeline):
    name, command, images = "toy", "tally", "notes"
    input_noun = step_noun = result_noun = "note"
    suspicion = "how often a note says that something is {}."
    options, left_to_model = {"word": None}, ("word",)
    tables = (Table("counts.csv", ("source", "count"), _counts),)

    def load(self, setup, **options):
        return Counter(setup, **options)

    def inspect(self, found):
        if found.path.suffix != ".txt":
            raise WrongKindError(f"{found.path}: this is no note. Give a text file.")
        return Input([found.path], found.named, identity=Identity(study=found.path.parent.name))

    def run(self, model, jobs, writer, progress):
        for job in jobs:
            try:
                with reading(job.source):
                    count = model(Path(job.source).read_text())
            except InputError as error:
                yield [Unanswered.of(job.source, error).to_dict()]
                continue
            picture = writer.add_picture(job.source, Image.new("RGB", (16, 9), (80 * count, 0, 0)))
            progress(1)
            yield [{"source": job.source, "status": "ok", "count": count, "picture": picture}]

    def summarise(self, lines, classes):
        (line,) = lines
        label, count = classes[line["count"] > 0], line["count"]
        return Summary(
            label,
            1 - math.exp(-count),
            count,
            f"{label} {line['source']}",
            details={"picture": url_of(line["picture"])},
        )


PIPELINE = Toy()
app = typer.Typer()


@app.command()
def tally(
    bundle: Path,
    inputs: list[Path],
    output: Path = typer.Option(..., "-o"),  # noqa: B008
    device: str = "auto",
    word: str | None = None,
    workers: int | None = None,
):
    config = config_of(bundle, "toy", output, {"device": device, "engine": "auto"}, "auto", word=word)
    carry_out(Run(config, inputs, workers=workers), output)


def install(folder):
    """Writes what pip would, and a bundle, which it gives. The folder then belongs on the search path."""
    (info := folder / "toy-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(_ENTRY_POINTS)
    (bundle := folder / "bundle").mkdir()
    (bundle / "manifest.json").write_text(json.dumps(_MANIFEST))
    return bundle
