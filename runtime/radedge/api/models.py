"""The bundles that are being served: their workers and threads, and taking up new ones."""

from __future__ import annotations

import asyncio
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from radedge.api.metrics import Metrics
from radedge.api.queues import Work, WorkQueue, unavailable
from radedge.api.uploads import Answer, Upload
from radedge.archive.jobs import RunConfig, WorkerKilledError, WorkerLostError, WorkerStoppedError
from radedge.archive.pool import ProcessWorker
from radedge.bundle import Bundle
from radedge.bundle.manifest import FILE_NAME
from radedge.core.results import Unanswered
from radedge.errors import BundleError, DeviceError, RadedgeError, UsageError
from radedge.pipelines.base import pipeline_of
from radedge.pipelines.domain import require_reference
from radedge.pipelines.loading import load
from radedge.pipelines.tensors import TensorModel
from radedge.system.cores import usable_cores
from radedge.web import HttpError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5  # Between tries to start a worker that was lost.


@dataclass(frozen=True)
class Loading:
    """How every bundle is loaded."""

    config_of: Callable[[Path], RunConfig]
    scratch: Path
    """For copies of the bundles."""
    workers: int = 1
    batch: int | None = None

    def checked_config(self, bundle: Path) -> RunConfig:
        """Refuses a bundle that could not decline what it is unfit to judge."""
        config = self.config_of(bundle)
        if not config.options.get("any_image", True):  # A pipeline with no such switch has no reference.
            require_reference(Bundle.open(bundle))
        return config


class Version:
    """One bundle, loaded and checked against its known answers.

    It runs from a copy, since engines and restarted workers read a bundle long after it was loaded, and its
    folder may be overwritten meanwhile.
    """

    def __init__(self, name: str, bundle: Bundle, loading: Loading, metrics: Metrics) -> None:
        self._name, self._metrics = name, metrics
        self.uploads, self.requests = WorkQueue(), WorkQueue()
        self.tensors: TensorModel | None = None
        self._workers: list[ProcessWorker] = []
        self._threads: list[threading.Thread] = []
        self._faulty: set[object] = set()
        with ExitStack() as stack:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=loading.scratch)))
            try:
                _copy(bundle, copy)
                self._load(copy, loading, stack)
            except RadedgeError as error:
                raise type(error)(str(error).replace(str(copy), str(bundle.path))) from None
            self._resources = stack.pop_all()
        for thread in self._threads:
            thread.start()

    @property
    def ready(self) -> bool:
        return not self._faulty

    def close(self) -> None:
        """It first answers every request that it has been given."""
        self.uploads.close()
        self.requests.close()
        for thread in self._threads:
            thread.join()
        self._resources.close()

    def stop_workers(self) -> None:
        for worker in self._workers:
            worker.close()

    def _load(self, folder: Path, loading: Loading, stack: ExitStack) -> None:
        config = replace(loading.checked_config(folder), working_folder=str(folder))
        share = max(usable_cores() // loading.workers, 1) if loading.workers > 1 else None
        for _ in range(loading.workers):
            worker = stack.enter_context(closing(ProcessWorker(f"The worker of {self._name}", share)))
            loaded = worker.load(config)
            self.description = loaded.description
            # Whatever the first worker has chosen holds for the others, and after a restart.
            place = {key: self.description[key] for key in ("device", "engine")}
            config = replace(config, options=loaded.options, **place)
            self._workers.append(worker)
            self._add_thread(self._serve_uploads, worker)
        self.config = config
        if kind := config.pipeline.tensor_model():
            model = stack.enter_context(load(folder, config.device, engine=config.engine, **config.options))
            self.tensors = kind(model, loading.batch)
            self._add_thread(self._serve_tensors, self.tensors)

    def _add_thread(self, target: Callable[[Any], None], argument: object) -> None:
        self._threads.append(
            threading.Thread(target=target, args=[argument], name="radedge-api", daemon=True)
        )

    def _serve_tensors(self, model: TensorModel) -> None:
        sizes = self._metrics.batches.labels(self._name)
        while batch := self.requests.take(model.batch_for):
            sizes.observe(len(batch))
            self._run_batch(model, batch)

    def _run_batch(self, model: TensorModel, batch: list[Work]) -> None:
        try:
            for outcome in model.run([work.item for work in batch]):
                batch.pop(0).finish(outcome)
            self._faulty.discard(model)
        except Exception as error:  # Every caller gets an answer, whatever has gone wrong.
            if isinstance(error, DeviceError):
                self._faulty.add(model)
            while batch:
                batch.pop().finish(self._as_http(error))

    def _serve_uploads(self, worker: ProcessWorker) -> None:
        while (batch := self.uploads.take(lambda waiting: 1, _RETRY_SECONDS)) is not None:
            for work in batch:
                try:
                    work.finish(self._analyse(worker, work.item))
                except Exception as error:
                    work.finish(self._as_http(error))
            try:  # A lost worker starts again now, and not when the next caller is waiting.
                worker.load(self.config)
                self._faulty.discard(worker)
            except (RadedgeError, WorkerLostError, OSError) as error:
                if worker not in self._faulty and not isinstance(error, WorkerStoppedError):
                    log.warning("%s cannot start, and keeps trying: %s", worker.name, error)
                self._faulty.add(worker)

    def _analyse(self, worker: ProcessWorker, upload: Upload) -> Answer | UsageError:
        try:
            return worker.call(self.config, upload)
        except WorkerStoppedError:
            raise unavailable("The server is stopping.") from None
        except WorkerLostError as loss:
            log.warning("%s %s, and is started again.", worker.name, loss)
            self._metrics.losses.labels(self._name).inc()
            if isinstance(loss, WorkerKilledError):
                raise unavailable(f"The worker {loss}. Check the machine, and try again.") from None
            # It is not tried again, as a second crash would hold up the other callers as long again.
            reason = f"the worker {loss} on this request. Send it again, and if that fails, export it again."
            lines = [[Unanswered.failure(str(path), f"{path}: {reason}").to_dict()] for path in upload.files]
            return upload.answer(self.config.command, lines)

    def _as_http(self, error: Exception) -> Exception:
        """The machine's faults are no input's, so they never become a line."""
        if isinstance(error, RadedgeError):
            log.warning("%s could not answer: %s", self._name, error)
            return unavailable("The server's machine could not do the work. See its log, and try again.")
        return unavailable("Memory ran out. Try again.") if isinstance(error, MemoryError) else error


class ServedModel:
    """A name, and the version that answers to it. Its name stays that of the first bundle."""

    def __init__(self, path: Path, loading: Loading, metrics: Metrics) -> None:
        bundle = Bundle.open(path)
        self.name, self.pipeline = bundle.manifest.name, pipeline_of(bundle)
        self._path, self._loading, self._metrics = path, loading, metrics
        self._reloading: asyncio.Task[None] | None = None
        self._versions: list[Version] = []
        self.number = 0
        """It counts the different bundles that have answered to the name."""
        self._adopt(Version(self.name, bundle, loading, metrics))
        metrics.ready.labels(self.name).set_function(lambda: self.current.ready)

    @property
    def current(self) -> Version:
        """A handler must submit its work before it next awaits. The version then stays open for it."""
        return self._versions[-1]

    async def reload(self) -> None:
        """Takes up what is now at the bundle's path. It goes on if the client leaves."""
        if self._reloading and not self._reloading.done():
            raise unavailable("A bundle is being taken up for this model already. Try again when it is done.")
        self._reloading = asyncio.create_task(self._reload())
        await asyncio.shield(self._reloading)

    def close(self) -> None:
        for version in tuple(self._versions):
            version.stop_workers()
            version.close()

    async def _reload(self) -> None:
        try:
            new = await asyncio.to_thread(self._load)
        except (RadedgeError, OSError) as error:
            self._metrics.reloads.labels(self.name, "refused").inc()
            log.warning("%s keeps its bundle: %s", self.name, error)
            raise HttpError(HTTPStatus.BAD_REQUEST, f"The old bundle goes on serving. {error}") from None
        old = self.current
        self._adopt(new)
        self._metrics.reloads.labels(self.name, "loaded").inc()
        log.info("%s is at version %d: bundle %.12s", self.name, self.number, new.config.bundle_hash)
        threading.Thread(target=self._retire, args=[old], name="radedge-retire", daemon=True).start()

    def _load(self) -> Version:
        bundle = Bundle.open(self._path)
        if (pipeline := pipeline_of(bundle)) is not self.pipeline:
            raise BundleError(
                f"{self._path}: the bundle is now for {pipeline.images}, and the model's clients send "
                f"{self.pipeline.images}. Start another server for it."
            )
        return Version(self.name, bundle, self._loading, self._metrics)

    def _adopt(self, new: Version) -> None:
        self.number += not self._versions or new.config.bundle_hash != self.current.config.bundle_hash
        self._versions.append(new)
        origin = new.description
        facts = {"bundle": origin["bundle"]["name"], "hash": origin["bundle"]["hash"]}
        facts |= {key: origin[key] for key in ("device", "engine", "precision", "gate")}
        self._metrics.model.labels(self.name).info(facts | {"version": str(self.number)})
        facts |= {key: origin[key] for key in ("notice", "as_published", "any_image") if key in origin}
        self.about = {"model_name": self.name, "model_version": str(self.number), "parameters": facts}
        """What every response of the protocol says of the model."""

    def _retire(self, old: Version) -> None:
        old.close()
        self._versions.remove(old)


def _copy(bundle: Bundle, folder: Path) -> None:
    for name in (FILE_NAME, *bundle.manifest.files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(FileNotFoundError):  # Loading reports a file that it needs.
                shutil.copyfile(bundle.path / name, folder / name)
        except OSError as error:
            raise BundleError(
                f"{bundle.path / name}: it cannot be copied to {folder.parent.parent} ({error.strerror}). "
                "Check its permissions, or set TMPDIR to a disk with room for the bundle."
            ) from None
