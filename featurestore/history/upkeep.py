"""What `verify`, `gc` and `copy` do with the history, and what a copy needs for a result to replay."""

from __future__ import annotations

import datetime
from concurrent.futures import ThreadPoolExecutor

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, DamageError, InputError, NotFoundError
from featurestore.history import records
from featurestore.history.answer import Answer, Holdings
from featurestore.history.listing import History
from featurestore.storage.datasets import Dataset
from featurestore.storage.objects import Storage
from featurestore.storage.records import ProbeRecord
from featurestore.utils.progress import say
from featurestore.writing.copying import Cargo
from featurestore.writing.garbage import Garbage
from featurestore.writing.verifying import Damage


def damaged_answers(storage: Storage) -> list[Damage]:
    names = History(storage).summaries()[1]
    return [Damage("the history", records.key_of(name), "truncated or corrupt") for name in sorted(names)]


def unwanted_answers(storage: Storage, before: str | datetime.date | None) -> list[Garbage]:
    """Answers about data that is gone stay: they count as queries asked, and a backup may bring the data back."""
    reasons = {item.file: "damaged answer" for item in damaged_answers(storage)}
    if before is not None:
        try:
            day = datetime.datetime.fromisoformat(str(before)).date().isoformat()
        except ValueError:
            raise InputError(f"history_before takes a day such as 2026-03-01, not {before!r:.60}.") from None
        old = (name for name in records.names(storage) if records.day_of(name) < day)
        reasons |= {records.key_of(name): f"answered before {day}" for name in old}
    sizes = storage.sizes(records.FOLDER) if reasons else {}
    return [Garbage(key, sizes[key], reason) for key, reason in reasons.items() if key in sizes]


def behind(snapshot: Snapshot, answers: list[Answer]) -> Cargo:
    """The datasets, layers, lenses and probes that these answers read."""
    holdings, cargo = Holdings(snapshot), Cargo({}, set(), [])
    if changes := [change for answer in answers for change in answer.changes_in(holdings)]:
        raise ConflictError(
            f"This store no longer holds what the result read. {' '.join(dict.fromkeys(changes))} Ask the "
            "query again, and give its new result."
        )
    for answer in answers:
        for read in answer.datasets:
            named = [item for _, item in holdings.named(read.dataset)]
            equal = [item for item in named if item.whole == (read.excerpt_of or read.fingerprint)]
            dataset = min(equal, key=lambda item: item.model != read.model)
            layers = set(dataset.layers).intersection(answer.layers or ()) or dataset.layers
            cargo.layers.setdefault(dataset, set()).update(layers)
            if any((item.kind, item.name) == ("lens", read.dataset) for item in answer.inputs):
                cargo.with_lens.add(dataset)
    probes = {answer.probe for answer in answers}
    cargo.probes += [
        entry for entry, record in snapshot.commit.records(ProbeRecord).items() if record.name in probes
    ]
    return cargo


def _query(answer: Answer) -> object:
    """`scores` changes no number, and a client always asks its server for them."""
    return {**answer.query, "scores": None}, answer.datasets


def copy_answers(
    source: Storage, target: Storage, datasets: list[Dataset] | None, answers: list[Answer] | None
) -> None:
    """All answers; or those that read only these datasets; or the records of these answers."""
    names = records.names(source)
    if datasets is not None or answers is not None:
        held = {(item.name, item.model) for item in datasets or ()}
        asked = [_query(answer) for answer in answers or ()]
        names = [
            name
            for name, summary in History(source).summaries()[0].items()
            if _query(summary) in asked or {(item.dataset, item.model) for item in summary.datasets} <= held
        ]
    whole = History(target).summaries()[0] if names else {}

    def copy_answer(name: str) -> bool:
        try:
            target.put(records.key_of(name), records.read(source, name))
        except (DamageError, NotFoundError):  # `verify` tells of it, and it must not stop a backup
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        count = sum(pool.map(copy_answer, (name for name in names if name not in whole)))
    if count:
        say(f"Copied {count} answer{'s' * (count > 1)} of the history.")
