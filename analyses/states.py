"""What a probe sees of the rows: states of one or more layers, or the logit lens's probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from analyses.lapack import Array
from analyses.work import Work
from featurestore.errors import NotFoundError

if TYPE_CHECKING:
    from analyses.scene import Scene

HELD_BYTES = 3 * 2**28  # more than this is read from the store on each pass
_READ_ROWS = 1024


class States:
    """Rows by their number in the scene. `parts` are the runs of columns that can be taken alone."""

    layers: Sequence[int] = ()
    is_held = True  # in memory

    def __init__(self, matrix: Array) -> None:
        self.width = matrix.shape[1]
        self.parts = [slice(0, self.width)]
        self._matrix = matrix

    def take(self, rows: Array, part: slice | None = None) -> Array:
        """A copy, which the caller may change."""
        return self._matrix[rows]


class Layers(States):
    """Layers side by side. Only `needed` rows, which rise, can be taken."""

    def __init__(self, scene: Scene, layers: Sequence[int], needed: Array, center: str, work: Work) -> None:
        self._scene, self.layers, self._needed = scene, list(layers), needed
        self._each = scene.selection.width
        self.width = self._each * len(layers)
        self.parts = [slice(i * self._each, (i + 1) * self._each) for i in range(len(layers))]
        self._kinds = None if center == "none" else scene.kinds(center)
        self._means = [] if self._kinds is None else work.map(self._mean_of_kinds, self.layers)
        self._held: Array | None = None
        self.is_held = len(needed) * self.width * 4 <= HELD_BYTES
        if self.is_held:
            held = np.empty((len(layers), len(needed), self._each), dtype=np.float32)
            cuts = np.flatnonzero(np.diff(needed // _READ_ROWS, prepend=-1, append=-1))
            runs = [slice(start, stop) for start, stop in pairwise(cuts)]
            pieces = [(index, run) for index in range(len(layers)) for run in runs]
            work.map(lambda piece: self._read(piece[0], needed[piece[1]], held[piece]), pieces)
            self._held = held

    def _mean_of_kinds(self, layer: int) -> Array:
        kinds: Any = self._kinds
        sums = np.zeros((kinds.max() + 1, self._each))
        for start in range(0, len(kinds), _READ_ROWS):
            rows = np.arange(start, min(start + _READ_ROWS, len(kinds)))
            block = self._scene.selection.read_layer(rows, layer)
            for kind in np.unique(kinds[rows]):
                sums[kind] += block[kinds[rows] == kind].sum(axis=0, dtype=np.float64)
        return (sums / np.bincount(kinds)[:, None]).astype(np.float32)

    def _read(self, index: int, rows: Array, out: Array | None = None) -> Array:
        block = self._scene.selection.read_layer(rows, self.layers[index], out)
        if self._kinds is not None:
            block -= self._means[index][self._kinds[rows]]
        return block

    def take(self, rows: Array, part: slice | None = None) -> Array:
        if part is None and len(self.parts) > 1:
            return np.hstack([self.take(rows, part) for part in self.parts])
        index = 0 if part is None else part.start // self._each
        if self._held is None:
            return self._read(index, rows)
        return self._held[index].take(np.searchsorted(self._needed, rows), axis=0)


class Tokens(States):
    """Each row's next-token probabilities at some layers: a sparse matrix with a column for each token and layer."""

    def __init__(self, scene: Scene, layers: Sequence[int]) -> None:
        from scipy import sparse

        self.matrix = sparse.hstack(
            [
                sparse.vstack([self._stored(scene, item, layer) for item in scene.datasets])
                for layer in layers
            ],
            format="csr",
        )
        self.width, self.layers = self.matrix.shape[1], list(layers)

    @staticmethod
    def _stored(scene: Scene, dataset: Any, layer: int) -> Any:
        from scipy import sparse

        for entry, record in scene.snapshot.entries(kind="lens", of=dataset.states_id).items():
            table = scene.snapshot.table(
                entry, f"layer-{layer}.parquet", f"The logit lens of {dataset.name!r}"
            )
            ids, values = (
                table[name].combine_chunks().flatten().to_numpy() for name in ("ids", "probabilities")
            )
            starts = np.arange(len(table) + 1) * record["top"]
            return sparse.csr_array(
                (values.astype(np.float64), ids.copy(), starts), shape=(len(table), record["vocabulary"])
            )
        raise NotFoundError(
            f"{dataset.title} has no logit lens, which features=tokens reads. "
            f"Run `ingest lens --dataset {dataset.name}`."
        )
