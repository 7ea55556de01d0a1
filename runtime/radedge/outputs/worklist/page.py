"""The worklist: one entry of bounded size for each input, in one file with the page's style and script."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import chain, groupby
from string import Template
from typing import IO, Any

from radedge.core.results import STATUSES, Classes, Line, gravities, short
from radedge.outputs.tables import Reporter

_SHOWN = (
    *("command", "radedge", "bundle", "device", "engine", "precision", "gate", "notice"),
    *("as_published", "any_image", "complete"),
)
_FAULTS, _NOTES = 3, 10  # The most that an entry keeps: of each status, and in all.
_NO_ODDS = -1e300  # JSON has no infinity.

Entry = dict[str, Any]


def write_page(file: IO[bytes], run: Mapping[str, Any], pipeline: Reporter, lines: Iterable[Line]) -> None:
    classes = Classes.of(run["settings"])
    about = {key: run[key] for key in _SHOWN if key in run}
    about["gravity"] = list(zip(classes, gravities(classes), strict=True))
    about["terms"] = {
        name: getattr(pipeline, name) for name in ("images", "input_noun", "result_noun", "suspicion")
    }
    style, script = _asset("page.css"), _asset("page.js")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src 'self' file:; base-uri 'none'; form-action 'none'"
    )
    head, tail = map(Template, _asset("page.html").split("$entries"))
    file.write(head.substitute(policy=policy, style=style, run=_json(about)).encode())
    for index, own in enumerate(_by_input(lines)):
        entry = {k: v for k, v in _entry(pipeline, own, classes).items() if v not in (None, "", [])}
        file.write((",\n" * bool(index) + _json(entry)).encode())
    file.write(tail.substitute(script=script).encode())


def _by_input(lines: Iterable[Line]) -> Iterator[Iterator[Line]]:
    """A line with no frame is about a whole input, and so is its last."""
    ended = 0

    def key(line: Line) -> tuple[str, int]:
        nonlocal ended
        own, ended = ended, ended + ("frame" not in line)
        return line["source"], own

    return (own for _, own in groupby(lines, key))


def _entry(pipeline: Reporter, lines: Iterator[Line], classes: Sequence[str]) -> Entry:
    kept: dict[str, list[Line]] = {status: [] for status in (*STATUSES, "pending")}
    frames: Counter[str] = Counter()

    def is_answered(line: Line) -> bool:
        if (status := line["status"]) != "ok":
            frames[status] += "frame" in line
            if len(kept[status]) < _FAULTS or "frame" not in line:
                kept[status].append(line)
        return bool(status == "ok")

    answered = filter(is_answered, lines)
    first = next(answered, None)
    summary = pipeline.summarise(chain([first], answered), classes) if first else None
    faults = list(chain.from_iterable(kept.values()))
    first = first or faults[0]
    entry = {key: first.get(key) for key in ("source", "status", "study", "view")}
    if summary is None:
        copy = {"status": "duplicate", "original": first["duplicate_of"]} if "duplicate_of" in first else {}
        return {**entry, "reason": _reason(first), **copy}
    return {
        **entry,
        **+frames,
        "faults": [[line["status"], line.get("frame"), _reason(line)] for line in faults],
        "rank": [short(value, 7) for value in (summary.suspicion, max(summary.odds, _NO_ODDS))],
        "verdict": summary.label,
        "labels": list(summary.labels),
        "notes": list(summary.notes)[:_NOTES],
        **summary.details,
    }


def _reason(line: Line) -> str:
    """Without its file and frame. The page gives those, and counts frames from 1."""
    reason = str(line["reason"]).removeprefix(f"{line['source']}: ")
    return reason.removeprefix(f"frame {line.get('frame')}: ")


def _asset(name: str) -> str:
    return files("radedge.outputs.worklist").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _json(value: object) -> str:
    """ASCII, so lone surrogates survive, and with no "<", so that nothing can end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
