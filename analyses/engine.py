"""Running a design's fits on the states of a layer, and scoring its pairs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from analyses import statistics
from analyses.design import Design, Fit, Pair
from analyses.fitting import PENALISED, Probe, Trainer, score
from analyses.lapack import Array
from analyses.reduction import Reduction
from analyses.siblings import Siblings
from analyses.states import HELD_BYTES, Layers, States, Tokens
from analyses.work import Work
from featurestore.dataset import Dataset
from featurestore.errors import InputError
from featurestore.util import digest

R = TypeVar("R")

C_CHOICES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
_SCORED_VALUES = 2**23
_MEMORY_BYTES = 5 * 2**28  # what the fits that run side by side may hold together

Probes = Mapping[Fit, Probe]
Bases = Mapping[tuple[Dataset, ...], Reduction]


def fits_of(pairs: Iterable[Pair]) -> list[Fit]:
    """Largest first, so that threads finish together."""
    return sorted(dict.fromkeys(f for pair in pairs for f in pair.fits.values()), key=lambda f: -len(f.rows))


def _merit(inner: Pair, scores: Array, labels: Array) -> float:
    """What a choice inside the folds maximises."""
    scores, labels = statistics.with_exact_ties(scores), labels[inner.rows]
    within = statistics.auc_within_folds(scores, labels, inner.folds)
    return round(statistics.auc(scores, labels) if within is None else within, 12)


class Engine:
    def __init__(self, design: Design, work: Work) -> None:
        self.design, self.scene, self.options, self.work = design, design.scene, design.options, work
        if self.options.C != 1 and self.options.probe not in PENALISED:
            raise InputError(f"C applies only to the {' and '.join(PENALISED)} probes. Leave it out.")

    def _needed(self, pairs: Sequence[Pair]) -> Array:
        needed = np.zeros(len(self.scene.labels), dtype=bool)
        for pair in pairs:
            needed[pair.rows] = needed[pair.train_rows] = True
            if self.options.C == "cv" or any(map(self._may_share, pair.fits.values())):
                needed[pair.train.rows] = True
        for basis in {fit.basis for fit in fits_of(pairs)}:
            needed[self.scene.rows_of(basis)] = True
        return np.flatnonzero(needed)

    def states(self, layers: Sequence[int], pairs: Sequence[Pair], test_only: bool = False) -> States:
        if self.options.features == "tokens":
            return Tokens(self.scene, layers)
        needed = (
            np.unique(np.concatenate([pair.rows for pair in pairs])) if test_only else self._needed(pairs)
        )
        return Layers(self.scene, layers, needed, self.options.center, self.work)

    def _fit_bytes(self, fits: Sequence[Fit], width: int) -> int:
        n_rows = max(len(fit.rows) for fit in fits)
        return min(4 * n_rows * width, 2**28) + 24 * min(n_rows, width) ** 2 + 4 * n_rows * self.options.pca

    def each_layer(
        self, function: Callable[[int], R], layers: Sequence[int], pairs: Sequence[Pair]
    ) -> list[R]:
        """Layers side by side, unless memory or a short list makes it better to spread each one's own work."""
        fits, width = fits_of(pairs), self.scene.selection.width
        each = min(4 * len(self._needed(pairs)) * width, HELD_BYTES) + self._fit_bytes(fits, width)
        most = _MEMORY_BYTES // each if len(layers) >= min(self.work.threads, len(fits)) else 1
        return self.work.map(function, layers, most)

    def trainer(self, states: States, fit: Fit, bases: Bases, siblings: Siblings | None = None) -> Trainer:
        return Trainer(states, fit.rows, self.options, self.work, bases.get(fit.basis), siblings)

    def _may_share(self, fit: Fit) -> bool:
        """It is decided by the fit alone, so that a probe is the same whichever others are asked for."""
        options, n_rows = self.options, len(fit.train.rows)
        is_plain = (
            options.probe in PENALISED and options.features == "states" and not (options.pca or fit.basis)
        )
        return is_plain and 0.55 * n_rows < len(fit.rows) < n_rows and not options.max_train

    def _siblings(self, states: States, fits: Sequence[Fit]) -> dict[Fit, Siblings]:
        sharing = [f for f in fits if self._may_share(f) and Siblings.suit(len(f.train.rows), states.width)]
        of_slice = {fit.train: Siblings(states, fit.train.rows, self.work) for fit in sharing}
        return {fit: of_slice[fit.train] for fit in sharing}

    def bases(self, states: States, fits: Sequence[Fit]) -> Bases:
        """With pca_fit=all, the scaler and components of each set of datasets."""

        def settled(reduction: Reduction) -> Reduction:
            _ = reduction.axes
            reduction.scaled.release()
            return reduction

        wanted = {fit.basis for fit in fits if fit.basis and self.options.probe != "mass-mean"}
        return {
            b: Trainer(states, self.scene.rows_of(b), self.options, self.work).reduced(settled)
            for b in wanted
        }

    def each_fit(self, function: Callable[[Fit], R], fits: Sequence[Fit], states: States) -> list[R]:
        width = 1 if isinstance(states, Tokens) else states.width
        return self.work.map(
            function, fits, (_MEMORY_BYTES - HELD_BYTES // 2) // self._fit_bytes(fits, width)
        )

    def fit(self, states: States, pairs: Sequence[Pair]) -> dict[Fit, Probe]:
        """Each distinct fit once, whatever the number of test slices."""
        fits, known = fits_of(pairs), self.work.fitted
        keys = {} if known is None else {fit: self._key(states, fit) for fit in fits}
        found = {fit: known[key] for fit, key in keys.items() if known and key in known}
        self.work.advance(len(found))
        missing = [fit for fit in fits if fit not in found]
        bases, siblings = self.bases(states, missing), self._siblings(states, missing)

        def one(fit: Fit) -> Probe:
            C = self.strength(states, fit, bases, self.scene.labels)
            # Popped, so that what a slice's folds share is freed after the last of them.
            probe = self.trainer(states, fit, bases, siblings.pop(fit, None)).fit(
                self.scene.labels[fit.rows], self.design.weights(fit), C
            )
            self.work.advance()
            return probe

        if missing:
            found.update(zip(missing, self.each_fit(one, missing, states), strict=True))
        if known is not None:
            known.update({key: found[fit] for fit, key in keys.items()})
        return {fit: found[fit] for fit in fits}

    def _key(self, states: States, fit: Fit) -> str:
        """All that decides a probe."""
        options, scene = self.options, self.scene
        settings = [
            getattr(options, name) for name in ("probe", "C", "balanced", "pca", "center", "features")
        ]
        own = scene.rows_of(fit.train.datasets)
        columns = [np.searchsorted(own, fit.rows), scene.labels[fit.rows]]
        columns += [self.design.folds(fit.train)[fit.rows]] if options.C == "cv" else []
        entries = [
            [(d.states_id, d.metadata_id) for d in datasets] for datasets in (fit.train.datasets, fit.basis)
        ]
        return digest(
            settings,
            list(states.layers),
            entries,
            hashlib.sha256(np.concatenate(columns).tobytes()).hexdigest(),
        )

    def strength(self, states: States, outer: Fit, bases: Bases, labels: Array) -> float:
        """The question's C, or for cv the smallest with the best mean AUC on the fit's own folds."""
        if self.options.C != "cv":
            return float(self.options.C)
        inner, labels = self.design.inner_pair(outer), labels.astype(np.int64)
        scores = np.empty((len(inner.rows), len(C_CHOICES)))
        for fold, fit in inner.fits.items():
            trainer = self.trainer(states, fit, bases)
            path = [trainer.fit(labels[fit.rows], self.design.weights(fit), C) for C in C_CHOICES]
            scores[inner.folds == fold] = score(states, inner.rows[inner.folds == fold], path)
            self.work.advance(0)
        return C_CHOICES[int(np.argmax([_merit(inner, column, labels) for column in scores.T]))]

    def scores(self, states: States, pair: Pair, *probes: Probes) -> Array:
        """(sets of probes, test rows). Each row is scored by the probe that was fitted without its fold."""
        scores = np.empty((len(probes), len(pair.rows)))
        step = max(256, len(pair.rows) if states.is_held else _SCORED_VALUES // states.width)

        def run(start: int) -> None:
            # Neighbouring rows are taken together, so that states that are not held are read only once.
            cut = slice(start, start + step)
            rows, folds = pair.rows[cut], pair.folds[cut]
            near = states if states.is_held else States(states.take(rows))
            for fold in np.unique(folds).tolist():
                own, chosen = np.flatnonzero(folds == fold), [fitted[pair.fits[fold]] for fitted in probes]
                scores[:, start + own] = score(near, rows[own] if near is states else own, chosen).T

        self.work.map(run, range(0, len(pair.rows), step), most=4)
        return scores

    def ranked_layers(self, pair: Pair, layers: Sequence[int]) -> dict[Fit, list[int]]:
        """For each of the pair's fits, the layers from best to worst on that fit's own rows."""
        inner = [self.design.inner_pair(fit) for fit in pair.fits.values()]
        self.work.expect(len(layers) * len(fits_of(inner)))

        def merits(layer: int) -> list[float]:
            states = self.states([layer], inner)
            probes = self.fit(states, inner)
            return [_merit(part, self.scores(states, part, probes)[0], self.scene.labels) for part in inner]

        table = np.array(self.each_layer(merits, layers, inner))
        return {
            fit: [layers[index] for index in np.argsort(-column, kind="stable")]
            for fit, column in zip(pair.fits.values(), table.T, strict=True)
        }

    def run(
        self, pairs: Sequence[Pair], layers: Mapping[Fit, Sequence[int]], test_layer: int | None = None
    ) -> tuple[list[Array], dict[Fit, Probe]]:
        """Each pair's scores, where each fit has its own layers, side by side."""
        scores, probes = [np.empty(len(pair.rows)) for pair in pairs], {}
        self.work.expect(len(fits_of(pairs)))
        for chosen in dict.fromkeys(tuple(layers[fit]) for fit in fits_of(pairs)):
            parts = [
                pair.only([f for f in pair.fits.values() if tuple(layers[f]) == chosen]) for pair in pairs
            ]
            used = [part for part in parts if part.fits]
            states = self.states(chosen, used)
            probes.update(self.fit(states, used))
            if test_layer is not None and (test_layer,) != chosen:
                states = self.states([test_layer], used, test_only=True)
            for pair, part, own in zip(pairs, parts, scores, strict=True):
                own[np.isin(pair.folds, list(part.fits))] = self.scores(states, part, probes)[0]
        return scores, probes
