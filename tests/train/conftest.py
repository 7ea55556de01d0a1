from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from radedge_build.backbones import Backbone, Stage
from radedge_build.train import folder, loop, presets
from radedge_build.train.phantoms import write_ultrasound
from support.volumes import write_volume

_RESNET = Backbone(4, tuple(Stage(1, n, n) for n in (4, 8, 8, 16)), bottleneck=False)
_BAGNET = Backbone(3, (Stage(1, 2, 4), Stage(1, 4, 8), Stage(1, 4, 12), Stage(1, 4, 16)))
_TINY = {
    "RADFORMER": {
        "resnet": _RESNET,
        "bagnet": _BAGNET,
        "imagenet": "none",
        "bagnet_weights": "none",
        "batch": 6,
        "rate": 0.01,
        "thrifty": False,
    },
    "DETECTOR": {"width": 0.0625, "size": 64, "batch": 16},
    "PROTOPNET": {"resnet": _RESNET, "add_ons": (8, 8), "prototypes": 2, "imagenet": "none", "dropout": 0.1},
}


@pytest.fixture(autouse=True)
def _tiny_presets(monkeypatch):
    monkeypatch.setattr(folder, "keep_freed_memory", lambda: None)  # It would outlast the test.
    for name, changes in _TINY.items():
        table = getattr(presets, name)
        monkeypatch.setitem(table, "tiny", replace(table["compact"], **changes))


@pytest.fixture
def stop_after(monkeypatch):
    """Ctrl-C, once, just after each of these epochs."""

    def arrange(*names):
        left = set(names)

        def report(name, figures, seconds):
            if name in left:
                left.remove(name)
                raise KeyboardInterrupt

        monkeypatch.setattr(loop, "report", report)

    return arrange


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    write_ultrasound(folder, 15, seed=0)
    return folder / "labels.csv"


def lesion_slice(number, label, box):
    """Tissue on the left, with a plain square if benign and a striped one if not."""
    values = np.random.default_rng(number).normal(300, 20, (128, 96)) * (np.arange(96) < 80)
    x, y, side = box
    values[y : y + side, x : x + side] += 400 * (1 if label == "benign" else np.arange(side) % 4 < 2)
    return values.astype(np.uint16)


@pytest.fixture(scope="session")
def slices(tmp_path_factory):
    """A table of 30 slices with a lesion and 3 without, each of its own patient."""
    folder, lines = tmp_path_factory.mktemp("slices"), ["path,label,patient,x,y,width,height"]
    for number in range(33):
        label, box = ("benign", "cancer")[number % 2], (10 + number, 90 - 2 * number, 28 * (number < 30))
        Image.fromarray(lesion_slice(number, label, box)).save(folder / f"{number}.png")
        cells = f"{label},P{number},{box[0]},{box[1]},28,28" if box[2] else f"normal,P{number},,,,"
        lines.append(f"{number}.png,{cells}")
    (folder / "boxes.csv").write_text("\n".join(lines) + "\n")
    return folder / "boxes.csv"


@pytest.fixture
def collection(tmp_path):
    """BCS-DBT's layout: a left view stored the wrong way round, in a folder that the downloader renamed."""
    stored = tmp_path / "data/Breast-Cancer-Screening-DBT/P1/study/7.000000-NA-123/1-1.dcm"
    stored.parent.mkdir(parents=True)
    write_volume(stored, np.stack([lesion_slice(n, "benign", (10, 20, 24))[::-1, ::-1] for n in range(24)]))
    listed = "Breast-Cancer-Screening-DBT/P1/study/7.000000-123/1-1.dcm"
    (tmp_path / "paths.csv").write_text(f"PatientID,StudyUID,View,descriptive_path\nP1,S1,lcc,{listed}\n")
    header = "PatientID,StudyUID,View,Subject,Slice,X,Y,Width,Height,Class,AD,VolumeSlices"
    (tmp_path / "boxes.csv").write_text(
        f"{header}\nP1,S1,lcc,0,8,10,20,24,24,benign,0,24\nP1,S1,lcc,1,18,50,90,8,8,cancer,0,24\n"
    )
    return tmp_path / "boxes.csv", tmp_path / "paths.csv", tmp_path / "data"
