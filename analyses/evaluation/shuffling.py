"""Shuffled labels, for the permutation test."""

from dataclasses import replace

import numpy as np

from analyses.data.examples import Examples
from analyses.data.splits import Pair
from analyses.data.targets import Target, score_shape
from analyses.evaluation.bootstrap import percentile_interval
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.results import Control
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode

_SIZE_BANDS = 4
_LEAST_IN_BAND = 5
_LEAST_MOVED = 0.1  # of the labels that a free shuffle of rows would change


def _runs(*keys: Array) -> tuple[Array, Array, Array, Array]:
    """Runs of equal sorted keys: each run's start and length, and each item's run and place in it."""
    is_first = np.append(True, np.any([np.diff(key) != 0 for key in keys], axis=0))
    starts, run = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    return starts, np.diff(starts, append=len(run)), run, np.arange(len(run)) - starts[run]


def _rescaled(places: Array, length: Array, new_length: Array) -> Array:
    """The same relative places in sequences of another length. The first stays first, and the last last."""
    shares = np.where(length > 1, places / np.maximum(length - 1, 1), 1)
    return np.rint(shares * (new_length - 1)).astype(np.int64)


class LabelShuffler:
    """Gives each group the labels of another, its donor. A held-out test slice keeps its labels.

    Shuffling rows freely would lose the dependence between a group's labels, and make chance look narrower than it
    is. So a group's chains take the labels of the donor's chains, in a random order, and a chain's labels keep their
    order and are stretched or squeezed to its length. Train rows take from train rows, and test rows from test rows.
    """

    def __init__(self, examples: Examples, pair: Pair) -> None:
        self._pair, self._labels = pair, examples.target.values
        rows = pair.train.rows if pair.protocol == "held-out" else np.union1d(pair.train.rows, pair.rows)
        rows = rows[examples.target.known[rows]]
        sides = np.isin(rows, pair.train.rows) + 2 * np.isin(rows, pair.rows)
        groups = np.unique(examples.groups[rows], return_inverse=True)[1]
        _, first, chains = np.unique(examples.chains[rows], return_index=True, return_inverse=True)
        within = [examples.integers(name)[rows] for name in ("step", "token_index")]
        order = np.lexsort([*within, first[chains], sides, groups])
        self._rows, groups, sides, chains = rows[order], groups[order], sides[order], chains[order]
        is_binary = examples.target.kind == "binary"  # or else no row needs a positive's care
        labels = self._labels[self._rows] if is_binary else np.zeros(len(rows), dtype=np.int64)

        # A sequence is one chain's rows on one side of one group. A part is all the sequences on that side.
        self._starts, self._lengths, self._sequence, self._place = _runs(groups, sides, chains)
        self._group, self._side = groups[self._starts], sides[self._starts]
        self._part_starts, self._part_sizes, self._part, self._rank = _runs(self._group, self._side)
        self._part_at = np.full((groups[-1] + 1, 4), -1)
        self._part_at[self._group, self._side] = self._part
        self._first_positive = np.minimum.reduceat(
            np.where(labels == 1, self._place, len(rows)), self._starts
        )
        self._marks_one_row = np.add.reduceat(labels, self._starts).max() == 1

        self._sizes, self._is_positive = np.bincount(groups), np.bincount(groups, labels) > 0
        layouts = np.unique(self._part_at >= 0, axis=0, return_inverse=True)[1]
        self._exchangeable = [np.flatnonzero(layouts == layout) for layout in np.unique(layouts)]

    def _donors(self, rng: np.random.Generator) -> Array:
        """Which groups hold a positive is drawn whatever their sizes. Among those, donors are of similar size,
        since much stretching would change the number of positives, and with it the spread of chance.
        """
        donors = np.empty(len(self._sizes), dtype=np.int64)

        def by_size(groups: Array) -> Array:
            return groups[np.lexsort([rng.random(len(groups)), self._sizes[groups]])]

        for groups in self._exchangeable:
            was_positive = self._is_positive[groups]
            is_positive = rng.permutation(was_positive)
            for kind in (False, True):
                giving, taking = by_size(groups[was_positive == kind]), by_size(groups[is_positive == kind])
                bands = np.array_split(giving, np.clip(len(giving) // _LEAST_IN_BAND, 1, _SIZE_BANDS))
                donors[taking] = np.concatenate([rng.permutation(band) for band in bands])
        return donors

    def draw(self, rng: np.random.Generator) -> Array:
        """A label for each example."""
        parts = self._part_at[self._donors(rng)[self._group], self._side]
        # A group's sequences are put in the same random order on each of its sides.
        keys = rng.random(len(self._group))[np.searchsorted(self._group, self._group) + self._rank]
        ranks = _rescaled(self._rank, self._part_sizes[self._part], self._part_sizes[parts])
        sources = np.lexsort([keys, self._part])[self._part_starts[parts] + ranks]

        drawn, source = np.zeros_like(self._labels[self._rows]), sources[self._sequence]
        if not self._marks_one_row:  # or else stretching would turn one wrong step into several
            places = _rescaled(self._place, self._lengths[self._sequence], self._lengths[source])
            drawn = self._labels[self._rows[self._starts[source] + places]]
        # Squeezing must not lose a chain's first positive.
        first, lengths = self._first_positive[sources], self._lengths[sources]
        drawn[(self._starts + _rescaled(first, lengths, self._lengths))[first < lengths]] = 1
        labels = self._labels.copy()
        labels[self._rows] = drawn
        return labels

    def require_movement(self) -> None:
        """Refuse where the shuffles would repeat the true labels, and so call any probe no better than chance."""
        rng, rows = np.random.default_rng(0), self._pair.train.rows
        true = self._labels[rows]
        moved = np.mean(
            [(self.draw(rng)[rows] != true).reshape(len(rows), -1).any(axis=1) for _ in range(20)]
        )
        shares = np.unique(true, axis=0, return_counts=True)[1] / len(rows)
        if moved < _LEAST_MOVED * (1 - shares @ shares):
            raise InputError(
                f"The labels of {self._pair.train.name!r} cannot be shuffled: exchanging them between groups changes "
                f"only {moved:.1%} of them. Either there are too few groups, or every chain has its labels in the "
                "same places, so that position alone predicts them. Add chains with other labels, such as clean "
                "ones, or choose finer groups."
            )


def shuffles(experiment: Experiment, count: int) -> tuple[list[Target], list[Caution]]:
    """Those of `count` shuffled labellings that leave something to predict in every fit."""
    query, shuffler = experiment.query, LabelShuffler(experiment.examples, experiment.pair)
    shuffler.require_movement()
    rng, fits = np.random.default_rng([query.seed, 3]), fits_of([experiment.pair])
    if experiment.splitter.folds_choose_C or dict(query)["layer"] == "cv":
        fits += fits_of(map(experiment.splitter.inner_pair, fits))
    target = experiment.examples.target
    blank = np.zeros((len(experiment.pair.rows), *score_shape(target)))
    dtype = np.int8 if target.kind == "binary" else target.values.dtype
    draws = (replace(target, values=shuffler.draw(rng).astype(dtype)) for _ in range(count))
    usable = [
        drawn
        for drawn in draws
        if np.isfinite(experiment.evaluator.value(blank, drawn))
        and all(np.ptp(drawn.values[fit.rows], axis=0).all() for fit in fits)
    ]
    message = f"{count - len(usable)} shuffles left a fit with one class, and were left out."
    return usable, [Caution(WarningCode.SHUFFLES_LEFT_OUT, message)] if len(usable) < count else []


def against_chance(name: str, values: list[float], observed: float, metric: str = "auc") -> Control:
    low, high = percentile_interval(np.array(values))
    p_value = (1 + sum(value >= observed - 1e-12 for value in values)) / (1 + len(values))
    return Control.of(name, metric, float(np.mean(values)), low, high, p_value=p_value)
