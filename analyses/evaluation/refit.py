"""The halves of the training rows, on which `interval=refit` fits each probe again.

The training groups are split into two halves, ten times over. Each half is fitted as the whole was, and scores all
of the test rows. That gives the variance at half the size, and it is not scaled down: in a transfer it hardly falls
with more rows. A bootstrap of the training rows would not do, since it puts copies of a row on both sides of an
inner fold.

A probe that is cross-fitted on one slice takes only the first five splits. Transfers and the audit's gain were too
wide with five in simulation, so they keep ten, as do other differences and the rest of the audit.
"""

from functools import cached_property

import numpy as np

from analyses.data.examples import Slice
from analyses.data.splits import Pair, Splitter, Subset
from analyses.utils.arrays import Array
from featurestore.errors import InputError

SPLITS = 10
_CROSS_FIT_SPLITS = 5
LEAST_GROUPS = 6  # that hold each class
_ATTEMPTS = 5  # at each split, since one may leave a fit without a class


def _keys(hashes: Array, split: int) -> Array:
    """A random order of the groups for each split, by SplitMix64. It depends on their names and the seed alone."""
    keys = hashes + np.uint64((split + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def n_splits(pair: Pair) -> int:
    """For the interval of one of the pair's metrics."""
    return min(SPLITS, _CROSS_FIT_SPLITS) if pair.test is pair.train else SPLITS


class HalvingSplitter(Splitter):
    """Pairs with one train slice get the same halves, and so share their refits."""

    for_differences = False  # whether every pair gets all of the splits

    @cached_property
    def _splits(self) -> dict[tuple[Slice, int], list[Subset]]:
        return {}

    def can_fit(self, pair: Pair, subset: Subset) -> bool:
        """Whether every fit on the subset has both classes, down through the inner folds of each choice."""
        options = dict(self.options)
        chooses_layer = options.get("layer") == "cv" or options.get("method") == "top"
        try:
            fits = set(self.restricted(pair, subset).fits.values())
            if concept := self.concept(pair.train):  # which may not vary apart from the target there
                for fit in fits:
                    concept.bases(self.eraser_rows(fit))
            for _ in range(self.folds_choose_C + chooses_layer):
                fits = {inner for fit in fits for inner in self.inner_pair(fit).fits.values()}
        except InputError:
            return False
        return True

    def halves(self, pair: Pair) -> list[Subset]:
        """The two halves of each split in turn, or none if the training rows are too few.

        Groups with the same classes are cut at the middle of their order. So each half has its share of each class,
        and two queries that share groups put nearly all of them in the same half, which pairs their refits.
        """
        examples, rows = self.examples, pair.train.rows
        groups, first, index = np.unique(examples.groups[rows], return_index=True, return_inverse=True)
        strata = examples.target.strata[rows]
        kinds, fewest = strata[first], len(groups) // 2  # a group counts as the class of its first row
        if examples.target.kind == "binary":
            holds = np.array([np.bincount(index, strata == label) > 0 for label in (0, 1)])
            kinds, fewest = holds[0] + 2 * holds[1], holds.sum(axis=1).min()
        if fewest < LEAST_GROUPS:
            return []

        def split(number: int) -> list[Subset]:
            keys, taken = _keys(self.group_hashes, number), []
            for kind in np.unique(kinds).tolist():
                members = groups[kinds == kind]
                taken.append(members[np.argsort(keys[members])[: (len(members) + (kind + number) % 2) // 2]])
            is_first = np.isin(examples.groups, np.concatenate(taken))
            return self._splits.setdefault((pair.train, number), [Subset(is_first), Subset(~is_first)])

        subsets, count = [], SPLITS if self.for_differences else n_splits(pair)
        for slot in range(count):
            tried = map(split, range(slot, SPLITS * _ATTEMPTS, SPLITS))
            usable = (two for two in tried if all(self.can_fit(pair, half) for half in two))
            subsets += next(usable, [])
        return subsets if len(subsets) == 2 * count else []
