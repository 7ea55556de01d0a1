"""The FROC curve of the DBTex challenge."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from radedge.evaluation.dbtex import Floats, Volume
from radedge.evaluation.matching import nearest_hits
from radedge.evaluation.results import Curve


def froc(
    predictions: Mapping[Volume, Floats], boxes: Mapping[Volume, Floats], volumes: Collection[Volume]
) -> Curve:
    """Over ``volumes``, which must include all those with boxes."""
    hit_scores: list[float] = []
    false_scores: list[float] = []
    best_scores: list[float] = []  # One for each box that is hit: its other hits count for nothing.
    for volume in predictions.keys() & volumes:
        scores = predictions[volume][:, -1]
        if volume not in boxes:
            false_scores += scores.tolist()
            continue
        hits = nearest_hits(predictions[volume], boxes[volume])
        hit_scores += scores[hits >= 0].tolist()
        false_scores += scores[hits < 0].tolist()
        best_scores += [scores[hits == box].max() for box in set(hits.tolist()) - {-1}]
    thresholds = np.array([np.inf, *sorted(set(hit_scores), reverse=True), -np.inf])
    return Curve(
        thresholds=thresholds,
        false_positives=_count_kept(false_scores, thresholds) / len(volumes),
        sensitivity=_count_kept(best_scores, thresholds) / sum(map(len, boxes.values())),
        volumes=len(volumes),
    )


def _count_kept(scores: list[float], thresholds: Floats) -> Floats:
    return (len(scores) - np.searchsorted(np.sort(scores), thresholds)).astype(np.float64)
