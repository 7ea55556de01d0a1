"""What the gate admits and refuses, and how the fallback mends it."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import radedge
from radedge.bundle import Bundle
from radedge.core.geometry import Box
from radedge.engines.graphs import layer_of
from radedge_calibration.cases import Case, distinct, split, unseen
from radedge_calibration.gate import comparator_of
from radedge_calibration.measures import compare_decisions, failures_of, judge, malignant_classes
from radedge_calibration.stages import MAX_SAMPLES, Fallback, Sampler, Stage
from radedge_calibration.tomosynthesis import Found, Outcome, match
from radedge_calibration.ultrasound import margin_for
from support.shared import ROOT
from support.variants import contents, failures_in, manifest_of, measures_of

FAST = "--method", "minmax", "--device", "cpu"


@pytest.fixture
def tamper(monkeypatch):
    """The variant becomes FP32 with one fault, so that nothing else can fail it."""

    def install(change):
        def lowered(stage, layers):
            model = onnx.ModelProto()
            model.CopyFrom(stage._model)
            model.doc_string = "Not the reference's file."
            change(model, layers)
            return model

        monkeypatch.setattr(Stage, "lowered", lowered)
        monkeypatch.setattr(Stage, "calibrate", lambda stage, method: None)

    return install


def after(model, ending, kind, *constants, **attributes):
    """Passes the output whose name has this ending through one more operator."""
    for name in (output.name for output in model.graph.output if output.name.endswith(ending)):
        for node in model.graph.node:
            for values in (node.input, node.output):
                values[:] = ["true" if value == name else value for value in values]
        names = [f"fault{number}" for number in range(len(constants))]
        model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        model.graph.node.append(helper.make_node(kind, ["true", *names], [name], **attributes))


def failed(folder):
    return failures_in(folder)


def test_a_variant_that_keeps_the_class_but_moves_the_words_is_refused(cli, demo, scans, tamper):
    tamper(lambda model, _: after(model, "word_scores", "Gather", np.roll(np.arange(128), 1), axis=2))
    status, table, _ = cli("calibrate", demo, scans, "--no-fallback", *FAST)
    measures = measures_of(demo)
    assert (status, failed(demo)) == (1, ["word_overlap"])
    assert (measures["same_class"], measures["probability_shift"], measures["cases"]) == (1, 0, 50)
    assert next(line for line in table.splitlines() if "word overlap" in line).endswith("FAILED")
    with radedge.load(demo, "cpu") as model:
        assert model.provenance.precision == "fp32"


def test_a_variant_that_moves_the_region_is_refused(cli, demo, scans, tamper):
    tamper(lambda model, _: after(model, "channel_sum", "Gather", np.arange(7)[::-1].copy(), axis=2))
    assert cli("calibrate", demo, *sorted(scans.glob("*.png"))[:12], "--no-fallback", *FAST)[0] == 1
    assert "roi_iou" in failed(demo)


@pytest.mark.parametrize(
    ("factor", "faults"), [(0.9, []), (0.01, ["findings_changed", "cancers_missed", "boxes_screened"])]
)
def test_a_screener_that_squashes_scores_gets_a_wider_margin_or_is_refused(
    cli, demo_dbt, slices, tamper, factor, faults
):
    tamper(lambda model, _: after(model, "_confidence", "Mul", np.array(factor, "f4")))
    status, *_ = cli("calibrate", demo_dbt, slices, "--labels", slices, "--no-fallback", *FAST)
    assert failed(demo_dbt) == faults
    assert status == bool(faults)
    assert (manifest_of(demo_dbt)["variants"]["int8"]["margins"]["score"] > 0.8) == (not faults)
    assert measures_of(demo_dbt)["sensitivity"] > 0.9


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"box": Box(1, 0, 51, 50), "score": 0.604}, []),
        ({"box": Box(2, 0, 50, 50)}, ["findings_changed"]),
        ({"score": 0.606}, ["findings_changed"]),
        ({"screened": False}, ["findings_changed", "cancers_missed"]),
        ({"label": "benign"}, ["same_class", "malignant_lost"]),
        ({"detector_class": "mass"}, ["same_class"]),
        ({"prototypes": {0: Box(20, 20, 40, 40)}}, ["prototype_iou"]),
    ],
)
def test_a_finding_must_keep_its_box_score_class_and_prototypes(change, faults):
    found = Found(
        Box(0, 0, 50, 50), 0, 0.6, np.array([0.4, 0.6]), {0: Box(0, 0, 9, 9)}, (0, 0), label="cancer"
    )
    old, new = ([Outcome([each], [])] * 50 for each in (found, found._replace(**change)))
    comparator = comparator_of(Bundle.open(ROOT / "engines/demo-dbt"))
    assert failures_of(judge(comparator.compare([Case(range(1), "")] * 50, old, new).values, {})) == faults


def test_the_fallback_finds_the_one_layer_that_does_harm(cli, demo, scans, tamper):
    culprit = "local_branch.layer2.0.conv2"

    def spoil(model, layers):
        for conv in (n for n in model.graph.node if n.op_type == "Conv" and layer_of(n) == culprit):
            (tensor,) = (each for each in model.graph.initializer if each.name == conv.input[1])
            if culprit in layers:
                tensor.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))

    tamper(spoil)
    status, table, _ = cli("calibrate", demo, scans, "--labels", scans / "labels.csv", *FAST)
    variant = manifest_of(demo)["variants"]["int8"]
    calibration = variant["calibration"]
    assert (status, variant["gate"]) == (0, "passed")
    assert [bool(attempt["failed"]) for attempt in calibration["attempts"]] == [True, False]
    assert culprit in calibration["stages"]["local"]["raised"]
    assert culprit in table
    assert calibration["share"] > 0.75
    assert measures_of(demo)["accuracy"] == measures_of(demo)["accuracy_fp32"] > 0.9


def test_a_hopeless_variant_does_not_replace_one_that_passed(cli, demo, scans, tamper, monkeypatch):
    tamper(lambda model, _: after(model, "_pooled", "Neg"))
    monkeypatch.setattr(Stage, "sensitivity", property(lambda stage: dict.fromkeys(stage.layers, 1.0)))
    before = contents(demo)
    status, table, messages = cli("calibrate", demo, scans, *FAST)
    assert (status, "the gate failed" in table, "keeps the int8 variant" in messages) == (1, True, True)
    assert contents(demo) == before


def test_a_margin_leaves_room_beyond_the_largest_movement_and_more_when_cases_are_few():
    assert margin_for([], 0.05) == 0.05
    assert margin_for([0.01] * 99 + [-0.4], 0.05) == 0.6
    assert margin_for([0.01] * 11 + [-0.4], 0.05) > 1.2
    assert margin_for([0.4, -0.4] * 50, 0.05) == 2


def test_an_overflow_fails_the_gate_even_if_it_is_rare():
    values = {"cases": 5000, "unanswered": 1, "same_class": 1.0, "roi_iou": None}
    assert failures_of(judge(values, {})) == ["unanswered", "roi_iou"]


def test_one_changed_verdict_fails_among_a_thousand_cases():
    expected = np.tile([0.0, 0.49, 0.51], (1000, 1))
    found = expected.copy()
    found[0] = 0.0, 0.51, 0.49
    classes = ("normal", "benign", "Malignant")
    lost, gained = (
        compare_decisions(*pair, classes).values for pair in ((expected, found), (found, expected))
    )
    assert failures_of(judge(lost, {})) == ["same_class", "malignant_lost"]
    assert failures_of(judge(gained, {})) == ["same_class"]
    assert malignant_classes(("Normal", "polyp", "benign", "stone")) == [1, 3]


def test_findings_pair_one_to_one_with_their_nearest():
    random = np.random.default_rng(0)
    for _ in range(50):
        corners = random.integers(0, 60, (random.integers(12), 3)).tolist()
        old = tuple(Found(Box(x, y, x + 30, y + 30), z, 0.5, None, {}) for x, y, z in corners)
        new = tuple(old[place] for place in random.permutation(len(old)))
        assert all(a[:2] == b[:2] for a, b in match(old, new, 0.3, 15))
        assert len(match(old, new, 0.3, 15)) == len(match(old, new + new, 0.3, 15)) == len(old)
        assert len(match(old, new[1:], 0.3, 15)) == len(new[1:])
        assert not match(old, tuple(each._replace(slice=100) for each in new), 0.3, 15)


def test_no_image_or_patient_both_calibrates_and_judges():
    random = np.random.default_rng(0)
    for count in [1, 2, 3, *random.integers(4, 700, 40)]:
        named, marked = (random.random(2) < 0.5).tolist()
        given = [
            Case(None, f"{random.integers(4 * count):05}", None, f"p{p}" * named, marked and p % 3 == 0)
            for p in random.integers(count, size=count).tolist()
        ]
        cases = distinct(given)
        chosen, judges = split(cases, 128, 50)
        assert 1 <= len(chosen) <= 128
        assert not {c.digest for c in chosen} & {c.digest for c in judges}
        assert not ({c.patient for c in chosen} & {c.patient for c in judges}) - {""}
        assert unseen(cases, [case.digest for case in chosen]) == judges
        assert [c.digest for c in distinct(given[::-1])] == [c.digest for c in cases]
        if not (named or marked):
            assert len(judges) == len(cases) - len(chosen) >= min(50, len(cases) - 8)


def test_samples_are_bounded_and_favour_slices_with_lesions(demo_dbt, monkeypatch):
    from radedge.bundle.manifest import Signature

    weight = comparator_of(Bundle.open(demo_dbt)).sample_weight
    sampler = Sampler({"d": Signature({"image": (1,)}, {"d_confidence": (1,)}, "")}, weight)
    for number in range(3000):
        sampler({"image": np.full((1, 1), number), "d_confidence": np.full((1, 1), number % 20 == 0)})
    numbers = [sample["image"].item() for sample in sampler.of("d")]
    assert (len(set(numbers)), sampler.runs["d"]) == (MAX_SAMPLES, 3000)
    assert 0.25 < np.mean(np.mod(numbers, 20) == 0) < 0.75
    monkeypatch.setattr("radedge_calibration.stages.MAX_BYTES", 80)
    sampler({"image": np.zeros((1, 1), int), "d_confidence": np.zeros((1, 1))})
    assert len(sampler.of("d")) == 10


def test_a_small_stage_that_drifts_costs_no_other_stage_its_precision():
    def stage(work):
        layers = [f"layer{n}" for n in range(10)]
        each = dict.fromkeys(layers, 0.1)
        return SimpleNamespace(layers=layers, work=dict.fromkeys(layers, work), sensitivity=each)

    stages = {"detector": stage(99), "classifier": stage(1)}
    fallback = Fallback(
        stages, dict.fromkeys(stages, 1), lambda plan: {"logits": float("classifier" in plan)}
    )
    plan = fallback.after({name: each.layers for name, each in stages.items()}, {"logits"})
    assert plan == {"detector": stages["detector"].layers, "classifier": []}
