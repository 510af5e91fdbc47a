"""The entries that a copy writes: a dataset's or a probe's own, or those of an excerpt with fewer layers."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from featurestore.catalog.snapshot import Snapshot
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import DerivedRecord, LensRecord, Record
from featurestore.storage.states import states_array
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers


@dataclass(frozen=True)
class Part:
    entry: str  # the source's entry that it is made from
    stem: str  # its id in a store where `gc` has not ended that
    record: Record
    made: Mapping[str, bytes] = field(default_factory=dict)  # files that are not the source's


def whole_parts(source: Snapshot, entries: list[str], with_derived: bool = True) -> list[Part]:
    """These entries, then the measurements on the first."""
    derived = source.derived(DerivedRecord, entries[0]) if with_derived else {}
    return [Part(own, own.partition("-")[0], source.commit.entries[own]) for own in (*entries, *derived)]


def dataset_parts(source: Snapshot, dataset: Dataset, layers: Collection[int], with_lens: bool) -> list[Part]:
    """Its states, its metadata and any lens. With fewer layers it is another dataset, with its own fingerprint."""
    parts = whole_parts(source, [dataset.states_id, dataset.metadata_id], with_lens)
    kept = [layer for layer in dataset.layers if layer in layers]
    if len(kept) == len(dataset.layers):
        return parts

    def changed(part: Part, made: Mapping[str, bytes] | None = None, **fields: object) -> Part:
        return Part(
            part.entry, digest(part.stem, kept)[:20], part.record.model_copy(update=fields), made or {}
        )

    fields = {"layers": kept, "fingerprint": digest(dataset.states.fingerprint, kept), "sealed": True}
    states = dataset.states.model_copy(update=fields)
    made = states_array(source.storage, dataset.states_id, states, "").metadata_files(states)
    files = states.files | {name: hashlib.sha256(data).hexdigest() for name, data in made.items()}
    note = f"This is an excerpt, with layers {format_layers(kept)} of {format_layers(dataset.layers)}."
    excerpt = [
        changed(parts[0], made, **fields, files=files),
        # No ingest may take it for the dataset that it asks for.
        changed(
            parts[1],
            fingerprint=digest(dataset.whole, kept),
            excerpt_of=dataset.whole,
            request=None,
            relabelled=None,
            notes=[*dataset.metadata.notes, note],
        ),
    ]
    names = {f"layer-{layer}.parquet" for layer in kept}
    for part in parts[2:]:
        own = {name: checksum for name, checksum in part.record.files.items() if name in names}
        if own and isinstance(part.record, LensRecord):
            excerpt.append(changed(part, files=own))
    return excerpt
