"""Which model is meant, and which weights exactly. Nothing here loads them.

A `weights_id` has a part for the model and, after a `+`, one for its adapter. Each is a hash of the weight files and
the configuration, the same for a folder and on the hub. In some stores a part is a hub commit instead.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from featurestore.errors import FeatureStoreError, InputError, NotFoundError
from featurestore.utils.hashing import digest
from featurestore.utils.machine import cache_dir

_CONFIGS = ("config.json", "adapter_config.json")
_PICKLES = ("pytorch_model*.bin", "adapter_model*.bin")
_WEIGHT_FILES = ("*.safetensors", *_PICKLES, *_CONFIGS)
TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "*_tokens*.json", "chat_template*", "*.model")

# By the name of any class of the error or of its causes, since the hub's HTTP client differs by version.
_REMEDIES = (
    ({"GatedRepoError"}, "Accept its terms on the hub, and run `hf auth login`."),
    ({"RevisionNotFoundError"}, "Check the revision."),
    (
        {"RepositoryNotFoundError", "HFValidationError"},
        "Check the name, run `hf auth login` if it is private, or give a local folder.",
    ),
    ({"OfflineModeIsEnabled"}, "Unset HF_HUB_OFFLINE, or give a local folder."),
    ({"TransportError", "ConnectionError", "TimeoutError"}, "Check the connection, or give a local folder."),
    ({"ImportError"}, "Install what it names or, if that is for --attention, choose another kernel."),
    ({"SafetensorError"}, "A weights file is damaged: save or download it again."),
)

Source = Mapping[str, Any]  # model, revision, adapter, adapter_revision
Known = Sequence[tuple[str, Source | None]]  # the `weights_id` and the source of stored states, or of a probe


@dataclass(frozen=True)
class ModelRef:
    name: str  # in the store
    weights_id: str
    source: Source | None  # None for a model in memory
    loaded: tuple[Any, Any] | None = field(default=None, repr=False)  # that model, and its tokenizer if given
    is_hooked: bool = False

    def files_id(self, patterns: Sequence[str]) -> str | None:
        """Changes when these files of the model may have. None for a model in memory."""
        if self.source is None:
            return None
        return digest([commit or _folder_hash(place, patterns) for place, commit in places(self.source)])


def places(source: Source) -> list[tuple[str, str | None]]:
    """The folder, or the hub id and commit, of the model and of any adapter."""
    both = [(source["model"], source["revision"]), (source["adapter"], source["adapter_revision"])]
    return [(place, commit) for place, commit in both if place]


def source_of(model: str, revision: str | None = None) -> dict[str, Any]:
    return {"model": model, "revision": revision, "adapter": None, "adapter_revision": None}


def identify(
    model: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | None = None,
    name: str | None = None,
    adapter_revision: str | None = None,
) -> ModelRef:
    """A model that is given by its hub id or folder."""
    source = source_of(*_locate(os.fspath(model), revision, "Model"))
    if adapter:
        source["adapter"], source["adapter_revision"] = _locate(adapter, adapter_revision, "Adapter")
        name = name or f"{source['model']}+{Path(source['adapter']).name}"
    return ModelRef(name or source["model"], "+".join(files_hash(*part) for part in places(source)), source)


def matched(ref: ModelRef, known: Known) -> ModelRef:
    """The model under the first of these ids that stands for its weights, if one does."""
    for weights_id, source in known:
        if weights_id == ref.weights_id or _has_the_files(ref, weights_id, source):
            return replace(ref, weights_id=weights_id)
    return ref


def _has_the_files(ref: ModelRef, weights_id: str, source: Source | None) -> bool:
    """Whether an id with hub commits in it stands for the files of `ref`."""
    if not (ref.source and source and len(places(ref.source)) == len(places(source))):
        return False
    parts = zip(
        ref.weights_id.split("+"), places(ref.source), weights_id.split("+"), places(source), strict=False
    )
    with suppress(FeatureStoreError):  # a commit that is gone from the hub
        return all(
            mine == theirs
            or (my_commit and commit and my_place == place and mine == files_hash(place, commit))
            for mine, (my_place, my_commit), theirs, (place, commit) in parts
        )
    return False


def recorded(name: str, source: Source | None, weights_id: str) -> ModelRef:
    """The model that made stored states, at the same hub commit. A folder is hashed again, as it may change."""
    if source is None:
        raise InputError(
            f"The store cannot load {name}: its states were made elsewhere. Give --model (model=)."
        )
    parts = [
        part if commit else files_hash(*_locate(place, None, what))
        for part, (place, commit), what in zip(
            weights_id.split("+"), places(source), ("Model", "Adapter"), strict=False
        )
    ]
    return ModelRef(name, "+".join(parts), source)


def _locate(model: str, revision: str | None, what: str) -> tuple[str, str | None]:
    """The folder, or the hub id and commit."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise InputError(f"{model} is a folder, which has no revisions. Leave --revision out.")
        if not any((folder / name).is_file() for name in _CONFIGS):
            raise InputError(f"{model} has no config.json. Give a folder written by save_pretrained.")
        if what == "Model" and (folder / "adapter_config.json").is_file():
            raise InputError(
                f"{model} holds an adapter. Give it as --adapter, and its base model as --model."
            )
        if what == "Adapter" and not (folder / "adapter_config.json").is_file():
            raise InputError(f"{model} holds a whole model, and no adapter_config.json. Give it as --model.")
        return str(folder.resolve()), None
    if model.startswith((".", "/", "~")) or folder.is_file():
        raise NotFoundError(
            f"{what} {model} is not a folder. Give one written by save_pretrained, or a hub id."
        )
    import huggingface_hub as hub

    try:
        commit = hub.HfApi().resolve_revision(
            model, revision=revision, local_files_only=hub.is_offline_mode()
        )
    except Exception as error:  # the hub raises many kinds
        raise unavailable(f"{what} {model}" + (f" at {revision}" if revision else ""), error) from error
    return model, commit.resolved


def files_hash(place: str, commit: str | None) -> str:
    if commit is None:
        return _folder_hash(place, _WEIGHT_FILES)
    try:
        return remembered(digest(place, commit), lambda: _hub_hash(place, commit))
    except Exception as error:  # without the hub, what was downloaded from it will do
        folder = downloaded(place, commit)
        names = _loaded_files(path.name for path in folder.iterdir()) if folder else []
        if set(names) <= set(_CONFIGS):
            raise unavailable(f"Model {place}", error) from error
        return _folder_hash(str(folder), names)


def _hub_hash(name: str, commit: str) -> str:
    """The hub lists the SHA-256 of each large file, so only the small ones are downloaded."""
    import huggingface_hub as hub

    large = {
        file.path: getattr(file, "lfs", None) for file in hub.HfApi().list_repo_tree(name, revision=commit)
    }

    def hash_of(path: str) -> str:
        lfs = large[path]
        return lfs.sha256 if lfs else _file_hash(Path(hub.hf_hub_download(name, path, revision=commit)))

    return digest([(path, hash_of(path)) for path in _loaded_files(large)])


def _loaded_files(names: Iterable[str]) -> list[str]:
    """A repository may hold its weights in several formats, of which transformers takes one."""
    names = sorted(names)
    weights = [
        name for name in names if name.endswith(".safetensors") and not name.startswith("consolidated")
    ]
    weights = weights or [name for name in names if any(fnmatch(name, pattern) for pattern in _PICKLES)]
    return [name for name in names if name in (*weights, *_CONFIGS)]


def downloaded(name: str, commit: str | None) -> Path | None:
    """The folder of a hub model in this machine's cache."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is no hub id
        for config in _CONFIGS:
            if isinstance(path := try_to_load_from_cache(name, config, revision=commit), str):
                return Path(path).parent
    return None


def _folder_hash(folder: str, patterns: Sequence[str]) -> str:
    paths = sorted({path for pattern in patterns for path in Path(folder).glob(pattern) if path.is_file()})
    return digest([(path.name, _file_hash(path)) for path in paths])


def _file_hash(path: Path) -> str:
    """Remembered for large files by their change time, which unlike the modification time cannot be set back."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    key = digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return remembered(key, read) if stat.st_size > 2**27 else read()


def remembered(key: str, compute: Callable[[], str]) -> str:
    """A costly hash, which is kept on this machine if there is a place for it."""
    with suppress(OSError, InputError):
        if len(known := (cache_dir("weights") / key).read_text()) in (32, 64):
            return known
    value = compute()
    with suppress(OSError, InputError):
        (cache_dir("weights") / key).write_text(value)
    return value


def unavailable(what: str, error: BaseException) -> NotFoundError:
    """The library's own words, and the remedy that fits them."""
    kinds, cause = set[str](), error
    while cause:
        kinds.update(kind.__name__ for kind in type(cause).__mro__)
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    remedy = next((f"\n{words}" for names, words in _REMEDIES if names & kinds), "")
    return NotFoundError(
        f"{what} cannot be downloaded or loaded. {type(error).__name__}: {str(error).strip()}{remedy}"
    )
