"""An AUC within each kind of row, and with whole kinds held out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from analyses.data.examples import Slice
from analyses.data.splits import Pair
from analyses.evaluation import refit
from analyses.evaluation.bootstrap import Statistic, estimates
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC, Sample, estimate
from analyses.results import Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode, listing

_MOST_HELD_OUT_FITS = 10
_MOST_LISTED = 50


class Kinds:
    """The values of `by`. `pairs` hold them out: one at a time, or where there are many, a tenth at a time."""

    def __init__(self, experiment: Experiment, by: str) -> None:
        self._experiment, examples, whole = experiment, experiment.examples, experiment.pair.train
        values = ["(none)" if value is None else str(value) for value in examples.values(by)]
        self._names, self._of = np.unique(np.array(values, dtype=object), return_inverse=True)
        sizes = np.bincount(self._of[whole.rows])
        self._present = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        if len(self._present) < 2:
            raise InputError(
                f"by: {by!r} has one value in all of {whole.name!r}. Choose a column that varies."
            )
        self.pairs: list[Pair] = []
        self._left_out: list[str] = []
        for first in range(min(len(self._present), _MOST_HELD_OUT_FITS)):
            held = self._present[first::_MOST_HELD_OUT_FITS]
            is_held = np.isin(self._of[whole.rows], held)
            sides = (
                Slice(whole.name, whole.datasets, whole.rows[own], whole.rows[:0])
                for own in (~is_held, is_held)
            )
            try:
                pair = experiment.splitter.pair(*sides, test_varies=False)
                for fit in pair.fits.values():
                    experiment.splitter.inner_pair(fit)
                self.pairs.append(pair)
            except InputError:
                self._left_out += self._names[held].tolist()

    def cautions(self) -> list[Caution]:
        message = (
            f"These kinds could not be held out, as the others leave too few groups of one label or repeat their "
            f"texts: {listing(self._left_out)}."
        )
        return [Caution(WarningCode.METRIC_LEFT_OUT, message)] if self._left_out else []

    def _mixed(self, rows: Array, labels: Array) -> dict[int, Array]:
        """For each kind that has both labels among the rows, its places among them."""
        kinds = self._of[rows]
        places = {int(kind): np.flatnonzero(kinds == kind) for kind in self._present}
        return {kind: own for kind, own in places.items() if len(np.unique(labels[own])) > 1}

    def _over_test_rows(self, rows: Array, labels: Array, scores: Array) -> Estimate | None:
        examples, question = self._experiment.examples, self._experiment.question
        if len(np.unique(labels)) < 2:
            return None
        sample = Sample(scores, labels, examples.groups[rows])
        return estimate([AUC], sample, question.bootstrap, question.seed)[AUC.name]

    def within(self, scores: Sequence[Array]) -> Estimate | None:
        """Over pairs of rows of one kind, from the scores of the whole's probes and then of the halves'."""
        evaluator = self._experiment.evaluator
        if not (mixed := self._mixed(evaluator.rows, evaluator.labels)):
            return None
        labels, resamples = evaluator.labels, evaluator.resamples

        def statistic(own: Array, units: Array) -> Statistic:
            def weighted(counts: Array) -> Array:
                wins = pairs = np.zeros(counts.shape[1])
                for at in mixed.values():
                    sizes = [counts[units[at[labels[at] == y]]].sum(axis=0, dtype=np.float64) for y in (0, 1)]
                    auc = np.nan_to_num(AUC.weighted(Sample(own[at], labels[at], units[at]))(counts))
                    wins, pairs = wins + auc * sizes[0] * sizes[1], pairs + sizes[0] * sizes[1]
                return wins / pairs

            return weighted

        once = np.zeros(len(labels), dtype=np.intp), np.ones((1, 1), dtype=np.int16)
        scores = list(map(evaluator.pooled, scores))
        refits = [statistic(own, once[0])(once[1])[0] for own in scores[1:]]
        return refit.widened(estimates({"": statistic(scores[0], resamples.units[0])}, resamples)[""], refits)

    def held_out(self, scores: Sequence[Array]) -> tuple[Array, Array, Array]:
        """What `pairs` count, as examples, with its labels and scores."""
        each = [Evaluator(self._experiment.splitter, pair, must_vary=False) for pair in self.pairs]
        rows = np.concatenate([[], *(own.rows for own in each)]).astype(int)
        labels = np.concatenate([[], *(own.labels for own in each)]).astype(int)
        return rows, labels, np.concatenate([[], *map(Evaluator.pooled, each, scores)])

    def overall(self, scores: Sequence[Array]) -> Estimate | None:
        """From the scores of `pairs`."""
        return self._over_test_rows(*self.held_out(scores))

    def table(
        self, detectors: Mapping[str, Sequence[Array]], held_out: Sequence[Array]
    ) -> list[dict[str, Any]]:
        """The largest kinds. A kind with one label has no AUC."""
        evaluator = self._experiment.evaluator
        rows, labels = evaluator.rows, evaluator.labels
        detectors = {name: list(map(evaluator.pooled, own)) for name, own in detectors.items()}
        held_rows, held_labels, held_scores = self.held_out(held_out)
        found = []
        for kind in self._present[:_MOST_LISTED]:
            own, held = self._of[rows] == kind, self._of[held_rows] == kind
            line: dict[str, Any] = {
                "kind": self._names[kind],
                "n": int(own.sum()),
                "n_positive": int(labels[own].sum()),
            }
            whole, *halves = (scores[own] for scores in detectors["probe"])
            probe = self._over_test_rows(rows[own], labels[own], whole)
            within = probe and refit.widened(probe, [AUC.of(half, labels[own]) for half in halves])
            apart = self._over_test_rows(held_rows[held], held_labels[held], held_scores[held])
            line |= {"auc": probe and probe.value, "ci_low": within and within.ci_low}
            line |= {"ci_high": within and within.ci_high, "auc_held_out": apart and apart.value}
            for name in ("text", "confidence"):
                if name in detectors:
                    line[f"auc_{name}"] = probe and AUC.of(detectors[name][0][own], labels[own])
            found.append(line)
        return found
