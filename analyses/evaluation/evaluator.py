"""From a pair's scores to its metrics and intervals."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data.concepts import Concept
from analyses.data.examples import Examples
from analyses.data.splits import HELD_OUT, Pair, Splitter, Subset
from analyses.data.targets import Target, with_values
from analyses.evaluation import refit
from analyses.evaluation.bootstrap import Resamples, Statistic, difference, estimates
from analyses.evaluation.diagnostics import small_sample
from analyses.evaluation.metrics import HEADLINE, Sample, numbers
from analyses.evaluation.pooling import ChainPooling
from analyses.results import SCORES, Cell, Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError


def _vectors(values: Array, is_known: Array | None = None) -> pa.Array:
    """Plain numbers where there is one column, and else a list for each row."""
    mask = None if is_known is None else ~is_known
    if values.shape[1] == 1:
        return pa.array(values[:, 0], mask=mask)
    offsets = np.arange(len(values) + 1) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel(), mask=None if mask is None else pa.array(mask))


def _outcomes(target: Target, scores: Array) -> dict[str, Any]:
    labels, known = target.values, target.known
    if target.kind == "binary":
        return {"label": pa.array(labels, pa.int32(), mask=~known), "score": scores}
    if target.kind == "number":
        return {"label": _vectors(labels, known), "score": _vectors(scores)}
    names = pa.array(target.names, pa.string())
    true, predicted = names.take(pa.array(labels, mask=~known)), names.take(scores.argmax(axis=1))
    return {"label": true, "predicted": predicted, "score": _vectors(scores)}


def score_table(examples: Examples, rows: Array, target: Target, scores: Array, folds: Array) -> pa.Table:
    """`target` is of these rows."""
    columns = {
        **{name: examples.meta[name].take(rows) for name in ("dataset", "row", "chain_id")},
        "group_id": examples.group_names.take(examples.groups[rows]),
        **_outcomes(target, scores),
        "fold": pa.array(folds, pa.int32(), mask=folds == HELD_OUT),
    }
    return pa.table(columns, schema=SCORES if target.kind == "binary" else None)


def _whole_chains(examples: Examples, pair: Pair) -> Pair:
    """With the unlabelled rows of its chains. Where labels stop at the first error, pooling without them would
    show where that is.
    """
    folds = np.full(len(examples), np.nan)
    folds[examples.chains[pair.rows]] = pair.folds
    rows = np.union1d(
        pair.rows, pair.test.unlabelled[np.isfinite(folds[examples.chains[pair.test.unlabelled]])]
    )
    folds = folds[examples.chains[rows]].astype(np.int64)
    folds[np.searchsorted(rows, pair.rows)] = pair.folds
    return replace(pair, rows=rows, folds=folds)


class Evaluator:
    """`rows`, `labels` and `folds` are of what a metric counts: test rows, or with `aggregate` each chain's last.

    Its estimates take a list of scores, with one array for each of `pairs`.
    """

    def __init__(self, splitter: Splitter, pair: Pair, must_vary: bool = True) -> None:
        self.examples, self.options, self._splitter = splitter.examples, splitter.options, splitter
        self.metric = HEADLINE[self.examples.target.kind]
        if self.options.aggregate != "none" and self.examples.target.kind == "binary":
            pair = _whole_chains(self.examples, pair)
        self.pair = pair
        self._chains = None if self.options.aggregate == "none" else ChainPooling(self.examples, pair.rows)
        counted = self._chains.last if self._chains else slice(None)
        self.rows, self.folds = pair.rows[counted], pair.folds[counted]
        self.labels = self.pooled_labels(self.examples.target.values)
        self.target = with_values(self.examples.target, self.labels)
        # Scores of different probes have different offsets, so an AUC compares only rows of one fold.
        self.compared_folds = self.folds if self.options.auc_method == "within_folds" else None
        self.refits = self.options.interval == "refit" and self.options.bootstrap > 0
        if must_vary:
            self._require_variation()

    def _require_variation(self) -> None:
        name = self.pair.test.name
        if self._chains:
            remedy = (
                "A chain is positive if any of its rows is. Leave aggregate out, or test on other chains."
            )
            self.target.require_variation(f"Pooled by chain, {name!r}", remedy)
        if self.target.kind == "binary" and np.isnan(self.values([np.zeros(len(self.pair.rows))])[0]):
            raise InputError(
                f"No fold of {name!r} has both labels, so no probe scores both a positive and a negative. "
                "Lower folds, or choose finer groups."
            )

    @cached_property
    def halves(self) -> list[Subset]:
        """Of the training rows, where the interval needs them."""
        options = dict(self.options)
        choices = self._splitter.folds_choose_C + (
            options.get("layer") == "cv" or options.get("method") == "top"
        )
        return refit.halves(self._splitter, self.pair, choices) if self.refits else []

    @cached_property
    def pairs(self) -> list[Pair]:
        """The pair, and then the same with its fits on each of the halves."""
        return [self.pair, *(self._splitter.restricted(self.pair, half) for half in self.halves)]

    def pooled_labels(self, labels: Array) -> Array:
        """From a label for each example."""
        of_rows = labels[self.pair.rows]
        if self._chains is None:
            return of_rows
        return self._chains.target(with_values(self.examples.target, of_rows), self.pair.test.name).values

    def pooled(self, scores: Array) -> Array:
        """From a score for each of the pair's rows."""
        return self._chains.pool(scores, self.options.aggregate) if self._chains else scores

    @property
    def units(self) -> Array:
        return self.examples.groups[self.rows] if self.options.resample == "groups" else self.rows

    @cached_property
    def resamples(self) -> Resamples:
        return Resamples([self.units], self.options.bootstrap, self.options.seed)

    def sample(self, scores: Array, units: Array | None = None) -> Sample:
        """From a score for each of the pair's rows. By default its units are those of `resamples`."""
        units = self.resamples.units[0] if units is None else units
        return Sample(self.pooled(scores), self.labels, units, folds=self.compared_folds)

    def values(self, scores: Sequence[Array]) -> Array:
        """The metric of each array."""
        return np.array([self.metric.weighted(self.sample(one)).value for one in scores])

    def shuffled_value(self, scores: Array, target: Target) -> float:
        """The metric against another target of all examples."""
        return self.metric.of(self.pooled(scores), self.pooled_labels(target.values), self.compared_folds)

    def over_pairs(self, statistics: Sequence[Statistic]) -> Statistic:
        """One for each of `pairs`, as one with the interval that the query asks for."""
        return statistics[0].with_refits(statistics[1:]) if self.refits else statistics[0]

    def statistic(self, scores: Sequence[Array], units: Array | None = None) -> Statistic:
        return self.over_pairs([self.metric.weighted(self.sample(one, units)) for one in scores])

    def estimate(self, scores: Sequence[Array]) -> Estimate:
        return estimates({self.metric.name: self.statistic(scores)}, self.resamples)[self.metric.name]

    def difference(self, first: Sequence[Array], second: Sequence[Array]) -> Estimate:
        """Of two detectors' metrics."""
        return difference(self.statistic(first), self.statistic(second), self.resamples)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        pair, concept = self.pair, self._splitter.concept(self.pair.train)
        sides = {"train": self.examples.target.values[pair.train_rows], "test": self.labels}
        counts = {
            f"n_{side}_{name}": int((labels == label).sum()) if self.target.kind == "binary" else None
            for side, labels in sides.items()
            for label, name in enumerate(("negative", "positive"))
        }
        return {
            **counts,
            "task": self.target.kind,
            "metric": self.metric.name,
            "chance": self.metric.chance_for(self.labels),
            "concept_correlation": concept.correlation if concept else None,
            "train": pair.train.name,
            "test": pair.test.name,
            "protocol": pair.protocol,
            "interval": self.options.interval,
            "auc_method": self.options.auc_method,
            "level": "chain" if self.options.scores_chains else "row",
            "model": self.examples.model,
            "n_train": len(pair.train_rows),
            "n_per_fit": max(len(fit.rows) for fit in pair.fits.values()),
            "n_test": len(self.labels),
            "n_train_unlabelled": len(pair.train.unlabelled),
            "n_test_unlabelled": len(pair.test.unlabelled),
            "n_dropped": pair.n_dropped,
        }

    @cached_property
    def _tested_concept(self) -> Concept:
        return Concept(self.examples, str(self.options.erase), self.pair.test, False)

    def _concept_left(self, scores: Array) -> float | None:
        with suppress(
            InputError
        ):  # the test rows may lack the concept, or it may not vary apart from the target
            return self._tested_concept.left_in(self.pair.rows, scores) if self.options.erase else None
        return None

    def cell(self, scores: Sequence[Array], layer: int | None, test_layer: int | None = None) -> Cell:
        estimate, pooled = self.estimate(scores), self.pooled(scores[0])
        last, is_binary = self.examples.last_layer, self.target.kind == "binary"
        within = self.metric.of(pooled, self.labels, self.folds) if is_binary else np.nan
        return Cell(
            layer=layer,
            test_layer=layer if test_layer is None else test_layer,
            depth=layer / last if last and layer is not None else None,
            value=estimate.value,
            auc=estimate.value if is_binary else None,
            ci_low=estimate.ci_low,
            ci_high=estimate.ci_high,
            auc_within_folds=None if np.isnan(within) else within,
            auc_pooled=self.metric.of(pooled, self.labels) if is_binary else None,
            largest_miss=numbers.largest_miss(pooled, self.labels) if self.target.kind == "number" else None,
            concept_left=self._concept_left(scores[0]),
            **self._facts,
        )

    def table(self, pooled: Array) -> pa.Table:
        return score_table(self.examples, self.rows, self.target, pooled, self.folds)

    def cautions(self) -> list[Caution]:
        name, has_interval = self.pair.test.name, self.options.bootstrap > 0
        cautions = small_sample(name, self.target, self.units, has_interval, self.compared_folds)
        return [*cautions, refit.too_few(self.pair)] if self.refits and not self.halves else cautions
