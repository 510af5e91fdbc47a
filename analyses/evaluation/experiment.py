"""A query's slices, ready to be fitted and evaluated."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from analyses.data.cautions import split_cautions
from analyses.data.examples import Examples, SliceKey
from analyses.data.splits import Fit, Pair
from analyses.evaluation.diagnostics import POOLING_GAP, cell_cautions
from analyses.evaluation.engine import Engine, Probes, fits_of
from analyses.evaluation.evaluator import Evaluator, score_table
from analyses.evaluation.refit import HalvingSplitter
from analyses.results import AucResult, Cell, EvaluateResult, Roc
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, warning_fields
from featurestore.query import EvaluateQuery, described


class Experiment:
    """It has an evaluator for each of the query's `slice_pairs`. Most have one, which is `evaluator`, of `pair`.

    `more` are further slices that the query reads. `tested` are the examples that any evaluator scores, and `rows`
    those with the train slices' too.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        query: Any,
        execution: Execution,
        more: Sequence[SliceKey] = (),
        for_differences: bool = False,
    ) -> None:
        keys = [((train, query.train_where), (test, query.test_where)) for train, test in query.slice_pairs()]
        wanted = [key for two in keys for key in two]
        self.examples = Examples.of(snapshot, query, [*wanted, *more], query.model, execution)
        self.query, self.execution = query.settled(self.examples.target.kind), execution
        self.splitter = HalvingSplitter(self.examples, query)
        self.splitter.for_differences = for_differences
        self.engine = Engine(self.splitter, execution)
        evaluators = [
            Evaluator(
                self.splitter, self.splitter.pair(self.examples.slices[train], self.examples.slices[test])
            )
            for train, test in dict.fromkeys(keys)
        ]
        for evaluator in evaluators:
            evaluator.require_variation()
        self._set(evaluators)

    def narrowed(self, evaluator: Evaluator) -> Self:
        """With this evaluator alone, which may be of any pair of its examples."""
        other = copy.copy(self)
        other._set([evaluator])  # noqa: SLF001
        return other

    def _set(self, evaluators: list[Evaluator]) -> None:
        self.evaluators, self.evaluator, self.pair = evaluators, evaluators[0], evaluators[0].pair
        self.tested = np.unique(np.concatenate([one.pair.rows for one in self.evaluators]))
        self.rows = np.union1d(self.tested, np.concatenate([one.pair.train.rows for one in self.evaluators]))

    @property
    def pairs(self) -> list[Pair]:
        """Of all evaluators, with their refits."""
        return [pair for evaluator in self.evaluators for pair in evaluator.pairs]

    def at(self, layers: Sequence[int]) -> dict[Fit, Sequence[int]]:
        """The same layers for every fit, as `Engine.run` takes them."""
        return dict.fromkeys(fits_of(self.pairs), self.examples.layers(layers))

    def best_layers(self, candidates: Sequence[int] | None, count: int) -> dict[Fit, Sequence[int]]:
        """For each fit, the `count` layers at which the query's probe does best on that fit's own rows."""
        engine, layers = self.engine, sorted(self.examples.candidate_layers(candidates))
        jobs = [(fit, self.examples.target) for fit in fits_of(self.pairs)]
        inner = [self.splitter.inner_pair(fit) for fit, _ in jobs]
        self.execution.expect(len(layers) * len(fits_of(inner)))
        ranked = engine.ranked_layers(
            inner,
            layers,
            lambda features: engine.inner_scores(features, jobs, partial(engine.fit_jobs, features)),
        )
        return {fit: sorted(best[:count]) for (fit, _), best in ranked.items()}

    def cautions(self, cells: Sequence[Cell] = ()) -> list[Caution]:
        cautions = [
            *self.engine.cautions(),
            *split_cautions(self.splitter, [one.pair for one in self.evaluators]),
        ]
        for evaluator in self.evaluators:
            names = evaluator.pair.train.name, evaluator.pair.test.name
            cautions += [
                *evaluator.cautions(),
                *cell_cautions([c for c in cells if (c.train, c.test) == names]),
            ]
        return cautions

    def result_fields(self, cells: Sequence[Cell], cautions: Sequence[Caution] = ()) -> dict[str, Any]:
        """Those that every result has."""
        warnings = warning_fields([*self.cautions(cells), *cautions])
        return {"query": described(self.query), "datasets": self.examples.provenance(), **warnings}

    def result(
        self,
        scores: Sequence[Array],
        layer: int | None,
        cautions: Sequence[Caution] = (),
        test_layer: int | None = None,
        **more: Any,
    ) -> AucResult:
        """`scores` are of the evaluator's pairs."""
        evaluator = self.evaluator
        cell, sample = evaluator.cell(scores, layer, test_layer), evaluator.sample(scores[0])
        if cell.auc_pooled is not None and cell.value - cell.auc_pooled > POOLING_GAP:
            # The curve of the raw scores would not have the AUC as its area.
            more["roc"] = Roc.of(sample.standardised().scores, sample.labels)
        return (EvaluateResult if isinstance(self.query, EvaluateQuery) else AucResult)(
            **dict(cell),
            **self.result_fields([cell], cautions),
            scores=score_table(
                self.examples, evaluator.rows, evaluator.target, sample.scores, evaluator.folds
            ),
            folds=self.splitter.fold_map(self.pair),
            **more,
        )

    def chosen_C(self, probes: Probes) -> list[float | None] | None:
        return [probes[fit].C for fit in self.pair.fits.values()] if self.query.C == "cv" else None
