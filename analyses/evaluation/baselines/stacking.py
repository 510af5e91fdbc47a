"""Combining a few columns of numbers into one score, by logistic regression.

A dozen weak columns can spoil a strong one where the rows are few. So some columns are *optional*: they are penalised
as hard as the training rows' marginal likelihood asks for, which may leave the others alone.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from analyses.evaluation.evaluator import Pooling
from analyses.evaluation.experiment import Experiment
from analyses.utils.arrays import Array

Column = tuple[Array, Array]  # its values on the trained examples, and on the scored ones

_OPTIONAL_PENALTIES = (1e4, 256, 64, 16, 4, 1)


def _logistic(
    inputs: Array, labels: Array, weights: Array, penalties: Array, start: Array
) -> tuple[Array, float]:
    """The optimum by Newton's steps, and its log marginal likelihood by Laplace's method. Column 0 is the constant."""

    def loss(line: Array) -> float:
        return float(weights @ np.logaddexp(0, (1 - 2 * labels) * (inputs @ line)) + penalties @ line**2 / 2)

    line, lowest = start, loss(start)
    while True:
        chances = expit(inputs @ line)
        gradient = inputs.T @ (weights * (chances - labels)) + penalties * line
        hessian = (inputs.T * (weights * chances * (1 - chances))) @ inputs + np.diag(penalties)
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient < 1e-10 * lowest:
            return line - step, np.log(penalties[1:]).sum() / 2 - np.linalg.slogdet(hessian)[1] / 2 - lowest
        while (lower := loss(line - step)) > lowest:
            step /= 2
        line, lowest = line - step, lower


def stacked(
    experiment: Experiment,
    trained: Array,
    scored: Array,
    columns: Sequence[Column],
    optional: Sequence[Column] = (),
    balanced: bool = True,
) -> Array:
    """Log-odds for the `scored` examples. Without `optional` it is `StandardScaler → LogisticRegression(C=1)`.

    With `aggregate`, each column is pooled first, and every row gets the log-odds of its chain.
    """
    if not columns:
        return np.zeros(len(scored))
    examples, how = experiment.examples, experiment.query.aggregate
    pooling = Pooling(examples, trained, how)
    inputs, values = map(np.column_stack, zip(*columns, *optional, strict=True))
    inputs, values = pooling.scores(inputs), Pooling(examples, scored, how).scores(values)
    mean, scale = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    inputs = np.column_stack([np.ones(len(inputs)), (inputs - mean) / scale])
    target, weights = pooling.target(examples.target), np.ones(len(inputs))
    weights = target.balanced(weights) if balanced else weights
    if optional:  # unequal weights hold less evidence than their sum
        weights = weights * weights.sum() / (weights @ weights)
    fits, line = [], np.zeros(inputs.shape[1])
    for penalty in _OPTIONAL_PENALTIES if optional else (1,):
        # The constant's keeps the fit finite where pooling leaves one class.
        penalties = np.repeat([1e-8, 1.0, penalty], [1, len(columns), len(optional)])
        fits.append(_logistic(inputs, target.values, weights, penalties, line))
        line = fits[-1][0]
    line = max(fits, key=lambda fit: fit[1])[0]
    scores = ((values - mean) / scale * line[1:]).sum(axis=1) + line[0]  # row by row, so that equal rows tie
    return scores if how == "none" else scores[np.unique(examples.chains[scored], return_inverse=True)[1]]
