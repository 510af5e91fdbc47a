"""The same weights are one model, whether they come from a folder, from any hub commit, or are already loaded."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from featurestore.errors import FeatureStoreError
from featurestore.utils.hashing import digest
from featurestore.utils.version import versions
from ingest.models import identity
from ingest.models.identity import ModelRef, Source, places

Known = tuple[str, Source | None]  # the `weights_id` and the source of stored states, or of a probe


def matched(ref: ModelRef, known: Sequence[Known]) -> ModelRef:
    """The model under the first of these ids that stands for its weights, if one does."""
    named: ModelRef | None = ref
    if ref.content and all(weights_id != ref.weights_id for weights_id, _ in known):
        named = _saved_as(ref, known)
        ref = replace(ref, weights_id=named.weights_id) if named else ref
    for weights_id, source in known:
        if weights_id == ref.weights_id or (named and _has_the_files(named, weights_id, source)):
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
            or (my_commit and commit and my_place == place and mine == identity.files_hash(place, commit))
            for mine, (my_place, my_commit), theirs, (place, commit) in parts
        )
    return False


def _saved_as(ref: ModelRef, known: Sequence[Known]) -> ModelRef | None:
    """The checkpoint on this machine that loads as this very model: where it came from, or a known source."""
    model = ref.loaded and ref.loaded[0]
    origin = model.config.name_or_path
    folder = Path(origin).resolve() if origin and Path(origin).is_dir() else None
    cached = identity.downloaded(origin, None) if origin and not folder else None
    place = str(folder or origin)
    sources = list({digest(source): source for _, source in known if source}.values())
    candidates = [source for source in sources if source["model"] == place or len(sources) == 1]
    if (folder or cached) and not hasattr(model, "peft_config"):
        revision = cached and cached.name
        candidates.insert(
            0, {"model": place, "revision": revision, "adapter": None, "adapter_revision": None}
        )
    for source in candidates:
        with suppress(FeatureStoreError):  # it is gone, or cannot be loaded
            parts = places(source)
            named = ModelRef(ref.name, "+".join(identity.files_hash(*part) for part in parts), source)
            key = digest(named.weights_id, str(model.dtype), versions("transformers", "peft"))
            if identity.remembered(key, lambda named=named: _content(named, model)) == ref.content:  # type: ignore[misc]
                return named
    return None


def _content(named: ModelRef, like: Any) -> str:
    """Of a second copy in main memory, in the dtype of `like`. Nothing is downloaded for it."""
    import psutil
    import torch

    from ingest.models import in_memory, loading

    folders = [
        str(identity.downloaded(place, commit) or "./absent") if commit else place
        for place, commit in places(named.source or {})
    ]
    local = identity.identify(folders[0], adapter=folders[-1] if len(folders) > 1 else None)
    is_alike = (
        loading.load_config(local).get_text_config().hidden_size == like.config.get_text_config().hidden_size
    )
    if not is_alike or like.get_memory_footprint() > psutil.virtual_memory().available:
        raise FeatureStoreError("It cannot be compared.")
    with torch.random.fork_rng(devices=[]):
        return in_memory.hashes(loading.load_model(local, "cpu", str(like.dtype).removeprefix("torch.")))[1]
