"""What a commit says about one dataset."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from featurestore.errors import InputError
from featurestore.storage.commits import Commit
from featurestore.storage.entries import from_parquet, read_file
from featurestore.storage.objects import Storage
from featurestore.storage.records import DatasetRecord, DefaultTarget, MetadataRecord, StatesRecord

if TYPE_CHECKING:
    import pyarrow as pa

POSITIONS = ("intermediate", "final", "answer", "last")

# The SQL type of each field of `extra`. It is None where datasets disagree, so that no one column can stand for it.
Fields = Mapping[str, str | None]


class StateSpace(NamedTuple):
    """What states must share for one direction to mean the same in them. No query mixes two spaces."""

    weights_id: str
    site: str
    width: int


def weights_ids(states: Any) -> set[str]:
    """Of a record of states or a saved probe: its id, and the same with hub commits, as other stores may have it."""
    commits = [(states.source or {}).get(key) for key in ("revision", "adapter_revision")]
    parts = (commit or part for part, commit in zip_longest(states.weights_id.split("+"), commits))
    return {states.weights_id, "+".join(filter(None, parts))}


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    model: str
    states_id: str
    metadata_id: str
    states: StatesRecord
    metadata: MetadataRecord

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.states.layers)

    @property
    def space(self) -> StateSpace:
        return StateSpace(self.states.weights_id, self.states.site, self.states.width)

    @property
    def target(self) -> DefaultTarget | None:
        """What stands for its label, for as long as no row has a 0 or a 1."""
        counts = self.metadata.counts
        return None if counts["n_positive"] or counts["n_negative"] else self.metadata.target

    @property
    def whole(self) -> str:
        """Its fingerprint, or for an excerpt that of the dataset with all its layers."""
        return self.metadata.excerpt_of or self.metadata.fingerprint

    @property
    def title(self) -> str:
        return f"Dataset {self.name!r} of {self.model}"

    def table(self, storage: Storage, name: str) -> pa.Table:
        """Its `examples` or its `chains`."""
        return from_parquet(
            read_file(storage, self.metadata_id, self.metadata, f"{name}.parquet", self.title)
        )

    def row(self) -> dict[str, Any]:
        """Its row in the catalog's `datasets` table."""
        states, prompt = self.states, self.states.prompt
        return {
            "dataset": self.name,
            "model": self.model,
            "weights_id": states.weights_id,
            "dtype": states.dtype,
            "site": states.site,
            "read": prompt.get("read"),
            "template": prompt.get("template"),
            "chat": bool(prompt.get("chat")),
            "fingerprint": self.metadata.fingerprint,
            **self.metadata.counts,
            "n_chains": self.metadata.n_chains,
            "layers": list(self.layers),
            "last_layer": states.last_layer,
            "width": states.width,
            "label_means": self.metadata.label_means,
            "created": self.metadata.created,
            "zarr_path": f"entries/{self.states_id}/hidden.zarr",
        }

    def summary(self) -> dict[str, Any]:
        """Its row, with its slices and with what stands for a label that is not binary."""
        target = self.target
        return {
            **self.row(),
            "slices": self.slices(),
            "target": target and ",".join(target.fields),
            "task": target and target.task,
        }

    def provenance(self) -> dict[str, Any]:
        """What a result records of the data that it was computed from."""
        row, whole = self.row(), self.metadata.excerpt_of
        identity = {
            key: row[key] for key in ("dataset", "model", "weights_id", "dtype", "site", "fingerprint")
        }
        return identity | {"excerpt_of": whole} if whole else identity

    def slices(self) -> list[dict[str, Any]]:
        """The names that select part of it, with their label counts."""
        return [
            {"slice": f"step{value}" if column == "step" else value, "kind": column, **counts}
            for column in ("position", "step", "format")
            for value, counts in self.metadata.slices[column].items()
        ]


def _dataset(commit: Commit, item: DatasetRecord) -> Dataset:
    records = commit.record(item.states, StatesRecord), commit.record(item.metadata, MetadataRecord)
    return Dataset(item.dataset, item.model, item.states, item.metadata, *records)


def datasets_of(commit: Commit) -> list[Dataset]:
    return [
        _dataset(commit, item)
        for item in sorted(commit.datasets, key=lambda item: (item.dataset, item.model))
    ]


def find_dataset(commit: Commit, name: str, model: str) -> Dataset | None:
    named = (item for item in commit.datasets if (item.dataset, item.model) == (name, model))
    return next((_dataset(commit, item) for item in named), None)


def check_name(name: str) -> str:
    """Refuse a name that a slice could not refer to."""
    if (
        not isinstance(name, str)
        or not 0 < len(name) <= 200
        or name != name.strip()
        or not name.isprintable()
    ):
        problem = "must be 1 to 200 printable characters with no space at either end"
    elif ":" in name or "," in name:
        problem = "cannot hold ':' or ',', which slices use"
    elif name in POSITIONS or re.fullmatch(r"step\d+", name):
        problem = "cannot be the name of a position or a step"
    else:
        return name
    raise InputError(f"A dataset's name {problem}, so {name!r} will not do. Choose another with --name.")


def fields_of(datasets: Iterable[Dataset]) -> Fields:
    """The fields that SQL can name. It ignores case, so of a dataset's `Size` and `size` it sees the first."""
    from featurestore.storage.tables import RESERVED  # it imports pyarrow, which is slow

    spellings: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for dataset in datasets:
        taken = set(RESERVED)
        for name, kind in dataset.metadata.extra_types.items():
            if name and name.isprintable() and name.lower() not in taken:
                taken.add(name.lower())
                spellings[name.lower()].add((name, kind))
    fields = {}
    for pairs in spellings.values():
        name, kind = min(pairs)
        is_numeric = pairs == {(name, "BIGINT"), (name, "DOUBLE")}
        fields[name] = kind if len(pairs) == 1 else "DOUBLE" if is_numeric else None
    return fields
