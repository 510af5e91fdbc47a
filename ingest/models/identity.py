"""Which model is meant, and which weights exactly. Nothing here loads them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, NotFoundError
from featurestore.utils.hashing import digest
from featurestore.utils.machine import cache_dir
from ingest.models.load_errors import unavailable

_WEIGHT_FILES = (
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model*.bin",
    "config.json",
    "adapter_config.json",
)
TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "*_tokens*.json", "chat_template*", "*.model")


@dataclass(frozen=True)
class ModelRef:
    name: str  # in the store
    weights_id: str
    source: dict[str, Any] | None  # model, revision, adapter, adapter_revision; None for a model in memory
    loaded: tuple[Any, Any] | None = field(default=None, repr=False)  # that model, and its tokenizer if given

    def tokenizer_id(self) -> str | None:
        """Changes when the tokenizer's files do. None where that cannot be told without running it."""
        if self.source is None:
            return None
        folders = [Path(place) for place in (self.source["model"], self.source["adapter"]) if place]
        return digest([_folder_hash(folder, TOKENIZER_FILES) for folder in folders if folder.is_dir()])

    def generation_id(self) -> str | None:
        """Changes when a folder's end tokens may have."""
        folder = Path(self.source["model"]) if self.source else None
        return _folder_hash(folder, ["generation_config.json"]) if folder and folder.is_dir() else None


def identify(
    model: Any,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | None = None,
    name: str | None = None,
    adapter_revision: str | None = None,
) -> ModelRef:
    if not isinstance(model, str | os.PathLike):
        if revision or adapter:
            raise InputError(
                "revision and adapter apply to a model given by name. Apply them when loading it."
            )
        return _in_memory(model, tokenizer, name)
    if tokenizer is not None:
        raise InputError("tokenizer= goes with a loaded model. A model given by name brings its own.")
    place, commit, weights_id = _locate(os.fspath(model), revision, "Model")
    source = {"model": place, "revision": commit, "adapter": None, "adapter_revision": None}
    if adapter:
        source["adapter"], source["adapter_revision"], adapter_id = _locate(
            adapter, adapter_revision, "Adapter"
        )
        place, weights_id = f"{place}+{Path(source['adapter'] or '').name}", f"{weights_id}+{adapter_id}"
    return ModelRef(name or place, weights_id, source)


def recorded(name: str, source: dict[str, Any] | None) -> ModelRef:
    """The model that made stored states, at the same hub commit. A folder is hashed again, as it may change."""
    if source is None:
        raise InputError(
            f"The store cannot load {name}: its states were made elsewhere. Give --model (model=)."
        )
    weights_id = source["revision"] or _locate(source["model"], None, "Model")[2]
    if source["adapter"]:
        weights_id += "+" + (source["adapter_revision"] or _locate(source["adapter"], None, "Adapter")[2])
    return ModelRef(name, weights_id, source)


def _locate(model: str, revision: str | None, what: str) -> tuple[str, str | None, str]:
    """Folder or hub id, hub commit, and weights id."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise InputError(f"{model} is a folder, which has no revisions. Leave --revision out.")
        if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise InputError(f"{model} has no config.json. Give a folder written by save_pretrained.")
        if what == "Model" and (folder / "adapter_config.json").is_file():
            raise InputError(
                f"{model} holds an adapter. Give it as --adapter, and its base model as --model."
            )
        if what == "Adapter" and not (folder / "adapter_config.json").is_file():
            raise InputError(f"{model} holds a whole model, and no adapter_config.json. Give it as --model.")
        return str(folder.resolve()), None, _folder_hash(folder, _WEIGHT_FILES)
    if model.startswith((".", "/", "~")) or folder.is_file():
        raise NotFoundError(
            f"{what} {model} is not a folder. Give one written by save_pretrained, or a hub id."
        )
    import huggingface_hub

    try:
        resolved = huggingface_hub.HfApi().resolve_revision(
            model, revision=revision, local_files_only=huggingface_hub.is_offline_mode()
        )
    except Exception as error:  # the hub raises many kinds
        raise unavailable(f"{what} {model}" + (f" at {revision}" if revision else ""), error) from error
    return model, resolved.resolved, resolved.resolved


def _folder_hash(folder: Path, patterns: Sequence[str]) -> str:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return digest([(path.name, _file_hash(path)) for path in paths])


def _file_hash(path: Path) -> str:
    """Remembered for large files by their change time, which unlike the modification time cannot be set back."""
    stat, memo = path.stat(), None
    if stat.st_size > 2**27:
        key = digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        with suppress(OSError, InputError):
            memo = cache_dir("weights") / key
            if len(known := memo.read_text()) == 64:
                return known
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if memo:
        with suppress(OSError):
            memo.write_text(found)
    return found


def _in_memory(model: Any, tokenizer: Any, name: str | None) -> ModelRef:
    """The weights are hashed, since a model in a notebook may have been trained or edited after loading."""
    import torch

    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"model is a name, a folder or a transformers model, not a {type(model).__name__}.")
    origin = model.config.name_or_path
    if tokenizer is None and not origin:
        raise InputError("This model does not say where it came from. Pass its tokenizer= too.")
    hasher = hashlib.sha256()
    for key, tensor in model.state_dict().items():
        hasher.update(key.encode())
        for part in _plain_parts(_offloaded(model, key) if tensor.is_meta else tensor):
            hasher.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    config.pop("transformers_version", None)
    adapters = [
        (key, module.scaling, module.active_adapters, module.disable_adapters)
        for key, module in model.named_modules()
        if hasattr(module, "lora_A")
    ]
    weights_id = digest(hasher.hexdigest(), config, adapters)
    return ModelRef(name or origin or type(model).__name__, weights_id, None, (model, tokenizer))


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
