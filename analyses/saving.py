"""Fitting a probe and keeping it in the store, by itself or with an audit."""

import math
from collections.abc import Callable
from typing import Any, cast

from analyses.operations.recording import record
from analyses.results import AuditResult, TransferResult
from analyses.results.targets import AucResult
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, ConflictError, InputError, emit, listing, warning_fields
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.query import PROBES, AuditQuery, FitQuery
from featurestore.storage.commits import latest
from featurestore.store import Store
from featurestore.writing.small_entries import free_probe_name

Audit = AuditResult | TransferResult


def fitted(snapshot: Snapshot, query: FitQuery, name: str = "") -> tuple[SavedProbe, AucResult]:
    """The probe, which is not yet saved, and its result for the history."""
    from analyses.operations.fitting import fit  # which is slow to import

    with Execution() as execution:
        return fit(snapshot, query, execution, name)


def _ready(store: StoreLike, name: str, replace: bool, probe: Any) -> Store:
    """The store. What would keep the probe from being saved is refused before the work is done."""
    if not isinstance(probe, str | None):
        raise InputError(f"A scikit-learn classifier cannot be saved. Choose one of {listing(PROBES)}.")
    opened = open_local(store)
    free_probe_name(latest(opened.storage), name, replace)
    return opened


def saving(
    store: StoreLike,
    name: str | None,
    replace: bool,
    options: dict[str, Any],
    audit: Callable[[dict[str, Any]], Audit],
) -> Audit:
    """The result of `audit(options)`. With a name, its probe is saved, and that probe's warnings are added."""
    if name is None:
        if replace:
            raise InputError("replace is about the probe that save names. Give that, or leave replace out.")
        return audit(options)
    opened, of_threshold = _ready(store, name, replace, options.get("probe")), {}
    if not (options.get("test") or options.get("hold_out")):  # a verdict has no threshold, but its probe has
        of_threshold = {key: options[key] for key in ("control", "control_where", "fpr") if key in options}
    options = {key: value for key, value in options.items() if key not in of_threshold}
    query = AuditQuery.of(options)

    if query.is_transfer:
        result: Audit = audit(options)
        chosen, rows = cast(TransferResult, result).chosen, result.table.to_pylist()
        fitting = query.fitting(layer=chosen.layer, probe=chosen.probe, C=chosen.C or 1.0)
        probe = fitted(opened.snapshot(), fitting, name)[0].model_copy(update={"audit": rows})
        if not math.isclose(probe.threshold or 0, chosen.threshold or 0, rel_tol=1e-4, abs_tol=1e-4):
            raise ConflictError(
                "The data changed during the audit, so its probe was not saved. Run it again."
            )
    else:  # the probe first, which refuses a bad control
        fitting = query.fitting(layer="cv", layers=query.layers, **of_threshold)
        probe, result = fitted(opened.snapshot(), fitting, name)[0], audit(options)
    opened.probes.add(probe, replace=replace)
    told = {caution.code for caution in result.cautions}
    added = [one for one in map(Caution, probe.warning_codes, probe.warnings) if one.code not in told]
    return result.model_copy(update=warning_fields([*result.cautions, *added]))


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
    query, opened = FitQuery.of(options), _ready(store, name, replace, options.get("probe"))
    saved, result = fitted(snapshot := opened.snapshot(), query, name)
    record(snapshot, result)  # it is one more look at the slice
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)
