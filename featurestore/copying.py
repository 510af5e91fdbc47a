"""Copying datasets between stores, checking each file on the way. An interrupted copy resumes."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from featurestore.dataset import Dataset, datasets_of
from featurestore.disk import commits
from featurestore.disk.commits import Commit
from featurestore.disk.entries import Claim, damage, entry_key
from featurestore.disk.storage import Storage
from featurestore.disk.writing import put_dataset, states_array
from featurestore.errors import ConflictError
from featurestore.maintenance import owner_of
from featurestore.probes import free_name
from featurestore.snapshot import Snapshot


def copy(
    source: Snapshot, datasets: list[Dataset], target: Storage, probes: bool, replace: bool
) -> list[str]:
    """Returns the names of what was copied. What the target already has is passed over."""

    def place_dataset(dataset: Dataset, commit: Commit) -> None:
        for old in datasets_of(commit):
            same_name = (old.name, old.model) == (dataset.name, dataset.model)
            if same_name and old.metadata["fingerprint"] != dataset.metadata["fingerprint"] and not replace:
                raise ConflictError(f"{old.title} is in {target.url} with other content. Pass --replace.")
        put_dataset(commit, dataset.name, dataset.model, dataset.states_id, dataset.metadata_id)

    def place_probe(entry: str, commit: Commit) -> None:
        if entry not in commit.entries:
            free_name(commit, source.commit.entries[entry]["name"], replace)

    jobs: list[tuple[str, list[str], Callable[[Commit], None]]] = [
        (item.name, [item.states_id, item.metadata_id], partial(place_dataset, item)) for item in datasets
    ]
    for entry, record in source.entries(type="probe").items() if probes else ():
        jobs.append((f"probe {record['name']}", [entry], partial(place_probe, entry)))
    for _, _, place in jobs:  # refuse before anything is copied
        place(commits.latest(target))
    return [name for name, entries, place in jobs if _copy_entries(source, target, name, entries, place)]


def _copy_entries(
    source: Snapshot, target: Storage, name: str, entries: list[str], place: Callable[[Commit], None]
) -> bool:
    entries = entries + list(source.entries(type="derived", of=entries[0]))
    before = commits.latest(target)
    claims = [Claim.make(target, f"copy of {name}", entry=e) for e in entries if e not in before.entries]
    for claim in claims:
        _copy_files(source, target, claim.entry)

    def change(commit: Commit) -> None:
        place(commit)
        for entry in entries:
            if entry not in commit.entries and not _is_present(source, target, entry):
                raise ConflictError(
                    f"Files of {name} were deleted by `gc` while it was copied. Copy it again."
                )
            record = source.commit.entries[entry]
            for other, old in list(commit.entries.items()):
                if record["type"] == "derived" and all(old.get(k) == record[k] for k in ("kind", "of")):
                    del commit.entries[other]
            commit.entries[entry] = record

    commits.append(target, f"copy {name}", change)
    for claim in claims:
        claim.release()
    return bool(claims)


def _is_present(source: Snapshot, target: Storage, entry: str) -> bool:
    record = source.commit.entries[entry]
    keys = [entry_key(entry, name) for name in record["files"]]
    if record["type"] == "states":
        keys += states_array(target, entry, record, "").chunk_keys()
    return set(keys) <= set(target.sizes(entry_key(entry)))


def _copy_files(source: Snapshot, target: Storage, entry: str) -> None:
    record, owner = source.commit.entries[entry], owner_of(source.commit, entry)
    for name in record["files"]:
        target.put(entry_key(entry, name), source.file(entry, name, owner))
    if record["type"] != "states":
        return
    array = states_array(source.storage, entry, record, owner)
    done = target.sizes(entry_key(entry))

    def copy_chunk(key: str) -> None:
        if key in done and not array.chunk_fault(target.get(key)):
            return
        data = source.storage.get(key)
        if fault := array.chunk_fault(data):
            raise damage(source.storage, entry, owner, key, fault)
        target.put(key, data or b"")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy_chunk, array.chunk_keys()))
