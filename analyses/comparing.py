"""`compare`: the difference of two AUCs."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from analyses import statistics
from analyses.lapack import Array
from analyses.results import AucResult, Cell, CompareResult
from analyses.single import auc, described
from analyses.work import Work
from featurestore.query import CompareQuery
from featurestore.snapshot import Snapshot


def _shared_codes(tables: list[pa.Table], columns: list[str]) -> list[Array]:
    """Numbers for each table's rows, equal where these columns are."""
    keys = [list(zip(*(table[name].to_pylist() for name in columns), strict=True)) for table in tables]
    numbers = {key: number for number, key in enumerate(sorted({key for own in keys for key in own}))}
    return [np.array([numbers[key] for key in own]) for own in keys]


def difference(
    first: AucResult, second: AucResult, bootstrap: int, resample: str, seed: int
) -> dict[str, Any]:
    """The interval draws rows only when asked to, and when that leaves no shared group unpaired."""
    tables: list[Any] = [first.scores, second.scores]
    rows, groups = _shared_codes(tables, ["dataset", "row"]), _shared_codes(tables, ["group_id"])
    share_rows, share_groups = np.isin(rows[0], rows[1]).any(), np.isin(groups[0], groups[1]).any()
    by_rows = (share_rows and (resample == "rows" or not share_groups)) or (
        resample == "rows" and not share_groups
    )
    resamples = statistics.Resamples(rows if by_rows else groups, bootstrap, seed)
    one, other = (
        statistics.weighted_auc(table["score"].to_numpy(), table["label"].to_numpy(), units)
        for table, units in zip(tables, resamples.units, strict=True)
    )
    low, high = statistics.percentile_interval(resamples.apply(lambda counts: one(counts) - other(counts)))
    paired = "no" if not (share_rows or share_groups) else "rows" if by_rows else "groups"
    return {"difference": first.auc - second.auc, "ci_low": low, "ci_high": high, "paired": paired}


def cell_of(result: AucResult) -> Cell:
    return Cell(**{name: getattr(result, name) for name in Cell.model_fields})


def compare(snapshot: Snapshot, question: CompareQuery, work: Work) -> CompareResult:
    first, second = (auc(snapshot, own, work) for own in question.questions())
    return CompareResult(
        query=described(question),
        datasets=first.datasets + [item for item in second.datasets if item not in first.datasets],
        warnings=list(dict.fromkeys(first.warnings + second.warnings)),
        first=cell_of(first),
        second=cell_of(second),
        **difference(first, second, question.bootstrap, question.resample, question.seed),
    )
