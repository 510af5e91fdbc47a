"""A model that sees only the text up to each read point."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit, log_softmax

from analyses.data.ngrams import Contexts, character_changes, word_changes
from analyses.data.splits import Fit
from analyses.data.targets import Target
from analyses.evaluation.baselines.base import Baseline, UnavailableError
from analyses.evaluation.experiment import Experiment
from analyses.probes.probe import NEVER
from analyses.solvers import quasi_newton
from analyses.utils.arrays import Array

_TOLERANCE = 1e-6


def _on_grid(values: Array, bits: int) -> Array:
    """Rounded to whole multiples of 2**-bits. Running sums of those are exact, so rows of equal text tie."""
    return np.ldexp(np.rint(np.ldexp(values, bits)), -bits)


def _by_row(factors: Array, values: Array) -> Array:
    return (factors * values.T).T


def _sums_from(values: Array) -> Array:
    """For each row of a matrix of changes, the sum of the values of the rows that it affects."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]))
    np.cumsum(values[::-1], axis=0, out=sums[-2::-1])
    return sums


class _TfIdf:
    """The matrix that scikit-learn's `TfidfTransformer` makes of the counts, as products that never form it.

    Only the n-grams of the training rows have columns.
    """

    def __init__(self, changes: sparse.csc_array, is_trained: Array) -> None:
        after = np.cumsum(changes.data)  # the count after each change, since every column sums to 0
        before = after - changes.data

        def with_values(values: Array) -> sparse.csc_array:
            return sparse.csc_array((values, changes.indices, changes.indptr), changes.shape)

        frequency = with_values(np.sign(after) - np.sign(before)).T @ _sums_from(is_trained)
        idf = np.where(frequency > 0, np.log((1 + is_trained.sum()) / (1 + frequency)) + 1, 0)
        squares = np.cumsum(with_values(after**2 - before**2) @ _on_grid(idf**2, 20))[:-1]
        self._scale = np.where(squares > 0, 1 / np.sqrt(np.maximum(squares, 1)), 0)
        self._changes, self._idf = changes[:, frequency > 0].tocsr(), idf[frequency > 0]
        self._transposed = self._changes.T  # a view, but making it costs more than a small product
        self.width = len(self._idf)

    def dot(self, weights: Array, exactly: bool) -> Array:
        weights = _by_row(self._idf, weights)
        counted = self._changes @ (_on_grid(weights, 32) if exactly else weights)
        return _by_row(self._scale, np.cumsum(counted, axis=0)[:-1])

    def transposed_dot(self, values: Array, power: int = 1) -> Array:
        """With a `power` of 2, of the squared entries, as if no n-gram came twice in a text."""
        return _by_row(self._idf**power, self._transposed @ _sums_from(_by_row(self._scale**power, values)))


class _Columns:
    """The n-grams' columns, and then a few numbers, as one matrix."""

    dtype = np.float32  # of the solver's own vectors, for classes and numbers

    def __init__(self, parts: Sequence[_TfIdf], numbers: Array) -> None:
        self._parts, self._numbers, self._cuts = parts, numbers, np.cumsum([part.width for part in parts])
        self.width = int(self._cuts[-1]) + numbers.shape[1]

    def dot(self, right: Array, exactly: bool = False) -> Array:
        *of_parts, last = np.split(right, self._cuts)
        of_text = sum(part.dot(weights, exactly) for part, weights in zip(self._parts, of_parts, strict=True))
        return (self._numbers * last.T[..., None, :]).sum(axis=-1).T + of_text

    def transposed_dot(self, right: Array, power: int = 1) -> Array:
        of_text = (part.transposed_dot(right, power) for part in self._parts)
        return np.concatenate([*of_text, (right.T @ self._numbers**power).T])

    def squares_dot(self, right: Array) -> Array:
        return self.transposed_dot(right, 2)


def _vector_scores(columns: _Columns, target: Target, costs: Array) -> Array:
    """Every row's scores under `Ridge(alpha=1)` for numbers, or `RidgeClassifier(alpha=1)` for classes.

    With a few rows to each of many classes, logistic regression at C=1 underfits n-grams, and would flatter the probe.
    """
    trained = target.values[costs > 0]
    if target.kind == "number":
        values, mean, spread = target.values, trained.mean(axis=0), trained.std(axis=0)
    else:
        present = np.unique(trained)
        values, mean, spread = 2.0 * (target.values[:, None] == present) - 1, 0, 1
    best = quasi_newton.minimise(columns, quasi_newton.Squares((values - mean) / spread, costs), _TOLERANCE)
    fitted = (columns.dot(best.weights, exactly=True) + best.intercept) * spread + mean
    if target.kind == "number":
        return fitted
    scores = np.full((len(costs), len(target.names)), NEVER)
    scores[:, present] = fitted
    return log_softmax(scores, axis=1)


def _logistic_scores(parts: Sequence[_TfIdf], numbers: Array, labels: Array, costs: Array) -> Array:
    """Every row's score under `LogisticRegression(C=1)`. A row that is not trained on costs nothing."""
    columns = _Columns(parts, np.column_stack([numbers, np.ones(len(numbers))]))
    dot, transposed_dot = columns.dot, columns.transposed_dot
    penalty, signs = np.append(np.ones(columns.width - 1), 0), 2.0 * labels - 1

    def objective(weights: Array) -> tuple[float, Array]:
        margins = signs * dot(weights)
        value = costs @ np.logaddexp(0, -margins) + penalty @ weights**2 / 2
        return value, penalty * weights - transposed_dot(costs * signs * expit(-margins))

    at = curvature = np.empty(0)

    def hessian_dot(weights: Array, step: Array) -> Array:
        nonlocal at, curvature
        if not np.array_equal(at, weights):
            at, chances = weights.copy(), expit(dot(weights))
            curvature = costs * chances * (1 - chances)
        return penalty * step + transposed_dot(curvature * dot(step))

    start, options = np.zeros(len(penalty)), {"gtol": 1e-6 * costs.sum()}
    best = optimize.minimize(
        objective, start, method="trust-ncg", jac=True, hessp=hessian_dot, options=options
    )
    return dot(best.x, exactly=True)


class Text(Baseline):
    """Logistic regression, or ridge for classes and numbers, on a probe's own training rows.

    Its features are word n-grams of the text, character n-grams of the text's last line, the length and digit
    count of both, and the step.
    """

    name = "text"
    tasks = ("binary", "classes", "number")

    def __init__(self, experiment: Experiment) -> None:
        engine = experiment.engine
        read = np.union1d(experiment.tested, np.concatenate([pair.train_rows for pair in experiment.pairs]))
        if (contexts := Contexts.of(engine.examples, read)) is None:
            raise UnavailableError("the store has no text for some of these rows")
        self._engine, self._rows = engine, contexts.rows
        self._changes = [word_changes(contexts), character_changes(contexts)]
        steps = engine.examples.integers("step")[self._rows]
        self._numbers = np.column_stack([contexts.sizes, steps]).astype(np.float64)
        self._places = np.empty(len(engine.examples), dtype=np.int64)
        self._places[self._rows] = np.arange(len(self._rows))
        self._scores = cache(self._fitted)

    def _fitted(self, fit: Fit) -> Array:
        target, numbers, weights = (
            self._engine.examples.target,
            self._numbers,
            self._engine.splitter.weights(fit),
        )
        train, costs = self._places[fit.rows], np.zeros(len(self._rows))
        costs[train] = target.take(fit.rows).balanced(np.ones(len(train)) if weights is None else weights)
        spread = numbers[train].std(axis=0)
        scaled = (numbers - numbers[train].mean(axis=0)) / np.where(spread > 0, spread, 1)
        parts = [_TfIdf(changes, costs > 0) for changes in self._changes]
        if target.kind != "binary":
            return _vector_scores(_Columns(parts, scaled), target.take(self._rows), costs)
        return _logistic_scores(parts, scaled, target.values[self._rows], costs)

    def scores(self, fit: Fit, rows: Array) -> Array:
        self._engine.execution.advance(0)  # which lets the query be cancelled
        return self._scores(fit)[self._places[rows]]
