"""What a probe sees of the rows: states of one or more layers, or the logit lens's probabilities."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from analyses.data.examples import Examples
from analyses.data.sequences import Runs, Sequences
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import LensRecord

_KEPT_TOKENS = 50
_READ_ROWS, _READ_CHAINS = 1024, 128


class Features:
    """Rows by their number in `Examples`. `parts` are the runs of columns that can be taken alone."""

    layers: Sequence[int] = ()
    is_held = True  # in memory

    def __init__(self, matrix: Array) -> None:
        self.width = matrix.shape[1]
        self.parts = [slice(0, self.width)]
        self._matrix = matrix

    def take(self, rows: Array, part: slice | None = None) -> Array:
        """A copy, which the caller may change."""
        return self._matrix[rows]

    def ragged(self, rows: Array) -> tuple[Array, Runs]:
        """The rows' vectors end to end, and the run of each. Only `TokenStates` has more than one for a row."""
        return self.take(rows), Runs(np.ones(len(rows), dtype=np.int64))

    def pieces(self, rows: Array) -> list[slice]:
        """Cuts of the rows that are small enough for `ragged`."""
        return Runs(np.ones(len(rows), dtype=np.int64)).pieces(self.width)


def _pooled(states: Array, runs: Runs, how: str) -> list[Array]:
    return [
        chain.max(axis=0) if how == "max" else chain.mean(axis=0, dtype=np.float64)
        for chain in runs.split(states)
    ]


class HiddenStates(Features):
    """Layers side by side. Only `needed` rows, which rise, can be taken.

    Where the examples are sequences, their states are centred first and then pooled by `pool`.
    """

    def __init__(
        self,
        examples: Examples,
        layers: Sequence[int],
        needed: Array,
        center: str,
        execution: Execution,
        pool: str = "mean",
    ) -> None:
        self._sequences, self._pool, examples = examples.sequences, pool, examples.stored
        self._examples, self.layers, self._needed = examples, list(layers), needed
        self._each = examples.selection.width
        self.width = self._each * len(layers)
        self.parts = [slice(i * self._each, (i + 1) * self._each) for i in range(len(layers))]
        self._mean_index = None if center == "none" else examples.mean_index(center)
        self._means = [] if self._mean_index is None else execution.map(self._means_at, self.layers)
        self._held: Array | None = None
        self.is_held = len(needed) * self.width * 4 <= execution.tuning.states_bytes
        if self.is_held:
            held = np.empty((len(layers), len(needed), self._each), dtype=np.float32)
            cuts = np.flatnonzero(
                np.diff(needed // (_READ_CHAINS if self._sequences else _READ_ROWS), prepend=-1, append=-1)
            )
            runs = [slice(start, stop) for start, stop in pairwise(cuts)]
            pieces = [(index, run) for index in range(len(layers)) for run in runs]
            execution.map(lambda piece: self._read(piece[0], needed[piece[1]], held[piece]), pieces)
            self._held = held

    def _means_at(self, layer: int) -> Array:
        mean_index: Any = self._mean_index
        sums = np.zeros((mean_index.max() + 1, self._each))
        for start in range(0, len(mean_index), _READ_ROWS):
            rows = np.arange(start, min(start + _READ_ROWS, len(mean_index)))
            states = self._examples.selection.read_layer(rows, layer)
            for index in np.unique(mean_index[rows]):
                sums[index] += states[mean_index[rows] == index].sum(axis=0, dtype=np.float64)
        return (sums / np.bincount(mean_index)[:, None]).astype(np.float32)

    def _read(self, index: int, rows: Array, out: Array | None = None) -> Array:
        sequences = self._sequences
        if sequences is None or self._pool == "last":
            return self._read_stored(index, sequences.last[rows] if sequences else rows, out)
        out = np.empty((len(rows), self._each), dtype=np.float32) if out is None else out
        for cut in Runs(sequences.sizes[rows]).pieces(self._each):
            members, runs = sequences.members(rows[cut])
            out[cut] = _pooled(self._read_stored(index, members), runs, self._pool)
        return out

    def _read_stored(self, index: int, rows: Array, out: Array | None = None) -> Array:
        states = self._examples.selection.read_layer(rows, self.layers[index], out)
        if self._mean_index is not None:
            states -= self._means[index][self._mean_index[rows]]
        return states

    def take(self, rows: Array, part: slice | None = None) -> Array:
        if part is None and len(self.parts) > 1:
            return np.hstack([self.take(rows, part) for part in self.parts])
        index = 0 if part is None else part.start // self._each
        if self._held is None:
            return self._read(index, rows)
        return self._held[index].take(np.searchsorted(self._needed, rows), axis=0)


class TokenStates(Features):
    """Sequences with all of their states, for probes that pool for themselves. Others `take` the mean state.

    It counts as held even where `stored` is not, since a chain's rows are neighbours and are read together anyway.
    """

    def __init__(
        self, examples: Examples, layers: Sequence[int], needed: Array, center: str, execution: Execution
    ) -> None:
        self._sequences = cast(Sequences, examples.sequences)
        rows = np.unique(examples.stored_rows(needed))
        self.stored = HiddenStates(examples.stored, layers, rows, center, execution)
        self.width, self.parts, self.layers = self.stored.width, self.stored.parts, self.stored.layers

    def ragged(self, rows: Array) -> tuple[Array, Runs]:
        members, runs = self._sequences.members(rows)
        return self.stored.take(members), runs

    def pieces(self, rows: Array) -> list[slice]:
        return Runs(self._sequences.sizes[rows]).pieces(self.width)

    def take(self, rows: Array, part: slice | None = None) -> Array:
        means = [mean for cut in self.pieces(rows) for mean in _pooled(*self.ragged(rows[cut]), "mean")]
        return np.array(means, dtype=np.float32)[:, part or slice(None)]

    def chains(self, rows: Array) -> Iterator[Array]:
        """Each one's (tokens, width) states in turn, in float64."""
        for cut in self.pieces(rows):
            states, runs = self.ragged(rows[cut])
            yield from (chain.astype(np.float64) for chain in runs.split(states))


class TokenProbabilities(Features):
    """Each row's next-token probabilities at some layers: a sparse matrix with a column for each token and layer."""

    def __init__(self, examples: Examples, layers: Sequence[int]) -> None:
        from scipy import sparse

        self.matrix = sparse.hstack(
            [
                sparse.vstack([self._stored(examples, item, layer) for item in examples.datasets])
                for layer in layers
            ],
            format="csr",
        )
        self.width, self.layers = self.matrix.shape[1], list(layers)

    def select(self, rows: Array, labels: Array) -> tuple[Array, Features]:
        """The columns with the largest |Cohen's d| on these rows, and the rows' values in them."""
        matrix = self.matrix[rows]
        seen = np.unique(matrix.indices)
        matrix = matrix[:, seen]
        sides = [matrix[labels == label] for label in (0, 1)]
        means = [side.sum(axis=0) / side.shape[0] for side in sides]
        squares = sum(s.power(2).sum(axis=0) - s.shape[0] * m**2 for s, m in zip(sides, means, strict=True))
        # The floor is far below any real spread, and keeps rounding from ranking a constant probability.
        pooled = np.sqrt(np.maximum(squares / max(len(labels) - 2, 1), 1e-14 * (means[0] + means[1]) ** 2))
        cohens_d = np.abs(means[1] - means[0]) / np.maximum(pooled, 1e-300)
        kept = np.sort(np.argsort(-cohens_d, kind="stable")[:_KEPT_TOKENS])
        return seen[kept], Features(matrix[:, kept].toarray())

    @staticmethod
    def _stored(examples: Examples, dataset: Dataset, layer: int) -> Any:
        from scipy import sparse

        for entry, record in examples.snapshot.derived(LensRecord, dataset.states_id).items():
            table = examples.snapshot.table(
                entry, f"layer-{layer}.parquet", f"The logit lens of {dataset.name!r}"
            )
            ids, values = (
                table[name].combine_chunks().flatten().to_numpy() for name in ("ids", "probabilities")
            )
            starts = np.arange(len(table) + 1) * record.top
            return sparse.csr_array(
                (values.astype(np.float64), ids.copy(), starts), shape=(len(table), record.vocabulary)
            )
        raise NotFoundError(
            f"{dataset.title} has no logit lens, which features=tokens reads. "
            f"Run `ingest lens --dataset {dataset.name}`."
        )
