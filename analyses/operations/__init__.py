"""The probe questions by name, for the server and the client."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name

from analyses import results
from analyses.operations.recording import answered
from analyses.utils.execution import Execution
from featurestore import query
from featurestore.catalog.snapshot import Snapshot
from featurestore.options import Options


@dataclass(frozen=True)
class Operation:
    """`function` is `module:name` in this folder, and is imported when it first runs."""

    name: str
    function: str
    query: type[Options]
    result: type[results.Result]

    def run(self, snapshot: Snapshot, question: Options, execution: Execution) -> results.Result:
        function = resolve_name(f"{__name__}.{self.function}")
        with execution:
            return answered(self.name, self.query, snapshot, function(snapshot, question, execution))


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("auc", "evaluate:evaluate", query.AucQuery, results.AucResult),
        Operation("evaluate", "evaluate:evaluate", query.EvaluateQuery, results.EvaluateResult),
        Operation("sweep", "grid:sweep", query.SweepQuery, results.SweepResult),
        Operation("matrix", "grid:matrix", query.MatrixQuery, results.MatrixResult),
        Operation("ensemble", "evaluate:ensemble", query.EnsembleQuery, results.AucResult),
        Operation("compare", "compare:compare", query.CompareQuery, results.CompareResult),
        Operation("controls", "controls:controls", query.ControlsQuery, results.ControlsResult),
        Operation("project", "project:project", query.ProjectQuery, results.ProjectResult),
        Operation("audit", "audit:audit", query.AuditQuery, results.AuditResult),
    )
}
