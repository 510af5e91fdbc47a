"""The splits of an audit across datasets, in which a whole test slice, or value of a column, is left out."""

from dataclasses import replace

import numpy as np

from analyses.data.examples import Examples, Slice
from analyses.data.splits import HELD_OUT, Fit, Pair, Subset
from analyses.evaluation.refit import HalvingSplitter
from analyses.utils.arrays import Array
from featurestore.errors import InputError
from featurestore.query import Evaluating

_MOST_VALUES = 100
_BLOCKS = 6  # of values, which a choice inside the training rows holds out in turn
_MOST_DROPPED = 0.2  # of a label's test rows


def part_of(examples: Examples, whole: Slice, name: str, is_kept: Array) -> Slice:
    """With only the datasets that still have rows."""
    rows, unlabelled = (some[is_kept[some]] for some in (whole.rows, whole.unlabelled))
    return Slice(name, examples.datasets_of(rows), rows, unlabelled)


class TransferSplitter(HalvingSplitter):
    """For transfers from `train`. `values` has, by name, which examples have each value of `column`."""

    for_differences = True

    def __init__(self, examples: Examples, options: Evaluating, train: Slice, column: str | None) -> None:
        super().__init__(examples, options)
        self.train, self.values = train, dict[str, Array]()
        self.unlabelled_values: list[str] = []  # which only rows without a label have
        self._numbers = np.zeros(len(examples), dtype=np.int64)  # of each example's value
        self._subsets: dict[bytes, Subset] = {}
        self._inner_fits: dict[bytes, Fit] = {}
        if column is None:
            return
        cells = examples.kinds(column, train.datasets)
        names = np.unique(cells[train.rows])
        if not 2 <= len(names) <= _MOST_VALUES:
            raise InputError(
                f"hold_out takes a column with 2 to {_MOST_VALUES} values, and {column!r} has {len(names)} in "
                f"{train.name!r}. Choose another column, or name several datasets in train, with commas between."
            )
        self.unlabelled_values = sorted(set(cells[train.unlabelled]) - set(names))
        self.values, self._numbers = {name: cells == name for name in names}, np.searchsorted(names, cells)

    def subset(self, is_kept: Array) -> Subset:
        """Equal ones are the same, and so share their fits."""
        return self._subsets.setdefault(np.packbits(is_kept).tobytes(), Subset(is_kept))

    def transfer(self, test: Slice, is_known: Array, is_fitted: Array) -> Pair:
        """Onto `test`, from the training rows that are known. Those that are not fitted set the threshold.

        Where a few test rows share a group with those, they are dropped, so that one probe scores all the others.
        Where many do, the pair is cross-fitted.
        """
        examples, train = self.examples, self.train
        known, labels = train.rows[is_known[train.rows]], examples.target.values[test.rows]
        is_shared = np.isin(examples.groups[test.rows], examples.groups[known])
        if (np.bincount(labels, is_shared) > _MOST_DROPPED * np.bincount(labels)).any():
            rows, folds = test.rows, self.folds(train)[test.rows]
        else:
            rows = test.rows[~is_shared & ~examples.repeats(test.rows, known)]
            folds = np.full(len(rows), HELD_OUT)
        subset = self.subset(is_known & is_fitted)
        fits = {
            fold: self.fit(train, [] if fold == HELD_OUT else [fold], subset=subset)
            for fold in np.unique(folds).tolist()
        }
        if not fits:
            raise InputError(f"Every row of {test.name!r} repeats a training row. Test on other rows.")
        return self._without_repeats(train, test, rows, folds, fits, False)

    def restricted(self, pair: Pair, subset: Subset) -> Pair:
        """Within the subset that its fits already have."""
        before = next(iter(pair.fits.values())).subset
        return super().restricted(pair, self.subset(subset.is_kept & before.is_kept) if before else subset)

    def inner_pair(self, outer: Fit) -> Pair:
        """Each value of the fit's rows is a fold, scored by a probe that saw none of it.

        Where no value can be held out so, as when there is only one, the folds are the usual ones by group.
        """
        if outer in self._inner_pairs or outer.train is not self.train:
            return super().inner_pair(outer)
        rows, examples = outer.rows, self.examples
        numbers, groups, labels = self._numbers[rows], examples.groups[rows], examples.target.values[rows]
        is_odd = self.group_hashes[groups] % np.uint64(2) == 1
        is_scored, fits = np.zeros(len(rows), dtype=bool), {}
        for block in np.unique(numbers % _BLOCKS):
            is_held = numbers % _BLOCKS == block
            # Half of the groups that both sides have are trained on, and the others are scored.
            is_shared = np.isin(groups, np.intersect1d(groups[is_held], groups[~is_held]))
            is_trained = ~is_held & ~(is_shared & is_odd)
            if len(np.unique(labels[is_trained])) < 2:
                continue
            trained = rows[is_trained]
            fit = self._inner_fits.setdefault(trained.tobytes(), replace(outer, rows=trained))
            is_held &= (is_odd | ~is_shared) & ~examples.repeats(rows, trained)
            for number in np.unique(numbers[is_held]).tolist():
                if np.ptp(labels[here := is_held & (numbers == number)]):
                    fits[number], is_scored = fit, is_scored | here
        if not fits:
            return super().inner_pair(outer)
        inner = Pair(outer.train, outer.train, rows[is_scored], numbers[is_scored], fits, 0)
        return self._inner_pairs.setdefault(outer, inner)
