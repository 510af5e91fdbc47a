"""The probe questions, on a local store or on a server."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import featurestore
from analyses.operations import OPERATIONS
from analyses.results import AucResult, CompareResult, ControlsResult, MatrixResult, SweepResult
from analyses.work import Work
from featurestore import query
from featurestore.clusters import dask_client
from featurestore.errors import FeatureStoreWarning, InputError
from featurestore.options import takes
from featurestore.store import Store


def emit(messages: Iterable[str], stacklevel: int = 3) -> None:
    for message in messages:
        warnings.warn(message, FeatureStoreWarning, stacklevel=stacklevel)


def ask(
    name: str,
    store: Any,
    options: dict[str, Any],
    workers: int | None = None,
    scheduler: str | None = None,
    work: Work | None = None,
) -> Any:
    """An operation's result, with its warnings only listed. `store` may be open, or a location."""
    operation = OPERATIONS[name]
    question = operation.query.of(options)
    store = store if hasattr(store, "select") else featurestore.open(store)
    if not isinstance(store, Store):
        if workers or scheduler or not isinstance(getattr(question, "probe", ""), str):
            raise InputError(
                "A server runs neither your classifier nor your cluster. Open the store's folder or s3://…."
            )
        asked = question.model_dump(exclude_defaults=True)
        if "scores" in operation.query.model_fields:
            asked["scores"] = True
        answer = store._ask(name, asked)
        return operation.result.model_validate({**answer, "query": question.model_dump()})
    if (workers is not None and workers < 1) or (workers and scheduler):
        raise InputError("Give workers, a number from 1, or the address of a scheduler, and not both.")
    with ExitStack() as stack:
        work = work or Work()
        if workers or scheduler:
            work.client = stack.enter_context(dask_client(scheduler, [{}] * (workers or 0)))
        return operation.run(store._snapshot(), question, work)


def _warned(result: Any) -> Any:
    emit(result.warnings, stacklevel=4)
    return result


@takes(query.AucQuery)
def auc(store: Any, **options: Any) -> AucResult:
    """How well a probe trained on one slice ranks another, with a 95% interval."""
    return _warned(ask("auc", store, options))


@takes(query.SweepQuery)
def sweep(
    store: Any, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> SweepResult:
    """The AUC at each layer, for each train slice on each test slice.

    `workers` starts a local Dask cluster for the layers, and `scheduler` joins one.
    """
    return _warned(ask("sweep", store, options, workers, scheduler))


@takes(query.MatrixQuery)
def matrix(
    store: Any, *, workers: int | None = None, scheduler: str | None = None, **options: Any
) -> MatrixResult:
    """Train layer × test layer for one pair of slices, or train slice × test slice at one layer.

    `workers` starts a local Dask cluster for the layers, and `scheduler` joins one.
    """
    return _warned(ask("matrix", store, options, workers, scheduler))


@takes(query.EnsembleQuery)
def ensemble(store: Any, **options: Any) -> AucResult:
    """One AUC from several layers: concatenated, the top ones concatenated, or their scores averaged."""
    return _warned(ask("ensemble", store, options))


@takes(query.CompareQuery)
def compare(store: Any, **options: Any) -> CompareResult:
    """The first AUC minus the second, with an interval that is paired where test rows or groups are shared."""
    return _warned(ask("compare", store, options))


@takes(query.ControlsQuery)
def controls(store: Any, **options: Any) -> ControlsResult:
    """A probe beside shuffled labels, random directions, a text-only baseline and the model's confidence."""
    return _warned(ask("controls", store, options))
