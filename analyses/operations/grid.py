"""`sweep` and `matrix`: many cells, with each layer read once and each probe fitted once."""

from collections.abc import Sequence
from typing import Any

from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.probes.probe import Probe
from analyses.results import Cell, MatrixResult, SweepResult
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, WarningCode, warning_fields
from featurestore.query import MatrixQuery, SweepQuery, described
from featurestore.storage.commits import Commit
from featurestore.storage.objects import connect
from featurestore.utils.clusters import gathered, shared
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers


class Grid(Experiment):
    """An experiment whose layers are worked on here or on a Dask cluster."""

    def __init__(self, snapshot: Snapshot, query: SweepQuery | MatrixQuery, execution: Execution) -> None:
        super().__init__(snapshot, query, execution)
        self._recipe = (snapshot.storage.url, snapshot.commit, query)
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
        features = self.engine.features([test_layer], self.pairs, test_only=True)
        fitted = [dict(zip(self.fits, of_layer, strict=True)) for of_layer in probes.values()]
        by_layer = zip(*(self.engine.scores(features, pair, *fitted) for pair in self.pairs), strict=True)
        self.execution.advance()
        return [
            self.evaluator.cell(scores, layer, test_layer)
            for layer, scores in zip(probes, by_layer, strict=True)
        ]

    def each(self, method: str, layers: Sequence[int], *more: Any) -> list[Any]:
        client = self.execution.client
        if client is None:
            return self.engine.each_layer(
                lambda layer: getattr(self, method)(layer, *more), layers, self.pairs
            )
        arguments = shared(client, (*self._recipe, more))
        futures = [client.submit(_on_worker, arguments, method, layer, pure=False) for layer in layers]
        answers, converged = zip(*gathered(client, futures), strict=True)
        self.engine.converged &= all(converged)
        return list(answers)

    def cautions(self, cells: Sequence[Cell] = ()) -> list[Caution]:
        cautions = super().cautions(cells)
        absent = {layer for item in self.examples.datasets for layer in item.layers} - set(
            self.examples.layers()
        )
        if absent and self.query.layers is None and len({cell.layer for cell in cells}) > 1:
            message = (
                f"Layers {format_layers(sorted(absent))} are left out, as not all of the datasets hold them."
            )
            cautions.append(Caution(WarningCode.LAYERS_LEFT_OUT, message))
        return cautions


_on_this_worker: dict[str, Grid] = {}


def _on_worker(arguments: tuple[str, Commit, Any, tuple[Any, ...]], method: str, layer: int) -> Any:
    location, commit, query, more = arguments
    key = digest(location, commit.checksum, described(query), query.sets_C)
    with Execution(threads=1) as execution:
        if (grid := _on_this_worker.get(key)) is None or not isinstance(query.probe, str):
            _on_this_worker.clear()
            grid = _on_this_worker[key] = Grid(Snapshot(connect(location), commit), query, execution)
        return getattr(grid, method)(layer, *more), grid.engine.converged


def sweep(snapshot: Snapshot, query: SweepQuery, execution: Execution) -> SweepResult:
    models = dict.fromkeys(query.model or [None])  # type: ignore[list-item]
    grids = [Grid(snapshot, query.model_copy(update={"model": model}), execution) for model in models]
    execution.expect(sum(len(grid.examples.layers(query.layers)) * len(grid.fits) for grid in grids))
    cells, cautions = [], []
    for grid in grids:
        of_model = [cell for row in grid.each("cells", grid.examples.layers(query.layers)) for cell in row]
        prefix = f"{grid.examples.model}: " if len(grids) > 1 else ""
        cells += of_model
        cautions += [Caution(code, prefix + message) for code, message in grid.cautions(of_model)]
    return SweepResult(
        query=described(query.settled(cells[0].task)),
        datasets=[item for grid in grids for item in grid.examples.provenance()],
        **warning_fields(cautions),
        cells=cells,
    )


def matrix(snapshot: Snapshot, query: MatrixQuery, execution: Execution) -> MatrixResult:
    grid = Grid(snapshot, query, execution)
    if query.layer is not None:
        execution.expect(len(grid.fits))
        (cells,) = grid.each("cells", grid.examples.layers([query.layer]))
        diagonal = [cell for cell in cells if cell.train == cell.test]
    else:
        layers = grid.examples.layers(query.layers)[:: query.stride]
        execution.expect(len(layers) * (len(grid.fits) + 1))
        columns = grid.each("column", layers, dict(zip(layers, grid.each("probes", layers), strict=True)))
        cells = [cell for row in zip(*columns, strict=True) for cell in row]
        diagonal = [cell for cell in cells if cell.layer == cell.test_layer]
    others = [cell for cell in cells if cell not in diagonal]
    return MatrixResult(
        **grid.result_fields(cells),
        cells=cells,
        over=query.over,
        best_diagonal=max(diagonal, key=lambda cell: cell.value, default=None),
        best_off_diagonal=max(others, key=lambda cell: cell.value, default=None),
    )
