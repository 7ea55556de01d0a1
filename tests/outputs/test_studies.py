"""A study's verdict, and the tables as pandas and a spreadsheet read them."""

import codecs
import random

import pandas as pd
import pytest

from radedge.core.volumes import Identity
from radedge.outputs.studies import outcome_of, studies_of
from radedge.outputs.tables import Tables
from radedge.pipelines.dbt.pipeline import PIPELINE
from radedge.readers.series import UNCOUNTED
from radedge.readers.tables import read_table

CLASSES = ["benign", "cancer"]


def volume(source, study="S", view="lcc", found=(), status="ok", **more):
    """An identity and its lines. ``found`` has the label of each finding."""
    line = {"source": source, "status": status, "reason": f"{source}: no good."}
    if status == "ok":
        findings = [finding(label) for label in found]
        line = {"source": source, "status": "ok", "slices": 9, "shape": [90, 80], "turned": False, **more}
        line["findings"] = findings
    return Identity(f"P{study}" if study else "", study, view), [line]


def finding(label):
    share = 0.88 if label == "cancer" else 0.12
    return {
        **{"box": [10, 20, 30, 60], "slice": 4, "slice_range": [3, 6], "score": 0.5, "prototypes": []},
        **{"label": label, "logits": [0, 2 if label == "cancer" else -2]},
        "probabilities": {"benign": 1 - share, "cancer": share},
    }


def verdicts(*volumes, **options):
    name = PIPELINE.name_lines()
    outcomes = [outcome_of(name(*each), PIPELINE, CLASSES) for each in volumes]
    return {each.name + each.side: each.verdict for each in studies_of(outcomes, **options)}


def tables(folder, *volumes, pending=(), **run):
    run = {"settings": {"classes": CLASSES}, "complete": True, **run}
    Tables(folder, run, PIPELINE, volumes, pending).close()
    return {path.stem: pd.read_csv(path) for path in folder.glob("*.csv")}


def test_the_gravest_input_decides_a_study_and_each_breast():
    volumes = (
        volume("a", found=["benign"]),
        volume("b", view="lmlo", found=["cancer"]),
        volume("c", view="rcc"),
    )
    assert verdicts(*volumes) == {"S": "cancer"}
    assert verdicts(*volumes, by_breast=True) == {"SL": "cancer", "SR": "no findings"}


@pytest.mark.parametrize("status", ["failed", "declined", "pending"])
def test_only_a_grave_verdict_stands_when_an_input_has_none(status):
    missing = volume("b", view="lmlo", status=status)
    assert verdicts(volume("a"), missing) == {"S": "incomplete: no findings"}
    assert verdicts(volume("a", found=["cancer"]), missing) == {"S": "cancer"}
    assert verdicts(volume("a", view="rcc"), missing, by_breast=True) == {"SR": "no findings", "SL": status}


def test_a_missing_input_of_no_known_side_counts_against_both_breasts():
    found = verdicts(volume("a"), volume("b", view="", status="failed"), by_breast=True)
    assert found == {"SL": "incomplete: no findings", "S": "failed"}


def test_a_file_that_names_no_study_counts_against_the_one_around_it():
    volumes = volume("s/1/a"), volume("s/2/b", "", "", status="failed"), volume("t/1/a", "T")
    assert verdicts(*volumes) == {"S": "incomplete: no findings", "": "failed", "T": "no findings"}


def test_no_order_of_inputs_changes_a_verdict():
    chance = random.Random(0)
    for _ in range(30):
        volumes = [
            volume(
                str(number),
                chance.choice("ST"),
                chance.choice(["lcc", "rcc", ""]),
                chance.sample(CLASSES, chance.randrange(3)),
                chance.choice(["ok", "ok", "ok", "failed", "pending", "skipped"]),
            )
            for number in range(6)
        ]
        assert verdicts(*volumes, by_breast=True) == verdicts(*chance.sample(volumes, 6), by_breast=True)


def test_each_table_has_its_own_kind_of_row(tmp_path):
    volumes = volume("a", found=CLASSES, spacing=[0.1, 0.2]), volume("b", view="rcc"), volume("c", "T")
    read = tables(tmp_path, *volumes, volume("d.txt", "", "", status="skipped"))
    assert read["inputs"].findings.tolist()[:3] == [2, 0, 0]
    assert read["inputs"].patient.tolist()[:3] == [1, 1, 2]
    assert read["studies"][["study", "side", "status", "label"]].values.tolist() == [
        ["S", "L", "ok", "cancer"],
        ["S", "R", "ok", "no findings"],
        ["T", "L", "ok", "no findings"],
    ]
    assert read["findings"].probability_cancer.tolist() == [0.12, 0.88]
    assert read["findings"].suspicion.max() == read["studies"].suspicion[0]
    assert read["findings"][["width_mm", "height_mm"]].values.tolist() == [[4, 4]] * 2
    assert ",".join(read["predictions"]) == "PatientID,StudyUID,View,X,Width,Y,Height,Z,Depth,Score"


def test_a_series_that_may_lack_slices_is_never_clear(tmp_path):
    read = tables(tmp_path, volume("a", notes=[f"It was joined. No total, {UNCOUNTED}"]))
    assert read["inputs"].label[0] == read["studies"].label[0] == "incomplete: no findings"
    assert not read["inputs"].complete[0]
    assert read["studies"].reason[0].endswith(f": No total, {UNCOUNTED}")


@pytest.mark.parametrize("listed", [False, True])
def test_no_table_looks_complete_while_the_run_is_not(tmp_path, listed):
    volumes, waiting = [volume("a"), volume("b", "T")], [volume("c", view="lmlo", status="pending")]
    read = tables(tmp_path, *volumes, pending=waiting, complete=False, listed=listed)
    assert read["inputs"].status.tolist() == ["pending", "ok", "ok", "pending"]
    assert read["studies"].status.tolist() == ["pending", "incomplete", "ok" if listed else "incomplete"]
    assert "incomplete" in read["findings"]
    assert "Incomplete" in read["predictions"]


@pytest.mark.parametrize("study", ["007", "1.10", "1E5", "12345678901234567890", "3-4", "=1+1", "'007"])
def test_an_id_stays_text(tmp_path, study):
    read = tables(tmp_path, volume("a", study, found=["cancer"]))
    for name in ("inputs", "studies", "findings"):
        assert read[name].study[0] == f"'{study}"
        assert read_table(tmp_path / f"{name}.csv", ["study"])[0]["study"] == study
    assert read_table(tmp_path / "predictions.csv", ["StudyUID"])[0]["StudyUID"] == study


def test_only_our_own_tables_that_need_it_have_a_byte_order_mark(tmp_path):
    read = tables(
        tmp_path,
        volume("Müller, 乳房.dcm", "1.2.840.10", found=["cancer"]),
        volume("b", "É", found=["cancer"]),
    )
    assert read["inputs"].source[0] == "Müller, 乳房.dcm"
    assert read["inputs"].study[0] == "1.2.840.10"
    marked = {path.stem for path in tmp_path.iterdir() if path.read_bytes().startswith(codecs.BOM_UTF8)}
    assert marked == {"inputs", "studies", "findings"}
    tables(tmp_path, volume("a"))
    assert (tmp_path / "inputs.csv").read_bytes().startswith(b"source,")
