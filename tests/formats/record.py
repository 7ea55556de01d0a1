"""Has a release write its stored formats, for test_formats.py. Never record a release twice.

    git archive COMMIT | tar -x -C OLD
    PYTHONPATH=OLD/runtime:OLD/build:OLD/calibration:OLD/tests python tests/formats/record.py [NAME]

The one departure from a user's bundle is the known answers' inputs: blocks, since speckle takes 900 kB.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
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


def spool():
    """Format 1, with a job in every state. Each image's Patient ID says which."""
    import shutil
    import threading
    from dataclasses import replace

    from radedge.archive.analyst import Analyst
    from radedge.node.desk import Desk
    from radedge.node.instances import Instance

    from radedge.cli.runs import recipe_of
    from radedge.node.spool import Spool, results_of
    from support.dicom import write_ultrasound
    from support.volumes import write_series, write_volume

    for name in ("0.1.0", "0.2.0"):
        with tarfile.open(HERE / f"{name}.tar.xz") as earlier:
            earlier.extractall(filter="data")
    store, desks = Spool(Path("spool")), []
    for bundle in ("radformer", "dbt"):
        how = {"device": "cpu", "engine": "auto", "pictures": False, "dicom": True}
        recipe = recipe_of(bundle, None, Path(), how, "fp32")
        recipe = replace(recipe, output=str(store.scratch / recipe.command))
        desks.append(Desk(recipe, Analyst(), store, 0, threading.Event()))

    def admit(*files, analyse=False):
        for file in files:
            copy = Path(shutil.copy(file, store.scratch / "arrived"))
            assert store.admit(copy, Instance.read(copy)) == "new"
        assert not analyse or any(desk.step() for desk in desks)

    def image(name, brightness=1):
        return write_ultrasound(Path(f"sent/{name}.dcm"), blocks((48, 64), 0) * brightness, PatientID=name)

    def series(name):
        return write_series(Path("sent", name), slices, name=name, PatientID=name)

    Path("sent").mkdir()
    slices = np.stack([blocks((48, 40), seed) for seed in range(4)]).astype(np.uint16)
    admit(*series("reported")[:2], analyse=True)
    admit(image("half-delivered"), analyse=True)
    reported, half = store.outbox()
    for result in *results_of(reported), results_of(half)[0]:
        store.delivered(result)
    store.release(reported)
    store.release(half)
    admit(image("outbox"), analyse=True)
    admit(image("blank", 0), analyse=True)
    gapped = series("gapped")
    admit(*gapped[:2], gapped[3], analyse=True)
    admit(image("working"))
    store.take(store.waiting()[0][1])
    admit(image("waiting"), *series("slices"), write_volume(Path("sent/v.dcm"), slices, PatientID="volume"))
    return "spool", "sent"


def training():
    """A tiny RadFormer's, stopped in the middle of its local stage."""
    from dataclasses import replace

    from radedge.cli.app import main as command
    from radedge_build.backbones import Backbone, Stage
    from radedge_build.train import loop, presets

    Path("labelled").mkdir()
    rows = ["path,label,split,x,y,width,height"]
    for seed in range(9):
        Image.fromarray(blocks((90, 120), seed)).save(f"labelled/{seed}.png")
        label = ("normal,{},,,,", "benign,{},30,20,30,25", "malignant,{},60,45,30,25")[seed % 3]
        rows.append(f"{seed}.png,{label.format('train' if seed < 6 else 'val')}")
    Path("labelled/labels.csv").write_text("\n".join(rows))
    presets.RADFORMER["tiny"] = replace(
        presets.RADFORMER["compact"],
        resnet=Backbone(4, tuple(Stage(1, n, n) for n in (4, 8, 8, 16)), bottleneck=False),
        bagnet=Backbone(3, (Stage(1, 2, 4), Stage(1, 4, 8), Stage(1, 4, 12), Stage(1, 4, 16))),
        hidden=4,
        imagenet="none",
        epochs=(1, 2, 1),
        batch=6,
    )

    def stop(name, *_):
        if name == "local 1/2":
            raise KeyboardInterrupt

    loop.report = stop
    arguments = ["train", "radformer", "labelled/labels.csv", "--preset", "tiny", "-o", "training"]
    with suppress(SystemExit):
        command(arguments)
    return "labelled", "training"


def halted():
    """A run of each command that was stopped after one result, and the lines of one that was not."""
    import shutil
    from unittest.mock import patch

    from radedge.archive.records import Records
    from radedge.cli.app import main
    from support.dicom import write_ultrasound
    from support.volumes import write_series

    def enter_one(records, number, lines, **options):
        if lines[0]["status"] == "ok" and any(row.status == "ok" for row in records.ledger.rows()):
            raise KeyboardInterrupt
        enter(records, number, lines, **options)

    for name in ("0.1.0", "0.2.0"):
        with tarfile.open(HERE / f"{name}.tar.xz") as earlier:
            earlier.extractall(filter="data")
    Path("cines").mkdir()
    for seed in range(3):
        write_ultrasound(Path(f"cines/{seed}.dcm"), [blocks((48, 96), seed + n) for n in range(2)])
        slices = np.stack([blocks((48, 40), seed + n) for n in range(2)]).astype(np.uint16)
        write_series(Path(f"series/{seed}"), slices, name=f"s{seed}-")
    shutil.copy("cines/0.dcm", "cines/0-again.dcm")
    enter = Records.enter
    for command, bundle, inputs in [("classify", "radformer", "cines"), ("screen", "dbt", "series")]:
        arguments = [command, bundle, inputs, "--no-pictures", "--workers", "0", "-o"]
        radedge(*arguments, f"{inputs}-whole")
        with (
            patch.object(Records, "enter", enter_one),
            patch("radedge.archive.run._WALK_SECONDS", 600),
            suppress(SystemExit),
        ):
            main([*arguments, f"{inputs}-halted"])
    return [name + end for name in ("cines", "series") for end in ("", "-halted", "-whole")]


def main(name=__version__):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        recorders = {"0.1.0": radformer, "0.2.0": dbt, "0.4.0": calibrated, "0.5.0-spool": spool}
        names = (recorders | {"0.5.0-training": training, "0.5.0-halted": halted})[name]()
        with tarfile.open(HERE / f"{name}.tar.xz", "x:xz") as archive:
            for each in names:
                archive.add(each)


if __name__ == "__main__":
    main(*sys.argv[1:])
