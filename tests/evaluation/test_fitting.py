"""Fitting a decision, storing it, and its use by every result."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.core.classes import (
    Classes,
    calibrated_odds,
    decision_logits,
    margin_of,
    probabilities_of,
    suspicion,
)
from radedge.core.decision import Decision
from radedge.errors import UsageError
from radedge.evaluation import evaluate_detections, evaluate_run, fit_decision, store_fit
from radedge.phantoms import breast, ultrasound
from radedge.pipelines.radformer.clips import decide, tipping_point
from support.runs import THREE, TWO, finding, frame_line, volume_line, write_run, write_table
from support.shared import ROOT

pytestmark = pytest.mark.usefixtures("no_plot")

ULTRASOUND, DBT = (ROOT / "engines" / name for name in ("demo-ultrasound", "demo-dbt"))


def images(count, seed=0, decision=None, split="", gap=1.0):
    """Every other one is malignant. The model's log odds are three times the true ones."""
    random, classes = np.random.default_rng(seed), Classes(THREE, None, decision)
    odds = 6 * gap * random.normal(gap * (np.arange(count) % 2 * 2 - 1), 1)
    lines = [frame_line(f"{seed}-{n}.png", [-40, 0, each], classes) for n, each in enumerate(odds.tolist())]
    write_run("run", lines, classes=classes, model=Bundle.open(ULTRASOUND).model_hash)
    return write_table(
        "labels.csv", "path,label,split", [f"{seed}-{n}.png,{1 + n % 2},{split}" for n in range(count)]
    )


def volumes(count, decision=None):
    """Each has three false findings, and every other one a cancer."""
    random, classes = np.random.default_rng(1), Classes(TWO, None, decision)
    lines = []
    for n in range(count):
        found = [(random.uniform(0.1, 0.6), random.normal(-1), x) for x in (500, 900, 1300)]
        found += [(random.uniform(0.4, 0.9), random.normal(2), 100)] * (n % 2)
        listed = [
            finding(*each, classes) for each in found if not decision or each[0] >= decision.least_score
        ]
        lines.append(volume_line(f"S{n}", "lcc", listed))
    write_run("run", lines, "screen", classes, model=Bundle.open(DBT).model_hash)
    boxes = [f"S{n},lcc,100,100,50,50,20,40,cancer" for n in range(1, count, 2)]
    return evaluate_detections(
        "run",
        write_table("boxes.csv", "StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices,Class", boxes),
        write_table("labels.csv", "StudyUID,View", [f"S{n},lcc" for n in range(count)]),
    )


def with_decision(bundle, decision):
    folder = shutil.copytree(bundle, "fitted", dirs_exist_ok=True)
    Path(folder, "manifest.json").write_text(
        Bundle.open(bundle).manifest.with_decision(decision.to_dict()).to_json()
    )
    return folder


@pytest.mark.parametrize("target", ["sensitivity", "specificity"])
def test_a_fit_holds_on_new_cases_and_a_second_does_not_compound(target):
    fit = fit_decision(evaluate_run("run", images(600)), ULTRASOUND, **{target: 0.95})
    assert fit.decision.slope == pytest.approx(1 / 3, abs=0.06)
    assert fit.level.figures[target].value == pytest.approx(0.95, abs=0.005)

    again = evaluate_run("run", images(600, decision=fit.decision))
    assert 0.95 <= again.levels["images"].figures[target].value < 0.955
    assert "fitted on these same cases" in again.warnings[-1]
    assert fit_decision(again, ULTRASOUND, **{target: 0.95}).decision == fit.decision

    new = evaluate_run("run", images(600, seed=1, decision=fit.decision))
    assert new.levels["images"].figures[target].value == pytest.approx(0.95, abs=0.04)
    assert new.warnings == ()


def test_cross_validation_shows_the_miss_that_the_fit_hides():
    fit = fit_decision(evaluate_run("run", images(38, gap=0.2)), ULTRASOUND, sensitivity=0.95)
    assert evaluate_run("run", images(38, decision=fit.decision, gap=0.2)).measures.sensitivity == 1
    assert fit.level.figures["sensitivity"].value == 18 / 19


def test_false_positives_a_volume_and_a_sensitivity_together():
    targets = {"false_positives": 2, "sensitivity": 0.9}
    fit = fit_decision(volumes(40), DBT, **targets)
    assert fit.decision.target == "2 false positives a volume and 90% sensitivity of breasts"
    assert fit.findings["false_positives"].value == pytest.approx(2, abs=0.1)
    again = volumes(40, fit.decision)
    assert again.listed["false_positives"].value == 2
    assert again.levels["breasts"].figures["sensitivity"].value == 0.95
    assert fit_decision(again, DBT, **targets).decision == fit.decision
    with pytest.raises(UsageError, match="--clear-fit"):
        fit_decision(again, DBT, false_positives=2.5)


def test_few_cancers_still_allow_a_least_score():
    fit = fit_decision(volumes(12), DBT, false_positives=1)
    assert fit.decision.least_score > 0
    assert not fit.decision.calibrated
    with pytest.raises(UsageError, match="needs 10 patients"):
        fit_decision(volumes(6), DBT, false_positives=2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"count": 18}, [], "needs 10 patients with malignant images and 10 with others"),
        (
            {"count": 36},
            ["--sensitivity", "95%"],
            "needs 19 patients with malignant images, and there are 18",
        ),
        ({"count": 40}, ["--sensitivity", "100"], "No sample can show"),
        ({"count": 40}, ["--sensitivity", "0.9", "--specificity", "0.9"], "two targets"),
        ({"count": 40}, ["--false-positives", "2"], "Give --boxes"),
        ({"count": 40}, ["--level", "breasts"], "one of images"),
        ({"count": 40, "split": "train"}, [], "these are training images"),
        ({"count": 40}, ["--fit", DBT], "made with another model"),
    ],
)
def test_refusals_store_nothing(cli, data, options, message):
    status, _, err = cli(
        "evaluate", "run", "--labels", images(**data), "--fit", ULTRASOUND, "--copy", "new", *options
    )
    assert status == 2
    assert message in err
    assert not Path("new").exists()


def test_swapped_labels_are_refused():
    table = images(40)
    table.write_text(table.read_text().replace(",1,", ",malignant,").replace(",2,", ",benign,"))
    with pytest.raises(UsageError, match="Check the labels"):
        fit_decision(evaluate_run("run", table), ULTRASOUND)


def test_only_a_new_threshold_withdraws_the_gates(cli):
    command = "evaluate", "run", "--labels", images(60), "--fit"
    original = Bundle.open(ULTRASOUND).manifest
    assert cli(*command, ULTRASOUND, "--copy", "new")[0] == 0
    assert Bundle.open("new").manifest.variants == original.variants

    status, out, err = cli(*command, "new", "--sensitivity", "0.9")
    assert status == 0
    assert "Operating point for 90% sensitivity of images" in out
    assert "--precision int8 --gate-only" in err
    manifest = Bundle.open("new").manifest
    assert manifest.variants["int8"].gate_on("openvino", "any") == "not run"
    assert {str(path.relative_to("new")) for path in Path("new").rglob("*/*")} == manifest.files.keys()

    assert (
        store_fit(fit_decision(evaluate_run("run", "labels.csv"), "new")).manifest.decision
        == manifest.decision
    )
    assert cli("evaluate", "new", "--clear-fit")[0] == 0
    assert Bundle.open("new").manifest.settings == original.settings


def test_a_mode_and_the_usual_way_each_get_a_command_to_gate_them_again(cli):
    variant, report = Bundle.open(DBT).manifest.variants["int8"], Bundle.open(ULTRASOUND).manifest
    variant = replace(variant, modes={"region": report.variants["int8"].reports})
    folder = Path(shutil.copytree(DBT, "gated"))
    (folder / "manifest.json").write_text(Bundle.open(DBT).manifest.with_variant("int8", variant).to_json())
    volumes(24)
    _, _, err = cli("evaluate", "run", "--boxes", "boxes.csv", "--fit", folder, "--false-positives", 2)
    assert "--precision int8 --gate-only\n" in err
    assert "--precision int8 --gate-only --region\n" in err


def test_an_earlier_release_refuses_a_fitted_bundle():
    manifest = Bundle.open(ULTRASOUND).manifest
    graphs = {name: replace(each, outputs={}) for name, each in manifest.graphs.items()}
    plain = replace(manifest, graphs=graphs, variants={"fp32": manifest.variants["fp32"]})
    assert json.loads(plain.to_json())["format"] < 4
    assert json.loads(plain.with_decision({"threshold": 1.0}).to_json())["format"] == 4


def test_labels_probabilities_and_margins_agree():
    random = np.random.default_rng(2)
    for _ in range(300):
        decision = Decision(random.uniform(0.2, 2), random.normal(), random.normal(0, 3))
        classes, logits, score = (
            Classes(THREE, None, decision),
            random.normal(0, 3, 3),
            random.choice([1, 0.4]),
        )
        probabilities, label = (
            probabilities_of(logits, classes, score),
            decision_logits(logits, classes, score).argmax(),
        )
        assert (label == 2) == (probabilities[2] >= decision.cut_off)
        assert probabilities[2] == pytest.approx(
            1 / (1 + np.exp(-calibrated_odds(logits, classes, score))), rel=1e-5
        )
        assert label > 0 or logits.argmax() == 0  # A lesion is never made normal.
        moved = logits + random.uniform(0, 0.99 * margin_of(logits, classes, score), 3)
        assert decision_logits(moved, classes, score).argmax() == label


def test_a_clip_is_called_positive_up_to_its_tipping_point():
    random = np.random.default_rng(3)
    for rate in [12, None] * 30:
        odds = np.repeat(random.normal(0, 3, 5), random.integers(1, 8, 5))
        logits = [[-20, 0, each] for each in odds + random.normal(0, 0.5, len(odds))]
        lines = [
            frame_line("a", each, frame=n, **({"time": n / rate} if rate else {}))
            for n, each in enumerate(logits)
        ]
        for step in (-1e-6, 1e-6):
            classes = Classes(THREE, None, Decision(threshold=tipping_point(lines, THREE) + step))
            assert (decision_logits(logits[decide(lines, classes)], classes).argmax() == 2) == (step < 0)


def test_a_fitted_ultrasound_bundle_decides_in_every_output(cli):
    ((pixels, _),) = ultrasound.sweep(np.random.default_rng(0), "benign")
    with radedge.load(ULTRASOUND, "cpu", "fp32") as model:
        before = model(pixels)
    decision = Decision(0.5, -1.0, before.suspicion - 0.1, target="95% sensitivity")
    Image.fromarray(pixels).save("a.png")
    assert cli("classify", with_decision(ULTRASOUND, decision), "a.png", "-o", "out", "--workers", 0)[0] == 0
    line = json.loads(Path("out/results.jsonl").read_text())
    expected = 1 / (1 + np.exp(1 - 0.5 * before.suspicion))
    assert before.label == "benign"
    assert line["label"] == "malignant"
    assert line["probabilities"]["malignant"] == pytest.approx(expected, rel=1e-4)
    assert "overrules the model's benign" in line["notes"][-1]
    assert line["decision"] == decision.to_dict()
    assert suspicion(line["logits"]["fusion"], THREE) == pytest.approx(before.suspicion, abs=1e-4)
    for name in ("inputs.csv", "studies.csv"):
        (row,) = csv.DictReader(Path("out", name).read_text().splitlines())
        assert row["label"] == "malignant"
        assert float(row["suspicion"]) == pytest.approx(expected, rel=1e-4)


def test_the_most_suspicious_window_decides_at_a_low_threshold():
    scans = [ultrasound.sweep(np.random.default_rng(0), label) for label in ("benign", "malignant")]
    mild, grave = (np.asarray(Image.fromarray(next(iter(each))[0]).resize((300, 300))) for each in scans)
    results = []
    for bundle in (ULTRASOUND, with_decision(ULTRASOUND, Decision(threshold=-30.0))):
        with radedge.load(bundle, "cpu", "fp32", region=(0, 0, 900, 300), any_image=True) as model:
            results.append(model(np.hstack([mild, mild, grave])))
    assert results[0].analysed_area.x0 > 300
    assert results[1].analysed_area == results[0].analysed_area
    assert results[1].peak == results[0].peak


def test_a_fitted_dbt_bundle_drops_and_relabels_findings():
    volume = breast.volume(np.random.default_rng(4), ["benign", "benign"], "L")[0]
    with radedge.load(DBT, "cpu", "fp32", region=False) as model:
        best, second, *_ = model(volume).findings
    decision = Decision(1.0, 1.0, -30.0, (best.score + second.score) / 2)
    with radedge.load(with_decision(DBT, decision), "cpu") as model:
        (found,) = model(volume).findings
    assert best.label == "benign"
    assert found.label == "cancer"
    assert found.suspicion / (1 - found.suspicion) == pytest.approx(
        np.e * best.suspicion / (1 - best.suspicion), rel=1e-3
    )
    assert sum(each.contribution for each in found.prototypes) == pytest.approx(found.logits[1], abs=1e-2)
