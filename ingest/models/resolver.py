"""Which model and dtype a call means. What the user leaves open is as the store or the probe has it.

The same weights are one model, whether they come from a folder, from any hub commit, or are already loaded.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featurestore.catalog import slices
from featurestore.errors import InputError, listing
from featurestore.probes import SavedProbe
from featurestore.storage.datasets import Dataset
from featurestore.utils.column_names import Names, several
from featurestore.utils.progress import say
from ingest.models import identity
from ingest.options import IngestOptions

LARGE_MODEL = "Qwen/Qwen2.5-7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL_GB = 19  # 15.2 GB of bfloat16 weights, and room to run them

_loaded: weakref.WeakValueDictionary[tuple[str, str, str | None], Any] = weakref.WeakValueDictionary()


def resolve(
    model: Any,
    tokenizer: Any,
    known: identity.Known,
    revision: str | None = None,
    adapter: str | None = None,
    name: str | None = None,
) -> identity.ModelRef:
    """A hub id, a folder or a loaded model. Known weights keep their id, so that their states can be compared."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError("tokenizer= goes with a loaded model. A model given by name brings its own.")
        return identity.matched(identity.identify(model, revision, adapter, name), known)
    if revision or adapter:
        raise InputError("revision and adapter apply to a model given by name. Apply them when loading it.")
    from ingest.models import in_memory

    return in_memory.identify(model, tokenizer, name, known)


def choose_model(
    model: Any, tokenizer: Any, options: IngestOptions, stored: Sequence[Dataset], dataset: str | None = None
) -> identity.ModelRef:
    """The model for an ingest of `dataset`."""
    ingested = [item for item in stored if item.states.prompt]  # and not given to `store.add`
    # One store may have several ids for the same weights. A repeat keeps its own, and so do stored responses, which
    # are found by it. The rest take the oldest.
    kept = {
        item.states_id
        for item in ingested
        if item.name == dataset and (item.states.responses or not options.replace)
    }
    ingested.sort(key=lambda item: (item.states_id not in kept, item.metadata.created))
    known = [(item.states.weights_id, item.states.source) for item in ingested]
    named = [item for item in ingested if isinstance(model, str) and item.model == model]
    # A name that only the store knows, such as one from --model-name, means what it meant before.
    is_alias = named and named[0].states.source and named[0].states.source["model"] != model
    if is_alias or (model is None and ingested):
        return identity.matched(_as_stored(named or ingested, options), known)
    model = _default_model(options.device) if model is None else model
    ref = resolve(model, tokenizer, known, options.revision, options.adapter, options.model_name)
    is_new_name = not options.model_name and all(item.model != ref.name for item in stored)
    if ref.loaded and is_new_name and Path(ref.name).is_dir():
        return replace(ref, name=str(Path(ref.name).resolve()))
    return ref


def _as_stored(datasets: Sequence[Dataset], options: IngestOptions) -> identity.ModelRef:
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
        options.revision or source["revision"],
        options.adapter or source["adapter"],
        options.model_name,
        None if options.adapter else source["adapter_revision"],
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


def choose_dtype(ref: identity.ModelRef, options: IngestOptions, peers: Sequence[Dataset]) -> str:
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


def load_for_probe(probe: SavedProbe, model: Any, tokenizer: Any, device: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer, refused unless the weights are those that the probe was fitted on."""
    from ingest.models import loading

    source: identity.Source = probe.source or {}
    if model is None or (model == source.get("model") and tokenizer is None):
        ref = identity.recorded(probe.model, probe.source, probe.weights_id)
    else:
        adapter = source.get("adapter") if isinstance(model, str | os.PathLike) else None
        ref = resolve(model, tokenizer, [(probe.weights_id, probe.source)], adapter=adapter, name=probe.model)
    if ref.loaded and str(model.dtype).removeprefix("torch.") != probe.dtype:
        raise InputError(
            f"Probe {probe.name!r} was fitted on states in {probe.dtype}, and this model is in {model.dtype}. "
            f"Load it with dtype={probe.dtype!r}, or leave model out."
        )
    if ref.weights_id != probe.weights_id:
        cause = "has forward hooks or a patched forward" if ref.is_hooked else "has other weights or settings"
        raise InputError(
            f"Probe {probe.name!r} was fitted on {probe.model}, and means nothing on this model, which {cause}. "
            "Give the model that it was fitted on, or ingest with this one and fit a probe on that."
        )
    return shared_weights(ref, probe.dtype, device), loading.load_tokenizer(ref)


def shared_weights(ref: identity.ModelRef, dtype: str, device: str | None) -> Any:
    """The model, which is loaded only if nothing else holds it."""
    from ingest.models import loading

    key = (ref.weights_id, dtype, device)
    if (weights := _loaded.get(key)) is None or ref.loaded:
        weights = loading.load_model(ref, device, dtype)
        if not ref.loaded:  # a notebook's own model may be changed later
            _loaded[key] = weights
    return weights


def stored_datasets(
    stored: Sequence[Dataset], names: Names, model: Any, tokenizer: Any
) -> tuple[list[Dataset], identity.ModelRef | None]:
    """The datasets of these names, and `model` if that is a loaded one. It may also name one of the store's."""
    if model is None or isinstance(model, str):
        return [slices.one_dataset(stored, name, model) for name in several(names)], None
    named = slices.narrow(stored, names, None)
    known = [(item.states.weights_id, item.states.source) for item in named]
    # A model with hooks is identified by the name that it was stored under.
    given = resolve(model, tokenizer, known, name=named[0].model)
    fitting = [item for item in named if item.states.weights_id == given.weights_id]
    if others := sorted({item.name for item in named} - {item.name for item in fitting}):
        raise InputError(
            f"{others[0]!r} was not made with this model's weights. Give the model that made it."
        )
    return [slices.one_dataset(fitting, name, None) for name in several(names)], given


def model_of(dataset: Dataset, given: identity.ModelRef | None) -> identity.ModelRef:
    """The model that made a dataset's states: the one that is `given`, else the one that the store names."""
    ref = given or identity.recorded(dataset.model, dataset.states.source, dataset.states.weights_id)
    if ref.weights_id != dataset.states.weights_id:
        raise InputError(
            f"The weights of {dataset.model} have changed since {dataset.name} was stored. Ingest it again."
        )
    return replace(ref, name=dataset.model)
