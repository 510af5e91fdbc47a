"""The rows that one query is about: their target, groups and chains."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses.data import columns, duplicates
from analyses.data.sequences import Runs, Sequences
from analyses.data.targets import require_one_value
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, listing
from featurestore.probes import SavedProbe
from featurestore.probes.checks import token_kind
from featurestore.query import Fitting
from featurestore.selection import chosen_rows
from featurestore.storage.datasets import Dataset
from featurestore.utils.hashing import text_hash

# A slice's name, and the condition on its rows.
SliceKey = tuple[str, str | None]


@dataclass(frozen=True, eq=False)
class Slice:
    name: str
    datasets: tuple[Dataset, ...]
    rows: Array  # the labelled ones, rising
    unlabelled: Array

    @property
    def all_rows(self) -> Array:
        """With the unlabelled ones, rising."""
        return np.sort(np.concatenate([self.rows, self.unlabelled]))


def _require_one_dataset(datasets: Sequence[Dataset], names: Sequence[str]) -> None:
    """Positions and steps that name no dataset must be of the same one as the others."""
    pieces = dict.fromkeys(piece.strip() for name in names for piece in name.split(","))
    terms = {piece: slices.resolve(datasets, piece)[0] for piece in pieces}
    parts = {piece: term.dataset.name for piece, term in terms.items() if term.column in ("position", "step")}
    named = {dataset for piece, dataset in parts.items() if ":" in piece}
    unnamed = {
        piece: dataset for piece, dataset in parts.items() if ":" not in piece and dataset not in named
    }
    if unnamed and len(set(parts.values())) > 1:
        raise InputError(
            f"These slices lie in different datasets: {listing(f'{p} in {d}' for p, d in parts.items())}. "
            f"If that is meant, write {listing(f'{d}:{p}' for p, d in unnamed.items())}."
        )


def but_last(layers: list[int], last: int | None) -> list[int]:
    """Without the model's last hidden state, unless there is no other."""
    return [layer for layer in layers if layer != last] or layers


class Examples(columns.Columns):
    """Every row of the query's datasets, numbered through. The keywords are the query's options.

    After `by_chain`, an example is a sequence, which `sequences` makes of the examples of `stored`.
    """

    sequences: Sequences | None = None
    made_of: Self | None = None
    is_whole: Array | bool = True  # whether a sequence has all of its chain's rows

    def __init__(
        self,
        snapshot: Snapshot,
        wanted: Sequence[SliceKey],
        execution: Execution,
        *,
        model: str | None,
        dataset: str | None,
        flip: str | None,
        target: str,
        group_by: str | None,
        counts_chains: bool = False,
        task: str = "binary",
        probe_means: str | None = None,
    ) -> None:
        chosen = {
            key: dict(chosen_rows(snapshot, key[0], dataset, model, None, key[1]))
            for key in dict.fromkeys(wanted)
        }
        if dataset is None:
            _require_one_dataset(slices.narrow(snapshot.datasets, None, model), [name for name, _ in chosen])
        for (name, where), parts in chosen.items():
            if not (n_rows := sum(map(len, parts.values()))):
                raise InputError(f"No row of {name!r} meets the condition {where!r}. Loosen it.")
            chains = (pc.unique(snapshot.examples(d)["chain_id"].take(rows)) for d, rows in parts.items())
            execution.admit(name, n_rows, sum(map(len, chains)) if counts_chains else None)
        used = {dataset for parts in chosen.values() for dataset in parts}
        super().__init__(
            snapshot, [dataset for dataset in snapshot.datasets if dataset in used], target, flip
        )
        self._require_same_meaning(probe_means)
        starts = dict(
            zip(self.datasets, np.cumsum([0, *(d.states.n_rows for d in self.datasets)]), strict=False)
        )
        members = {
            key: np.sort(np.concatenate([starts[dataset] + part for dataset, part in parts.items()]))
            for key, parts in chosen.items()
        }
        self.target, self.cautions = self._read_target(task, np.concatenate(list(members.values())))
        self.given_groups, self.group_names = duplicates.codes(self._group_ids(group_by))
        # An ingest's states are the same just where its tokens are, so only states made elsewhere are read.
        keys = self.key_table(None if all(d.states.prompt for d in self.datasets) else self.layers()[-1])
        numbers = [duplicates.codes(column)[0] for column in keys.columns]
        self.groups = duplicates.joined_groups(self.given_groups, numbers, self.dataset_index)
        self.keys = np.column_stack(numbers[:-1])  # one equal state among a chain's makes no copy of it

        self.slices: dict[SliceKey, Slice] = {}
        for key, rows in members.items():
            known = self.target.known[rows]
            datasets = tuple(dataset for dataset in self.datasets if dataset in chosen[key])
            self.slices[key] = Slice(key[0], datasets, rows[known], rows[~known])
            if self.target.kind != "binary":
                self.cautions += columns.left_out("The target", key[0], int((~known).sum()), len(rows))

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        query: Fitting,
        wanted: Sequence[SliceKey],
        model: str | None,
        execution: Execution,
    ) -> Self:
        options = {name: getattr(query, name) for name in ("dataset", "flip", "target", "group_by")}
        options["task"] = dict(query).get("task", "binary")
        wanted = [*wanted, *([(query.erase_on, None)] if query.erase_on else [])]
        examples = cls(snapshot, wanted, execution, model=model, counts_chains=query.scores_chains, **options)
        for part in examples.slices.values() if query.target == "label" else ():
            if not len(part.rows) and part.name != query.erase_on and (default := part.datasets[0].target):
                raise InputError(
                    f"{part.name!r} has no binary labels: its target is {listing(default.fields)} ({default.task}). "
                    "Ask evaluate, or give a comparison as the target."
                )
        return examples.by_chain() if query.fits_chains else examples

    @property
    def stored(self) -> Self:
        """With an example for each stored row."""
        return self if self.made_of is None else self.made_of

    def in_order(self, rows: Array) -> tuple[Array, Runs]:
        """The order that lays these rows' sequences end to end, and the run of each."""
        chains = self.chains[rows]
        order = np.lexsort([*(self.integers(name)[rows] for name in ("step", "token_index")), chains])
        return order, Runs(np.unique(chains, return_counts=True)[1])

    def _sequences_of(self, rows: Array) -> dict[tuple[int, bytes], Array]:
        order, runs = self.in_order(rows)
        return {(int(self.chains[run[0]]), run.tobytes()): run for run in runs.split(rows[order])}

    def by_chain(self) -> Self:
        """An example for each sequence of each slice, labelled by any of its rows and described by its last.

        Every whole chain is an example too, so that the folds are the same as for rows, whatever the slices.
        """
        whole = self._sequences_of(np.arange(len(self)))
        of_slice = {key: self._sequences_of(s.all_rows) for key, s in self.slices.items()}
        members = whole | {key: rows for chosen in of_slice.values() for key, rows in chosen.items()}
        numbers = {key: number for number, key in enumerate(sorted(members))}
        sequences, pooled = Sequences([members[key] for key in numbers]), copy.copy(self)
        rows, runs = sequences.members(np.arange(len(numbers)))
        pooled.sequences, pooled.made_of, pooled.slices = sequences, self, {}
        pooled.is_whole = np.array([key in whole for key in numbers])
        pooled.meta, pooled.target = self.meta.take(sequences.last), self.target.take(rows).pooled(runs)
        for name in ("dataset_index", "groups", "given_groups", "chains", "keys"):
            setattr(pooled, name, getattr(self, name)[sequences.last])
        is_mixed = runs.max(self.groups[rows] != runs.spread(pooled.groups))
        for key, part in self.slices.items():
            chosen = np.array([numbers[sequence] for sequence in of_slice[key]])
            if is_mixed[chosen].any():
                chain = pooled.meta["chain_id"][int(chosen[is_mixed[chosen]][0])].as_py()
                raise InputError(
                    f"The rows of chain {chain!r} lie in several groups, so it cannot be pooled and kept on one side "
                    "of a split. Give each chain one group, for instance by group_by=chain_id."
                )
            stored, chosen_runs = sequences.members(chosen)
            require_one_value(self.target.take(stored), chosen_runs, part.name)
            known = pooled.target.take(chosen).known
            pooled.slices[key] = Slice(part.name, part.datasets, chosen[known], chosen[~known])
        return pooled

    def stored_rows(self, rows: Array) -> Array:
        """Those of `stored` that these examples are made of."""
        return self.sequences.members(rows)[0] if self.sequences else rows

    def __len__(self) -> int:
        return len(self.meta)

    def values(self, expression: str, datasets: Sequence[Dataset] | None = None) -> list[Any]:
        values = super().values(expression, datasets)
        return [values[row] for row in self.sequences.last] if self.sequences else values

    def _within_dataset(self, column: str) -> Array:
        codes, distinct = duplicates.codes(self.meta[column])
        return np.unique(self.dataset_index * (len(distinct) + 1) + codes + 1, return_inverse=True)[1]

    @cached_property
    def chains(self) -> Array:
        return self._within_dataset("chain_id")

    def key_table(self, layer: int | None) -> pa.Table:
        targets = np.nan_to_num(self.target.values)
        return pa.concat_tables(
            duplicates.keys_of(self.snapshot, dataset, targets[self.dataset_index == index], layer)
            for index, dataset in enumerate(self.datasets)
        )

    def repeats(self, rows: Array, others: Array) -> Array:
        """Whether each of the rows has the text, states or question of one of the others."""
        return np.any([(key[rows] >= 0) & np.isin(key[rows], key[others]) for key in self.keys.T], axis=0)

    def hashes(self, rows: Array, layer: int) -> Array:
        """(keys, rows), by which a saved probe of this layer knows its training rows again. 0 is none."""
        stored, rows = self.stored, self.sequences.last[rows] if self.sequences else rows
        keys = stored.key_table(layer).drop_columns("state").take(rows).to_pydict()
        owners = [self.datasets[index].metadata.fingerprint for index in stored.dataset_index[rows]]
        places = zip(keys["text"], owners, stored.integers("row")[rows], strict=True)
        keys["text"] = [text or f"{owner}:{row}" for text, owner, row in places]
        groups = [stored.meta["group_id"].take(rows), self.group_names.take(stored.given_groups[rows])]

        @cache
        def hashed(kind: str, value: object) -> int:
            """52 bits, which JSON readers keep exactly."""
            return 0 if value is None else int(text_hash(f"{kind}:{value}")[:13], 16)

        kinds = [*(("group", names.to_pylist()) for names in groups), *keys.items()]
        return np.array([[hashed(kind, value) for value in values] for kind, values in kinds])

    def seen_by(self, probe: SavedProbe, rows: Array) -> Array:
        """Whether each row shares a group, text, states or question with the probe's training rows."""
        return self.is_among(
            probe.seen, rows, probe.layer if probe.layer in self.layers() else self.layers()[-1]
        )

    def is_among(self, hashes: Array, rows: Array, layer: int) -> Array:
        """Whether each row has one of these, which `hashes` made of other rows."""
        return np.asarray(np.isin(self.hashes(rows, layer), hashes[hashes != 0]).any(axis=0))

    def mean_index(self, center: str) -> Array:
        """For each row, which mean is subtracted from it."""
        return self.dataset_index if center == "dataset" else self._within_dataset(center)

    def rows_of(self, datasets: Sequence[Dataset]) -> Array:
        """Their rows, or their whole chains."""
        indexes = [self.datasets.index(dataset) for dataset in datasets]
        return np.flatnonzero(np.isin(self.dataset_index, indexes) & self.is_whole)

    def layers(self, wanted: Sequence[int] | None = None) -> list[int]:
        """`wanted`, checked. By default all that every dataset holds."""
        return slices.shared_layers(self.datasets, wanted)

    def candidate_layers(self, wanted: Sequence[int] | None) -> list[int]:
        """The layers that a choice inside the folds considers."""
        return but_last(self.layers(), self.last_layer) if wanted is None else self.layers(wanted)

    def provenance(self) -> list[dict[str, Any]]:
        return [dataset.provenance() for dataset in self.datasets]

    def token_kinds(self, part: Slice) -> dict[str, float]:
        counts: Counter[str] = Counter()
        tokens = self.stored.meta["token"].take(self.stored_rows(part.rows))
        for item in tokens.drop_null().value_counts().to_pylist():
            counts[token_kind(item["values"])] += item["counts"]
        return {kind: count / counts.total() for kind, count in counts.items()}
