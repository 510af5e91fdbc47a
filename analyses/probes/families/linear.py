"""The linear probes, each with the optimum of a scikit-learn estimator where there is one.

logistic    `LogisticRegression(C)`
ridge       `Ridge(alpha=1/C)` for numbers, and `RidgeClassifier` for classes
lda         `LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")`
mass-mean   the difference of the class means, on raw states. Among more classes, the nearest mean wins
"""

from functools import partial

import numpy as np

from analyses.data.targets import Target
from analyses.probes.probe import Probe
from analyses.probes.training import Family, TrainingSet
from analyses.solvers.lapack import Cholesky
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import Array

_CLASSES = ("binary", "classes")


def _shrinkage(scaled: Array) -> float:
    """Ledoit and Wolf (2004), for centred rows. Only the smaller of the two Gram matrices is formed."""
    n, width = scaled.shape
    lengths = np.einsum("ij,ij->i", scaled, scaled)
    squared_norm = np.square(scaled @ scaled.T if n < width else scaled.T @ scaled).sum() / n**2
    distance = squared_norm - (lengths.sum() / n) ** 2 / width
    noise = (lengths @ lengths / n - squared_norm) / n
    return float(np.clip(noise / distance, 0, 1)) if distance > 0 else 0.0


def _discriminant(features: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Weights and intercepts of each class's log-odds against the first. The priors are shares of `weights`."""
    means, priors, parts = [], [], []
    diagonal = np.zeros(features.shape[1])
    for label in np.unique(labels):
        shares = weights[labels == label]
        rows = features[labels == label]
        means.append(shares @ rows / shares.sum())
        priors.append(shares.sum() / weights.sum())
        rows = (rows - means[-1]) * np.sqrt(shares / shares.mean())[:, None]
        variance = np.einsum("ij,ij->j", rows, rows) / len(rows)
        varies = variance > 1e-24 * (1 + means[-1] ** 2)
        variance[~varies] = 1
        shrinkage = _shrinkage(rows / np.sqrt(variance))
        diagonal += priors[-1] * shrinkage * varies.mean() * variance
        parts.append(rows * np.sqrt(priors[-1] * (1 - shrinkage) / len(rows)))
    # The covariance is diag(diagonal) + rows.T @ rows. The floor only matters where nothing was shrunk.
    rows = np.concatenate(parts)
    diagonal = np.maximum(diagonal, 1e-10 * (np.einsum("ij,ij->", rows, rows) / len(diagonal) or 1))
    roots = np.sqrt(diagonal)
    gaps = (np.array(means) - means[0]).T
    size = np.sqrt(np.einsum("ij,ij->", features, features) / len(features))
    gaps[:, np.abs(gaps).max(axis=0) < 1e-13 * size] = 0  # the means differ only by rounding
    rows, gaps = rows / roots, gaps / roots[:, None]
    if len(rows) < len(diagonal):
        directions = gaps - rows.T @ Cholesky(rows @ rows.T + np.eye(len(rows))).solve_columns(rows @ gaps)
    else:
        directions = Cholesky(rows.T @ rows + np.eye(len(diagonal))).solve_columns(gaps)
    directions = directions / roots[:, None]
    middles = (np.array(means) + means[0]) / 2
    return directions, np.log(np.divide(priors, priors[0])) - np.einsum("ij,ji->i", middles, directions)


def _lda(data: TrainingSet, target: Target, C: float) -> Probe:
    weights, biases = data.reduced(
        lambda r: r.from_weights(*_discriminant(r.matrix.whole(), target.values, data.weights(target)))
    )
    return Probe.of_outputs(weights, biases, target)


def _mass_mean(data: TrainingSet, target: Target, C: float) -> Probe:
    (present, labels), weights = np.unique(target.values, return_inverse=True), data.weights(target)
    shares = np.eye(len(present))[:, labels] * weights / np.bincount(labels, weights)[:, None]
    # Differences from one row, so that equal rows give exactly no direction.
    origin = data.features.take(data.rows[:1])[0].astype(np.float64)
    means, reach = np.zeros((len(present), len(origin))), np.zeros(len(origin))
    for cut in row_panels(len(labels), len(origin), data.execution.tuning):
        panel = data.features.take(data.rows[cut]) - origin
        means += shares[:, cut] @ panel
        reach += shares[:, cut].sum(axis=0) @ np.abs(panel, out=panel)
    gaps = means - means[0]
    gaps[np.abs(gaps) < 1e-13 * reach] = 0  # means that differ only by their sums' rounding
    biases = -np.einsum("ij,ij->i", gaps, origin + (means + means[0]) / 2)
    return Probe.of_outputs(gaps, biases, target)


FAMILIES = {
    "logistic": Family(
        partial(TrainingSet.fit_penalised, squared=False),
        takes_C=True,
        ignores_rotation=True,
        gives_logits=True,
        tasks=_CLASSES,
        squared=False,
    ),
    "ridge": Family(
        partial(TrainingSet.fit_penalised, squared=True),
        takes_C=True,
        ignores_rotation=True,
        tasks=(*_CLASSES, "number"),
        squared=True,
    ),
    "lda": Family(_lda, gives_logits=True, tasks=_CLASSES),
    "mass-mean": Family(_mass_mean, uses_pca=False, tasks=_CLASSES),
}
