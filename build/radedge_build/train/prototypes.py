"""What is done to prototypes between epochs: projection, pruning, and saving their pictures.

Slices of one lesion are nearly copies, so wherever patches compete, a lesion enters only its best.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from radedge.core.geometry import Box
from radedge.pipelines.dbt.host_steps import peak_box
from radedge.system.files import create
from radedge_build.dbt.protopnet import ProtoPNet
from radedge_build.train.crops import Crop, as_input
from radedge_build.train.loop import batches
from radedge_build.train.marks import Mark

NEIGHBOURS, STRANGERS = 6, 1  # A prototype is pruned if more of its neighbours are of another class.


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


def _nearest(crops: Sequence[Crop], distances: Tensor) -> list[int]:
    best: dict[Mark, int] = {}
    for index in distances.argsort(stable=True).tolist():
        best.setdefault(crops[index].lesion, index)
    return list(best.values())
