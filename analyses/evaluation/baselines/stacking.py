"""Combining a few columns, such as other detectors' scores, by logistic regression."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from analyses.data.features import Features
from analyses.evaluation.baselines.base import Scorer
from analyses.evaluation.engine import Engine
from analyses.evaluation.pooling import ChainPooling
from analyses.probes.training import TrainingSet
from analyses.utils.arrays import Array
from featurestore.query import Fitting


def measured(values: Array, rows: Array) -> Scorer:
    """A measurement of each example, as normal scores of its ranks among `rows`, so that no long tail rules a fit."""
    known = np.sort(values[rows])
    ranks = np.searchsorted(known, values, "left") + np.searchsorted(known, values, "right")
    normal = ndtri((ranks + 1) / (2 * len(known) + 2))
    return lambda _, scored: normal[scored]


def stacked(
    engine: Engine,
    trained: Array,
    scored: Array,
    columns: Sequence[tuple[Array, Array]],
    balanced: bool = True,
) -> Array:
    """Log-odds for the `scored` examples, from a fit on the `trained` ones. Each column has its values on both.

    With `aggregate`, each column is pooled first, and every row gets the log-odds of its chain.
    """
    if not columns:
        return np.zeros(len(scored))
    examples, how = engine.examples, engine.options.aggregate
    inputs, values = map(np.column_stack, zip(*columns, strict=True))
    target, places = examples.target.take(trained), np.arange(len(scored))
    if how != "none":
        chains = ChainPooling(examples, trained)
        target, inputs = chains.target(target, ""), chains.pool(inputs, how)
        values = ChainPooling(examples, scored).pool(values, how)
        places = np.unique(examples.chains[scored], return_inverse=True)[1]
    data = TrainingSet(
        Features(inputs), np.arange(len(inputs)), Fitting(pca=0, balanced=balanced), engine.execution
    )
    return data.fit_penalised(target, 1.0, squared=False).score(values)[places]
