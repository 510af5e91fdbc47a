"""The probe questions by name, for the server and the client."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module

from analyses import results
from analyses.operations.recording import answered
from analyses.utils.execution import Execution
from featurestore import query
from featurestore.catalog.snapshot import Snapshot
from featurestore.options import Options


@dataclass(frozen=True)
class Operation:
    """It is the function `name` of the module `name` in this folder, which is imported when it first runs."""

    name: str
    query: type[Options]
    result: type[results.Result]

    def run(self, snapshot: Snapshot, question: Options, execution: Execution) -> results.Result:
        function = getattr(import_module(f"{__name__}.{self.name}"), self.name)
        with execution:
            return answered(self.name, self.query, snapshot, function(snapshot, question, execution))


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("auc", query.AucQuery, results.AucResult),
        Operation("evaluate", query.EvaluateQuery, results.EvaluateResult),
        Operation("sweep", query.SweepQuery, results.SweepResult),
        Operation("matrix", query.MatrixQuery, results.MatrixResult),
        Operation("ensemble", query.EnsembleQuery, results.AucResult),
        Operation("compare", query.CompareQuery, results.CompareResult),
        Operation("controls", query.ControlsQuery, results.ControlsResult),
        Operation("project", query.ProjectQuery, results.ProjectResult),
        Operation("audit", query.AuditQuery, results.AuditResult),
    )
}
