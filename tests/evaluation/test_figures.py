import random

import numpy as np
import pytest

from radedge.errors import UsageError
from radedge.evaluation import evaluate_detections
from radedge.evaluation.froc import Curve
from support.shared import shared, shared_json

BOX = "S1,lcc,100,100,50,50,20,40"
HIT, OTHER_HIT = "S1,lcc,100,100,50,50,20,1,0.9", "S2,lcc,100,100,50,50,20,1,0.5"
FALSE = "S3,lcc,900,900,50,50,20,1,0.7"
CLEAN = [HIT, OTHER_HIT, FALSE]


def test_the_reference_figures():
    vectors = shared_json("vectors/froc/expected.json")
    for case in vectors["cases"]:
        paths = [shared(f"vectors/froc/{case[name]}") for name in ("predictions", "boxes", "labels")]
        figures = evaluate_detections(*paths).figures
        given = {name: figures[name] for name in case["expected"]}
        assert given == pytest.approx(case["expected"], abs=vectors["tolerance"]), case["predictions"]
        assert evaluate_detections(*paths[:2]).figures == figures | {"sensitivity_at_2_fps_all": None}


def test_reading_a_curve():
    curve = Curve(np.zeros(5), np.array([0, 0, 2, 2, 3]), np.array([0, 0.2, 0.4, 0.8, 0.9]), volumes=1)
    assert [curve.at(rate) for rate in (0, 1, 2, 2.5, 9)] == pytest.approx([0.2, 0.3, 0.8, 0.85, 0.9])


@pytest.mark.parametrize("seed", range(6))
def test_invariants_of_the_curve(tables, seed):
    rng = random.Random(seed)

    def place(studies):
        x, y, z = map(rng.randrange, (300, 300, 40))
        return f"S{rng.randint(1, studies)},lcc,{x},{y},90,90,{z}"

    boxes = [f"{place(2)},40" for _ in range(5)]
    rows = [(f"{place(3)},1", rng.randrange(10)) for _ in range(40)]  # Many scores tie.

    def evaluate(rows):
        return evaluate_detections(*tables([f"{box},{score}" for box, score in rows], boxes), min_score=-99)

    result = evaluate(rows)
    for curve in (result.positive, result.overall):
        assert curve.false_positives[0] == curve.sensitivity[0] == 0
        assert (np.diff([curve.false_positives, curve.sensitivity, -curve.thresholds]) >= 0).all()
        assert curve.at(99) == curve.sensitivity[-1] <= 1
    # A point is what is left at its threshold.
    point = rng.randrange(len(result.overall.thresholds))
    left = evaluate([row for row in rows if row[1] >= result.overall.thresholds[point]]).overall
    assert left.false_positives[-1] == result.overall.false_positives[point]
    assert left.sensitivity[-1] == result.overall.sensitivity[point]
    # Only the order of the scores matters, and not that of the rows.
    moved = evaluate([(box, 3 * score - 20) for box, score in rng.sample(rows, len(rows))]).overall
    assert np.array_equal(moved.false_positives, result.overall.false_positives)
    assert np.array_equal(moved.sensitivity, result.overall.sensitivity)
    # A false positive never helps.
    worse = evaluate([*rows, ("S1,lcc,2000,2000,9,9,0,1", rng.randrange(10))])
    assert all(worse.figures[name] <= value for name, value in result.figures.items())


@pytest.mark.parametrize(
    ("predictions", "recall", "precision"),
    [
        (["S1,lcc,100,100,5,50,20,1,0.9"], 0, 0),  # An IoU of just 0.1.
        (["S1,lcc,100,100,6,50,20,1,0.9"], 0.5, 1),
        (["S1,lcc,200,200,50,50,20,1,0.9"], 0, 0),  # Apart on both axes.
        (["S1,lcc,100,100,50,50,29,2,0.9"], 0.5, 1),  # A quarter of the slices away.
        (["S1,lcc,100,100,50,50,30,1,0.9"], 0, 0),
        (["S1,lcc,100,100,50,50,20,1,0.05"], 0.5, 1),
        (["S1,lcc,100,100,50,50,20,1,0.049"], 0, None),
        ([HIT, "S1,lcc,101,100,50,50,20,1,0.8"], 0.5, 0.5),
        (CLEAN, 1, 1),  # Volumes without boxes are not in the paper's data.
        ([], 0, None),
    ],
)
def test_recall_and_precision(tables, predictions, recall, precision):
    figures = evaluate_detections(*tables(predictions)).figures
    assert (figures["recall"], figures["precision"]) == (recall, precision)


def test_a_prediction_takes_the_free_box_that_it_overlaps_most(tables):
    boxes = [BOX, "S1,lcc,130,100,50,50,20,40"]
    between, left = "S1,lcc,125,100,50,50,20,1,0.9", "S1,lcc,80,100,50,50,20,1,0.8"
    assert evaluate_detections(*tables([between], boxes)).true_positives == 1
    assert evaluate_detections(*tables([left, between], boxes)).true_positives == 2


def test_clean_tables_give_no_warning(tables):
    assert evaluate_detections(*tables(CLEAN)).warnings == ()


@pytest.mark.parametrize(
    ("changes", "warning", "false_positives", "sensitivity"),
    [
        (
            {"predictions": [*CLEAN, FALSE.replace("S3", "S9")]},
            "not in the labels, and are left out: 1 (S9/",
            1,
            1,
        ),
        ({"predictions": [*CLEAN, FALSE]}, "repeated prediction", 2, 1),
        ({"predictions": [HIT, FALSE]}, "boxes but no predictions: 1 (S2/lcc)", 1, 0.5),
        ({"predictions": [HIT, OTHER_HIT]}, "over all volumes is too high", 0, 1),
        ({"predictions": [HIT, OTHER_HIT.replace("lcc", "LCC")]}, "letter case", 0, 0.5),
        ({"predictions": []}, "no predictions for these", 0, 0),
        ({"boxes": [BOX, BOX]}, "repeated box", 2, 1),
        ({"boxes": [BOX]}, "Cancer that have no box: 1 (S2/lcc)", 2, 1),
        ({"labels": ["S1,lcc,1", "S2,lcc,", "S3,lcc,0", "S3,lcc,0"]}, "labelled twice", 1, 1),
    ],
)
def test_doubtful_tables_give_a_warning(tables, changes, warning, false_positives, sensitivity):
    result = evaluate_detections(*tables(**{"predictions": CLEAN} | changes))
    assert warning in "\n".join(result.warnings)
    assert (result.overall.false_positives[-1], result.overall.at(9)) == (false_positives / 3, sensitivity)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictions": [HIT.replace("S1", "1.2.3")]}, r"none of its volumes \(1.2.3/lcc\).*--paths"),
        ({"predictions": [HIT.replace("lcc", "LCC")]}, "letter case differs"),
        ({"predictions": [HIT, HIT.replace("0.9", "inf")]}, "predictions.csv, line 3: Score is 'inf'"),
        ({"predictions": [HIT, HIT.replace("50,50", "50,-1")]}, "line 3: Height is '-1'"),
        ({"boxes": []}, "no boxes"),
        ({"boxes": [BOX.replace("50,50", "0,50")]}, "boxes.csv, line 2: Width is '0'"),
        ({"boxes": [BOX.replace("20,40", "41,40")]}, "Slice is '41'; the volume has 40"),
        ({"boxes": [BOX.replace("lcc", "")]}, "View is ''"),
        ({"labels": ["S1,lcc,1"]}, r"labels.csv lacks \(S2/lcc\)"),
    ],
)
def test_unusable_tables_are_refused(tables, changes, message):
    with pytest.raises(UsageError, match=message):
        evaluate_detections(*tables(**{"predictions": CLEAN} | changes))
