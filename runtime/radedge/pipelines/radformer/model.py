"""A loaded RadFormer bundle."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.core.results import (
    RANKINGS,
    Classification,
    Doubt,
    Provenance,
    Ranking,
    Roi,
    Unanswered,
    softmax,
)
from radedge.errors import BlankFrameError, InputError, NonFiniteError, UsageError
from radedge.execution.inputs import check_stream, picture_of, single
from radedge.execution.model import Model, Setup
from radedge.execution.sequence import Outputs, Picture, Runner, Slot
from radedge.execution.stream import feed, run_many, run_stream_in_slots
from radedge.pipelines.radformer.lexicon import Lexicon, word_count
from radedge.pipelines.radformer.sequence import RadFormerSequence
from radedge.pipelines.radformer.settings import HEADS, MAP_SIDE, SIDE, Settings, paper_cut, release_cut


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
        setup: Setup,
        *,
        rank: str,
        words: int,
        region: Sequence[int] | None,
        as_published: bool,
        any_image: bool,
    ) -> None:
        bundle = setup.bundle
        self.settings = Settings.of(bundle)
        self.lexicon = Lexicon.of(bundle)
        width = word_count(bundle)
        if rank not in RANKINGS:
            raise UsageError(f"There is no ranking {rank!r}. Choose from {', '.join(RANKINGS)}.")
        if not 1 <= words <= width:
            raise UsageError(f"Cannot give {words} words: this model has {width}. Ask for 1 to {width}.")
        super().__init__(setup, as_published, any_image)
        self._batch = 1 if setup.batch is None else setup.batch
        self._sequence = partial(RadFormerSequence, self.settings, words=words)
        self._runner(self._batch)
        self._margin = bundle.manifest.variants[setup.precision].second_look
        if self._margin:  # Now, so that the first doubtful frame of a live scan does not wait for it.
            self._runner(1, "fp32")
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
            result = self._first_look(origin, run_many(self._runner(1), [picture])[0])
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
        jobs = feed(
            frames,
            _prepare,
            2 * runner.batch * runner.depth,
            together=-(-runner.batch // 4),
            lazy=lambda item: isinstance(item, Frame),
        )
        with closing(jobs), closing(run_stream_in_slots(runner, jobs)) as answers:
            for answer in answers:
                yield self._answer(*answer)

    def _runner(self, batch: int, precision: str | None = None) -> Runner:
        """Engines and graphs have a fixed batch size, so each size gets its own, on first use."""
        return self._runners.get(precision or self.provenance.precision, "frames", batch, self._sequence)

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
        (outputs,) = run_many(self._runner(1, "fp32"), [picture])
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
                origin.source, origin.frame, "skipped" if blank else error.status, str(origin.named(error))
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


# Cell j sees local pixels 8j to 8j + 32. A tile of 8 about that patch's centre starts at 8j + 12.5.
_TILES = (12.5, 12.5 + 8 * MAP_SIDE)


@dataclass(frozen=True)
class Explainer:
    settings: Settings
    provenance: Provenance
    rank: str
    terms: Mapping[int, str]

    def __call__(
        self,
        outputs: Outputs,
        window: Window,
        source: str | None,
        frame: int,
        notes: tuple[str, ...],
        second_look: Doubt | None = None,
    ) -> Classification:
        if outputs["blank"][0]:
            raise BlankFrameError(
                "the analysed area is blank, so it gets no verdict. Check the export or the probe."
            )
        for name in ("heat_map", "logits", "attention", "word_weights", "word_maps"):
            if 0 in np.isfinite(outputs[name]).tobytes():  # Several times quicker than all().
                origin = replace(self.provenance, precision="fp32") if second_look else self.provenance
                raise NonFiniteError(origin.overflow(f"{name} is not finite"))
        # Rows are taken by number, since iterating over an array costs a microsecond.
        logits = {head: outputs["logits"][row] for row, head in enumerate(HEADS)}
        x0, y0, x1, y1, threshold = outputs["roi"].tolist()
        box = Box(x0, y0, x1, y1)
        ids, weights, maps = outputs["word_ids"], outputs["word_weights"], outputs["word_maps"]
        rankings = {
            rank: Ranking(ids[row], weights[row], maps[row], self._terms_of(ids[row]) if self.terms else {})
            for row, rank in enumerate(RANKINGS)
        }
        return Classification(
            source=source,
            frame=frame,
            provenance=self.provenance,
            classes=self.settings.classes,
            probabilities=softmax(logits["fusion"]),
            logits=logits,
            region=window.region,
            analysed_area=window.area,
            heat_map=outputs["heat_map"],
            roi=Roi(window.box_to_frame(box), box, threshold),
            rank=self.rank,
            rankings=rankings,
            word_area=self._word_area(window, box),
            attention=outputs["attention"],
            notes=notes,
            second_look=second_look,
        )

    def _terms_of(self, ids: NDArray[np.int32]) -> dict[int, str]:
        return {word: self.terms[word] for word in ids.tolist() if word in self.terms}

    def _word_area(self, window: Window, box: Box) -> tuple[float, float, float, float]:
        start, end = _TILES
        if self.settings.crop == "paper":
            cut = paper_cut(window, box)
            return (*cut.to_frame(start, start), *cut.to_frame(end, end))
        cut = release_cut(box)
        return (*window.to_frame(*cut.to_frame(start, start)), *window.to_frame(*cut.to_frame(end, end)))
