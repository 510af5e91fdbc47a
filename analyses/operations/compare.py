"""`compare`: the difference of two AUCs, accuracies or R²s."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.evaluation import refit
from analyses.evaluation.bootstrap import Resamples, percentile_interval
from analyses.evaluation.metrics import HEADLINE, Sample
from analyses.operations.auc import Answer, answer
from analyses.results import AucResult, Cell, CompareResult, Estimate
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, warning_fields
from featurestore.query import SAME_QUESTION, CompareQuery, described


def _keys(table: pa.Table, *columns: str) -> list[Hashable]:
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def _codes(keys: Sequence[Sequence[Any]]) -> list[Array]:
    """Numbers for each side's rows, equal where their keys are."""
    numbers = {key: number for number, key in enumerate(sorted({key for own in keys for key in own}))}
    return [np.array([numbers[key] for key in own]) for own in keys]


def _is_shared(units: Sequence[Array]) -> bool:
    return bool(np.isin(units[0], units[1]).any())


def _grouped_as(side: int, tables: Sequence[pa.Table]) -> list[Array]:
    """One side's groups for the rows of both. A row of the other side takes that of the same row, or else of its
    chain, or else keeps a group of its own.
    """
    groups = [[(index, name) for name in table["group_id"].to_pylist()] for index, table in enumerate(tables)]
    for column in ("chain_id", "row"):
        known = dict(zip(_keys(tables[side], "dataset", column), groups[side], strict=True))
        groups[1 - side] = list(map(known.get, _keys(tables[1 - side], "dataset", column), groups[1 - side]))
    return _codes(groups)


def _resampled(sides: Sequence[Answer], units: Sequence[Array], question: CompareQuery) -> Array:
    """The differences that are defined."""
    resamples = Resamples(units, question.bootstrap, question.seed)
    one, other = (
        HEADLINE[side.result.task].weighted(Sample(side.sample.scores, side.sample.labels, own))
        for side, own in zip(sides, resamples.units, strict=True)
    )
    drawn = resamples.apply(lambda counts: one(counts) - other(counts))
    return drawn[np.isfinite(drawn)]


def _resampled_two_ways(
    sides: Sequence[Answer], groupings: list[list[Array]], question: CompareQuery
) -> Array:
    """For rows that depend on each other within the groups of either grouping.

    The variance is that of two-way clustering: the sum of the two groupings' own, less that of their intersection.
    Where one grouping lies within the other, that is the coarser one's. The wider draws are scaled up to it.
    """
    first, second = (_resampled(sides, units, question) for units in groupings)
    if not (len(first) and len(second)):
        return np.empty(0)
    wider = max(first, second, key=np.var)
    cells = _codes([list(zip(a.tolist(), b.tolist(), strict=True)) for a, b in zip(*groupings, strict=True)])
    counts = [max(own.max() for own in units) for units in (*groupings, cells)]
    if counts[2] in counts[:2] or not wider.var():
        return wider
    variance = first.var() + second.var() - _resampled(sides, cells, question).var()
    return wider.mean() + (wider - wider.mean()) * np.sqrt(max(variance / wider.var(), 1))


def _difference(sides: Sequence[Answer], question: CompareQuery) -> dict[str, Any]:
    """The interval draws rows only when asked to, and when that leaves no shared group unpaired."""
    (first, second), refits = (side.result for side in sides), [side.refits for side in sides]
    tables: list[pa.Table] = [first.scores, second.scores]
    unit = "chain_id" if "chain" in (first.level, second.level) else "row"
    rows = _codes([_keys(table, "dataset", unit) for table in tables])
    if first.query["group_by"] == second.query["group_by"]:
        groupings = [_codes([_keys(table, "group_id") for table in tables])]
    else:  # equal names mean nothing between two groupings
        groupings = [_grouped_as(side, tables) for side in (0, 1)]
    share_groups = _is_shared(groupings[0])
    by_rows = question.resample == "rows" and (_is_shared(rows) or not share_groups)
    if by_rows or len(groupings) == 1:
        drawn = _resampled(sides, rows if by_rows else groupings[0], question)
    else:
        drawn = _resampled_two_ways(sides, groupings, question)
    low, high = percentile_interval(drawn)
    paired = "no" if not share_groups else "rows" if by_rows else "groups"
    found = Estimate(value=first.value - second.value, ci_low=low, ci_high=high)
    if question.interval == "refit":
        found = refit.widened(
            found,
            refits[0] - refits[1] if all(map(len, refits)) else [],
            *HEADLINE[first.task].bounds_of_difference,
        )
    return {"difference": found.value, "ci_low": found.ci_low, "ci_high": found.ci_high, "paired": paired}


def _cell_of(result: AucResult) -> Cell:
    return Cell(**{name: getattr(result, name) for name in Cell.model_fields})


def compare(snapshot: Snapshot, question: CompareQuery, execution: Execution) -> CompareResult:
    sides = [answer(snapshot, own, execution) for own in question.questions()]
    first, second = (side.result for side in sides)
    if first.query == second.query:
        raise InputError(f"{SAME_QUESTION}.")
    if first.task != second.task:
        raise InputError(
            f"The first question gives {first.metric} and the second {second.metric}, which cannot be subtracted. "
            "Give both the same kind of target, or set task."
        )
    message = (
        "One figure is of rows and the other of whole chains, so they answer different questions. "
        "Give both a pool, an aggregate or a probe of chains."
    )
    unlike = [Caution(WarningCode.LEVELS_DIFFER, message)] * (first.level != second.level)
    return CompareResult(
        query=described(question.settled(first.task)),
        datasets=first.datasets + [item for item in second.datasets if item not in first.datasets],
        **warning_fields(first.cautions + second.cautions + unlike),
        first=_cell_of(first),
        second=_cell_of(second),
        **_difference(sides, question),
    )
