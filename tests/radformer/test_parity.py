"""The whole pipeline, at full size, against the outputs of the authors' code."""

import numpy as np
import pytest

import radedge
from support.places import CUDA_PLACES, PLACES, options_for
from support.shared import shared, shared_json


def run(bundle, place, precision, count=24):
    cases = shared_json("vectors/radformer_expected.json")["images"]
    assert len(cases) == 24
    frames = [radedge.read(shared("data/" + case["image"]))[0] for case in cases[:count]]
    with (
        options_for(place) as options,
        radedge.load(bundle, precision=precision, as_published=True, any_image=True, **options) as model,
    ):
        return list(zip(cases[:count], model.stream(frames), strict=True))


@pytest.mark.parametrize("place", PLACES)
def test_fp32_gives_the_authors_answers(full_bundle, place):
    for case, result in run(full_bundle, place, "fp32", count=8 if place in ("simulator", "torch") else 24):
        np.testing.assert_allclose(result.logits["global"], case["global_logits"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(result.heat_map, case["heat_map"], atol=1e-2, rtol=0)
        if not case["box_stable"] and list(result.roi.input_box) != case["box"]:
            continue
        assert (list(result.roi.input_box), result.roi.threshold) == (case["box"], case["otsu_threshold"])
        for head in ("local", "fusion"):
            np.testing.assert_allclose(result.logits[head], case[f"{head}_logits"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(result.probabilities, case["probabilities"], atol=1e-4, rtol=0)
        assert result.label == result.classes[case["predicted_class"]]
        at_kink = case["kink_margin"] < 2e-5
        for rank in ["local_contribution"] if at_kink else case["words"]:
            assert result.rankings[rank].ids.tolist() == case["words"][rank]["ids"]
            np.testing.assert_allclose(
                result.rankings[rank].weights, case["words"][rank]["weights"], rtol=1e-3
            )
        if not at_kink:
            top, expected = result.word_maps[0], case["top_word_map"]
            assert [top.mean(), top.max()] == pytest.approx([expected["mean"], expected["max"]], rel=1e-3)
            assert list(np.unravel_index(top.argmax(), top.shape)) == expected["argmax_yx"]


@pytest.mark.parametrize("place", ["openvino", *CUDA_PLACES])
def test_fp16_stays_close_wherever_the_box_holds(full_bundle, place):
    pairs = run(full_bundle, place, "fp16", count=24 if place.startswith("gpu") else 4)
    held = [(case, result) for case, result in pairs if list(result.roi.input_box) == case["box"]]
    assert len(held) >= len(pairs) / 2
    for case, result in held:
        assert result.provenance.gate == "not run"
        np.testing.assert_allclose(result.logits["fusion"], case["fusion_logits"], atol=0.05, rtol=0)
