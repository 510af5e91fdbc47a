"""Fitting a probe, and saving it in the store."""

from typing import Any

from analyses.operations.fitting import fit
from analyses.operations.recording import record
from analyses.utils.execution import Execution
from featurestore.errors import emit
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.query import FitQuery
from featurestore.storage.commits import latest
from featurestore.writing.small_entries import free_probe_name


@takes(FitQuery)
def fit_probe(store: StoreLike, name: str, *, replace: bool = False, **options: Any) -> SavedProbe:
    """Fit a probe on a slice and save it in the store.

    A binary probe's thresholds are set on its scores of the `control` slice. Without one, they are set on a quarter
    to a half of the slice's groups, which it is then not fitted on. Its AUC is cross-fitted on the whole slice.

    Args:
        store: A local store, or its location.
        name: What to call the probe.
        replace: Replace a probe of that name, and drop its steering measurement.

    Returns:
        The probe as it was saved.

    Raises:
        InputError: If a slice has too few groups or negatives, or the probe is of a kind that cannot be saved.
        ConflictError: If the name is taken.
    """
    query, opened = FitQuery.of(options), open_local(store)
    free_probe_name(latest(opened.storage), name, replace)  # refuse before the work is done
    snapshot = opened.snapshot()
    with Execution() as execution:
        saved, result = fit(snapshot, query, execution, name)
    record(snapshot, result)  # it is one more look at the slice
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)
