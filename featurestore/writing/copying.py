"""Copying datasets, probes and history between stores, checking each file at both ends. It resumes."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, DamageError, NotFoundError, listing
from featurestore.history import records
from featurestore.history.answer import Answer, Holdings
from featurestore.history.records import History
from featurestore.storage import commits
from featurestore.storage.commits import CollectedError, Commit
from featurestore.storage.datasets import Dataset, find_dataset
from featurestore.storage.entries import Claim, mend_files
from featurestore.storage.objects import Storage
from featurestore.storage.records import DerivedRecord, LensRecord, ProbeRecord, Record, StatesRecord
from featurestore.storage.states import states_array
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say
from featurestore.writing.maintenance import owner_of
from featurestore.writing.small_entries import admit, free_probe_name


@dataclass
class Contents:
    """What to copy."""

    layers: dict[Dataset, set[int]]
    with_lens: set[Dataset]
    probes: list[str]  # their entries

    @classmethod
    def of(cls, source: Snapshot, datasets: list[Dataset], with_probes: bool) -> Contents:
        probes = list(source.commit.records(ProbeRecord)) if with_probes else []
        return cls({item: set(item.layers) for item in datasets}, set(datasets), probes)

    @classmethod
    def behind(cls, snapshot: Snapshot, answers: list[Answer]) -> Contents:
        """The datasets, layers, lenses and probes that these answers read."""
        holdings, contents = Holdings(snapshot), cls({}, set(), [])
        if changes := [change for answer in answers for change in answer.changes_in(holdings)]:
            raise ConflictError(
                f"This store no longer holds what the result read. {' '.join(dict.fromkeys(changes))} Run the "
                "query again, and give its new result."
            )
        for answer in answers:
            for read in answer.datasets:
                named = [item for _, item in holdings.named(read.dataset)]
                equal = [item for item in named if item.whole == (read.excerpt_of or read.fingerprint)]
                dataset = min(equal, key=lambda item: item.model != read.model)
                layers = set(dataset.layers).intersection(answer.layers or ()) or dataset.layers
                contents.layers.setdefault(dataset, set()).update(layers)
                if any((item.kind, item.name) == ("lens", read.dataset) for item in answer.inputs):
                    contents.with_lens.add(dataset)
        probes = {answer.probe for answer in answers}
        contents.probes += [
            entry for entry, record in snapshot.commit.records(ProbeRecord).items() if record.name in probes
        ]
        return contents


@dataclass(frozen=True)
class Part:
    entry: str  # the source's entry that it is made from
    stem: str  # its id in a store where `gc` has not ended that
    record: Record
    made: Mapping[str, bytes] = field(default_factory=dict)  # files that are not the source's


def _whole_parts(source: Snapshot, entries: list[str], with_derived: bool = True) -> list[Part]:
    """These entries, then the measurements on the first."""
    derived = source.derived(DerivedRecord, entries[0]) if with_derived else {}
    return [
        Part(entry, entry.partition("-")[0], source.commit.entries[entry]) for entry in (*entries, *derived)
    ]


def _dataset_parts(
    source: Snapshot, dataset: Dataset, layers: Collection[int], with_lens: bool
) -> list[Part]:
    """Its states, its metadata and any lens. With fewer layers it is another dataset, with its own fingerprint."""
    parts = _whole_parts(source, [dataset.states_id, dataset.metadata_id], with_lens)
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
            before_baselines=None,
            notes=[*dataset.metadata.notes, note],
        ),
    ]
    names = {f"layer-{layer}.parquet" for layer in kept}
    for part in parts[2:]:
        layer_files = {name: checksum for name, checksum in part.record.files.items() if name in names}
        if layer_files and isinstance(part.record, LensRecord):
            excerpt.append(changed(part, files=layer_files))
    return excerpt


class _Job(NamedTuple):
    """What lands in one commit. `place` puts a dataset or makes room for a probe, given the parts' ids."""

    name: str
    parts: list[Part]
    place: Callable[[Commit, list[str]], None]


def copy(source: Snapshot, contents: Contents, target: Storage, replace: bool) -> list[str]:
    """Returns the names of what was copied or mended. What the target already has whole is passed over."""
    before = commits.latest(target)
    jobs = [_dataset_job(source, item, contents, before, target.url, replace) for item in contents.layers]
    jobs += [_probe_job(source, entry, replace) for entry in contents.probes]
    copier = _Copier(source, target)
    # Mending comes first, so that a dataset with newer labels than the backup's gets its states back.
    mended = [copier.mend(job, before) for job in jobs]
    try:
        for job in jobs:  # refuse before anything is copied
            job.place(before.copy(), _ids_in(before, job.parts))
    except ConflictError as error:
        if names := [job.name for job, was_mended in zip(jobs, mended, strict=True) if was_mended]:
            raise ConflictError(f"Mended {listing(names)}, and copied nothing else. {error}") from None
        raise
    return [
        job.name
        for job, was_mended in zip(jobs, mended, strict=True)
        if copier.run(job, before) or was_mended
    ]


def _dataset_job(
    source: Snapshot, dataset: Dataset, contents: Contents, before: Commit, url: str, replace: bool
) -> _Job:
    layers, held = contents.layers[dataset], find_dataset(before, dataset.name, dataset.model)
    if held and held.whole == dataset.whole:  # an excerpt only ever grows
        layers = layers | set(held.layers)
        if set(dataset.layers) < set(held.layers):
            return _Job(dataset.name, [], lambda commit, ids: None)

    def place(commit: Commit, ids: list[str]) -> None:
        old = find_dataset(commit, dataset.name, dataset.model)
        kept = layers & {*dataset.layers}
        lost = sorted(set(old.layers) - kept) if old else []
        if old and lost and (dataset.metadata.excerpt_of or len(kept) < len(dataset.layers)):
            raise ConflictError(
                f"{old.title} is in {url} with other content, and this excerpt lacks its layers "
                f"{format_layers(lost)}. To take only the excerpt's labels, export them and use `featurestore "
                "relabel`. To give those layers up, remove the dataset there first."
            )
        loses_nothing = not old or (old.whole == dataset.whole and not lost)
        if old and not (loses_nothing or replace):
            raise ConflictError(f"{old.title} is in {url} with other content. Pass --replace.")
        commit.put_dataset(dataset.name, dataset.model, *ids[:2])

    return _Job(
        dataset.name,
        _dataset_parts(source, dataset, layers, dataset in contents.with_lens or bool(held)),
        place,
    )


def _probe_job(source: Snapshot, entry: str, replace: bool) -> _Job:
    name = source.commit.record(entry, ProbeRecord).name

    def place(commit: Commit, ids: list[str]) -> None:
        if ids[0] not in commit.entries:
            free_probe_name(commit, name, replace)

    return _Job(f"probe {name}", _whole_parts(source, [entry]), place)


def _ids_in(commit: Commit, parts: list[Part]) -> list[str]:
    """Each part's id in a store: `ID`, or if `gc` has ended that id there, `ID-1`, `ID-2` and so on."""

    def first_free(stem: str) -> str:
        ids = (f"{stem}-{number}" if number else stem for number in itertools.count())
        return next(entry for entry in ids if not commit.has_collected(entry))

    return [first_free(part.stem) for part in parts]


class _Copier:
    def __init__(self, source: Snapshot, target: Storage) -> None:
        self._source, self._target = source, target
        self._whole: dict[str, Record] = {}  # the target's entries whose files have been checked or written

    def mend(self, job: _Job, before: Commit) -> bool:
        """Write what is missing or damaged in those of its parts that the target has. True if anything was."""
        ids = _ids_in(before, job.parts)
        held = [(part, entry) for part, entry in zip(job.parts, ids, strict=True) if entry in before.entries]
        n_written = sum(self._fill(part, entry, before.entries[entry]) for part, entry in held)
        rewritten = {
            entry: self._whole[entry] for _, entry in held if self._whole[entry] != before.entries[entry]
        }

        def change(commit: Commit) -> None:
            commit.entries.update(
                {entry: record for entry, record in rewritten.items() if entry in commit.entries}
            )

        if rewritten:  # the source's files have other bytes for the same content
            commits.append(self._target, f"mend {job.name}", change)
        return n_written > 0

    def run(self, job: _Job, before: Commit) -> bool:
        """True if the target lacked any of it."""
        ids, trial = _ids_in(before, job.parts), before.copy()
        job.place(trial, ids)
        if trial == before and all(entry in before.entries for entry in ids):
            return False
        try:
            return self._land(job)
        except CollectedError:  # `gc` had already listed an earlier copy as garbage
            self._whole.clear()
            return self._land(job)

    def _land(self, job: _Job) -> bool:
        before = commits.latest(self._target)
        ids, records = _ids_in(before, job.parts), {}
        absent = [entry for entry in ids if entry not in before.entries]
        claims = [Claim.make(self._target, f"copy of {job.name}", entry, entry=entry) for entry in absent]
        for part, entry in zip(job.parts, ids, strict=True):
            self._fill(part, entry, before.entries.get(entry, part.record))
            record = self._whole[entry]
            records[entry] = (
                record.model_copy(update={"of": ids[0]}) if isinstance(record, DerivedRecord) else record
            )

        def change(commit: Commit) -> None:
            job.place(commit, ids)
            for entry, record in records.items():
                admit(self._target, commit, entry, record)

        commits.append(self._target, f"copy {job.name}", change)
        for claim in claims:
            claim.release()
        return bool(claims)

    def _fill(self, part: Part, entry: str, record: Record) -> int:
        """Write the files that the target's entry lacks or has damaged. Returns their number."""
        if entry in self._whole:
            return 0
        source = self._source

        def content(name: str) -> bytes:
            return part.made.get(name) or source.file(part.entry, name, owner_of(source.commit, part.entry))

        record, count = mend_files(self._target, entry, record, content)
        if isinstance(record, StatesRecord):
            owner = owner_of(source.commit, part.entry)
            original = states_array(
                source.storage, part.entry, source.commit.record(part.entry, StatesRecord), owner
            )
            array = states_array(self._target, entry, record, owner)

            def fill_chunk(place: tuple[int, int]) -> bool:
                if fault := array.chunk_fault(self._target.get(array.chunk_key(*place)), *place):
                    array.copy_chunk(original, *place)
                return bool(fault)

            with ThreadPoolExecutor(8) as pool:
                count += sum(pool.map(fill_chunk, array.places()))
        self._whole[entry] = record
        return count


def _query(answer: Answer) -> object:
    """`scores` changes no number, and a client always asks its server for them."""
    return {**answer.query, "scores": None}, answer.datasets


def copy_history(
    source: Storage, target: Storage, datasets: list[Dataset] | None, answers: list[Answer] | None
) -> None:
    """All answers; or those that read only these datasets; or the records of these answers."""
    names = records.names(source)
    if datasets is not None or answers is not None:
        held = {(item.name, item.model) for item in datasets or ()}
        queries = [_query(answer) for answer in answers or ()]
        names = [
            name
            for name, summary in History(source).summaries()[0].items()
            if _query(summary) in queries or {(item.dataset, item.model) for item in summary.datasets} <= held
        ]
    whole = History(target).summaries()[0] if names else {}

    def copy_record(name: str) -> bool:
        try:
            target.put(records.key_of(name), records.read(source, name))
        except (DamageError, NotFoundError):  # `verify` tells of it, and it must not stop a backup
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        count = sum(pool.map(copy_record, (name for name in names if name not in whole)))
    if count:
        say(f"Copied {count} result{'s' * (count > 1)} of the history.")
