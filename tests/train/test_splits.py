from collections import Counter
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from radedge.errors import UsageError
from radedge_build.train.marks import SHARES
from radedge_build.train.splits import folds, split

_FILES = count()


def member(group, label, split=""):
    return SimpleNamespace(
        patient=group,
        study="",
        path=f"{group}/{next(_FILES)}",
        label=label,
        split=split,
        where=f"row {group}",
    )


def cohort(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(["a", "b", "c"], 150, p=[0.6, 0.25, 0.15])
    return [member(str(n), label) for n, label in enumerate(labels) for _ in range(random.integers(1, 4))]


@pytest.mark.parametrize("seed", range(5))
def test_patients_stay_whole_and_each_class_gets_its_shares(seed):
    members = cohort(seed)
    plan = split(members, SHARES, seed)
    assert len({(m.patient, part) for m, part in zip(members, plan, strict=True)}) == 150
    for label in "abc":
        counts = Counter(part for m, part in zip(members, plan, strict=True) if m.label == label)
        assert all(abs(counts[part] - share * counts.total()) <= 5 for part, share in SHARES.items())
    assert plan == split(members, SHARES, seed) != split(members, SHARES, seed + 1)


@pytest.mark.parametrize("seed", range(3))
def test_folds_hold_each_patient_out_once_and_leave_the_test_split_alone(seed):
    members = [member("held", "a", "test"), *cohort(seed)]
    held, *others = zip(*folds(members, 10, seed), strict=True)
    assert set(held) == {"test"}
    assert {parts.count("val") for parts in others} == {1}
    assert len({(m.patient, parts) for m, parts in zip(members[1:], others, strict=True)}) == 150


def test_a_given_split_is_kept_and_spreads_to_the_patient():
    members = [member("1", "a", "val"), member("1", "a"), member("2", "a"), member("3", "a", "test")]
    assert split(members, SHARES, 0) == ["val", "val", "train", "test"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("1", "a", "val"), ("2", "a", "train"), ("1", "a", "train")], "same patient is in val"),
        ([("1", "b", "val"), ("2", "a", "train")], "row 1: the label 'b' is unknown"),
        ([("1", "a"), ("2", "b")], "too few patients"),
    ],
)
def test_a_split_that_would_mislead_is_refused(members, message):
    with pytest.raises(UsageError, match=message):
        split([member(*each) for each in members], SHARES, 0)


def test_with_no_val_given_it_is_taken_from_train_and_no_test_is():
    assert set(split([member(str(n), "a", "train") for n in range(20)], SHARES, 0)) == {"train", "val"}


def test_any_row_of_a_file_gives_its_patient(caplog):
    members = [member(patient, "a") for n in range(20) for patient in (str(n), "")]
    for number, each in enumerate(members):
        each.path = str(number // 2)
    plan = split(members, SHARES, 0)
    assert (plan[::2], caplog.text) == (plan[1::2], "")
    split([*members, member("", "a")], SHARES, 0)
    assert "no patient ID" in caplog.text
    members[1].patient = "other"
    with pytest.raises(UsageError, match="another patient at row 0"):
        split(members, SHARES, 0)
