"""What decides the states of a loaded model, which may have been trained, edited or hooked in a notebook."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from featurestore.errors import InputError
from featurestore.utils.hashing import digest
from ingest.models.adapters import unwrap

# Settings that people change after loading, and that no state depends on.
_IDLE_SETTINGS = (
    "use_cache",
    "_token_id",
    "output_hidden_states",
    "output_attentions",
    "architectures",
    "dtype",
)


def hashes(model: Any) -> tuple[str, str]:
    """Its `weights_id` as a model of its own, and a hash that any other load of the same weights shares."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"model is a name, a folder or a transformers model, not a {type(model).__name__}.")
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    config.pop("transformers_version", None)
    weights, inner = _weights(model), unwrap(model)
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
    from accelerate.utils import align_module_device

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
