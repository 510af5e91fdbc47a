"""`matrix`: train layer × test layer, or train slice × test slice."""

from __future__ import annotations

from analyses.evaluation.grid import Grid
from analyses.results import Cell, MatrixResult
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import warning_fields
from featurestore.query import MatrixQuery, described


def matrix(snapshot: Snapshot, question: MatrixQuery, execution: Execution) -> MatrixResult:
    names = [(train, test) for train in question.train for test in question.test or question.train]
    grid = Grid(snapshot, question, names, question.model, execution)
    if question.layer is not None:
        execution.expect(len(grid.fits))
        (cells,) = grid.each("cells", grid.examples.layers([question.layer]))
        on_diagonal = [cell.train == cell.test for cell in cells]
    else:
        layers = grid.examples.layers(question.layers)[:: question.stride]
        execution.expect(len(layers) * (len(grid.fits) + 1))
        columns = grid.each("column", layers, dict(zip(layers, grid.each("probes", layers), strict=True)))
        cells = [cell for row in zip(*columns, strict=True) for cell in row]
        on_diagonal = [cell.layer == cell.test_layer for cell in cells]

    def best(side: bool) -> Cell | None:
        own = [cell for cell, where in zip(cells, on_diagonal, strict=True) if where == side]
        return max(own, key=lambda cell: cell.value, default=None)

    return MatrixResult(
        query=described(grid.splitter.options),
        datasets=grid.examples.provenance(),
        **warning_fields(grid.cautions(cells)),
        cells=cells,
        over=question.over,
        best_diagonal=best(True),
        best_off_diagonal=best(False),
    )
