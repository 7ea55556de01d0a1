"""Searching every Nth slice, and then around the hits."""

import numpy as np
import pytest

import radedge
from radedge.core.volumes import Volume
from radedge.errors import BlankFrameError, UsageError
from radedge.phantoms import breast
from radedge.pipelines.dbt.lesions import link_3d, link_reach
from radedge.pipelines.dbt.search import rounds
from support.detectors import phantom
from support.shared import ROOT

DEMO = ROOT / "engines/demo-dbt"


def test_a_run_of_hits_is_searched_whole_or_not_at_all_and_no_slice_twice():
    random = np.random.default_rng(0)
    for _ in range(300):
        count, stride = int(random.integers(1, 40)), int(random.integers(1, 7))
        depths, hits, seen = random.permutation(count).tolist(), random.random(count) < 0.5, []
        for indices in rounds(depths, stride, seen, hits[depths].__getitem__, 1):
            seen += indices
        expected = set(range(0, count, stride))
        for run in np.split(np.arange(count), np.flatnonzero(np.diff(hits)) + 1):
            if hits[run[0]] and (run % stride == 0).any():
                expected |= set(range(max(run[0] - 1, 0), min(run[-1] + 2, count)))
        assert sorted(depths[index] for index in seen) == sorted(expected)


def test_a_lesion_with_gaps_is_found_whole_and_once_or_not_at_all():
    random = np.random.default_rng(0)
    for _ in range(100):
        count, stride = int(random.integers(1, 70)), int(random.integers(2, 7))
        boxes = [
            np.array([[0, 0, 9, 9, random.random()]])[: int(random.random() < 0.4)] for _ in range(count)
        ]
        seen, hits = [], [len(each) > 0 for each in boxes]
        for indices in rounds(range(count), stride, seen, hits.__getitem__, link_reach(count)):
            seen += indices
        searched = [each[: int(index in seen)] for index, each in enumerate(boxes)]
        found, expected = (set(link_3d(each, range(count), (9, 9), 0.3)) for each in (searched, boxes))
        assert found <= expected


@pytest.fixture(scope="module")
def model():
    with radedge.load(DEMO, "cpu", "fp32", region=False, stride=3, any_image=True) as loaded:
        yield loaded


def volume_of(slices, decoded):
    def decode(index):
        decoded.append(index)
        return slices[index]

    return Volume(None, tuple(reversed(range(len(slices)))), decode, None, "R")


def test_a_lesion_gets_the_same_finding_and_skipped_slices_are_not_decoded(model, monkeypatch):
    slices, _ = breast.volume(np.random.default_rng(0), ["cancer"], "L")
    decoded, done = [], []
    result = model(volume_of(slices, decoded), done.append)
    assert result.searched == len(set(decoded)) < sum(done) == len(slices)
    monkeypatch.setattr(model, "stride", 1)
    expected = model(volume_of(slices, []))
    assert expected.searched == len(slices)
    assert expected.findings
    assert result.to_dict()["stride"] == 3
    assert result.to_dict()["findings"] == expected.to_dict()["findings"]


def test_the_first_slice_that_shows_anything_decides_the_turn_even_off_the_stride(model):
    slices = np.zeros((7, 60, 50), np.uint16)
    with pytest.raises(BlankFrameError, match="all 7 slices"):
        model(volume_of(slices, []))
    slices[2], slices[3:] = phantom(0, (60, 50)), phantom(0, (60, 50), "R")
    result = model(volume_of(slices, []))
    assert result.turned
    assert result.notes == ("Blank, and so not searched: slices 1 to 2.",)


@pytest.mark.parametrize("stride", [0, -1, 1.5])
def test_a_stride_is_a_whole_number_from_one(stride):
    with pytest.raises(UsageError, match="whole number"):
        radedge.load(DEMO, stride=stride)
