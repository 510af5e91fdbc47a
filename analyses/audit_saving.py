"""Keeping the probe of an audit."""

import math
from collections.abc import Callable
from typing import Any, cast

from analyses.results import AuditResult, TransferResult
from analyses.utils.execution import Execution
from featurestore.errors import Caution, ConflictError, InputError, listing, warning_fields
from featurestore.opening import StoreLike, open_local
from featurestore.probes import SavedProbe
from featurestore.query import PROBES, AuditQuery
from featurestore.storage.commits import latest
from featurestore.writing.small_entries import free_probe_name

Audit = AuditResult | TransferResult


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
    from analyses.operations import fitting  # which is slow to import

    opened, of_threshold = open_local(store), {}
    if not (options.get("test") or options.get("hold_out")):  # a verdict has no threshold, but its probe has
        of_threshold = {key: options[key] for key in ("control", "control_where", "fpr") if key in options}
    options = {key: value for key, value in options.items() if key not in of_threshold}
    query = AuditQuery.of(options)
    if not isinstance(query.probe, str):
        raise InputError(f"A scikit-learn classifier cannot be saved. Choose one of {listing(PROBES)}.")
    free_probe_name(latest(opened.storage), name, replace)  # refuse before the work is done

    def fitted(**chosen: Any) -> SavedProbe:
        with Execution() as execution:
            return fitting.fit(opened.snapshot(), query.fitting(**chosen), execution, name).probe

    if query.is_transfer:
        result: Audit = audit(options)
        chosen, rows = cast(TransferResult, result).chosen, result.table.to_pylist()
        probe = fitted(layer=chosen.layer, probe=chosen.probe, C=chosen.C or 1.0).model_copy(
            update={"audit": rows}
        )
        if not math.isclose(probe.threshold or 0, chosen.threshold or 0, rel_tol=1e-4, abs_tol=1e-4):
            raise ConflictError(
                "The data changed during the audit, so its probe was not saved. Run it again."
            )
    else:  # the probe first, which refuses a bad control
        probe, result = fitted(layer="cv", layers=query.layers, **of_threshold), audit(options)
    opened.probes.add(probe, replace=replace)
    told = {caution.code for caution in result.cautions}
    added = [one for one in map(Caution, probe.warning_codes, probe.warnings) if one.code not in told]
    return result.model_copy(update=warning_fields([*result.cautions, *added]))
