"""Ridges from shared sums, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from analyses.data.features import Features
from analyses.solvers import moments
from analyses.utils.execution import Tuning


@pytest.mark.parametrize("room", [6, 24])
def test_each_set_gets_scikit_learns_ridge(room):
    rng, width = np.random.default_rng(0), 8
    parts = rng.integers(0, 10, 900)
    states = rng.normal(size=(900, width)) * 10.0 ** rng.integers(-3, 4, width) + 1000 * rng.normal(
        size=width
    )
    states[:, 0], states[:, 1] = 7.3, np.where(parts == 0, 0.1, 5.7)  # constant in all sets, and in some
    states, targets = states.astype(np.float32), rng.choice([-1.0, 1.0], (900, 3))
    sets = [np.flatnonzero(~np.isin(parts, [one, other])) for one in range(1, 9) for other in (0, one + 1)]
    tuning, done = Tuning(matrix_bytes=room * 8 * width**2), []
    for run, cells in moments.batches(sets, width, tuning):
        assert len(np.unique(cells)) <= room
        fitted = moments.ridges(Features(states), [sets[number] for number in run], cells, targets, tuning)
        for number, (weights, biases) in zip(run, fitted, strict=True):
            rows, exact = sets[number], states.astype(np.float64)
            expected = make_pipeline(StandardScaler(), Ridge(width)).fit(exact[rows], targets[rows])
            np.testing.assert_allclose(exact @ weights.T + biases, expected.predict(exact), atol=1e-7)
            done.append(number)
    assert done == list(range(len(sets)))
