import json
import re
import sys

import pytest
from PIL import Image

import radedge
from radedge.errors import WrongKindError
from support.runs import unanswered

HIT, FALSE = "S1,lcc,100,100,50,50,20,1,0.9", "S3,lcc,900,900,50,50,20,1,0.7"
ALL = ["S1", "S2", "S3"]


def test_a_run_folder_gets_private_figures_and_a_plot(cli, run, tmp_path):
    arguments = run([HIT, FALSE], ALL)
    for _ in range(2):  # It replaces its own outputs.
        status, out, err = cli(*arguments)
        assert status == 0
        assert "warning" not in err
    assert re.search(r"mean sensitivity +0.500 ", out)
    assert re.search(r"recall +0.500 +1 of 2 boxes", out)
    figures, plot = tmp_path / "run/evaluation.json", tmp_path / "run/froc.png"
    assert json.loads(figures.read_text())["curves"]["all"] == {
        "volumes": 3,
        "thresholds": [None, 0.9, None],
        "false_positives": [0, 0, 1 / 3],
        "sensitivity": [0, 0.5, 0.5],
    }
    assert {file.stat().st_mode & 0o777 for file in (figures, plot)} == {0o600}
    with pytest.raises(WrongKindError):
        radedge.read(plot)


def test_a_table_writes_only_where_it_is_told(cli, tables, tmp_path):
    predictions, boxes, labels = tables([HIT])
    status, out, err = cli("evaluate", predictions, "--boxes", boxes)
    assert status == 0
    assert "needs --labels" in out
    assert "-o DIR" in err
    assert set(tmp_path.iterdir()) == {predictions, boxes, labels}
    assert cli("evaluate", predictions, "--boxes", boxes, "-o", "a/b")[0] == 0
    assert (tmp_path / "a/b").stat().st_mode & 0o777 == 0o700

    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "radedge.evaluation.plot")
        patch.setitem(sys.modules, "matplotlib", None)
        status, again, err = cli("evaluate", predictions, "--boxes", boxes, "-o", "a/b")
    assert status == 0
    assert again == out
    assert "pip install 'radedge[plot]'" in err
    assert [file.name for file in (tmp_path / "a/b").iterdir()] == ["evaluation.json"]  # No stale plot.


@pytest.mark.parametrize("name", ["froc.png", "evaluation.json"])
def test_other_files_are_kept(cli, run, tmp_path, name):
    arguments = run([HIT], ALL)
    Image.new("L", (4, 4)).save(tmp_path / "run" / name, "PNG")
    before = {file: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    status, _, err = cli(*arguments)
    assert status == 2
    assert f"{name}: `radedge evaluate` did not write it" in err
    assert {file: file.read_bytes() for file in (tmp_path / "run").iterdir()} == before


@pytest.mark.usefixtures("no_plot")
def test_volumes_without_a_result_count_unless_left_out(cli, run):
    arguments = run([HIT], ["S1"], tail=json.dumps(unanswered("a")) + "\n")
    status, out, err = cli(*arguments)
    assert status == 1
    assert out.startswith("INCOMPLETE")
    assert "1 of 2 boxes" in out
    assert "not screened, or failed: 2 (S2/lcc, S3/lcc). Their boxes (1) count as missed" in err
    assert "failed in the run: 1." in err
    status, out, err = cli(*arguments, "--screened-only")
    assert status == 0
    assert "1 of 1 boxes" in out
    assert "all volumes (1)" in out
    assert "are left out: 2" in err


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize(
    ("changes", "expected", "message"),
    [
        ({"complete": False, "tail": '{"status": "o'}, 1, "cut short"),
        ({"tail": '{"status": "o'}, 2, "results.jsonl, line 4: it is damaged"),
        ({"complete": False, "tail": "[]\n"}, 2, "results.jsonl, line 4: it is damaged"),
        ({"slices": 41}, 0, "not their VolumeSlices: 2"),
        ({"screened": [*ALL, "S2"]}, 0, "several scans claim to be, whose findings are pooled: 1 (S2/lcc)"),
        ({"screened": ["S2", "S3"]}, 1, "not the rows of predictions.csv, which are what counts: 1 (S1/lcc)"),
        ({"screened": [*ALL, None]}, 0, "left out: 1 (?/lcc)"),
        ({"predictions": [], "screened": ["1.2.3"]}, 2, "--paths FILE-PATHS.csv"),
        ({"predictions": [], "screened": []}, 2, "no volume was screened"),
        ({"predictions": []}, 0, "no predictions"),
    ],
)
def test_faults_of_a_run_are_told(cli, run, changes, expected, message):
    status, _, err = cli(*run(**{"predictions": [HIT], "screened": ALL} | changes))
    assert status == expected
    assert message in err


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ('{"format": 1, "command": "classify"}', "`radedge classify` made it"),
        ('{"format": 2}', "format 2"),
        ("[", "run.json is damaged"),
    ],
)
def test_other_folders_are_refused(cli, run, tmp_path, description, message):
    arguments = run([HIT], ALL)
    (tmp_path / "run/run.json").write_text(description)
    status, out, err = cli(*arguments)
    assert status == 2
    assert out == ""
    assert message in err


def test_wrong_calls(cli, run, tmp_path):
    command, folder, *truth = run([FALSE], ["S3"])
    for arguments, message in [
        ([tmp_path], "it has no run.json"),
        ([folder / "predictions.csv", "--screened-only"], "Give the run folder"),
        ([folder, "--screened-only"], "Screen some of those"),
        ([folder, "--min-score", "nan"], "finite number"),
        ([folder, "-o", folder / "run.json"], "it is a file"),
    ]:
        status, _, err = cli(command, *arguments, *truth)
        assert status == 2, err
        assert message in err
