"""The probe questions by name, for the server and the client."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from analyses import results
from analyses.work import Work
from featurestore import query
from featurestore.options import Options
from featurestore.snapshot import Snapshot


@dataclass(frozen=True)
class Operation:
    query: type[Options]
    result: type[results.Result]
    _where: str

    def run(self, snapshot: Snapshot, question: Any, work: Work) -> Any:
        module, _, name = self._where.partition(":")
        function: Callable[..., Any] = getattr(import_module(f"analyses.{module}"), name)
        with work:
            return function(snapshot, question, work)


OPERATIONS = {
    "auc": Operation(query.AucQuery, results.AucResult, "single:auc"),
    "sweep": Operation(query.SweepQuery, results.SweepResult, "grids:sweep"),
    "matrix": Operation(query.MatrixQuery, results.MatrixResult, "grids:matrix"),
    "ensemble": Operation(query.EnsembleQuery, results.AucResult, "ensembles:ensemble"),
    "compare": Operation(query.CompareQuery, results.CompareResult, "comparing:compare"),
    "controls": Operation(query.ControlsQuery, results.ControlsResult, "baselines:controls"),
}
