"""The worker that does the work, in whichever process it is."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from radedge.archive.duplicates import digest
from radedge.archive.jobs import Done, Job, Loaded, More, Recipe, WorkerLostError
from radedge.core.volumes import Volume
from radedge.errors import BundleError
from radedge.outputs.explanations import Explanations
from radedge.outputs.writers import ArrayWriter, PictureWriter, Writer
from radedge.pipelines.base import load
from radedge.readers.volumes import reopen

_LOOK_SECONDS = 0.01  # Between requests for a further job.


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
        settings, in_flight = asdict(model.settings), 1
        if recipe.command == "screen":
            choices["region"] = model.region
            # On a GPU, as many again are being hashed or drawn as are in the model.
            in_flight = 2 * model.concurrency if model.place.gpu else 1
        elif model.lexicon:
            settings["lexicon"] = asdict(model.lexicon)
        settings |= {name: value for name, value in choices.items() if name != "precision"}
        description = {"command": recipe.command, **origin.to_dict(), "settings": settings}
        return Loaded(choices, description, in_flight)

    def run(
        self, recipe: Recipe, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        def go_on(count: int) -> None:
            if self._closing.is_set():
                raise WorkerLostError("was stopped")
            beat(count)

        def prepare(jobs: Sequence[Job]) -> tuple[dict[int, str | None], list[Writer]]:
            # Hashed first, so that a file which changes while it is analysed cannot keep its result.
            digests = {job.id: digest(list(map(Path, job.files)), go_on) for job in jobs}
            return digests, list(_writers(recipe, jobs, digests, loaded.choices))

        def screen(job: Job) -> Done:
            from radedge.pipelines.dbt.pipeline import screen_volume

            digests, writers = prepare([job])
            line = screen_volume(self._model, job.files[0], partial(_read, job), writers, go_on)
            return Done(job.id, [line], digests[job.id])

        with self._in_use:
            loaded = self.load(recipe)
            if recipe.command == "classify":
                from radedge.pipelines.radformer.pipeline import classify_files

                digests, writers = prepare(jobs)
                results = classify_files(self._model, [job.files[0] for job in jobs], writers, go_on)
                for job, lines in zip(jobs, results, strict=True):
                    yield Done(job.id, lines, digests[job.id])
            elif loaded.in_flight > 1:
                yield from _overlapped(screen, deque(jobs), more, loaded.in_flight)
            else:
                yield from map(screen, jobs)

    def close(self) -> None:
        self._closing.set()
        with self._in_use:
            if self._model is not None:
                self._model.close()


def _overlapped(
    work: Callable[[Job], Done], jobs: deque[Job], more: More | None, limit: int
) -> Iterator[Done]:
    """In order, so that a job which hangs soon holds up the rest, and the run's timeout notices."""
    under_way: deque[Future[Done]] = deque()
    with ThreadPoolExecutor(limit, "radedge-volume") as pool:
        while jobs or under_way:
            while len(under_way) < limit and (job := jobs.popleft() if jobs else more and more()):
                under_way.append(pool.submit(work, job))
            wait([under_way[0]], _LOOK_SECONDS if more and len(under_way) < limit else None)
            while under_way and under_way[0].done():
                yield under_way.popleft().result()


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
