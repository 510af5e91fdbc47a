"""Which rows each probe is fitted on, and which it scores. Nothing here reads a state."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from analyses.data.concepts import Concept
from analyses.data.examples import Examples, Slice
from analyses.data.targets import Target
from analyses.utils.arrays import Array
from featurestore.errors import InputError
from featurestore.query import Evaluating
from featurestore.storage.datasets import Dataset

HELD_OUT = -1  # the fold of a row that is scored by a probe on the whole train slice
_STOPPING_SHARE = 1 / 6


@dataclass(frozen=True, eq=False)
class Subset:
    """The examples that a fit, and every fit inside it, may be trained on."""

    is_kept: Array


@dataclass(frozen=True, eq=False)
class Fit:
    """The training rows of one probe."""

    train: Slice
    without: frozenset[int]  # folds
    basis: tuple[Dataset, ...]  # with pca_fit=all, whose rows the scaler and components are fitted on
    rows: Array
    subset: Subset | None = None
    tested: Slice | None = None  # with erase_on, the test slice, which its eraser must not see


@dataclass(frozen=True, eq=False)
class Pair:
    """A train slice and a test slice, with the fit that scores each test row."""

    train: Slice
    test: Slice
    rows: Array  # the test rows that are scored
    folds: Array  # of those
    fits: dict[int, Fit]  # by the fold that each scores
    n_dropped: int

    @classmethod
    def unscored(cls, fit: Fit) -> Self:
        """For a probe that is wanted for its own sake. It scores one training row."""
        return cls(fit.train, fit.train, fit.rows[:1], np.array([HELD_OUT]), {HELD_OUT: fit}, 0)

    @property
    def protocol(self) -> Literal["cross-fit", "held-out"]:
        return "held-out" if HELD_OUT in self.fits else "cross-fit"

    @cached_property
    def train_rows(self) -> Array:
        return np.unique(np.concatenate([fit.rows for fit in self.fits.values()]))

    def gathered(self, values: Callable[[Fit, Array], Array]) -> Array:
        """`values(fit, the rows that it scores)` of all fits, in the order of `rows`."""
        places = [np.flatnonzero(self.folds == fold) for fold in self.fits]
        parts = [values(fit, self.rows[place]) for fit, place in zip(self.fits.values(), places, strict=True)]
        return np.concatenate(parts)[np.argsort(np.concatenate(places))]

    def only(self, fits: list[Fit]) -> Self:
        """The part of it that these fits score."""
        kept = {fold: fit for fold, fit in self.fits.items() if fit in fits}
        is_scored = np.isin(self.folds, list(kept))
        return replace(self, rows=self.rows[is_scored], folds=self.folds[is_scored], fits=kept, n_dropped=0)


class Splitter:
    """Makes a query's folds, fits and pairs. Pairs that need the same fit share it."""

    def __init__(self, examples: Examples, options: Evaluating) -> None:
        self.examples, self.options = examples, options.settled(examples.target.kind)
        self._concepts: dict[Slice, Concept] = {}
        self._folds: dict[Slice, Array] = {}
        self._fits: dict[tuple[object, ...], Fit] = {}
        self._inner_pairs: dict[Fit, Pair] = {}

    @cached_property
    def group_hashes(self) -> Array:
        """For each group, 64 bits that depend on its name and the seed alone."""
        digests = (
            hashlib.sha256(f"{self.options.seed}:{name}".encode()).digest()
            for name in self.examples.group_names.to_pylist()
        )
        return np.frombuffer(b"".join(digest[:8] for digest in digests), dtype=">u8").astype(np.uint64)

    def folds(self, train: Slice) -> Array:
        """Each example's fold. It depends on the train slice alone."""
        if train not in self._folds:
            deal = self._row_folds if self.options.split == "rows" else self._group_folds
            self._folds[train] = deal(train)
        return self._folds[train]

    def _group_folds(self, train: Slice) -> Array:
        examples, count = self.examples, self.options.folds
        if (groups := len(np.unique(examples.groups[train.rows]))) < count:
            raise InputError(
                f"{train.name!r} has too few groups for {count} folds: {groups}. "
                "Lower folds, or choose a larger slice or finer groups."
            )
        hashes = self.group_hashes
        folds = (hashes % np.uint64(count)).astype(np.int64)
        dealt = np.unique(examples.groups[examples.rows_of(train.datasets)])
        folds[dealt[np.argsort(hashes[dealt], kind="stable")]] = np.arange(len(dealt)) % count
        return folds[examples.groups]

    def _row_folds(self, train: Slice) -> Array:
        from sklearn.model_selection import StratifiedKFold

        labels, count = self.examples.target.strata[train.rows], self.options.folds
        folds = np.random.default_rng(self.options.seed).permutation(len(self.examples))
        if self.examples.target.kind != "binary":  # dealt in turn, as a class may have fewer rows than folds
            folds[train.rows[np.lexsort([folds[train.rows], labels])]] = np.arange(len(labels))
            return folds % count
        if (fewest := np.bincount(labels).min()) < count:
            raise InputError(
                f"{train.name!r} has too few rows of one class for {count} stratified folds: {fewest}. Lower folds."
            )
        stratified = StratifiedKFold(count, shuffle=True, random_state=self.options.seed)
        for fold, (_, held) in enumerate(stratified.split(labels, labels)):
            folds[train.rows[held]] = fold
        return folds % count

    def fit(
        self,
        train: Slice,
        without: Iterable[int] = (),
        basis: tuple[Dataset, ...] = (),
        subset: Subset | None = None,
        tested: Slice | None = None,
    ) -> Fit:
        key = (train, frozenset(without), basis, subset, tested)
        if key not in self._fits:
            rows = train.rows
            if self.options.max_train:  # each fit takes the first of one seeded order
                rows = np.random.default_rng([self.options.seed, 1]).permutation(rows)
            if key[1]:
                rows = rows[~np.isin(self.folds(train)[rows], list(key[1]))]
            rows = np.sort(rows[: self.options.max_train])
            rows = rows[subset.is_kept[rows]] if subset else rows
            without_folds = f" without fold {', '.join(map(str, sorted(key[1])))}" if key[1] else ""
            self.examples.target.take(rows).require_variation(
                f"The training set from {train.name!r}{without_folds}",
                f"Use a larger {'max_train' if self.options.max_train else 'slice'}, another seed, or finer groups.",
            )
            self._fits[key] = Fit(train, key[1], basis, rows, subset, tested)
        return self._fits[key]

    def pair(self, train: Slice, test: Slice, *, test_varies: bool = True) -> Pair:
        examples, options = self.examples, self.options
        for part in (train, test) if test_varies else (train,):
            examples.target.take(part.rows).require_variation(
                f"Slice {part.name!r}",
                f"A probe needs {'both' if examples.target.kind == 'binary' else 'several'}: choose a wider slice.",
            )
        is_shared = np.isin(examples.groups[test.rows], examples.groups[train.rows]).any()
        folds = self.folds(train)[test.rows] if is_shared else np.full(len(test.rows), HELD_OUT)
        both = train.datasets + test.datasets if options.pca_fit == "all" else ()
        basis = tuple(dataset for dataset in examples.datasets if dataset in both)
        tested = test if options.erase_on else None
        fits = {
            int(fold): self.fit(train, [int(fold)] if is_shared else [], basis, tested=tested)
            for fold in np.unique(folds)
        }
        return self._without_repeats(train, test, test.rows, folds, fits, test_varies)

    def restricted(self, pair: Pair, subset: Subset) -> Pair:
        """The same test rows and folds, with each fit on its rows in the subset."""
        fits = {
            fold: self.fit(fit.train, fit.without, fit.basis, subset, fit.tested)
            for fold, fit in pair.fits.items()
        }
        return replace(pair, fits=fits)

    def control_pair(self, pair: Pair, control: Slice) -> Pair:
        """The control slice under the test rows' own probes, since a threshold only fits the probes it is set on."""
        examples, train = self.examples, pair.train
        if not len(control.rows):
            raise InputError(
                f"The control slice {control.name!r} has no labelled rows. Choose one with label 0."
            )
        is_cross_fit = pair.protocol == "cross-fit"
        if not is_cross_fit and np.isin(examples.groups[control.rows], examples.groups[train.rows]).any():
            raise InputError(
                f"The control slice {control.name!r} shares groups with {train.name!r}, all of which the probe "
                "is trained on. Keep them apart with train_where and control_where."
            )
        folds = self.folds(train)[control.rows] if is_cross_fit else np.full(len(control.rows), HELD_OUT)
        usable = np.isin(folds, list(pair.fits))
        return self._without_repeats(train, control, control.rows[usable], folds[usable], pair.fits, False)

    def inner_pair(self, outer: Fit) -> Pair:
        """Cross-fitting inside one fit's rows, on the folds that it has left."""
        if outer in self._inner_pairs:
            return self._inner_pairs[outer]
        folds = self.folds(outer.train)[outer.rows]
        if len(present := np.unique(folds)) < 2:
            raise InputError("A choice inside the folds needs two of them to be left. Raise folds.")
        fits = {
            int(fold): self.fit(
                outer.train, [*outer.without, int(fold)], outer.basis, outer.subset, outer.tested
            )
            for fold in present
        }
        inner = self._without_repeats(outer.train, outer.train, outer.rows, folds, fits, True)
        return self._inner_pairs.setdefault(outer, inner)

    def nestable(self, pair: Pair) -> Pair:
        """The pair, unless one of its fits cannot make a choice inside its folds."""
        for fit in pair.fits.values():
            self.inner_pair(fit)
        return pair

    @property
    def folds_choose_C(self) -> bool:
        return self.options.C == "cv" and self.examples.target.kind != "number"

    def left_out_units(self, fit: Fit) -> Array:
        """For each of a fit's rows, the number of what is left out with it to choose a ridge, in a seeded order."""
        if self.options.split == "rows":
            return np.random.default_rng([self.options.seed, 6]).permutation(len(fit.rows))
        units = np.unique(self.group_hashes[self.examples.groups[fit.rows]], return_inverse=True)[1]
        if not units.any():
            raise InputError(
                f"Choosing C takes two groups, and a fit on {fit.train.name!r} has one. Give C a value."
            )
        return units

    def _without_repeats(
        self, train: Slice, test: Slice, rows: Array, folds: Array, fits: dict[int, Fit], both_classes: bool
    ) -> Pair:
        kept = np.ones(len(rows), dtype=bool)
        for fold, fit in fits.items() if self.options.split == "groups" else ():
            kept[folds == fold] = ~self.examples.repeats(rows[folds == fold], fit.rows)
        if (both_classes and not kept.all()) or not kept.any():
            self.examples.target.take(rows[kept]).require_variation(
                f"Once the {(~kept).sum()} rows that repeat a training row are dropped, {test.name!r}",
                "Choose slices with different texts, states and questions, or groups that keep each of those whole.",
            )
        fits = {fold: fit for fold, fit in fits.items() if (folds[kept] == fold).any()}
        return Pair(train, test, rows[kept], folds[kept], fits, int((~kept).sum()))

    def concept(self, train: Slice) -> Concept | None:
        """What is erased before a fit on this slice."""
        name, erase_on = self.options.erase, self.options.erase_on
        source = self.examples.slices[erase_on, None] if erase_on else train
        if name and source not in self._concepts:
            self._concepts[source] = Concept(self.examples, name, source, with_unlabelled=bool(erase_on))
        return self._concepts.get(source)

    def eraser_rows(self, fit: Fit) -> Array:
        """The fit's own rows, or those of erase_on that share no group and no text with any that it may score."""
        if (concept := self.concept(fit.train)) is None:
            return fit.rows[:0]
        if not self.options.erase_on:
            return np.intersect1d(fit.rows, concept.rows)
        examples, groups, options = self.examples, self.examples.groups, dict(self.options)
        trained = np.isin(groups, groups[fit.train.rows])
        scored = [fit.tested.rows] if fit.tested else []
        is_cross_fit = any(trained[rows].any() for rows in scored)
        if control := examples.slices.get((options.get("control", ""), options.get("control_where"))):
            scored.append(control.rows)
        is_scored = np.isin(groups, groups[np.concatenate([fit.rows[:0], *scored])])
        is_barred = is_scored & (not is_cross_fit)
        if fit.without:
            is_barred |= (is_scored | trained) & np.isin(self.folds(fit.train), list(fit.without))
        is_barred |= examples.repeats(np.arange(len(examples)), np.flatnonzero(is_barred))
        if fit.subset:
            is_barred |= trained & ~fit.subset.is_kept
        return concept.rows[~is_barred[concept.rows]]

    def weights(self, fit: Fit) -> Array | None:
        """Where every token was read, each chain weighs the same. The weights average 1."""
        reads = [dataset.states.prompt.get("read") for dataset in fit.train.datasets]
        if self.examples.sequences or "every" not in reads:
            return None
        chains = self.examples.chains[fit.rows]
        weights = 1 / np.bincount(chains)[chains]
        return weights / weights.mean()

    def costs(self, fit: Fit, target: Target, balanced: bool) -> Array:
        """What each of the fit's rows weighs in its loss. `target` is of all examples."""
        weights = self.weights(fit)
        weights = np.ones(len(fit.rows)) if weights is None else weights
        return target.take(fit.rows).balanced(weights) if balanced else weights

    def stopping_rows(self, rows: Array, labels: Array) -> Array:
        """Which of a fit's rows are held out to stop its training. None, where that would not give both classes."""
        is_held = self.held_out(rows, labels, _STOPPING_SHARE)
        return is_held & (len(np.unique(labels[is_held])) > 1)

    def held_out(self, rows: Array, labels: Array, share: float) -> Array:
        """Which of the rows lie in a seeded share of their groups, with that share of each binary label."""
        groups, index = np.unique(self.examples.groups[rows], return_inverse=True)
        kinds = (np.bincount(index, labels == 0) > 0) + 2 * (np.bincount(index, labels == 1) > 0)
        is_held = np.zeros(len(groups), dtype=bool)
        order = np.argsort(self.group_hashes[groups], kind="stable")
        for kind in np.unique(kinds):
            members = order[kinds[order] == kind]
            is_held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
        return is_held[index]

    def fold_map(self, pair: Pair) -> dict[str, int]:
        """The fold of each group on either side; with split=rows, of each `dataset:row`."""
        if pair.protocol == "held-out":
            return {}
        examples, rows = self.examples, np.union1d(pair.train.rows, pair.test.rows)
        if self.options.split == "rows":
            names = [
                f"{r['dataset']}:{r['row']}"
                for r in examples.meta.select(["dataset", "row"]).take(rows).to_pylist()
            ]
        else:
            groups, first = np.unique(examples.given_groups[rows], return_index=True)
            names, rows = examples.group_names.take(groups).to_pylist(), rows[first]
        return dict(zip(names, self.folds(pair.train)[rows].tolist(), strict=True))
