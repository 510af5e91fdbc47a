"""`sweep` and `matrix`: many AUCs, with each layer read once and each probe fitted once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from analyses.design import Design
from analyses.engine import Engine, fits_of
from analyses.fitting import Probe
from analyses.judging import Judge, cell_warnings
from analyses.results import Cell, MatrixResult, SweepResult
from analyses.scene import Scene
from analyses.single import described
from analyses.work import Work
from featurestore.disk.commits import Commit
from featurestore.disk.storage import connect
from featurestore.query import MatrixQuery, SweepQuery
from featurestore.snapshot import Snapshot
from featurestore.util import digest, format_layers

Names = list[tuple[str, str]]


class _Grid:
    """Pairs of slices, whose layers are worked on here or on a Dask cluster."""

    def __init__(
        self, snapshot: Snapshot, question: Any, names: Names, model: str | None, work: Work
    ) -> None:
        self._question = question
        self._recipe = (snapshot.storage.url, snapshot.commit, question, names, model)
        keys = [
            ((train, question.train_where), (test, question.test_where))
            for train, test in dict.fromkeys(names)
        ]
        self.scene = Scene(snapshot, question, [key for pair in keys for key in pair], model, work)
        self.design = Design(self.scene, question)
        self.engine, self.work = Engine(self.design, work), work
        self.pairs = [self.design.pair(*(self.scene.slices[key] for key in pair)) for pair in keys]
        self.judges = [Judge(self.design, pair) for pair in self.pairs]
        self.fits = fits_of(self.pairs)

    def cells(self, layer: int) -> list[Cell]:
        states = self.engine.states([layer], self.pairs)
        probes = self.engine.fit(states, self.pairs)
        return [
            judge.cell(judge.pooled(self.engine.scores(states, judge.pair, probes)[0]), layer)
            for judge in self.judges
        ]

    def probes(self, layer: int) -> list[Probe]:
        return list(self.engine.fit(self.engine.states([layer], self.pairs), self.pairs).values())

    def column(self, test_layer: int, probes: dict[int, list[Probe]]) -> list[Cell]:
        (judge,) = self.judges
        states = self.engine.states([test_layer], self.pairs, test_only=True)
        fitted = [dict(zip(self.fits, own, strict=True)) for own in probes.values()]
        scores = self.engine.scores(states, judge.pair, *fitted)
        self.work.advance()
        return [
            judge.cell(judge.pooled(own), layer, test_layer)
            for layer, own in zip(probes, scores, strict=True)
        ]

    def each(self, method: str, layers: Sequence[int], *more: Any) -> list[Any]:
        client = self.work.client
        if client is None:
            return self.engine.each_layer(
                lambda layer: getattr(self, method)(layer, *more), layers, self.pairs
            )
        parcel = _Parcel(self._recipe, more)
        return list(client.gather([client.submit(_on_worker, parcel, method, x, pure=False) for x in layers]))

    def warnings(self, cells: Sequence[Cell]) -> list[str]:
        own = [warning for judge in self.judges for warning in judge.warnings()]
        stored = {layer for dataset in self.scene.datasets for layer in dataset.layers}
        if (
            self._question.layers is None
            and len({cell.layer for cell in cells}) > 1
            and (absent := stored - set(self.scene.layers()))
        ):
            own.append(
                f"Layers {format_layers(sorted(absent))} are left out, as not all of the datasets hold them."
            )
        return list(dict.fromkeys(self.design.warnings(self.pairs) + own + cell_warnings(cells)))


class _Parcel:
    """Arguments that Dask passes on unopened."""

    def __init__(self, recipe: tuple[str, Commit, Any, Names, str | None], more: tuple[Any, ...]) -> None:
        self.recipe, self.more = recipe, more


_on_this_worker: dict[str, _Grid] = {}


def _on_worker(parcel: _Parcel, method: str, layer: int) -> Any:
    location, commit, question, names, model = parcel.recipe
    key = digest(location, commit.checksum, described(question), names, model)
    with Work(threads=1) as work:
        if (grid := _on_this_worker.get(key)) is None or not isinstance(question.probe, str):
            grid = _Grid(Snapshot(connect(location), commit), question, names, model, work)
            _on_this_worker.clear()
            _on_this_worker[key] = grid
        return getattr(grid, method)(layer, *parcel.more)


def sweep(snapshot: Snapshot, question: SweepQuery, work: Work) -> SweepResult:
    names = [(train, test) for train in question.train for test in question.test or [train]]
    models: list[str | None] = [*dict.fromkeys(question.model or ())] or [None]
    grids = [_Grid(snapshot, question, names, model, work) for model in models]
    layers = [grid.scene.layers(question.layers) for grid in grids]
    work.expect(sum(len(own) * len(grid.fits) for grid, own in zip(grids, layers, strict=True)))
    cells, warnings = [], []
    for grid, own in zip(grids, layers, strict=True):
        found = [cell for row in grid.each("cells", own) for cell in row]
        prefix = f"{grid.scene.model}: " if len(grids) > 1 else ""
        cells += found
        warnings += [prefix + warning for warning in grid.warnings(found)]
    datasets = [item for grid in grids for item in grid.scene.provenance()]
    return SweepResult(query=described(question), datasets=datasets, warnings=warnings, cells=cells)


def matrix(snapshot: Snapshot, question: MatrixQuery, work: Work) -> MatrixResult:
    names = [(train, test) for train in question.train for test in question.test or question.train]
    grid = _Grid(snapshot, question, names, question.model, work)
    if question.layer is not None:
        work.expect(len(grid.fits))
        (cells,) = grid.each("cells", grid.scene.layers([question.layer]))
        on_diagonal = [cell.train == cell.test for cell in cells]
    else:
        layers = grid.scene.layers(question.layers)[:: question.stride]
        work.expect(len(layers) * (len(grid.fits) + 1))
        columns = grid.each("column", layers, dict(zip(layers, grid.each("probes", layers), strict=True)))
        cells = [cell for row in zip(*columns, strict=True) for cell in row]
        on_diagonal = [cell.layer == cell.test_layer for cell in cells]

    def best(side: bool) -> Cell | None:
        own = [cell for cell, where in zip(cells, on_diagonal, strict=True) if where == side]
        return max(own, key=lambda cell: cell.auc, default=None)

    return MatrixResult(
        query=described(question),
        datasets=grid.scene.provenance(),
        warnings=grid.warnings(cells),
        cells=cells,
        over=question.over,
        best_diagonal=best(True),
        best_off_diagonal=best(False),
    )
