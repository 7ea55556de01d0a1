"""The worklist: one entry of bounded size for each input, in one file with the page's style and scripts."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import chain
from string import Template
from typing import IO, Any

from radedge.core.classes import Classes, about_probabilities, gravities
from radedge.core.results import STATUSES, Line, Summary, short
from radedge.outputs.drawing import how_it_ran, view_name
from radedge.outputs.studies import PARTIAL, Outcome, by_input, counted_as, studies_of
from radedge.outputs.tables import Reporter

_SHOWN = (
    *("radedge", "bundle", "device", "engine", "gate", "notice", "working_folder"),
    *("as_published", "any_image", "complete"),
)
_SCRIPTS = (
    "text.js",
    "results.js",
    "marks.js",
    "viewer.js",
    "reader.js",
    "list.js",
)  # Each uses those before.
_FAULTS, _NOTES = 3, 10  # The most that an entry keeps: of each status, and in all.

Entry = dict[str, Any]


def write_page(file: IO[bytes], run: Mapping[str, Any], pipeline: Reporter, lines: Iterable[Line]) -> None:
    classes = Classes.of(run["settings"])
    style, script = _asset("page.css"), '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src 'self' file:; base-uri 'none'; form-action 'none'"
    )
    head, tail = map(Template, _asset("page.html").split("$entries"))
    file.write(
        head.substitute(policy=policy, style=style, run=_json(_about(run, pipeline, classes))).encode()
    )
    outcomes, titles = [], {}
    for index, own in enumerate(by_input(lines)):
        outcome, entry = _entry(pipeline, own, classes)
        outcomes.append(outcome)
        if outcome.view not in titles:
            titles[outcome.view] = view_name(outcome.view, None)
        entry = {key: value for key, value in entry.items() if value not in (None, "", [])}
        file.write((",\n" * bool(index) + _json(entry)).encode())
    studies = studies_of(outcomes, listed=run.get("listed", run["complete"]))
    rows = [[study.places, study.verdict, *[study.strays] * bool(study.strays)] for study in studies]
    file.write(tail.substitute(studies=_json([rows, list(titles.items())]), script=script).encode())


def _about(run: Mapping[str, Any], pipeline: Reporter, classes: Classes) -> dict[str, Any]:
    nouns = ("images", "input_noun", "step_noun", "result_noun", "suspicion")
    return {
        **{key: run[key] for key in _SHOWN if key in run},
        # A run from before 0.7 has no id.
        "id": run.get("id") or _fingerprint(run["bundle"], run["settings"], run.get("working_folder")),
        "unique": bool(run.get("id")),
        "ran": how_it_ran(run["precision"], run["gate"]),
        "probabilities": about_probabilities(classes) if classes else "",
        "gravity": list(zip(classes, gravities(classes), strict=True)),
        "terms": {name: getattr(pipeline, name) for name in nouns},
    }


def _entry(pipeline: Reporter, lines: Iterator[Line], classes: Sequence[str]) -> tuple[Outcome, Entry]:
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
    outcome = Outcome.of(first or faults[0], summary, faults, classes)
    statuses = [*["ok"] * bool(first), *[PARTIAL] * outcome.partial, *(line["status"] for line in faults)]
    status, _ = counted_as((each, "") for each in statuses)
    first = first or kept[status][0]
    entry = {
        "source": outcome.source,
        "status": status if status != "ok" else None,
        "study": outcome.study,
        "patient": first.get("patient"),
        "view": outcome.view,
        "title": None if view_name(outcome.view, None) else view_name("", outcome.side),
        "verdict": outcome.verdict,
    }
    if summary is None:
        return outcome, entry | {"reason": _reason(first), "original": first.get("duplicate_of")}
    return outcome, {
        **entry,
        **+frames,
        "id": _result_id(first, summary),
        "faults": [[line["status"], line.get("frame"), _reason(line)] for line in faults],
        "suspicion": short(summary.suspicion, 6),
        "label": summary.label if summary.label != outcome.verdict else None,
        "labels": list(summary.labels),
        "notes": list(summary.notes)[:_NOTES],
        **summary.details,
    }


def _result_id(line: Line, summary: Summary) -> str:
    """What a reader's mark is tied to. It outlasts a move, but no change of content or verdict."""
    content = line.get("digest") or (line["source"], summary.odds)
    findings = [(each["label"], each["slice"], each["box"]) for each in line.get("findings", ())]
    return _fingerprint(content, summary.label, summary.details.get("frame"), findings)


def _fingerprint(*values: object) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return "r" + hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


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
