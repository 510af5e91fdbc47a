"""Combining a few columns, such as other detectors' scores, by logistic regression."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtri

from analyses.data.features import Features
from analyses.data.splits import Fit, Pair
from analyses.evaluation.engine import Engine
from analyses.evaluation.pooling import ChainPooling
from analyses.probes.training import TrainingSet
from analyses.utils.arrays import Array
from featurestore.query import Fitting

# For one fit and some rows that it scores: the values of its inner pair's rows, and those of the rows.
# Neither may depend on the label of the row that it is for, nor on that of any row outside the fit.
Column = Callable[[Fit, Array], tuple[Array, Array]]


def measured(engine: Engine, values: Array, rows: Array) -> Column:
    """A measurement of each example, as normal scores of its ranks among `rows`, so that no long tail rules a fit."""
    known = np.sort(values[rows])
    ranks = np.searchsorted(known, values, "left") + np.searchsorted(known, values, "right")
    normal = ndtri((ranks + 1) / (2 * len(known) + 2))
    return lambda fit, scored: (normal[engine.splitter.inner_pair(fit).rows], normal[scored])


def cross_fitted(engine: Engine, scores: Callable[[Fit, Array], Array]) -> Column:
    """From a detector's scores of some rows under a fit."""
    return lambda fit, scored: (engine.splitter.inner_pair(fit).gathered(scores), scores(fit, scored))


def stacked(engine: Engine, pair: Pair, columns: Sequence[Column], balanced: bool = True) -> Array:
    """Log-odds for the pair's rows. Each fit learns the combination on out-of-fold values of its own rows.

    With `aggregate`, each column is pooled first, and every row gets the log-odds of its chain.
    """
    options, examples, how = Fitting(pca=0, balanced=balanced), engine.examples, engine.options.aggregate

    def scores(fit: Fit, rows: Array) -> Array:
        inner, own = map(np.column_stack, zip(*(column(fit, rows) for column in columns), strict=True))
        trained = engine.splitter.inner_pair(fit).rows
        target, places = examples.target.take(trained), np.arange(len(rows))
        if how != "none":
            (order, runs), places = (
                examples.in_order(trained),
                np.unique(examples.chains[rows], return_inverse=True)[1],
            )
            target = target.take(order).pooled(runs)
            inner, own = (
                np.apply_along_axis(ChainPooling(examples, at).pool, 0, values, how)
                for at, values in ((trained, inner), (rows, own))
            )
        data = TrainingSet(Features(inner), np.arange(len(inner)), options, engine.execution)
        return data.fit_penalised(target, 1.0, squared=False).score(own)[places]

    return pair.gathered(scores) if columns else np.zeros(len(pair.rows))
