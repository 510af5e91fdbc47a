"""From a pair's scores to its metrics and intervals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data.concepts import Concept
from analyses.data.examples import Examples
from analyses.data.splits import HELD_OUT, Fit, Pair, Subset
from analyses.data.targets import Target, require_one_value
from analyses.evaluation import refit
from analyses.evaluation.bootstrap import Resamples, Statistic, difference, estimates
from analyses.evaluation.diagnostics import small_sample
from analyses.evaluation.metrics import HEADLINE, Sample, largest_miss
from analyses.results import SCORES, Cell, Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode

# From a fit and some examples to a score for each. It may read the labels of the fit's rows, and of no others.
Scorer = Callable[[Fit, Array], Array]


def _vectors(values: Array, is_known: Array | None = None) -> pa.Array:
    """Plain numbers where there is one column, and else a list for each row."""
    mask = None if is_known is None else ~is_known
    if values.shape[1] == 1:
        return pa.array(values[:, 0], mask=mask)
    offsets = np.arange(len(values) + 1) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel(), mask=None if mask is None else pa.array(mask))


def score_table(examples: Examples, rows: Array, target: Target, scores: Array, folds: Array) -> pa.Table:
    """`target` is of these rows."""
    columns = {name: examples.meta[name].take(rows) for name in ("dataset", "row", "chain_id")}
    columns["group_id"] = examples.group_names.take(examples.groups[rows])
    if target.kind == "binary":
        columns |= {"label": pa.array(target.values, pa.int32(), mask=~target.known), "score": scores}
    elif target.kind == "number":
        columns |= {"label": _vectors(target.values, target.known), "score": _vectors(scores)}
    else:
        names = pa.array(target.names, pa.string())
        columns |= {
            "label": names.take(pa.array(target.values, mask=~target.known)),
            "predicted": names.take(scores.argmax(axis=1)),
            "score": _vectors(scores),
        }
    columns["fold"] = pa.array(folds, pa.int32(), mask=folds == HELD_OUT)
    return pa.table(columns, schema=SCORES if target.kind == "binary" else None)


class Pooling:
    """What a metric counts of some rows: each of them, or with `aggregate` each of their chains.

    `counted` has the place among the rows of each one, or of each chain's last row.
    """

    def __init__(self, examples: Examples, rows: Array, aggregate: str) -> None:
        self._rows, self._how, self.counted = rows, aggregate, np.arange(len(rows))
        if aggregate != "none":
            self._order, self._runs = examples.in_order(rows)
            self.counted = self._order[self._runs.starts + self._runs.sizes - 1]

    def target(self, of_examples: Target, name: str = "") -> Target:
        if self._how == "none":
            return of_examples.take(self._rows)
        ordered = of_examples.take(self._rows[self._order])
        require_one_value(ordered, self._runs, name)
        return ordered.pooled(self._runs)

    def scores(self, of_rows: Array) -> Array:
        if self._how in ("none", "last"):
            return of_rows[self.counted]
        if of_rows.ndim > 1:
            return np.column_stack([self.scores(column) for column in of_rows.T])
        runs, values = self._runs, of_rows[self._order]
        if self._how == "max":
            return runs.max(values)
        # Summed in rising order and from the least, so that chains of the same values tie exactly.
        rising = values[np.lexsort([values, runs.spread(runs.starts)])]
        least = rising[runs.starts]
        return least + runs.sum(rising - runs.spread(least)) / runs.sizes


def _whole_chains(examples: Examples, pair: Pair) -> Pair:
    """With its chains' unlabelled rows. Where labels stop at the first error, pooling without them would show where."""
    folds, unlabelled = np.full(len(examples), np.nan), pair.test.unlabelled
    folds[examples.chains[pair.rows]] = pair.folds
    rows = np.union1d(pair.rows, unlabelled[np.isfinite(folds[examples.chains[unlabelled]])])
    folds = folds[examples.chains[rows]].astype(np.int64)
    folds[np.searchsorted(rows, pair.rows)] = pair.folds
    return replace(pair, rows=rows, folds=folds)


class Evaluator:
    """`rows`, `labels` and `folds` are of what a metric counts: test rows, or with `aggregate` each chain's last.

    Its estimates take a list of scores, with one array for each of `pairs`.
    """

    def __init__(self, splitter: refit.HalvingSplitter, pair: Pair) -> None:
        examples, options = splitter.examples, splitter.options
        self.examples, self.options, self._splitter = examples, options, splitter
        if options.aggregate != "none" and examples.target.kind == "binary":
            pair = _whole_chains(examples, pair)
        self.pair, self.metric = pair, HEADLINE[examples.target.kind]
        self._pooling = Pooling(examples, pair.rows, options.aggregate)
        self.pooled, self.target = self._pooling.scores, self._pooling.target(examples.target, pair.test.name)
        self.rows, self.folds = pair.rows[self._pooling.counted], pair.folds[self._pooling.counted]
        self.labels = self.target.values
        self.units = examples.groups[self.rows] if options.resample == "groups" else self.rows
        self.resamples = Resamples([self.units], options.bootstrap, options.seed)
        # Scores of different probes have different offsets, so an AUC compares only rows of one fold.
        self._compared = self.folds if options.auc_method == "within_folds" else None
        self.refits = options.interval == "refit" and options.bootstrap > 0

    @cached_property
    def has_auc(self) -> bool:
        """Whether any rows that are compared have both labels."""
        return not np.isnan(self.value(np.zeros(len(self.pair.rows))))

    def require_variation(self) -> None:
        name = self.pair.test.name
        if self.options.aggregate != "none":
            remedy = (
                "A chain is positive if any of its rows is. Leave aggregate out, or test on other chains."
            )
            self.target.require_variation(f"Pooled by chain, {name!r}", remedy)
        if self.target.kind == "binary" and not self.has_auc:
            raise InputError(
                f"No fold of {name!r} has both labels, so no probe scores both a positive and a negative. "
                "Lower folds, or choose finer groups."
            )

    @cached_property
    def halves(self) -> list[Subset]:
        """Of the training rows, where the interval needs them."""
        return self._splitter.halves(self.pair) if self.refits else []

    @cached_property
    def pairs(self) -> list[Pair]:
        """The pair, and then the same with its fits on each of the halves."""
        return [self.pair, *(self._splitter.restricted(self.pair, half) for half in self.halves)]

    def scores(self, scorer: Scorer) -> list[Array]:
        return [pair.gathered(scorer) for pair in self.pairs]

    def sample(self, scores: Array, units: Array | None = None) -> Sample:
        """From a score for each of the pair's rows."""
        return Sample(
            self.pooled(scores), self.labels, self.units if units is None else units, folds=self._compared
        )

    def value(self, scores: Array, shuffled: Target | None = None) -> float:
        """The metric of one array, against the true target or another one of all examples."""
        target = self.target if shuffled is None else self._pooling.target(shuffled)
        return self.metric.of(self.pooled(scores), target.values, self._compared)

    def over_pairs(self, statistics: Sequence[Statistic]) -> Statistic:
        """One for each of `pairs`, as one with the interval that the query asks for."""
        return statistics[0].with_refits(statistics[1:]) if self.refits else statistics[0]

    def statistic(self, scores: Sequence[Array], units: Array | None = None) -> Statistic:
        """By default its units are those of `resamples`."""
        units = self.resamples.units[0] if units is None else units
        whole = self.metric.weighted(self.sample(scores[0], units))
        return replace(whole, refits=np.array(list(map(self.value, scores[1:])))) if self.refits else whole

    def estimate(self, scores: Sequence[Array]) -> Estimate:
        return estimates({"": self.statistic(scores)}, self.resamples)[""]

    def difference(self, first: Sequence[Array], second: Sequence[Array], unscored: Array) -> Estimate:
        """Of two detectors' metrics, without the examples that a baseline has no score for. Any probe wins there."""
        pair, kept, is_kept = self.pair, self, ~np.isin(self.pair.rows, unscored)
        if not is_kept.all():
            kept = Evaluator(
                self._splitter, replace(pair, rows=pair.rows[is_kept], folds=pair.folds[is_kept])
            )
            if not kept.has_auc:
                return Estimate(value=self.value(first[0]) - self.value(second[0]))
        is_kept = np.isin(pair.rows, kept.pair.rows)
        one, other = (kept.statistic([scores[is_kept] for scores in side]) for side in (first, second))
        return difference(one, other, kept.resamples)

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
        try:
            return self._tested_concept.left_in(self.pair.rows, scores) if self.options.erase else None
        except InputError:  # the test rows may lack the concept, or it may not vary apart from the target
            return None

    def cell(self, scores: Sequence[Array], layer: int | None, test_layer: int | None = None) -> Cell:
        """It is the same whether or not the query has made more splits for a difference."""
        estimate, pooled = self.estimate(scores[: 1 + 2 * refit.n_splits(self.pair)]), self.pooled(scores[0])
        last, is_binary = self.examples.last_layer, self.target.kind == "binary"
        within = self.metric.of(pooled, self.labels, self.folds) if is_binary else np.nan
        return Cell(
            layer=layer,
            test_layer=layer if test_layer is None else test_layer,
            depth=layer / last if last and layer is not None else None,
            **dict(estimate),
            auc=estimate.value if is_binary else None,
            auc_within_folds=None if np.isnan(within) else within,
            auc_pooled=self.metric.of(pooled, self.labels) if is_binary else None,
            largest_miss=largest_miss(pooled, self.labels) if self.target.kind == "number" else None,
            concept_left=self._concept_left(scores[0]),
            **self._facts,
        )

    def cautions(self) -> Iterator[Caution]:
        has_interval = self.options.bootstrap > 0
        yield from small_sample(self.pair.test.name, self.target, self.units, has_interval, self._compared)
        if self.refits and not self.halves:
            yield Caution(
                WarningCode.TOO_FEW_TO_REFIT,
                f"There is no refit interval, because the training rows of {self.pair.train.name} are too few to be "
                f"fitted in halves: that takes at least {refit.LEAST_GROUPS} groups with each label, and both labels "
                f"in every fold's fit (for classes or numbers, {2 * refit.LEAST_GROUPS} groups in all). "
                "Add rows, or choose finer groups. Where the query has them, raise max_train or use interval=test.",
            )
