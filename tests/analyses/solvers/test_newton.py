"""The solver on awkward problems, against Newton's method written plainly."""

import numpy as np
import oracle
import pytest
from scipy.linalg import block_diag
from scipy.special import expit
from sklearn.preprocessing import StandardScaler
from tuned import FLOAT32, FLOAT64

from analyses.data.features import Features
from analyses.data.targets import Binary
from analyses.probes.families.linear import FAMILIES
from analyses.probes.training import TrainingSet
from analyses.solvers import panels, spaces
from analyses.solvers.lapack import top_eigenpairs
from analyses.utils.execution import Execution, Tuning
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
def test_awkward_problems(seed, precision):
    tuning = FLOAT32 if precision == "float32" else FLOAT64
    rng = np.random.default_rng(seed)
    for case in range(60):
        states, labels, C = awkward(rng)
        with Execution(tuning=tuning) as execution:
            probe = FAMILIES["logistic"].fit(
                TrainingSet(Features(states), np.arange(len(labels)), Fitting(pca=0), execution),
                Binary(labels),
                C,
            )
            expected = plain_newton(states, labels, C)
        error = np.abs(probe.score(states.astype(float)) - expected).max()
        assert error <= (1e-2 if precision == "float32" else 1e-4) * np.abs(expected).max() + 1e-8, (
            case,
            states.shape,
            C,
        )


@pytest.mark.parametrize("is_kept", [True, False])
def test_rare_rows_among_many_repeats_do_not_stall_a_tall_fit(is_kept, monkeypatch):
    """As when every token is read: most rows repeat a few states, and each rare one spans a direction alone."""
    tuning = Tuning(float32_flops=0, costly_hessian_flops=0, panel_values=0, matrix_bytes=2**28 * is_kept)
    rng, steps, step = np.random.default_rng(0), [], spaces.Primal.step
    monkeypatch.setattr(spaces.Primal, "step", lambda *given: steps.append(1) or step(*given))
    kinds = np.append(rng.integers(0, 8, 6000), np.arange(8, 60).repeat(4))
    states, labels = rng.normal(size=(60, 60)).astype("float32")[kinds], rng.integers(0, 2, len(kinds))
    labels[6000::4], labels[6001::4] = 0, 1
    with Execution(tuning=tuning) as execution:
        probe = FAMILIES["logistic"].fit(
            TrainingSet(Features(states), np.arange(len(labels)), Fitting(pca=0), execution),
            Binary(labels),
            1.0,
        )
        expected = plain_newton(states, labels, 1.0)
    assert np.abs(probe.score(states.astype(float)) - expected).max() < 1e-3
    assert len(steps) <= 15


def test_at_the_optimum_of_many_float32_rows_the_step_is_zero():
    """Rounding in the gradient would be taken for a step, again and again."""
    tuning = Tuning(panel_values=2**16)
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(50_000, 1)) + 1e-3 * rng.normal(size=(50_000, 8))).astype("float32")
    slope = rng.normal(size=len(rows))
    slope -= slope.mean()
    with Execution(tuning=tuning) as execution:
        space = spaces.Primal([spaces.Problem(slope > 0, np.ones(len(rows)))], panels.Panels(rows, execution))
        space.factor(0, np.full(len(rows), 0.25))
        step, _ = space.step(np.arange(1), slope[None], -slope[None] @ rows.astype(float))
    assert np.abs(step).max() < 1e-9


def steep_spectrum(rng, n, width):
    """Rows like real states: a few strong directions, then many weak ones of nearly equal strength."""
    strengths = np.append([300, 100, 50], np.linspace(6, 3, n - 3) * 0.995 ** np.arange(n - 3))
    left, right = (np.linalg.qr(rng.normal(size=(size, n)))[0] for size in (n, width))
    return (left * strengths @ right.T).astype("float32")


@pytest.mark.parametrize("seed", range(4))
def test_float32_components_score_new_rows_as_exact_ones_do(seed):
    tuning = FLOAT32
    rng = np.random.default_rng(seed)
    states, labels = steep_spectrum(rng, 500, 700), rng.integers(0, 2, 400)
    with Execution(tuning=tuning) as execution:
        trainer = TrainingSet(Features(states), np.arange(400), Fitting(pca=120), execution)
        probe = FAMILIES["logistic"].fit(trainer, Binary(labels), 1.0)
        assert trainer.reduced(lambda used: used.scaled.dtype) == np.float32
    wanted = oracle.fitted(states[:400].astype(float), labels, 120).decision_function(
        states[400:].astype(float)
    )
    assert np.abs(probe.score(states[400:].astype(float)) - wanted).max() < 2e-3 * wanted.std()


def spectra():
    falling = 1 / np.arange(1, 301) ** 2
    yield "falling", falling
    yield "flat", np.linspace(2, 1, 300)
    yield "repeated at the top", np.append([1, 1, 1, 1], falling[4:])
    yield "low rank", np.append(falling[:12], np.zeros(288))
    yield "zero", np.zeros(300)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [1, 20, 300])
@pytest.mark.parametrize("mixed", ["all", "two halves", "none"])
@pytest.mark.parametrize("name", dict(spectra()))
def test_top_eigenpairs(name, mixed, count, dtype):
    """Unmixed, the tridiagonal form splits, and top eigenvalues lie far down its diagonal."""
    rng, values = np.random.default_rng(0), dict(spectra())[name]
    sizes = {"all": [300], "two halves": [150, 150], "none": [1] * 300}[mixed]
    axes = block_diag(*(np.linalg.qr(rng.normal(size=(size, size)))[0] for size in sizes))
    matrix = axes * rng.permutation(values) @ axes.T
    found, vectors = top_eigenpairs(matrix.astype(dtype), count)
    bound = 100 * np.finfo(dtype).eps
    assert np.abs(found - values[:count]).max() <= bound * values[0]
    assert np.abs(matrix @ vectors - vectors * found).max() <= bound * values[0]
    assert np.abs(vectors.T @ vectors - np.eye(count)).max() <= bound
