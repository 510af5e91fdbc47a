"""The identity of a loaded model, which may have been trained, edited or hooked in a notebook."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import align_module_device

from featurestore.errors import FeatureStoreError, InputError
from featurestore.utils.hashing import digest
from featurestore.utils.version import versions
from ingest.models import identity, loading

# Settings that people change after loading, and that no state depends on.
_IDLE_SETTINGS = (
    "use_cache",
    "_token_id",
    "output_hidden_states",
    "output_attentions",
    "architectures",
    "dtype",
)


def identify(model: Any, tokenizer: Any, name: str | None, known: identity.Known) -> identity.ModelRef:
    """It gets its checkpoint's id if it equals a fresh load of that, and otherwise a hash of its own."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"model is a name, a folder or a transformers model, not a {type(model).__name__}.")
    origin, loaded = model.config.name_or_path, (model, tokenizer)
    if tokenizer is None and not origin:
        raise InputError("This model does not say where it came from. Pass its tokenizer= too.")
    weights_id, content = _hashes(model)
    if _has_hooks(model):
        if name is None:
            raise InputError(
                "This model has forward hooks or a patched forward, so its states may not be those of its weights. "
                "Remove them, or ingest with model_name= to store it as a model of its own."
            )
        return identity.ModelRef(name, digest(weights_id, "with hooks", name), None, loaded, is_hooked=True)
    if weights_id not in dict(known) and (checkpoint := _checkpoint(model, content, known)):
        weights_id = identity.matched(checkpoint, known).weights_id
    return identity.ModelRef(name or origin or type(model).__name__, weights_id, None, loaded)


def _has_hooks(model: Any) -> bool:
    """Whether a hook or a patched `forward` may change what the weights give. The libraries' own do not count."""
    everywhere = torch.nn.modules.module
    hooks = [*everywhere._global_forward_hooks.values(), *everywhere._global_forward_pre_hooks.values()]
    for part in model.modules():
        if "forward" in vars(part) and not hasattr(part, "_hf_hook"):  # accelerate's moves tensors
            return True
        hooks += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
    # transformers leaves its own behind once it has been asked for hidden states, or for gradient checkpoints.
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def _checkpoint(model: Any, content: str, known: identity.Known) -> identity.ModelRef | None:
    """The checkpoint on this machine that loads as this very model: where it came from, or a known source."""
    origin = model.config.name_or_path
    is_folder = origin and Path(origin).is_dir()
    place = str(Path(origin).resolve()) if is_folder else origin
    cached = None if is_folder else identity.downloaded(origin, None)
    sources = {digest(source): source for _, source in known if source}.values()
    candidates = [source for source in sources if source["model"] == place or len(sources) == 1]
    if (is_folder or cached) and not hasattr(model, "peft_config"):
        candidates.insert(0, identity.source_of(place, cached.name if cached else None))
    for source in candidates:
        with suppress(FeatureStoreError):  # it is gone, or cannot be loaded
            weights_id = "+".join(identity.files_hash(*part) for part in identity.places(source))
            key = digest(weights_id, str(model.dtype), versions("transformers", "peft"))
            if identity.remembered(key, partial(_fresh_content, source, model)) == content:
                return identity.ModelRef(origin, weights_id, source)
    return None


def _fresh_content(source: identity.Source, like: Any) -> str:
    """Of a second copy in main memory, in the dtype of `like`. Nothing is downloaded for it."""
    folder, *adapter = (
        str(identity.downloaded(place, commit) or "./absent") if commit else place
        for place, commit in identity.places(source)
    )
    local = identity.identify(folder, None, *adapter)
    widths = {config.get_text_config().hidden_size for config in (loading.load_config(local), like.config)}
    if len(widths) > 1 or like.get_memory_footprint() > psutil.virtual_memory().available:
        raise FeatureStoreError("It cannot be compared.")
    with torch.random.fork_rng(devices=[]):
        return _hashes(loading.load_model(local, "cpu", str(like.dtype).removeprefix("torch.")))[1]


def _hashes(model: Any) -> tuple[str, str]:
    """Its `weights_id` as a model of its own, and a hash that any other load of the same weights shares."""
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    config.pop("transformers_version", None)
    weights, inner = _weights(model), loading.unwrap(model)
    settings = {key: value for key, value in config.items() if not key.endswith(_IDLE_SETTINGS)}
    content = digest(weights if inner is model else _weights(inner), settings, _adapters(inner))
    return digest(weights, config, _adapters(model)), content


def _adapters(model: Any) -> list[Any]:
    return [
        (key, module.scaling, module.active_adapters, module.disable_adapters)
        for key, module in model.named_modules()
        if hasattr(module, "lora_A")
    ]


def _weights(model: Any) -> str:
    hasher = hashlib.sha256()
    for key, tensor in model.state_dict().items():
        hasher.update(key.encode())
        for part in _plain_parts(_offloaded(model, key) if tensor.is_meta else tensor):
            hasher.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


def _offloaded(model: Any, key: str) -> Any:
    """A weight that accelerate keeps in main memory or on disk, and brings to the device for each pass."""
    owner, _, name = key.rpartition(".")
    with align_module_device(module := model.get_submodule(owner), "cpu"):
        weight = module.state_dict()[name]
    if weight.is_meta:
        raise InputError(f"The model has no values for {key}. Load it with from_pretrained.")
    return weight


def _plain_parts(tensor: Any) -> list[Any]:
    """Some quantisers make a weight of several tensors, such as integers and their scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]
