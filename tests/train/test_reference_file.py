"""Training leaves a reference beside its checkpoint, from what the runtime would show the model."""

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.readers.labels import read_cases
from radedge_calibration import reference
from support.detectors import phantom, small_protopnet
from support.models import save


@pytest.fixture
def seen(monkeypatch):
    """The features that the reference is fitted to."""
    rows, fit = [], reference.fit

    def fitting(examples, *settings):
        rows.extend(example.rows[0] for example in examples)
        return fit(examples, *settings)

    monkeypatch.setattr(reference, "LEAST_PATIENTS", 5)
    monkeypatch.setattr(reference, "fit", fitting)
    return rows


def among(seen, result):
    return any(np.allclose(row, result.stage_means[0], rtol=1e-3, atol=1e-5) for row in seen)


def test_radformer(cli, scans, seen, tmp_path):
    assert cli("train", "radformer", scans, "--preset", "tiny", "--epochs", 1, "-o", tmp_path / "run")[0] == 0
    assert cli("build", "radformer", tmp_path / "run/radformer.safetensors", "-o", tmp_path / "b")[0] == 0
    with radedge.load(tmp_path / "b", "cpu", any_image=True) as model:
        own = [model(radedge.read(case.path)) for case in read_cases(scans)]
    assert sum(among(seen, result) for result in own) == len(seen) > 5
    assert np.median([result.distance for result in own]) < 1


def test_detector(cli, slices, seen, tmp_path):
    assert cli("train", "detector", slices, "--preset", "tiny", "--epochs", 1, "-o", tmp_path / "run")[0] == 0
    classifier = save(small_protopnet(), tmp_path / "protopnet.safetensors")
    parts = "--detector", tmp_path / "run/detector-v8.pt", "--classifier", classifier
    assert cli("build", "dbt", *parts, "-o", tmp_path / "b")[0] == 0
    with radedge.load(tmp_path / "b", "cpu", any_image=True) as model:
        own = [model(np.asarray(Image.open(path))) for path in slices.parent.glob("*.png")]
        other = model(phantom(0, (128, 96)))
    assert sum(among(seen, result) for result in own) >= 5
    assert np.median([result.distance for result in own]) < 1 < other.distance
