"""A query's slices, ready to be fitted and evaluated."""

from collections.abc import Sequence
from typing import Any

from analyses.data.examples import Examples, SliceKey
from analyses.data.splits import Fit, Pair, Splitter
from analyses.evaluation.diagnostics import cell_cautions
from analyses.evaluation.engine import Engine, Probes, fits_of
from analyses.evaluation.evaluator import Evaluator
from analyses.results import AucResult, Cell, EvaluateResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, warning_fields
from featurestore.query import EvaluateQuery, described


class Experiment:
    """It has an evaluator for each of the query's `slice_pairs`. Most have one, which is `evaluator`, of `pair`.

    `more` are further slices that the query reads.
    """

    def __init__(
        self, snapshot: Snapshot, query: Any, execution: Execution, more: Sequence[SliceKey] = ()
    ) -> None:
        keys = [((train, query.train_where), (test, query.test_where)) for train, test in query.slice_pairs()]
        wanted = [key for two in keys for key in two]
        self.examples = Examples.of(snapshot, query, [*wanted, *more], query.model, execution)
        self.query, self.execution = query.settled(self.examples.target.kind), execution
        self.splitter = Splitter(self.examples, query)
        self.engine = Engine(self.splitter, execution)
        self.evaluators = [
            Evaluator(
                self.splitter, self.splitter.pair(self.examples.slices[train], self.examples.slices[test])
            )
            for train, test in dict.fromkeys(keys)
        ]
        self.evaluator, self.pair = self.evaluators[0], self.evaluators[0].pair

    def at(self, layers: Sequence[int], pairs: Sequence[Pair] = ()) -> dict[Fit, Sequence[int]]:
        """The same layers for every fit, as `Engine.run` takes them."""
        return dict.fromkeys(fits_of([*self.evaluator.pairs, *pairs]), self.examples.layers(layers))

    def cautions(self, cells: Sequence[Cell] = ()) -> list[Caution]:
        cautions = self.engine.cautions(evaluator.pair for evaluator in self.evaluators)
        for evaluator in self.evaluators:
            names = evaluator.pair.train.name, evaluator.pair.test.name
            cautions += evaluator.cautions() + cell_cautions([c for c in cells if (c.train, c.test) == names])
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
        cell = self.evaluator.cell(scores, layer, test_layer)
        return (EvaluateResult if isinstance(self.query, EvaluateQuery) else AucResult)(
            **dict(cell),
            **self.result_fields([cell], cautions),
            scores=self.evaluator.table(self.evaluator.pooled(scores[0])),
            folds=self.splitter.fold_map(self.pair),
            **more,
        )

    def chosen_C(self, probes: Probes) -> list[float | None] | None:
        return [probes[fit].C for fit in self.pair.fits.values()] if self.query.C == "cv" else None
