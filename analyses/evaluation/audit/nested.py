"""Probes whose layer, kind and C are chosen inside the folds, for many training sets and labellings at once.

Trying every layer with every C would cost too much to repeat for each refit and shuffle. So the layer is chosen
first, by a ridge probe, whose one factorisation serves all labellings. Then the kind and C are chosen at that layer.
A network chooses its layer itself, since what it finds may be hidden from a linear probe. So does a probe that
erases a concept, or whose target is not binary.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from analyses.data.features import Features
from analyses.data.splits import Fit, Pair
from analyses.data.targets import Target
from analyses.evaluation.engine import Engine, fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.together import Job, Trained
from analyses.probes.probe import Probe, score
from analyses.solvers import moments
from analyses.utils.arrays import Array, grouped

KINDS = ("logistic", "mass-mean", "lda")  # what probe=cv chooses among
_CS, _THINNED_CS = (1e-3, 1e-2, 1e-1, 1.0), (1e-3, 1e-1)
_FLOPS = 2.6e12  # what the Gram matrices of the choice of layer may take
_LEAST_LAYERS = 5


def candidates(
    experiment: Experiment, asked: Sequence[int] | None, flops: float | None = None
) -> tuple[list[int], Sequence[float], bool]:
    """The layers, the Cs, and whether the data is so large that both are thinned: layers evenly, from the last.

    `flops` is what the screening of one layer takes, where that is not as in a verdict.
    """
    layers, width = experiment.examples.layers(asked), experiment.examples.selection.width
    rows, family = 0.3 * len(experiment.pair.train.rows), experiment.engine.family
    # That many rows are in an inner fit of a half, of which a layer has 200.
    flops = flops or 200 * rows * width * min(rows, width)
    most = max(_LEAST_LAYERS, 0 if family.network else int(_FLOPS / flops))
    is_thinned = asked is None and len(layers) > most
    if is_thinned:
        layers = layers[::-1][:: -(-len(layers) // most)][::-1]
    return layers, () if not family.takes_C else _THINNED_CS if is_thinned else _CS, is_thinned


class Chosen(NamedTuple):
    """One job's choice. Scores are divided by the spread of its inner scores, so that fits of any C can be pooled."""

    layer: int
    C: float | None
    inner: Array  # out-of-fold scores of its inner pair's rows
    rows: Array  # that it scores in any of the pairs, rising
    scores: Array
    probe: str  # its kind
    fitted: Probe
    auc: float  # of `inner`, or for another task its headline metric

    def at(self, rows: Array) -> Array:
        return self.scores[np.searchsorted(self.rows, rows)]


def _tall_ridges(engine: Engine, features: Features, jobs: list[Job]) -> dict[Job, Sequence[Probe]]:
    """Ridge probes for those of the jobs whose fits can sum Gram matrices that they share."""
    tuning, of_fits = engine.execution.tuning, grouped(jobs, lambda job: job[0])
    fits = [
        fit
        for fit in of_fits
        if moments.suits(len(fit.rows), features.width, tuning) and engine.splitter.weights(fit) is None
    ]

    def solve(batch: tuple[list[int], Array]) -> dict[Job, Sequence[Probe]]:
        some, probes = [fits[number] for number in batch[0]], dict[Job, Sequence[Probe]]()
        targets = list(dict.fromkeys(target for fit in some for _, target in of_fits[fit]))
        signs = 2.0 * np.column_stack([target.values for target in targets]) - 1
        lines = moments.ridges(features, [fit.rows for fit in some], batch[1], signs, tuning)
        for fit, (weights, biases) in zip(some, lines, strict=True):
            for job in of_fits[fit]:
                place = targets.index(job[1])
                probes[job] = [Probe.linear(weights[place].copy(), biases[place])]
            engine.execution.advance(len(of_fits[fit]))
        return probes

    batches = list(moments.batches([fit.rows for fit in fits], features.width, tuning))
    return {job: one for part in engine.execution.map(solve, batches, most=2) for job, one in part.items()}


class NestedProbes(dict[Job, Chosen]):
    """The choice of each fit of the `trials`, which are pairs with the target that they are fitted to.

    `kinds` are linear probes to choose among, in the place of the engine's own.
    """

    def __init__(
        self,
        engine: Engine,
        trials: Sequence[tuple[Pair, Target]],
        layers: Sequence[int],
        Cs: Sequence[float],
        kinds: Sequence[str] = (),
    ) -> None:
        self._kinds = [engine.with_probe(kind) for kind in kinds] or [engine]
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
            """`StandardScaler → Ridge(alpha=width)`."""
            tall = _tall_ridges(engine, features, jobs)
            others = {job: [1 / features.width] for job in jobs if job not in tall}
            return {**tall, **engine.with_probe("ridge", pca=0, balanced=False).train(features, others, {})}

        suits_ridge = engine.examples.target.kind == "binary" and not (
            engine.family.network or engine.options.erase
        )
        train = ridges if suits_ridge else partial(engine.fit_jobs, features)
        scores = engine.inner_scores(features, self._jobs, train)
        if engine.family.network:
            self._of_networks[features.layers[0]] = scores
        return scores

    def _best(self, features: Features, jobs: list[Job]) -> dict[Job, tuple[float, Engine, float, Array]]:
        """Each job's first best kind of probe and C, between its metric and its scores on the inner folds."""
        best: dict[Job, tuple[float, Engine, float, Array]] = {}
        for engine in self._kinds:
            if engine.family.network:
                choices = [(job, 1.0, self._of_networks[features.layers[0]][job][0]) for job in jobs]
            else:
                choices = list(
                    engine.choose_C(features, jobs, self._Cs if engine.family.takes_C else (1.0,), {})
                )
            for job, C, inner in choices:
                metric = engine.validation_score(job, inner)
                if job not in best or metric > best[job][0]:
                    best[job] = metric, engine, C, inner
        return best

    def _at_layer(self, layer: int, jobs: list[Job]) -> dict[Job, Chosen]:
        features = self._engine.features([layer], self._pairs)
        best, trained = self._best(features, jobs), dict[Job, Sequence[Probe]]()
        for engine, of_kind in grouped(best, lambda job: best[job][1]).items():
            trained |= engine.train(features, {job: [best[job][2]] for job in of_kind}, {})

        def scored(fit: Fit, targets: list[Target]) -> Iterator[Chosen]:
            scoring = [pair for pair in self._pairs if fit in pair.fits.values()]
            rows = np.unique(np.concatenate([pair.only([fit]).rows for pair in scoring]))
            probes = [trained[fit, target][0] for target in targets]
            scores = score(features, rows, probes, self._engine.execution.tuning).swapaxes(0, 1)
            for target, probe, column in zip(targets, probes, scores, strict=True):
                metric, engine, _, inner = best[fit, target]
                spread = (inner.std() or 1) if target.kind == "binary" else 1
                yield Chosen(
                    layer, probe.C, inner / spread, rows, column / spread, engine.options.probe, probe, metric
                )

        return self._engine.each_fit(scored, features, jobs)
