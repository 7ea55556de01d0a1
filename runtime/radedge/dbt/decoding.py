"""A volume's slices, decoded on all cores ahead of the detectors."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np

from radedge.running.feed import feed
from radedge.volumes import DECODERS, Stored, Volume, usable_cores


def on_cpu(volume: Volume, indices: Sequence[int]) -> Generator[tuple[int, Stored], None, None]:
    slices = [volume[index] for index in indices]
    return feed(slices, lambda item, _: (item.index, np.asarray(item)), ahead=min(usable_cores(), DECODERS))
