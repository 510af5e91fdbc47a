"""Training many probes in the same passes over the states, each until its held-out loss stops falling.

The batches depend on the slice and the seed alone, and a probe learns from those of a batch's rows that are its own.
So, but for rounding, it is the same whichever others are trained beside it, and whether or not the states are held.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from analyses.data.features import Features
from analyses.data.sequences import Runs
from analyses.probes.descent.network import Architecture, Networks
from analyses.probes.probe import Probe
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.probes.scorer import Scorer
from featurestore.query import Fitting

MOST_EPOCHS = 200
_BATCH = 32  # rows or chains
_FEWEST_BATCHES, _MOST_BATCHES = 4, 64  # in an epoch
_PATIENCE_STEPS, _PATIENCE_EPOCHS = 100, 2  # it stops once the loss has not fallen for both of these
_PROGRESS = 2e-3  # the least fall in the loss that counts
_FIRST_UNITS = 64  # narrow networks share a matrix product, until their first layers have this many units
_BYTES = 2**28  # what the networks of one pass may hold


@dataclass(frozen=True, eq=False)
class Lesson:
    """What one probe learns from. Its rows that are `held_out` only say when to stop."""

    rows: Array
    labels: Array
    weights: Array
    held_out: Array


class _Cohort:
    """Some lessons' networks, one for each rate. The arrays are (networks, the slice's rows)."""

    def __init__(self, architecture: Architecture, lessons: Sequence[Lesson], rows: Array) -> None:
        self._architecture, shape = architecture, (len(lessons), len(rows))
        labels, training, stopping = (np.zeros(shape, np.float32) for _ in range(3))
        for index, lesson in enumerate(lessons):
            places, held = np.searchsorted(rows, lesson.rows), lesson.held_out
            labels[index, places] = lesson.labels
            for weights, part in ((training, ~held), (stopping, held if held.any() else ~held)):
                weights[index, places[part]] = lesson.weights[part] / lesson.weights[part].sum()
        self.labels, self.training, self.stopping = (
            np.repeat(part, len(architecture.rates), axis=0) for part in (labels, training, stopping)
        )
        self._can_stop = [bool(lesson.held_out.any()) for lesson in lessons]
        count = len(self.labels)
        self._least, self._mark, self._waited = (
            np.full(count, np.inf),
            np.full(count, np.inf),
            np.zeros(count),
        )
        self._best: dict[int, Scorer] = {}
        self.is_running = np.ones(count, dtype=bool)

    def start(self, sums: Array, origin: Array, seed: int) -> None:
        """From the weighted sums of the training states' differences from `origin`, and of their squares."""
        deviation = np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 0))
        mean = origin + sums[0]
        # A column that varies by little more than its rounding is taken for constant.
        varies = deviation > 1e-5 * np.maximum(np.abs(mean), np.abs(sums[0])) + 1e-30
        inverse = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
        rates = np.tile(self._architecture.rates, (len(self._can_stop), 1))
        self.networks = Networks(self._architecture, mean, inverse, rates, seed)

    def judge(self, losses: Array, patience: int) -> None:
        for index in np.flatnonzero(self.is_running & (losses < self._least)).tolist():
            self._least[index], self._best[index] = losses[index], self.networks.scorer(index)
        fell = losses < self._mark - _PROGRESS
        self._mark, self._waited = np.where(fell, losses, self._mark), np.where(fell, 0, self._waited + 1)
        self.is_running &= self._waited < patience

    def probes(self) -> list[Probe]:
        count = len(self._architecture.rates)
        best = self._least.reshape(-1, count).argmin(axis=1) + np.arange(0, len(self._least), count)
        return [
            Probe.of(self._best[index], converged=can_stop and not self.is_running[index])
            for index, can_stop in zip(best.tolist(), self._can_stop, strict=True)
        ]


class _Trainer:
    def __init__(self, features: Features, rows: Array, options: Fitting, execution: Execution) -> None:
        self._features, self._rows, self._seed, self._execution = features, rows, options.seed, execution
        n_rows = min(len(rows), options.max_train or len(rows))
        self._n_batches = int(np.clip(n_rows // _BATCH, _FEWEST_BATCHES, _MOST_BATCHES))

    def _batches(self, epoch: int) -> Iterator[Array]:
        """Places among the rows. Where those are very many, neighbours stay together, as they lie on disk."""
        runs = np.arange(len(self._rows)) // max(1, len(self._rows) // (_BATCH * _MOST_BATCHES * 2))
        batch = (
            np.random.default_rng([self._seed, 6, epoch]).permutation(runs[-1] + 1)[runs] % self._n_batches
        )
        return (np.flatnonzero(batch == number) for number in range(self._n_batches))

    def _summed(
        self,
        places: Array,
        weights: Sequence[Array],
        function: Callable[[int, Array, Runs, Array], Sequence[Array]],
    ) -> list[list[Array] | None]:
        """For each of `weights`, the sums of `function(its index, states, runs, places)` over what it weighs.

        The states are read once, in pieces, whose results are added in order whatever the number of threads.
        """
        used = np.array([part[:, places].any(axis=0) for part in weights])
        places, used = places[used.any(axis=0)], used[:, used.any(axis=0)]

        def of_piece(cut: slice) -> list[Sequence[Array] | None]:
            states, runs = self._features.ragged(self._rows[places[cut]])

            def of_one(index: int) -> Sequence[Array] | None:
                part = used[index, cut]
                return function(index, *runs.only(states, part), places[cut][part]) if part.any() else None

            return self._execution.map(of_one, range(len(weights)))  # side by side if there is just one piece

        totals: list[list[Array] | None] = [None] * len(weights)
        for results in self._execution.stream(of_piece, self._features.pieces(self._rows[places]), most=8):
            for index, (total, part) in enumerate(zip(totals, results, strict=True)):
                if part is not None:
                    totals[index] = list(part if total is None else map(np.add, total, part))
        return totals

    def _start(self, cohorts: Sequence[_Cohort]) -> None:
        origin = self._features.take(self._rows[cohorts[0].training[0] > 0][:1])[0].astype(np.float64)
        shares = np.concatenate([cohort.training for cohort in cohorts]) > 0
        counts = shares.sum(axis=1, keepdims=True)

        def moments(_: int, states: Array, runs: Runs, places: Array) -> list[Array]:
            weights, moved = runs.spread(shares[:, places] / counts / runs.sizes), states - origin
            return [weights @ moved, weights @ np.square(moved, out=moved)]

        sums = np.array(self._summed(np.arange(len(self._rows)), [shares], moments)[0])
        cuts = np.cumsum([len(cohort.labels) for cohort in cohorts])[:-1]
        for cohort, part in zip(cohorts, np.split(sums, cuts, axis=1), strict=True):
            cohort.start(part, origin, self._seed)

    def _step(self, cohorts: Sequence[_Cohort], places: Array) -> None:
        raw = [cohort.networks.on_raw_states(cohort.networks.parameters) for cohort in cohorts]

        def gradients(index: int, states: Array, runs: Runs, at: Array) -> list[Array]:
            cohort = cohorts[index]
            weights = cohort.training[:, at] * self._n_batches
            return cohort.networks.gradients(raw[index], states, runs, cohort.labels[:, at], weights)

        sums = self._summed(places, [cohort.training for cohort in cohorts], gradients)

        def step(index: int) -> None:
            networks = cohorts[index].networks
            networks.step(sums[index] or [np.zeros_like(part) for part in networks.parameters])

        self._execution.map(step, range(len(cohorts)))

    def _judge(self, cohorts: Sequence[_Cohort]) -> None:
        raw = [cohort.networks.on_raw_states(cohort.networks.averaged) for cohort in cohorts]

        def losses(index: int, states: Array, runs: Runs, at: Array) -> list[Array]:
            cohort = cohorts[index]
            return [
                cohort.networks.losses(raw[index], states, runs, cohort.labels[:, at], cohort.stopping[:, at])
            ]

        sums = self._summed(np.arange(len(self._rows)), [cohort.stopping for cohort in cohorts], losses)
        for cohort, total in zip(cohorts, sums, strict=True):
            cohort.judge(np.ravel(total or []), max(_PATIENCE_EPOCHS, _PATIENCE_STEPS // self._n_batches))

    def run(self, cohorts: Sequence[_Cohort]) -> list[Probe]:
        self._start(cohorts)
        for epoch in range(MOST_EPOCHS):
            if not (running := [cohort for cohort in cohorts if cohort.is_running.any()]):
                break
            for places in self._batches(epoch):
                self._step(running, places)
            self._judge(running)
        return [probe for cohort in cohorts for probe in cohort.probes()]


def train(
    architecture: Architecture,
    features: Features,
    rows: Array,
    lessons: Sequence[Lesson],
    options: Fitting,
    execution: Execution,
) -> list[Probe]:
    """A probe for each of the lessons, whose rows all lie among a slice's `rows`."""
    units, count = architecture.units[0], len(architecture.rates)
    size = max(1, _FIRST_UNITS // (units * count))
    most = size * max(1, _BYTES // (size * count * (64 * units * features.width + 12 * len(rows))))
    trainer, probes = _Trainer(features, rows, options, execution), []
    for start in range(0, len(lessons), most):
        some = lessons[start : start + most]
        probes += trainer.run(
            [_Cohort(architecture, some[i : i + size], rows) for i in range(0, len(some), size)]
        )
    return probes
