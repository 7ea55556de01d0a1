"""Run as a program: packs what benchmarks/gpu.sh needs on a host with no network, one kit a pipeline.

gpu_kit.py pack SHARED KITS PYTHON     KITS holds the wheels, which are for that version of Python
gpu_kit.py weights SHARED CHECKPOINT   writes the trained RadFormer, from an unpacked kit's SHARED
"""

import csv
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
from safetensors.numpy import load_file, save_file

LIMIT = 36e6  # Bytes. With the checkout, a kit must stay under 64 MiB.

# Of a wheel whose name starts so, only the files that match. The checkout has radedge's own sources.
CODECS = r"\.py$|\.dist-info/|/_(shared|imcd|jpeg2k|deflate)|/lib(openjp2|lcms2|deflate)"
WHEELS = {
    "radedge": r"\.dist-info/",
    "imagecodecs": CODECS,
    "pydicom": r"^(?!.*/(test|charset)_files/)",
    "ultralytics": r"^(?!.*/(assets|datasets)/)",
}
DBT_WHEELS = {
    "imagecodecs": CODECS + "|/_htj2k|/libopenjph",
    "nvidia_nvimgcodec": r"\.py$|\.dist-info/|/libnvimgcodec|/libnvjpeg2k_ext|cpython-{python}-",
    "nvidia_nvjpeg2k": "",
}
DBT_FILES = (
    "trained/detector-*",
    "vectors/protopnet_*",
    "vectors/protopnet_*/**/*",
    "vectors/dbt_*",
    "vectors/ensemble_*",
    "data/dicom/dbt_*",
)
CALIBRATION_IMAGES, SLICES = 32, 40
RESNET = "global_branch.net."


def add_files(kit, shared, patterns):
    for file in {file for pattern in ("tools/*.py", *patterns) for file in shared.glob(pattern)}:
        if file.is_file():
            kit.writestr(f"shared/{file.relative_to(shared)}", file.read_bytes())


def add_wheels(kit, folder, rules, python):
    for path in folder.glob("*.whl"):
        wanted = next((rule for name, rule in rules.items() if path.name.startswith(name)), "^$")
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                # NVIDIA's packages share a namespace, which an __init__.py would close.
                if re.search(wanted.format(python=python), name) and name != "nvidia/__init__.py":
                    kit.writestr(f"site/{name}", wheel.read(name))


def add_arrays(kit, name, arrays):
    np.savez(content := io.BytesIO(), **arrays)
    kit.writestr(f"shared/trained/{name}.npz", content.getvalue())


def rounded(key, weights, start):
    """A convolution's weights as whole steps from ``start``. Small layers get finer steps, at little cost."""
    axes = {"axis": (1, 2, 3), "keepdims": True}
    step = np.sqrt(np.square(weights).mean(**axes)) * np.sqrt(weights.size) / 7200
    step = np.maximum(step, np.abs(weights - start).max(**axes) / 127).clip(1e-12).astype(np.float32)
    return {f"{key}:steps": np.rint((weights - start) / step).astype(np.int8), f"{key}:step": step}


def add_radformer(kit, shared, scratch):
    """ImageNet's ResNet does not fit, so the trained one, rounded, takes its place as the start."""
    import trained_weights

    trained_weights.write_radformer(scratch)
    trained, resnet = load_file(scratch), {}
    scratch.unlink()
    for key, weights in trained.items():
        if weights.ndim == 4 and key.startswith(RESNET):
            resnet |= rounded(key.removeprefix(RESNET), weights, 0)
    start = trained_weights.radformer_start(widened(resnet))
    with np.load(shared / "trained/radformer.npz") as stored:
        changes = {name: stored[name] for name in stored if trained[name.partition(":")[0]].ndim != 4}
    for key, weights in trained.items():
        if weights.ndim == 4 and not key.startswith(RESNET):
            changes |= rounded(key, weights, start[key])
    add_arrays(kit, "resnet", resnet)
    add_arrays(kit, "radformer", changes)


def widened(resnet):
    keys = {name.partition(":")[0] for name in resnet}
    return {key: resnet[f"{key}:steps"] * resnet[f"{key}:step"] for key in keys}


def add_gate_images(kit, folder):
    """All of ``val``, and some of ``train`` to calibrate on, at two thirds of their size."""
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    train, lines = [row for row in rows if row["split"] == "train"], ["path,label,split"]
    some = [train[place] for place in np.linspace(0, len(train) - 1, CALIBRATION_IMAGES, dtype=int)]
    for row in (*some, *(row for row in rows if row["split"] == "val")):
        name, image = Path(row["path"]).stem + ".jpg", cv2.imread(folder / row["path"], cv2.IMREAD_GRAYSCALE)
        image = cv2.resize(image, None, fx=2 / 3, fy=2 / 3, interpolation=cv2.INTER_AREA)
        _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70, cv2.IMWRITE_JPEG_OPTIMIZE, 1])
        kit.writestr(f"gate/{name}", content.tobytes())
        lines.append(f"{name},{row['label']},{row['split']}")
    kit.writestr("gate/labels.csv", "\n".join(lines))


def fill_radformer(kit, shared, kits, python):
    cases = json.loads((shared / "vectors/radformer_expected.json").read_text())["images"]
    add_files(kit, shared, ["vectors/radformer_*", *(f"data/{case['image']}" for case in cases)])
    add_wheels(kit, kits, WHEELS, python)
    add_gate_images(kit, shared / "data/ultrasound")
    add_radformer(kit, shared, kits / "radformer.safetensors")


def fill_dbt(kit, shared, kits, python):
    """The slices that the detectors were not trained on come first."""
    rows = csv.DictReader((shared / "data/mammography/boxes.csv").read_text().splitlines())
    paths = list(dict.fromkeys(row["path"] for row in sorted(rows, key=lambda row: row["split"] != "val")))
    for number, path in enumerate(paths[:SLICES]):
        kit.write(shared / "data/mammography" / path, f"gate/{number:02}-{Path(path).name}")
    add_files(kit, shared, [*DBT_FILES, "data/mammography/malignant/DBT-P01139_DBT-S01170_rcc_*"])
    add_wheels(kit, kits, WHEELS | DBT_WHEELS, python)


def pack(shared, kits, python):
    for pipeline, fill in (("radformer", fill_radformer), ("dbt", fill_dbt)):
        (path := Path(kits, pipeline, "kit.zip")).parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as kit:
            fill(kit, Path(shared), Path(kits), python.replace(".", ""))
        if (size := path.stat().st_size) > LIMIT:
            sys.exit(f"{path} has {size / 1e6:.1f} MB, and may have {LIMIT / 1e6:.0f}. Pack less.")


def weights(shared, checkpoint):
    import trained_weights

    with np.load(Path(shared, "trained/resnet.npz")) as resnet:
        save_file(widened(resnet), checkpoint)
    trained_weights.write_radformer(Path(checkpoint), resnet=Path(checkpoint))


if __name__ == "__main__":
    sys.path.insert(0, f"{sys.argv[2]}/tools")
    {"pack": pack, "weights": weights}[sys.argv[1]](*sys.argv[2:])
