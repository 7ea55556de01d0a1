"""A volume that is unlike the bundle's own gets no verdict."""

import cv2
import numpy as np
import pytest

import radedge
from radedge.errors import DeclinedError
from radedge.phantoms import breast
from support.shared import ROOT, shared

DEMO = ROOT / "engines/demo-dbt"
OWN = breast.volume(np.random.default_rng(0), ["cancer"], "L")[0][:12]
FOREIGN = np.random.default_rng(0).integers(1, 600, OWN.shape, np.uint16) * (OWN > 0)


@pytest.fixture(scope="module")
def model():
    with radedge.load(DEMO, "cpu", "fp32") as loaded:
        yield loaded


def test_a_foreign_volume_is_declined_after_a_few_slices(model):
    done = []
    with pytest.raises(DeclinedError, match="unlike the images that this model was made from"):
        model(FOREIGN, done.append)
    assert sum(done) == 6


def test_the_most_slices_decide_so_poor_outer_ones_do_not(model):
    result = model(np.concatenate([FOREIGN[:2], OWN[2:-2], FOREIGN[-2:]]))
    assert result.findings
    assert 0 < result.to_dict()["distance"] < 1
    with pytest.raises(DeclinedError):
        model(np.concatenate([OWN[:2], FOREIGN[2:]]))


def test_a_real_slice_is_declined_by_the_phantom_demo_unless_any_image_is_taken(model):
    path = shared("data/mammography/malignant/DBT-P01139_DBT-S01170_rcc_slice045.jpg")
    values = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    with pytest.raises(DeclinedError):
        model(values)
    with radedge.load(DEMO, "cpu", "fp32", any_image=True) as lenient:
        assert lenient(values).distance > 1
