"""`compare`: the difference of two AUCs, accuracies or R²s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.evaluation.bootstrap import Resamples, difference
from analyses.operations.evaluate import Evaluation, evaluation
from analyses.results import Cell, CompareResult, Estimate
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, warning_fields
from featurestore.query import SAME_SIDES, CompareQuery, described


def _keys(table: pa.Table, *columns: str) -> list[Any]:
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def _codes(keys: Sequence[Sequence[Any]]) -> list[Array]:
    """Numbers for each side's rows, equal where their keys are."""
    numbers = {key: number for number, key in enumerate(sorted({key for side in keys for key in side}))}
    return [np.array([numbers[key] for key in side]) for side in keys]


def _grouped_as(side: int, tables: Sequence[pa.Table]) -> list[Array]:
    """One side's groups for the rows of both. A row of the other side takes that of the same row, or else of its
    chain, or else keeps a group of its own.
    """
    groups = [[(index, name) for name in table["group_id"].to_pylist()] for index, table in enumerate(tables)]
    for column in ("chain_id", "row"):
        known = dict(zip(_keys(tables[side], "dataset", column), groups[side], strict=True))
        groups[1 - side] = list(map(known.get, _keys(tables[1 - side], "dataset", column), groups[1 - side]))
    return _codes(groups)


def _difference(sides: Sequence[Evaluation], units: Sequence[Array], query: CompareQuery) -> Estimate:
    resamples = Resamples(units, query.bootstrap, query.seed)
    first, second = (
        side.evaluator.statistic(side.scores, drawn)
        for side, drawn in zip(sides, resamples.units, strict=True)
    )
    return difference(first, second, resamples)


def _clustered_two_ways(
    sides: Sequence[Evaluation], groupings: list[list[Array]], query: CompareQuery
) -> Estimate:
    """For rows that depend on each other within the groups of either grouping.

    The variance is the sum of the two groupings' own, less that of their intersection. Where one grouping lies
    within the other, that is the coarser one's.
    """
    cells = _codes([list(zip(a.tolist(), b.tolist(), strict=True)) for a, b in zip(*groupings, strict=True)])
    each = [_difference(sides, units, query) for units in (*groupings, cells)]
    value, counts = each[0].value, [max(map(np.max, units)) for units in (*groupings, cells)]
    if any(estimate.ci_low is None for estimate in each):
        return Estimate(value=value)
    first, second, both = (np.square(np.array([one.ci_low, one.ci_high]) - value) for one in each)
    crossed = 0 if counts[2] in counts[:2] else first + second - both
    below, above = np.sqrt(np.maximum(np.maximum(first, second), crossed))
    return Estimate(value=value, ci_low=value - below, ci_high=value + above)


def _paired_difference(sides: Sequence[Evaluation], query: CompareQuery) -> tuple[Estimate, Any]:
    """And what its resamples share. They draw rows only when asked to, and when no shared group is left unpaired."""
    first, second = (side.result for side in sides)
    tables: list[pa.Table] = [first.scores, second.scores]
    unit = "chain_id" if "chain" in (first.level, second.level) else "row"
    rows = _codes([_keys(table, "dataset", unit) for table in tables])
    if first.query["group_by"] == second.query["group_by"]:
        groupings = [_codes([_keys(table, "group_id") for table in tables])]
    else:  # equal names mean nothing between two groupings
        groupings = [_grouped_as(side, tables) for side in (0, 1)]
    share_groups = np.isin(groupings[0][0], groupings[0][1]).any()
    by_rows = query.resample == "rows" and (np.isin(rows[0], rows[1]).any() or not share_groups)
    paired = "no" if not share_groups else "rows" if by_rows else "groups"
    if by_rows or len(groupings) == 1:
        return _difference(sides, rows if by_rows else groupings[0], query), paired
    return _clustered_two_ways(sides, groupings, query), paired


def compare(snapshot: Snapshot, query: CompareQuery, execution: Execution) -> CompareResult:
    sides = [evaluation(snapshot, side, execution, for_differences=True) for side in query.sides()]
    first, second = (side.result for side in sides)
    if first.query == second.query:
        raise InputError(f"{SAME_SIDES}.")
    if first.task != second.task:
        raise InputError(
            f"The first side gives {first.metric} and the second {second.metric}, which cannot be subtracted. "
            "Give both the same kind of target, or set task."
        )
    cautions = first.cautions + second.cautions
    if first.level != second.level:
        message = (
            "One side scores rows and the other whole chains, so they measure different things. "
            "Give both a pool, an aggregate or a probe of chains."
        )
        cautions.append(Caution(WarningCode.LEVELS_DIFFER, message))
    gap, paired = _paired_difference(sides, query)
    return CompareResult(
        query=described(query.settled(first.task)),
        datasets=first.datasets + [item for item in second.datasets if item not in first.datasets],
        **warning_fields(cautions),
        first=Cell(**dict(first)),
        second=Cell(**dict(second)),
        difference=gap.value,
        ci_low=gap.ci_low,
        ci_high=gap.ci_high,
        paired=paired,
    )
