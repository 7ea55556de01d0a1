"""A loaded RadFormer bundle."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
from PIL import Image

from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.classes import Floats
from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Orientation, Window
from radedge.core.results import RANKINGS, Classification, Unanswered
from radedge.core.scan_area import PaneTracker, find_panes
from radedge.cuda.arrays import GpuImage
from radedge.cuda.staging import download
from radedge.errors import BlankFrameError, DeclinedError, InputError, UsageError
from radedge.execution.host import ON_A_GPU, HostRunner
from radedge.execution.model import Model, Setup
from radedge.execution.sequence import Outputs, Picture, Runner
from radedge.execution.stream import feed, run_many, run_stream_in_slots
from radedge.pipelines.domain import Reference
from radedge.pipelines.inputs import check_stream, is_frames, pixels_of, single
from radedge.pipelines.radformer.clips import decide, shown_panes
from radedge.pipelines.radformer.layout import BLANK, Framing, Layout, Pane, region_of
from radedge.pipelines.radformer.lexicon import Lexicon, word_count
from radedge.pipelines.radformer.sequence import RadFormerSequence
from radedge.pipelines.radformer.settings import Settings
from radedge.pipelines.radformer.verdict import Judge
from radedge.pipelines.radformer.windows import Margins, Windows
from radedge.readers.pixels import orientation_of

_WINDOWS_AT_ONCE = 3  # On a GPU. They cover a scan of up to 2.2:1.

_Decoded = tuple[Frame, Pixels | GpuImage | InputError]


@dataclass
class _Pending:
    """A frame that is under way."""

    frame: Frame
    layout: Layout | None = None
    error: InputError | None = None
    size: int = 1
    """How many of its windows run in a batch."""
    returned: int = 0
    outputs: dict[Window, Outputs] = field(default_factory=dict)
    """For the windows that ran in its batch."""


_Job = tuple[tuple[_Pending, Window | None], Picture | InputError]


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
        box = region_of(region)
        super().__init__(setup, as_published, any_image)
        self._batch = 1 if setup.batch is None else setup.batch
        self._sequence = partial(RadFormerSequence, self.settings, words=words)
        self._margins = Margins.of(bundle.manifest.variants[setup.precision])
        if self._margins and not self.target.gpu:  # First, as compiling it takes the most memory.
            self._runner(1, "fp32")
        self._runner(self._batch)
        if self._batch == 1 and not as_published:  # Now, so that the first wide frame does not wait for it.
            self._runner(self._rows(_WINDOWS_AT_ONCE))
        if self._margins:  # Now, so that the first doubtful frame of a live scan does not wait for it.
            self._runner(1, "fp32")
        anatomy, terms = self.settings.anatomy, self.lexicon.names() if self.lexicon else {}
        self._framing = Framing(box, as_published, any_image, anatomy, self._download)
        self._judge = Judge(self.settings, self.provenance, rank, terms, Reference.of(bundle))

    def __call__(self, image: object) -> Classification:
        """Classify one frame, with the least delay.

        ``image`` is uint8, H×W or H×W×3 (RGB): a NumPy array, anything with
        ``__cuda_array_interface__``, a Pillow image, or a frame from ``radedge.read``. It is only
        read, and is free again on return. A blank, unreadable or declined frame raises ``InputError``.
        Given all the frames of a clip, it returns the result of the one that decides.
        """
        if is_frames(image) and len(image) > 1:
            return self._clip(image)
        frame, pixels = self._decode(image, 0)
        try:
            if isinstance(pixels, InputError):
                raise pixels
            pending = _Pending(frame, layout := self._framing(frame, pixels))
            batched = self._batched(layout)
            pictures = [pane.picture(window) for pane, window in batched]
            found = run_many(self._runner(self._rows(len(pictures))), pictures)
            pending.outputs = {window: outputs for (_, window), outputs in zip(batched, found, strict=True)}
            return self._conclude(pending)
        except InputError as error:
            raise _named(frame, error) from None

    def stream(
        self, frames: Iterable[object], batch: int | None = None
    ) -> Generator[Classification | Unanswered, None, None]:
        """One result for each frame, in order, with decoding and upload overlapping the compute.

        A blank, unreadable or declined frame gives an ``Unanswered``, and the stream goes on. A frame's
        memory may be reused as soon as the next frame is asked for. On a GPU, results come one
        batch behind the frames.
        """
        check_stream(frames)
        runner = self._runner(size := self._batch if batch is None else batch)
        ahead, together = 2 * runner.batch * runner.depth, -(-runner.batch // 4)
        decoded = feed(
            frames, self._decode, ahead, together=together, lazy=lambda item: isinstance(item, Frame)
        )
        with closing(decoded):
            jobs = self._jobs(decoded, runner.batch)
            # With no batch of frames asked for, each frame's windows are a batch, as in a single call.
            for rows, alike in groupby(jobs, lambda job: self._rows(job[0][0].size) if size == 1 else size):
                yield from self._outcomes(self._runner(rows), alike)

    def stage_means(self, image: object) -> list[Floats]:
        """What a reference is made of: a row for each pane that is not blank. Raises ``InputError``."""
        frame, pixels = self._decode(image, 0)
        try:
            if isinstance(pixels, InputError):
                raise pixels
            runner, found = self._runner(1), list[Outputs]()
            globally = runner.sequence.run_global
            for pane in self._framing(frame, pixels).panes:
                centre = [pane.picture(pane.windows[0])]
                if isinstance(runner, HostRunner):
                    found += runner.run(centre, globally)
                else:
                    found += run_many(runner, centre)
            if means := [outputs[STAGE_MEANS] for outputs in found if not outputs["blank"][0]]:
                return means
            raise BlankFrameError(BLANK)
        except InputError as error:
            raise _named(frame, error) from None

    def _clip(self, frames: Sequence[Frame]) -> Classification:
        lines, panes = [], []
        for result in self.stream(frames):
            lines.append({**result.to_dict(), "words": None})
            panes.append(shown_panes(result))
        failure = next((line for line in lines if line["status"] == "failed"), None)
        if isinstance(decision := failure or decide(lines, self.settings.classes), dict):
            raise (DeclinedError if decision["status"] == "declined" else InputError)(decision["reason"])
        return self(replace(frames[decision], panes=panes[decision]))

    def _runner(self, batch: int, precision: str | None = None) -> Runner:
        """Engines and graphs have a fixed batch size, so each size gets its own, on first use."""
        return self._runners.get(precision or self.provenance.precision, "frames", batch, self._sequence)

    def _batched(self, layout: Layout) -> list[tuple[Pane, Window]]:
        """A GPU runs all windows in one launch. The CPU runs the centres, and the others only if need be."""
        count = None if self.target.gpu else 1
        return [(pane, window) for pane in layout.panes for window in pane.windows[:count]]

    def _rows(self, windows: int) -> int:
        return _WINDOWS_AT_ONCE if self.target.gpu and windows > 1 else 1

    def _decode(self, item: object, position: int) -> _Decoded:
        frame = Frame("", position, _no_pixels)
        try:
            if isinstance(item := single(item), Frame):
                frame = item
            pixels = pixels_of(item)
            if isinstance(item, Image.Image):
                frame = replace(frame, orientation=orientation_of(item))
                pixels = np.ascontiguousarray(frame.orientation.displayed(np.asarray(pixels)))
        except InputError as error:
            return frame, error
        if self.provenance.as_published and any(frame.orientation):  # The authors' code ignores the tag.
            pixels = np.ascontiguousarray(frame.orientation.stored(np.asarray(pixels)))
            frame = replace(frame, orientation=Orientation())
        return frame, pixels

    def _download(self, image: GpuImage) -> Pixels:
        if self.target.gpu is None:
            raise InputError(ON_A_GPU)
        return download(self.target.gpu, image)

    def _jobs(self, decoded: Iterable[_Decoded], batch: int) -> Iterator[_Job]:
        """Each window to run, with its tag. The frames of one clip share a steady scan area."""
        tracker, clip = PaneTracker(), ""
        for frame, pixels in decoded:
            if frame.source != clip:
                tracker, clip = PaneTracker(), frame.source
            try:
                if isinstance(pixels, InputError):
                    raise pixels
                layout = self._framing(frame, pixels, find_panes if frame.time is None else tracker.update)
            except InputError as error:
                yield (_Pending(frame), None), error
                continue
            # Side windows and second looks come after the batch, when the source may have moved on.
            # A GPU's slot still has the pane of the frame's last window then.
            if (self._margins and layout.panes[1:]) if self.target.gpu else batch > 1:
                layout = layout._replace(panes=list(map(self._copied, layout.panes)))
            batched = self._batched(layout)
            pending = _Pending(frame, layout, size=len(batched))
            for pane, window in batched:
                yield (pending, window), pane.picture(window)

    def _copied(self, pane: Pane) -> Pane:
        pixels = pane.pixels
        return pane._replace(pixels=self._download(pixels) if isinstance(pixels, GpuImage) else pixels.copy())

    def _outcomes(self, runner: Runner, jobs: Iterable[_Job]) -> Iterator[Classification | Unanswered]:
        with closing(run_stream_in_slots(runner, jobs)) as answers:
            for (pending, window), outputs, slot, row in answers:
                if isinstance(outputs, InputError):
                    pending.error = pending.error or outputs
                else:
                    assert window is not None
                    pending.outputs[window] = outputs
                pending.returned += 1
                if pending.returned < pending.size:
                    continue
                if self.target.gpu and self._margins and pending.layout and not pending.error:
                    *others, last = pending.layout.panes
                    panes = [*others, last._replace(pixels=slot.pixels(row))]
                    pending.layout = pending.layout._replace(panes=panes)
                yield self._outcome(pending)

    def _outcome(self, pending: _Pending) -> Classification | Unanswered:
        try:
            return self._conclude(pending)
        except InputError as error:
            frame, status = pending.frame, "skipped" if isinstance(error, BlankFrameError) else error.status
            return Unanswered(frame.source or None, frame.index, status, str(_named(frame, error)))

    def _conclude(self, pending: _Pending) -> Classification:
        if pending.error:
            raise pending.error
        assert pending.layout is not None
        windows = Windows(pending.outputs, partial(self._runner, 1), self.provenance, self._margins)
        return self._judge(pending.frame, pending.layout, windows)


def _no_pixels() -> Pixels:
    raise AssertionError("an array's pixels travel beside its frame")


def _named(frame: Frame, error: InputError) -> InputError:
    """The error, with the file's name in front."""
    subject = frame.source or f"Frame {frame.index}"
    return error if str(error).startswith(f"{subject}:") else type(error)(f"{subject}: {error}")
