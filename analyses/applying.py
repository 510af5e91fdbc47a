"""A saved probe on stored rows, from Python."""

from typing import Any

from analyses.api import ask
from analyses.operations.apply import apply
from analyses.operations.recording import answered, probe_read
from analyses.results import ApplyResult
from analyses.utils.execution import Execution
from featurestore.errors import emit
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.query import ApplyQuery


@takes(ApplyQuery)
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
    query = ApplyQuery.of(options)
    if isinstance(probe, SavedProbe):
        snapshot = open_local(store).snapshot()
        with Execution() as execution:
            result = apply(snapshot, probe, query, execution)
        result = answered("apply", ApplyQuery, snapshot, result, probe_read(snapshot, probe, probe))
    else:
        result = ask("apply", store, {**options, "probe": probe})
    emit(result.warnings)
    return result
