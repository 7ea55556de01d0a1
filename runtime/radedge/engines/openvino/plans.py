"""A graph as OpenVINO has compiled it, and its place in the cache."""

from __future__ import annotations

import io
import json
import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.engines.openvino.compiling import core, import_openvino, options
from radedge.engines.selection import cpu_info
from radedge.system.cache import Entry, key_of, key_of_code, trim

_KIND = "openvino"
_BUDGET = 4 << 30  # Each size of slice, each batch size and each of calibration's trials has its own plans.
_LENGTH = 8
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


class Plan(NamedTuple):
    parts: Sequence[Any]
    """Compiled models."""
    reaches: Sequence[int] = ()
    """Of the branches, if the parts are those of ``SparseBoxes``."""
    identity: str | None = None
    """Of one cached compilation, run in one way. None if the plan is not from the cache."""


def cached_plan(name: str, key: object, build: Callable[[], Plan]) -> Plan:
    """A new plan is loaded back too, so that the one which is proved is the one which later loads get."""
    entry = Entry(_KIND, f"{name}-{key_of(key, recipe())}.plan")
    if (content := entry.view()) is not None:
        entry.touch()
        return _imported(content)
    plan = build()
    if not entry.write(*_exported(plan)) or (content := entry.view()) is None:
        return plan
    trim(_KIND, f"*-{'[0-9a-f]' * 32}.plan", _BUDGET)
    del plan
    return _imported(content)


def _exported(plan: Plan) -> list[bytes | memoryview]:
    """The parts, each on a page of its own; then a table, and its length."""
    pieces: list[bytes | memoryview] = []
    spans = []
    for part in plan.parts:
        part.export_model(stream := io.BytesIO())
        blob = stream.getbuffer()
        spans.append((sum(map(len, pieces)), len(blob)))
        pieces += blob, bytes(-len(blob) % mmap.PAGESIZE)
    table = json.dumps({"spans": spans, "reaches": plan.reaches, "serial": secrets.token_hex()}).encode()
    return [*pieces, table, len(table).to_bytes(_LENGTH, "little")]


def _imported(content: memoryview) -> Plan:
    length = int.from_bytes(content[-_LENGTH:], "little")
    table, parts = json.loads(bytes(content[-_LENGTH - length : -_LENGTH])), []
    for start, size in table["spans"]:
        blob = import_openvino().Tensor(np.frombuffer(content, np.uint8, size, start), shared_memory=True)
        parts.append(core().import_model(blob, "CPU", options()))
        parts[-1].blob = blob  # It reads weights from there, but does not keep it alive.
    # Kernels are chosen on import, by the number of threads among other things.
    threads = parts[0].get_property("INFERENCE_NUM_THREADS")
    return Plan(parts, table["reaches"], f"{table['serial']} {threads}")


def recipe() -> tuple[object, ...]:
    """Another OpenVINO, another CPU, or any change to the rewrites and their settings makes new plans."""
    return (
        key_of_code(Path(__file__).parent),
        import_openvino().__version__,
        cpu_info(),
        *map(os.environ.get, _ISA_LIMITS),
    )
