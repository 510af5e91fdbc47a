"""Probes whose layer and C are both chosen inside the folds, for many training sets and labellings at once.

Trying every layer with every C would cost too much to repeat for each refit and shuffle. So the layer is chosen
first, by a ridge probe, whose one factorisation serves all labellings. Then C is chosen at that layer.
A network chooses its layer itself, since what it finds may be hidden from a linear probe.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from analyses.data.features import Features
from analyses.data.splits import Fit, Pair
from analyses.data.targets import Target
from analyses.evaluation.engine import Engine, Job, Trained, fits_of, grouped
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.solvers.reduction import Reduction
from analyses.utils.arrays import Array
from featurestore.query import Fitting


class Chosen(NamedTuple):
    """One job's choice. Scores are divided by the spread of its inner scores, so that fits of any C can be pooled."""

    layer: int
    C: float | None
    inner: Array  # out-of-fold scores of its inner pair's rows
    rows: Array  # that it scores in any of the pairs, rising
    scores: Array

    def at(self, rows: Array) -> Array:
        return self.scores[np.searchsorted(self.rows, rows)]


def _ridges(engine: Engine, features: Features, fit: Fit, targets: Sequence[Target]) -> list[list[Probe]]:
    """`StandardScaler → Ridge(alpha=width)`, for which one Newton step from zero is exact."""
    options, weights = Fitting(pca=0, balanced=False), engine.splitter.weights(fit)
    data = TrainingSet(features, fit.rows, options, engine.execution, row_weights=weights)
    costs = data.weights(targets[0]) / features.width

    def solve(reduction: Reduction) -> list[list[Probe]]:
        space = reduction.space()
        space.factor(costs)
        slopes = (costs * (1 - 2 * target.values[fit.rows]) for target in targets)
        steps, shifts = map(
            np.array, zip(*(space.step(s, np.zeros(space.size)) for s in slopes), strict=True)
        )
        steps = reduction.matrix.transposed_dot(steps.T).T if reduction.matrix.is_wide else steps
        return [[Probe.linear(*reduction.from_weights(*line))] for line in zip(steps, shifts, strict=True)]

    engine.execution.advance(len(targets))
    return data.reduced(solve)


class NestedProbes(dict[Job, Chosen]):
    """The choice of each fit of the `trials`, which are pairs with the target that they are fitted to."""

    def __init__(
        self,
        engine: Engine,
        trials: Sequence[tuple[Pair, Target]],
        layers: Sequence[int],
        Cs: Sequence[float],
    ) -> None:
        self._engine, self._Cs, self._pairs = engine, Cs or (1.0,), list(dict(trials))
        self._jobs = list(dict.fromkeys((fit, target) for pair, target in trials for fit in fits_of([pair])))
        self._of_networks: dict[int, dict[Job, Array]] = {}  # their inner scores, by layer
        # Two of five folds have each inner fit in common, so a job has two of them.
        engine.execution.expect(len(self._jobs) * (1 + 2 * len(layers) * (len(layers) > 1)))
        ranked = dict.fromkeys(self._jobs, layers)
        if len(layers) > 1 or engine.family.network:
            ranked |= engine.ranked_layers(self._pairs, layers, self._screen)
        for layer, jobs in grouped(self._jobs, lambda job: ranked[job][0]).items():
            self.update(self._at_layer(layer, jobs))

    def _screen(self, features: Features) -> dict[Job, Array]:
        engine = self._engine

        def ridges(jobs: list[Job]) -> Trained:
            return engine.each_fit(partial(_ridges, engine, features), features, jobs)

        train = partial(engine.fit_jobs, features) if engine.family.network else ridges
        scores = engine.inner_scores(features, self._jobs, train)
        if engine.family.network:
            self._of_networks[features.layers[0]] = scores
        return scores

    def _at_layer(self, layer: int, jobs: list[Job]) -> dict[Job, Chosen]:
        engine, features = self._engine, self._engine.features([layer], self._pairs)
        if engine.family.network:
            choices = {job: (1.0, self._of_networks[layer][job][0]) for job in jobs}
        else:
            choices = {job: (C, inner) for job, C, inner in engine.choose_C(features, jobs, self._Cs, {})}
        trained = engine.train(features, {job: [C] for job, (C, _) in choices.items()}, {})

        def scored(fit: Fit, targets: list[Target]) -> Iterator[Chosen]:
            scoring = [pair for pair in self._pairs if fit in pair.fits.values()]
            rows = np.unique(np.concatenate([pair.only([fit]).rows for pair in scoring]))
            scores = score(
                features, rows, [trained[fit, target][0] for target in targets], engine.execution.tuning
            )
            for target, column in zip(targets, scores.T, strict=True):
                C, inner = choices[fit, target]
                spread = inner.std() or 1
                yield Chosen(
                    layer, C if engine.family.takes_C else None, inner / spread, rows, column / spread
                )

        return engine.each_fit(scored, features, jobs)
