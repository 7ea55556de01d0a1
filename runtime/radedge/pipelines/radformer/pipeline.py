"""Ultrasound files through RadFormer: their lines, pictures and verdicts."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from radedge.bundle.folder import Metric
from radedge.core.classes import calibrated_odds, gravities
from radedge.core.decision import OVERRULES, probability
from radedge.core.frames import Frame
from radedge.core.results import Classification, Line, Summary, Unanswered, short
from radedge.errors import InputError
from radedge.outputs.writer import Writer, url_of
from radedge.pipelines.base import SWITCHES, Job, Pipeline, Progress, Role
from radedge.pipelines.radformer.clips import decide, tipping_point
from radedge.pipelines.radformer.review import Place, write_files
from radedge.readers import Frames
from radedge.readers.files import read_frames

if TYPE_CHECKING:
    from radedge.execution.model import Setup
    from radedge.pipelines.radformer.model import RadFormerModel
    from radedge.pipelines.tensors import TensorModel
    from radedge.readers.dicom.header import Header

Result = Classification | Unanswered

# A gradient jumps where rounding tips a ReLU or a maximum. A wrong one is off by 1 or more.
_GRADIENT_LIMITS = {"fp32": 1e-4, "fp16": 0.15, "bf16": 0.15, "int8": 0.15}
_PICTURES_AHEAD = 8
_WORDS_LISTED = 10


class RadFormerPipeline(Pipeline["RadFormerModel"]):
    name, command, images, modality = "radformer", "classify", "ultrasound", "US"
    suspicion = "the probability of {} in an image, or in the frame that decides a clip."
    options = {"rank": "contribution", "words": 10, "region": None, **SWITCHES}  # noqa: RUF012 (never changed)
    plain_pictures = True

    def load(self, setup: Setup, **options: Any) -> RadFormerModel:
        from radedge.pipelines.radformer.model import RadFormerModel

        return RadFormerModel(setup, **options)

    def metric(self, output: str) -> Metric:
        return Metric(_GRADIENT_LIMITS if output == "word_scores" else None)

    def chunk(self, batch: int | None) -> int:
        """Images go out together, so that batches, decoding and drawing can span them."""
        return max(16, 4 * (batch or 1))

    def describe(self, model: RadFormerModel) -> dict[str, Any]:
        return asdict(model.settings) | ({"lexicon": asdict(model.lexicon)} if model.lexicon else {})

    def tensor_model(self) -> type[TensorModel]:
        from radedge.pipelines.radformer.tensors import RadFormerTensors

        return RadFormerTensors

    def takes(self, header: Header) -> Role | None:
        from radedge.readers.dicom.ultrasound import is_ultrasound

        return "whole" if is_ultrasound(header) else None

    def sop_classes(self) -> Collection[str]:
        from radedge.readers.dicom.ultrasound import SOP_CLASSES

        return SOP_CLASSES

    def remarks(self, settings: Mapping[str, Any]) -> Sequence[str]:
        rank = settings.get("lexicon", settings)["rank"]
        return [f"few words may have terms. The lexicon was made with --rank {rank}."] * (
            rank != settings["rank"]
        )

    def run(
        self, model: RadFormerModel, jobs: Sequence[Job], writer: Writer, progress: Progress
    ) -> Iterator[list[Line]]:
        drawing: deque[Future[list[Line]]] = deque()
        with ThreadPoolExecutor(1, "radedge-draw") as painter:
            for frames, results in _by_file(model, (_open(job.source) for job in jobs)):
                lines: list[Line] = []
                places: list[Place] = []
                for result in results:
                    lines.append(result.to_dict())
                    places.append(Place.of(result))
                    if writer.arrays and isinstance(result, Classification):
                        lines[-1]["arrays"] = writer.add_arrays(
                            result.source, result.frame, result.to_arrays()
                        )
                    progress(1)
                if isinstance(decision := decide(lines, model.settings.classes), dict):
                    writer.remove(lines)
                    drawing.append(painter.submit(list, [decision]))
                else:
                    assert isinstance(frames, Frames)
                    if len(lines) > 1:
                        lines[decision]["decides"] = True
                    kept = result if len(lines) == 1 and isinstance(result, Classification) else None
                    drawing.append(
                        painter.submit(write_files, model, writer, frames, lines, places, decision, kept)
                    )
                while drawing and (drawing[0].done() or len(drawing) > _PICTURES_AHEAD):
                    yield drawing.popleft().result()
            while drawing:
                yield drawing.popleft().result()

    def tipping_point(self, lines: Sequence[Line], classes: Sequence[str], least_score: float) -> float:
        return tipping_point(lines, classes)

    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary:
        labels: Counter[str] = Counter()
        notes: dict[str, None] = {}

        def rank_of(line: Line) -> tuple[bool, float]:
            labels[line["label"]] += 1
            notes.update(dict.fromkeys(line.get("notes", ())))
            return "decides" in line, calibrated_odds(line["logits"]["fusion"], classes)

        (marked, odds), line = max(((rank_of(each), each) for each in lines), key=lambda pair: pair[0])
        label = verdict = line["label"]
        if not marked and len(labels) > 1:  # A run from before 0.7 judged a clip by its worst frame.
            verdict = max(labels, key=dict(zip(classes, gravities(classes), strict=True)).__getitem__)
        frame = f" (frame {line['frame'] + 1})" if labels.total() > 1 else ""
        logits = line["logits"]["fusion"]
        own = classes[logits.index(max(logits))]
        return Summary(
            verdict,
            probability(odds),
            odds,
            headline=f"{label:<10} {line['probabilities'][label]:.3f}  {line['source']}{frame}",
            labels=labels.most_common(),
            # Of a clip's frames, only the one that decides has its words shown.
            notes=[note for note in notes if not note.startswith(OVERRULES) or note in line.get("notes", ())],
            details={
                "frame": line["frame"],
                "review": line.get("review"),
                "probabilities": [[name, round(value, 4)] for name, value in line["probabilities"].items()],
                "words": [
                    [w["id"], short(w["weight"], 3), w["lexicon"]] for w in line["words"][:_WORDS_LISTED]
                ],
                "explained": own if own != label else None,
                "picture": url_of(line.get("picture")),
            },
        )


PIPELINE = RadFormerPipeline()


def _open(source: str) -> Sequence[Frame] | Unanswered:
    try:
        return read_frames(source)
    except InputError as error:
        return Unanswered.of(source, error)


def _by_file(
    model: RadFormerModel, files: Iterable[Sequence[Frame] | Unanswered]
) -> Iterator[tuple[Sequence[Frame], Iterable[Result]]]:
    """Each file's frames and their results. The stream reads ahead, so files queue up here."""
    opened: deque[Sequence[Frame] | Unanswered] = deque()

    def all_frames() -> Iterator[Frame]:
        for file in files:
            opened.append(file)
            yield from () if isinstance(file, Unanswered) else file

    with closing(model.stream(all_frames())) as results:
        for first in chain(results, [None]):
            while opened and isinstance(unread := opened[0], Unanswered):
                opened.popleft()
                yield (), [unread]
            if first is not None:
                frames = opened.popleft()
                assert not isinstance(frames, Unanswered)
                yield frames, chain([first], islice(results, len(frames) - 1))
