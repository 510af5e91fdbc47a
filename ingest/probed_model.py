"""The model that a saved probe belongs to."""

from __future__ import annotations

import weakref
from typing import Any

from featurestore.probes import SavedProbe
from ingest import identity, loading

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
    probe._check_model(ref.name, ref.weights_id, probe.site)
    key = (ref.weights_id, probe.dtype, device)
    if (weights := _loaded.get(key)) is None or ref.loaded:
        weights = loading.load_model(ref, device, probe.dtype)
        if not ref.loaded:  # a notebook's own model may be changed later
            _loaded[key] = weights
    return weights, loading.load_tokenizer(ref)
