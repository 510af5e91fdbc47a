"""`store.relabel`: new labels for a stored dataset. Only its metadata entry is replaced."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError
from featurestore.options import RelabelOptions
from featurestore.storage.commits import now
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import JudgeRecord
from featurestore.storage.tables import summarise
from featurestore.writing.baseline_scores import (
    held_scores,
    metadata_entry,
    replace_metadata,
    say_dropped,
    with_extras,
    without_scores,
)
from featurestore.writing.dataset_writer import NewDataset
from featurestore.writing.label_table import LabelTable, match

_FEWEST_FLIPS = 5  # chains, that can suggest labels the wrong way round


class Label(NamedTuple):
    """A row's label. In a dataset with judges, the other two are fields of `extra`."""

    value: int | None
    labelled_by: str | None = None  # the key of the judge that gave it
    judge_note: str | None = None  # why a judge that was asked gave none


_JUDGE_FIELDS = Label._fields[1:]


@dataclass(frozen=True)
class RelabelResult:
    """What `relabel` did."""

    dataset: str
    """The dataset's name."""
    model: str
    """Its model."""
    status: str
    """`relabelled`, or `unchanged` if it had these labels already."""
    column: str
    """The table's column that the labels came from."""
    label_means: str
    """What label 1 means."""
    n_chains: int
    """Chains that the table speaks of."""
    n_chains_left_out: int
    """Chains that it does not speak of."""
    n_changed: int
    """Rows whose label changed."""
    n_positive: int
    """Rows of the whole dataset that have label 1."""
    n_negative: int
    """Rows that have label 0."""
    n_unlabelled: int
    """Rows that have no label."""
    warnings: list[str]
    """What was left out, emptied, skipped or assumed."""

    def __str__(self) -> str:
        return (
            f"{self.dataset} ({self.status}): took labels for {self.n_chains} chains from {self.column!r}, which "
            f"changed {self.n_changed} rows. It has {self.n_positive} rows labelled 1, {self.n_negative} labelled "
            f"0 and {self.n_unlabelled} unlabelled. Label 1 means {self.label_means}."
        )


def relabel(snapshot: Snapshot, dataset: Dataset, given: Any, options: RelabelOptions) -> RelabelResult:
    table, examples, meant = LabelTable.of(given), snapshot.examples(dataset), dataset.metadata.label_means
    column = table.label_column(options.label)
    labels = table.labels(column, options.positive)
    stated = table.label_means(column, options, meant)
    means = stated or meant
    judged, cautions = match(table, labels, dataset, examples, snapshot.chains(dataset), options)
    if all(label is None for label in judged.values()):
        raise InputError(
            f"The column {column!r} has no label for any chain of {dataset.name!r}. Fill it in, or name "
            "another with --label."
        )
    old, chain_ids = examples["label"].to_pylist(), examples["chain_id"].to_pylist()
    new = [judged.get(row, None if options.clear_others else label) for row, label in enumerate(old)]
    n_kept = sum(label is not None for row, label in enumerate(new) if row not in judged)
    if n_kept and means != meant:
        raise InputError(
            f"Label 1 means {means} in the table, which leaves out {n_kept} labelled rows in which it means "
            f"{meant}. Label those too, pass --clear-others to remove their labels, or use --positive to make "
            "the meanings agree."
        )
    replaced = [row for row, label in judged.items() if None not in (label, old[row])]
    flipped = [chain_ids[row] for row in replaced if judged[row] != old[row]]
    if stated is None and len(set(flipped)) >= _FEWEST_FLIPS and len(flipped) > len(replaced) / 2:
        raise InputError(
            f"The table reverses {len(flipped)} of the {len(replaced)} labels that it replaces, so its 1 may not "
            f"mean {meant}, as the dataset's does. Say what it means with --label-means."
        )
    n_chains = len({chain_ids[row] for row in judged})
    n_left_out = dataset.metadata.n_chains - n_chains
    if meant not in (means, "unknown"):
        cautions.append(f"Label 1 meant {meant}, and means {means} from here on.")
    if n_rows := len(old) - len(judged):
        fate = f"{n_kept} of those rows keep an earlier label; --clear-others removes it."
        cautions.append(
            f"The table leaves out {n_left_out} of the {dataset.metadata.n_chains} chains, and {n_rows} rows "
            f"in all. {fate if n_kept else 'Those rows are unlabelled.'}"
        )
    if emptied := [row for row, label in judged.items() if label is None]:
        cautions.append(
            f"The label is empty for {len(emptied)} rows of {len({chain_ids[row] for row in emptied})} chains, "
            f"so they are unlabelled; {sum(old[row] is not None for row in emptied)} of them had a label."
        )

    n_changed = sum(before != after for before, after in zip(old, new, strict=True))
    before = stored_labels(snapshot, dataset)
    # An export's own column still has a judge's labels wherever nobody changed them.
    is_restated = table.is_export and column == "label"
    after = [
        Label(value) if value != label.value or (row in judged and not is_restated) else label
        for row, (label, value) in enumerate(zip(before, new, strict=True))
    ]
    is_changed = after != before or means != meant
    if is_changed:
        note = f"Relabelled {n_chains} chains from the column {column!r} at {now()}. Label 1 means {means}."
        commit_labels(snapshot, dataset, after, means, note)
    return RelabelResult(
        dataset=dataset.name,
        model=dataset.model,
        status="relabelled" if is_changed else "unchanged",
        column=column,
        label_means=means,
        n_chains=n_chains,
        n_chains_left_out=n_left_out,
        n_changed=n_changed,
        n_positive=new.count(1),
        n_negative=new.count(0),
        n_unlabelled=new.count(None),
        warnings=cautions,
    )


def stored_labels(snapshot: Snapshot, dataset: Dataset) -> list[Label]:
    examples = snapshot.examples(dataset)
    values = examples["label"].to_pylist()
    if not dataset.metadata.judges:
        return list(map(Label, values))
    extras = map(json.loads, examples["extra"].to_pylist())
    return [Label(value, *map(extra.get, _JUDGE_FIELDS)) for value, extra in zip(values, extras, strict=True)]


def commit_labels(
    snapshot: Snapshot,
    old: Dataset,
    labels: Sequence[Label],
    means: str,
    note: str,
    new_judges: Mapping[str, JudgeRecord] | None = None,
    rubric: str | None = None,
) -> None:
    """Commit a label for each row. The dataset records a judge for as long as any row has its label.

    `rubric` is the question that the labels now answer, if they have a new one. Scores for any other are dropped.
    """
    counts = Counter(label.labelled_by for label in labels)
    judges = {
        key: judge.model_copy(update={"n_rows": counts[key]})
        for key, judge in {**old.metadata.judges, **(new_judges or {})}.items()
        if counts[key]
    }
    examples = with_extras(
        without_scores(snapshot, old),
        _JUDGE_FIELDS if old.metadata.judges else (),
        {name: [getattr(label, name) for label in labels] for name in _JUDGE_FIELDS if judges},
    )
    values = pa.array([label.value for label in labels], examples["label"].type)
    examples = examples.set_column(examples.schema.get_field_index("label"), "label", values)
    new = NewDataset(old.name, old.model, old.states, examples, snapshot.chains(old), means, {})
    record = old.metadata.model_copy(
        update={
            **summarise(examples),
            "fingerprint": new.fingerprint(),
            **({"judges": judges} if judges or old.metadata.judges else {}),
            "label_means": means,
            "notes": [*old.metadata.notes, note],
            # The ingest's request does not describe these labels, so a repeat with --replace has work to do.
            "request": None,
            "relabelled": old.metadata.relabelled or old.metadata.origin,
        }
    )
    scores = {
        name: item
        for name, item in held_scores(snapshot, old).items()
        if rubric is None or item.settings.get("rubric", rubric) == rubric
    }
    record, files = metadata_entry(record, examples, new.chains, scores)
    replace_metadata(snapshot, old, "the labels", record, files)
    say_dropped(old, record)
