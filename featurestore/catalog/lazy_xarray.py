"""A selection as a lazy xarray."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from featurestore.storage.states import Floats, Rows

Read = Callable[[Rows, list[int]], Floats]


class _States(BackendArray):
    def __init__(self, n_rows: int, layers: list[int], width: int, read: Read) -> None:
        self.layers, self.read = layers, read
        self.shape = (n_rows, len(layers), width)
        self.dtype = np.dtype("float32")

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._take)

    def _take(self, key: tuple[Any, ...]) -> Any:
        rows, layers = np.arange(self.shape[0])[key[0]], np.array(self.layers)[key[1]]
        states = self.read(np.atleast_1d(rows), np.atleast_1d(layers).tolist())
        return states.reshape(*rows.shape, *layers.shape, self.shape[2])[..., key[2]]


def data_array(meta: pa.Table, layers: list[int], width: int, read: Read) -> Any:
    coordinates = {name: ("example", meta[name].to_numpy()) for name in meta.column_names}
    lazy = indexing.LazilyIndexedArray(_States(len(meta), layers, width, read))
    states = xarray.Variable(("example", "layer", "width"), lazy)
    return xarray.Dataset({"hidden": states}, {"layer": layers, **coordinates})["hidden"]
