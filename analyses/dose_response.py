"""The dose-response curve of a probe's steering."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses.evaluation.bootstrap import Resamples, mean, percentile_interval
from analyses.evaluation.metrics import AUC
from analyses.operations.recording import marked, probe_read
from analyses.results import Dose, SteeringResult
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, NotFoundError, WarningCode, emit, warning_fields
from featurestore.opening import StoreLike, open_repository, opened
from featurestore.probes.collection import probe_entry, read_probe
from featurestore.storage.records import SteeringRecord
from featurestore.store import Store

_RESAMPLES = 2000


def steering(store: StoreLike, probe: str) -> SteeringResult:
    """The dose-response curve of what `ingest steer` measured, with intervals over groups."""
    if isinstance(store := opened(store), Store):
        result = dose_response(open_repository(store).snapshot(), probe)
    else:
        from featurestore.remote.store import connection_of

        result = SteeringResult.model_validate(
            connection_of(store).request("GET", "steering", probe=probe).json()
        )
    emit(result.warnings)
    return result


def dose_response(snapshot: Snapshot, probe: str) -> SteeringResult:
    """It shows a stored measurement and asks nothing new, so it stays out of the history."""
    for derived, record in snapshot.derived(SteeringRecord, probe_entry(snapshot, probe)).items():
        table = snapshot.table(derived, "steering.parquet", f"The steering of probe {probe!r}")
        inputs = probe_read(snapshot, probe, read_probe(snapshot, probe), steering=True)
        return marked("steering", None, _curve(probe, table, record), inputs)
    raise NotFoundError(f"Probe {probe!r} has not been steered. Run `ingest steer --probe {probe}`.")


def _curve(probe: str, table: pa.Table, record: SteeringRecord) -> SteeringResult:
    runs: dict[tuple[str, float | None], list[float]] = {}
    for row in table.select(["direction", "strength", "log_odds"]).to_pylist():
        runs.setdefault((row["direction"], row["strength"]), []).append(row["log_odds"])
    untouched = table.filter(pc.field("direction") == "untouched")
    base = untouched["log_odds"].to_numpy()
    groups = np.unique(untouched["group_id"].to_pylist(), return_inverse=True)[1]
    resamples = Resamples([groups], _RESAMPLES, record.options["seed"])
    doses = []
    for strength in [strength for direction, strength in runs if direction == "probe"]:
        change = np.array(runs["probe", strength]) - base
        drawn = resamples.apply(mean(change, groups))
        others = [
            float(np.mean(v - base))
            for (name, at), v in runs.items()
            if name[:6] == "random" and at == strength
        ]
        others = [0.0] if strength == 0 and record.options["directions"] else others
        low, high = percentile_interval(drawn)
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
    cautions = [Caution(WarningCode.MODEL_HARDLY_ANSWERS, rarely)] * (share < 0.1)
    cautions += [Caution(WarningCode.FEW_GROUPS, few)] * (resamples.n_units < 10)
    return SteeringResult(
        query=record.options,
        datasets=record.datasets,
        **warning_fields(cautions),
        probe=probe,
        test=record.test,
        n_rows=len(base),
        log_odds=float(base.mean()),
        answer_share=share,
        answer_auc=AUC.of(base, labels) if {0, 1} <= set(labels) else None,
        doses=doses,
    )
