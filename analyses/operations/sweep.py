"""`sweep`: the AUC, accuracy or R² at each layer."""

from __future__ import annotations

from analyses.evaluation.grid import Grid
from analyses.results import SweepResult
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, warning_fields
from featurestore.query import SweepQuery, described


def sweep(snapshot: Snapshot, question: SweepQuery, execution: Execution) -> SweepResult:
    names = [(train, test) for train in question.train for test in question.test or [train]]
    models: list[str | None] = [*dict.fromkeys(question.model or ())] or [None]
    grids = [Grid(snapshot, question, names, model, execution) for model in models]
    layers = [grid.examples.layers(question.layers) for grid in grids]
    execution.expect(sum(len(own) * len(grid.fits) for grid, own in zip(grids, layers, strict=True)))
    cells, cautions = [], []
    for grid, own in zip(grids, layers, strict=True):
        found = [cell for row in grid.each("cells", own) for cell in row]
        prefix = f"{grid.examples.model}: " if len(grids) > 1 else ""
        cells += found
        cautions += [Caution(code, prefix + message) for code, message in grid.cautions(found)]
    datasets = [item for grid in grids for item in grid.examples.provenance()]
    asked = described(grids[0].splitter.options)
    return SweepResult(query=asked, datasets=datasets, **warning_fields(cautions), cells=cells)
