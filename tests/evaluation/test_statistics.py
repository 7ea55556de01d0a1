"""Intervals and tests, against SciPy and published values."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from radedge.evaluation.fitting import platt
from radedge.evaluation.intervals import Patients, newcombe, wilson
from radedge.evaluation.levels import Cases, measure_level
from radedge.evaluation.paired import delong, paired_tests, sign_flip_test


def cases_of(truth, odds, patients=None):
    truth, odds = np.asarray(truth, bool), np.asarray(odds, float)
    patients = np.arange(len(truth)) if patients is None else np.asarray(patients)
    return Cases("images", "malignant", truth, odds > 0, special.expit(odds), odds, patients)


def clustered(seed, patients=150, each=4):
    """A patient's images are much alike."""
    random = np.random.default_rng(seed)
    truth = np.repeat(random.random(patients) < 0.4, each)
    odds = (
        2 * truth - 1 + np.repeat(random.normal(0, 1.2, patients), each) + random.normal(0, 0.3, len(truth))
    )
    return cases_of(truth, odds.round(1), np.repeat(np.arange(patients), each))


def auc(truth, odds):
    return (
        stats.mannwhitneyu(odds[truth], odds[~truth], method="asymptotic").statistic
        / truth.sum()
        / (~truth).sum()
    )


def test_intervals_are_scipys_bootstrap_of_patients():
    cases = clustered(0)
    truth, odds = cases.truth.reshape(-1, 4), cases.odds.reshape(-1, 4)

    def statistic(drawn):
        return (odds[drawn][truth[drawn]] > 0).mean(), auc(truth[drawn].ravel(), odds[drawn].ravel())

    options = {"n_resamples": 1000, "method": "percentile", "random_state": 0, "vectorized": False}
    expected = np.transpose(stats.bootstrap((np.arange(150),), statistic, **options).confidence_interval)
    figures = measure_level(cases).figures
    found = [figures["sensitivity"], figures["auc"]]
    assert [each.value for each in found] == pytest.approx(statistic(np.arange(150)))
    np.testing.assert_allclose([each[1:3] for each in found], expected, atol=0.015)


def test_copies_of_a_patients_image_prove_nothing_more():
    once = clustered(1, 60, each=1)
    copies = cases_of(*(np.repeat(each, 30) for each in (once.truth, once.odds, once.patients)))
    one, many = (measure_level(each).figures["sensitivity"] for each in (once, copies))
    assert many.high - many.low > 0.9 * (one.high - one.low)


def test_the_order_of_the_cases_changes_nothing():
    cases = clustered(2, 30)
    turned = cases_of(cases.truth[::-1], cases.odds[::-1], cases.patients[::-1])
    for name, figure in measure_level(cases).figures.items():
        assert measure_level(turned).figures[name] == pytest.approx(figure)


@pytest.mark.parametrize("copies", [1, 50])
def test_a_perfect_sample_of_six_patients_is_not_certain(copies):
    truth = np.repeat([0, 0, 0, 1, 1, 1], copies)
    figures = measure_level(cases_of(truth, 20 * truth - 10, np.repeat(range(6), copies))).figures
    assert figures["sensitivity"].low == pytest.approx(
        stats.binomtest(3, 3).proportion_ci(method="wilson").low
    )
    assert figures["auc"].low < 0.55
    assert figures["brier"].high > 0.3


def test_the_least_intervals():
    assert wilson(0.3, 20) == pytest.approx(stats.binomtest(6, 20).proportion_ci(method="wilson"))
    # Each end solves Newcombe's equation.
    for end in newcombe(0.9, 15, 25):
        variance = end * (1 - end) * (1 + 19 * (1 - end) / (2 - end) + 19 * end / (1 + end)) / (15 * 25)
        assert abs(end - 0.9) == pytest.approx(stats.norm.ppf(0.975) * variance**0.5)


def test_each_threshold_gives_its_point_and_no_verdict_is_never_right():
    cases = clustered(3, 40)
    cases.suspicion[::9] = np.nan
    level = measure_level(cases)
    assert len(level.thresholds) > 10
    for threshold, sensitivity, specificity in level.thresholds:
        assert (cases.suspicion[cases.truth] >= threshold).mean() == pytest.approx(sensitivity)
        assert (cases.suspicion[~cases.truth] < threshold).mean() == pytest.approx(specificity)
    assert sum(each.observed.whole for each in level.reliability) == cases.answered.sum()


def test_platt_scaling_finds_the_likeliest_line():
    cases = clustered(4)
    positives, negatives = cases.truth.sum(), (~cases.truth).sum()
    targets = np.where(cases.truth, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss(line):
        odds = line[0] * cases.odds + line[1]
        return -(targets * special.log_expit(odds) + (1 - targets) * special.log_expit(-odds)).sum()

    assert platt(cases.odds, cases.truth) == pytest.approx(optimize.minimize(loss, [1, 0]).x, abs=1e-4)
    assert np.isfinite(platt(np.array([-900.0, -800, 800, 900]), np.array([0, 0, 1, 1], bool))).all()


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (5, 0), (12, 3), (1500, 1400)])
def test_one_case_a_patient_gives_mcnemars_exact_test(gained, lost):
    expected = stats.binomtest(gained, gained + lost).pvalue if gained else 1
    assert sign_flip_test(np.repeat([1.0, -1, 0], [gained, lost, 7])) == pytest.approx(expected)


def test_several_cases_a_patient_give_a_permutation_test():
    gains = np.array([3.0, 1, -1, 2, 2, 0, 4, -2, 1])
    expected = stats.permutation_test((gains,), np.sum, permutation_type="samples", n_resamples=np.inf)
    assert sign_flip_test(gains) == pytest.approx(expected.pvalue)


def test_delongs_test_by_its_definition_and_with_copies():
    random = np.random.default_rng(5)
    truth = np.arange(60) < 25
    first, second = (truth * gap + random.normal(0, 1, 60).round(1) for gap in (1, 2))
    pairs = [np.sign(each[truth][:, None] - each[~truth]) / 2 + 0.5 for each in (first, second)]
    gain = pairs[1] - pairs[0]
    error = np.sqrt(gain.mean(axis=1).var(ddof=1) / 25 + gain.mean(axis=0).var(ddof=1) / 35)
    expected = 2 * stats.norm.sf(abs(gain.mean()) / error)
    assert delong(truth, first, second, Patients(range(60))).p == pytest.approx(expected)
    copies = (np.repeat(each, 5) for each in (truth, first, second))
    assert delong(*copies, Patients(np.repeat(range(60), 5))).p == pytest.approx(expected)


def test_equal_runs_of_few_patients_are_not_shown_to_be_alike():
    cases = clustered(6, 12)
    tests = paired_tests(cases, cases)
    assert tests["sensitivity"].p == 1
    assert tests["sensitivity"].interval[1] > 0.25
    assert tests["auc"].p is None
