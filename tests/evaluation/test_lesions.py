"""The DBT classifier, on found boxes and on annotated ones."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from radedge.core.contrast import equalise, stretch
from radedge.errors import UsageError
from radedge.evaluation import evaluate_crops
from support.runs import finding, volume_line, write_run

NOTICE = "Demonstration weights, not for diagnosis."
CANCER = [0, 1]


@pytest.fixture
def screened(run, tmp_path):
    """One turned volume, with true boxes at x = 100, 500 and 900 of these classes."""

    def write(*classes):
        findings = [(1300, 0.9, -1), (110, 0.8, 1), (100, 0.7, -1), (500, 0.6, 1)]
        rows = [f"S1,lcc,{x},100,50,50,20,1,{score}" for x, score, _ in findings]
        command, folder, _, boxes, *_ = run(rows, ["S1"])
        found = [
            finding(score, odds) | {"box": [1950 - x, 850, 2000 - x, 900]} for x, score, odds in findings
        ]
        table = (folder / "predictions.csv").read_text()
        write_run(folder, [volume_line("S1", "lcc", found, turned=True)], "screen", notice=NOTICE)
        (folder / "predictions.csv").write_text(table)
        rows = [
            f"S1,lcc,{x},100,50,50,20,40,{name}" for x, name in zip((100, 500, 900), classes, strict=True)
        ]
        boxes.write_text("\n".join(["StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices,Class", *rows]))
        return command, folder, "--boxes", boxes

    return write


def test_a_found_box_takes_the_label_of_its_best_hit(cli, screened, tmp_path, drawn):
    command, folder, *boxes = screened("Malignant", "benign", "cancer")
    status, out, err = cli(command, folder, *boxes)
    assert status == 0
    assert "warning" not in err
    assert "2 found of 3 true boxes" in out
    report = json.loads((folder / "evaluation.json").read_text())
    assert report["classifier"]["confusion"] == [[0, 1], [0, 1]]
    assert report["classifier"]["balanced_accuracy"] == 0.5
    assert [out.splitlines()[0], report["notice"], *drawn] == [NOTICE] * 6
    out = cli(command, folder / "predictions.csv", *boxes)[1]
    assert NOTICE in out
    assert "Classifier" not in out


@pytest.mark.usefixtures("no_plot")
def test_a_doubtful_class_does_not_cost_the_froc(cli, screened):
    status, out, err = cli(*screened("actionable", "benign", ""))
    assert status == 0
    assert "1 found of 3" in out
    assert "not one of benign, cancer: 1." in err
    status, out, _ = cli(*screened("", "", ""))
    assert status == 0
    assert "FROC" in out
    assert "Classifier" not in out
    status, _, err = cli(*screened("", "", ""), "--positive", "benign")
    assert status == 2
    assert "a Class column" in err


class AlwaysCancer:
    provenance = SimpleNamespace(notice=NOTICE, as_published=False)

    def __init__(self, clahe=False):
        self.settings, self.crops = SimpleNamespace(classes=("benign", "cancer"), crop_clahe=clahe), []

    def classify_crop(self, crop):
        self.crops.append(crop)
        return SimpleNamespace(logits=np.array(CANCER, np.float32))


@pytest.mark.parametrize("clahe", [False, True])
def test_annotated_boxes_are_cut_as_findings_are(tmp_path, clahe):
    pixels = np.random.default_rng(0).integers(20, 200, (64, 80), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    rows = ["a.png,malignant,10,20,20,10", "a.png,benign,70,0,10,20", "a.png,cancer,90,0,9,9", "a.png,normal"]
    table = tmp_path / "boxes.csv"
    table.write_text("\n".join(["path,label,x,y,width,height", *rows]))

    model = AlwaysCancer(clahe)
    result = evaluate_crops(model, table)
    whole = equalise(stretch(pixels)) if clahe else stretch(pixels)
    np.testing.assert_array_equal(model.crops, [stretch(whole[15:35, 10:30]), stretch(whole[:20, 60:])])
    assert result.measures.sensitivity == 0.5
    assert not result.complete
    assert result.notice == NOTICE
    assert "no box, and are left out: 1" in result.warnings[0]
    result = evaluate_crops(model, table, screened_only=True)
    assert result.measures.sensitivity == 1
    assert result.complete

    table.write_text("path,label\na.png,benign")
    with pytest.raises(UsageError, match="it has no boxes"):
        evaluate_crops(model, table)
