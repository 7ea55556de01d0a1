"""Has a release write its stored formats, for test_formats.py. Never record a release twice.

    git archive COMMIT | tar -x -C OLD
    PYTHONPATH=OLD/runtime:OLD/build:OLD/calibration:OLD/tests python tests/formats/record.py

The one departure from a user's bundle is the known answers' inputs: blocks, since speckle takes 900 kB.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from radedge import __version__

HERE = Path(__file__).resolve().parent


def blocks(shape, seed):
    cells = np.random.default_rng(seed).integers(10, 200, (4, 4), np.uint8)
    return np.array(Image.fromarray(cells).resize(shape[::-1], Image.Resampling.NEAREST))


def radedge(*arguments):
    """Status 1 stands, as one input of each run is damaged."""
    assert subprocess.run([sys.executable, "-m", "radedge", *arguments]).returncode in (0, 1)


def radformer():
    import torch

    from radedge_build.radformer import build
    from support.models import save, small_radformer

    pictures = np.stack([blocks((224, 224), seed) for seed in range(6)]).reshape(2, 3, 224, 224)
    build.probe_pictures = lambda settings: torch.from_numpy(pictures / np.float32(64) - 2)
    checkpoint = save(small_radformer(width=16, heads=2), Path("tiny.safetensors"), heads="2")
    build.build_radformer(checkpoint, Path("radformer"))
    Path("scans").mkdir()
    for seed in range(3):
        Image.fromarray(blocks((90, 120), seed)).save(f"scans/{seed}.png")
    Path("scans/damaged.png").write_bytes(Path("scans/0.png").read_bytes()[:60])
    radedge("classify", "radformer", "scans", "-o", "classified", "--no-pictures")
    return "radformer", "scans", "classified"


def dbt():
    from radedge_build.dbt import build
    from support.detectors import ClassicYolo, export_onnx, small_protopnet
    from support.models import save

    build._probes = lambda shape, count: np.stack([blocks(shape, seed) for seed in range(count)])[:, None]
    detector = export_onnx(ClassicYolo(), Path("detector.onnx"))
    classifier = save(small_protopnet(), Path("classifier.safetensors"))
    build.build_dbt([detector], classifier, Path("dbt"), size=96, detector_licence="Apache-2.0")
    Path("slices").mkdir()
    Image.fromarray(blocks((300, 240), 0)).save("slices/0.png")
    Path("slices/damaged.png").write_bytes(Path("slices/0.png").read_bytes()[:60])
    radedge("screen", "dbt", "slices", "-o", "screened", "--no-pictures")
    return "dbt", "slices", "screened"


def calibrated():
    """Format 2, and a run folder with a ledger."""
    with tarfile.open(HERE / "0.1.0.tar.xz") as earlier:
        earlier.extractall(filter="data")
    radedge("classify", "radformer", "scans", "-o", "resumable", "--no-pictures")
    Path("cases").mkdir()
    for seed in range(8):
        Image.fromarray(blocks((90, 120), seed)).save(f"cases/{seed}.png")
    radedge("calibrate", "radformer", "cases", "--precision", "int8", "--no-fallback", "-o", "calibrated")
    radedge("classify", "calibrated", "scans", "-o", "lowered", "--no-pictures", "--precision", "int8")
    return "calibrated", "lowered", "resumable"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        names = {"0.1.0": radformer, "0.2.0": dbt, "0.4.0": calibrated}[__version__]()
        with tarfile.open(HERE / f"{__version__}.tar.xz", "x:xz") as archive:
            for name in names:
                archive.add(name)
