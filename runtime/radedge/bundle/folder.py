"""Opening a bundle, and proving that the files about to be used are whole."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from radedge.bundle.installed import REMEDIES, installed
from radedge.bundle.manifest import FILE_NAME, PRECISIONS, Manifest, NewerFormatError, Shape, Signature
from radedge.errors import BundleError, UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GraphFile:
    """One ONNX graph of one precision, whose checksum has been verified."""

    name: str
    precision: str
    path: Path
    sha256: str
    signature: Signature
    answers: Path
    profile: Mapping[str, tuple[Shape, Shape, Shape]] = field(default_factory=dict)
    """The least, usual and largest shape of each input that need not have its signature's."""
    floor: float | None = None
    """For a detector: boxes whose confidence is not above it are never read, so need not be right."""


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
            return cls(folder, Manifest.from_json((folder / FILE_NAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            cause = f"it has no {FILE_NAME}" if folder.exists() else "there is no such folder"
            raise BundleError(
                f"{folder}: not a bundle: {cause}. Give a folder that `radedge build` made."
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

    def choose_precision(self, wanted: str, *, gpu: bool) -> str:
        """``auto`` is the fastest variant for the device that passed its gate, else FP32."""
        variants = self.manifest.variants
        if wanted == "auto":
            # On the CPU an FP16 graph is computed in FP32, so it gains nothing.
            fast = (name for name in PRECISIONS if name in variants and (gpu or name != "fp16"))
            return next(name for name in fast if variants[name].gate in ("passed", "reference"))
        if wanted not in variants:
            choices = ", ".join(["auto", *variants])
            raise UsageError(f"{self.path}: the bundle has no {wanted} variant. Choose from {choices}.")
        if variants[wanted].gate not in ("passed", "reference"):
            log.warning(
                "%s has not been shown to agree with fp32 (gate: %s): boxes, words and classes may differ.",
                wanted,
                variants[wanted].gate,
            )
        return wanted

    def graphs(self, precision: str) -> dict[str, GraphFile]:
        manifest = self.manifest
        files = manifest.variants[precision].graphs
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.file, [*files.values(), *(s.answers for s in manifest.graphs.values())]))
        return {
            name: GraphFile(
                name,
                precision,
                self.path / files[name],
                manifest.files[files[name]],
                signature,
                self.path / signature.answers,
            )
            for name, signature in manifest.graphs.items()
        }

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, after verifying its checksum."""
        path = self.path / name
        if name not in self.manifest.files or not path.is_file():
            raise damaged(path, "the file is missing")
        try:
            if sha256_of(path) != self.manifest.files[name]:
                raise damaged(path, "its checksum is not the manifest's")
        except OSError as error:
            raise BundleError(f"{path}: {error.strerror}. Check the disk and the permissions.") from None
        return path


def damaged(path: Path, cause: str) -> BundleError:
    return BundleError(f"{path}: the bundle is damaged: {cause}. Copy it again, or rebuild it.")


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
