"""Finding damage, and freeing space."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from featurestore.dataset import datasets_of
from featurestore.disk import commits
from featurestore.disk.commits import Commit
from featurestore.disk.entries import ABANDONED_SECONDS, entry_key, file_fault, read_claim
from featurestore.disk.storage import STAGING, Folder, Storage
from featurestore.disk.writing import states_array
from featurestore.errors import DamageError


@dataclass(frozen=True)
class Damage:
    owner: str  # the dataset or probe that the file belongs to
    file: str
    problem: str


@dataclass(frozen=True)
class Garbage:
    path: str
    bytes: int
    reason: str


def owner_of(commit: Commit, entry: str) -> str:
    record = commit.entries[entry]
    if record["type"] == "derived":
        return f"{record['kind']} of {owner_of(commit, record['of'])}"
    users = [d for d in datasets_of(commit) if entry in (d.states_id, d.metadata_id)]
    return (
        ", ".join(f"{d.name} ({d.model})" for d in users) or f"{record['type']} {record.get('name', entry)}"
    )


def entry_damage(storage: Storage, commit: Commit, entry: str, chunks: bool = True) -> list[Damage]:
    record, owner = commit.entries[entry], owner_of(commit, entry)
    found = [
        Damage(owner, entry_key(entry, name), fault)
        for name, checksum in record.get("files", {}).items()
        if (fault := file_fault(storage.get(entry_key(entry, name)), checksum))
    ]
    if record["type"] == "states":
        array = states_array(storage, entry, record, owner)
        blocks = range(array.n_blocks) if chunks else array.unwritten_blocks()
        with ThreadPoolExecutor(8) as pool:
            for faults in pool.map(lambda block: array.faults([block]), blocks):
                found += [Damage(owner, key, fault) for _, key, fault in faults]
    return found


def verify(storage: Storage, repair: bool) -> list[Damage]:
    found: list[Damage] = []
    newest = commits.newest_number(storage)
    head_data = storage.get(commits.HEAD)
    head, state = commits.decode(head_data), Commit()
    for number in range(1, newest + 1):
        if commit := commits.read(storage, number):
            state = commit
            continue
        key, copy = commits.commit_key(number), None
        if head and head.number == number:
            state, copy = head, head_data
        if repair:
            # An older commit is only history. Without a copy of the newest, the state before it is restored.
            stand_in = Commit(number, "", state.datasets, state.entries)
            storage.put(key, copy or commits.encode(stand_in, "stand-in for a damaged commit"))
        if not repair or (number == newest and copy is None):
            owner = ", ".join(sorted({item["dataset"] for item in state.datasets})) or "the store"
            problem = "missing" if storage.get(key) is None else "truncated or corrupt"
            found.append(Damage(owner, key, "lost: the commit before it was restored" if repair else problem))
    if head_data is not None and head is None:
        if repair:
            storage.put(commits.HEAD, storage.get(commits.commit_key(newest)) or b"")
        else:
            found.append(Damage("the store", commits.HEAD, "truncated or corrupt"))
    for entry in state.entries:
        found += entry_damage(storage, state, entry)
    return found


def find_garbage(storage: Storage, unfinished: bool) -> list[Garbage]:
    # In this order, an entry that is listed is claimed, or committed, or truly abandoned.
    present = storage.children("entries")
    staged = storage.sizes(STAGING)
    claims = {key: read_claim(storage, key) for key in staged if key.endswith(".json")}
    commit = commits.latest(storage)
    live = commit.entries

    garbage = []
    about = {claim["entry"]: claim["about"] for claim in claims.values() if claim}
    unclaimed = () if commit.number or unfinished else set(present) - set(about)
    if any("examples.parquet" in storage.children(f"entries/{entry}") for entry in unclaimed):
        raise DamageError(
            f"{storage.url} has entries but no commits, so `commits/` was lost. Restore it, or pass "
            "--unfinished to delete the entries."
        )
    spared = {c["entry"] for c in claims.values() if c and c["expires"] > time.time() and not unfinished}
    for key, size in staged.items():
        claim = claims.get(key)
        if unfinished or (claim["entry"] not in spared - set(live) if claim else _abandoned(storage, key)):
            garbage.append(Garbage(key, size, "left by a writer"))
    for entry in present:
        if entry not in live and entry not in spared:
            path = f"entries/{entry}"
            reason = f"unfinished {about[entry]}" if entry in about else "removed or replaced"
            garbage.append(Garbage(path, sum(storage.sizes(path).values()), reason))
    return garbage


def _abandoned(storage: Storage, key: str) -> bool:
    with suppress(FileNotFoundError):
        if isinstance(storage, Folder):
            return time.time() - (storage.root / key).lstat().st_mtime > ABANDONED_SECONDS
    return False


def collect(storage: Storage, garbage: list[Garbage]) -> None:
    for item in garbage:
        if item.path.removeprefix("entries/") not in commits.latest(storage).entries:
            storage.delete(item.path)
