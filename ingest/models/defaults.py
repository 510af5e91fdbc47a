"""The model and dtype of an ingest. What the user leaves open is as the store already has it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.storage.datasets import Dataset
from featurestore.utils.progress import say
from ingest.models import identity
from ingest.models.identity import ModelRef
from ingest.models.matching import matched
from ingest.options import IngestOptions

LARGE_MODEL = "Qwen/Qwen2.5-7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL_GB = 19  # 15.2 GB of bfloat16 weights, and room to run them


def choose_model(
    model: Any, tokenizer: Any, options: IngestOptions, stored: Sequence[Dataset], dataset: str | None = None
) -> ModelRef:
    """Weights that the store knows keep the id that it has for them, so that their states can be compared."""
    ingested = [item for item in stored if item.states.prompt]  # and not given to `store.add`
    named = [item for item in ingested if isinstance(model, str) and item.model == model]
    # A name that only the store knows, such as one from --model-name, means what it meant before.
    is_alias = named and named[0].states.source and named[0].states.source["model"] != model
    if is_alias or (model is None and ingested):
        ref = _as_stored(named or ingested, tokenizer, options)
    else:
        model = _default_model(options.device) if model is None else model
        ref = identity.identify(model, tokenizer, options.revision, options.adapter, options.model_name)
    is_new_name = not options.model_name and all(item.model != ref.name for item in stored)
    if ref.loaded and is_new_name and Path(ref.name).is_dir():
        ref = replace(ref, name=str(Path(ref.name).resolve()))
    # One store may have several ids for the same weights. A repeat keeps its own, and the rest take the oldest.
    ingested.sort(key=lambda item: (options.replace or item.name != dataset, item.metadata.created))
    return matched(ref, [(item.states.weights_id, item.states.source) for item in ingested])


def _as_stored(datasets: Sequence[Dataset], tokenizer: Any, options: IngestOptions) -> ModelRef:
    """The datasets' model, with only the revision or adapter that the options give changed."""
    if len(models := sorted({item.model for item in datasets})) > 1:
        raise InputError(f"The store has several models: {listing(models)}. Choose one with --model.")
    newest = max(datasets, key=lambda item: item.metadata.created)
    say(f"Using {newest.model}, the store's model.")
    source = newest.states.source
    if source is None or not (options.revision or options.adapter):
        return identity.recorded(options.model_name or newest.model, source, newest.states.weights_id)
    return identity.identify(
        source["model"],
        tokenizer,
        options.revision or source["revision"],
        options.adapter or source["adapter"],
        options.model_name,
        adapter_revision=None if options.adapter else source["adapter_revision"],
    )


def _default_model(device: str | None) -> str:
    """The model for an empty store."""
    from ingest.models import devices

    memory, dtype = devices.gpu_gigabytes(device), devices.default_dtype(device)
    needed = LARGE_MODEL_GB * (2 if memory and dtype == "float32" else 1)
    if memory >= needed:
        say(f"Using {LARGE_MODEL}: the papers' model, which fits this GPU's {memory:.0f} GB in {dtype}.")
        return LARGE_MODEL
    offered = f"there is {memory:.0f} GB" if memory else "no CUDA GPU is in use"
    say(f"Using {SMALL_MODEL}: {LARGE_MODEL} needs {needed} GB of GPU memory, and {offered}.")
    return SMALL_MODEL


def choose_dtype(ref: ModelRef, options: IngestOptions, peers: Sequence[Dataset]) -> str:
    """By default that of `peers`, so that a change of device alone changes nothing."""
    if ref.loaded:
        actual = str(ref.loaded[0].dtype).removeprefix("torch.")
        if options.dtype not in (None, actual) or options.device or options.attention:
            raise InputError(
                "A loaded model runs as it is. Change it with model.to(…) or model.set_attn_implementation(…), "
                "not dtype=, device= or attention=."
            )
        return actual
    stored = next((item.states.dtype for item in peers if item.states.source), None)
    if dtype := options.dtype or stored:
        return dtype
    from ingest.models.devices import default_dtype

    return default_dtype(options.device)
