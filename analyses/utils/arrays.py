"""The type of a NumPy array of any shape and dtype, and orthonormal bases of a few columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NOTHING = 1e-10  # of a sum of squares. What is left below that share is rounding.


def span(columns: Array, whole: float | None = None) -> Array:
    """An orthonormal basis of the columns. `whole` is the sum of squares of what they are the remains of."""
    values, vectors = np.linalg.eigh(columns.T @ columns)
    used = values > NOTHING * (values.sum() if whole is None else whole)
    return columns @ (vectors[:, used] / np.sqrt(values[used]))


def beyond(columns: Array, basis: Array) -> Array:
    """The columns, less what an orthonormal basis explains."""
    return columns - basis @ (basis.T @ columns)
