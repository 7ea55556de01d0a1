"""Training a YOLO: Ultralytics' network and loss, on slices that the runtime's steps prepared.

Its own trainer is passed by. That pads to squares, resumes only roughly, and starts whatever
experiment trackers are installed.
"""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from radedge._version import __version__
from radedge.core.classes import Floats
from radedge.core.contrast import equalise
from radedge.core.frames import Pixels
from radedge.core.geometry import Letterbox, Size, overlaps
from radedge.errors import CheckpointError, UsageError
from radedge.evaluation.dbtex import MIN_IOU
from radedge.pipelines.dbt.host_steps import PADDING, letterboxed
from radedge.pipelines.dbt.settings import MAX_INPUT_SIDE, Settings
from radedge.readers.labels import SPLITS
from radedge_build.checkpoint import Notes
from radedge_build.dbt.detector import from_ultralytics
from radedge_build.dbt.yolo import import_ultralytics, read_yolo
from radedge_build.train.folder import Setup, TrainingFolder, fingerprint, training_folder, write_pickle
from radedge_build.train.loop import Loop, cosine, shown
from radedge_build.train.marks import Mark, facts_of, from_slices, split_marks
from radedge_build.train.presets import NONE, DetectorRecipe
from radedge_build.train.splits import patients_of
from radedge_calibration.reference import reference_beside, write_reference
from radedge_calibration.tomosynthesis import TomosynthesisComparator

log = logging.getLogger(__name__)

_LAYOUTS = {"yolov8": "yolov8", "yolov5u": "yolov5", "yolo11": "yolo11"}
_LICENCE = "AGPL-3.0 (https://ultralytics.com/license)"


STRIDE = 32


@dataclass(frozen=True, eq=False)
class Canvas:
    shape: Size
    boxes: Floats
    """Rows of x0, y0, x1, y1 on the canvas."""
    split: str
    patient: str
    store: IO[bytes]
    offset: int

    def load(self) -> Pixels:
        data = os.pread(self.store.fileno(), self.shape[0] * self.shape[1], self.offset)
        return np.frombuffer(data, np.uint8).reshape(self.shape)


def checkpoint_name(family: str) -> str:
    """Ultralytics takes a name like its own for a file to download."""
    return f"detector-{family.removeprefix('yolo')}.pt"


def train_detector(
    marks: Sequence[Mark], recipe: DetectorRecipe, family: str, setup: Setup
) -> dict[str, Any]:
    """Gives the paper's recall and precision, on the slices of each split that was held out."""
    if family not in _LAYOUTS or recipe.scale not in list("nsmlx"):
        raise UsageError(
            f"There is no {family} {recipe.scale}. Choose from {', '.join(_LAYOUTS)}, and n, s, m, l or x."
        )
    if recipe.size % STRIDE or not 2 * STRIDE <= recipe.size <= MAX_INPUT_SIDE:
        raise UsageError(
            f"A size of {recipe.size} cannot be used. Give a multiple of 32, 64 to {MAX_INPUT_SIDE}."
        )
    output, seed = setup.output, setup.seed
    marks, name = split_marks(marks, seed), checkpoint_name(family)
    options = {"model": family, "seed": seed, "data": fingerprint(facts_of(marks)), **asdict(recipe)}
    with training_folder(
        output, options, [name, reference_beside(Path(name)).name], force=setup.force
    ) as folder:
        if folder.result is None:
            model = _new_model(family, recipe, seed)
            if not folder.resuming:
                _start(model, recipe)
            with tempfile.TemporaryFile(dir=output) as store:
                canvases = canvases_of(marks, recipe.size, recipe.negatives, store)
                folder.begin([mark.to_row() for mark in marks])
                result = _fit(model.to(setup.device), canvases, folder, recipe, seed)
                saved = {"train_args": {"imgsz": recipe.size}, "license": _LICENCE, "radedge": __version__}
                write_pickle(output / name, {"model": model.cpu().eval(), **saved})
                write_reference(
                    output / name,
                    lambda: from_ultralytics(output / name, None, None, Notes()).export("detector0"),
                    [(canvas, canvas.patient) for canvas in canvases if canvas.split == "train"],
                    lambda canvas: canvas.load()[None] / np.float32(255),
                    TomosynthesisComparator.backbone,
                )
            folder.record(result)
        assert folder.result is not None
        return folder.result


def canvases_of(marks: Sequence[Mark], size: int, negatives: int, store: IO[bytes]) -> list[Canvas]:
    """Their pixels go to ``store``, as an archive's would not fit in memory."""
    lock, limit = threading.Lock(), (size, size)

    def make(stretched: Pixels, index: int, own: Sequence[Mark]) -> Canvas:
        rows, columns = shape = stretched.shape[0], stretched.shape[1]
        canvas = Letterbox.least_canvas(shape, limit, STRIDE)
        place, image = Letterbox.fit(shape, limit, canvas), letterboxed(equalise(stretched), limit, canvas)
        # A lesion that shows here is boxed even if another chose the slice, or it would be learnt as tissue.
        boxes = np.reshape([mark.box for mark in own if mark.box and mark.spans(index)], (-1, 4))
        fractions = np.clip(boxes / ([columns, rows] * 2), 0, 1)
        corners = fractions * ([place.width, place.height] * 2) + [place.left, place.top] * 2
        with lock:
            offset = store.tell()
            store.write(image.tobytes())
            store.flush()
        return Canvas(canvas, corners.astype(np.float32), own[0].split, patients_of(own)[0], store, offset)

    return from_slices(marks, lambda own: chosen_slices(own, negatives), make)


def chosen_slices(marks: Sequence[Mark], negatives: int) -> set[int]:
    """A volume's. Beyond its own slices a lesion may have faded, and a box or none could both be wrong."""
    lesions, depths = [mark for mark in marks if mark.box], marks[0].depths
    doubtful = set()
    for mark in lesions:
        own = [depths[index] for index in mark.slices]
        doubtful |= {
            i for i, depth in enumerate(depths) if mark.spans(i) and not min(own) <= depth <= max(own)
        }
    clear = [index for index in range(len(depths)) if not any(mark.spans(index) for mark in lesions)]
    spread = {clear[(2 * n + 1) * len(clear) // (2 * negatives)] for n in range(negatives) if clear}
    return {i for mark in lesions for i in mark.slices} - doubtful | {mark.slice for mark in marks} | spread


def augmented(image: Pixels, boxes: Floats, shape: Size, random: Generator) -> tuple[Pixels, Floats]:
    """The paper's Table 2: shift, scale and both flips, with no mosaic. The result has ``shape``."""
    scale, size = random.uniform(0.5, 1.5) * random.choice([-1, 1], 2), np.array(shape[::-1])
    shift = size * random.uniform(0.4, 0.6, 2) - scale * image.shape[::-1] / 2
    # OpenCV's origin is a pixel's centre, and a box's its corner.
    move = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
    moved = cv2.warpAffine(image, move, shape[::-1], borderValue=(PADDING,))
    corners = np.sort(boxes.reshape(-1, 2, 2) * scale + shift, axis=1)
    inside = np.clip(corners, 0, size)
    kept = np.diff(inside, axis=1).prod(axis=(1, 2)) > np.diff(corners, axis=1).prod(axis=(1, 2)) / 4
    return np.asarray(moved, np.uint8), inside[kept].reshape(-1, 4).astype(np.float32)


def _new_model(family: str, recipe: DetectorRecipe, seed: int) -> Any:
    tasks = import_ultralytics().nn.tasks
    layout = tasks.yaml_model_load(f"{_LAYOUTS[family]}{recipe.scale}.yaml")
    if recipe.width:
        layout["scales"][recipe.scale][1] = recipe.width
    torch.manual_seed(seed)
    model = tasks.DetectionModel(layout, nc=1, verbose=False)
    # Left alone, boxes start 15 cells wide. They hardly overlap a small lesion, which then teaches nothing.
    head = model.model[-1]
    for branch in head.cv2:
        branch[-1].bias.data[:] = (-0.4 * torch.arange(head.reg_max)).repeat(4)
    model.names, model.args = {0: "lesion"}, import_module("ultralytics.cfg").get_cfg()
    return model


def _start(model: Any, recipe: DetectorRecipe) -> None:
    if recipe.weights == NONE:
        log.info("The detector starts from random weights. The paper fine-tunes: see --weights.")
        return
    given, own = read_yolo(Path(recipe.weights))[0].tensors(), model.state_dict()
    fitting = {key: value for key, value in given.items() if key in own and own[key].shape == value.shape}
    # The head's widths depend on the number of classes.
    head = f"model.{len(model.model) - 1}."
    if any(not key.startswith(head) and own[key].is_floating_point() for key in own.keys() - fitting.keys()):
        raise CheckpointError(
            f"{recipe.weights}: it is not of this family and width. See --family, --scale and --preset."
        )
    model.load_state_dict(fitting, strict=False)


def _fit(
    model: Any, canvases: Sequence[Canvas], folder: TrainingFolder, recipe: DetectorRecipe, seed: int
) -> dict[str, Any]:
    train, val, test = ([c for c in canvases if c.split == name] for name in SPLITS)
    rows, columns = np.max([canvas.shape for canvas in train], axis=0).tolist()
    criterion = model.init_criterion()

    def prepare(canvas: Canvas, random: Generator) -> tuple[Pixels, Floats]:
        return augmented(canvas.load(), canvas.boxes, (rows, columns), random)

    def losses(batch: list[tuple[Pixels, Floats]]) -> dict[str, Tensor]:
        corners = torch.from_numpy(np.concatenate([boxes for _, boxes in batch])) / torch.tensor(
            [columns, rows] * 2
        )
        targets = {
            "batch_idx": torch.tensor([float(row) for row, (_, boxes) in enumerate(batch) for _ in boxes]),
            "cls": torch.zeros(len(corners)),
            "bboxes": torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1),
        }
        terms, _ = criterion(_forward(model, [image for image, _ in batch]), targets)
        return {"loss": terms.sum() / len(batch)}

    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [parameter for parameter in learning if (parameter.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimiser = torch.optim.AdamW(groups, recipe.rate)
    for epoch in Loop(folder, model, seed).epochs("detector", recipe.epochs[0], optimiser):
        model.train()
        epoch.fit(train, prepare, losses, batch=recipe.batch, schedule=cosine)
        epoch.figures |= {
            f"val_{name}": value for name, value in _judge(model, val).items() if value is not None
        }
    return {name: _judge(model, part) for name, part in (("val", val), ("test", test)) if part}


def _forward(model: Any, images: Sequence[Pixels]) -> Any:
    grey = torch.from_numpy(np.stack(images)).to(next(model.parameters()).device)[:, None] / 255
    return model(grey.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))


@torch.no_grad()
def _judge(model: Any, canvases: Sequence[Canvas]) -> dict[str, float | None]:
    from torchvision.ops import box_convert, nms

    model.eval()
    hits = found = 0
    for canvas in shown(canvases, "validating"):
        cells = _forward(model, [canvas.load()])[0][0].T.cpu()
        cells = cells[cells[:, 4] > Settings.confidence]
        corners, missed = box_convert(cells[:, :4], "cxcywh", "xyxy"), canvas.boxes
        for box in corners[nms(corners, cells[:, 4], Settings.nms_iou)].numpy():
            found += 1
            if (shared := overlaps(box, missed)).max(initial=0) > MIN_IOU:
                hits, missed = hits + 1, np.delete(missed, shared.argmax(), axis=0)
    lesions = sum(len(canvas.boxes) for canvas in canvases)
    return {"recall": hits / lesions if lesions else None, "precision": hits / found if found else None}
