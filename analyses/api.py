"""The probe queries, on a local store or on a server."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from analyses.operations import OPERATIONS
from analyses.operations.recording import answered, probe_read
from analyses.results import (
    AucResult,
    AuditResult,
    CompareResult,
    ControlsResult,
    EvaluateResult,
    MatrixResult,
    ProjectResult,
    SweepResult,
    TransferResult,
)
from analyses.results.saved_probes import ApplyResult
from analyses.saving import saving
from analyses.utils.execution import Execution
from featurestore import query as queries
from featurestore.errors import InputError, emit
from featurestore.opening import StoreLike, open_local, opened
from featurestore.options import takes
from featurestore.probes.saved_probe import SavedProbe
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
    query = operation.query.of(options)
    store = opened(store)
    if not isinstance(store, Store):
        if workers or scheduler or not isinstance(getattr(query, "probe", None), str | None):
            raise InputError(
                "A server runs neither your classifier nor your cluster. Open the store's folder or s3://…."
            )
        asked = query.model_dump(exclude_defaults=True)
        if isinstance(query, queries.AnyTarget) and query.sets_C:
            asked["C"] = query.C
        if isinstance(query, queries.AuditQuery):  # whose default depends on the other options
            asked["probe"] = query.probe
        if "scores" in operation.query.model_fields:
            asked["scores"] = True
        answer = store.run_job(name, asked)
        if isinstance(query, queries.AnyTarget):
            query = query.settled(answer["query"].get("task", "binary"))
        return operation.read({**answer, "query": query.model_dump()})
    if (workers is not None and workers < 1) or (workers and scheduler):
        raise InputError("Give workers, a number from 1, or the address of a scheduler, and not both.")
    with ExitStack() as stack:
        execution = execution or Execution()
        if workers or scheduler:
            execution.client = stack.enter_context(dask_client(scheduler, [{}] * (workers or 0)))
        return operation.run(store.snapshot(), query, execution)


def _warned(result: Any) -> Any:
    emit(result.warnings, stacklevel=4)
    return result


@takes(queries.AucQuery)
def auc(store: StoreLike, **options: Any) -> AucResult:
    """How well a probe trained on one slice ranks another. It is `evaluate` for a binary target.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The `auc` with its 95% interval, and each test row's score.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("auc", store, options))


@takes(queries.EvaluateQuery)
def evaluate(store: StoreLike, **options: Any) -> EvaluateResult:
    """How well a probe predicts two classes, many, or numbers.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The AUC, accuracy or R² as `value`, with its 95% interval, and each test row's score.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("evaluate", store, options))


@takes(queries.SweepQuery)
def sweep(
    store: StoreLike, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> SweepResult:
    """The AUC, accuracy or R² at each layer, for each train slice on each test slice.

    Args:
        store: A store, or its folder, bucket or server's address.
        workers: Spread the layers over this many local Dask workers.
        scheduler: Spread them over the workers of the Dask scheduler at this address.

    Returns:
        A cell for each layer and pair of slices.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("sweep", store, options, workers, scheduler))


@takes(queries.MatrixQuery)
def matrix(
    store: StoreLike, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> MatrixResult:
    """Train layer × test layer for one pair of slices, or train slice × test slice at one layer.

    Args:
        store: A store, or its folder, bucket or server's address.
        workers: Spread the layers over this many local Dask workers.
        scheduler: Spread them over the workers of the Dask scheduler at this address.

    Returns:
        A cell for each pair of layers or slices.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("matrix", store, options, workers, scheduler))


@takes(queries.EnsembleQuery)
def ensemble(store: StoreLike, **options: Any) -> AucResult:
    """One AUC from several layers: concatenated, the top ones concatenated, or their scores averaged.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The `auc` with its 95% interval, and the layers that each fit used.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("ensemble", store, options))


@takes(queries.CompareQuery)
def compare(store: StoreLike, **options: Any) -> CompareResult:
    """One probe's AUC, accuracy or R² minus another's.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The `difference`, with an interval that is paired where test rows or groups are shared.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("compare", store, options))


@takes(queries.ControlsQuery)
def controls(store: StoreLike, **options: Any) -> ControlsResult:
    """A probe beside shuffled labels, random directions, and baselines that see no states.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The probe's cell, and each control with its p-value or the probe's lead over it.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("controls", store, options))


@takes(queries.AuditQuery)
def audit(
    store: StoreLike, *, save: str | None = None, replace: bool = False, **options: Any
) -> AuditResult | TransferResult:
    """Whether a probe knows anything that cheaper signals do not, or holds on other data.

    `study(store, "audit")` makes a report of it.

    Args:
        store: A store, or its folder, bucket or server's address.
        save: Keep the audited probe under this name. The store must not be a server.
        replace: Replace a probe of that name.

    Returns:
        The `verdict` and each detector's AUC; or with `test` or `hold_out`, the table `transfers`. Both have a
        `summary` in words.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(saving(store, save, replace, options, partial(ask, "audit", store)))


@takes(queries.ProjectQuery)
def project(store: StoreLike, **options: Any) -> ProjectResult:
    """A slice's states in two dimensions, by principal components or along a saved probe.

    Args:
        store: A store, or its folder, bucket or server's address.

    Returns:
        The `points`, with a row for each example and layer.

    Raises:
        NotFoundError: If the store has no such slice, layer or model.
        InputError: If an option is invalid, or the rows cannot answer the query.
    """
    return _warned(ask("project", store, options))


@takes(queries.ApplyQuery)
def apply_probe(store: StoreLike, probe: str | SavedProbe, **options: Any) -> ApplyResult:
    """Score a stored slice with a saved probe.

    Args:
        store: A store, or its folder, bucket or server's address.
        probe: The name of a probe in the store. With a local store, also a probe itself.

    Returns:
        Every row's score, metrics of the labelled rows that the probe has not seen, and whether the rows differ from
        those that set its threshold.

    Raises:
        InputError: If the rows are of another model, lack a column that the probe needs, or have opposite labels.
    """
    query = queries.ApplyQuery.of(options)
    if not isinstance(probe, SavedProbe):
        return _warned(ask("apply", store, {**options, "probe": probe}))
    from analyses.operations.apply import apply  # which is slow to import

    snapshot = open_local(store).snapshot()
    with Execution() as execution:
        result = apply(snapshot, probe, query, execution)
    return _warned(answered("apply", type(query), snapshot, result, probe_read(snapshot, probe, probe)))
