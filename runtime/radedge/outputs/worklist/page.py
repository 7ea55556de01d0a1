"""Puts the page's markup, style, script and data into one file."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib.resources import files
from string import Template
from typing import IO, Any

from radedge.outputs.worklist.entries import entries, gravity

_SHOWN = ("command", "radedge", "bundle", "device", "engine", "precision", "gate", "notice", "complete")


def write_worklist(file: IO[bytes], run: Mapping[str, Any], lines: Iterable[Mapping[str, Any]]) -> None:
    """Writes the whole page, which belongs in the run folder, beside ``pictures``.

    ``run`` is the content of ``run.json``. ``lines`` are those of ``results.jsonl``, with the lines of one
    source adjacent. They are read once and not kept: the browser groups and sorts them.
    """
    classes = run["settings"]["classes"]
    about = {key: run[key] for key in _SHOWN if key in run} | {"gravity": gravity(classes)}
    style, script = _asset("page.css"), _asset("page.js")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src 'self' file:; base-uri 'none'; form-action 'none'"
    )
    head, tail = map(Template, _asset("page.html").split("$entries"))
    file.write(head.substitute(policy=policy, style=style, run=_json(about)).encode())
    for index, entry in enumerate(entries(lines, classes, screening=run["command"] == "screen")):
        file.write((",\n" * bool(index) + _json(entry)).encode())
    file.write(tail.substitute(script=script).encode())


def _asset(name: str) -> str:
    return files("radedge.outputs.worklist").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _json(value: object) -> str:
    """ASCII, so lone surrogates survive, and with no "<", so that nothing can end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
