import json
import re
from pathlib import Path

import pytest
from PIL import Image

import radedge
from radedge.errors import UsageError, WrongKindError
from radedge.evaluation import evaluate_classifications
from radedge.outputs.folder import RunFolder
from support.runs import frame_line, unanswered, write_run

NORMAL, BENIGN, MALIGNANT = [2, 0, 0], [0, 2, 0], [0, 0, 2]
NOTICE = r"Demonstration weights, $\for$ tests."


def label(*rows, header="path,label,split,x,y,width,height"):
    for row in rows:
        path = Path("data", row.split(",")[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(path)
    Path("data/labels.csv").write_text("\n".join([header, *rows]))
    return "evaluate", "run", "--labels", "data/labels.csv"


def classified(*results, **description):
    """Each result is a source and its logits, or None if it failed."""
    folder = RunFolder(Path("run"))
    folder.make()
    folder.clear()
    lines = [
        frame_line(source, logits, frame=n) if logits else unanswered(source, frame=n)
        for n, (source, logits) in enumerate(results)
    ]
    write_run("run", lines, **description)


def evaluated(**options):
    return evaluate_classifications("run", "data/labels.csv", **options)


def test_a_run_gets_figures_and_plots_that_force_clears(cli):
    arguments = label("a.png,benign,val,70,0,40,50", "b.png,Cancer,val,60,10,10,10", "c.png,2,val")
    classified(("data/a.png", BENIGN), ("data/b.png", MALIGNANT), ("data/c.png", NORMAL), notice=NOTICE)
    status, out, err = cli(*arguments)
    assert status == 0
    assert "warning" not in err
    assert out.startswith(NOTICE)
    assert re.search(r"accuracy +0.667 +\(0.000 to 1.000\) +2 of 3", out)
    assert re.search(r"normal +0 +n/a +0.667 +0.000 +n/a", out)
    report = json.loads(Path("run/evaluation.json").read_text())
    assert (report["notice"], report["split"], report["classifier"]["auc"]) == (NOTICE, "val", 0.75)
    assert report["classifier"]["confusion"] == [[0, 0, 0], [0, 1, 0], [1, 0, 1]]
    assert report["roi"] == pytest.approx(
        {
            "images": 2,
            "mean_iou": (1 / 3 + 1 / 20) / 2,
            "mean_intersection": 0.75,
            "area_of_image": 0.1,
            "area_of_input": 0.2,
        }
    )
    for name in ("roc.png", "confusion.png", "verdicts.png", "reliability.png"):
        with pytest.raises(WrongKindError):
            radedge.read(f"run/{name}")

    Image.new("L", (4, 4)).save("run/froc.png")  # The user's.
    classified()
    assert {path.name for path in Path("run").iterdir()} == {"run.json", "results.jsonl", "froc.png"}


def test_every_plot_has_the_notice_and_none_is_stale(cli, drawn):
    classified(("data/a.png", BENIGN), ("data/b.png", MALIGNANT), notice=NOTICE)
    assert cli(*label("a.png,benign", "b.png,malignant"))[0] == 0
    assert drawn == [NOTICE] * 4
    assert cli(*label("a.png,benign"))[0] == 0  # One class has no ROC.
    assert {path.name for path in Path("run").glob("*.png")} == {"confusion.png", "reliability.png"}


@pytest.mark.usefixtures("no_plot")
def test_images_without_a_result_count_as_wrong_unless_left_out(cli):
    arguments = label("a.png,benign,,50,0,40,50", "b.png,malignant,,50,0,40,50", "c.png,malignant")
    classified(("data/a.png", BENIGN), ("data/b.png", None))
    status, out, err = cli(*arguments)
    assert status == 1
    assert out.startswith("INCOMPLETE")
    assert "no result: 2 (data/b.png" in err
    assert re.search(r"sensitivity +0.000.*accuracy +0.333.*malignant +0 +0 +0 +2\n.*mIoU +0.500", out, re.S)
    status, out, _ = cli(*arguments, "--screened-only")
    assert status == 0
    assert re.search(r"sensitivity +n/a.*accuracy +1.000.*mIoU +1.000", out, re.S)
    classified(("data/a.png", BENIGN), complete=False)
    assert cli(*arguments, "--screened-only")[0] == 1


def test_a_cine_counts_once_by_its_most_suspicious_frame():
    label("a.png,malignant")
    classified(*[("data/a.png", logits) for logits in (NORMAL, MALIGNANT, [0, 3, 1], None)])
    result = evaluated()
    assert result.measures.confusion[2] == (0, 0, 1)
    assert not result.complete
    assert "Clips with frames that failed: 1" in result.warnings[0]
    assert list(evaluated(positive="benign").levels["images"].counts.values()) == [0, 0, 0, 0, 1, 0]


def test_a_mild_verdict_on_part_of_a_clip_is_no_verdict():
    label("a.png,benign", "b.png,benign")
    classified(("data/a.png", BENIGN), ("data/a.png", None), ("data/b.png", BENIGN))
    assert evaluated().measures.unanswered == (0, 1, 0)


def test_an_image_with_several_boxes_counts_once():
    label("a.png,benign,,50,0,5,5", "a.png,benign,,85,45,5,5")
    classified(("data/a.png", BENIGN))
    assert (evaluated().measures.cases, evaluated().roi.mean_iou) == (1, 1)
    label("a.png,benign,,50,0,5,5", "a.png,normal,,85,45,5,5")
    with pytest.raises(UsageError, match=r"line 3: a\.png has another label"):
        evaluated()


def test_splits_are_pooled_only_on_request():
    label("a.png,benign,train", "b.png,benign,val")
    classified(("data/b.png", NORMAL))
    assert evaluated().split == "val"
    assert evaluated().complete
    with pytest.raises(UsageError, match="no result in split 'train'"):
        evaluated(split="train")
    classified(("data/a.png", BENIGN), ("data/b.png", NORMAL))
    with pytest.raises(UsageError, match="--split with one of train, val, all"):
        evaluated()
    assert (evaluated(split="val").measures.accuracy, evaluated(split="val").warnings) == (0, ())
    assert evaluated(split="all").measures.accuracy == 0.5
    assert "Training images: 1" in evaluated(split="all").warnings[0]


def test_sources_start_from_the_working_folder_of_the_run(tmp_path):
    label("train/benign/1.png,benign,train", "val/benign/1.png,benign,val")
    classified(("benign/1.png", BENIGN))
    description = json.loads(Path("run/run.json").read_text())
    assert description["working_folder"] == str(tmp_path)
    Path("run/run.json").write_text(json.dumps(description | {"working_folder": str(tmp_path / "data/val")}))
    assert (evaluated().split, evaluated().warnings) == ("val", ())
    label("train/benign/1.png,benign,train")  # The name fits, but it is another file.
    with pytest.raises(UsageError, match="none of its results"):
        evaluated()


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["/gone/data/val/1.png"], "ends of their paths"),
        (["../val/1.png"], "ends of their paths"),
        ([r"D:\scans\data\val\1.png"], "ends of their paths"),
        (["/gone/other/val/1.png"], "none of its results"),
        (["1.png"], "could be for any of data/train/1.png, data/val/1.png"),
        (["/a/data/val/1.png", "/b/data/val/1.png"], "could be that of /a/data/val/1.png or of /b"),
    ],
)
@pytest.mark.usefixtures("no_plot")
def test_images_that_moved(cli, sources, expected):
    arguments = label("train/1.png,normal,train", "val/1.png,benign,val")
    classified(*[(source, BENIGN) for source in sources])
    status, out, err = cli(*arguments)
    assert expected in err
    assert status == (0 if "ends" in expected else 2)
    assert ("split val" in out) == ("ends" in expected)


@pytest.mark.usefixtures("no_plot")
def test_a_damaged_image_in_a_class_folder_still_counts(cli):
    label("benign/a.png,", "malignant/b.png,")
    Path("data/malignant/b.png").write_bytes(Path("data/benign/a.png").read_bytes()[:20])
    classified(("data/benign/a.png", BENIGN), ("data/malignant/b.png", None))
    status, out, _ = cli("evaluate", "run", "--labels", "data")
    assert status == 1
    assert "2 labelled images" in out


def test_wrong_calls(cli):
    _, _, *labels = label("a.png,benign")
    classified(("data/a.png", BENIGN))
    Path("stones.csv").write_text("path,label\na.png,stone")
    for arguments, message in [
        (["run"], "or --labels"),
        (["runn", *labels], "no such folder"),
        (["data", *labels], "neither a run folder nor a bundle"),
        (["run", *labels, "--split", "val"], "no split 'val'"),
        (["run", *labels, "--positive", "stone"], "one of normal, benign, malignant"),
        (["run", *labels, "--min-score", "0.5"], "--min-score is for DBT"),
        (["run", *labels, "--device", "cpu"], "are for a bundle"),
        (["run", "--boxes", "b.csv", "--split", "val"], "Leave them out with --boxes"),
        (["run", "--labels", "stones.csv"], "give --images"),
        (["run", "--labels", "stones.csv", "--images", "data"], "line 2: the label 'stone' is unknown"),
    ]:
        status, out, err = cli("evaluate", *arguments)
        assert status == 2, err
        assert out == ""
        assert message in err
    damaged = frame_line("data/a.png", BENIGN) | {"logits": {"fusion": [1, 2]}}
    for line, message in [(damaged, "line 1: it is damaged"), (unanswered("a"), "no input has a verdict")]:
        write_run("run", [line])
        status, _, err = cli("evaluate", "run", *labels)
        assert status == 2, err
        assert message in err
