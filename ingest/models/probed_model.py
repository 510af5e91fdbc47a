"""The model that a saved probe belongs to."""

from __future__ import annotations

import weakref
from typing import Any

from featurestore.errors import InputError
from featurestore.probes import SavedProbe
from featurestore.probes.checks import check_space, space_of
from ingest.models import identity, loading

_loaded: weakref.WeakValueDictionary[tuple[str, str, str | None], Any] = weakref.WeakValueDictionary()


def load(probe: SavedProbe, model: Any, tokenizer: Any, device: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer, refused unless the weights are those that the probe was fitted on."""
    source = probe.source or {}
    if model is None or (model == source.get("model") and tokenizer is None):
        ref = identity.recorded(probe.model, probe.source)
    elif isinstance(model, str) and source.get("adapter"):
        ref = identity.identify(model, tokenizer, adapter=source["adapter"])
    else:
        ref = identity.identify(model, tokenizer)
    if ref.loaded and source and ref.weights_id != probe.weights_id:
        raise InputError(
            f"Probe {probe.name!r} was fitted on {probe.model} as loaded by name. A model in memory may have been "
            "edited, so it counts as another. Leave model out and use monitor.model, or ingest with your loaded "
            "model and fit the probe on that."
        )
    check_space(probe, ref.name, space_of(probe)._replace(weights_id=ref.weights_id))
    key = (ref.weights_id, probe.dtype, device)
    if (weights := _loaded.get(key)) is None or ref.loaded:
        weights = loading.load_model(ref, device, probe.dtype)
        if not ref.loaded:  # a notebook's own model may be changed later
            _loaded[key] = weights
    return weights, loading.load_tokenizer(ref)
