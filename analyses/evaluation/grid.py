"""Many figures for `sweep` and `matrix`, with each layer read once and each probe fitted once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from analyses.data.examples import Examples
from analyses.data.splits import Splitter
from analyses.evaluation.diagnostics import cell_cautions
from analyses.evaluation.engine import Engine, fits_of
from analyses.evaluation.evaluator import Evaluator
from analyses.probes.fitted import Probe
from analyses.results import Cell
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, WarningCode
from featurestore.query import MatrixQuery, SweepQuery, described
from featurestore.storage.commits import Commit
from featurestore.storage.objects import connect
from featurestore.utils.clusters import gathered, shared
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers

Names = list[tuple[str, str]]
Recipe = tuple[str, Commit, SweepQuery | MatrixQuery, Names, str | None]  # what a worker makes its Grid from


class Grid:
    """Pairs of slices, whose layers are worked on here or on a Dask cluster."""

    def __init__(
        self,
        snapshot: Snapshot,
        question: SweepQuery | MatrixQuery,
        names: Names,
        model: str | None,
        execution: Execution,
    ) -> None:
        self._question = question
        self._recipe = (snapshot.storage.url, snapshot.commit, question, names, model)
        keys = [
            ((train, question.train_where), (test, question.test_where))
            for train, test in dict.fromkeys(names)
        ]
        self.examples = Examples.of(
            snapshot, question, [key for pair in keys for key in pair], model, execution
        )
        self.splitter = Splitter(self.examples, question)
        self.engine, self.execution = Engine(self.splitter, execution), execution
        asked = [self.splitter.pair(*(self.examples.slices[key] for key in pair)) for pair in keys]
        self.evaluators = [Evaluator(self.splitter, pair) for pair in asked]
        self.pairs = [pair for evaluator in self.evaluators for pair in evaluator.pairs]
        self.fits = fits_of(self.pairs)

    def cells(self, layer: int) -> list[Cell]:
        features = self.engine.features([layer], self.pairs)
        probes = self.engine.fit(features, self.pairs)
        return [
            evaluator.cell([self.engine.scores(features, pair, probes)[0] for pair in evaluator.pairs], layer)
            for evaluator in self.evaluators
        ]

    def probes(self, layer: int) -> list[Probe]:
        return list(self.engine.fit(self.engine.features([layer], self.pairs), self.pairs).values())

    def column(self, test_layer: int, probes: dict[int, list[Probe]]) -> list[Cell]:
        (evaluator,) = self.evaluators
        features = self.engine.features([test_layer], self.pairs, test_only=True)
        fitted = [dict(zip(self.fits, own, strict=True)) for own in probes.values()]
        scores = zip(*(self.engine.scores(features, pair, *fitted) for pair in self.pairs), strict=True)
        self.execution.advance()
        return [evaluator.cell(own, layer, test_layer) for layer, own in zip(probes, scores, strict=True)]

    def each(self, method: str, layers: Sequence[int], *more: Any) -> list[Any]:
        client = self.execution.client
        if client is None:
            return self.engine.each_layer(
                lambda layer: getattr(self, method)(layer, *more), layers, self.pairs
            )
        arguments = shared(client, (self._recipe, more))
        futures = [client.submit(_on_worker, arguments, method, layer, pure=False) for layer in layers]
        answers, converged = zip(*gathered(client, futures), strict=True)
        self.engine.converged &= all(converged)
        return list(answers)

    def cautions(self, cells: Sequence[Cell]) -> list[Caution]:
        own = [caution for evaluator in self.evaluators for caution in evaluator.cautions()]
        stored = {layer for dataset in self.examples.datasets for layer in dataset.layers}
        if (
            self._question.layers is None
            and len({cell.layer for cell in cells}) > 1
            and (absent := stored - set(self.examples.layers()))
        ):
            message = (
                f"Layers {format_layers(sorted(absent))} are left out, as not all of the datasets hold them."
            )
            own.append(Caution(WarningCode.LAYERS_LEFT_OUT, message))
        return (
            self.engine.cautions(evaluator.pair for evaluator in self.evaluators) + own + cell_cautions(cells)
        )


_on_this_worker: dict[str, Grid] = {}


def _on_worker(arguments: tuple[Recipe, tuple[Any, ...]], method: str, layer: int) -> Any:
    (location, commit, question, names, model), more = arguments
    key = digest(location, commit.checksum, described(question), question.sets_C, names, model)
    with Execution(threads=1) as execution:
        if (grid := _on_this_worker.get(key)) is None or not isinstance(question.probe, str):
            grid = Grid(Snapshot(connect(location), commit), question, names, model, execution)
            _on_this_worker.clear()
            _on_this_worker[key] = grid
        return getattr(grid, method)(layer, *more), grid.engine.converged
