"""An AUC within each kind of row, and with whole kinds held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from analyses.data.examples import Slice
from analyses.evaluation import metrics
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
from analyses.results import Detector
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode, listing

# A kind may have only a few rows in a fold, so each fold weighs as much as it has pairs.
_AUC = metrics.Metric("auc", lambda sample: metrics.auc(sample, by_pairs=True))
_MOST_HELD_OUT_FITS = 10
_MOST_LISTED = 50


class Kinds:
    """The values of `by`. `pairs` hold them out: one at a time, or where there are many, a tenth at a time."""

    def __init__(self, experiment: Experiment, by: str) -> None:
        self._experiment, examples, whole = experiment, experiment.examples, experiment.pair.train
        self._names, self._of = np.unique(examples.kinds(by), return_inverse=True)
        sizes = np.bincount(self._of[whole.rows])
        self._present = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        if len(self._present) < 2:
            raise InputError(
                f"by: {by!r} has one value in all of {whole.name!r}. Choose a column that varies."
            )
        self._held: list[Evaluator] = []
        self._left_out: list[str] = []
        for first in range(min(len(self._present), _MOST_HELD_OUT_FITS)):
            held = self._present[first::_MOST_HELD_OUT_FITS]
            is_held = np.isin(self._of[whole.rows], held)
            sides = (
                Slice(whole.name, whole.datasets, whole.rows[side], whole.unlabelled)
                for side in (~is_held, is_held)
            )
            try:
                pair = experiment.splitter.nestable(experiment.splitter.pair(*sides, test_varies=False))
                self._held.append(Evaluator(experiment.splitter, pair))
            except InputError:
                self._left_out += self._names[held].tolist()
        self.pairs = [evaluator.pair for evaluator in self._held]

    def cautions(self) -> list[Caution]:
        message = (
            f"These kinds could not be held out, as the others leave too few groups of one label or repeat their "
            f"rows: {listing(self._left_out)}."
        )
        return [Caution(WarningCode.METRIC_LEFT_OUT, message)] if self._left_out else []

    def _auc(self, sample: metrics.Sample, kept: Any, halves: Sequence[Array] | None) -> Detector | None:
        """Of the `kept` rows, over pairs that have the same fold. None if there is no such pair."""
        query, folds = self._experiment.query, sample.fold_numbers[kept]
        if not len(folds):
            return None
        whole = metrics.Sample(sample.scores[kept], sample.labels[kept], sample.units[kept], folds=folds)
        refits = None if halves is None else [replace(whole, scores=scores[kept]) for scores in halves]
        estimates = metrics.estimate([_AUC], whole, query.bootstrap, query.seed, refits)
        return Detector.of(estimates["auc"]) if estimates else None

    def _held_out(self, scores: Sequence[Array]) -> tuple[metrics.Sample, Array]:
        """All held-out rows as one sample, in which each probe has a fold of its own, and each row's kind."""
        query = self._experiment.query
        parts = [
            np.array([one.pooled(of_rows), one.rows, one.labels, one.folds + (query.folds + 1) * number])
            for number, (one, of_rows) in enumerate(zip(self._held, scores, strict=True))
        ]
        table = np.hstack([np.empty((4, 0)), *parts])
        rows, labels, folds = table[1:].astype(np.int64)
        groups, compared = (
            self._experiment.examples.groups[rows],
            None if query.auc_method == "pooled" else folds,
        )
        return metrics.Sample(table[0], labels, groups, folds=compared), self._of[rows]

    def result_fields(
        self, detectors: Mapping[str, Sequence[Array]], held_out: Sequence[Array]
    ) -> dict[str, Any]:
        """From each detector's scores on the evaluator's pairs, and the probe's on `pairs`."""
        evaluator, (apart, apart_kinds) = self._experiment.evaluator, self._held_out(held_out)
        kinds, everything = self._of[evaluator.rows], slice(None)
        samples = {name: evaluator.sample(scores[0]) for name, scores in detectors.items()}
        probe, halves = samples["probe"], list(map(evaluator.pooled, detectors["probe"][1:]))

        def summary(kind: int) -> dict[str, Any]:
            here = kinds == kind
            others = {"held_out": self._auc(apart, apart_kinds == kind, None)} | {
                name: self._auc(samples[name], here, None)
                for name in ("text", "confidence")
                if name in samples
            }
            return {
                "kind": self._names[kind],
                "n": int(here.sum()),
                "n_positive": int(probe.labels[here].sum()),
                **dict(self._auc(probe, here, halves) or Detector()),
                **{f"auc_{name}": one.auc if one else None for name, one in others.items()},
            }

        within = replace(probe, folds=kinds * self._experiment.query.folds + probe.fold_numbers)
        return {
            "kinds": [summary(kind) for kind in self._present[:_MOST_LISTED]],
            "within_kinds": self._auc(within, everything, halves),
            "kinds_held_out": self._auc(apart, everything, None),
        }
