"""`gc`: finding and deleting the files that nothing uses."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass

from featurestore.errors import DamageError
from featurestore.storage import commits
from featurestore.storage.entries import ABANDONED_SECONDS, StoredClaim, delete_entries, read_claim
from featurestore.storage.objects import STAGING, Folder, Storage


@dataclass(frozen=True)
class Garbage:
    path: str
    bytes: int
    reason: str


def find_garbage(storage: Storage, unfinished: bool) -> list[Garbage]:
    # In this order, an entry that is listed is claimed, or committed, or truly abandoned.
    present = storage.children("entries")
    staged = storage.sizes(STAGING)
    claims = {key: read_claim(storage, key) for key in staged if key.endswith(".json")}
    commit = commits.latest(storage)

    about = {claim.entry: claim.about for claim in claims.values() if claim}
    unclaimed = () if commit.number or unfinished else set(present) - set(about)
    if any("examples.parquet" in storage.children(f"entries/{entry}") for entry in unclaimed):
        raise DamageError(
            f"{storage.url} has entries but no commits, so `commits/` was lost. Restore it, or pass "
            "--unfinished to delete the entries."
        )

    def holds(claim: StoredClaim) -> bool:
        is_done = claim.is_resumable and claim.entry in commit.entries
        return not (
            unfinished or is_done or claim.expires <= time.time() or commit.has_collected(claim.entry)
        )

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
    if old := commits.unabridged(storage, commit.number - commits.KEPT):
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
    if any(item.path == commits.LOG for item in garbage):
        commits.abridge_up_to(storage, commits.latest(storage).number - commits.KEPT)
    with suppress(OSError):  # the disk is still full
        commits.refill_emptied(storage)
    return [item for item in garbage if item.path not in kept]
