"""Probes whose layer and C are both chosen inside the folds, for many training sets and labellings at once.

Trying every layer with every C would cost too much to repeat for each refit and shuffle. So the layer is chosen
first, by a ridge probe, whose one factorisation serves all labellings. Then C is chosen at that layer.
A network chooses its layer itself, since what it finds may be hidden from a linear probe.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from analyses.data.features import Features
from analyses.data.splits import Fit, Pair
from analyses.data.targets import Target
from analyses.evaluation.engine import Engine, fits_of, validation_score
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.solvers.reduction import Reduction
from analyses.utils.arrays import Array
from featurestore.query import Fitting

# A pair, and the labels of all examples that it is fitted to.
Trial = tuple[Pair, Target]
_Wanted = dict[Fit, list[Target]]
_Train = Callable[[Features, Fit, Sequence[Target]], list[list[Probe]]]


@dataclass(frozen=True, eq=False)
class Chosen:
    """One fit's choice. Scores are divided by the spread of its inner scores, so that fits of any C can be pooled."""

    layer: int
    C: float | None
    inner: Array  # out-of-fold scores of its inner pair's rows
    scores: Array  # of the test rows of its fold


class NestedProbes:
    def __init__(self, engine: Engine, layers: Sequence[int], Cs: Sequence[float]) -> None:
        self._engine, self._layers, self._Cs = engine, layers, Cs or (1.0,)
        self._inner, self._tuning = engine.splitter.inner_pair, engine.execution.tuning
        self._kept: dict[int, dict[Fit, Array]] = {}  # networks' inner scores, by layer

    def _ridges(self, features: Features, fit: Fit, targets: Sequence[Target]) -> list[list[Probe]]:
        """`StandardScaler → Ridge(alpha=width)`, for which one Newton step from zero is exact."""
        weights, execution = self._engine.splitter.weights(fit), self._engine.execution
        data = TrainingSet(features, fit.rows, Fitting(pca=0, balanced=False), execution, row_weights=weights)
        costs = data.weights(targets[0]) / features.width

        def solve(reduction: Reduction) -> list[list[Probe]]:
            space = reduction.space()
            space.factor(costs)
            slopes = (costs * (1 - 2 * target.values[fit.rows]) for target in targets)
            steps, shifts = zip(*(space.step(slope, np.zeros(space.size)) for slope in slopes), strict=True)
            found = np.array(steps)
            found = reduction.matrix.transposed_dot(found.T).T if reduction.matrix.is_wide else found
            return [[Probe.linear(*reduction.from_weights(*own))] for own in zip(found, shifts, strict=True)]

        return data.reduced(solve)

    def _paths(self, features: Features, fit: Fit, targets: Sequence[Target]) -> list[list[Probe]]:
        data, train = self._engine.training_set(features, fit, {}), self._engine.family.train
        return [[train(data, target.take(fit.rows), C) for C in self._Cs] for target in targets]

    def _networks(self, features: Features, wanted: _Wanted) -> dict[Fit, dict[Target, list[Probe]]]:
        jobs = [(fit, target) for fit, targets in wanted.items() for target in targets]
        found = dict(zip(jobs, self._engine.train_networks(features, jobs), strict=True))
        return {fit: {target: [found[fit, target]] for target in own} for fit, own in wanted.items()}

    def _inner_scores(self, features: Features, wanted: _Wanted, train: _Train) -> dict[Fit, Array]:
        """For each fit: (its targets, what `train` gives for one, its inner pair's rows)."""
        needs: dict[Fit, dict[Target, None]] = {}
        for outer, targets in wanted.items():
            for fit in self._inner(outer).fits.values():
                needs.setdefault(fit, {}).update(dict.fromkeys(targets))

        def one(fit: Fit) -> dict[Target, list[Probe]]:
            return dict(zip(needs[fit], train(features, fit, list(needs[fit])), strict=True))

        if self._engine.family.network:
            fitted = self._networks(features, {fit: list(own) for fit, own in needs.items()})
        else:
            fitted = dict(zip(needs, self._engine.each_fit(one, list(needs), features), strict=True))

        def gathered(outer: Fit) -> Array:
            def scores(fit: Fit, rows: Array) -> Array:
                probes = [probe for target in wanted[outer] for probe in fitted[fit][target]]
                return score(features, rows, probes, self._tuning)

            found = self._inner(outer).gathered(scores).T
            return found.reshape(len(wanted[outer]), -1, found.shape[1])

        return {outer: gathered(outer) for outer in wanted}

    def _best_layers(self, wanted: _Wanted, pairs: Sequence[Pair]) -> dict[int, _Wanted]:
        engine, jobs = self._engine, [(fit, target) for fit, targets in wanted.items() for target in targets]
        if len(self._layers) == 1:
            return {self._layers[0]: wanted}
        engine.execution.expect(len(self._layers) * len(jobs))

        def validation_scores(layer: int) -> list[float]:
            found = self._inner_scores(engine.features([layer], pairs), wanted, self._ridges)
            if engine.family.network:
                self._kept[layer] = found
            engine.execution.advance(len(jobs))
            return [
                validation_score(self._inner(fit), own, target)
                for fit, targets in wanted.items()
                for target, (own,) in zip(targets, found[fit], strict=True)
            ]

        best = np.argmax(engine.each_layer(validation_scores, self._layers, pairs), axis=0)
        by_layer: dict[int, _Wanted] = {}
        for (fit, target), index in zip(jobs, best, strict=True):
            by_layer.setdefault(self._layers[index], {}).setdefault(fit, []).append(target)
        return by_layer

    def run(self, trials: Sequence[Trial]) -> dict[tuple[Fit, Target], Chosen]:
        """Trials that share a fit must share their pair."""
        engine, wanted, tested = self._engine, _Wanted(), {}
        for pair, target in trials:
            for fold, fit in pair.fits.items():
                wanted.setdefault(fit, []).append(target)
                tested[fit] = pair.rows[pair.folds == fold]
        pairs = list(dict.fromkeys(pair for pair, _ in trials))
        engine.execution.expect(sum(map(len, wanted.values())))

        def at_layer(layer: int, own: _Wanted) -> dict[tuple[Fit, Target], Chosen]:
            features = engine.features([layer], pairs)
            networks = self._networks(features, own) if engine.family.network else {}
            if kept := self._kept.get(layer):
                paths = {fit: kept[fit][[wanted[fit].index(target) for target in own[fit]]] for fit in own}
            else:
                paths = self._inner_scores(features, own, self._paths)

            def one(fit: Fit) -> dict[tuple[Fit, Target], Chosen]:
                data, found = engine.training_set(features, fit, {}), {}
                for target, path in zip(own[fit], paths[fit], strict=True):
                    best = int(np.argmax([validation_score(self._inner(fit), each, target) for each in path]))
                    if networks:
                        (probe,) = networks[fit][target]
                    else:
                        probe = engine.family.train(data, target.take(fit.rows), self._Cs[best])
                    scores, spread = (
                        score(features, tested[fit], [probe], self._tuning),
                        path[best].std() or 1,
                    )
                    found[fit, target] = Chosen(
                        layer,
                        self._Cs[best] if engine.family.takes_C else None,
                        path[best] / spread,
                        scores[:, 0] / spread,
                    )
                    engine.execution.advance()
                return found

            fits = [fit for fit in fits_of(pairs) if fit in own]
            return {
                key: value for part in engine.each_fit(one, fits, features) for key, value in part.items()
            }

        by_layer = self._best_layers(wanted, pairs)
        return {key: value for item in by_layer.items() for key, value in at_layer(*item).items()}
