"""Run as a program: packs what benchmarks/gpu.sh needs on a host with no network, in under 25 MB."""

import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

# Of a wheel whose name starts so, only the files that match. The checkout has radedge's own sources.
WANTED = {
    "radedge": r"\.dist-info/",
    "imagecodecs": r"\.py$|\.dist-info/|/_(shared|imcd|jpeg2k|htj2k|deflate)|/lib(openjp|lcms2|deflate)",
    "nvidia_nvimgcodec": r"\.py$|\.dist-info/|/libnvimgcodec|/libnvjpeg2k_ext|cpython-{python}-",
}


def pack_reference(source, target):
    cases = json.loads((source / "vectors/radformer_expected.json").read_text())["images"]
    files = [source / "tools/seeded_weights.py", *source.glob("vectors/radformer_*")]
    dbt = (
        "vectors/protopnet_*",
        "vectors/protopnet_*/**/*",
        "vectors/dbt_*",
        "vectors/ensemble_*",
        "tools/make_dbt_*",
    )
    for pattern in (*dbt, "data/dicom/dbt_*", "data/mammography/malignant/DBT-P01139_DBT-S01170_rcc_*"):
        files += filter(Path.is_file, source.glob(pattern))
    for file in (*files, *(source / "data" / case["image"] for case in cases)):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def pack_wheels(wheels, target, python):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as site:
        for path in wheels:
            wanted = next((rule for name, rule in WANTED.items() if path.name.startswith(name)), "")
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    # NVIDIA's packages share a namespace, which an __init__.py would close.
                    if re.search(wanted.format(python=python), name) and name != "nvidia/__init__.py":
                        site.writestr(name, wheel.read(name))
            path.unlink()


if __name__ == "__main__":
    reference, kit = map(Path, sys.argv[1:3])
    pack_reference(reference, kit / "shared")
    pack_wheels(list(kit.glob("*.whl")), kit / "site.zip", sys.argv[3].replace(".", ""))
