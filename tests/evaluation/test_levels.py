"""Volumes, breasts and studies, and the kinds of labels that name them."""

import json
from collections import Counter
from pathlib import Path

import pytest

from radedge.errors import UsageError
from radedge.evaluation import evaluate_detections, evaluate_run
from radedge.readers.series import UNCONFIRMED, UNCOUNTED
from support.runs import finding, frame_line, unanswered, volume_line, write_run, write_table

CANCER, BENIGN = finding(0.9, 3), finding(0.8, -3, x=500)
MARKS = "path,label,study,view,slice,x,y,width,height,mark,predicted,finding,source"
# S1 has a cancer that one view shows, S2 a false alarm, S3 nothing, and S4 a view that failed.
LINES = [
    *(volume_line("S1", "lcc", [CANCER]), volume_line("S1", "lmlo"), volume_line("S1", "rcc", [BENIGN])),
    *(volume_line("S2", "lcc", [CANCER, BENIGN]), volume_line("S2", "rcc"), volume_line("S3", "lcc")),
    *(volume_line("S4", "lcc"), unanswered("S4/rcc.dcm", study="S4", view="rcc")),
]
VIEWS = [f"{line['study']},{line['view']},{int(number < 2)}" for number, line in enumerate(LINES)]


@pytest.fixture(autouse=True)
def _run(_in_tmp):
    write_run("run", LINES, "screen")


def counts(result):
    """By level: found, missed, positive with no verdict, false alarms, cleared, negative with no verdict."""
    return {unit: list(level.counts.values()) for unit, level in result.levels.items()}


def labelled(header, *rows, **options):
    return evaluate_run("run", write_table("labels.csv", header, rows), **options)


def test_each_level_has_the_worklists_verdicts():
    result = labelled("StudyUID,View,Cancer", *VIEWS)
    expected = {"volumes": [1, 1, 0, 1, 4, 1], "breasts": [1, 0, 0, 1, 4, 1], "studies": [1, 0, 0, 1, 1, 1]}
    assert counts(result) == expected
    assert not result.complete
    figures = result.levels["studies"].figures
    assert figures["specificity"].value == 1 / 3
    assert figures["specificity_with_verdict"].value == 1 / 2
    assert figures["npv"].whole == 1
    assert result.levels["volumes"].patients == 4

    header = "StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices,Class"
    boxes = write_table(
        "boxes.csv", header, ["S1,lcc,100,100,50,50,20,40,cancer", "S1,rcc,500,100,50,50,20,40,benign"]
    )
    assert counts(evaluate_detections("run", boxes, "labels.csv")) == expected | {
        "found boxes": [1, 0, 0, 0, 1, 0]
    }


def test_a_series_is_scored_unless_its_headers_show_it_short():
    lines = [volume_line("S1", "lcc", notes=[UNCONFIRMED]), volume_line("S2", "lcc", notes=[UNCOUNTED])]
    table = write_table("labels.csv", "StudyUID,View,Cancer", ["S1,lcc,0", "S2,lcc,0"])
    write_run("series", lines, "screen")
    result = evaluate_run("series", table)
    assert counts(result)["studies"][-2:] == [1, 1]
    assert "give no length: 1 (S1/lcc.dcm)" in " ".join(result.warnings)


def test_cases_with_no_verdict_can_be_left_out():
    result = labelled("StudyUID,View,Cancer", *VIEWS, screened_only=True)
    assert counts(result)["studies"] == [1, 0, 0, 1, 1, 0]
    assert result.complete


def test_a_labelled_view_that_the_run_lacks_leaves_its_study_no_mild_verdict():
    assert counts(labelled("StudyUID,View,Cancer", "S3,lcc,0", "S3,rcc,1", "S2,rcc,1"))["studies"][:3] == [
        1,
        0,
        1,
    ]


def test_a_study_is_negative_only_if_all_of_it_is_labelled():
    result = labelled("study,view,label", "S1,lcc,Malignant", "S2,rcc,normal")
    assert counts(result)["studies"] == [1, 0, 0, 0, 0, 0]
    assert "Studies that are labelled only in part, and are left out: 1 (S2)." in result.warnings


def test_labels_of_whole_studies_or_breasts_give_no_finer_figures():
    studies = labelled("Study UID;Label", "S1;cancer", "S2;benign", "S3;normal", "S9;cancer")
    assert counts(studies) == {"studies": [1, 0, 1, 1, 1, 0]}
    breasts = labelled("study,side,label", "S1,Left,cancer", "S1,R,benign", "S2,R,normal", "S3,L,normal")
    assert counts(breasts) == {"breasts": [1, 0, 0, 0, 3, 0], "studies": [1, 0, 0, 0, 1, 0]}


def test_patients_come_from_the_labels_or_else_from_the_run():
    write_table("run/inputs.csv", "source,patient", [f"{line['source']},1" for line in LINES[:5]])
    assert labelled("StudyUID,View,Cancer", *VIEWS).levels["studies"].patients == 3
    assert (
        labelled("PatientID,StudyUID,View,Cancer", *(f"P,{row}" for row in VIEWS)).levels["studies"].patients
        == 1
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["S1,stone"], "line 2: the label 'stone' is unknown"),
        (["S1,"], "no label"),
        (["X,cancer"], "none of its"),
    ],
)
def test_unusable_labels_of_studies(rows, message):
    with pytest.raises(UsageError, match=message):
        labelled("study,label", *rows)


@pytest.mark.usefixtures("no_plot")
def test_a_readers_marks_on_volumes_whose_files_are_gone(cli):
    rows = [
        ("S1/lcc", "cancer,S1,lcc,20,100,100,50,50,right,cancer,1"),
        ("S1/lmlo", "cancer,S1,lmlo,20,,,,,wrong,no findings,"),
        ("S1/rcc", ",S1,rcc,20,500,100,50,50,unsure,benign,1"),
        ("S2/lcc", "benign,S2,lcc,20,,,,,right,benign,2"),  # The finding that raised the alarm has no mark.
        ("S3/lcc", "normal,S3,lcc,20,,,,,right,no findings,"),
    ]
    write_table("marks.csv", MARKS, [f"{Path.cwd()}/{name}.dcm,{cells},{name}.dcm" for name, cells in rows])
    status, out, err = cli("evaluate", "run", "--labels", "marks.csv")
    assert status == 0
    assert "3 right, 1 wrong, 1 unsure" in out
    assert "findings with no mark, and are left out: 1" in err
    assert "flatters" in err
    report = json.loads(Path("run/evaluation.json").read_text())
    assert list(report["levels"]["volumes"]["counts"].values()) == [1, 1, 0, 0, 1, 0]
    assert report["marks"]["share_right"]["value"] == 0.75


def test_marks_never_hide_the_models_errors():
    dismissed = "S2/lcc.dcm,normal,S2,lcc,20,,,,,wrong,cancer,1,"  # Its benign finding has no mark.
    assert counts(labelled(MARKS, dismissed))["volumes"] == [0, 0, 0, 1, 0, 0]
    with pytest.raises(UsageError, match="line 3: a result is marked wrong, but has no true class"):
        labelled(MARKS, dismissed, "S3/lcc.dcm,,S3,lcc,20,,,,,wrong,no findings,,")


@pytest.mark.parametrize(("columns", "cells"), [("view", "LCC"), ("laterality,view", "Left,CC")])
def test_a_view_as_other_tables_write_it(columns, cells):
    assert counts(labelled(f"study,{columns},label", f"S1,{cells},cancer"))["volumes"] == [1, 0, 0, 0, 0, 0]


def test_ultrasound_studies_and_duplicates():
    lines = [
        frame_line(name, logits, study=name[0]) for name, logits in [("a1", [0, 0, 2]), ("a2", [2, 0, 0])]
    ]
    lines += [
        frame_line("b1", [0, 2, 0], study="b"),
        unanswered("b2", "skipped", duplicate_of="b1", study="b"),
    ]
    write_run("run", lines)
    result = labelled("path,label", "a1,benign", "a2,malignant", "b1,benign", "b2,benign")
    assert counts(result) == {"images": [0, 1, 0, 1, 1, 0], "studies": [1, 0, 0, 0, 1, 0]}
    assert Counter(warning.split(":")[0] for warning in result.warnings) == {"Duplicates that count once": 1}
    assert labelled("path,label", "a1,benign", "b1,benign", "b2,normal").measures.cases == 1


def test_a_bundle_with_no_classifier_calls_every_finding():
    found = finding(0.5) | {"label": "unclassified", "logits": [], "probabilities": {}}
    write_run(
        "run",
        [volume_line("S1", "lcc", [found]), volume_line("S2", "lcc")],
        "screen",
        settings={"classes": []},
    )
    assert counts(labelled("study,label", "S1,benign", "S2,cancer")) == {"studies": [0, 1, 0, 1, 0, 0]}
