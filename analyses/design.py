"""Which rows each probe is fitted on, and which it scores. Nothing here reads a state."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from analyses.lapack import Array
from analyses.scene import Scene, Slice
from featurestore.dataset import Dataset
from featurestore.errors import InputError, listing
from featurestore.query import Question

HELD_OUT = -1  # the fold of a row that is scored by a probe on the whole train slice


@dataclass(frozen=True, eq=False)
class Fit:
    train: Slice
    without: frozenset[int]  # folds
    basis: tuple[Dataset, ...]  # with pca_fit=all, whose rows the scaler and components are fitted on
    rows: Array


@dataclass(frozen=True, eq=False)
class Pair:
    train: Slice
    test: Slice
    rows: Array  # the test rows that are scored
    folds: Array  # of those
    fits: dict[int, Fit]  # by the fold that each scores
    n_dropped: int

    @property
    def protocol(self) -> Literal["cross-fit", "held-out"]:
        return "held-out" if HELD_OUT in self.fits else "cross-fit"

    @cached_property
    def train_rows(self) -> Array:
        return np.unique(np.concatenate([fit.rows for fit in self.fits.values()]))

    def only(self, fits: list[Fit]) -> Pair:
        """The part of it that these fits score."""
        kept = {fold: fit for fold, fit in self.fits.items() if fit in fits}
        own = np.isin(self.folds, list(kept))
        return Pair(self.train, self.test, self.rows[own], self.folds[own], kept, 0)


def require_both_classes(labels: Array, what: str, remedy: str) -> None:
    if not len(labels):
        raise InputError(f"{what} has no labelled rows. {remedy}")
    if labels.min() == labels.max():
        raise InputError(f"{what} has one class: all {len(labels)} labelled rows are {labels[0]}. {remedy}")


class Design:
    def __init__(self, scene: Scene, options: Question) -> None:
        self.scene, self.options = scene, options
        self._folds: dict[Slice, Array] = {}
        self._fits: dict[tuple[object, ...], Fit] = {}

    def folds(self, train: Slice) -> Array:
        """Each scene row's fold. It depends on the train slice alone."""
        if train not in self._folds:
            by_rows = self.options.split == "rows"
            self._folds[train] = self._row_folds(train) if by_rows else self._group_folds(train)
        return self._folds[train]

    def _group_folds(self, train: Slice) -> Array:
        scene, count = self.scene, self.options.folds
        if (groups := len(np.unique(scene.groups[train.rows]))) < count:
            raise InputError(
                f"{train.name!r} has too few groups for {count} folds: {groups}. "
                "Lower folds, or choose a larger slice or finer groups."
            )
        digests = (
            hashlib.sha256(f"{self.options.seed}:{name}".encode()).digest()
            for name in scene.group_names.to_pylist()
        )
        hashes = np.frombuffer(b"".join(digest[:8] for digest in digests), dtype=">u8").astype(np.uint64)
        folds = (hashes % np.uint64(count)).astype(np.int64)
        dealt = np.unique(scene.groups[scene.rows_of(train.datasets)])
        folds[dealt[np.argsort(hashes[dealt], kind="stable")]] = np.arange(len(dealt)) % count
        return folds[scene.groups]

    def _row_folds(self, train: Slice) -> Array:
        from sklearn.model_selection import StratifiedKFold

        labels, count = self.scene.labels[train.rows], self.options.folds
        if (fewest := np.bincount(labels).min()) < count:
            raise InputError(
                f"{train.name!r} has too few rows of one class for {count} stratified folds: {fewest}. Lower folds."
            )
        folds = np.random.default_rng(self.options.seed).permutation(len(self.scene.labels)) % count
        splitter = StratifiedKFold(count, shuffle=True, random_state=self.options.seed)
        for fold, (_, held) in enumerate(splitter.split(labels, labels)):
            folds[train.rows[held]] = fold
        return folds

    def fit(self, train: Slice, without: Iterable[int] = (), basis: tuple[Dataset, ...] = ()) -> Fit:
        key = (train, frozenset(without), basis)
        if key not in self._fits:
            rows = train.rows
            if self.options.max_train:  # each fit takes the first of one seeded order
                rows = np.random.default_rng([self.options.seed, 1]).permutation(rows)
            if key[1]:
                rows = rows[~np.isin(self.folds(train)[rows], list(key[1]))]
            rows = np.sort(rows[: self.options.max_train])
            without_folds = f" without fold {', '.join(map(str, sorted(key[1])))}" if key[1] else ""
            require_both_classes(
                self.scene.labels[rows],
                f"The training set from {train.name!r}{without_folds}",
                f"Use a larger {'max_train' if self.options.max_train else 'slice'}, another seed, or finer groups.",
            )
            self._fits[key] = Fit(train, key[1], basis, rows)
        return self._fits[key]

    def pair(self, train: Slice, test: Slice) -> Pair:
        scene, options = self.scene, self.options
        for part in (train, test):
            require_both_classes(
                scene.labels[part.rows], f"Slice {part.name!r}", "A probe needs both: choose a wider slice."
            )
        is_shared = np.isin(scene.groups[test.rows], scene.groups[train.rows]).any()
        folds = self.folds(train)[test.rows] if is_shared else np.full(len(test.rows), HELD_OUT)
        both = train.datasets + test.datasets if options.pca_fit == "all" else ()
        basis = tuple(dataset for dataset in scene.datasets if dataset in both)
        fits = {
            int(fold): self.fit(train, [int(fold)] if is_shared else [], basis) for fold in np.unique(folds)
        }
        return self._without_repeats(train, test, test.rows, folds, fits, True)

    def control_pair(self, pair: Pair, control: Slice) -> Pair:
        """The control slice under the test rows' own probes, since a threshold only fits the probes it is set on."""
        scene, train = self.scene, pair.train
        if not len(control.rows):
            raise InputError(
                f"The control slice {control.name!r} has no labelled rows. Choose one with label 0."
            )
        if pair.protocol == "cross-fit":
            folds = self.folds(train)[control.rows]
            usable = np.isin(folds, list(pair.fits))
        else:
            folds = np.full(len(control.rows), HELD_OUT)
            usable = ~np.isin(scene.groups[control.rows], scene.groups[train.rows])
            if not usable.all():
                raise InputError(
                    f"The control slice {control.name!r} shares groups with {train.name!r}, all of which the probe "
                    "is trained on. Keep them apart with train_where and control_where."
                )
        return self._without_repeats(train, control, control.rows[usable], folds[usable], pair.fits, False)

    def inner_pair(self, outer: Fit) -> Pair:
        """Cross-fitting inside one fit's rows, on the folds that it has left."""
        folds = self.folds(outer.train)[outer.rows]
        if len(present := np.unique(folds)) < 2:
            raise InputError("A choice inside the folds needs two of them to be left. Raise folds.")
        fits = {
            int(fold): self.fit(outer.train, [*outer.without, int(fold)], outer.basis) for fold in present
        }
        return self._without_repeats(outer.train, outer.train, outer.rows, folds, fits, True)

    def _without_repeats(
        self, train: Slice, test: Slice, rows: Array, folds: Array, fits: dict[int, Fit], both_classes: bool
    ) -> Pair:
        texts, kept = self.scene.texts, np.ones(len(rows), dtype=bool)
        for fold, fit in fits.items() if self.options.split == "groups" else ():
            own = np.flatnonzero((folds == fold) & (texts[rows] >= 0))
            kept[own] = ~np.isin(texts[rows[own]], texts[fit.rows])
        if (both_classes and not kept.all()) or not kept.any():
            require_both_classes(
                self.scene.labels[rows[kept]],
                f"Once the {(~kept).sum()} rows whose text is also trained on are dropped, {test.name!r}",
                "Choose slices with different texts, or groups that keep each text whole.",
            )
        fits = {fold: fit for fold, fit in fits.items() if (folds[kept] == fold).any()}
        return Pair(train, test, rows[kept], folds[kept], fits, int((~kept).sum()))

    def weights(self, fit: Fit) -> Array | None:
        """Where every token was read, each chain weighs the same. The weights average 1."""
        if not any(dataset.states["prompt"].get("read") == "every" for dataset in fit.train.datasets):
            return None
        chains = self.scene.chains[fit.rows]
        weights = 1 / np.bincount(chains)[chains]
        return weights / weights.mean()

    def fold_map(self, pair: Pair) -> dict[str, int]:
        """The fold of each group on either side; with split=rows, of each `dataset:row`."""
        if pair.protocol == "held-out":
            return {}
        scene, rows = self.scene, np.union1d(pair.train.rows, pair.test.rows)
        if self.options.split == "rows":
            names = [
                f"{r['dataset']}:{r['row']}"
                for r in scene.meta.select(["dataset", "row"]).take(rows).to_pylist()
            ]
        else:
            groups, first = np.unique(scene.groups[rows], return_index=True)
            names, rows = scene.group_names.take(groups).to_pylist(), rows[first]
        return dict(zip(names, self.folds(pair.train)[rows].tolist(), strict=True))

    def _leaked(self, pair: Pair) -> int:
        groups = self.scene.groups
        return sum(
            int(np.isin(groups[pair.rows[pair.folds == fold]], groups[fit.rows]).sum())
            for fold, fit in pair.fits.items()
        )

    def warnings(self, pairs: Iterable[Pair]) -> list[str]:
        options, found = self.options, []
        if options.split == "rows":
            found.append(
                "split=rows ignores groups, so related rows may lie on both the train and the test side."
            )
        if options.probe == "mass-mean" and (options.pca not in (0, 256) or options.pca_fit == "all"):
            found.append("mass-mean works on raw states, so pca and pca_fit have no effect.")
        elif options.pca_fit == "all":
            found.append(
                "pca_fit=all fits the scaler and the components on test rows too, without their labels."
            )
        if options.center != "none":
            found.append(f"center={options.center} takes its means over test rows too, without their labels.")
        if unused := self.scene.flipped - {dataset.name for dataset in self.scene.datasets}:
            found.append(f"flip has no effect on {listing(sorted(unused))}, which these slices do not use.")
        for pair in pairs:
            if options.split == "rows" and (leaked := self._leaked(pair)):
                found.append(
                    f"{leaked} of the {len(pair.rows)} test rows of {pair.test.name} share a group with their "
                    f"probe's training rows from {pair.train.name}."
                )
            found += self.scene.differences(pair.train, pair.test)
            if pair.n_dropped:
                found.append(
                    f"{pair.n_dropped} rows of {pair.test.name} were dropped because their text is among their "
                    f"probe's training rows from {pair.train.name}."
                )
        return list(dict.fromkeys(found))
