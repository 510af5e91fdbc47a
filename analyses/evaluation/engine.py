"""Running fits on the features of a layer, and scoring pairs with them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from analyses.data.cautions import split_cautions
from analyses.data.features import Features, HiddenStates, TokenProbabilities, TokenStates
from analyses.data.splits import Fit, Pair, Splitter
from analyses.data.targets import Target, score_shape
from analyses.evaluation.metrics import HEADLINE
from analyses.probes import descent
from analyses.probes.erasure import Erased
from analyses.probes.families import family_of
from analyses.probes.network import Architecture
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.solvers.reduction import Reduction, SharedGram
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.query import PROBES
from featurestore.storage.datasets import Dataset
from featurestore.utils.hashing import digest

R = TypeVar("R")

C_CHOICES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
_RIDGE_CHOICES = (1e-7, 1e-6, 1e-5, *C_CHOICES)  # for numbers, where many wide rows want a stronger penalty
_SCORED_VALUES = 2**23
_MEMORY_BYTES = 5 * 2**28  # what the fits that run side by side may hold together

Probes = Mapping[Fit, Probe]
Bases = Mapping[tuple[Dataset, ...], Reduction]


def fits_of(pairs: Iterable[Pair]) -> list[Fit]:
    """Largest first, so that threads finish together."""
    return sorted(dict.fromkeys(f for pair in pairs for f in pair.fits.values()), key=lambda f: -len(f.rows))


def validation_score(inner: Pair, scores: Array, target: Target) -> float:
    """What a choice inside the folds maximises."""
    metric, labels = HEADLINE[target.kind], target.values[inner.rows]
    within = metric.of(scores, labels, inner.folds)
    return round(metric.of(scores, labels) if np.isnan(within) else within, 12)


class Engine:
    def __init__(self, splitter: Splitter, execution: Execution) -> None:
        self.splitter, self.examples, self.options = splitter, splitter.examples, splitter.options
        self.execution, self.family = execution, family_of(self.options.probe)
        self.converged = True  # every network that it has trained
        if (task := self.examples.target.kind) not in self.family.tasks:
            able = [name for name in PROBES if task in family_of(name).tasks]
            raise InputError(
                f"The probe {self.options.probe!s:.60} does not fit the task {task}. Choose {listing(able)}, "
                f"or from Python a scikit-learn {'regressor' if task == 'number' else 'classifier'}."
            )
        if task != "binary" and self.options.features == "tokens":
            raise InputError(
                f"features=tokens chooses its tokens by a binary target, and the task is {task}."
            )
        if self.options.C != 1 and not self.family.takes_C:
            penalised = [name for name in PROBES if family_of(name).takes_C]
            raise InputError(f"C applies only to the {' and '.join(penalised)} probes. Leave it out.")

    def cautions(self, pairs: Iterable[Pair]) -> list[Caution]:
        """About the options, and about how these pairs are split."""
        options, found = self.options, list(split_cautions(self.splitter, pairs))
        if options.erase and (self.family.network or not isinstance(options.probe, str)):
            message = "erase hides a concept from linear probes, and a non-linear one may still read it."
            found.append(Caution(WarningCode.ERASURE_INCOMPLETE, message))
        if not self.converged:
            message = (
                f"Some {options.probe} probes did not converge, so they may score worse than they could. Their loss "
                f"on held-out groups was still falling after {descent.MOST_EPOCHS} epochs, or a class had too few "
                "groups to hold any out. Add data, or compare with a linear probe."
            )
            found.append(Caution(WarningCode.NOT_CONVERGED, message))
        if not self.family.uses_pca and (options.pca not in (0, 256) or options.pca_fit == "all"):
            message = f"{options.probe} works on raw states, so pca and pca_fit have no effect."
            return [Caution(WarningCode.OPTION_HAS_NO_EFFECT, message), *found]
        if options.pca_fit == "all":
            message = "pca_fit=all fits the scaler and the components on test rows too, without their labels."
            return [Caution(WarningCode.PCA_SEES_TEST_ROWS, message), *found]
        return found

    def _needed(self, pairs: Sequence[Pair]) -> Array:
        needed = np.zeros(len(self.examples), dtype=bool)
        for pair in pairs:
            needed[pair.rows] = needed[pair.train_rows] = True
            if self.options.C == "cv" or any(map(self._may_share, pair.fits.values())):
                needed[pair.train.rows] = True
            if concept := self.splitter.concept(pair.train):
                needed[concept.rows] = True
        for basis in {fit.basis for fit in fits_of(pairs)}:
            needed[self.examples.rows_of(basis)] = True
        return np.flatnonzero(needed)

    def features(self, layers: Sequence[int], pairs: Sequence[Pair], test_only: bool = False) -> Features:
        if self.options.features == "tokens":
            return TokenProbabilities(self.examples, layers)
        needed = (
            np.unique(np.concatenate([pair.rows for pair in pairs])) if test_only else self._needed(pairs)
        )
        arguments = self.examples, layers, needed, self.options.center, self.execution
        return TokenStates(*arguments) if self.reads_tokens else HiddenStates(*arguments, self.options.pool)

    @property
    def reads_tokens(self) -> bool:
        """Whether an example is a chain with all of its states."""
        return self.examples.sequences is not None and self.options.pool == "none"

    def _fit_bytes(self, fits: Sequence[Fit], width: int) -> int:
        n_rows = max(len(fit.rows) for fit in fits)
        return min(4 * n_rows * width, 2**28) + 24 * min(n_rows, width) ** 2 + 4 * n_rows * self.options.pca

    def each_layer(
        self, function: Callable[[int], R], layers: Sequence[int], pairs: Sequence[Pair]
    ) -> list[R]:
        """Layers side by side, unless memory or a short list makes it better to spread each one's own work."""
        fits, width = fits_of(pairs), self.examples.selection.width
        needed = self.examples.stored_rows(self._needed(pairs)) if self.reads_tokens else self._needed(pairs)
        each = min(4 * len(needed) * width, self.execution.tuning.states_bytes) + self._fit_bytes(fits, width)
        most = _MEMORY_BYTES // each if len(layers) >= min(self.execution.threads, len(fits)) else 1
        return self.execution.map(function, layers, most)

    def _erased(self, features: Features, fit: Fit) -> Erased | None:
        if (concept := self.splitter.concept(fit.train)) is None:
            return None
        rows = self.splitter.eraser_rows(fit)
        return Erased(features, rows, concept.bases(rows), self.execution.tuning)

    def training_set(
        self, features: Features, fit: Fit, bases: Bases, shared_gram: SharedGram | None = None
    ) -> TrainingSet:
        return TrainingSet(
            self._erased(features, fit) or features,
            fit.rows,
            self.options,
            self.execution,
            row_weights=self.splitter.weights(fit),
            rotate=not self.family.ignores_rotation,
            basis=bases.get(fit.basis),
            shared_gram=shared_gram,
        )

    def _may_share(self, fit: Fit) -> bool:
        """It is decided by the fit alone, so that a probe is the same whichever others are asked for."""
        options, n_rows = self.options, len(fit.train.rows)
        is_plain = (
            self.family.ignores_rotation and options.features == "states" and not (options.pca or fit.basis)
        )
        is_plain = is_plain and self.examples.target.kind == "binary" and not options.erase
        return is_plain and 0.55 * n_rows < len(fit.rows) < n_rows and not options.max_train

    def _shared_grams(self, features: Features, fits: Sequence[Fit]) -> dict[Fit, SharedGram]:
        sharing = [
            f
            for f in fits
            if self._may_share(f)
            and SharedGram.suits(len(f.train.rows), features.width, self.execution.tuning)
        ]
        of_slice = {fit.train: SharedGram(features, fit.train.rows, self.execution) for fit in sharing}
        return {fit: of_slice[fit.train] for fit in sharing}

    def bases(self, features: Features, fits: Sequence[Fit]) -> Bases:
        """With pca_fit=all, the scaler and components of each set of datasets."""

        def settled(reduction: Reduction) -> Reduction:
            _ = reduction.axes
            reduction.scaled.release()
            return reduction

        rows = {
            fit.basis: self.examples.rows_of(fit.basis) for fit in fits if fit.basis and self.family.uses_pca
        }
        rotate = not self.family.ignores_rotation
        return {
            basis: TrainingSet(features, own, self.options, self.execution, rotate=rotate).reduced(settled)
            for basis, own in rows.items()
        }

    def each_fit(self, function: Callable[[Fit], R], fits: Sequence[Fit], features: Features) -> list[R]:
        width = 1 if isinstance(features, TokenProbabilities) else features.width
        return self.execution.map(
            function,
            fits,
            (_MEMORY_BYTES - self.execution.tuning.states_bytes // 2) // self._fit_bytes(fits, width),
        )

    def _training_rows(self, fit: Fit, target: Target) -> descent.TrainingRows:
        own, weights = target.take(fit.rows), self.splitter.weights(fit)
        weights = np.ones(len(fit.rows)) if weights is None else weights
        weights = own.balanced(weights) if self.options.balanced else weights
        return descent.TrainingRows(
            fit.rows, own.values, weights, self.splitter.stopping_rows(fit.rows, own.values)
        )

    def train_networks(self, features: Features, jobs: Sequence[tuple[Fit, Target]]) -> list[Probe]:
        """A probe for each fit, with its target of all examples. Those of a slice share their passes over it."""
        network = cast(Architecture, self.family.network)
        found: dict[tuple[Fit, Target], Probe] = {}
        sharing: dict[object, list[tuple[Fit, Target]]] = {}
        for job in jobs:  # with erase, each fit sees other states
            sharing.setdefault(job[0] if self.options.erase else job[0].train, []).append(job)
        for own in sharing.values():
            fit, rows = own[0][0], [self._training_rows(*job) for job in own]
            erased = self._erased(features, fit)
            trainer = descent.Trainer(
                network, erased or features, fit.train.rows, self.options, self.execution
            )
            probes = list(trainer.train(rows))
            probes = list(map(erased.on_raw, probes)) if erased else probes
            found.update(zip(own, probes, strict=True))
            self.execution.advance(len(own))
        if not all(probe.converged for (_, target), probe in found.items() if target is self.examples.target):
            self.converged = False
        return [found[job] for job in jobs]

    def fit(self, features: Features, pairs: Sequence[Pair]) -> dict[Fit, Probe]:
        """Each distinct fit once, whatever the number of test slices."""
        is_plain = self.examples.target.kind == "binary" and not (
            self.examples.sequences or self.options.erase
        )
        fits, known = fits_of(pairs), self.execution.fitted if is_plain else None
        if self.family.network:
            jobs = [(fit, self.examples.target) for fit in fits]
            return dict(zip(fits, self.train_networks(features, jobs), strict=True))
        keys = {} if known is None else {fit: self._key(features, fit) for fit in fits}
        found = {fit: known[key] for fit, key in keys.items() if known and key in known}
        self.execution.advance(len(found))
        missing = [fit for fit in fits if fit not in found]
        bases, shared_gram = self.bases(features, missing), self._shared_grams(features, missing)

        def one(fit: Fit) -> Probe:
            target = self.examples.target
            # Popped, so that what a slice's folds share is freed after the last of them.
            data = self.training_set(features, fit, bases, shared_gram.pop(fit, None))
            probe = self.family.train(
                data, target.take(fit.rows), self.choose_C(features, fit, bases, target, data)
            )
            self.execution.advance()
            return probe

        if missing:
            found.update(zip(missing, self.each_fit(one, missing, features), strict=True))
        if known is not None:
            known.update({key: found[fit] for fit, key in keys.items()})
        return {fit: found[fit] for fit in fits}

    def _key(self, features: Features, fit: Fit) -> str:
        """All that decides a probe."""
        options, examples = self.options, self.examples
        settings = [
            getattr(options, name) for name in ("probe", "C", "balanced", "pca", "center", "features")
        ]
        own = examples.rows_of(fit.train.datasets)
        columns = [np.searchsorted(own, fit.rows), examples.target.values[fit.rows]]
        columns += [self.splitter.folds(fit.train)[fit.rows]] if options.C == "cv" else []
        entries = [
            [(d.states_id, d.metadata_id) for d in datasets] for datasets in (fit.train.datasets, fit.basis)
        ]
        return digest(
            settings,
            options.seed if self.family.uses_seed else None,
            list(features.layers),
            entries,
            hashlib.sha256(np.concatenate(columns).tobytes()).hexdigest(),
        )

    def choose_C(
        self, features: Features, outer: Fit, bases: Bases, target: Target, data: TrainingSet
    ) -> float:
        """The question's C, or for cv the smallest that does best on the fit's own folds. `data` is the fit's.

        A number needs no folds, as the one decomposition that fits it also gives its errors on each group left out.
        """
        if self.options.C != "cv":
            return float(self.options.C)
        if target.kind == "number":
            return data.best_ridge(
                target.take(outer.rows), self.splitter.left_out_units(outer), _RIDGE_CHOICES
            )
        inner = self.splitter.inner_pair(outer)
        scores = np.empty((len(inner.rows), len(C_CHOICES), *score_shape(target)))
        for fold, fit in inner.fits.items():
            own = self.training_set(features, fit, bases)
            path = [self.family.train(own, target.take(fit.rows), C) for C in C_CHOICES]
            scores[inner.folds == fold] = score(
                features, inner.rows[inner.folds == fold], path, self.execution.tuning
            )
            self.execution.advance(0)
        return C_CHOICES[
            int(np.argmax([validation_score(inner, column, target) for column in scores.swapaxes(0, 1)]))
        ]

    def scores(self, features: Features, pair: Pair, *probes: Probes) -> Array:
        """(sets of probes, test rows). Each row is scored by the probe that was fitted without its fold."""
        scores = np.empty((len(probes), len(pair.rows), *score_shape(self.examples.target)))
        step = max(256, len(pair.rows) if features.is_held else _SCORED_VALUES // features.width)

        def run(start: int) -> None:
            # Neighbouring rows are taken together, so that states that are not held are read only once.
            cut = slice(start, start + step)
            rows, folds = pair.rows[cut], pair.folds[cut]
            near = features if features.is_held else Features(features.take(rows))
            for fold in np.unique(folds).tolist():
                own, chosen = np.flatnonzero(folds == fold), [fitted[pair.fits[fold]] for fitted in probes]
                scores[:, start + own] = score(
                    near, rows[own] if near is features else own, chosen, self.execution.tuning
                ).swapaxes(0, 1)

        self.execution.map(run, range(0, len(pair.rows), step), most=4)
        return scores

    def ranked_layers(self, pairs: Sequence[Pair], layers: Sequence[int]) -> dict[Fit, list[int]]:
        """For each of the pairs' fits, the layers from best to worst on that fit's own rows."""
        outer = fits_of(pairs)
        inner = [self.splitter.inner_pair(fit) for fit in outer]
        self.execution.expect(len(layers) * len(fits_of(inner)))

        def validation_scores(layer: int) -> list[float]:
            features = self.features([layer], inner)
            probes = self.fit(features, inner)
            return [
                validation_score(part, self.scores(features, part, probes)[0], self.examples.target)
                for part in inner
            ]

        table = np.array(self.each_layer(validation_scores, layers, inner))
        return {
            fit: [layers[index] for index in np.argsort(-column, kind="stable")]
            for fit, column in zip(outer, table.T, strict=True)
        }

    def run(
        self, pairs: Sequence[Pair], layers: Mapping[Fit, Sequence[int]], test_layer: int | None = None
    ) -> tuple[list[Array], dict[Fit, Probe]]:
        """Each pair's scores, where each fit has its own layers, side by side."""
        shape = score_shape(self.examples.target)
        scores, probes = [np.empty((len(pair.rows), *shape)) for pair in pairs], {}
        self.execution.expect(len(fits_of(pairs)))
        for chosen in dict.fromkeys(tuple(layers[fit]) for fit in fits_of(pairs)):
            parts = [
                pair.only([f for f in pair.fits.values() if tuple(layers[f]) == chosen]) for pair in pairs
            ]
            used = [part for part in parts if part.fits]
            features = self.features(chosen, used)
            probes.update(self.fit(features, used))
            if test_layer is not None and (test_layer,) != chosen:
                features = self.features([test_layer], used, test_only=True)
            for pair, part, own in zip(pairs, parts, scores, strict=True):
                own[np.isin(pair.folds, list(part.fits))] = self.scores(features, part, probes)[0]
        return scores, probes
