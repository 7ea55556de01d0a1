"""ProtoPNet's training (Chen et al., 2019): crops, descent, projection and pruning."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from radedge.core.classes import Classes, check_classes
from radedge.core.contrast import stretch
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Window
from radedge.errors import UsageError
from radedge.evaluation.measures import measure
from radedge.execution.host import resample
from radedge.pipelines.dbt.host_steps import peak_box
from radedge.pipelines.dbt.lesions import square_around
from radedge.pipelines.dbt.settings import LEVELS, SIDE, Settings
from radedge.readers.labels import SPLITS
from radedge.system.files import create
from radedge_build.backbones import ResNet, Shapes
from radedge_build.dbt.classifier import load_protopnet
from radedge_build.dbt.protopnet import ProtoPNet
from radedge_build.train.folder import Setup, TrainingFolder, fingerprint, training_folder, write_table
from radedge_build.train.loop import Loop, batches, cosine
from radedge_build.train.marks import UNLABELLED, Mark, facts_of, from_slices, split_marks
from radedge_build.train.presets import ProtoPNetRecipe, start_from
from radedge_build.train.start import Start

log = logging.getLogger(__name__)

CHECKPOINT, PICTURES = "protopnet.safetensors", "prototypes"

_CLUSTER, _SEPARATION, _L1 = 0.8, 0.08, 1e-4  # Chen's weights of the loss's terms.


# The paper's Table 2 makes this many copies of a crop, each with one change.
_COPIES = {"none": 1, "shift": 2, "rotate": 10, "skew": 10, "shear": 10, "flip": 2, "equalise": 1}
_COPIES |= {"brightness": 1, "contrast": 1}
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32) * (SIDE - 1)


NEIGHBOURS, STRANGERS = 6, 1  # A prototype is pruned if more of its neighbours are of another class.


@dataclass(frozen=True, eq=False)
class Crop:
    pixels: Pixels
    lesion: Mark
    slice: int


def read_start(
    path: Path, name: str | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Start[ProtoPNet]:
    model, owners, checkpoint, *_ = load_protopnet(path, weights=name, mean=mean, std=std)
    weight = model.last_layer.weight
    # A guess at a prototype's class does no harm here, as projection makes it true.
    owners = owners or tuple(weight.argmax(dim=0).tolist())
    return Start(model, checkpoint, checkpoint.own_classes(len(weight), Settings.classes), owners)


def train_protopnet(
    marks: Sequence[Mark],
    recipe: ProtoPNetRecipe,
    names: Classes,
    setup: Setup,
    start: Start[ProtoPNet] | None = None,
) -> dict[str, Any]:
    """Gives the pruned model's measures, on the crops of each split that was held out."""
    for mark in marks:
        if mark.label == UNLABELLED and not mark.finding:
            raise UsageError(
                f"{mark.where}: the lesion has no label. Give each one, in a column named label."
            )
    output, seed, force = setup.output, setup.seed, setup.force
    lesions = [mark for mark in split_marks(marks, seed) if mark.box and mark.label != UNLABELLED]
    if left := sum(mark.label == UNLABELLED for mark in marks):
        log.info("%d findings that were confirmed but given no class are left out.", left)
    try:
        check_classes(names)
    except ValueError as error:
        raise UsageError(f"{marks[0].where}: {error}. Give lesions of each class.") from None
    for name in set(names) - {mark.label for mark in lesions if mark.split == "train"}:
        raise UsageError(f"No lesion of the training split is {name}. Add some, or mend --classes.")
    options = {"model": "protopnet", "seed": seed, "data": fingerprint(facts_of(lesions)), "classes": names}
    options["positive"] = names.positive
    options |= start.options | start.model.normalisation._asdict() if start else {}
    with training_folder(output, options | asdict(recipe), [CHECKPOINT, PICTURES], force=force) as folder:
        if folder.result is None:
            torch.manual_seed(seed)
            training = _Training(recipe, names, crops_of(lesions), start)
            if not (folder.resuming or start):
                assert isinstance(training.net.features, ResNet)
                start_from(training.net.features, recipe.imagenet)
            folder.begin([mark.to_row() for mark in lesions])
            training.to(setup.device).run(Loop(folder, training, seed))
            training.save(folder)
        assert folder.result is not None
        return folder.result


def crops_of(marks: Sequence[Mark]) -> list[Crop]:
    def make(stretched: Pixels, index: int, own: Sequence[Mark]) -> list[Crop]:
        crops = []
        for mark in own:
            if mark.box and index in mark.slices:
                square = stretch(stretched[square_around(mark.box, stretched.shape[:2]).slices])
                crops.append(Crop(resample(square, Window.whole(square.shape[:2], SIDE)), mark, index))
        return crops

    made = from_slices(marks, lambda own: {index for mark in own for index in mark.slices}, make)
    return [crop for crops in made for crop in crops]


def as_input(crops: Sequence[Pixels], device: torch.device) -> Tensor:
    grey = torch.from_numpy(LEVELS[0, np.stack(crops)]).to(device)[:, None]
    return grey.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def augmented(pixels: Pixels, random: Generator) -> Pixels:
    """One of the paper's copies, drawn afresh each epoch."""
    change = random.choice(list(_COPIES), p=np.array([*_COPIES.values()]) / sum(_COPIES.values()))
    middle, corners = (SIDE - 1) / 2, _CORNERS.copy()
    if change == "none":
        return pixels
    if change == "flip":
        return np.flip(pixels, int(random.integers(2)))
    if change == "equalise":
        return np.asarray(cv2.equalizeHist(pixels), np.uint8)
    if change in ("brightness", "contrast"):
        pivot, gains = (0, (0.8, 1.2)) if change == "brightness" else (pixels.mean(), (0.6, 1.5))
        return np.asarray(np.clip(pivot + (pixels - float(pivot)) * random.uniform(*gains), 0, 255), np.uint8)
    if change == "shift":
        corners += SIDE * random.uniform(-0.1, 0.1, 2)
    elif change == "rotate":
        turn = cv2.getRotationMatrix2D((middle, middle), random.uniform(-170, 170), 1)
        corners[:] = corners @ turn[:, :2].T + turn[:, 2]
    elif change == "skew":
        corners[random.integers(4), random.integers(2)] += SIDE * random.uniform(-0.2, 0.2)
    else:
        axis = random.integers(2)
        corners[:, axis] += (corners[:, 1 - axis] - middle) * np.tan(np.radians(random.uniform(-10, 10)))
    move = cv2.getPerspectiveTransform(_CORNERS, corners)
    # Black corners would become prototypes.
    return np.asarray(
        cv2.warpPerspective(pixels, move, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT), np.uint8
    )


@torch.no_grad()
def least_distances(model: ProtoPNet, crops: Sequence[Crop], batch: int) -> Tensor:
    """Crops×prototypes, on the CPU."""
    model.eval()
    device = model.prototype_vectors.device
    parts = batches(crops, lambda crop: crop.pixels, batch, "measuring")
    return torch.cat([model.distances(as_input(part, device)).amin(dim=(2, 3)) for part in parts]).cpu()


@torch.no_grad()
def project(model: ProtoPNet, owners: Sequence[str], crops: Sequence[Crop], distances: Tensor) -> list[int]:
    """Makes each prototype the nearest patch of its class, and gives the crop that it came from.

    While there are lesions enough, no two take the same: twins would explain everything twice.
    """
    model.eval()
    sources: dict[int, int] = {}
    for number in distances.amin(dim=0).argsort(stable=True).tolist():
        own = [i for i in _nearest(crops, distances[:, number]) if crops[i].lesion.label == owners[number]]
        taken = [crops[index].lesion for index in sources.values()]
        sources[number] = source = min(own, key=lambda index: taken.count(crops[index].lesion))
        prototype = model.prototype_vectors[number]
        patches = model.patches(as_input([crops[source].pixels], prototype.device))[0].flatten(1)
        nearest = (patches - prototype[:, 0]).square().sum(dim=0).argmin()
        prototype[:, 0, 0] = patches[:, nearest]
    return [sources[number] for number in range(len(owners))]


def worth_keeping(owners: Sequence[str], crops: Sequence[Crop], distances: Tensor) -> list[bool]:
    """A class keeps its purest prototype in any case, or nothing could speak for it."""
    strangers = [
        sum(crops[index].lesion.label != owner for index in _nearest(crops, column)[:NEIGHBOURS])
        for owner, column in zip(owners, distances.T, strict=True)
    ]
    order = sorted(range(len(owners)), key=strangers.__getitem__)
    purest = {owners[number]: number for number in reversed(order)}
    return [count <= STRANGERS or number in purest.values() for number, count in enumerate(strangers)]


@torch.no_grad()
def save_pictures(
    folder: Path, model: ProtoPNet, owners: Sequence[int], crops: Sequence[Crop], sources: Sequence[int]
) -> None:
    """Named as the authors' code names them."""
    rows = []
    for number, (owner, source) in enumerate(zip(owners, sources, strict=True)):
        pixels = crops[source].pixels
        maps = model(as_input([pixels], model.prototype_vectors.device))["similarity_maps"]
        box = Box(*map(int, peak_box(maps[0, number].numpy(force=True))))
        rows.append((source, box.y0, box.y1, box.x0, box.x1, owner))
        for name, picture in (("img-original", pixels), ("img", pixels[box.slices])):
            with create(folder / f"prototype-{name}{number}.png") as file:
                Image.fromarray(picture).save(file, "PNG")
    with create(folder / "bb.npy") as file:
        np.save(file, np.array(rows, np.int64))


class _Training(nn.Module):
    """A module, so that where each prototype came from is saved with the weights."""

    identity: Tensor
    """Prototypes×classes. A pruned prototype's row is empty."""
    sources: Tensor
    balance: Tensor

    def __init__(
        self,
        recipe: ProtoPNetRecipe,
        classes: Classes,
        crops: Sequence[Crop],
        start: Start[ProtoPNet] | None = None,
    ) -> None:
        super().__init__()
        self.recipe, self.classes, self.start = recipe, classes, start
        self.crops = {name: [c for c in crops if c.lesion.split == name] for name in SPLITS}
        rows, own = (start.rows(classes), start.prototype_classes) if start else ({}, ())
        # By class, the checkpoint's prototypes. New ones make up the recipe's number.
        kept = [[n for n, owner in enumerate(own) if owner == rows.get(row)] for row in range(len(classes))]
        counts = [max(len(each), recipe.prototypes) for each in kept]
        self.owners = [name for name, count in zip(classes, counts, strict=True) for _ in range(count)]
        self.register_buffer(
            "identity", torch.eye(len(classes)).repeat_interleave(torch.tensor(counts), dim=0)
        )
        self.register_buffer("sources", torch.zeros(len(self.owners), dtype=torch.long))
        self.register_buffer("balance", 1 / self._truth(self.crops["train"]).bincount())

        shapes = {key: x.shape for key, x in start.model.state_dict().items()} if start else _shapes(recipe)
        self.net = ProtoPNet(
            {**shapes, "prototype_vectors": [len(self.owners)], "last_layer.weight": [len(classes)]}
        )
        with torch.no_grad():
            self.net.prototype_vectors.uniform_()
            self.net.last_layer.weight.copy_(1.5 * self.identity.T - 0.5)
        if start:
            start.announce(classes)
            self._take(
                start,
                {sum(counts[:row]) + n: old for row, each in enumerate(kept) for n, old in enumerate(each)},
            )

    def run(self, loop: Loop) -> None:
        warm_up, joint, _ = self.recipe.epochs
        train, batch = self.crops["train"], self.recipe.batch
        self._descend(loop, "warm-up", warm_up, 0)
        for done in range(0, joint, self.recipe.push_every):
            self._descend(
                loop, "joint", min(self.recipe.push_every, joint - done), self.recipe.backbone_share
            )
            for epoch in loop.epochs("projection", 1):
                sources = project(self.net, self.owners, train, least_distances(self.net, train, batch))
                self.sources.copy_(torch.tensor(sources))
                epoch.figures = self._tune_last_layer(least_distances(self.net, train, batch))
        for epoch in loop.epochs("pruning", 1):
            distances = least_distances(self.net, train, batch)
            self.identity *= self.identity.new_tensor(worth_keeping(self.owners, train, distances))[:, None]
            epoch.figures = {"prototypes": self.identity.sum().item(), **self._tune_last_layer(distances)}

    def save(self, folder: TrainingFolder) -> None:
        result = {name: self._judge(name) for name in ("val", "test") if self.crops[name]}
        kept, state = self.identity.any(dim=1), self.net.state_dict()
        state["prototype_vectors"] = state["prototype_vectors"][kept]
        state["last_layer.weight"] = state["last_layer.weight"][:, kept]
        pruned = ProtoPNet.from_tensors(state, self.net.activation, self.net.epsilon)
        pruned.normalisation = self.net.normalisation
        owners, sources = self.identity[kept].argmax(dim=1).tolist(), self.sources[kept].tolist()
        save_pictures(folder.path / PICTURES, pruned, owners, self.crops["train"], sources)
        origins = [self.crops["train"][source] for source in sources]
        write_table(
            folder.path / PICTURES / "sources.csv",
            [{"prototype": n, **c.lesion.to_row(), "slice": c.slice} for n, c in enumerate(origins)],
        )
        recorded = {"classes": json.dumps(self.classes), "crop_clahe": "false", "input_size": str(SIDE)}
        facts = {
            "prototype_activation_function": pruned.activation,
            "epsilon": pruned.epsilon,
            "positive": self.classes.positive,
        }
        recorded |= {
            key: json.dumps(value) for key, value in (facts | pruned.normalisation._asdict()).items()
        }
        recorded |= self.start.metadata if self.start else {}
        folder.write_weights(CHECKPOINT, state | {"prototype_class_identity": self.identity[kept]}, recorded)
        folder.record(result)

    @torch.no_grad()
    def _take(self, start: Start[ProtoPNet], places: Mapping[int, int]) -> None:
        """``places`` has, for each prototype that is the checkpoint's, its number there."""
        net, given, new, old = self.net, start.model, list(places), list(places.values())
        net.activation, net.epsilon, net.normalisation = given.activation, given.epsilon, given.normalisation
        net.features.load_state_dict(given.features.state_dict())
        net.add_on_layers.load_state_dict(given.add_on_layers.state_dict())
        net.prototype_vectors[new] = given.prototype_vectors[old]
        for row, earlier in start.rows(self.classes).items():
            net.last_layer.weight[row, new] = given.last_layer.weight[earlier, old]

    def _descend(self, loop: Loop, stage: str, epochs: int, backbone_share: float) -> None:
        net, rate = self.net, self.recipe.rate
        net.features.requires_grad_(backbone_share > 0)
        net.last_layer.requires_grad_(False)
        groups: list[dict[str, Any]] = [
            {"params": net.features.parameters(), "lr": rate * backbone_share},
            {"params": net.add_on_layers.parameters()},
            {"params": [net.prototype_vectors], "weight_decay": 0},
        ]

        def prepare(crop: Crop, random: Generator) -> tuple[Pixels, Crop]:
            return augmented(crop.pixels, random), crop

        for epoch in loop.epochs(stage, epochs, torch.optim.AdamW(groups, rate)):
            net.train()
            epoch.fit(self.crops["train"], prepare, self._losses, batch=self.recipe.batch, schedule=cosine)
            epoch.figures |= self._validate()

    def _losses(self, batch: list[tuple[Pixels, Crop]]) -> dict[str, Tensor]:
        net, truth = self.net, self._truth([crop for _, crop in batch])
        images = as_input([pixels for pixels, _ in batch], truth.device)
        distances = net.distances(images, self.recipe.dropout).amin(dim=(2, 3))
        own = self.identity.T[truth].bool()
        entropy = functional.cross_entropy(net.last_layer(net.similarity(distances)), truth, self.balance)
        cluster = distances.masked_fill(~own, torch.inf).amin(dim=1).mean()
        separation = distances.masked_fill(own, torch.inf).amin(dim=1).mean()
        loss = entropy + _CLUSTER * cluster - _SEPARATION * separation
        return {"loss": loss, "cluster": cluster, "separation": separation}

    def _tune_last_layer(self, distances: Tensor) -> dict[str, float]:
        """All else is fixed, so the similarities are worked out once."""
        weight, kept = self.net.last_layer.weight.requires_grad_(), self.identity.any(dim=1)
        similarities = self.net.similarity(distances.to(weight.device))
        truth = self._truth(self.crops["train"])
        optimiser = torch.optim.Adam([weight], self.recipe.rate / 3)
        for _ in range(self.recipe.epochs[2]):
            for rows in torch.split(torch.randperm(len(truth)), self.recipe.batch):
                loss = functional.cross_entropy(
                    similarities[rows] @ (weight * kept).T, truth[rows], self.balance
                )
                optimiser.zero_grad()
                torch.autograd.backward(loss + _L1 * (weight * (1 - self.identity.T)).abs().sum())
                optimiser.step()
        weight.data *= kept
        return self._validate()

    def _validate(self) -> dict[str, float]:
        return {"val_accuracy": self._judge("val")["accuracy"]} if self.crops["val"] else {}

    @torch.no_grad()
    def _judge(self, split: str) -> dict[str, Any]:
        net, crops = self.net, self.crops[split]
        logits = (
            net.similarity(least_distances(net, crops, self.recipe.batch)) @ net.last_layer.weight.T.cpu()
        )
        return measure(self._truth(crops).tolist(), logits.numpy(), self.classes).to_dict()

    def _truth(self, crops: Sequence[Crop]) -> Tensor:
        return torch.tensor([self.classes.index(c.lesion.label) for c in crops], device=self.identity.device)


def _shapes(recipe: ProtoPNetRecipe) -> Shapes:
    shapes: dict[str, Sequence[int]] = {
        f"features.{key}": x.shape for key, x in ResNet(recipe.resnet, 0).state_dict().items()
    }
    for number, width in enumerate(recipe.add_ons):  # Numbered as Berti's, with ReLU and dropout between.
        shapes[f"add_on_layers.{4 * number}.weight"] = width, 0, 1, 1
        shapes[f"add_on_layers.{4 * number + 1}.running_mean"] = [width]
    return shapes


def _nearest(crops: Sequence[Crop], distances: Tensor) -> list[int]:
    best: dict[Mark, int] = {}
    for index in distances.argsort(stable=True).tolist():
        best.setdefault(crops[index].lesion, index)
    return list(best.values())
