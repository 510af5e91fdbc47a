"""`verify` and `gc`: finding damage, restoring commits, and deleting the files that nothing uses."""

import datetime
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from featurestore.errors import DamageError, InputError
from featurestore.history import records
from featurestore.history.records import History
from featurestore.storage import commits
from featurestore.storage.commits import Commit
from featurestore.storage.entries import (
    ABANDONED_SECONDS,
    Claim,
    delete_entries,
    entry_key,
    file_fault,
)
from featurestore.storage.objects import STAGING, Folder, Storage
from featurestore.storage.records import DerivedRecord, StatesRecord
from featurestore.storage.states import states_array


@dataclass(frozen=True)
class Damage:
    """A damaged file, from `verify`."""

    owner: str
    """The dataset or probe that it belongs to."""
    file: str
    """Its path in the store."""
    problem: str
    """Such as `missing`."""


def owner_of(commit: Commit, entry: str) -> str:
    record = commit.entries[entry]
    if isinstance(record, DerivedRecord):
        return f"{record.kind} of {owner_of(commit, record.of)}"
    users = sorted((d.dataset, d.model) for d in commit.datasets if entry in (d.states, d.metadata))
    names = ", ".join(f"{name} ({model})" for name, model in users)
    return names or f"{record.type} {getattr(record, 'name', entry)}"


def entry_damage(storage: Storage, commit: Commit, entry: str, chunks: bool = True) -> list[Damage]:
    record = commit.entries[entry]
    bad_files = [
        (entry_key(entry, name), fault)
        for name, checksum in record.files.items()
        if (fault := file_fault(storage.get(entry_key(entry, name)), checksum))
    ]
    if isinstance(record, StatesRecord):
        array = states_array(storage, entry, record, "")
        blocks = range(array.n_blocks) if chunks else array.unwritten_blocks()
        with ThreadPoolExecutor(8) as pool:
            for faults in pool.map(lambda block: array.faults([block]), blocks):
                bad_files += [(key, fault) for _, key, fault in faults]
    owner = owner_of(commit, entry) if bad_files else ""
    return [Damage(owner, key, fault) for key, fault in bad_files]


def verify(storage: Storage, repair: bool) -> list[Damage]:
    state, log_damage = _check_log(storage, repair)
    damaged = {entry: entry_damage(storage, state, entry) for entry in state.entries}
    with suppress(DamageError):  # what `gc` has deleted meanwhile is not damage
        state = commits.latest(storage)
    return log_damage + [item for entry, items in damaged.items() if entry in state.entries for item in items]


def _check_log(storage: Storage, repair: bool) -> tuple[Commit, list[Damage]]:
    """The newest state that can be read, and the damage to commits and the head."""
    head_data = storage.get(commits.HEAD)
    head = commits.decode(head_data)
    try:
        state = commits.latest(storage)
        newest, is_whole = state.number, True
    except DamageError:
        newest, is_whole = commits.newest_number(storage), False
        state = _last_readable(storage, newest, head)
    owner = ", ".join(sorted({item.dataset for item in state.datasets})) or "the store"
    damage = []
    for number in range(1, newest + 1 - is_whole):
        data = storage.get(key := commits.commit_key(number))
        if number < newest and (commits.checked(data) or {}).get("number") == number:
            continue
        if not repair:
            damage.append(Damage(owner, key, "missing" if data is None else "truncated or corrupt"))
        elif number < newest:  # only history
            storage.put(key, commits.abridged(number, {"action": "stand-in for a damaged commit"}))
        elif head_data and state == head and head.number == number:
            storage.put(key, head_data)
        else:
            storage.put(key, commits.encode(replace(state, number=number), "stand-in for a damaged commit"))
            damage.append(Damage(owner, key, "lost: the commit before it was restored"))
    if head_data is not None and head is None:
        if repair:
            storage.put(commits.HEAD, storage.get(commits.commit_key(newest)) or b"")
        else:
            damage.append(Damage("the store", commits.HEAD, "truncated or corrupt"))
    return state, damage


def _last_readable(storage: Storage, newest: int, head: Commit | None) -> Commit:
    for number in range(newest, 0, -1):
        if commit := head if head and head.number == number else commits.read(storage, number):
            return commit
        if commits.checked(storage.get(commits.commit_key(number))):
            raise DamageError(
                f"The last {commits.KEPT} commits of {storage.url} and {commits.HEAD} are all lost, and older "
                "commits are abridged. Restore `commits/` from a backup; the entries are untouched."
            )
    return Commit()


@dataclass(frozen=True)
class Garbage:
    """A file or folder that `gc` deletes."""

    path: str
    """In the store."""
    bytes: int
    """Its size."""
    reason: str
    """Why nothing needs it."""


def find_garbage(storage: Storage, unfinished: bool) -> list[Garbage]:
    # In this order, an entry that is listed is claimed, or committed, or truly abandoned.
    present = storage.children("entries")
    staged = storage.sizes(STAGING)
    claims = {key: Claim.read(storage, key) for key in staged if key.endswith(".json")}
    commit = commits.latest(storage)

    about = {claim.entry: claim.about for claim in claims.values() if claim}
    unclaimed = () if commit.number or unfinished else set(present) - set(about)
    if any("examples.parquet" in storage.children(f"entries/{entry}") for entry in unclaimed):
        raise DamageError(
            f"{storage.url} has entries but no commits, so `commits/` was lost. Restore it, or pass "
            "--unfinished to delete the entries."
        )

    def holds(claim: Claim) -> bool:
        is_over = claim.expires <= time.time() if claim.expires else claim.entry in commit.entries
        return not (unfinished or is_over or commit.has_collected(claim.entry))

    garbage = [
        Garbage(key, size, "left by a writer")
        for key, size in staged.items()
        if (not holds(claim) if (claim := claims.get(key)) else unfinished or _abandoned(storage, key))
    ]
    spared = {claim.entry for claim in claims.values() if claim and holds(claim)}
    for entry in present:
        if entry not in commit.entries and entry not in spared:
            path = f"entries/{entry}"
            reason = f"unfinished {about[entry]}" if entry in about else "removed or replaced"
            garbage.append(Garbage(path, sum(storage.sizes(path).values()), reason))
    if old := commits.unabridged(storage):
        garbage.append(Garbage(commits.LOG, sum(old.values()), f"the content of {len(old)} old commits"))
    return garbage


def _abandoned(storage: Storage, key: str) -> bool:
    with suppress(FileNotFoundError):
        if isinstance(storage, Folder):
            return time.time() - (storage.root / key).lstat().st_mtime > ABANDONED_SECONDS
    return False


def collect(storage: Storage, garbage: list[Garbage]) -> list[Garbage]:
    """Returns what was deleted, which leaves out any entry that has become live since it was listed."""
    entries = {item.path.removeprefix("entries/") for item in garbage if item.path.startswith("entries/")}
    for item in garbage:  # first, as the room may be needed for a commit
        if item.path != commits.LOG and not item.path.startswith("entries/"):
            storage.delete(item.path)
    kept = {f"entries/{entry}" for entry in entries - delete_entries(storage, entries)}
    with suppress(OSError):  # the disk is still full
        for number in commits.unabridged(storage):
            commits.abridge(storage, number)
    return [item for item in garbage if item.path not in kept]


def unwanted_history(storage: Storage, before: str | datetime.date | None) -> list[Garbage]:
    """Results about data that is gone stay: they count as queries that were run, and it may be restored."""
    reasons = dict.fromkeys(History(storage).damaged(), "damaged result")
    if before is not None:
        try:
            day = datetime.datetime.fromisoformat(str(before)).date().isoformat()
        except ValueError:
            raise InputError(f"history_before takes a day such as 2026-03-01, not {before!r:.60}.") from None
        old = (name for name in records.names(storage) if records.day_of(name) < day)
        reasons |= {records.key_of(name): f"recorded before {day}" for name in old}
    sizes = storage.sizes(records.FOLDER) if reasons else {}
    return [Garbage(key, sizes[key], reason) for key, reason in reasons.items() if key in sizes]
