"""Running fits on the features of a layer, choosing their C and layer inside the folds, and scoring with them."""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from analyses.data.features import Features, HiddenStates, TokenProbabilities, TokenStates
from analyses.data.splits import Fit, Pair, Splitter
from analyses.data.targets import Target, score_shape
from analyses.evaluation.metrics import HEADLINE
from analyses.evaluation.together import Job, Together, Trained
from analyses.probes import descent
from analyses.probes.erasure import Erased
from analyses.probes.families import family_of
from analyses.probes.probe import Probe, is_line, score, score_lines
from analyses.probes.training import TrainingSet
from analyses.solvers.reduction import Reduction
from analyses.utils.arrays import Array, grouped
from analyses.utils.execution import Execution
from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.query import PROBES
from featurestore.utils.hashing import digest

R = TypeVar("R")

C_CHOICES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
_RIDGE_CHOICES = (1e-7, 1e-6, 1e-5, *C_CHOICES)  # for numbers, where many wide rows want a stronger penalty
_SCORED_VALUES = 2**23
_MEMORY_BYTES = 5 * 2**28  # what the fits that run side by side may hold together
_LABELLINGS = 25  # of a binary target, whose inner probes are held at once

Probes = Mapping[Fit, Probe]
Bases = Mapping[Any, Reduction]  # with pca_fit=all, the scaler and components of each `Fit.basis`


def fits_of(pairs: Iterable[Pair]) -> list[Fit]:
    return list(dict.fromkeys(fit for pair in pairs for fit in pair.fits.values()))


class Engine:
    def __init__(self, splitter: Splitter, execution: Execution) -> None:
        self.splitter, self.examples, self.options = splitter, splitter.examples, splitter.options
        self.execution, self.family = execution, family_of(self.options.probe)
        self.converged = True  # every network that it has trained on the true labels
        self._reads_tokens = self.examples.sequences is not None and self.options.pool == "none"
        task = self.examples.target.kind
        if task not in self.family.tasks:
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

    def with_probe(self, name: str, **options: Any) -> "Engine":
        """For another linear family, or other options of its fit, on the same fits."""
        other = copy.copy(self)
        other.options, other.family = (
            self.options.model_copy(update={"probe": name, **options}),
            family_of(name),
        )
        return other

    def cautions(self) -> Iterator[Caution]:
        """About the options, and the fits so far."""
        options = self.options
        if not self.family.uses_pca and (options.pca not in (0, 256) or options.pca_fit == "all"):
            yield Caution(
                WarningCode.OPTION_HAS_NO_EFFECT,
                f"{options.probe} works on raw states, so pca and pca_fit have no effect.",
            )
        elif options.pca_fit == "all":
            yield Caution(
                WarningCode.PCA_SEES_TEST_ROWS,
                "pca_fit=all fits the scaler and the components on test rows too, without their labels.",
            )
        if options.erase and (self.family.network or not isinstance(options.probe, str)):
            yield Caution(
                WarningCode.ERASURE_INCOMPLETE,
                "erase hides a concept from linear probes, and a non-linear one may still read it.",
            )
        if not self.converged:
            yield Caution(
                WarningCode.NOT_CONVERGED,
                f"Some {options.probe} probes did not converge, so they may score worse than they could. Their loss "
                f"on held-out groups was still falling after {descent.MOST_EPOCHS} epochs, or a class had too few "
                "groups to hold any out. Add data, or compare with a linear probe.",
            )

    def _needed(self, pairs: Sequence[Pair]) -> Array:
        needed, together = np.zeros(len(self.examples), dtype=bool), self.together()
        for pair in pairs:
            needed[pair.rows] = needed[pair.train_rows] = True
            if self.options.C == "cv" or (
                together and any(map(together.reads_its_slice, pair.fits.values()))
            ):
                needed[pair.train.rows] = True
            if concept := self.splitter.concept(pair.train):
                needed[concept.rows] = True
        for basis in {fit.basis for fit in fits_of(pairs)}:
            needed[self.examples.rows_of(basis)] = True
        return np.flatnonzero(needed)

    def features(self, layers: Sequence[int], pairs: Sequence[Pair], test_only: bool = False) -> Features:
        """Of the rows that these pairs read, with the layers side by side."""
        if self.options.features == "tokens":
            return TokenProbabilities(self.examples, layers)
        rows = np.unique(np.concatenate([pair.rows for pair in pairs])) if test_only else self._needed(pairs)
        arguments = self.examples, layers, rows, self.options.center, self.execution
        return TokenStates(*arguments) if self._reads_tokens else HiddenStates(*arguments, self.options.pool)

    def _fit_bytes(self, fits: Iterable[Fit], width: int) -> int:
        n_rows = max((len(fit.rows) for fit in fits), default=1)
        return min(4 * n_rows * width, 2**28) + 24 * min(n_rows, width) ** 2 + 4 * n_rows * self.options.pca

    def each_layer(
        self, function: Callable[[int], R], layers: Sequence[int], pairs: Sequence[Pair]
    ) -> list[R]:
        """Layers side by side, unless memory or a short list makes it better to spread each one's own work."""
        fits, width = fits_of(pairs), self.examples.selection.width
        rows = self.examples.stored_rows(self._needed(pairs)) if self._reads_tokens else self._needed(pairs)
        size = min(4 * len(rows) * width, self.execution.tuning.states_bytes) + self._fit_bytes(fits, width)
        most = _MEMORY_BYTES // size if len(layers) >= min(self.execution.threads, len(fits)) else 1
        return self.execution.map(function, layers, most)

    def each_fit(
        self, function: Callable[[Fit, list[Target]], Iterable[R]], features: Features, jobs: Iterable[Job]
    ) -> dict[Job, R]:
        """`function` gives a result for each of a fit's targets. Large fits go first, so threads end together."""
        by_fit = grouped(sorted(jobs, key=lambda job: -len(job[0].rows)), lambda job: job[0])
        size = self._fit_bytes(by_fit, 1 if isinstance(features, TokenProbabilities) else features.width)

        def run(fit: Fit) -> list[tuple[Job, R]]:
            return list(zip(by_fit[fit], function(fit, [target for _, target in by_fit[fit]]), strict=True))

        most = (_MEMORY_BYTES - self.execution.tuning.states_bytes // 2) // size
        return dict(item for items in self.execution.map(run, list(by_fit), most) for item in items)

    def _erased(self, features: Features, fit: Fit) -> Erased | None:
        if (concept := self.splitter.concept(fit.train)) is None:
            return None
        rows = self.splitter.eraser_rows(fit)
        return Erased(features, rows, concept.bases(rows), self.execution.tuning)

    def together(self) -> Together | None:
        """None unless its probes are logistic or ridge ones of a binary target, on states as they are."""
        options = self.options
        is_plain = (options.features, self.examples.target.kind) == ("states", "binary") and not options.erase
        if self.family.squared is None or not is_plain:
            return None
        return Together(self.splitter, options, self.family.squared, self.execution)

    def _basis(self, features: Features, rows: Array) -> Reduction:
        def settled(reduction: Reduction) -> Reduction:
            _ = reduction.axes
            reduction.scaled.release()
            return reduction

        rotate = not self.family.ignores_rotation
        return TrainingSet(features, rows, self.options, self.execution, rotate=rotate).reduced(settled)

    def _training_rows(self, fit: Fit, target: Target) -> descent.TrainingRows:
        labels, weights = target.take(fit.rows), self.splitter.costs(fit, target, self.options.balanced)
        stopping = self.splitter.stopping_rows(fit.rows, labels.values)
        return descent.TrainingRows(fit.rows, labels.values, weights, stopping)

    def _train_networks(self, network: Any, features: Features, jobs: Iterable[Job]) -> Trained:
        """Those of a slice share their passes over it, unless each fit has its own eraser."""
        trained = {}
        for sharing in grouped(jobs, lambda job: job[0] if self.options.erase else job[0].train).values():
            fit, rows = sharing[0][0], [self._training_rows(*job) for job in sharing]
            erased = self._erased(features, fit)
            trainer = descent.Trainer(
                network, erased or features, fit.train.rows, self.options, self.execution
            )
            for job, probe in zip(sharing, trainer.train(rows), strict=True):
                trained[job] = [erased.on_raw(probe) if erased else probe]
                if job[1] is self.examples.target and not probe.converged:
                    self.converged = False
            self.execution.advance(len(sharing))
        return trained

    def train(self, features: Features, jobs: Mapping[Job, Sequence[Any]], bases: Bases) -> Trained:
        """A probe for each job at each of its values of C. For a number, one may be `cv`.

        That needs no folds, as the decomposition that fits a ridge also gives its errors on each group left out.
        """
        if self.family.network:
            return self._train_networks(self.family.network, features, jobs)
        together = self.together()
        trained = together.train(features, jobs) if together else {}

        def probes(fit: Fit, targets: list[Target]) -> Iterator[list[Probe]]:
            data = TrainingSet(
                self._erased(features, fit) or features,
                fit.rows,
                self.options,
                self.execution,
                row_weights=self.splitter.weights(fit),
                rotate=not self.family.ignores_rotation,
                basis=bases.get(fit.basis),
            )
            wanted = []
            for target in targets:
                values, Cs = target.take(fit.rows), jobs[fit, target]
                if "cv" in Cs:
                    Cs = [data.best_ridge(values, self.splitter.left_out_units(fit), _RIDGE_CHOICES)]
                wanted += [(values, C) for C in Cs]
            fitted = iter(self.family.train_all(data, wanted))
            for target in targets:
                yield [next(fitted) for _ in jobs[fit, target]]
                self.execution.advance(len(jobs[fit, target]) == 1)

        return trained | self.each_fit(probes, features, [job for job in jobs if job not in trained])

    def inner_scores(
        self, features: Features, jobs: Collection[Job], train: Callable[[list[Job]], Trained]
    ) -> dict[Job, Array]:
        """(probes, training rows) for each job, cross-fitted on its own rows. Jobs share their inner fits."""
        inner = [
            (fit, target) for outer, target in jobs for fit in fits_of([self.splitter.inner_pair(outer)])
        ]
        trained = train(list(dict.fromkeys(inner)))

        if isinstance(features, HiddenStates) and all(map(is_line, chain(*trained.values()))):
            return self._inner_line_scores(features, grouped(jobs, lambda job: job[0]), trained)

        def cross_fitted(outer: Fit, targets: list[Target]) -> list[Array]:
            def scores(fit: Fit, rows: Array) -> Array:
                probes = [probe for target in targets for probe in trained[fit, target]]
                return score(features, rows, probes, self.execution.tuning)

            return np.split(self.splitter.inner_pair(outer).gathered(scores).swapaxes(0, 1), len(targets))

        return self.each_fit(cross_fitted, features, jobs)

    def _inner_line_scores(
        self, features: Features, by_fit: Mapping[Fit, list[Job]], trained: Trained
    ) -> dict[Job, Array]:
        """The same, with one matrix product for all the probes that score a fold."""
        scores: dict[Job, Array] = {}
        by_fold: dict[tuple[object, int], list[tuple[Fit, Array, Array, list[Job]]]] = {}
        for outer, jobs in by_fit.items():
            pair = self.splitter.inner_pair(outer)
            for fold, fit in pair.fits.items():
                places = np.flatnonzero(pair.folds == fold)
                by_fold.setdefault((outer.train, fold), []).append((fit, places, pair.rows[places], jobs))
            scores |= {job: np.empty((len(trained[fit, job[1]]), len(pair.rows))) for job in jobs}

        def run(parts: list[tuple[Fit, Array, Array, list[Job]]]) -> None:
            rows = np.flatnonzero(np.bincount(np.concatenate([part[2] for part in parts])))
            probes = [
                probe for fit, *_, jobs in parts for _, target in jobs for probe in trained[fit, target]
            ]
            table, start = score_lines(features, rows, probes, self.execution.tuning), 0
            for _, places, scored, jobs in parts:
                columns = np.searchsorted(rows, scored)
                for job in jobs:
                    scores[job][:, places] = table[start : (start := start + len(scores[job])), columns]

        self.execution.map(run, list(by_fold.values()), most=4)
        return scores

    def validation_score(self, job: Job, scores: Array) -> float:
        """What a choice inside the folds maximises."""
        inner, target = self.splitter.inner_pair(job[0]), job[1]
        metric, labels = HEADLINE[target.kind], target.values[inner.rows]
        within = metric.of(scores, labels, inner.folds)
        return round(metric.of(scores, labels) if np.isnan(within) else within, 12)

    def choose_C(
        self, features: Features, jobs: Sequence[Job], Cs: Sequence[float], bases: Bases
    ) -> Iterator[tuple[Job, float, Array]]:
        """Each job with the first of the Cs that does best on its own rows, and the inner scores at that C."""
        numbers = {target: number for number, target in enumerate(dict.fromkeys(job[1] for job in jobs))}
        size = _LABELLINGS if self.examples.target.kind == "binary" else 1
        # In batches, for memory's sake. Only fits on one subset of the rows have inner fits in common.
        for batch in grouped(jobs, lambda job: (job[0].subset, numbers[job[1]] // size)).values():
            paths = self.inner_scores(
                features, batch, lambda inner: self.train(features, dict.fromkeys(inner, Cs), bases)
            )
            for job, path in paths.items():
                best = int(np.argmax([self.validation_score(job, scores) for scores in path]))
                yield job, Cs[best], path[best].copy()

    def fit_jobs(self, features: Features, jobs: Sequence[Job]) -> Trained:
        """One probe for each job, with the query's C."""
        datasets = {fit.basis for fit, _ in jobs if fit.basis and self.family.uses_pca}
        bases = {basis: self._basis(features, self.examples.rows_of(basis)) for basis in datasets}
        Cs = dict.fromkeys(jobs, (self.options.C,))
        if self.splitter.folds_choose_C:
            Cs = {job: (C,) for job, C, _ in self.choose_C(features, jobs, C_CHOICES, bases)}
        return self.train(features, Cs, bases)

    def fit(self, features: Features, pairs: Sequence[Pair]) -> dict[Fit, Probe]:
        """Each distinct fit once, whatever the number of test slices. In a study, once for all of its queries."""
        fits, target, kept = fits_of(pairs), self.examples.target, self.execution.fitted
        if kept is None:
            trained = self.fit_jobs(features, [(fit, target) for fit in fits])
            return {fit: trained[fit, target][0] for fit in fits}
        keys = {fit: self._key(features, fit) for fit in fits}
        missing = [(fit, target) for fit in fits if keys[fit] not in kept]
        self.execution.advance(len(fits) - len(missing))
        kept.update({keys[fit]: probe for (fit, _), (probe,) in self.fit_jobs(features, missing).items()})
        return {fit: kept[keys[fit]] for fit in fits}

    def _key(self, features: Features, fit: Fit) -> str:
        """All that decides a probe in the papers' studies, which are binary and neither pool nor erase."""
        options, examples = self.options, self.examples
        columns = [
            np.searchsorted(examples.rows_of(fit.train.datasets), fit.rows),
            examples.target.values[fit.rows],
            *([self.splitter.folds(fit.train)[fit.rows]] if options.C == "cv" else []),
        ]
        return digest(
            [getattr(options, name) for name in ("probe", "C", "balanced", "pca", "center", "features")],
            options.seed if self.family.uses_seed else None,
            list(features.layers),
            [
                [(d.states_id, d.metadata_id) for d in datasets]
                for datasets in (fit.train.datasets, fit.basis)
            ],
            hashlib.sha256(np.concatenate(columns).tobytes()).hexdigest(),
        )

    def scores(self, features: Features, pair: Pair, *probes: Probes) -> Array:
        """(sets of probes, test rows). Each row is scored by the probe that was fitted without its fold."""
        scores = np.empty((len(probes), len(pair.rows), *score_shape(self.examples.target)))
        step = max(256, len(pair.rows) if features.is_held else _SCORED_VALUES // features.width)

        def run(start: int) -> None:
            # Neighbouring rows are taken together, so that states that are not held are read only once.
            rows, folds = pair.rows[start : start + step], pair.folds[start : start + step]
            near = features if features.is_held else Features(features.take(rows))
            for fold in np.unique(folds).tolist():
                places, of_fold = (
                    np.flatnonzero(folds == fold),
                    [fitted[pair.fits[fold]] for fitted in probes],
                )
                scores[:, start + places] = score(
                    near, rows[places] if near is features else places, of_fold, self.execution.tuning
                ).swapaxes(0, 1)

        self.execution.map(run, range(0, len(pair.rows), step), most=4)
        return scores

    def ranked_layers(
        self,
        pairs: Sequence[Pair],
        layers: Sequence[int],
        inner_scores: Callable[[Features], Mapping[Job, Array]],
    ) -> dict[Job, list[int]]:
        """For each job of `inner_scores`, the layers from best to worst on that job's own rows."""

        def at_layer(layer: int) -> dict[Job, float]:
            of_jobs = inner_scores(self.features([layer], pairs))
            return {job: self.validation_score(job, scores) for job, (scores,) in of_jobs.items()}

        table = self.each_layer(at_layer, layers, pairs)
        return {
            job: [layers[index] for index in np.argsort([-row[job] for row in table], kind="stable")]
            for job in table[0]
        }

    def run(
        self,
        pairs: Sequence[Pair],
        layers: Mapping[Fit, Sequence[int]],
        test_layer: int | None = None,
        fit: Callable[[Features, Sequence[Pair]], Probes] | None = None,
    ) -> tuple[list[Array], dict[Fit, Probe]]:
        """Each pair's scores, and the probes. Each fit has its own `layers`, side by side."""
        shape = score_shape(self.examples.target)
        scores, probes = [np.empty((len(pair.rows), *shape)) for pair in pairs], dict[Fit, Probe]()
        self.execution.expect(len(fits_of(pairs)))
        for chosen, fits in grouped(fits_of(pairs), lambda fit: tuple(layers[fit])).items():
            parts = [pair.only(fits) for pair in pairs]
            used = [part for part in parts if part.fits]
            features = self.features(chosen, used)
            probes |= (fit or self.fit)(features, used)
            if test_layer is not None and (test_layer,) != chosen:
                features = self.features([test_layer], used, test_only=True)
            for pair, part, of_pair in zip(pairs, parts, scores, strict=True):
                of_pair[np.isin(pair.folds, list(part.fits))] = self.scores(features, part, probes)[0]
        return scores, probes
