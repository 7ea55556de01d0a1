"""A loaded RadFormer bundle."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from radedge.bundle import Bundle, GraphFile
from radedge.engines import Custom
from radedge.errors import BlankFrameError, InputError, NonFiniteError, UsageError
from radedge.frames import Frame
from radedge.geometry import Box, Window
from radedge.radformer.explain import Explainer
from radedge.radformer.lexicon import Lexicon, word_count
from radedge.radformer.pipeline import RadFormerPipeline
from radedge.radformer.settings import SIDE, Settings
from radedge.results import RANKINGS, Classification, Doubt, Unanswered
from radedge.running.contract import Outputs, Picture, Runner, Slot
from radedge.running.feed import feed
from radedge.running.intake import check_stream, picture_of, single
from radedge.running.model import Model
from radedge.running.stream import run_one, run_stream_in_slots


class _Origin(NamedTuple):
    """What is remembered of a frame while it is under way."""

    source: str | None
    frame: int
    notes: tuple[str, ...] = ()
    window: Window | None = None

    def named(self, error: InputError) -> InputError:
        """The error, with the file's name in front."""
        subject = self.source or f"Frame {self.frame}"
        return error if str(error).startswith(f"{subject}:") else type(error)(f"{subject}: {error}")


class RadFormerModel(Model):
    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str,
        precision: str,
        engine: str | Custom,
        rank: str,
        words: int,
        batch: int,
    ) -> None:
        self.settings = Settings.of(bundle)
        self.lexicon = Lexicon.of(bundle)
        width = word_count(bundle)
        if rank not in RANKINGS:
            raise UsageError(f"There is no ranking {rank!r}. Choose from {', '.join(RANKINGS)}.")
        if not 1 <= words <= width:
            raise UsageError(f"Cannot give {words} words: this model has {width}. Ask for 1 to {width}.")
        super().__init__(bundle, device, engine)
        self._batch = batch

        def prepare(graphs: dict[str, GraphFile]) -> None:
            self._pipeline = RadFormerPipeline(self.settings, graphs, words)
            self._runner(batch)
            self._margin = bundle.manifest.variants[self.provenance.precision].second_look
            if self._margin:  # Now, so that the first doubtful frame of a live scan does not wait for it.
                reference = RadFormerPipeline(self.settings, bundle.graphs("fp32"), words)
                self._fp32 = self._runner_for("second look", reference, 1)

        self._start(precision, prepare)
        terms = self.lexicon.names() if self.lexicon else {}
        self._explain = Explainer(self.settings, self.provenance, rank, terms)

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
            result = self._first_look(origin, run_one(self._runner(1), picture))
            return self._second_look(origin, picture, result) if isinstance(result, str) else result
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
        jobs = feed(frames, _prepare, 2 * runner.batch * runner.depth, together=-(-runner.batch // 4))
        with closing(jobs), closing(run_stream_in_slots(runner, jobs)) as answers:
            for answer in answers:
                yield self._answer(*answer)

    def _runner(self, batch: int) -> Runner:
        """Engines and graphs have a fixed batch size, so each size gets its own, on first use."""
        return self._runner_for(batch, self._pipeline, batch)

    def _first_look(self, origin: _Origin, outputs: Outputs) -> Classification | Doubt:
        """The result, or why the frame must run again in FP32."""
        assert origin.window is not None
        try:
            result = self._explain(outputs, origin.window, origin.source, origin.frame, origin.notes)
        except NonFiniteError:
            if self._margin:
                return "overflow"
            raise
        return "margin" if self._margin and result.margin <= self._margin else result

    def _second_look(self, origin: _Origin, picture: Picture, doubt: Doubt) -> Classification:
        assert origin.window is not None
        outputs = run_one(self._fp32, picture)
        return self._explain(outputs, origin.window, origin.source, origin.frame, origin.notes, doubt)

    def _answer(
        self, origin: _Origin, outputs: Outputs | InputError, slot: Slot, row: int
    ) -> Classification | Unanswered:
        try:
            if isinstance(outputs, InputError):
                raise outputs
            if not isinstance(result := self._first_look(origin, outputs), str):
                return result
            # The caller may have reused the frame's memory by now, but the slot still has its region.
            assert origin.window is not None
            pixels = slot.pixels(row)
            window = replace(origin.window, region=Box.whole(pixels.shape))
            return self._second_look(origin, Picture(pixels, window), result)
        except InputError as error:
            blank = isinstance(error, BlankFrameError)
            return Unanswered(
                origin.source, origin.frame, "skipped" if blank else "failed", str(origin.named(error))
            )


def _prepare(item: object, position: int) -> tuple[_Origin, Picture | InputError]:
    known: tuple[str | None, int, tuple[str, ...]] = None, position, ()
    try:
        if isinstance(item := single(item), Frame):
            known = item.source, item.index, item.notes
        picture = picture_of(item, SIDE)
    except InputError as error:
        return _Origin(*known), error
    return _Origin(*known, picture.window), picture
