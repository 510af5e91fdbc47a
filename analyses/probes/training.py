"""What a probe family is, and the training set that it is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import numpy as np

from analyses.data.features import Features, TokenProbabilities
from analyses.data.targets import Target
from analyses.probes.erasure import Erased
from analyses.probes.network import Architecture
from analyses.probes.probe import Probe
from analyses.solvers import quasi_newton
from analyses.solvers.newton import Solution, batches, minimise
from analyses.solvers.panels import ImpreciseError, Panels
from analyses.solvers.reduction import Reduction, first_precision
from analyses.solvers.ridge_path import RidgePath
from analyses.solvers.spaces import Problem
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import InputError
from featurestore.query import Fitting

R = TypeVar("R")

FLOAT32_C = 100  # under a weaker penalty, directions as small as float32's rounding get weight


class TrainingSet:
    """Some rows of `features`. Fits with other labels or another C share what does not depend on them.

    `row_weights` are the rows' own, before the classes are balanced. `basis` and `rotate` are `Reduction`'s.
    """

    def __init__(
        self,
        features: Features,
        rows: Array,
        options: Fitting,
        execution: Execution,
        *,
        row_weights: Array | None = None,
        rotate: bool = False,
        basis: Reduction | None = None,
    ) -> None:
        self.features, self.rows, self.options, self.execution = features, rows, options, execution
        self.row_weights, self._basis = row_weights, basis
        # Each is tried when the one before proves too coarse: (dtype, components, rotate). The last finds the rank
        # first, for rows that repeat.
        rank = options.pca or min(len(rows), features.width)
        dtypes = dict.fromkeys([first_precision(len(rows), features.width, execution.tuning), np.float64])
        self._attempts = [*((dtype, options.pca, rotate) for dtype in dtypes), (np.float64, rank, True)]
        self._reduction: Reduction | None = None
        self._path: RidgePath | None = None

    def weights(self, target: Target) -> Array:
        """Each row's weight in the fit, with the classes balanced if the query asks for that."""
        weights = np.ones(len(self.rows)) if self.row_weights is None else self.row_weights
        return target.balanced(weights) if self.options.balanced else weights

    def reduced(self, use: Callable[[Reduction], R]) -> R:
        """`use` of the standardised rows' principal components, in the cheapest precision that proves enough."""
        while self._attempts:
            dtype, pca, rotate = self._attempts[0]
            try:
                if self._reduction is None:
                    self._reduction = Reduction(
                        self.features, self.rows, pca, dtype, self.execution, self._basis, rotate
                    )
                return use(self._reduction)
            except ImpreciseError:
                self._next_attempt()
        raise InputError("The fit does not converge. Choose a smaller C, or fewer components.")

    def _next_attempt(self) -> None:
        self._attempts, self._reduction, self._path = self._attempts[1:], None, None

    def fit_linear(self, solve: Callable[[Array], tuple[Array, float]]) -> Probe:
        """`solve` takes the reduced rows as one float64 matrix, and returns weights on it and an intercept."""
        return self.reduced(lambda r: Probe.linear(*r.from_weights(*solve(r.matrix.whole()))))

    def _on_components(self, use: Callable[[Reduction, Panels], R]) -> R:
        """The solvers for several outputs want a tall matrix of orthogonal columns, even where none is dropped."""
        if self._basis is None:
            if not self.options.pca:
                self._attempts = self._attempts[-1:]
            self._attempts = [(dtype, pca, True) for dtype, pca, _ in self._attempts]
        return self.reduced(
            lambda r: use(r, Panels(r.matrix.whole(), self.execution) if r.matrix.is_wide else r.matrix)
        )

    def _ridge_path(self, matrix: Panels, weights: Array) -> RidgePath:
        if self._path is None or not np.array_equal(self._path.weights, weights):
            is_orthogonal = matrix.dtype == np.float64 and self._basis is None and not np.ptp(weights)
            self._path = RidgePath(matrix, weights, is_orthogonal)
        return self._path

    def best_ridge(self, target: Target, groups: Array, Cs: Sequence[float]) -> float:
        """The C whose ridge has the best mean R² over numeric columns, with each group left out in turn."""
        weights, alphas = self.weights(target), [1 / C for C in Cs]
        errors = self._on_components(
            lambda _, matrix: self._ridge_path(matrix, weights).left_out_errors(target.values, groups, alphas)
        )
        return Cs[int(np.argmin((errors / target.values.var(axis=0) / len(groups)).sum(axis=1).round(10)))]

    def fit_penalised(self, target: Target, C: float, squared: bool) -> Probe:
        """The optimum of the L2-penalised logistic or squared loss, in bounded memory."""
        return self.fit_all_penalised([(target, C)], squared)[0]

    def fit_all_penalised(self, wanted: Sequence[tuple[Target, float]], squared: bool) -> list[Probe]:
        """The same for several targets or values of C. Binary ones are solved together."""
        if max(C for _, C in wanted) > FLOAT32_C and self._attempts[0][0] == np.float32:
            self._next_attempt()
        if wanted[0][0].kind != "binary":
            return [self._fit_outputs(target, self.weights(target), C, squared) for target, C in wanted]

        def solve(problems: list[Problem], reduction: Reduction) -> Iterable[tuple[Array, float]]:
            parts = map(np.array, zip(*minimise(reduction.space(problems), squared), strict=True))
            return zip(*reduction.from_weights(*(part.T for part in parts)), strict=True)

        lines: list[tuple[Array, float]] = []
        for cut in batches(len(wanted), len(self.rows), self.options.pca or self.features.width):
            problems = [Problem(target.values, C * self.weights(target)) for target, C in wanted[cut]]
            lines += self.reduced(partial(solve, problems))
            self.execution.advance(0)  # which lets the query be cancelled
        return [Probe.linear(*line, C) for line, (_, C) in zip(lines, wanted, strict=True)]

    def _fit_outputs(self, target: Target, weights: Array, C: float, squared: bool) -> Probe:
        present, labels = np.unique(target.strata, return_inverse=True)

        def solve(matrix: Panels) -> Solution:
            if not squared:
                return quasi_newton.minimise(matrix, quasi_newton.CrossEntropy(labels, C * weights))
            values = target.values if target.kind == "number" else 2 * np.eye(len(present))[labels] - 1
            return self._ridge_path(matrix, weights).solve(values, 1 / C)

        lines = self._on_components(lambda reduction, matrix: reduction.from_weights(*solve(matrix)))
        return Probe.of_outputs(*lines, target, C)


@dataclass(frozen=True)
class Family:
    """`fit(training set, its rows' target, C)` returns a fitted probe, and may run on several threads at once.

    A family that is trained by gradient descent has a `network` in its place, and all of its folds learn together.
    """

    fit: Callable[[TrainingSet, Target, float], Probe] | None
    network: Architecture | None = None
    takes_C: bool = False
    uses_pca: bool = True  # it fits on `TrainingSet.reduced`, and not on raw features
    ignores_rotation: bool = False  # it needs no principal components where all of them would be kept
    uses_seed: bool = False  # its fit depends on `options.seed`
    gives_logits: bool = False
    tasks: tuple[str, ...] = ("binary",)  # the kinds of target that it fits
    squared: bool | None = None  # if its `fit` is `TrainingSet.fit_penalised`, which loss that takes

    @classmethod
    def of_network(cls, network: Architecture) -> Self:
        return cls(None, network, uses_pca=False, uses_seed=True, gives_logits=True)

    def train_all(self, data: TrainingSet, wanted: Sequence[tuple[Target, float]]) -> list[Probe]:
        """`train` for each target and C."""
        if self.squared is None or isinstance(data.features, TokenProbabilities):
            return [self.train(data, target, C) for target, C in wanted]
        probes = data.fit_all_penalised(wanted, self.squared)
        return list(map(data.features.on_raw, probes)) if isinstance(data.features, Erased) else probes

    def train(self, data: TrainingSet, target: Target, C: float) -> Probe:
        """`fit`, as a probe of raw features: through any eraser, or after choosing among token probabilities."""
        if self.fit is None:
            raise TypeError("A network is trained by Engine.train_networks.")
        if isinstance(data.features, Erased):
            return data.features.on_raw(self.fit(data, target, C))
        if not isinstance(data.features, TokenProbabilities):
            return self.fit(data, target, C)
        columns, dense = data.features.select(data.rows, target.values)
        chosen = TrainingSet(
            dense,
            np.arange(len(data.rows)),
            data.options,
            data.execution,
            row_weights=data.row_weights,
            rotate=not self.ignores_rotation,
        )
        return self.fit(chosen, target, C).after(lambda sparse: sparse[:, columns].toarray())
