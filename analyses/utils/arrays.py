"""The type of a NumPy array of any shape and dtype, orthonormal bases of a few columns, and grouping."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")
R = TypeVar("R")

NOTHING = 1e-10  # of a sum of squares. What is left below that share is rounding.


def span(columns: Array, whole: float | None = None) -> Array:
    """An orthonormal basis of the columns. `whole` is the sum of squares of what they are the remains of."""
    values, vectors = np.linalg.eigh(columns.T @ columns)
    used = values > NOTHING * (values.sum() if whole is None else whole)
    return columns @ (vectors[:, used] / np.sqrt(values[used]))


def beyond(columns: Array, basis: Array) -> Array:
    """The columns, less what an orthonormal basis explains."""
    return columns - basis @ (basis.T @ columns)


def grouped(items: Iterable[T], key: Callable[[T], R]) -> dict[R, list[T]]:
    groups: dict[R, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
