"""Writing entries that take one step: tables, probes, and measurements derived from another entry."""

import re
from collections.abc import Callable

from featurestore.errors import ConflictError, InputError
from featurestore.storage import commits
from featurestore.storage.commits import CollectedError, Commit
from featurestore.storage.entries import Claim, entry_key
from featurestore.storage.objects import Storage
from featurestore.storage.records import DerivedRecord, ProbeRecord, Record, StatesRecord
from featurestore.storage.states import states_array


def admit(storage: Storage, commit: Commit, entry: str, record: Record) -> None:
    """Put an entry in a commit. Its files are looked for, since a worker may have written to another disk."""
    if entry not in commit.entries:
        keys = [entry_key(entry, name) for name in record.files]
        if isinstance(record, StatesRecord):
            array = states_array(storage, entry, record, "")
            keys += [array.chunk_key(*place) for place in array.places()]
        if not storage.sizes(entry_key(entry)).keys() >= set(keys):
            raise CollectedError(entry)
    commit.put_entry(entry, record)


def publish(
    storage: Storage,
    about: str,
    record: Record,
    files: dict[str, bytes],
    place: Callable[[Commit, str], bool],
) -> None:
    """Write a new entry and commit it. `place` prepares the commit for its id, and says whether it is wanted."""
    claim, offered = Claim.make(storage, about), False

    def change(commit: Commit) -> None:
        nonlocal offered
        if place(commit, claim.entry):
            admit(storage, commit, claim.entry, record)
            offered = True

    is_settled = False
    try:
        record = claim.write(record, files)
        commits.append(storage, f"write {about}", change)
        is_settled = True
    finally:
        # Once offered, it may have landed unacknowledged or been copied elsewhere, so only `gc` may delete it.
        if not offered:
            storage.delete(entry_key(claim.entry))
        if is_settled or not offered:
            claim.release()


def write_entry(
    storage: Storage, about: str, record: Record, files: dict[str, bytes], make_room: Callable[[Commit], None]
) -> None:
    """Commit a small entry. `make_room` removes what it replaces, or raises to refuse."""

    def place(commit: Commit, _: str) -> bool:
        make_room(commit)
        return True

    publish(storage, about, record, files, place)


def write_derived(storage: Storage, about: str, record: DerivedRecord, files: dict[str, bytes]) -> None:
    """Commit a measurement, in place of any earlier one of its kind."""

    def require_origin(commit: Commit) -> None:
        if record.of not in commit.entries:
            raise ConflictError(f"What {about} belongs to was removed or replaced meanwhile. Run it again.")

    write_entry(storage, about, record, files, require_origin)


def free_probe_name(commit: Commit, name: str, replace: bool) -> None:
    """Make room for a probe of this name, or refuse."""
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"A probe's name is up to 100 letters, digits and . _ + -, so {name!r} will not do.")
    for entry, record in commit.records(ProbeRecord).items():
        if record.name == name:
            if not replace:
                raise ConflictError(f"A probe named {name!r} exists. Pass --replace, or choose another name.")
            del commit.entries[entry]
