"""A training matrix that is visited a panel at a time, so that it need not fit in memory."""

from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from analyses.data.features import Features
from analyses.solvers.lapack import gram
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution, Tuning
from featurestore.errors import LimitError

R = TypeVar("R")

MAX_SIDE = 20_000  # of the square matrix that a fit factors


class ImpreciseError(ArithmeticError):
    """This precision is not enough for this fit."""


def row_panels(n_rows: int, width: int, tuning: Tuning) -> list[slice]:
    step = max(256, tuning.panel_values // width)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


class Panels:
    """(n, width). A wide one is cut into runs of columns, and a tall one into runs of rows."""

    is_kept = True  # in memory

    def __init__(self, matrix: Array, execution: Execution) -> None:
        self.n, self.width = matrix.shape
        self.dtype, self.execution, self.is_wide = matrix.dtype, execution, False
        self.cuts = row_panels(self.n, self.width, execution.tuning)
        self._kept: dict[int, Array] = {cut.start: matrix[cut] for cut in self.cuts}

    def _panel(self, cut: slice) -> Array:
        return self._kept[cut.start]

    def map(self, function: Callable[[slice, Array], R]) -> Iterator[R]:
        return self.execution.stream(lambda cut: function(cut, self._panel(cut)), self.cuts, most=4)

    def total(self, function: Callable[[slice, Array], Array]) -> Array:
        """The sum over panels, always in the same order."""
        parts = self.map(function)
        total = next(parts)
        if len(self.cuts) > 1 and not self.is_wide:
            total = total.astype(np.float64)
        for part in parts:
            total += part
        return total

    def dot(self, right: Array) -> Array:
        right = right.astype(self.dtype, copy=False)
        if self.is_wide:
            return self.total(lambda cut, panel: panel @ right[cut])
        product = np.empty((self.n, *right.shape[1:]), dtype=self.dtype)
        list(self.map(lambda cut, panel: np.matmul(panel, right, out=product[cut])))
        return product

    def transposed_dot(self, right: Array) -> Array:
        right = right.astype(self.dtype, copy=False)
        if self.is_wide:
            return np.concatenate(list(self.map(lambda _, panel: panel.T @ right)))
        return self.total(lambda cut, panel: panel.T @ right[cut])

    def squares_dot(self, right: Array) -> Array:
        """`transposed_dot` of a tall matrix's squared entries."""
        return self.total(lambda cut, panel: np.square(panel).T @ right[cut].astype(self.dtype, copy=False))

    def gram(self) -> Array:
        """Products of rows if it is wide, and of columns if it is tall: the smaller of the two. Upper triangle."""
        return self.total(lambda _, panel: gram(panel, self.is_wide)).astype(self.dtype, copy=False)

    def whole(self) -> Array:
        if self.n * self.width > 2**27:
            raise LimitError(
                f"This probe needs all {self.n} × {self.width} values in memory at once, which is past the "
                "limit. Use pca or max_train, or the logistic or ridge probe."
            )
        return np.concatenate(
            list(self.map(lambda _, panel: panel)), axis=int(self.is_wide), dtype=np.float64
        )


class Standardised(Panels):
    """Rows of states, scaled as scikit-learn's StandardScaler does: by their own statistics, or by `like`'s.

    `is_wide` asks for the products of rows even where they outnumber the columns.
    """

    def __init__(
        self,
        features: Features,
        rows: Array,
        dtype: DTypeLike,
        execution: Execution,
        like: Self | None = None,
        is_wide: bool = False,
    ) -> None:
        self.n, self.width, self.dtype, self.execution = len(rows), features.width, np.dtype(dtype), execution
        if min(self.n, self.width) > MAX_SIDE:
            raise LimitError(
                f"A fit on {self.n} rows of width {self.width} is past the limit: one of the two must be at "
                f"most {MAX_SIDE}. Set max_train, or concatenate fewer layers."
            )
        self.is_wide = is_wide or self.n <= self.width
        self.cuts = features.parts if self.is_wide else row_panels(self.n, self.width, execution.tuning)
        self._features, self._rows, self._kept = features, rows, {}
        self.is_kept = (
            len(self.cuts) == 1 or self.n * self.width * self.dtype.itemsize <= execution.tuning.matrix_bytes
        )
        self.mean: Array
        self.scale: Array
        self.mean, self.scale = (like.mean, like.scale) if like else self._statistics()

    def _raw(self, cut: slice) -> Array:
        panel = self._features.take(self._rows, cut) if self.is_wide else self._features.take(self._rows[cut])
        return panel.astype(self.dtype, copy=False)

    def _moments(self, cut: slice) -> tuple[Array, Array]:
        """The panel's column means, and sums of squared deviations."""
        panel = self._raw(cut)
        # Differences from one row are exact where a column hardly varies, and zero where it is constant.
        first = panel[0].copy()
        with np.errstate(over="ignore", invalid="ignore"):
            panel -= first
            offset = (np.ones(len(panel), dtype=self.dtype) @ panel) / len(panel)
            panel -= offset
            squares = np.einsum("ij,ij->j", panel, panel).astype(np.float64)
        tiny = np.flatnonzero(squares < 1e-30)
        if self.dtype == np.float32 and (not np.isfinite(squares).all() or panel[:, tiny].any()):
            raise ImpreciseError
        if self.is_kept and (self.is_wide or len(self.cuts) == 1):
            panel *= (1 / _deviation(squares, self.n)).astype(self.dtype)
            self._kept[cut.start] = panel
        return first.astype(np.float64) + offset, squares

    def _statistics(self) -> tuple[Array, Array]:
        means, squares = zip(*self.execution.stream(self._moments, self.cuts, most=4), strict=True)
        if self.is_wide:
            return np.concatenate(means), _deviation(np.concatenate(squares), self.n)
        sizes, offsets = np.array([cut.stop - cut.start for cut in self.cuts]), np.array(means) - means[0]
        offset = sizes @ offsets / self.n
        return means[0] + offset, _deviation(sum(squares) + sizes @ (offsets - offset) ** 2, self.n)

    def _panel(self, cut: slice) -> Array:
        if cut.start in self._kept:
            return self._kept[cut.start]
        columns = cut if self.is_wide else slice(None)
        panel, mean = self._raw(cut), self.mean[columns]
        rounded = mean.astype(self.dtype)
        panel -= rounded
        panel -= (mean - rounded).astype(self.dtype)
        panel *= (1 / self.scale[columns]).astype(self.dtype)
        if self.is_kept:
            self._kept[cut.start] = panel
        return panel

    def release(self) -> None:
        """Free the panels. They are read again if they are needed."""
        self._kept.clear()


def _deviation(squares: Array, n: int) -> Array:
    return np.where(squares > 0, np.sqrt(squares / n), 1.0)
