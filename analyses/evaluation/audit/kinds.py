"""An AUC within each kind of row, and with whole kinds held out."""

from collections.abc import Mapping, Sequence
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
        values = ["(none)" if value is None else str(value) for value in examples.values(by)]
        self._names, self._of = np.unique(np.array(values, dtype=object), return_inverse=True)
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
                pair = experiment.splitter.pair(*sides, test_varies=False)
                for fit in pair.fits.values():
                    experiment.splitter.inner_pair(fit)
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

    def _auc(
        self, rows: Array, labels: Array, probes: Array, scores: Sequence[Array], refits: bool
    ) -> Detector | None:
        """Over the pairs of rows that have the same number in `probes`. None if there is no such pair."""
        query, groups = self._experiment.query, self._experiment.examples.groups[rows]
        if not len(rows):
            return None
        whole, *halves = (metrics.Sample(one, labels, groups, folds=probes) for one in scores)
        estimate = metrics.estimate(
            [_AUC], whole, query.bootstrap, query.seed, halves if refits else None
        ).get("auc")
        return estimate and Detector.of(estimate)

    def result_fields(
        self, detectors: Mapping[str, Sequence[Array]], held_out: Sequence[Array]
    ) -> dict[str, Any]:
        """From each detector's scores on the evaluator's pairs, and the probe's on `pairs`."""
        evaluator, query = self._experiment.evaluator, self._experiment.query
        rows, labels, kinds = evaluator.rows, evaluator.labels, self._of[evaluator.rows]
        pooled = {
            name: np.array([evaluator.pooled(one) for one in scores]) for name, scores in detectors.items()
        }
        folds = evaluator.sample(detectors["probe"][0]).fold_numbers
        # Each held-out row's example, label, probe and score.
        columns = [
            (one.rows, one.labels, one.folds + (query.folds + 1) * i) for i, one in enumerate(self._held)
        ]
        held_rows, held_labels, probes = np.hstack([np.empty((3, 0), dtype=int), *map(np.array, columns)])
        probes = np.zeros_like(probes) if query.auc_method == "pooled" else probes
        held_scores = np.concatenate([[], *map(Evaluator.pooled, self._held, held_out)])

        def summary(kind: int) -> dict[str, Any]:
            here, apart = kinds == kind, self._of[held_rows] == kind
            aucs = {
                name: self._auc(rows[here], labels[here], folds[here], list(pooled[name][:, here]), True)
                for name in ("probe", "text", "confidence")
                if name in pooled
            }
            probe = aucs.pop("probe") or Detector()
            aucs = {
                "held_out": self._auc(
                    held_rows[apart], held_labels[apart], probes[apart], [held_scores[apart]], False
                ),
                **aucs,
            }
            counts = {"kind": self._names[kind], "n": int(here.sum()), "n_positive": int(labels[here].sum())}
            return (
                counts | probe.model_dump() | {f"auc_{name}": one and one.auc for name, one in aucs.items()}
            )

        return {
            "kinds": [summary(kind) for kind in self._present[:_MOST_LISTED]],
            "within_kinds": self._auc(rows, labels, kinds * query.folds + folds, list(pooled["probe"]), True),
            "kinds_held_out": self._auc(held_rows, held_labels, probes, [held_scores], False),
        }
