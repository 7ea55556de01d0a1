import json
from pathlib import Path

import pytest

from radedge.evaluation import compare_runs
from support.runs import finding, frame_line, unanswered, volume_line, write_run, write_table

BENIGN, MALIGNANT = [0, 2, 0], [0, 0, 2]


def changed(comparison, unit):
    return [change[:3] for change in comparison.verdicts[unit][1]]


def test_changed_verdicts_and_inputs_of_one_run(cli):
    write_run(
        "a",
        [frame_line(name, BENIGN) for name in ("x/1.png", "x/2.png", "x/3.png", "x/4.png")],
        precision="fp32",
    )
    lines = [
        frame_line(Path("x/1.png").absolute(), MALIGNANT),
        unanswered("x/2.png"),
        frame_line("x/3.png", BENIGN),
    ]
    write_run(
        "b", [*lines, frame_line("y/4.png", BENIGN), unanswered("notes.txt", "skipped")], precision="int8"
    )
    for _ in range(2):  # It replaces its own file.
        status, out, _ = cli("compare", "a", "b", "--json", "out.json")
    assert status == 0
    assert "precision: fp32 -> int8" in out
    assert "benign 0.107 -> malignant 0.787  x/1.png" in out
    assert "benign 0.107 -> failed  x/2.png" in out
    assert "3 in both runs, 1 only in A, 1 only in B" in out
    assert json.loads(Path("out.json").read_text())["only"][1] == [{"source": "y/4.png", "verdict": "benign"}]
    assert "did not write it" in cli("compare", "a", "b", "--json", "a/run.json")[2]


@pytest.mark.parametrize("start", ["/elsewhere", None], ids=["moved", "early release"])
def test_runs_made_in_other_folders(start):
    names = [f"{patient}/1-1.dcm" for patient in ("p1", "p2", "p3")]
    write_run("a", [frame_line(f"scans/{name}", BENIGN) for name in names], working_folder=start)
    write_run("b", [frame_line(f"copy/{name}", BENIGN if "p1" in name else MALIGNANT) for name in names[:2]])
    comparison = compare_runs("a", "b")
    assert changed(comparison, "images") == [("scans/p2/1-1.dcm", "benign", "malignant")]
    assert [each.source for each in comparison.only[0]] == ["scans/p3/1-1.dcm"]
    assert "matched by their paths below" in comparison.warnings[0]


def test_findings_breasts_and_studies():
    before = [finding(0.9, -1), finding(0.5, -1, x=500), finding(0.4, -1, x=900)]
    after = [
        finding(0.8, 1, x=105),
        finding(0.6, -2, x=502),
        finding(0.4, -1, x=900) | {"slice_range": [30, 33]},
    ]
    write_run("a", [volume_line("S1", "lcc", before), volume_line("S1", "rcc")], "screen")
    write_run("b", [volume_line("S1", "lcc", after, source="pacs/9"), volume_line("S1", "rcc")], "screen")
    comparison = compare_runs("a", "b")
    assert [each[1:3] for each in comparison.findings] == [
        ("benign", "cancer"),
        ("benign", None),
        (None, "benign"),
    ]
    assert changed(comparison, "breasts") == [("S1 L", "benign", "cancer")]
    assert changed(comparison, "studies") == [("S1", "benign", "cancer")]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_paired_test_goes_by_patient(cli, order):
    write_run("a", [frame_line(f"old/{n}.png", BENIGN) for n in range(20)])
    write_run("b", [frame_line(f"new/{n}.png", MALIGNANT if n < 8 else BENIGN) for n in range(21)])
    rows = [f"new/{n}.png,{'malignant' if n < 10 else 'benign'},{n // 2}" for n in range(21)]
    write_table("labels.csv", "path,label,patient", rows)
    comparison = compare_runs(*order, "labels.csv")
    test = comparison.tests["images"]["sensitivity"]
    assert test.second - test.first == (0.8 if order == "ab" else -0.8)
    assert test.p == pytest.approx(2 / 2**4)
    assert comparison.tests["images"]["specificity"].cases == 10
    assert "0.125" in cli("compare", *order, "--labels", "labels.csv")[1]


def test_wrong_calls(cli):
    write_run("a", [frame_line("1.png", BENIGN, study="1.2.3")])
    write_run("other", [frame_line("2.png", BENIGN)])
    write_run("namesake", [frame_line("x/1.png", BENIGN, study="1.2.4")])
    write_run("dbt", [volume_line("S1", "lcc")], "screen")
    for arguments, message in [
        (["other"], "share no input"),
        (["namesake"], "share no input"),
        (["dbt"], "a is of ultrasound and dbt of tomosynthesis"),
        (["gone"], "no such folder"),
        (["a", "--split", "val"], "are for --labels"),
    ]:
        status, _, err = cli("compare", "a", *arguments)
        assert status == 2
        assert message in err
    write_run("cut", [frame_line("1.png", BENIGN)], complete=False)
    assert cli("compare", "a", "cut")[0] == 1
