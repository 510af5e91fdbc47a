"""A model that sees only the text up to each read point."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse
from scipy.special import log_softmax

from analyses.data.ngrams import Contexts, character_changes, counts_of, word_changes
from analyses.data.splits import Fit
from analyses.evaluation.baselines.base import Baseline, UnavailableError
from analyses.evaluation.experiment import Experiment
from analyses.probes.probe import NEVER
from analyses.solvers import newton
from analyses.solvers.spaces import Problem, Space
from analyses.utils.arrays import Array, grouped

_BATCH_FITS, _BATCH_VALUES = 16, 2**22  # the latter in a vector of n-grams for each fit
_TEXT_STEP = 0.7  # about the inverse curvature along most n-grams, of which the penalty is 1


def _on_grid(values: Array, bits: int) -> Array:
    """Rounded to whole multiples of 2**-bits. Running sums of those are exact, so rows of equal text tie."""
    return np.ldexp(np.rint(np.ldexp(values, bits)), -bits)


def _sums_from(values: Array) -> Array:
    """For each row of a matrix of changes, the sum of the values of the rows that it affects."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]))
    np.cumsum(values[::-1], axis=0, out=sums[-2::-1])
    return sums


class _Ngrams:
    """The changes of their counts from row to row, of the counts' squares, and of whether each is there at all."""

    def __init__(self, changes: sparse.csc_array) -> None:
        after = np.cumsum(changes.data)  # the count after each change, since every column sums to 0
        before = after - changes.data
        self.counts, self.squares, self.presence = (
            sparse.csc_array((values, changes.indices, changes.indptr), changes.shape)
            for values in (changes.data, after**2 - before**2, np.sign(after) - np.sign(before))
        )


class _TfIdf:
    """The matrices that scikit-learn's `TfidfTransformer` makes of the counts, as products that never form them.

    `is_trained` is (rows, fits), and each fit has its own matrix. Only the n-grams of training rows have columns.
    """

    def __init__(self, ngrams: _Ngrams, is_trained: Array) -> None:
        frequency = ngrams.presence.T @ _sums_from(is_trained)
        used = np.flatnonzero(frequency.any(axis=1))
        frequency, self.changes = frequency[used], ngrams.counts[:, used]
        self.idf = np.where(frequency > 0, np.log((1 + is_trained.sum(axis=0)) / (1 + frequency)) + 1, 0)
        squares = np.cumsum(ngrams.squares[:, used] @ _on_grid(self.idf**2, 20), axis=0)[:-1]
        self.scale = np.where(squares > 0, 1 / np.sqrt(np.maximum(squares, 1)), 0)

    def dot(self, weights: Array) -> Array:
        return self.scale * np.cumsum(self.changes @ _on_grid(self.idf * weights, 32), axis=0)[:-1]

    def transposed_dot(self, values: Array) -> Array:
        return self.idf * (self.changes.T @ _sums_from(self.scale * values))


class _Kernel:
    """Products with a `_TfIdf`'s Gram matrices on some of the rows, which rise."""

    def __init__(self, part: _TfIdf, rows: Array) -> None:
        self._matrix, self._is_changes = counts_of(part.changes, rows)
        self._transposed, dtype = self._matrix.T, self._matrix.dtype
        self._scale, self._weights = part.scale[rows].astype(dtype), np.square(part.idf).astype(dtype)

    def dot(self, which: Array, values: Array) -> Array:
        """(rows, fits), for the fits that `which` numbers."""
        columns = slice(None) if self._scale.shape[1] in (1, len(which)) else which
        values = self._scale[:, columns] * values.astype(self._matrix.dtype)
        weights = self._transposed @ (_sums_from(values) if self._is_changes else values)
        weights *= self._weights[:, columns]
        counted = self._matrix @ weights
        return self._scale[:, columns] * (np.cumsum(counted, axis=0)[:-1] if self._is_changes else counted)


class _TextSpace(Space):
    """A fit's coefficients weigh its rows' n-grams, which are many more than the rows, and then its few numbers.

    A step is Newton's for the numbers, and along the gradient for the n-grams. The solver makes those conjugate.
    """

    dtype = np.dtype(np.float32)
    patience = most_steps = 10_000

    def __init__(self, problems: Sequence[Problem], kernels: Sequence[_Kernel], numbers: Array) -> None:
        """`numbers` is (fits, rows, columns), as each fit scales them."""
        super().__init__(problems, numbers.shape[1])
        self._kernels, self._cut = kernels, max(self.counts)
        self.size = self._cut + numbers.shape[2]
        self._numbers = np.stack(
            [one[np.resize(p.places, self._cut)] for one, p in zip(numbers, problems, strict=True)]
        )
        self._inverses = np.zeros((len(problems), *[numbers.shape[2] + 1] * 2))

    def factor(self, fit: int, curvature: Array) -> Array:
        columns = np.column_stack([self._numbers[fit], np.ones(self._cut)])
        penalty = np.diag(np.append(np.ones(self.size - self._cut), 0))
        self._inverses[fit] = np.linalg.inv((columns.T * curvature) @ columns + penalty)
        return curvature

    def step(self, which: Array, slope: Array, coefficients: Array) -> tuple[Array, Array]:
        of_rows, of_numbers = np.split(coefficients, [self._cut], axis=1)
        gradients = np.column_stack(
            [(slope[:, None] @ self._numbers[which])[:, 0] + of_numbers, slope.sum(axis=1)]
        )
        steps = -(self._inverses[which] @ gradients[:, :, None])[:, :, 0]
        return np.hstack([-_TEXT_STEP * (slope + of_rows), steps[:, :-1]]), steps[:, -1]

    def _of_numbers(self, which: Array, coefficients: Array) -> Array:
        return coefficients[..., self._cut :] @ self._numbers[which].swapaxes(1, 2)

    def scores(self, which: Array, coefficients: Array) -> Array:
        values = np.ascontiguousarray(self.spread(which, coefficients[:, : self._cut]).T)
        of_text = np.sum([kernel.dot(which, values) for kernel in self._kernels], axis=0)
        return self.picked(which, of_text.T) + self._of_numbers(which, coefficients[:, None])[:, 0]

    def paired(self, which: Array, coefficients: Array, scores: Array) -> Array:
        return np.dstack([scores - self._of_numbers(which, coefficients), coefficients[..., self._cut :]])


def _solved(parts: Sequence[_TfIdf], numbers: Array, labels: Array, costs: Array, squared: bool) -> Array:
    """(fits, rows) scores under `LogisticRegression(C=1)`, or `Ridge(alpha=1)` of 2 × labels − 1.

    The labels and costs are (rows, fits), and a row that is not trained on costs 0.
    """
    rows = np.flatnonzero(costs.any(axis=1))
    places = [np.flatnonzero(of_fit[rows]) for of_fit in costs.T]
    problems = [Problem(labels[rows[at], fit], costs[rows[at], fit], at) for fit, at in enumerate(places)]
    space = _TextSpace(problems, [_Kernel(part, rows) for part in parts], numbers[:, rows])
    of_rows, scores = np.zeros(costs.shape), np.empty(costs.T.shape)
    for fit, (coefficients, intercept, _) in enumerate(newton.minimise(space, squared)):
        of_rows[rows[places[fit]], fit] = coefficients[: len(places[fit])]
        scores[fit] = (numbers[fit] * coefficients[-numbers.shape[2] :]).sum(axis=1) + intercept
    return scores + np.sum([part.dot(part.transposed_dot(of_rows)).T for part in parts], axis=0)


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
        self._ngrams = [_Ngrams(word_changes(contexts)), _Ngrams(character_changes(contexts))]
        steps = engine.examples.integers("step")[self._rows]
        self._numbers = np.column_stack([contexts.sizes, steps]).astype(np.float64)
        self._places = np.empty(len(engine.examples), dtype=np.int64)
        self._places[self._rows] = np.arange(len(self._rows))
        self._scores: dict[Fit, Array] = {}

    def _fitted(self, fits: Sequence[Fit]) -> Array:
        """Every row's scores under each fit. For classes and numbers there is only one."""
        target, costs = self._engine.examples.target, np.zeros((len(self._rows), len(fits)))
        scaled = np.empty((len(fits), *self._numbers.shape))
        for column, fit in enumerate(fits):
            train = self._places[fit.rows]
            costs[train, column] = self._engine.splitter.costs(fit, target, balanced=True)
            mean, spread = self._numbers[train].mean(axis=0), self._numbers[train].std(axis=0)
            scaled[column] = (self._numbers - mean) / np.where(spread > 0, spread, 1)
        parts = [_TfIdf(ngrams, costs > 0) for ngrams in self._ngrams]
        values = target.values[self._rows]
        if target.kind == "binary":
            return _solved(parts, scaled, np.broadcast_to(values[:, None], costs.shape), costs, squared=False)
        # With a few rows to each of many classes, logistic regression at C=1 underfits n-grams, and would flatter
        # the probe.
        trained = values[costs[:, 0] > 0]
        if target.kind == "number":
            mean, spread = trained.mean(axis=0), trained.std(axis=0)
            labels = ((values - mean) / spread + 1) / 2
        else:
            labels = values[:, None] == np.unique(trained)
        numbers = np.broadcast_to(scaled, (labels.shape[1], *self._numbers.shape))
        fitted = _solved(parts, numbers, labels, np.broadcast_to(costs, labels.shape), squared=True).T
        if target.kind == "number":
            return (fitted * spread + mean)[None]
        scores = np.full((len(costs), len(target.names)), NEVER)
        scores[:, np.unique(trained)] = fitted
        return log_softmax(scores, axis=1)[None]

    def prepare(self, fits: Iterable[Fit]) -> None:
        """Fits on the same subset of the rows share their passes over its n-grams."""
        largest = max(len(self._rows), *(ngrams.counts.shape[1] for ngrams in self._ngrams))
        is_binary = self._engine.examples.target.kind == "binary"
        most = min(_BATCH_FITS, max(1, _BATCH_VALUES // largest)) if is_binary else 1
        missing = (fit for fit in dict.fromkeys(fits) if fit not in self._scores)
        batches = [
            alike[start : start + most]
            for alike in grouped(missing, lambda fit: (fit.train, fit.subset)).values()
            for start in range(0, len(alike), most)
        ]
        for batch, scores in zip(
            batches, self._engine.execution.map(self._fitted, batches, most=4), strict=True
        ):
            self._scores.update(zip(batch, scores, strict=True))

    def scores(self, fit: Fit, rows: Array) -> Array:
        if fit not in self._scores:
            self.prepare([fit])
        return self._scores[fit][self._places[rows]]
