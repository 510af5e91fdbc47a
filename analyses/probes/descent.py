"""Training many probes in the same passes over the states, each until its held-out loss stops falling.

The batches depend on the slice and the seed alone, and a probe learns from those of a batch's rows that are its own.
So, but for rounding, it is the same whichever others are trained beside it, and whether or not the states are held.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from analyses.data.features import Features
from analyses.data.sequences import Runs
from analyses.probes.network import Architecture, Networks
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


class TrainingRows(NamedTuple):
    """What one probe learns from. Its rows that are `held_out` only say when to stop."""

    rows: Array
    labels: Array
    weights: Array
    held_out: Array


# A function of some rows' states, runs, labels and weights, whose results add up over rows. Then the labels and the
# weights of all of the slice's rows, as (networks, rows).
_Sum = tuple[Callable[[Array, Runs, Array, Array], Any], Array, Array]


class _Stack:
    """The networks that share a matrix product: for each of some probes, one at each rate."""

    networks: Networks

    def __init__(self, probes: Sequence[TrainingRows], rows: Array, n_rates: int) -> None:
        arrays = np.zeros((3, len(probes), len(rows)), np.float32)
        for (labels, training, stopping), probe in zip(arrays.swapaxes(0, 1), probes, strict=True):
            places, held = np.searchsorted(rows, probe.rows), probe.held_out
            labels[places] = probe.labels
            for weights, part in ((training, ~held), (stopping, held if held.any() else ~held)):
                weights[places[part]] = probe.weights[part] / probe.weights[part].sum()
        self.labels, self.training, self.stopping = np.repeat(arrays, n_rates, axis=1)
        self._can_stop = [bool(probe.held_out.any()) for probe in probes]
        self._least, self._mark = np.full((2, len(self.labels)), np.inf)
        self._waited, self.is_running = np.zeros(len(self.labels)), np.ones(len(self.labels), dtype=bool)
        self._best: dict[int, Scorer] = {}

    def keep_best(self, losses: Array, patience: int) -> None:
        """From each network's held-out loss after an epoch."""
        for index in np.flatnonzero(self.is_running & (losses < self._least)).tolist():
            self._least[index], self._best[index] = losses[index], self.networks.scorer(index)
        fell = losses < self._mark - _PROGRESS
        self._mark, self._waited = np.where(fell, losses, self._mark), np.where(fell, 0, self._waited + 1)
        self.is_running &= self._waited < patience

    def probes(self) -> list[Probe]:
        least = self._least.reshape(len(self._can_stop), -1)
        best = least.argmin(axis=1) + np.arange(0, least.size, least.shape[1])
        return [
            Probe.of(self._best[index], converged=can_stop and not self.is_running[index])
            for index, can_stop in zip(best.tolist(), self._can_stop, strict=True)
        ]


class Trainer:
    """Of networks whose training rows all lie among a slice's `rows`."""

    def __init__(
        self,
        architecture: Architecture,
        features: Features,
        rows: Array,
        options: Fitting,
        execution: Execution,
    ) -> None:
        self._architecture, self._features, self._rows = architecture, features, rows
        self._seed, self._execution = options.seed, execution
        n_rows = min(len(rows), options.max_train or len(rows))
        self._n_batches = int(np.clip(n_rows // _BATCH, _FEWEST_BATCHES, _MOST_BATCHES))

    def train(self, probes: Sequence[TrainingRows]) -> Iterator[Probe]:
        """As many at a time as memory allows."""
        units, n_rates = self._architecture.units[0], len(self._architecture.rates)
        size = max(1, _FIRST_UNITS // (units * n_rates))
        stack_bytes = size * n_rates * (64 * units * self._features.width + 12 * len(self._rows))
        at_once = size * max(1, _BYTES // stack_bytes)
        for start in range(0, len(probes), at_once):
            some = probes[start : start + at_once]
            stacks = [_Stack(some[i : i + size], self._rows, n_rates) for i in range(0, len(some), size)]
            self._start(stacks)
            for epoch in range(MOST_EPOCHS):
                if running := [stack for stack in stacks if stack.is_running.any()]:
                    self._epoch(running, epoch)
            yield from (probe for stack in stacks for probe in stack.probes())

    def _totals(self, places: Array, sums: Sequence[_Sum]) -> list[list[Array]]:
        """Each sum over those of these rows that it weighs, or an empty list if there are none.

        The states are read once, in pieces, whose results are added in order whatever the number of threads.
        """
        used = np.array([weights[:, places].any(axis=0) for _, _, weights in sums])
        places, used = places[used.any(axis=0)], used[:, used.any(axis=0)]

        def of_piece(cut: slice) -> list[Any]:
            states, runs = self._features.ragged(self._rows[places[cut]])

            def of_sum(index: int) -> Any:
                (function, labels, weights), at = sums[index], places[cut][used[index, cut]]
                if not len(at):
                    return []
                return function(*runs.only(states, used[index, cut]), labels[:, at], weights[:, at])

            return self._execution.map(of_sum, range(len(sums)))  # side by side if there is just one piece

        totals: list[list[Array]] = [[] for _ in sums]
        for parts in self._execution.stream(of_piece, self._features.pieces(self._rows[places]), most=8):
            for total, part in zip(totals, parts, strict=True):
                if len(part):
                    total[:] = map(np.add, total, part) if total else part
        return totals

    def _start(self, stacks: Sequence[_Stack]) -> None:
        """Give each stack its networks, which standardise the states as their own training rows would."""
        origin = self._features.take(self._rows[stacks[0].training[0] > 0][:1])[0].astype(np.float64)
        is_trained = np.concatenate([stack.training for stack in stacks]) > 0

        def moments(states: Array, runs: Runs, _: Array, shares: Array) -> list[Array]:
            weights, moved = runs.spread(shares / runs.sizes), states - origin
            return [weights @ moved, weights @ np.square(moved, out=moved)]

        shares = is_trained / is_trained.sum(axis=1, keepdims=True)
        ((offset, squares),) = self._totals(np.arange(len(self._rows)), [(moments, shares, shares)])
        mean, deviation = origin + offset, np.sqrt(np.maximum(squares - offset**2, 0))
        # A column that varies by little more than its rounding is taken for constant.
        varies = deviation > 1e-5 * np.maximum(np.abs(mean), np.abs(offset)) + 1e-30
        inverse = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
        for stack, end in zip(stacks, np.cumsum([len(stack.labels) for stack in stacks]), strict=True):
            cut = slice(end - len(stack.labels), end)
            stack.networks = Networks(self._architecture, mean[cut], inverse[cut], self._seed)

    def _epoch(self, stacks: Sequence[_Stack], epoch: int) -> None:
        # Where the rows are very many, neighbours stay in one batch, as they lie on disk.
        runs = np.arange(len(self._rows)) // max(1, len(self._rows) // (_BATCH * _MOST_BATCHES * 2))
        order = np.random.default_rng([self._seed, 6, epoch]).permutation(runs[-1] + 1)[runs]
        batches, weights = order % self._n_batches, [stack.training * self._n_batches for stack in stacks]
        networks, labels = [stack.networks for stack in stacks], [stack.labels for stack in stacks]
        for batch in range(self._n_batches):
            functions = [partial(each.gradients, each.on_raw_states(each.parameters)) for each in networks]
            sums = list(zip(functions, labels, weights, strict=True))
            steps = zip(networks, self._totals(np.flatnonzero(batches == batch), sums), strict=True)
            self._execution.map(lambda step: Networks.step(*step), list(steps))
        losses = [
            (partial(each.losses, each.on_raw_states(each.averaged)), stack.labels, stack.stopping)
            for each, stack in zip(networks, stacks, strict=True)
        ]
        for stack, loss in zip(stacks, self._totals(np.arange(len(self._rows)), losses), strict=True):
            stack.keep_best(np.array(loss), max(_PATIENCE_EPOCHS, _PATIENCE_STEPS // self._n_batches))
