"""The halves of the training rows, on which `interval=refit` fits each probe again.

The training groups are split into two halves, ten times over. Each half is fitted as the whole was, and scores all
of the test rows. That gives the variance at half the size, and it is not scaled down: in a transfer it hardly falls
with more rows. A bootstrap of the training rows would not do, since it puts copies of a row on both sides of an
inner fold.
"""

import numpy as np

from analyses.data.splits import Pair, Splitter, Subset
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode

SPLITS = 10
_LEAST_GROUPS = 6  # that hold each class
_ATTEMPTS = 5  # at each split, since one may leave a fit without a class


def _keys(hashes: Array, split: int) -> Array:
    """A random order of the groups for each split, by SplitMix64. It depends on their names and the seed alone."""
    keys = hashes + np.uint64((split + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def can_fit(splitter: Splitter, pair: Pair, subset: Subset, choices: int) -> bool:
    """Whether every fit on the subset has both classes, down through `choices` levels of inner folds."""
    try:
        fits = set(splitter.restricted(pair, subset).fits.values())
        for _ in range(choices):
            fits = {inner for fit in fits for inner in splitter.inner_pair(fit).fits.values()}
    except InputError:
        return False
    return True


def halves(splitter: Splitter, pair: Pair, choices: int) -> list[Subset]:
    """The two halves of each split in turn, or none if the training rows are too few.

    Groups with the same classes are cut at the middle of their order. So each half has its share of each class, and
    two queries that share groups put nearly all of them in the same half, which pairs their refits.
    """
    examples, rows = splitter.examples, pair.train.rows
    groups, index = np.unique(examples.groups[rows], return_inverse=True)
    strata = examples.target.strata[rows]
    if examples.target.kind == "binary":
        holds = np.array([np.bincount(index, strata == label) > 0 for label in (0, 1)])
        kinds, fewest = holds[0] + 2 * holds[1], holds.sum(axis=1).min()
    else:  # a group counts as the class of its first row
        kinds, fewest = strata[np.unique(index, return_index=True)[1]], len(groups) // 2
    if fewest < _LEAST_GROUPS:
        return []

    def split(number: int) -> list[Subset]:
        keys, first = _keys(splitter.group_hashes, number), []
        for kind in np.unique(kinds).tolist():
            members = groups[kinds == kind]
            first.append(members[np.argsort(keys[members])[: (len(members) + (kind + number) % 2) // 2]])
        is_first = np.isin(examples.groups, np.concatenate(first))
        return [Subset(is_first), Subset(~is_first)]

    subsets = []
    for slot in range(SPLITS):
        tried = map(split, range(slot, SPLITS * _ATTEMPTS, SPLITS))
        usable = (two for two in tried if all(can_fit(splitter, pair, half, choices) for half in two))
        if (both := next(usable, None)) is None:
            return []
        subsets += both
    return subsets


def too_few(pair: Pair) -> Caution:
    message = (
        f"There is no refit interval, because the training rows of {pair.train.name} are too few to be fitted in "
        f"halves: that takes at least {_LEAST_GROUPS} groups with each label, and both labels in every fold's fit "
        f"(for classes or numbers, {2 * _LEAST_GROUPS} groups in all). "
        "Add rows, choose finer groups, or raise any max_train. interval=test counts only the test rows."
    )
    return Caution(WarningCode.TOO_FEW_TO_REFIT, message)
