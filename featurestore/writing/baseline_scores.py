"""Baselines' scores of a dataset's rows. They lie in its metadata entry, so adding them rewrites no states."""

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, InputError, emit, listing
from featurestore.storage import commits
from featurestore.storage.commits import Commit
from featurestore.storage.datasets import Dataset, find_dataset
from featurestore.storage.records import BaselineRecord, MetadataRecord
from featurestore.storage.tables import extra_json, extra_types, to_parquet
from featurestore.utils.column_names import renaming_notes, with_fields
from featurestore.utils.hashing import digest
from featurestore.utils.labels import OPPOSITE
from featurestore.writing.small_entries import publish

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Scores:
    """One baseline's. See `BaselineRecord`."""

    settings: dict[str, object]
    cost: float
    fields: Mapping[str, Sequence[float | None]] = field(default_factory=dict)  # a value for each row
    tensors: bytes | None = None  # kept as the file `NAME.safetensors`

    def meaning(self, label_means: str) -> "Scores | None":
        """These, for labels that mean this. Probabilities of label 1 hold only for one meaning and its opposite."""
        meant = self.settings.get("label_means", label_means)
        if meant == label_means:
            return self
        if meant != OPPOSITE.get(label_means, label_means):
            return None
        fields = {
            name: [None if p is None else 1 - p for p in values] for name, values in self.fields.items()
        }
        return Scores(self.settings | {"label_means": label_means}, self.cost, fields)


class _OvertakenError(ConflictError):
    """Another writer has changed the dataset."""


def key_of(settings: Mapping[str, object]) -> str:
    """A hash of a baseline's settings. Where its weights are known, what its models are called is no part of it."""
    is_known = settings.get("weights_id")
    return digest(
        {name: value for name, value in settings.items() if not (is_known and name.endswith("model"))}
    )


def held_scores(snapshot: Snapshot, dataset: Dataset) -> dict[str, Scores]:
    """Those of each of the dataset's baselines."""
    scores, metadata = {}, dataset.metadata
    if not metadata.baselines:
        return {}
    extras = list(map(json.loads, snapshot.examples(dataset)["extra"].to_pylist()))
    for name, record in metadata.baselines.items():
        file, fields = f"{name}.safetensors", {key: [row[key] for row in extras] for key in record.fields}
        tensors = snapshot.file(dataset.metadata_id, file, dataset.title) if file in metadata.files else None
        scores[name] = Scores(record.settings, record.cost, fields, tensors)
    return scores


def without_scores(snapshot: Snapshot, dataset: Dataset) -> pa.Table:
    """The dataset's `examples`, without the fields of its baselines."""
    dropped = [name for record in dataset.metadata.baselines.values() for name in record.fields]
    return with_extras(snapshot.examples(dataset), dropped, {})


def metadata_entry(
    record: MetadataRecord, examples: pa.Table, chains: pa.Table, scores: Mapping[str, Scores]
) -> tuple[MetadataRecord, dict[str, bytes]]:
    """The record and files of a metadata entry. `record.fingerprint` and `examples` are without any baselines."""
    scores = {name: kept for name, item in scores.items() if (kept := item.meaning(record.label_means))}
    files = {f"{name}.safetensors": item.tensors for name, item in scores.items() if item.tensors}
    fields = {name: values for item in scores.values() for name, values in item.fields.items()}
    for name in record.target.fields if record.target else ():
        if name.lower() in fields:
            raise InputError(
                f"The dataset's target, {name!r}, has the name of a baseline's field. Rename that column and store "
                "the dataset again, or leave the baseline out with --only."
            )
    if scores:
        examples = with_extras(examples, [], fields)
        # Rounding moves the scores, so what decides them stands for them.
        fingerprint = digest(
            record.fingerprint, {name: key_of(item.settings) for name, item in scores.items()}
        )
        baselines = {
            name: BaselineRecord(settings=item.settings, cost=item.cost, fields=list(item.fields))
            for name, item in scores.items()
        }
        record = record.model_copy(
            update={
                "baselines": baselines,
                "before_baselines": record.fingerprint,
                "fingerprint": fingerprint,
                "extra_types": extra_types(examples["extra"].unique().to_pylist()),
            }
        )
    elif record.baselines:
        record = record.model_copy(update={"baselines": {}, "before_baselines": None})
    if record.excerpt_of:  # it is still an excerpt, but of no other dataset
        record = record.model_copy(update={"excerpt_of": record.fingerprint})
    return record, {"examples.parquet": to_parquet(examples), "chains.parquet": to_parquet(chains), **files}


def say_dropped(old: Dataset, record: MetadataRecord) -> None:
    """Name the baselines that a dataset has lost, once `record` has taken its place."""
    if names := [name for name in old.metadata.baselines if name not in record.baselines]:
        command = shlex.join(["ingest", "baselines", old.name, "--only", ",".join(names)])
        emit(
            [
                f"These baselines were of other rows, or of another question than the labels answer, and are "
                f"dropped: {listing(names)}. `{command}`, with the options that you gave it before, adds them again."
            ]
        )


def with_extras(
    examples: pa.Table, dropped: Sequence[str], added: Mapping[str, Any], kept: Collection[str] = ()
) -> pa.Table:
    """`examples` without some fields of `extra`, and with others, which have a value for each row.

    A row that has one of the fields in `kept` keeps its value.
    """
    if not (dropped or added):
        return examples
    renamed: dict[str, str] = {}

    def changed(row: int, text: str) -> str:
        extra = {name: value for name, value in json.loads(text).items() if name not in dropped}
        new = {name: values[row] for name, values in added.items() if name not in kept or name not in extra}
        return extra_json(with_fields(extra, new, renamed))

    parts = []
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        texts = examples["extra"][start : start + _ROWS_AT_ONCE].to_pylist()
        parts.append(pa.array([changed(row, text) for row, text in enumerate(texts, start)], pa.string()))
    emit(renaming_notes(renamed), 6)
    return examples.set_column(examples.schema.get_field_index("extra"), "extra", pa.chunked_array(parts))


def add_scores(snapshot: Snapshot, dataset: Dataset, name: str, scores: Scores) -> None:
    """Commit a baseline's scores, in place of any earlier ones. New labels or baselines meanwhile are kept.

    Raises:
        ConflictError: If the dataset no longer has the rows that were scored.
    """
    texts = snapshot.examples(dataset)["text_hash"]
    while True:
        newest = Snapshot(snapshot.storage, commits.latest(snapshot.storage))
        live = newest.find(dataset.name, dataset.model)
        is_same = live and live.states.fingerprint == dataset.states.fingerprint
        if not (live and is_same and newest.examples(live)["text_hash"].equals(texts)):
            raise ConflictError(
                f"{dataset.title} was replaced or removed meanwhile, so its {name} baseline was not stored. "
                "Run this again."
            )
        record, files = metadata_entry(
            live.metadata.model_copy(update={"fingerprint": live.metadata.origin.fingerprint}),
            without_scores(newest, live),
            newest.chains(live),
            held_scores(newest, live) | {name: scores},
        )
        with suppress(_OvertakenError):
            return replace_metadata(newest, live, f"the {name} baseline", record, files)


def replace_metadata(
    snapshot: Snapshot, old: Dataset, what: str, record: MetadataRecord, files: dict[str, bytes]
) -> None:
    """Commit a metadata entry in place of the one that it was made from, unless an equal one got in first."""

    def place(commit: Commit, entry: str) -> bool:
        live = find_dataset(commit, old.name, old.model)
        if live and live.metadata_id == old.metadata_id:
            commit.put_dataset(old.name, old.model, live.states_id, entry)
            return True
        if live and live.metadata.fingerprint == record.fingerprint:
            return False
        raise _OvertakenError(
            f"{old.title} was changed or removed by another writer meanwhile, so nothing was stored. If {what} "
            "would still fit it, run this again."
        )

    publish(snapshot.storage, f"{what} of {old.name!r}", record, files, place)
