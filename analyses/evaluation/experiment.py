"""One train slice and one test slice, ready to be fitted and evaluated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from analyses.data.examples import Examples, SliceKey
from analyses.data.splits import Fit, Pair, Splitter
from analyses.evaluation.diagnostics import cell_cautions
from analyses.evaluation.engine import Engine, Probes, fits_of
from analyses.evaluation.evaluator import Evaluator
from analyses.results import AucResult, EvaluateResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, warning_fields
from featurestore.query import EvaluateQuery, PairQuestion, described


class Experiment:
    """`more` are further slices that the question reads."""

    def __init__(
        self, snapshot: Snapshot, question: PairQuestion, execution: Execution, more: Sequence[SliceKey] = ()
    ) -> None:
        wanted = [
            (question.train, question.train_where),
            (question.test or question.train, question.test_where),
        ]
        self.examples = Examples.of(snapshot, question, [*wanted, *more], question.model, execution)
        self.question = question.settled(self.examples.target.kind)
        self.splitter = Splitter(self.examples, question)
        self.engine = Engine(self.splitter, execution)
        self.pair = self.splitter.pair(*(self.examples.slices[key] for key in wanted))
        self.evaluator = Evaluator(self.splitter, self.pair)

    def at(self, layers: Sequence[int], pairs: Sequence[Pair] = ()) -> dict[Fit, Sequence[int]]:
        """The same layers for every fit, as `Engine.run` takes them."""
        return dict.fromkeys(fits_of([*self.evaluator.pairs, *pairs]), self.examples.layers(layers))

    def cautions(self) -> list[Caution]:
        return self.engine.cautions([self.pair]) + self.evaluator.cautions()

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
        return (EvaluateResult if isinstance(self.question, EvaluateQuery) else AucResult)(
            **dict(cell),
            query=described(self.question),
            datasets=self.examples.provenance(),
            **warning_fields([*self.cautions(), *cell_cautions([cell]), *cautions]),
            scores=self.evaluator.table(self.evaluator.pooled(scores[0])),
            folds=self.splitter.fold_map(self.pair),
            **more,
        )

    def chosen_C(self, probes: Probes) -> list[float | None] | None:
        return [probes[fit].C for fit in self.pair.fits.values()] if self.question.C == "cv" else None
