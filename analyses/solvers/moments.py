"""Ridge probes for many tall, overlapping sets of rows, from sums that they share.

Rows that lie in just the same sets form a *cell*, such as a fold or a held-out dataset. Each cell's Gram matrix is
made once, and a set's is the sum of its cells'. The sums are float64, as centring them cancels digits.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from analyses.data.features import Features
from analyses.solvers.lapack import Cholesky, gram
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import Array
from analyses.utils.execution import Tuning

_MOST_CELLS, _LEAST_CELLS = 24, 6  # that are held at once
_ROUNDING = 1e-12  # a column whose variance is a smaller share of its mean square is constant


def _room(width: int, tuning: Tuning) -> int:
    return min(_MOST_CELLS, tuning.matrix_bytes // (8 * width**2))


def suits(n_rows: int, width: int, tuning: Tuning) -> bool:
    return n_rows > width and _room(width, tuning) >= _LEAST_CELLS


def batches(sets: Sequence[Array], width: int, tuning: Tuning) -> Iterator[tuple[list[int], Array]]:
    """Runs of the sets whose cells fit in memory together, with the cell of every row."""
    size = 1 + max((rows[-1] for rows in sets), default=0)
    run, cells = list[int](), np.zeros(size, dtype=np.intp)
    for number, rows in enumerate(sets):
        is_member = np.bincount(rows, minlength=size)
        finer = 2 * cells + is_member
        finer = (np.cumsum(np.bincount(finer) > 0) - 1)[finer]
        if finer.max() >= _room(width, tuning):
            yield run, cells
            run, finer = [], is_member
        run, cells = [*run, number], finer
    if run:
        yield run, cells


def ridges(
    features: Features, sets: Sequence[Array], cells: Array, targets: Array, tuning: Tuning
) -> Iterator[tuple[Array, Array]]:
    """`StandardScaler → Ridge(alpha=width)` on each set of rows.

    Args:
        features: The states.
        sets: Rising rows. Each set is made of whole cells.
        cells: The cell of every row.
        targets: (all rows, labellings) values to predict.
        tuning: The size of a panel.

    Yields:
        For each set, (labellings, width) weights on raw states, and (labellings,) biases.
    """
    width, origin = features.width, features.take(sets[0][:1])[0].astype(np.float64)
    members = [np.flatnonzero(np.bincount(cells[rows])).tolist() for rows in sets]

    def sums_of(cell: int) -> tuple[Array, Array]:
        """The Gram matrix, and the products of 1 and the targets with the columns."""
        rows = np.flatnonzero(cells == cell)
        squares, products = np.zeros((width, width)), np.zeros((1 + targets.shape[1], width))
        for cut in row_panels(len(rows), 2 * width, tuning):
            panel = features.take(rows[cut]) - origin
            squares += gram(panel, of_rows=False)
            products += np.column_stack([np.ones(len(panel)), targets[rows[cut]]]).T @ panel
        return squares, products

    sums = {cell: sums_of(cell) for cell in set().union(*members)}
    for rows, (first, *others) in zip(sets, members, strict=True):
        squares, products = (part.copy() for part in sums[first])
        for cell in others:
            squares += sums[cell][0]
            products += sums[cell][1]
        mean, base = products[0] / len(rows), targets[rows].mean(axis=0)
        mean_square = squares.diagonal() / len(rows)
        variance = mean_square - mean**2
        varies = variance > _ROUNDING * mean_square
        squares -= np.outer(products[0], mean)
        squares.flat[:: width + 1] += width * np.where(varies, variance, 1 + mean_square)
        gradients = varies * (products[1:] - np.outer(base, products[0]))
        weights = varies * Cholesky(squares).solve_columns(gradients.T).T
        yield weights, base - weights @ (origin + mean)
