"""The dose-response curve of a probe's steering."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses.evaluation.bootstrap import Resamples, estimates, mean
from analyses.evaluation.metrics import AUC
from analyses.operations.recording import marked, probe_read
from analyses.results import Dose, SteeringResult
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, NotFoundError, WarningCode, emit, warning_fields
from featurestore.opening import StoreLike, opened
from featurestore.probes.collection import probe_entry, read_probe
from featurestore.storage.records import SteeringRecord
from featurestore.store import Store

_RESAMPLES = 2000


def steering(store: StoreLike, probe: str) -> SteeringResult:
    """The dose-response curve of what `ingest steer` measured, with intervals over groups.

    Args:
        store: A store, its location, or a server's URL.
        probe: The name of a saved probe.

    Returns:
        The effect of each dose along the probe's direction.

    Raises:
        NotFoundError: If there is no such probe, or it has not been steered.
    """
    if isinstance(store := opened(store), Store):
        result = dose_response(store.snapshot(), probe)
    else:
        result = SteeringResult.model_validate(
            store.connection.request("GET", "steering", probe=probe).json()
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
        effect = estimates({"effect": mean(runs["probe", strength] - base, groups)}, resamples)["effect"]
        random = [
            float(np.mean(log_odds - base))
            for (name, at), log_odds in runs.items()
            if name.startswith("random") and at == strength
        ]
        random = [0.0] if strength == 0 and record.options["directions"] else random
        doses.append(
            Dose(
                strength=strength,
                effect=effect.value,
                ci_low=effect.ci_low,
                ci_high=effect.ci_high,
                random_mean=float(np.mean(random)) if random else None,
                random_low=min(random, default=None),
                random_high=max(random, default=None),
            )
        )
    labels = untouched["label"].cast(pa.int64()).fill_null(-1).to_numpy()
    share, cautions = float(np.mean(untouched["answer_share"].to_numpy())), []
    if share < 0.1:
        message = (
            f'The model puts only {share:.1%} on "yes" or "no", so it hardly answers. Try another --question.'
        )
        cautions.append(Caution(WarningCode.MODEL_HARDLY_ANSWERS, message))
    if doses and doses[0].ci_low is None:
        message = f"There are no intervals, as the rows lie in only {groups.max() + 1} groups. Raise --n."
        cautions.append(Caution(WarningCode.FEW_GROUPS, message))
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
