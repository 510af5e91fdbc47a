"""The dose-response curve of a probe's steering."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses import metrics, statistics
from analyses.api import emit
from analyses.results import Dose, SteeringResult
from featurestore.errors import NotFoundError
from featurestore.opening import open_local

_RESAMPLES = 2000


def steering(store: Any, probe: str) -> SteeringResult:
    """The dose-response curve of what `ingest steer` measured, with intervals over groups."""
    opened = open_local(store)
    entry, snapshot = opened.probes._entry(probe), opened._snapshot()
    for derived, record in snapshot.entries(kind="steering", of=entry).items():
        table = snapshot.table(derived, "steering.parquet", f"The steering of probe {probe!r}")
        result = _curve(probe, table, record)
        emit(result.warnings)
        return result
    raise NotFoundError(f"Probe {probe!r} has not been steered. Run `ingest steer --probe {probe}`.")


def _curve(probe: str, table: pa.Table, record: dict[str, Any]) -> SteeringResult:
    runs: dict[tuple[str, float | None], list[float]] = {}
    for row in table.select(["direction", "strength", "log_odds"]).to_pylist():
        runs.setdefault((row["direction"], row["strength"]), []).append(row["log_odds"])
    untouched = table.filter(pc.field("direction") == "untouched")
    base = untouched["log_odds"].to_numpy()
    groups = np.unique(untouched["group_id"].to_pylist(), return_inverse=True)[1]
    resamples = statistics.Resamples([groups], _RESAMPLES, record["options"]["seed"])
    doses = []
    for strength in [strength for direction, strength in runs if direction == "probe"]:
        change = np.array(runs["probe", strength]) - base
        drawn = resamples.apply(lambda counts, own=change: metrics.share(counts[groups].astype(float), own))  # type: ignore[misc]
        others = [
            float(np.mean(v - base))
            for (name, at), v in runs.items()
            if name[:6] == "random" and at == strength
        ]
        others = [0.0] if strength == 0 and record["options"]["directions"] else others
        low, high = statistics.percentile_interval(drawn)
        doses.append(
            Dose(
                strength=strength,
                effect=float(change.mean()),
                ci_low=low,
                ci_high=high,
                random_mean=float(np.mean(others)) if others else None,
                random_low=min(others, default=None),
                random_high=max(others, default=None),
            )
        )
    labels = untouched["label"].cast(pa.int64()).fill_null(-1).to_numpy()
    share = float(np.mean(untouched["answer_share"].to_numpy()))
    rarely = (
        f'The model puts only {share:.1%} on "yes" or "no", so it hardly answers. Try another --question.'
    )
    few = f"There are only {resamples.n_units} groups to resample, so the intervals are too narrow to trust."
    return SteeringResult(
        query=record["options"],
        datasets=record["datasets"],
        warnings=[rarely] * (share < 0.1) + [few] * (resamples.n_units < 10),
        probe=probe,
        test=record["test"],
        n_rows=len(base),
        log_odds=float(base.mean()),
        answer_share=share,
        answer_auc=statistics.auc(base, labels) if {0, 1} <= set(labels) else None,
        doses=doses,
    )
