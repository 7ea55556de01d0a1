"""Opening a bundle, and checking that the files about to be used are whole."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from radedge.bundle.manifest import FILE_NAME, MAX_BYTES, Manifest, NewerFormatError, Shape, Signature
from radedge.errors import BundleError
from radedge.system.cache import Entry, fingerprint

DEMO_ULTRASOUND, DEMO_DBT = "demo-ultrasound", "demo-dbt"
REMEDIES = {
    DEMO_ULTRASOUND: "Install radedge again.",
    DEMO_DBT: "Its detectors are AGPL-3.0, so it is a package of its own. "
    "In a clone of radedge, run: pip install ./engines/demo-dbt",
}

_SLOW_TO_HASH = 8 << 20  # Bytes.


class Metric(NamedTuple):
    """How one output is compared with its known answers. A pipeline chooses it, by the output's name."""

    limits: Mapping[str, float] | None = None
    """On the relative error, by precision, in place of the usual ones."""
    faintest: float | None = None
    """For values that span many decades: their logarithms are compared, down to this value."""


def plain_metric(output: str) -> Metric:
    return Metric()


class Sparse(NamedTuple):
    """An output that is read only at the cells whose scores pass a threshold, so need be right only there."""

    output: str
    scores: str
    threshold: float


class Early(NamedTuple):
    """An output whose first row needs only this input, so that an engine can give it for little work."""

    input: str
    output: str


@dataclass(frozen=True)
class GraphFile:
    """One ONNX graph of one precision, whose checksum has been verified."""

    name: str
    precision: str
    path: Path
    sha256: str
    signature: Signature
    answers: Path
    own_answers: Path | None = None
    """A calibrated graph's outputs for the inputs in ``answers``, with a limit for each."""
    profile: Mapping[str, tuple[Shape, Shape, Shape]] = field(default_factory=dict)
    """The least, usual and largest shape of each input that need not have its signature's."""
    sparse: Sparse | None = None
    early: Early | None = None
    narrowed: bool = False
    """Whether a GPU runs the file's float layers in FP16. ``engines.graphs.gpu_model`` converts them."""
    raised: tuple[str, ...] = ()
    """The layers of an INT8 graph that a CPU may run in BF16. Its known answers allow for that."""
    metric: Callable[[str], Metric] = field(default=plain_metric, compare=False)

    @property
    def arithmetic(self) -> str:
        """The precision whose limits its known answers are held to."""
        return "fp16" if self.narrowed else self.precision

    def confirm(self) -> None:
        """Call it after reading the file, which may be long after loading: plans are cached by ``sha256``."""
        if not has_sha256(self.path, self.sha256):
            raise BundleError(f"{self.path}: the bundle has changed since it was loaded. Load it again.")


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        """A folder, or else the name of an installed bundle, such as ``demo-ultrasound``."""
        folder = Path(path)
        if not os.path.exists(folder / FILE_NAME):  # noqa: PTH110 (it never raises)
            if named := installed(str(folder)):
                folder = named
            elif remedy := REMEDIES.get(str(folder)):
                raise BundleError(f"{folder}: the bundle is not installed. {remedy}")
        try:
            with (folder / FILE_NAME).open("rb") as file:
                return cls(folder, Manifest.from_json(file.read(MAX_BYTES + 1)))
        except (FileNotFoundError, NotADirectoryError):
            cause = f"it has no {FILE_NAME}" if folder.exists() else "there is no such folder"
            raise BundleError(
                f"{folder}: not a bundle: {cause}. Give a folder that `radedge build` made, "
                f"or {' or '.join(REMEDIES)}."
            ) from None
        except OSError as error:
            raise BundleError(f"{folder}: {error.strerror}. Check the bundle's permissions.") from None
        except NewerFormatError as error:
            raise BundleError(f"{folder}: {error}. Upgrade radedge.") from None
        except (ValueError, RecursionError) as error:
            raise damaged(folder / FILE_NAME, str(error)) from None

    @property
    def hash(self) -> str:
        """Identifies the bundle's content, however the manifest is indented or ordered."""
        return hashlib.sha256(json.dumps(self.manifest.to_dict(), sort_keys=True).encode()).hexdigest()

    @property
    def model_hash(self) -> str:
        """Identifies what gives the FP32 logits. Variants, terms, a reference and a fit leave it as it is."""
        added = ("lexicon", "reference", "decision")
        settings = {key: value for key, value in self.manifest.settings.items() if key not in added}
        content = json.dumps([self.manifest.weights.sha256, settings], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def graphs(self, precision: str, metric: Callable[[str], Metric] = plain_metric) -> dict[str, GraphFile]:
        """To hold them to their known answers, give the pipeline's ``metric``."""
        manifest = self.manifest
        files, reference = manifest.variants[precision].graphs, manifest.variants["fp32"].graphs
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.file, [*files.values(), *(s.answers for s in manifest.graphs.values())]))
        return {
            name: GraphFile(
                name,
                # A stage that had to stay in float, or is narrowed on loading, is the FP32 variant's file.
                "fp32" if files[name] == reference[name] else precision,
                self.path / files[name],
                manifest.files[files[name]],
                signature,
                self.path / signature.answers,
                self.own_answers(precision, signature.answers),
                narrowed=manifest.narrows(precision, name),
                raised=_raised(manifest.variants[precision].record_of(name)),
                metric=metric,
            )
            for name, signature in manifest.graphs.items()
        }

    def own_answers(self, precision: str, answers: str) -> Path | None:
        """What a calibrated variant gives in place of a file of known answers."""
        name = self.manifest.variants[precision].answers.get(answers)
        return self.file(name) if name else None

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, after verifying its checksum."""
        path = self.path / name
        if name not in self.manifest.files or not path.is_file():
            raise damaged(path, "the file is missing")
        try:
            if not has_sha256(path, self.manifest.files[name]):
                raise damaged(path, "its checksum is not the manifest's")
        except OSError as error:
            raise BundleError(f"{path}: {error.strerror}. Check the disk and the permissions.") from None
        return path


def _raised(record: Mapping[str, object]) -> tuple[str, ...]:
    layers = record.get("raised") if record.get("bf16") else None
    return tuple(map(str, layers)) if isinstance(layers, list) else ()


def damaged(path: Path, cause: str) -> BundleError:
    return BundleError(f"{path}: the bundle is damaged: {cause}. Copy it again, or rebuild it.")


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def has_sha256(path: Path, expected: str) -> bool:
    """SHA-256 runs on one core, at about 1 GB/s, so the cache records a large file that has passed.

    The record stands only for the same inode, never written since, whose bytes have the same fingerprint.
    The inode's times show any edit, even one made to keep the CRCs, and the CRCs show what the disk has lost.
    """
    if path.stat().st_size < _SLOW_TO_HASH:
        return sha256_of(path) == expected
    record = Entry("verified", hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32])
    state = expected.encode() + _state_of(path)
    if record.read() == state:
        return True
    if sha256_of(path) != expected:
        return False
    if expected.encode() + _state_of(path) == state:  # Or what was hashed is not what the record describes.
        record.note(state)
    return True


def _state_of(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return repr(stamp).encode() + fingerprint(file, status.st_size)


def installed(name: str) -> Path | None:
    """An entry point in ``radedge.bundles`` names a package that is the bundle. It is not imported."""
    for entry in entry_points(group="radedge.bundles", name=name):
        if (spec := find_spec(entry.module)) and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations)))
    return None
