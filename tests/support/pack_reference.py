"""Run as a program: copies the part of the reference data that the GPU tests and benchmark use."""

import json
import shutil
import sys
from pathlib import Path

if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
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
