"""RadFormer's staged training (Basu et al., section 4.2), through the runtime's own image steps."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.evaluation.measures import measure
from radedge.pipelines.radformer.host_steps import HostSteps
from radedge.pipelines.radformer.settings import HEAT_SIDE, SIDE, Settings
from radedge_build.checkpoint import as_text
from radedge_build.radformer.build import export, load_radformer, normalisation_of, read_radformer
from radedge_build.radformer.model import Architecture, RadFormer
from radedge_build.train.folder import FOLD, RECORD, Setup, TrainingFolder, fingerprint, training_folder
from radedge_build.train.loop import Loop, batches, cosine, stepped
from radedge_build.train.presets import NONE, RadFormerRecipe, start_from
from radedge_build.train.splits import announce, folds, patients_of
from radedge_build.train.start import Start, fine_tuning
from radedge_build.train.ultrasound import Sample, Shown, View, augmented
from radedge_calibration.reference import reference_beside, write_reference
from radedge_calibration.ultrasound import UltrasoundComparator

log = logging.getLogger(__name__)

CHECKPOINT = "radformer.safetensors"
STAGES = ("global", "local", "joint")
_HEADS = ("global_branch.net.fc", "local_branch.fc", "fusion_branch.dense")


def read_start(
    path: Path, name: str | None, heads: int | None, recipe: RadFormerRecipe, rate: float | None
) -> tuple[Start[RadFormer], RadFormerRecipe, dict[str, Any]]:
    """Also gives the recipe with the checkpoint's sizes, and the settings that it was trained with."""
    model, checkpoint = read_radformer(path, name, heads)
    sizes = vars(model.architecture).copy()
    start = Start(model, checkpoint, checkpoint.own_classes(sizes.pop("classes"), Settings.classes))
    settings = {
        key: checkpoint.settle(key, None, getattr(Settings, key), as_text) for key in ("crop", "binarisation")
    }
    recipe = replace(fine_tuning(recipe, rate), bagnet_weights=NONE, **sizes)
    return start, recipe, settings | normalisation_of(checkpoint)


def train_radformer(
    samples: Sequence[Sample],
    splits: Sequence[str],
    recipe: RadFormerRecipe,
    settings: Settings,
    setup: Setup,
    start: Start[RadFormer] | None = None,
) -> dict[str, Any]:
    """Gives the last epoch's measures on ``val``. No epoch is picked by them, so they stay honest."""
    placed, seed = list(zip(samples, splits, strict=True)), setup.seed
    options = _options("radformer", samples, splits, recipe, settings, seed) | (
        start.options if start else {}
    )
    with training_folder(
        setup.output, options, [CHECKPOINT, reference_beside(Path(CHECKPOINT)).name], force=setup.force
    ) as folder:
        if folder.result is None:
            announce(samples, splits, "frames")
            torch.manual_seed(seed)
            training = _Training(recipe, settings, setup.device, start)
            if not folder.resuming:
                training.start()
            folder.begin(_rows(samples, splits))
            train, val = ([sample for sample, split in placed if split == name] for name in ("train", "val"))
            training.run(folder, train, val, seed)
        assert folder.result is not None
        return folder.result


def cross_validate(
    samples: Sequence[Sample],
    count: int,
    recipe: RadFormerRecipe,
    settings: Settings,
    setup: Setup,
    start: Start[RadFormer] | None = None,
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each fold's folder and measures, as it ends."""
    output, seed = setup.output, setup.seed
    plans = {FOLD.format(number): plan for number, plan in enumerate(folds(samples, count, seed), 1)}
    held = [
        next((n for n, plan in plans.items() if plan[row] == "val"), "test") for row in range(len(samples))
    ]
    options = _options("cross-validation", samples, held, recipe, settings, seed) | {"folds": count}
    options |= start.options if start else {}
    earlier = [path.name for path in output.glob(FOLD.format("*")) if (path / RECORD).exists()]
    with training_folder(output, options, [*plans, *earlier], force=setup.force) as folder:
        if not (folder.resuming or start):
            _Training(recipe, settings, setup.device).start()  # Before any fold is discarded.
        folder.begin(_rows(samples, held))
        results = {}
        for name, plan in plans.items():
            own = replace(setup, output=output / name, force=False)
            results[name] = train_radformer(samples, plan, recipe, settings, own, start)
            yield own.output, results[name]
        folder.record(results)


class _Item(NamedTuple):
    shown: Shown
    image: NDArray[np.float32]
    label: int
    lesion: Pixels | None
    """Above 0 inside the lesion's box, in the input. None unless that is known and trained on."""
    roi: Box | None


class _Training:
    def __init__(
        self,
        recipe: RadFormerRecipe,
        settings: Settings,
        device: torch.device,
        given: Start[RadFormer] | None = None,
    ) -> None:
        self.recipe, self.settings, self.device, self.given = recipe, settings, device, given
        self.steps = HostSteps(settings)
        self.normal = next((name for name in settings.classes if name.casefold() == "normal"), None)
        sizes = recipe.resnet, recipe.bagnet, recipe.layers, recipe.hidden
        self.model = RadFormer(Architecture(*sizes, len(settings.classes), recipe.heads))

    def start(self) -> None:
        if self.given:
            self.given.announce(self.settings.classes)
            self.given.load_into(self.model, _HEADS, self.settings.classes)
            return
        start_from(self.model.resnet, self.recipe.imagenet)
        start_from(self.model.local_branch, self.recipe.bagnet_weights)

    def run(self, folder: TrainingFolder, train: Sequence[Sample], val: Sequence[Sample], seed: int) -> None:
        model, recipe = self.model, self.recipe
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        loop = Loop(folder, model, seed)
        for stage, count in zip(STAGES, recipe.epochs, strict=True):
            learning = {"global": model.resnet, "local": model.local_branch, "joint": model}[stage]
            for epoch in loop.epochs(stage, count, self._optimiser(learning)):
                learning.train()  # The rest is frozen whole, with its batch norms' statistics.
                schedule = cosine if recipe.thrifty else stepped
                epoch.fit(
                    train, self._prepare, partial(self._loss, stage), batch=recipe.batch, schedule=schedule
                )
                epoch.figures["val_accuracy"] = self._validate(stage, val)["accuracy"]
        recorded = asdict(self.settings) | {"heads": recipe.heads, "input_size": SIDE}
        metadata = {name: json.dumps(value) for name, value in recorded.items() if value is not None}
        folder.write_weights(
            CHECKPOINT, model.state_dict(), metadata | (self.given.metadata if self.given else {})
        )
        result, checkpoint = self._validate("joint", val), folder.path / CHECKPOINT
        write_reference(
            checkpoint,
            lambda: export(load_radformer(checkpoint)[0], "global"),
            list(zip(train, patients_of(train), strict=True)),
            lambda sample: self._prepare(sample).image,
            UltrasoundComparator.backbone,
        )
        folder.record(result)

    def _optimiser(self, learning: nn.Module) -> torch.optim.Optimizer:
        model, rate = self.model, self.recipe.rate
        model.eval().requires_grad_(False)
        learning.requires_grad_()
        if not self.recipe.thrifty:
            return torch.optim.SGD(learning.parameters(), rate, momentum=0.9, weight_decay=5e-4)
        if self.recipe.imagenet != NONE:  # Early features carry over, and their maps cost the most.
            for name in ("conv1", "bn1", "layer1"):
                model.resnet.get_submodule(name).requires_grad_(False)
        # A branch that has been trained must not be undone by a fusion that is still random.
        shares = (0.35, 2, 1) if learning is model else (1, 6, 0)
        parts = (model.resnet, model.local_branch, model.fusion_branch)
        groups = [{"params": p.parameters(), "lr": rate * s} for p, s in zip(parts, shares, strict=True)]
        return torch.optim.AdamW(groups, weight_decay=0.05)

    def _prepare(self, sample: Sample, random: Generator | None = None) -> _Item:
        view = View(sample.load(), sample.label)
        if random and self.recipe.thrifty:
            view = augmented(sample, self.normal, random)
        image = np.empty((1, 3, SIDE, SIDE), np.float32)
        self.steps.prepare_input([view.shown], image)
        lesion = roi = None
        if random and self.recipe.boxes and view.lesion is not None:
            lesion = np.asarray(cv2.resize(view.lesion, (SIDE, SIDE)), np.uint8)
            roi = _roi_around(lesion, random)
        return _Item(view.shown, image[0], self.settings.classes.index(view.label), lesion, roi)

    def _global_features(self, batch: list[_Item], side: int = SIDE) -> Tensor:
        images = self._tensor(np.stack([item.image for item in batch]))
        if side != SIDE:
            images = functional.interpolate(images, side, mode="bilinear", antialias=True)
        features: Tensor = self.model.resnet(images)
        return features

    def _local_features(self, batch: list[_Item], whole: Tensor | None) -> Tensor:
        """Of the ROIs that the global features ``whole`` give, or else of the items' own."""
        roi, crops = np.zeros((len(batch), 5), np.int32), np.empty((len(batch), 3, SIDE, SIDE), np.float32)
        if whole is None:
            roi[:, :4] = np.array([item.roi for item in batch])
        else:
            heat = np.empty((len(batch), HEAT_SIDE, HEAT_SIDE), np.float32)
            self.steps.find_roi(whole.sum(dim=1).numpy(force=True), heat, roi)
        if self.settings.crop == "paper":
            self.steps.crop_paper([item.shown for item in batch], roi, crops)
        else:
            self.steps.crop_release(np.stack([item.image for item in batch]), roi, crops)
        features: Tensor = self.model.local_branch(self._tensor(crops))
        return features

    def _forward(self, stage: str, batch: list[_Item]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The logits of the heads that a stage trains, with the deciding one last; and further losses."""
        model = self.model
        if stage == "local":
            boxed = all(item.roi for item in batch)  # Then the costly global branch need not run.
            maps = self._local_features(batch, None if boxed else self._global_features(batch))
            return [model.local_branch.fc(maps.mean(dim=(2, 3)))], self._word_loss(maps)
        whole = self._global_features(batch, self.recipe.first_side if stage == "global" else SIDE)
        pooled, losses = whole.mean(dim=(2, 3)), self._box_losses(batch, whole)
        if stage == "global":
            return [model.resnet.fc(pooled)], losses
        maps = self._local_features(batch, whole)
        words = maps.mean(dim=(2, 3))
        heads = [model.resnet.fc(pooled), model.local_branch.fc(words), model.fusion_branch(pooled, words)[0]]
        return heads, losses | self._word_loss(maps)

    def _loss(self, stage: str, batch: list[_Item]) -> dict[str, Tensor]:
        heads, losses = self._forward(stage, batch)
        return {
            "loss": torch.stack([*(self._error(h, batch) for h in heads), *losses.values()]).sum(),
            **losses,
        }

    def _error(self, logits: Tensor, batch: list[_Item]) -> Tensor:
        truth = torch.tensor([item.label for item in batch], device=self.device)
        return functional.cross_entropy(logits, truth, label_smoothing=0.05 if self.recipe.thrifty else 0)

    def _box_losses(self, batch: list[_Item], features: Tensor) -> dict[str, Tensor]:
        """The heat map must be high on the lesion and low elsewhere, and the lesion alone must tell."""
        rows = [row for row, item in enumerate(batch) if item.lesion is not None]
        if not rows:
            return {}
        masks = torch.from_numpy(np.array([batch[row].lesion for row in rows], np.float32)).to(self.device)
        cover = functional.adaptive_avg_pool2d(masks, features.shape[2])
        cover = cover / cover.amax(dim=(1, 2), keepdim=True).clamp(min=1)
        # After batch norm and ReLU, a cell's mean over channels starts near 0.5.
        heat = 6 * (features[rows].mean(dim=1) - 0.6)
        losses = {"heat": 2 * functional.binary_cross_entropy_with_logits(heat, cover, 1 + 2 * cover)}
        area = cover.sum(dim=(1, 2))
        if lesions := [batch[row] for row, own in zip(rows, area, strict=True) if own > 0]:
            inside = (features[rows] * cover[:, None]).sum(dim=(2, 3))[area > 0] / area[area > 0, None]
            # A lesion fills about a quarter of the image, and the head is used to the image's mean.
            losses["lesion"] = self._error(self.model.resnet.fc(inside / 4), lesions) / 2
        return losses

    def _word_loss(self, maps: Tensor) -> dict[str, Tensor]:
        """How alike the words' maps are within an image. Left alone, most would mark the same dark patch."""
        if not self.recipe.thrifty:
            return {}
        cells = maps.flatten(2)
        unit = functional.normalize(cells - cells.mean(dim=2, keepdim=True), dim=2, eps=0.1)
        return {"likeness": 8 * (unit @ unit.transpose(1, 2)).triu(1).square().mean()}

    @torch.no_grad()
    def _validate(self, stage: str, val: Sequence[Sample]) -> dict[str, Any]:
        self.model.eval()
        prepared = batches(val, self._prepare, self.recipe.batch, "validating")
        logits = torch.cat([self._forward(stage, batch)[0][-1] for batch in prepared]).numpy(force=True)
        classes = self.settings.classes
        return measure([classes.index(sample.label) for sample in val], logits, classes).to_dict()

    def _tensor(self, images: Any) -> Tensor:
        return torch.from_numpy(images).to(self.device, memory_format=torch.channels_last)


def _roi_around(lesion: Pixels, random: Generator) -> Box:
    """As loose as the heat map's. With no lesion, that can be anywhere."""
    x, y, width, height = cv2.boundingRect(lesion)
    if not width:
        width, height = random.integers(30, 180, 2).tolist()
        x, y = random.integers(0, (SIDE - width, SIDE - height)).tolist()
    left, top, right, bottom = random.integers(4, 32, 4).tolist()
    return Box(x - left, y - top, x + width + right, y + height + bottom).within((SIDE, SIDE))


def _options(
    model: str,
    samples: Sequence[Sample],
    splits: Sequence[str],
    recipe: RadFormerRecipe,
    settings: Settings,
    seed: int,
) -> dict[str, Any]:
    data = fingerprint(
        (s.path, (s.label, split, *[s.box] * recipe.boxes, *filter(None, [s.of_frame])))
        for s, split in zip(samples, splits, strict=True)
    )
    return {"model": model, "seed": seed, "data": data, **asdict(settings), **asdict(recipe)}


def _rows(samples: Sequence[Sample], splits: Sequence[str]) -> list[dict[str, Any]]:
    return list(
        {
            (s.path, s.of_frame): s.to_row() | {"split": split}
            for s, split in zip(samples, splits, strict=True)
        }.values()
    )
