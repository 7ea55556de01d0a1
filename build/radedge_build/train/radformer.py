"""RadFormer's staged training (Basu et al., section 4.2), through the runtime's own image steps."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from radedge.evaluation.measures import measure
from radedge.pipelines.radformer.host_steps import HostSteps
from radedge.pipelines.radformer.settings import HEAT_SIDE, SIDE, Settings
from radedge_build.radformer.architecture import Architecture
from radedge_build.radformer.model import RadFormer
from radedge_build.train.folder import FOLD, RECORD, TrainingFolder, fingerprint, training_folder
from radedge_build.train.imagenet import NONE, start_from
from radedge_build.train.loop import Loop, batches, cosine, stepped
from radedge_build.train.machine import Setup
from radedge_build.train.presets import RadFormerRecipe
from radedge_build.train.splits import announce, folds
from radedge_build.train.ultrasound import Sample, Shown, augmented

log = logging.getLogger(__name__)

CHECKPOINT = "radformer.safetensors"
STAGES = ("global", "local", "joint")


def train_radformer(
    samples: Sequence[Sample],
    splits: Sequence[str],
    recipe: RadFormerRecipe,
    settings: Settings,
    setup: Setup,
) -> dict[str, Any]:
    """Gives the last epoch's measures on ``val``. No epoch is picked by them, so they stay honest."""
    placed, seed = list(zip(samples, splits, strict=True)), setup.seed
    options = _options("radformer", samples, splits, recipe, settings, seed)
    with training_folder(setup.output, options, [CHECKPOINT], force=setup.force) as folder:
        if folder.result is None:
            announce(samples, splits, "frames")
            torch.manual_seed(seed)
            training = _Training(recipe, settings, setup.device)
            if not folder.resuming:
                training.start()
            folder.begin(_rows(samples, splits))
            train, val = ([sample for sample, split in placed if split == name] for name in ("train", "val"))
            training.run(folder, train, val, seed)
        assert folder.result is not None
        return folder.result


def cross_validate(
    samples: Sequence[Sample], count: int, recipe: RadFormerRecipe, settings: Settings, setup: Setup
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each fold's folder and measures, as it ends."""
    output, seed = setup.output, setup.seed
    plans = {FOLD.format(number): plan for number, plan in enumerate(folds(samples, count, seed), 1)}
    held = [
        next((n for n, plan in plans.items() if plan[row] == "val"), "test") for row in range(len(samples))
    ]
    options = _options("cross-validation", samples, held, recipe, settings, seed) | {"folds": count}
    earlier = [path.name for path in output.glob(FOLD.format("*")) if (path / RECORD).exists()]
    with training_folder(output, options, [*plans, *earlier], force=setup.force) as folder:
        if not folder.resuming:
            _Training(recipe, settings, setup.device).start()  # Before any fold is discarded.
        folder.begin(_rows(samples, held))
        results = {}
        for name, plan in plans.items():
            own = replace(setup, output=output / name, force=False)
            results[name] = train_radformer(samples, plan, recipe, settings, own)
            yield own.output, results[name]
        folder.record(results)


class _Training:
    def __init__(self, recipe: RadFormerRecipe, settings: Settings, device: torch.device) -> None:
        self.recipe, self.settings, self.device = recipe, settings, device
        self.steps = HostSteps(settings)
        sizes = recipe.resnet, recipe.bagnet, recipe.layers, recipe.hidden
        self.model = RadFormer(Architecture(*sizes, len(settings.classes), recipe.heads))

    def start(self) -> None:
        start_from(self.model.resnet, self.recipe.imagenet)
        start_from(self.model.local_branch, self.recipe.bagnet_weights)
        if self.recipe.bagnet_weights == NONE and not self.recipe.thrifty:
            log.warning("BagNet starts from random weights; the paper's has ImageNet's. See --bagnet.")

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
        recorded = {"classes": json.dumps(self.settings.classes), "heads": str(recipe.heads)}
        recorded |= {"crop": self.settings.crop, "binarisation": self.settings.binarisation}
        folder.write_weights(CHECKPOINT, model.state_dict(), recorded)
        folder.record(self._validate("joint", val))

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
        shares = (0.1, 0.5, 1) if learning is model else (1, 3, 0)
        parts = (model.resnet, model.local_branch, model.fusion_branch)
        groups = [{"params": p.parameters(), "lr": rate * s} for p, s in zip(parts, shares, strict=True)]
        return torch.optim.AdamW(groups, weight_decay=0.05)

    def _prepare(self, sample: Sample, random: Generator | None = None) -> tuple[Shown, Any, int]:
        shown = augmented(sample.load(), random) if random and self.recipe.thrifty else sample.load()
        image = np.empty((1, 3, SIDE, SIDE), np.float32)
        self.steps.prepare_input([shown], image)
        return shown, image[0], self.settings.classes.index(sample.label)

    def _logits(self, stage: str, batch: list[tuple[Shown, Any, int]]) -> list[Tensor]:
        """Of the heads that a stage trains, with the deciding one last."""
        model, images = self.model, np.stack([image for _, image, _ in batch])
        whole = model.global_stage(self._tensor(images))
        pooled = whole["global_pooled"]
        if stage == "global":
            return [model.resnet.fc(pooled)]
        roi, crops = np.empty((len(batch), 5), np.int32), np.empty_like(images)
        heat = np.empty((len(batch), HEAT_SIDE, HEAT_SIDE), np.float32)
        self.steps.find_roi(whole["channel_sum"].numpy(force=True), heat, roi)
        self.steps.crop_paper([shown for shown, _, _ in batch], roi, crops)
        words = model.local_stage(self._tensor(crops))["local_pooled"]
        if stage == "local":
            return [model.local_branch.fc(words)]
        return [model.resnet.fc(pooled), model.local_branch.fc(words), model.fusion_branch(pooled, words)[0]]

    def _loss(self, stage: str, batch: list[tuple[Shown, Any, int]]) -> dict[str, Tensor]:
        truth = torch.tensor([label for _, _, label in batch], device=self.device)
        losses = [functional.cross_entropy(logits, truth) for logits in self._logits(stage, batch)]
        return {"loss": torch.stack(losses).sum()}

    @torch.no_grad()
    def _validate(self, stage: str, val: Sequence[Sample]) -> dict[str, Any]:
        self.model.eval()
        prepared = batches(val, self._prepare, self.recipe.batch, "validating")
        logits = torch.cat([self._logits(stage, batch)[-1] for batch in prepared]).numpy(force=True)
        classes = self.settings.classes
        return measure([classes.index(sample.label) for sample in val], logits, classes).to_dict()

    def _tensor(self, images: Any) -> Tensor:
        return torch.from_numpy(images).to(self.device, memory_format=torch.channels_last)


def _options(
    model: str,
    samples: Sequence[Sample],
    splits: Sequence[str],
    recipe: RadFormerRecipe,
    settings: Settings,
    seed: int,
) -> dict[str, Any]:
    data = fingerprint((s.path, (s.label, split)) for s, split in zip(samples, splits, strict=True))
    return {"model": model, "seed": seed, "data": data, **asdict(settings), **asdict(recipe)}


def _rows(samples: Sequence[Sample], splits: Sequence[str]) -> list[dict[str, Any]]:
    return list(
        {s.path: s.to_row() | {"split": split} for s, split in zip(samples, splits, strict=True)}.values()
    )
