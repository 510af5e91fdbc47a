"""The probe queries by name, for the server and the client."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter

from analyses import results
from analyses.operations.recording import answered
from analyses.utils.execution import Execution
from featurestore import query as queries
from featurestore.catalog.snapshot import Snapshot
from featurestore.options import Options


@cache
def _adapter(kind: Any) -> TypeAdapter[results.Result]:
    return TypeAdapter(kind)


@dataclass(frozen=True)
class Operation:
    """`function` is `module:name` in this folder, and is imported when it first runs."""

    name: str
    function: str
    query: type[Options]
    result: Any  # a subclass of Result, or a union of them

    def read(self, answer: bytes | str | Mapping[str, Any]) -> results.Result:
        """From a result's JSON, or its plain data."""
        adapter = _adapter(self.result)
        return (
            adapter.validate_python(answer) if isinstance(answer, Mapping) else adapter.validate_json(answer)
        )

    def run(self, snapshot: Snapshot, query: Options, execution: Execution) -> results.Result:
        function = resolve_name(f"{__name__}.{self.function}")
        with execution:
            return answered(self.name, self.query, snapshot, function(snapshot, query, execution))


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("auc", "evaluate:evaluate", queries.AucQuery, results.AucResult),
        Operation("evaluate", "evaluate:evaluate", queries.EvaluateQuery, results.EvaluateResult),
        Operation("sweep", "grid:sweep", queries.SweepQuery, results.SweepResult),
        Operation("matrix", "grid:matrix", queries.MatrixQuery, results.MatrixResult),
        Operation("ensemble", "evaluate:ensemble", queries.EnsembleQuery, results.AucResult),
        Operation("compare", "compare:compare", queries.CompareQuery, results.CompareResult),
        Operation("controls", "controls:controls", queries.ControlsQuery, results.ControlsResult),
        Operation("project", "project:project", queries.ProjectQuery, results.ProjectResult),
        Operation("apply", "apply:apply_named", queries.NamedApplyQuery, results.ApplyResult),
        Operation("audit", "audit:audit", queries.AuditQuery, results.AuditResult | results.TransferResult),
    )
}
