"""Thresholds, bounds and probabilities, where the truth is known."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binomtest, gumbel_r
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier

from analyses.evaluation.thresholds import fit_calibration, fit_threshold
from analyses.utils.execution import Execution
from benchmarks.thresholds import CASES, simulate

SHAPES = {
    "just enough": [1] * 19,
    "between ranks": [1] * 29,
    "many": [1] * 150,
    "ones and twos": [1, 2] * 20,
    "even groups": [8] * 40,
    "uneven groups": [1, 1, 1, 2, 20] * 20,
    "few large groups": [50] * 25,
}


def drawn(sizes, correlation, fpr=0.05, runs=1000):
    """The true rates and the bounds of thresholds on standard normal negatives."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    scores = np.sqrt(correlation) * rng.normal(size=(runs, len(sizes)))[:, groups]
    scores += np.sqrt(1 - correlation) * rng.normal(size=scores.shape)
    values, bounds, _ = np.array([fit_threshold(run, groups, fpr) for run in scores]).T
    return ndtr(-values), bounds


@pytest.mark.parametrize("correlation", [0, 0.5, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_rate_is_as_asked_and_below_its_bound(shape, correlation):
    rates, bounds = drawn(SHAPES[shape], correlation, runs=600)
    assert 0.04 < rates.mean() < 0.06
    assert (rates > bounds).mean() <= 0.08


@pytest.mark.parametrize("n", [8, 15, 60])
def test_too_few_negatives_lower_the_rate_also_of_skewed_scores(n):
    rng, fpr = np.random.default_rng(0), 0.4 / n
    thresholds = [fit_threshold(rng.gumbel(size=n), np.arange(n), fpr) for _ in range(1000)]
    assert all(each.is_extrapolated for each in thresholds)
    assert 0 < gumbel_r.sf([each.value for each in thresholds]).mean() < 1.2 * fpr


def test_for_independent_negatives_it_is_the_usual_quantile_and_the_exact_bound():
    scores = np.random.default_rng(0).normal(size=150)
    value, bound, _ = fit_threshold(scores, np.arange(150), 0.05)
    assert value == pytest.approx(np.quantile(scores, 0.95, method="weibull"))
    assert bound == pytest.approx(binomtest(7, 150, alternative="less").proportion_ci().high)


@pytest.mark.parametrize("fpr", [0.001, 0.05, 0.999])
def test_equal_scores_are_never_flagged(fpr):
    assert fit_threshold(np.full(30, 0.1), np.arange(30) // 3, fpr).value >= 0.1


@pytest.mark.parametrize("gap", [1, 20])
def test_the_calibration_is_scikit_learns(gap):
    labels = (np.arange(90) % 3 == 0).astype(int)
    states = np.random.default_rng(0).normal(size=(90, 1)) + gap * labels[:, None]
    model = RidgeClassifier().fit(states, labels)
    platt = (
        CalibratedClassifierCV(FrozenEstimator(model))
        .fit(states, labels)
        .calibrated_classifiers_[0]
        .calibrators[0]
    )
    ours = fit_calibration(model.decision_function(states), labels, Execution())
    assert ours == pytest.approx((-platt.a_, -platt.b_), abs=0.05)


@pytest.mark.slow
def test_a_saved_probe_keeps_its_word_on_fresh_rows(tmp_path, one_thread):
    outcome = simulate(tmp_path, "logistic", 40)
    assert 0.04 < outcome.mean_rates[0] < 0.06
    assert outcome.exceeded[0] <= 0.08
    assert abs(outcome.calibration_gap) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("case", ["groups", "pool=mean", "attention"])
def test_so_do_grouped_rows_and_live_thresholds(tmp_path, one_thread, case):
    outcome = simulate(tmp_path, case, 60)
    assert len(outcome.mean_rates) == 1 + (CASES[case][0].lengths != (1, 1))
    assert all(0.04 < rate < 0.06 for rate in outcome.mean_rates)
    assert max(outcome.exceeded) <= 0.08


@pytest.mark.slow
def test_so_does_fresh_traffic_from_a_controls_source(tmp_path, one_thread):
    outcome = simulate(tmp_path, "control, cv", 25)
    assert 0.04 < outcome.mean_rates[0] < 0.06
    assert outcome.exceeded[0] <= 0.12
    assert abs(outcome.calibration_gap) < 0.03
