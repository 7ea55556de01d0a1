"""One verdict for a clip, from its frames over time.

Among hundreds of frames of a benign lesion, a few look malignant by chance. So the worst frame does not
decide. A class counts if most of the clip shows it, or if a third of a second shows it clearly.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from radedge.core.classes import decision_logits, decision_of, gravities
from radedge.core.geometry import Box
from radedge.core.results import Classification, Line, Unanswered

UNLIKE = (
    "the scan is unlike the images that the model was made from, so it may be of another organ, scanner or "
    "mode. If it is what the model is for, widen the bundle with `radedge reference`."
)

_GLIMPSE = 1 / 3  # Seconds.
_CLEAR = 0.5  # Most frames of a glimpse must pass a class's threshold by these log odds.


def shown_panes(result: Classification | Unanswered) -> tuple[Box, ...]:
    """No clip's results are held in memory, so the deciding frame runs again, on the panes that it had."""
    return (result.displayed or result).panes if isinstance(result, Classification) else ()


def decide(lines: Sequence[Line], classes: Sequence[str]) -> int | Line:
    """The place of the frame whose verdict is the file's, or else the one line of a file that gets none."""
    places = [place for place, line in enumerate(lines) if line["status"] == "ok"]
    if not places:
        return _no_verdict(lines)
    if len(lines) == 1:
        return 0
    answered = [lines[place] for place in places]
    logits = np.array([line["logits"]["fusion"] for line in answered], np.float64)
    gravity, glimpse = np.array(gravities(classes)), _frames_in_a_glimpse(answered)
    levels = gravity[decision_logits(logits, classes).argmax(axis=1)]
    if glimpse is None or answered[0].get("as_published"):
        # Frames with no times may be unrelated pictures, so the gravest decides.
        odds = odds_of(logits, gravity == gravity.max())
        frame = int(np.lexsort((-odds, -levels))[0])
    else:
        decision = decision_of(classes)
        frame = _over_time(logits, levels, gravity, glimpse, (decision and decision.threshold) or 0.0)

    # Frames with no tissue hide nothing, but those that are unlike the bundle's own could hide a lesion.
    unlike = [line.get("reason", "").endswith(UNLIKE) for line in lines]
    longest = max((len(list(run)) for own, run in groupby(unlike) if own), default=0)
    mild = levels[frame] < gravity.max()
    declined = sum(line["status"] == "declined" for line in lines)
    too_few = declined > len(places) and len(places) < (glimpse or 2)
    if too_few or sum(unlike) > len(places) or (mild and longest >= (glimpse or 1)):
        return _no_verdict(lines)
    return places[frame]


def lead_in_a_glimpse(logits: NDArray[np.float32], classes: Sequence[str]) -> float:
    """How far a frame's log odds are from where it would begin or cease to show a class clearly."""
    gravity, decision, row = np.array(gravities(classes)), decision_of(classes), logits[None].astype(float)
    odds = np.concatenate([odds_of(row, gravity >= level) for level in np.unique(gravity)[1:]])
    odds[-1] -= (decision and decision.threshold) or 0.0
    return float(np.abs(odds - _CLEAR).min())


def tipping_point(answered: Sequence[Line], classes: Sequence[str]) -> float:
    """The highest threshold, in the model's log odds, at which ``decide`` would call the positive class."""
    logits, gravity = np.array([line["logits"]["fusion"] for line in answered]), np.array(gravities(classes))
    odds = np.maximum(
        odds_of(logits, gravity == gravity.max()), [line.get("peak", -np.inf) for line in answered]
    )
    if (glimpse := _frames_in_a_glimpse(answered)) is None or answered[0].get("as_published"):
        return float(odds.max())
    return float(max(np.sort(odds)[len(odds) // 2], _reached(odds, glimpse).max() - _CLEAR))


def _no_verdict(lines: Sequence[Line]) -> Line:
    counts, source = Counter(line["status"] for line in lines), lines[0]["source"]
    if len(lines) == 1:  # A blank frame among others is skipped, but a file with nothing else has failed.
        return lines[0] | ({"status": "failed"} if counts["skipped"] else {})
    if counts["declined"] and not counts["failed"]:
        reasons = Counter(line["reason"] for line in lines if line["status"] == "declined")
        reason, count = reasons.most_common(1)[0]
        reason = f"{source}: in {count} of {len(lines)} frames, {reason.removeprefix(f'{source}: ')}"
        return Unanswered(source, None, "declined", reason).to_dict()
    blank = f"{source}: all {len(lines)} frames are blank, so it gets no verdict. Check the export."
    reason = next((line["reason"] for line in lines if line["status"] == "failed"), blank)
    return Unanswered.failure(source, reason).to_dict()


def _frames_in_a_glimpse(lines: Sequence[Line]) -> int | None:
    """None if the frames have no times."""
    if len(lines) < 2 or not all("time" in line for line in lines):
        return None
    intervals = np.diff([line["time"] for line in lines]) / np.diff([line["frame"] for line in lines]).clip(1)
    return max(int(_GLIMPSE / max(float(np.median(intervals)), 1e-3) + 0.01), 1)


def _over_time(
    logits: NDArray[np.float64],
    levels: NDArray[np.int64],
    gravity: NDArray[np.int64],
    glimpse: int,
    threshold: float,
) -> int:
    """A typical frame of the gravest class that lasts. ``threshold`` is that of the positive class."""
    mildest, *graver = np.unique(gravity).tolist()
    for level in reversed(graver):
        odds = odds_of(logits, gravity >= level) - threshold * (level == graver[-1])
        if np.mean(levels >= level) >= 0.5:
            return _typical(np.flatnonzero(levels == level), odds)
        reached = _reached(odds, glimpse)
        frames = reached.argmax() + np.arange(min(glimpse, len(odds)))
        if reached.max() >= _CLEAR and (levels[frames] >= level).any():
            own = frames[levels[frames] == level]
            return _typical(own if len(own) else frames[levels[frames] > level], odds)
    return _typical(np.flatnonzero(levels == mildest), odds)


def _reached(odds: NDArray[np.float64], glimpse: int) -> NDArray[np.float64]:
    """For each glimpse, the log odds that two thirds of its frames reach."""
    glimpse = min(glimpse, len(odds))
    return np.sort(sliding_window_view(odds, glimpse))[:, glimpse // 3]


def _typical(frames: NDArray[np.intp], odds: NDArray[np.float64]) -> int:
    return int(frames[odds[frames].argsort(kind="stable")[len(frames) // 2]])


def odds_of(logits: NDArray[np.float64], counted: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The log odds of some classes against the rest, for each frame."""
    own, others = (np.logaddexp.reduce(logits[:, part], axis=1) for part in (counted, ~counted))
    return np.asarray(own - others)
