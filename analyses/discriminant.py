"""Linear discriminant analysis with Ledoit-Wolf shrinkage, as scikit-learn's `solver="lsqr", shrinkage="auto"`."""

from __future__ import annotations

import numpy as np

from analyses.lapack import Array, Cholesky


def _shrinkage(scaled: Array) -> float:
    """Ledoit and Wolf (2004), for centred rows. Only the smaller of the two Gram matrices is formed."""
    n, width = scaled.shape
    lengths = np.einsum("ij,ij->i", scaled, scaled)
    squared_norm = np.square(scaled @ scaled.T if n < width else scaled.T @ scaled).sum() / n**2
    distance = squared_norm - (lengths.sum() / n) ** 2 / width
    noise = (lengths @ lengths / n - squared_norm) / n
    return float(np.clip(noise / distance, 0, 1)) if distance > 0 else 0.0


def discriminant(features: Array, labels: Array, weights: Array) -> tuple[Array, float]:
    """Weights and intercept of the log-odds. The classes' priors are their shares of `weights`."""
    means, priors, parts = [], [], []
    diagonal = np.zeros(features.shape[1])
    for label in (0, 1):
        own = weights[labels == label]
        rows = features[labels == label]
        means.append(own @ rows / own.sum())
        priors.append(own.sum() / weights.sum())
        rows = (rows - means[-1]) * np.sqrt(own / own.mean())[:, None]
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
    rows, gap = rows / roots, (means[1] - means[0]) / roots
    if len(rows) < len(diagonal):
        direction = gap - rows.T @ Cholesky(rows @ rows.T + np.eye(len(rows))).solve(rows @ gap)
    else:
        direction = Cholesky(rows.T @ rows + np.eye(len(diagonal))).solve(gap)
    direction /= roots
    return direction, float(np.log(priors[1] / priors[0]) - direction @ (means[0] + means[1]) / 2)
