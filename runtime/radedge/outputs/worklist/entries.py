"""Boils result lines down to what the page shows: one entry, of bounded size, for each input."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any
from urllib.parse import quote

import numpy as np

from radedge.core.results import class_index, suspicion

Line = Mapping[str, Any]
Entry = dict[str, Any]

FINDINGS, PROTOTYPES, WORDS, FAULTS, NOTES = 10, 3, 10, 3, 10  # The most that are kept of each.
_NO_FINDINGS = (0, -1e300)  # Below any finding's rank. JSON has no infinity.


def entries(lines: Iterable[Line], classes: Sequence[str], *, screening: bool) -> Iterator[Entry]:
    """Empty values are left out."""
    if screening:
        made = (_volume(line, classes) if line["status"] == "ok" else _unanswered(line) for line in lines)
    else:
        made = (_file(frames, classes) for _, frames in groupby(lines, lambda line: line["source"]))
    for entry in made:
        yield {key: value for key, value in entry.items() if value not in (None, "", [])}


def gravity(classes: Sequence[str]) -> list[tuple[str, int]]:
    """By class: 2 if suspicion counts it, 0 if it is normal, and else 1."""
    normal, certain = class_index(classes, "normal"), 100 * np.eye(len(classes))
    return [
        (name, 2 if suspicion(certain[index], classes) > 0 else int(index != normal))
        for index, name in enumerate(classes)
    ]


def _volume(line: Line, classes: Sequence[str]) -> Entry:
    findings, pictures = line["findings"], line.get("pictures", ())
    ranks = [_rank(finding["logits"], classes, finding["score"]) for finding in findings]
    order = sorted(range(len(findings)), key=ranks.__getitem__, reverse=True)
    strided = line.get("stride", 1) > 1
    return {
        **_names(line),
        "rank": max(ranks, default=_NO_FINDINGS),
        "labels": list(Counter(findings[index]["label"] for index in order).items()),
        "findings": [
            _finding(findings[index], ranks[index][0], pictures[index] if index < len(pictures) else None)
            for index in order[:FINDINGS]
        ],
        "slices": line["slices"],
        "stride": line["stride"] if strided else None,
        "searched": line.get("searched") if strided else None,
        "region": line.get("region"),
        "truncated": line.get("truncated") or None,
        "notes": list(line.get("notes", ()))[:NOTES],
    }


def _finding(finding: Line, suspicious: float, picture: str | None) -> list[Any]:
    """A list, since keys would double the page. ``findingCard`` in page.js names the items."""
    prototypes = [
        [each["id"], each["class"], round(each["similarity"], 3), round(each["weight"], 3)]
        for each in finding["prototypes"][:PROTOTYPES]
    ]
    label, place = finding["label"], (finding["slice"], finding["slice_range"], finding["box"])
    numbers = (round(value, 4) for value in (finding["probabilities"][label], finding["score"], suspicious))
    return [label, *numbers, *place, prototypes, _url(picture)]


def _file(lines: Iterable[Line], classes: Sequence[str]) -> Entry:
    """An ultrasound image or cine."""
    best: Line | None = None
    best_odds = -math.inf
    labels: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    faults: dict[str, list[Line]] = {"failed": [], "skipped": []}
    notes: dict[str, None] = {}
    for line in lines:
        if (status := line["status"]) != "ok":
            lost[status] += "frame" in line
            if len(faults[status]) < FAULTS or "frame" not in line:  # The whole file's fault comes last.
                faults[status].append(line)
            continue
        labels[line["label"]] += 1
        if len(notes) < NOTES:
            notes |= dict.fromkeys(line.get("notes", ()))
        if (odds := suspicion(line["logits"]["fusion"], classes)) > best_odds or best is None:
            best, best_odds = line, odds
    kept = faults["failed"] + faults["skipped"]
    if best is None:
        return _unanswered(kept[0])
    return {
        **_names(best),
        "rank": _rank(best["logits"]["fusion"], classes),
        "labels": labels.most_common(),
        "failed": lost["failed"] or None,
        "skipped": lost["skipped"] or None,
        "faults": [[fault["status"], fault.get("frame"), _reason(fault)] for fault in kept],
        "frame": best["frame"],
        "label": best["label"],
        "probabilities": [[name, round(value, 4)] for name, value in best["probabilities"].items()],
        "box": best["roi"]["box"],
        "words": [[word["id"], _short(word["weight"], 3), word["lexicon"]] for word in best["words"][:WORDS]],
        "picture": _url(best.get("picture")),
        "notes": list(notes),
    }


def _unanswered(line: Line) -> Entry:
    entry = {**_names(line), "reason": _reason(line)}
    if "duplicate_of" in line:
        entry |= {"status": "duplicate", "original": line["duplicate_of"]}
    return entry


def _names(line: Line) -> Entry:
    return {key: line.get(key) for key in ("source", "status", "study", "view")}


def _rank(logits: Sequence[float], classes: Sequence[str], score: float = 1) -> tuple[float, float]:
    """The suspicion, from 0 to 1, and the log odds that part two whose probabilities have saturated."""
    odds = suspicion(np.asarray(logits), classes)
    return _short(score * math.exp(-np.logaddexp(0, -odds)), 7), _short(odds, 7)


def _short(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _reason(line: Line) -> str:
    return str(line["reason"]).removeprefix(f"{line['source']}: ")


def _url(picture: str | None) -> str | None:
    """With "./", no name can be taken for a scheme or a host."""
    return "./" + quote(os.fsencode(picture)) if picture else None
