"""One verdict for a clip, from its frames over time.

Among hundreds of frames of a benign lesion, a few look malignant by chance. So the worst frame does not
decide. A class counts if most of the clip shows it, or if a third of a second shows it clearly.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from radedge.core.geometry import Box
from radedge.core.results import Classification, Line, Unanswered, gravities

_GLIMPSE = 1 / 3  # Seconds.
_CLEAR = 1.0  # The log odds that most frames of a glimpse must reach.


def shown_panes(result: Classification | Unanswered) -> tuple[Box, ...]:
    """No clip's results are held in memory, so the deciding frame runs again, on the panes that it had."""
    return (result.displayed or result).panes if isinstance(result, Classification) else ()


def refusal_of(lines: Sequence[Line]) -> Line | None:
    """The one line of a file that gets no verdict. A few frames that pass cannot speak for a whole clip."""
    counts, source = Counter(line["status"] for line in lines), lines[0]["source"]
    if counts["declined"] > counts["ok"] and not counts["failed"] and len(lines) > 1:
        reasons = Counter(line["reason"] for line in lines if line["status"] == "declined")
        cause = reasons.most_common(1)[0][0].removeprefix(f"{source}: ")
        reason = f"{source}: in {counts['declined']} of {len(lines)} frames, {cause}"
        return Unanswered(source, None, "declined", reason).to_dict()
    if counts["ok"] >= max(counts["declined"], 1):
        return None
    if len(lines) == 1:  # A blank frame among others is skipped, but a file with nothing else has failed.
        return lines[0] | ({"status": "failed"} if counts["skipped"] else {})
    blank = f"{source}: all {len(lines)} frames are blank, so it gets no verdict. Check the export."
    reason = next((line["reason"] for line in lines if line["status"] == "failed"), blank)
    return Unanswered.failure(source, reason).to_dict()


def deciding_frame(lines: Sequence[Line], classes: Sequence[str]) -> int:
    """Among the lines of a file that was not refused, the place of the frame whose verdict is the file's.

    Frames with no times may be unrelated pictures, so the gravest of them decides, as it does when
    the input was prepared as published.
    """
    places = [place for place, line in enumerate(lines) if line["status"] == "ok"]
    lines = [lines[place] for place in places]
    logits = np.array([line["logits"]["fusion"] for line in lines], np.float64)
    gravity, times = np.array(gravities(classes)), [line.get("time") for line in lines]
    levels = gravity[logits.argmax(axis=1)]
    timed = len(lines) > 1 and None not in times and not lines[0].get("as_published")
    for level in sorted(set(levels.tolist()), reverse=True):
        # The log odds of a class at least this grave. At the lowest level, of any graver one.
        odds = _odds(logits, gravity >= max(level, np.unique(gravity)[1]))
        if not timed:
            return places[int(np.where(levels == level, odds, -np.inf).argmax())]
        if level == levels.min() or np.mean(levels >= level) >= 0.5:
            own = np.flatnonzero(levels == level)
            return places[own[odds[own].argsort(kind="stable")[len(own) // 2]]]
        frame = _clearest_glimpse(odds, np.array(times, np.float64))
        if odds[frame] >= _CLEAR and levels[frame] == level:
            return places[frame]
    raise AssertionError("the lowest level always decides")


def _odds(logits: NDArray[np.float64], counted: NDArray[np.bool_]) -> NDArray[np.float64]:
    own, others = (np.logaddexp.reduce(logits[:, part], axis=1) for part in (counted, ~counted))
    return np.asarray(own - others)


def _clearest_glimpse(odds: NDArray[np.float64], times: NDArray[np.float64]) -> int:
    """In the glimpse whose frames agree best, the frame that two thirds of them reach."""
    interval = max(float(np.median(np.diff(times))), 1e-3)
    count = min(max(int(_GLIMPSE / interval + 0.01), 1), len(odds))
    glimpses = sliding_window_view(odds, count)
    ranked = glimpses.argpartition(count // 3, axis=1)[:, count // 3] + np.arange(len(glimpses))
    return int(ranked[odds[ranked].argmax()])
