"""The front door: from a bundle's path to a model that is ready to run."""

from __future__ import annotations

import os

from radedge.bundle import Bundle
from radedge.radformer.model import RadFormerModel


def load(
    bundle: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    *,
    engine: str = "auto",
    rank: str = "contribution",
    words: int = 10,
    batch: int = 1,
) -> RadFormerModel:
    """Open a bundle, compile it for this machine if need be, and check it against its known answers.

    Args:
        bundle: a folder made by ``radedge build``.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. A GPU that is named never falls back.
        precision: ``auto`` is the fastest variant that passed its gate, else ``fp32``.
        engine: ``auto``, ``tensorrt``, ``torch`` or ``openvino``.
        rank: which ranking ``result.words`` holds; ``result.rankings`` has all three.
        words: how many words each ranking has.
        batch: how many frames ``stream`` runs at once.
    """
    return RadFormerModel(
        Bundle.open(bundle),
        device=device,
        precision=precision,
        engine=engine,
        rank=rank,
        words=words,
        batch=batch,
    )
