"""The manifest: all that decides a result. docs/formats.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, TypeVar

from radedge.core.decision import SETTING, Decision

FORMAT = 4  # A bundle is written in the earliest format that holds all it has.
FILE_NAME = "manifest.json"
MAX_BYTES = 64 << 20
LOWER = ("int8", "fp16", "bf16")  # Fastest first.
PRECISIONS = (*LOWER, "fp32")
GATES = ("reference", "passed", "failed", "not run")
FP16_MAX = 65504.0
STAGE_MEANS = "stage_means"  # An output that one graph may have, for the reference. It needs format 4.

Shape = tuple[int, ...]
T = TypeVar("T")

# No part can be "..", a drive or a root, so a manifest cannot point outside its bundle.
_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class NewerFormatError(ValueError):
    """The manifest comes from a later radedge."""


@dataclass(frozen=True)
class Signature:
    """A graph's float32 tensors, without their batch axis, and the file of its known answers."""

    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    answers: str

    @property
    def tensors(self) -> dict[str, Shape]:
        return {**self.inputs, **self.outputs}


@dataclass(frozen=True)
class Report:
    """One run of the gate."""

    engine: str
    device: str
    gate: str
    speed_up: float | None
    """Over FP32. None where the precision was only emulated."""
    figures: Mapping[str, Any]

    @classmethod
    def from_json(cls, data: object) -> Report:
        engine, device, gate = (field(data, key, str) for key in ("engine", "device", "gate"))
        assert isinstance(data, dict)
        speed_up = None if data.get("speed_up") is None else field(data, "speed_up", float)
        return cls(engine, device, gate, speed_up, field(data, "figures", dict))


@dataclass(frozen=True)
class Variant:
    """The graphs of one precision, and whether they have been shown to agree with FP32."""

    gate: str
    graphs: Mapping[str, str]
    answers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For a file of the original model's known answers, that of this variant's own."""
    calibration: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """How ``radedge calibrate`` made it."""
    reports: tuple[Report, ...] = ()
    modes: Mapping[str, tuple[Report, ...]] = dataclasses.field(default_factory=dict)
    """The gate's reports on other ways of running it, which its pipeline names. In JSON, each is a key."""
    narrowed: tuple[str, ...] = ()
    """The stages of an FP16 variant that have no file of their own: FP32's is converted on loading."""
    second_look: float | None = None
    """Format 3's one margin: an input whose two best logits are no further apart runs again in FP32."""
    margins: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """How near a decision must be for FP32 to take a second look at it. Its pipeline names them."""

    @classmethod
    def from_json(cls, data: object) -> Variant:
        gate = field(data, "gate", str)
        assert isinstance(data, dict)
        data = {"answers": {}, "calibration": {}, "reports": [], "narrowed": [], "margins": {}, **data}
        reports = tuple(map(Report.from_json, field(data, "reports", list)))
        own = {each.name for each in dataclasses.fields(cls)}
        modes = {
            key: tuple(map(Report.from_json, data[key]))
            for key in data
            if key not in own and isinstance(data[key], list)
        }
        graphs, answers = _strings(data, "graphs"), _strings(data, "answers")
        narrowed = tuple(map(str, field(data, "narrowed", list)))
        margin = None if data.get("second_look") is None else field(data, "second_look", float)
        if margin is not None and not 0 < margin < math.inf:
            raise ValueError(f"'second_look' is {margin}, not a positive number")
        margins = {name: field(data["margins"], name, float) for name in field(data, "margins", dict)}
        if not all(0 <= each < math.inf for each in margins.values()):
            raise ValueError(f"'margins' is {margins}, and one of them is negative or not finite")
        calibration = field(data, "calibration", dict)
        return cls(gate, graphs, answers, calibration, reports, modes, narrowed, margin, margins)

    @property
    def format(self) -> int:
        """The earliest that describes it. A release that reads only earlier ones would run it wrongly."""
        if self.margins:
            return 4
        if self.narrowed or self.second_look:
            return 3
        return 2 if self.answers or self.reports or any(self.modes.values()) else 1

    def record_of(self, stage: str) -> Mapping[str, Any]:
        """What calibration noted of a stage, if anything."""
        stages = self.calibration.get("stages")
        record = stages.get(stage) if isinstance(stages, dict) else None
        return record if isinstance(record, dict) else {}

    def gate_on(self, engine: str, device: str, mode: str | None = None) -> str:
        """A mode may fall back on the usual way for some inputs, so the variant must have passed that too."""
        passed = all(report.gate == "passed" for report in self.reports)  # Or there are none.
        usual = self.gate if passed else _verdict(self.reports, engine, device)
        # A mode that the second look uses was part of what the gate judged.
        if mode is None or self.margins.get(mode) or usual not in ("passed", "reference"):
            return usual
        return _verdict(reports, engine, device) if (reports := self.modes.get(mode)) else "not run"

    def ungated(self) -> Variant:
        """With no record of having passed. A failure stands, since another threshold does not mend it."""

        def failures(reports: Sequence[Report]) -> tuple[Report, ...]:
            return tuple(report for report in reports if report.gate != "passed")

        return dataclasses.replace(
            self,
            gate="not run" if self.gate == "passed" else self.gate,
            reports=failures(self.reports),
            modes={mode: failures(reports) for mode, reports in self.modes.items()},
        )

    @property
    def plots(self) -> set[str]:
        """The files that its reports name."""
        return {str(report.figures.get("plot")) for report in chain(self.reports, *self.modes.values())}

    def speed_up_on(self, engine: str, device: str) -> float | None:
        return next((report.speed_up for report in _made_on(self.reports, engine, device)), None)


@dataclass(frozen=True)
class Weights:
    origin: str
    sha256: str
    licence: str

    @classmethod
    def from_json(cls, data: object) -> Weights:
        return cls(*(field(data, key, str) for key in ("origin", "sha256", "licence")))


@dataclass(frozen=True)
class Manifest:
    name: str
    pipeline: str
    built_by: str
    weights: Weights
    settings: Mapping[str, Any]
    graphs: Mapping[str, Signature]
    variants: Mapping[str, Variant]
    files: Mapping[str, str]
    """The SHA-256 of every other file in the bundle."""
    notice: str = ""
    """What every result, picture and report must say about these weights."""

    def __post_init__(self) -> None:
        if "fp32" not in self.variants:
            raise ValueError("it has no fp32 variant")
        Decision.of(self.settings)
        needed = [signature.answers for signature in self.graphs.values()]
        for precision, variant in self.variants.items():
            if precision not in PRECISIONS or variant.gate not in GATES:
                raise ValueError(f"variant {precision!r} with gate {variant.gate!r} is unknown")
            if (variant.gate == "reference") != (precision == "fp32"):
                raise ValueError(f"the gate of {precision} cannot be {variant.gate!r}")
            if set(variant.graphs) != set(self.graphs):
                raise ValueError(f"variant {precision} does not have the graphs {sorted(self.graphs)}")
            shared = [
                name
                for name, file in self.variants["fp32"].graphs.items()
                if variant.graphs.get(name) == file
            ]
            if not set(variant.narrowed) <= set(shared if precision == "fp16" else ()):
                raise ValueError(f"variant {precision} cannot narrow the graphs {list(variant.narrowed)}")
            needed += [*variant.graphs.values(), *variant.answers.values()]
        for path in (*needed, *self.files):
            if not _RELATIVE_PATH.fullmatch(path):
                raise ValueError(f"{path!r} is not a path inside the bundle")
            if path not in self.files:
                raise ValueError(f"{path!r} has no checksum")

    def narrows(self, precision: str, stage: str) -> bool:
        """Whether a GPU runs the float layers of this stage's file in FP16.

        INT8 goes by the FP16 variant, which has shown which stages suit FP16.
        """
        variant, half = self.variants[precision], self.variants.get("fp16")
        if precision != "int8" or half is None:
            return stage in variant.narrowed
        doubts = half.record_of(stage).get("raised"), variant.record_of(stage).get("near_overflow")
        if half.gate == "failed" or any(doubts) or stage in self.fp32_stages("fp16"):
            return False
        # A stage that could bear no INT8 at all needs FP16 to have passed its gate.
        return variant.graphs[stage] != self.variants["fp32"].graphs[stage] or half.gate == "passed"

    def fp32_stages(self, precision: str) -> tuple[str, ...]:
        """The stages that a lower precision's variant leaves wholly in FP32."""
        own, reference = self.variants[precision].graphs, self.variants["fp32"].graphs
        shared = (stage for stage in self.graphs if precision != "fp32" and own[stage] == reference[stage])
        return tuple(stage for stage in shared if not self.narrows(precision, stage))

    def with_variant(
        self, precision: str, variant: Variant, files: Mapping[str, str] | None = None
    ) -> Manifest:
        """``files`` replaces the checksums, for a variant that brings or drops some."""
        variants = {**self.variants, precision: variant}
        return dataclasses.replace(self, variants=variants, files=self.files if files is None else files)

    @property
    def decision(self) -> Decision | None:
        return Decision.of(self.settings)

    def with_decision(self, stored: Mapping[str, Any] | None) -> Manifest:
        """``stored`` is a ``Decision``'s fields and a record of its fit, or None to remove it.

        A gate compared verdicts at the old operating point, so it says nothing about those at a new one.
        """
        settings = {key: value for key, value in self.settings.items() if key != SETTING}
        new = dataclasses.replace(self, settings=settings | ({SETTING: dict(stored)} if stored else {}))
        if (self.decision or Decision()).boundary == (new.decision or Decision()).boundary:
            return new
        variants = {name: variant.ungated() for name, variant in self.variants.items()}
        before, after = (
            {p for each in own.values() for p in each.plots} for own in (self.variants, variants)
        )
        files = {name: checksum for name, checksum in self.files.items() if name not in before - after}
        return dataclasses.replace(new, variants=variants, files=files)

    def to_dict(self) -> dict[str, Any]:
        """What is optional and absent is no part of a bundle's hash."""
        data = {key: value for key, value in asdict(self).items() if key != "notice" or value}
        for name, variant in data["variants"].items():
            modes = variant.pop("modes")
            data["variants"][name] = {key: value for key, value in (variant | modes).items() if value}
        return data

    def to_json(self) -> str:
        version = max(variant.format for variant in self.variants.values())
        if self.decision or any(STAGE_MEANS in graph.outputs for graph in self.graphs.values()):
            version = max(version, 4)
        version = max(version, self.settings.get("format", 1))  # Settings may need a later reader too.
        return json.dumps({"format": version, **self.to_dict()}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Manifest:
        """Raises ``ValueError`` with what is wrong."""
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        data = json.loads(text)
        version = field(data, "format", int)
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this radedge reads up to {FORMAT}")
        if version < 1:
            raise ValueError(f"there is no format {version}")
        return cls(
            name=field(data, "name", str),
            pipeline=field(data, "pipeline", str),
            built_by=field(data, "built_by", str),
            weights=Weights.from_json(field(data, "weights", dict)),
            settings=field(data, "settings", dict),
            graphs={
                name: Signature(
                    _shapes(item, "inputs"), _shapes(item, "outputs"), field(item, "answers", str)
                )
                for name, item in field(data, "graphs", dict).items()
            },
            variants={name: Variant.from_json(item) for name, item in field(data, "variants", dict).items()},
            files=_strings(data, "files"),
            notice=field({"notice": "", **data}, "notice", str),
        )


def field(data: object, key: str, kind: type[T]) -> T:
    """``data[key]``, which must be there and be of this JSON type."""
    if not isinstance(data, dict) or key not in data:
        raise ValueError(f"{key!r} is missing")
    value = data[key]
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} is {value!r:.40}, not of type {kind.__name__}")
    return value


def _made_on(reports: Sequence[Report], engine: str, device: str) -> list[Report]:
    """Reports from radedge 0.5 and before name a GPU without its number of SMs."""
    names = device, re.sub(r", \d+ SMs$", "", device)
    exact, older = ([r for r in reports if (r.engine, r.device) == (engine, name)] for name in names)
    return exact or older


def _verdict(reports: Sequence[Report], engine: str, device: str) -> str:
    """By the nearest evidence: this device's, else this engine's, else every report's."""
    on_engine = [report for report in reports if report.engine == engine]
    nearest = _made_on(reports, engine, device) or on_engine or reports
    return "passed" if all(report.gate == "passed" for report in nearest) else "failed"


def _strings(data: object, key: str) -> dict[str, str]:
    table = field(data, key, dict)
    return {name: field(table, name, str) for name in table}


def _shapes(data: object, key: str) -> dict[str, Shape]:
    table = field(data, key, dict)
    shapes = {name: tuple(field(table, name, list)) for name in table}
    for name, shape in shapes.items():
        if not all(type(size) is int and size > 0 for size in shape):
            raise ValueError(f"{name!r} has the shape {shape}")
    return shapes
