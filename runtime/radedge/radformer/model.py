"""A loaded RadFormer bundle."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

from radedge.bundle import Bundle
from radedge.engines.choice import choose
from radedge.errors import BlankFrameError, InputError, UsageError
from radedge.frames import Frame
from radedge.geometry import Window
from radedge.radformer.explain import Explainer
from radedge.radformer.pipeline import RadFormerPipeline
from radedge.radformer.settings import SIDE, Settings
from radedge.results import RANKINGS, Classification, Provenance, Unanswered
from radedge.running.contract import Outputs, Picture, Runner
from radedge.running.cuda import CudaRunner
from radedge.running.feed import feed
from radedge.running.host import HostRunner
from radedge.running.intake import check_stream, picture_of, single
from radedge.running.stream import run_stream

MAX_BATCH = 128  # Beyond it, BagNet's largest tensor passes TensorRT's limit of 2³¹ elements.


@dataclass(frozen=True)
class _Origin:
    """What is remembered of a frame while it is under way."""

    source: str | None
    frame: int
    notes: tuple[str, ...] = ()
    window: Window | None = None

    def named(self, error: InputError) -> InputError:
        """The error, with the file's name in front."""
        subject = self.source or f"Frame {self.frame}"
        return error if str(error).startswith(f"{subject}:") else type(error)(f"{subject}: {error}")


class RadFormerModel:
    """Made by ``radedge.load``. Any thread may call it. ``close``, or ``with``, frees its memory."""

    def __init__(
        self, bundle: Bundle, *, device: str, precision: str, engine: str, rank: str, words: int, batch: int
    ) -> None:
        self.bundle = bundle
        self.settings = Settings.of(bundle)
        (width,) = bundle.manifest.graphs["local"].outputs["local_pooled"]
        if rank not in RANKINGS:
            raise UsageError(f"There is no ranking {rank!r}. Choose from {', '.join(RANKINGS)}.")
        if not 1 <= words <= width:
            raise UsageError(f"Cannot give {words} words: this model has {width}. Ask for 1 to {width}.")
        self.place = choose(device, engine)
        precision = bundle.choose_precision(precision, gpu=self.place.gpu is not None)
        gate = bundle.manifest.variants[precision].gate
        self.provenance = Provenance(
            bundle.manifest.name, bundle.hash, self.place.device, self.place.engine, precision, gate
        )
        self._pipeline = RadFormerPipeline(self.settings, bundle.graphs(precision), words)
        self._explain = Explainer(self.settings, self.provenance, rank)
        self._batch = batch
        self._lock = threading.Lock()
        self._runners: dict[int, Runner] | None = {}
        self._runner(batch)

    def __call__(self, image: object) -> Classification:
        """Classify one frame, with the least delay.

        ``image`` is uint8, H×W or H×W×3 (RGB): a NumPy array, anything with
        ``__cuda_array_interface__``, a Pillow image, or a frame from ``radedge.read``. It is only
        read, and is free again on return. A blank or unreadable frame raises ``InputError``.
        """
        origin, picture = _prepare(image, 0)
        try:
            if isinstance(picture, InputError):
                raise picture
            with self._runner(1).slot(streaming=False) as slot:
                slot.add(picture)
                slot.launch()
                (outputs,) = slot.collect()
            return self._result(origin, outputs)
        except InputError as error:
            raise origin.named(error) from None

    def stream(
        self, frames: Iterable[object], batch: int | None = None
    ) -> Generator[Classification | Unanswered, None, None]:
        """One result for each frame, in order, with decoding and upload overlapping the compute.

        A blank or unreadable frame gives an ``Unanswered``, and the stream goes on. A frame's
        memory may be reused as soon as the next frame is asked for. On a GPU, results come one
        batch behind the frames.
        """
        check_stream(frames)
        runner = self._runner(self._batch if batch is None else batch)
        jobs = feed(frames, _prepare, ahead=2 * runner.batch * runner.depth)
        with closing(jobs), closing(run_stream(runner, jobs)) as answers:
            for origin, outputs in answers:
                yield self._answer(origin, outputs)

    def close(self) -> None:
        with self._lock:
            runners, self._runners = self._runners or {}, None
        for runner in runners.values():
            runner.close()

    def __enter__(self) -> RadFormerModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runner(self, batch: int) -> Runner:
        """Engines and graphs have a fixed batch size, so each size gets its own, on first use."""
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
        with self._lock:
            if self._runners is None:
                raise UsageError("The model is closed. Load it again.")
            if batch not in self._runners:
                gpu, engine = self.place
                self._runners[batch] = (
                    CudaRunner(self._pipeline, engine, batch, gpu)
                    if gpu
                    else HostRunner(self._pipeline, engine, batch)
                )
            return self._runners[batch]

    def _result(self, origin: _Origin, outputs: Outputs) -> Classification:
        assert origin.window is not None
        return self._explain(outputs, origin.window, origin.source, origin.frame, origin.notes)

    def _answer(self, origin: _Origin, outputs: Outputs | InputError) -> Classification | Unanswered:
        try:
            if isinstance(outputs, InputError):
                raise outputs
            return self._result(origin, outputs)
        except InputError as error:
            blank = isinstance(error, BlankFrameError)
            return Unanswered(
                origin.source, origin.frame, "skipped" if blank else "failed", str(origin.named(error))
            )


def _prepare(item: object, position: int) -> tuple[_Origin, Picture | InputError]:
    origin = _Origin(None, position)
    try:
        item = single(item)
        if isinstance(item, Frame):
            origin = _Origin(item.source, item.index, item.notes)
        picture = picture_of(item, SIDE)
    except InputError as error:
        return origin, error
    return replace(origin, window=picture.window), picture
