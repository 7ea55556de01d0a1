"""What is not tissue must not change a result, and a clean slice must not be changed."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import radedge
from radedge.core.contrast import stretch
from radedge.errors import BlankFrameError
from radedge.phantoms import breast
from radedge.pipelines.dbt.tissue import Cells, cleaned, may_need_cleaning, surveyed
from radedge.readers import as_volume
from support.shared import ROOT, shared

PHANTOM, (CANCER,) = breast.volume(np.random.default_rng(0), ["cancer"], "L")
SLICE = PHANTOM[CANCER.slice]


def spot(values, level, side=1, at=(320, 60)):
    values = values.copy()
    values[at[0] : at[0] + side, at[1] : at[1] + side] = level
    return values


def metal(values, level, at):
    """Blurred, as a reconstruction shows it, so that no gap lies between its values and the tissue's."""
    return (values + cv2.GaussianBlur(spot(np.zeros(values.shape), level, 5, at), (0, 0), 1.2)).astype("u2")


def text(values, level, at=(450, 36)):
    """It runs off the edge, where it could decide the turn."""
    ink = cv2.putText(np.zeros(values.shape, "u1"), "LCC", at, 0, 1.4, 255, 3, cv2.LINE_AA) / 255
    return np.rint(values * (1 - ink) + level * ink).astype("u2")


def raised(values, by=2000):
    return np.where(values > 0, values + by, 0).astype("u2")


FAULTS = {
    **{f"hot pixel at {level}": lambda v, level=level: spot(v, level) for level in (1023, 2047, 65535)},
    "hot column": lambda v: np.where(np.arange(v.shape[1]) == 40, 4095, v).astype("u2"),
    "clip": lambda v: spot(v, 1023, 4),
    "blurred clip": lambda v: metal(v, 3000, (320, 60)),
    **{f"text at {level}": lambda v, level=level: text(v, level) for level in (30, 300, 1023, 4095, 65535)},
    "text on the breast": lambda v: text(v, 750, (20, 330)),
    **{f"padding at {n}": lambda v, n=n: np.where(v == 0, n, v).astype("u2") for n in (500, 1023, 4095)},
    "uneven padding": lambda v: np.where(v == 0, 4000 + np.arange(v.shape[1]) % 7, v).astype("u2"),
    "padded border": lambda v: np.pad(v[:, :-12], ((0, 0), (0, 12)), constant_values=4095),
    "offset": raised,
    "dead pixel under an offset": lambda v: spot(v + 2000, 0, at=(5, 500)),
    "several": lambda v: spot(text(raised(v), 1023), 4095, 4),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_stretch_follows_the_tissue(fault):
    values = FAULTS[fault](SLICE)
    before, found = values.copy(), cleaned(values)
    assert found.set_aside
    assert np.mean(np.abs(stretch(found.values).astype(int) - stretch(SLICE)) > 4) < 0.004
    assert found.survey.tissue == pytest.approx(surveyed(SLICE).survey.tissue, abs=1)
    assert not found.survey.needs_turning("L")
    assert may_need_cleaning(Cells.of(values), None)
    assert np.array_equal(values, before)


@pytest.mark.parametrize("seed", [8, 9])
def test_no_fault_costs_any_of_a_lesion(seed):
    """Padding once made the fat of these look like air, and their cancers like markers."""
    slices, (cancer,) = breast.volume(np.random.default_rng(seed), ["cancer"], "L")
    for values in slices[1::5]:
        for name in FAULTS.keys() - {"text on the breast", "hot column"}:
            spoilt = FAULTS[name](values)
            assert np.array_equal(cleaned(spoilt).values[cancer.box.slices], spoilt[cancer.box.slices]), name


@pytest.mark.parametrize("lesion", ["mass", "calcifications"])
@pytest.mark.parametrize("offset", [0, 2000])
def test_a_lesion_that_outshines_a_fatty_breast_is_dimmed_and_not_erased(lesion, offset):
    where = np.zeros(SLICE.shape, "u1")
    if lesion == "mass":
        cv2.circle(where, (60, 320), 7, 1, -1)
    else:
        where[300:340:16, 40:80:16] = 1
    shape = cv2.GaussianBlur(where.astype(float), (0, 0), 1.2)
    fatty = SLICE // 4
    found = cleaned(raised(fatty + (400 * shape / shape.max()).astype("u2"), offset))
    assert "the excess brightness of spots" in found.set_aside
    assert found.survey.span[1] < offset + 2 * fatty.max()
    assert (found.values[where > 0] == found.survey.span[1]).all()


def test_a_saturated_mass_is_not_taken_for_the_text_that_has_its_value():
    where = cv2.circle(np.zeros(SLICE.shape), (60, 200), 12, 1, -1)
    values = np.minimum(SLICE + 900 * cv2.GaussianBlur(where, (0, 0), 4), 1023).astype("u2")
    found = cleaned(text(values, 1023, (20, 330)))
    assert found.set_aside
    assert np.array_equal(found.values[where > 0], values[where > 0])


def test_declared_padding_goes_at_any_level_unless_it_is_the_air():
    even = SLICE & ~np.uint16(1)
    assert np.array_equal(cleaned(np.where(even == 0, 101, even).astype("u2"), (101, 101)).values, even)
    assert cleaned(SLICE, (0, 3)).values is SLICE


def test_clean_slices_keep_their_pixels():
    noisy = SLICE + np.random.default_rng(0).integers(0, 30, SLICE.shape, "u2")
    calcified = metal(SLICE, 600, (320, 60))
    cluster = SLICE.copy()
    for row in range(300, 340, 8):
        for column in range(40, 80, 8):
            cluster[row - 1 : row + 2, column - 1 : column + 2] = [
                [500, 620, 500],
                [620, 750, 620],
                [500, 620, 500],
            ]
    saturated = np.minimum(SLICE, 340)
    narrow = np.maximum(SLICE, 390) - 390  # The cancer is left alone in black fat.
    noise = np.random.default_rng(0).integers(0, 1024, (2000, 300), "u2")
    for values in (*PHANTOM, SLICE * 4, SLICE + 2000, noisy, calcified, cluster, saturated, narrow, noise):
        assert cleaned(values).values is values


def test_real_slices_keep_their_pixels_and_need_not_leave_a_gpu():
    paths = sorted(shared("data/mammography").glob("*/*.jpg"))
    assert len(paths) > 150
    for path in paths:
        values = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype("u2") * 4
        assert not may_need_cleaning(Cells.of(values), (0, 0)), path.name


def test_a_narrow_window_loses_none_of_a_real_slices_tissue():
    for path in sorted(shared("data/mammography").glob("*/*.jpg"))[12:100:29]:
        values = (2 * cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype(int) - 120).clip(0, 255).astype("u2")
        assert cleaned(values).values is values, path.name


def test_metal_and_text_leave_a_real_slice_as_it_was():
    path = shared("data/mammography/malignant/DBT-P01139_DBT-S01170_rcc_slice045.jpg")
    values = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype("u2") * 4
    found = cleaned(text(metal(values, 4000, (1200, 1800)), 600, (50, 80)))
    assert found.survey == surveyed(values).survey
    assert np.count_nonzero(found.values != values) < 1000


@pytest.fixture(scope="module")
def model():
    with radedge.load(ROOT / "engines/demo-dbt", "cpu", "fp32") as loaded:
        yield loaded


def screened(model, fault, **fields):
    slices = np.stack([fault(values) for values in PHANTOM[CANCER.slice - 1 : CANCER.slice + 2]])
    return model(replace(as_volume(slices), laterality="L", **fields))


@pytest.mark.parametrize(
    "fault",
    [
        FAULTS["several"],
        FAULTS["padding at 4095"],
        lambda v: metal(v, 3000, (CANCER.box.y0 + 12, CANCER.box.x0 + 12)),
    ],
)
def test_a_cancer_is_found_and_classed_as_without_the_fault_and_the_result_says_so(model, fault):
    (expected,), result = screened(model, np.copy).findings, screened(model, fault)
    (found,) = result.findings
    assert found.label == expected.label == "cancer"
    assert found.box.iou(expected.box) > 0.9
    assert found.score == pytest.approx(expected.score, abs=0.05)
    assert found.crop.mean() == pytest.approx(expected.crop.mean(), abs=6)
    assert not result.turned
    assert result.notes[0].startswith("Set aside before the search: ")
    assert result.notes[0].endswith(", on slices 1 to 3.")


def test_a_volume_of_nothing_but_text_is_blank(model):
    with pytest.raises(BlankFrameError, match="blank, but for"):
        screened(model, lambda values: text(0 * values, 1023))


def test_as_published_nothing_is_set_aside_and_boxes_merge_only_within_a_quarter_of_the_slices(model):
    assert len(screened(model, np.copy).findings) == 1
    with radedge.load(
        ROOT / "engines/demo-dbt", "cpu", "fp32", as_published=True, any_image=True
    ) as published:
        assert len(screened(published, np.copy).findings) == 3
        result = screened(published, FAULTS["hot pixel at 65535"])
    assert not result.findings
    assert not result.notes
