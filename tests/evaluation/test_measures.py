import json

import numpy as np
import pytest

from radedge.errors import UsageError
from radedge.evaluation.measures import measure

THREE, TWO = ("normal", "benign", "malignant"), ("benign", "cancer")


def test_a_case_worked_by_hand():
    truth, predicted = [0, 0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 0, 0, 1, 1, 2, 2, 2, 2, 0]
    result = measure(truth, np.eye(3)[predicted], THREE)
    assert json.loads(json.dumps(result.to_dict())) == {
        "accuracy": 0.6,
        "balanced_accuracy": pytest.approx((3 / 4 + 1 / 3 + 2 / 3) / 3),
        "sensitivity": 2 / 3,
        "specificity": 5 / 7,  # A normal image called benign is still not called malignant.
        "precision": 2 / 4,
        "auc": (2 * 5 + (2 * 2 + 1 * 5) / 2) / 21,
        "confusion": [[3, 1, 0], [0, 1, 2], [1, 0, 2]],
    }
    assert result.accuracy_interval == pytest.approx((0.3127, 0.8318), abs=1e-4)
    assert result.per_class[2].roc == ((0, 0), (2 / 7, 2 / 3), (1, 1))
    assert measure(truth, np.eye(3)[predicted], THREE, "Normal").sensitivity == 3 / 4


def test_auc_is_the_share_of_pairs_in_order():
    random = np.random.default_rng(0)
    for _ in range(100):
        truth = np.r_[0, 2, random.integers(0, 3, random.integers(30))]
        powers = random.integers(0, 4, (len(truth), 3))  # Few values, so many ties.
        against = np.exp(powers[:, :2] - powers[:, 2:]).sum(axis=1)
        scores = np.round(1 / against, 9)
        pairs = scores[truth == 2][:, None] - scores[truth != 2]
        shifted = powers + random.integers(-50, 50, (len(truth), 1))
        assert measure(truth, shifted, THREE).auc == pytest.approx((np.sign(pairs).mean() + 1) / 2)


def test_clear_cases_are_still_ranked():
    assert measure([0, 1], np.array([[0, 800], [0, 900]], np.float32), TWO).auc == 1


def test_undefined_figures_are_none():
    result = measure([0, 0], np.array([[1, 0], [2, 0]]), TWO)
    assert (result.accuracy, result.specificity, result.accuracy_interval[1]) == (1, 1, 1)
    assert {result.balanced_accuracy, result.sensitivity, result.precision, result.auc} == {None}
    result = measure([0, 1], np.eye(2), ("cyst", "stone"))
    assert result.balanced_accuracy == 1
    assert {result.positive, result.sensitivity, result.specificity, result.precision, result.auc} == {None}


@pytest.mark.parametrize(
    ("truth", "logits", "positive", "message"),
    [
        ([], np.empty((0, 2)), None, "0 cases"),
        ([0], np.zeros((1, 3)), None, r"shape \(1, 3\)"),
        ([-1], np.zeros((1, 2)), None, "from 0 to 1"),
        ([0], np.array([[0, np.nan]]), None, "not finite"),
        ([0], np.zeros((1, 2)), "stone", "one of benign, cancer"),
    ],
)
def test_wrong_arguments(truth, logits, positive, message):
    with pytest.raises(UsageError, match=message):
        measure(truth, logits, TWO, positive)


def test_a_case_with_no_answer_is_wrong_in_every_figure():
    result = measure([0, 1], np.eye(2), TWO, unanswered=[0, 1, 1])
    assert (result.cases, result.accuracy, result.unanswered) == (5, 2 / 5, (1, 2))
    assert (result.sensitivity, result.specificity, result.precision, result.auc) == (1 / 3, 0.5, 0.5, 1 / 6)
    assert result.confusion == ((1, 0), (0, 1))
