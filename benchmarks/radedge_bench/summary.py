"""What both benchmarks say about their timings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from radedge_calibration.timing import Laps

OURS = "radedge"


def summary(laps: Mapping[str, Laps[Any]], baseline: str) -> dict[str, Any]:
    times = {name: lap.milliseconds() for name, lap in laps.items()}
    speed_up = times[baseline]["p50"] / times[OURS]["p50"]
    return {"runs": len(laps[OURS].seconds), "milliseconds": times, "speed_up": speed_up}
