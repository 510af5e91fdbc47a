"""A selection as a lazy xarray."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

if TYPE_CHECKING:
    from featurestore.selection import Selection


class _States(BackendArray):
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.shape = (len(selection), len(selection.layers), selection.width)
        self.dtype = np.dtype("float32")

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Any:
        rows, layers = np.arange(self.shape[0])[key[0]], np.array(self.selection.layers)[key[1]]
        states = self.selection._read(np.atleast_1d(rows), np.atleast_1d(layers).tolist())
        return states.reshape(*rows.shape, *layers.shape, self.shape[2])[..., key[2]]


def data_array(selection: Selection) -> Any:
    coordinates = {name: ("example", selection.meta[name].to_numpy()) for name in selection.meta.column_names}
    states = xarray.Variable(("example", "layer", "width"), indexing.LazilyIndexedArray(_States(selection)))
    return xarray.Dataset({"hidden": states}, {"layer": selection.layers, **coordinates})["hidden"]
