"""A loaded RadFormer bundle."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

from radedge.bundle import Bundle, GraphFile
from radedge.engines import Custom
from radedge.errors import BlankFrameError, InputError, UsageError
from radedge.frames import Frame
from radedge.geometry import Window
from radedge.radformer.explain import Explainer
from radedge.radformer.lexicon import Lexicon, word_count
from radedge.radformer.pipeline import RadFormerPipeline
from radedge.radformer.settings import SIDE, Settings
from radedge.results import RANKINGS, Classification, Unanswered
from radedge.running.contract import Outputs, Picture, Runner
from radedge.running.feed import feed
from radedge.running.intake import check_stream, picture_of, single
from radedge.running.model import Model
from radedge.running.stream import run_one, run_stream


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
            return self._result(origin, run_one(self._runner(1), picture))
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

    def _runner(self, batch: int) -> Runner:
        """Engines and graphs have a fixed batch size, so each size gets its own, on first use."""
        return self._runner_for(batch, self._pipeline, batch)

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
