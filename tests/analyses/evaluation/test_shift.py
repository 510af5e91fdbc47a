"""The test for a shift keeps its own false-alarm rate, and tells more positives from another source."""

import numpy as np
import pytest
from scipy.stats import fisher_exact

from analyses.evaluation.shift import shift_between, summarised
from benchmarks.shift import CASES, simulate


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("same source")])
def test_rows_of_the_same_source_are_seldom_reported(case):
    assert simulate(case, 200)["none_found"] >= 0.97


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("same source, uneven groups", "none_found"),
        ("50% positives", "higher_scores"),
        ("scores down 0.5", "outside"),
        ("other columns moved 0.3, 20% positives", "outside"),
    ],
)
def test_each_cause_gets_its_status(case, status):
    assert simulate(case, 15)[status] >= 0.8


def test_a_heavier_tail_alone_is_found_by_fishers_test():
    scores = np.linspace(0, 1, 1000)
    reference, new = (summarised(s, np.zeros((1000, 3))) for s in (scores, scores + (scores > 0.97)))
    shift = shift_between(reference, new, 0.9955, may_hold_positives=False)
    assert shift.status == "outside"
    assert shift.p_value == pytest.approx(4 * fisher_exact([[30, 970], [5, 995]], "greater").pvalue)
    assert shift_between(reference, new[:9], 0.9955, may_hold_positives=False).status == "untested"
