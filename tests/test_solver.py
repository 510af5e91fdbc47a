"""The solver on awkward problems, against Newton's method written plainly."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.preprocessing import StandardScaler

from analyses import reduction
from analyses.fitting import Trainer
from analyses.states import States
from analyses.work import Work
from featurestore.query import Fitting


def awkward(rng):
    n, width = int(rng.choice([4, 9, 16, 60, 200])), int(rng.choice([1, 3, 40, 600]))
    labels = rng.permutation(np.arange(n) < max(1, n * rng.choice([0.5, 0.5, 0.1]))).astype(int)
    kind = rng.choice(["noise", "separable", "repeats", "mirrored", "low rank", "outlier"])
    states = rng.normal(size=(n, width))
    if kind == "separable":
        states += 5 * labels[:, None]
    elif kind == "repeats":
        states = states[rng.integers(0, min(n, 5), n)]
    elif kind == "mirrored":  # each vector has both labels, so the best probe is none
        labels, states = np.arange(n // 2 * 2) % 2, np.repeat(states[: n // 2], 2, axis=0)
    elif kind == "low rank":
        states = states[:, :2] @ rng.normal(size=(min(2, width), width)) + 1e-4 * states
    elif kind == "outlier":
        states[0] *= 1e4
    return states.astype("float32"), labels, float(rng.choice([1e-6, 1e-2, 1, 1, 1, 1e2, 1e4]))


def plain_newton(states, labels, C):
    left, singular, _ = np.linalg.svd(
        StandardScaler().fit_transform(states.astype(float)), full_matrices=False
    )
    features = np.column_stack([left * singular, np.ones(len(labels))])
    costs, penalty = C * len(labels) / 2 / np.bincount(labels)[labels], np.append(np.ones(len(singular)), 0)
    signs, weights = 2 * labels - 1, np.zeros(len(penalty))

    def objective(w):
        return costs @ np.logaddexp(0, -signs * (features @ w)) + penalty @ w**2 / 2

    for _ in range(60):
        margins = signs * (features @ weights)
        gradient = penalty * weights - features.T @ (costs * signs * expit(-margins))
        hessian = np.diag(penalty) + (features.T * (costs * expit(margins) * expit(-margins))) @ features
        step = np.linalg.solve(hessian, gradient)
        weights = min((weights - step * length for length in 0.5 ** np.arange(12)), key=objective)
        if np.abs(step).max() < 1e-12:
            break
    return features @ weights


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(3))
def test_awkward_problems(seed, precision, monkeypatch):
    monkeypatch.setattr(reduction, "_SMALL", 0 if precision == "float32" else np.inf)
    rng = np.random.default_rng(seed)
    for case in range(60):
        states, labels, C = awkward(rng)
        with Work() as work:
            probe = Trainer(States(states), np.arange(len(labels)), Fitting(pca=0), work).fit(labels, None, C)
            expected = plain_newton(states, labels, C)
        error = np.abs(states.astype(float) @ probe.weights + probe.bias - expected).max()
        assert error <= (1e-2 if precision == "float32" else 1e-4) * np.abs(expected).max() + 1e-8, (
            case,
            states.shape,
            C,
        )
