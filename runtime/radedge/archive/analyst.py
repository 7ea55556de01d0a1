"""The worker that does the work, in whichever process it is."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from radedge.archive.duplicates import digest
from radedge.archive.jobs import Done, Job, Loaded, Recipe, WorkerLostError
from radedge.errors import BundleError
from radedge.loading import load
from radedge.outputs.explanations import Explanations
from radedge.outputs.writers import ArrayWriter, PictureWriter, Writer
from radedge.readers.volume_files import reopen
from radedge.results import Line
from radedge.volumes import Volume


class Analyst:
    name = "this process"

    def __init__(self) -> None:
        self._model: Any = None
        self._closing = threading.Event()
        self._in_use = threading.Lock()

    def load(self, recipe: Recipe) -> Loaded:
        if self._model is None:
            options = {"engine": recipe.engine, "batch": recipe.batch, **recipe.choices}
            self._model = load(recipe.bundle, recipe.device, **options)
        model, origin = self._model, self._model.provenance
        if origin.bundle_hash != recipe.bundle_hash:
            raise BundleError(f"{recipe.bundle}: the bundle changed during the run. Put the first one back.")
        choices = {**recipe.choices, "precision": origin.precision}
        settings = asdict(model.settings)
        if recipe.command == "screen":
            choices["region"] = model.region
        elif model.lexicon:
            settings["lexicon"] = asdict(model.lexicon)
        settings |= {name: value for name, value in choices.items() if name != "precision"}
        return Loaded(choices, {"command": recipe.command, **origin.to_dict(), "settings": settings})

    def run(self, recipe: Recipe, jobs: Sequence[Job], beat: Callable[[int], None]) -> Iterator[Done]:
        def go_on(count: int) -> None:
            if self._closing.is_set():
                raise WorkerLostError("was stopped")
            beat(count)

        with self._in_use:
            choices = self.load(recipe).choices
            digests = {job.id: digest(list(map(Path, job.files)), go_on) for job in jobs}
            writers = list(_writers(recipe, jobs, digests, choices))
            results: Iterator[list[Line]]
            if recipe.command == "classify":
                from radedge.classify import classify_files

                results = classify_files(self._model, [job.files[0] for job in jobs], writers, go_on)
            else:
                from radedge.screen import screen_volume

                results = (
                    [screen_volume(self._model, j.files[0], partial(_read, j), writers, go_on)] for j in jobs
                )
            for job, lines in zip(jobs, results, strict=True):
                yield Done(job.id, lines, digests[job.id])

    def close(self) -> None:
        self._closing.set()
        with self._in_use:
            if self._model is not None:
                self._model.close()


def _writers(
    recipe: Recipe, jobs: Sequence[Job], digests: Mapping[int, str | None], choices: Mapping[str, Any]
) -> Iterator[Writer]:
    folder = Explanations(Path(recipe.output), {job.files[0]: job.id for job in jobs})
    if recipe.arrays:
        yield ArrayWriter(folder)
    if recipe.dicom:  # It reads the source again, which may fail, so it comes before the picture.
        from radedge.outputs.dicom.writer import DicomWriter

        yield DicomWriter(folder, {job.files[0]: (job.files, digests[job.id]) for job in jobs}, choices)
    if recipe.pictures:
        yield PictureWriter(folder)


def _read(job: Job) -> Volume:
    return replace(reopen(job.files), laterality=job.laterality, notes=tuple(job.notes))
