"""The probe questions, on a local store or on a server."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from analyses.operations import OPERATIONS
from analyses.results import (
    AucResult,
    AuditResult,
    CompareResult,
    ControlsResult,
    EvaluateResult,
    MatrixResult,
    ProjectResult,
    SweepResult,
)
from analyses.utils.execution import Execution
from featurestore import query
from featurestore.errors import InputError, emit
from featurestore.opening import StoreLike, open_repository, opened
from featurestore.options import takes
from featurestore.store import Store
from featurestore.utils.clusters import dask_client


def ask(
    name: str,
    store: StoreLike,
    options: dict[str, Any],
    workers: int | None = None,
    scheduler: str | None = None,
    execution: Execution | None = None,
) -> Any:
    """An operation's result, with its warnings only listed. `store` may be open, or a location."""
    operation = OPERATIONS[name]
    question = operation.query.of(options)
    store = opened(store)
    if not isinstance(store, Store):
        if workers or scheduler or not isinstance(getattr(question, "probe", None), str | None):
            raise InputError(
                "A server runs neither your classifier nor your cluster. Open the store's folder or s3://…."
            )
        asked = question.model_dump(exclude_defaults=True)
        if isinstance(question, query.AnyTarget) and question.sets_C:
            asked["C"] = question.C
        if "scores" in operation.query.model_fields:
            asked["scores"] = True
        answer = store.run_job(name, asked)
        if isinstance(question, query.AnyTarget):
            question = question.settled(answer["query"].get("task", "binary"))
        return operation.result.model_validate({**answer, "query": question.model_dump()})
    if (workers is not None and workers < 1) or (workers and scheduler):
        raise InputError("Give workers, a number from 1, or the address of a scheduler, and not both.")
    with ExitStack() as stack:
        execution = execution or Execution()
        if workers or scheduler:
            execution.client = stack.enter_context(dask_client(scheduler, [{}] * (workers or 0)))
        return operation.run(open_repository(store).snapshot(), question, execution)


def _warned(result: Any) -> Any:
    emit(result.warnings, stacklevel=4)
    return result


@takes(query.AucQuery)
def auc(store: StoreLike, **options: Any) -> AucResult:
    """How well a probe trained on one slice ranks another, with a 95% interval."""
    return _warned(ask("auc", store, options))


@takes(query.EvaluateQuery)
def evaluate(store: StoreLike, **options: Any) -> EvaluateResult:
    """How well a probe predicts two classes, many, or numbers: its AUC, accuracy or R², with a 95% interval."""
    return _warned(ask("evaluate", store, options))


@takes(query.SweepQuery)
def sweep(
    store: StoreLike, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> SweepResult:
    """The AUC, accuracy or R² at each layer, for each train slice on each test slice.

    `workers` starts a local Dask cluster for the layers, and `scheduler` joins one.
    """
    return _warned(ask("sweep", store, options, workers, scheduler))


@takes(query.MatrixQuery)
def matrix(
    store: StoreLike, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> MatrixResult:
    """Train layer × test layer for one pair of slices, or train slice × test slice at one layer.

    `workers` starts a local Dask cluster for the layers, and `scheduler` joins one.
    """
    return _warned(ask("matrix", store, options, workers, scheduler))


@takes(query.EnsembleQuery)
def ensemble(store: StoreLike, **options: Any) -> AucResult:
    """One AUC from several layers: concatenated, the top ones concatenated, or their scores averaged."""
    return _warned(ask("ensemble", store, options))


@takes(query.CompareQuery)
def compare(store: StoreLike, **options: Any) -> CompareResult:
    """The first figure minus the second, with an interval that is paired where test rows or groups are shared."""
    return _warned(ask("compare", store, options))


@takes(query.ControlsQuery)
def controls(store: StoreLike, **options: Any) -> ControlsResult:
    """A probe beside shuffled labels, random directions, a text-only baseline and the model's confidence."""
    return _warned(ask("controls", store, options))


@takes(query.AuditQuery)
def audit(store: StoreLike, **options: Any) -> AuditResult:
    """Whether a probe knows anything that cheaper signals do not. `study(store, "audit")` makes a report of it."""
    return _warned(ask("audit", store, options))


@takes(query.ProjectQuery)
def project(store: StoreLike, **options: Any) -> ProjectResult:
    """A slice's states in two dimensions, by principal components or along a saved probe."""
    return _warned(ask("project", store, options))
