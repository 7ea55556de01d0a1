"""A variant that screens in a lower precision gives FP32's findings."""

from dataclasses import replace

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.core.geometry import overlaps
from radedge.errors import DeclinedError
from radedge.phantoms import breast
from radedge.pipelines.dbt import second_look
from radedge.pipelines.dbt.host_steps import HostDetection
from radedge.pipelines.dbt.lesions import link_3d
from radedge.pipelines.dbt.second_look import Margins, candidates, doubtful
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import MAX_BOXES, NOT_FINITE, Settings
from radedge.readers import as_volume
from support.gpu_decoder import with_decoder
from support.shared import ROOT
from support.volumes import write_volume

DEMO = Bundle.open(ROOT / "engines/demo-dbt")
SETTINGS = replace(Settings.of(DEMO), confidence=0.1)
_SLICES, (_LESION,) = breast.volume(np.random.default_rng(0), ["cancer"], "L")
_CLEAR = breast.volume(np.random.default_rng(1), [], "L")[0]
BUSY = _SLICES[_LESION.slice - 2 : _LESION.slice + 3]
QUIET = np.concatenate([_CLEAR[:7], BUSY[1:4], _CLEAR[7:10]])


def with_margins(**changes):
    variant = DEMO.manifest.variants["int8"]
    margins = replace(Margins(score=0.8, distance=0.05, region=38), **changes).stored()
    return replace(DEMO, manifest=DEMO.manifest.with_variant("int8", replace(variant, margins=margins)))


@pytest.fixture(scope="module")
def fp32():
    with radedge.load(DEMO, "cpu", "fp32", region=False) as model:
        yield model


@pytest.fixture(scope="module")
def int8():
    with radedge.load(with_margins(region=0), "cpu", "int8") as model:
        yield model


def findings_of(result):
    return result.to_dict()["findings"]


def ensemble(by_detector):
    kept, found = np.zeros((2, 1, MAX_BOXES, 5)), np.zeros((1, 2 * MAX_BOXES, 5))
    for rows, boxes in zip(kept, by_detector, strict=True):
        for box in sorted(boxes[boxes[:, 4] > SETTINGS.confidence], key=lambda box: -box[4]):
            if not (overlaps(box, rows[0]) > SETTINGS.nms_iou).any():
                rows[0, np.count_nonzero(rows[0, :, 4])] = box
    HostDetection(SETTINGS).ensemble(*kept, found)
    return found[0, found[0, :, 4] > 0]


def made_up_volume(random, count):
    """Each detector's boxes by slice, for lesions that rise and fall through the threshold: with logits."""
    slices = [([], []) for _ in range(count)]
    for column in range(random.integers(1, 4)):
        box = np.array([0, 0, 80, 80]) + 300 * column
        peaks = random.uniform(0, count, random.integers(1, 3))
        for detector, top in enumerate(random.uniform(-3, 3) + random.normal(0, 1, 2)):
            for depth in range(count):
                logit = top - np.abs(depth - peaks).min() ** 2 / 6 + random.normal(0, 0.2)
                slices[depth][detector].append([*(box + random.normal(0, 2, 4)), logit])
    return [[np.array(rows) for rows in each] for each in slices]


def scored(rows, noise=0):
    return np.column_stack([rows[:, :4], 1 / (1 + np.exp(-rows[:, 4] - noise))])


@pytest.mark.parametrize("least_score", [0, 0.3])
def test_any_screener_within_its_margin_gives_fp32s_findings_and_spares_most_slices(least_score, monkeypatch):
    monkeypatch.setattr(Settings, "least_score", least_score)
    random, count, margin, looks = np.random.default_rng(0), 40, 0.4, 0

    def findings(layers):
        found = link_3d(layers, range(count), (1000, 1000), SETTINGS.merge_iou)
        return [each for each in found if each.score >= least_score]

    for _ in range(20):
        volume = made_up_volume(random, count)
        exact = [ensemble(list(map(scored, each))) for each in volume]
        noisy = [[scored(r, random.uniform(-margin, margin, len(r))) for r in each] for each in volume]
        screened, known = {n: candidates(each, SETTINGS, margin) for n, each in enumerate(noisy)}, {}
        while wanted := doubtful(known, screened, (), count, SETTINGS):
            known |= {depth: exact[depth] for depth in wanted}
            screened = {depth: rows for depth, rows in screened.items() if depth not in wanted}
        firm = {depth: rows[rows[:, 5] > 0, :5] for depth, rows in screened.items()}
        assert findings([(known | firm)[depth] for depth in range(count)]) == findings(exact)
        looks += len(known)
    assert looks < 20 * count / 2


def test_a_faint_box_that_a_neighbour_only_just_absorbs_gets_a_second_look():
    rows = {depth: [0, 0, 100, 100, 0.9 if depth == 6 else 0.6] for depth in range(2, 9)}
    rows[4] = [60, 0, 160, 100, 0.2]  # Its IoU with the others is 0.25, so FP32 lists it apart.
    screened = {depth: candidates([np.array([row])] * 2, SETTINGS, 1.0) for depth, row in rows.items()}
    assert 4 in doubtful({}, screened, (), 12, SETTINGS)


def test_a_quiet_volume_is_screened_and_has_fp32s_findings(fp32, int8):
    done = []
    result = int8(QUIET, done.append)
    assert result.findings
    assert findings_of(result) == findings_of(fp32(QUIET))
    assert result.to_dict()["second_look"]["reason"] == "candidates"
    assert result.second_look.screened == len(QUIET) - 3
    assert result.second_look.fp32 <= 8
    assert sum(done) == len(QUIET)


def test_a_slice_that_was_screened_whole_is_not_decoded_again(int8):
    decoded = []
    int8(replace(as_volume(QUIET), decode=lambda index: decoded.append(index) or QUIET[index]))
    assert sorted(decoded) == list(range(len(QUIET)))


def test_a_busy_volume_is_never_screened(fp32, int8):
    result = int8(BUSY)
    assert result.second_look == (0, len(BUSY), "busy")
    assert findings_of(result) == findings_of(fp32(BUSY))


@pytest.mark.parametrize("options", [{"stride": 2}, {"as_published": True}])
def test_other_ways_to_search_have_fp32s_findings_too(options):
    with (
        radedge.load(with_margins(region=0), "cpu", "int8", **options) as model,
        radedge.load(DEMO, "cpu", "fp32", region=False, **options) as reference,
    ):
        result = model(QUIET)
        assert findings_of(result) == findings_of(reference(QUIET))
    assert result.second_look.screened


def test_a_slice_on_which_the_screener_overflows_runs_in_fp32(fp32, int8, monkeypatch):
    run = DetectionSequence.run

    def overflowing(sequence, steps, engines, frames, buffers):
        run(sequence, steps, engines, frames, buffers)
        if sequence.settings.confidence < fp32.settings.confidence:
            buffers["detector0_kept"][...], buffers["detector1_kept"][...] = 0, 0
            buffers["detector1_flags"][...] = NOT_FINITE

    monkeypatch.setattr(DetectionSequence, "run", overflowing)
    result = int8(QUIET)
    assert result.second_look.fp32 == len(QUIET)
    assert findings_of(result) == findings_of(fp32(QUIET))


def test_a_decline_is_always_fp32s(fp32, int8):
    foreign = np.random.default_rng(0).integers(1, 600, QUIET.shape, np.uint16) * (QUIET > 0)
    mostly = foreign.copy()
    mostly[[0, 3, 4]] = _CLEAR[:3]  # These run first, so the rest are screened.
    for volume in (foreign, mostly):
        with pytest.raises(DeclinedError) as expected:
            fp32(volume)
        with pytest.raises(DeclinedError) as found:
            int8(volume)
        assert str(found.value) == str(expected.value)


def test_a_volume_unlike_the_reference_is_not_screened_even_with_any_image():
    foreign = np.random.default_rng(0).integers(1, 600, QUIET[:4].shape, np.uint16) * (QUIET[:4] > 0)
    with radedge.load(with_margins(region=0), "cpu", "int8", any_image=True) as model:
        assert model(foreign).second_look == (0, 4, "busy")


def test_a_volume_that_may_be_near_the_limit_runs_whole_in_fp32(fp32):
    with radedge.load(with_margins(region=0, distance=1.0), "cpu", "int8") as model:
        result = model(QUIET)
    assert result.second_look == (len(QUIET) - 3, len(QUIET), "distance")
    assert result.distance == fp32(QUIET).distance


def test_slices_are_screened_at_half_size_unless_they_need_cleaning(tmp_path, monkeypatch):
    monkeypatch.setattr(second_look, "can_halve", lambda settings, shape: True)
    slices = QUIET.copy()
    slices[1, 300:304, 100:104] = 4095
    volume, decoded = radedge.read(write_volume(tmp_path / "a.dcm", slices, BitsStored=12)), []
    counted = replace(volume, decode=lambda index: decoded.append(index) or volume.decode(index))
    with (
        radedge.load(with_margins(halved=True, score=2.0), "cpu", "int8", any_image=True) as model,
        radedge.load(DEMO, "cpu", "fp32", region=False) as reference,
    ):
        result, expected = model(counted), reference(volume)
    assert [(each.box, each.slice_range) for each in result.findings] == [
        (each.box, each.slice_range) for each in expected.findings
    ]
    assert result.notes == expected.notes != ()
    assert 1 in decoded
    assert len(decoded) <= result.second_look.fp32 + 1 < len(slices)


def test_no_slice_is_halved_once_a_whole_one_has_needed_cleaning(tmp_path, monkeypatch):
    monkeypatch.setattr(second_look, "can_halve", lambda settings, shape: True)
    slices = _CLEAR[:6].copy()
    slices[0, 300:304, 100:104] = 4095
    volume = radedge.read(write_volume(tmp_path / "a.dcm", slices, BitsStored=12))
    streams = volume.codestreams._replace(halved=lambda index: pytest.fail(f"slice {index} was halved"))
    with radedge.load(with_margins(halved=True, region=0), "cpu", "int8", any_image=True) as model:
        assert model(replace(volume, codestreams=streams)).second_look.screened


def test_a_gpu_that_holds_the_slices_takes_the_same_second_look(simulator, tmp_path, fp32):
    volume = radedge.read(write_volume(tmp_path / "a.dcm", QUIET[2:10, 64:-64]))
    with with_decoder(with_margins(), simulator, precision="int8", any_image=True) as (model, _):
        result = model(volume)
    with radedge.load(DEMO, "cpu", "fp32", region=False, any_image=True) as reference:
        expected = reference(volume)
    assert result.second_look.screened > 0
    assert 3 < result.second_look.fp32 < len(volume)
    assert [(each.box, each.slice_range) for each in result.findings] == [
        (each.box, each.slice_range) for each in expected.findings
    ]


def test_a_variant_with_no_margins_runs_alone_as_in_earlier_releases():
    variant = replace(DEMO.manifest.variants["int8"], margins={})
    with radedge.load(
        replace(DEMO, manifest=DEMO.manifest.with_variant("int8", variant)), "cpu", "int8"
    ) as model:
        assert "second_look" not in model(BUSY[:1]).to_dict()
