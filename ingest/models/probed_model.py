"""The model that a saved probe belongs to."""

from __future__ import annotations

import os
import weakref
from typing import Any

from featurestore.errors import InputError
from featurestore.probes import SavedProbe
from ingest.models import identity, loading, matching

_loaded: weakref.WeakValueDictionary[tuple[str, str, str | None], Any] = weakref.WeakValueDictionary()


def load(probe: SavedProbe, model: Any, tokenizer: Any, device: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer, refused unless the weights are those that the probe was fitted on."""
    source = probe.source or {}
    if model is None or (model == source.get("model") and tokenizer is None):
        ref = identity.recorded(probe.model, probe.source, probe.weights_id)
    elif isinstance(model, str | os.PathLike):
        ref = identity.identify(model, tokenizer, adapter=source.get("adapter"))
    else:
        ref = identity.identify(model, tokenizer, name=probe.model)
        if str(model.dtype).removeprefix("torch.") != probe.dtype:
            raise InputError(
                f"Probe {probe.name!r} was fitted on states in {probe.dtype}, and this model is in {model.dtype}. "
                f"Load it with dtype={probe.dtype!r}, or leave model out."
            )
    ref = matching.matched(ref, [(probe.weights_id, probe.source)])
    if ref.weights_id != probe.weights_id:
        cause = "has forward hooks or a patched forward" if ref.is_hooked else "has other weights or settings"
        raise InputError(
            f"Probe {probe.name!r} was fitted on {probe.model}, and means nothing on this model, which {cause}. "
            "Give the model that it was fitted on, or ingest with this one and fit a probe on that."
        )
    key = (ref.weights_id, probe.dtype, device)
    if (weights := _loaded.get(key)) is None or ref.loaded:
        weights = loading.load_model(ref, device, probe.dtype)
        if not ref.loaded:  # a notebook's own model may be changed later
            _loaded[key] = weights
    return weights, loading.load_tokenizer(ref)
