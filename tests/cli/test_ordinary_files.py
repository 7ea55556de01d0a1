"""Inputs as they reach a user: a patient's disc, and pictures that other programs saved."""

import json

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import dcmread, uid
from pydicom.fileset import FileSet

from support.detectors import phantom
from support.dicom import BIRTH_DATE, PATIENT_NAME, write_ultrasound
from support.models import scan
from support.volumes import write_series, write_volume

FILED = {"StudyDate": "20200102", "StudyTime": "1200", "StudyID": "1", "SeriesNumber": 1}


def lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_one_picture_gives_one_result_however_it_was_saved_and_named(cli, small_bundle, tmp_path):
    (folder := tmp_path / "my scans 胆").mkdir()
    grey = Image.fromarray(scan())
    deep = np.asarray(grey).astype(np.uint16) * 257
    for name, image in {
        "8 bits.png": grey,
        "16 бит.PNG": Image.fromarray(deep),
        "١٦.tif": Image.fromarray(deep),
        "彩色.bmp": grey.convert("RGB"),
        "vésicule (alpha).png": grey.convert("RGBA"),
    }.items():
        image.save(folder / name)
    (folder / "deep colour.png").write_bytes(imagecodecs.png_encode(np.dstack([deep] * 4)))
    write_ultrasound(folder / "IM 0001", scan())
    assert (
        cli("classify", small_bundle, folder, "-o", tmp_path / "out", "--no-pictures", "--workers", 0)[0] == 0
    )
    answers = [(line["logits"], line["roi"], line["words"]) for line in lines(tmp_path / "out")]
    assert answers == answers[:1] * 7


def test_a_disc_with_a_dicomdir_gives_each_command_its_own_images(cli, small_bundle, dbt_bundle, tmp_path):
    slices, disc = np.stack([phantom(seed) for seed in range(3)]), tmp_path / "disc"
    originals = [
        write_ultrasound(tmp_path / "still", scan(), InstanceNumber=1, **FILED),
        write_ultrasound(tmp_path / "cine", [scan(1), scan(2)], uid.RLELossless, InstanceNumber=2, **FILED),
        write_volume(tmp_path / "volume", slices, InstanceNumber=1, SeriesInstanceUID="2.25.1", **FILED),
        *write_series(tmp_path / "series", slices, view="mlo", **FILED),
    ]
    index = FileSet()
    for path in originals:
        index.add(dcmread(path))
    index.write(disc)
    (disc / "AUTORUN.INF").write_text("[autorun]\n")
    (disc / "VIEWER.EXE").write_bytes(b"MZ" + bytes(600))

    options = "--no-pictures", "--workers", 0
    for command, bundle, key, expected in [
        ("classify", small_bundle, "frame", [0, 0, 1]),
        ("screen", dbt_bundle, "slices", [3, 3]),
    ]:
        status, *printed = cli(command, bundle, disc, "-o", out := tmp_path / command, *options)
        found = lines(out)
        assert (status, [line[key] for line in found if line["status"] == "ok"]) == (0, expected)
        assert "a DICOMDIR index" in next(line["reason"] for line in found if "DICOMDIR" in line["source"])
        written = "".join(printed).encode() + b"".join(path.read_bytes() for path in out.iterdir())
        assert not [text for text in (*PATIENT_NAME.split("^"), BIRTH_DATE) if text.encode() in written]

        status, _, message = cli(command, bundle, disc / "DICOMDIR", "-o", out, "--force", *options)
        assert (status, "Give the folder that it is in" in message) == (1, True)
