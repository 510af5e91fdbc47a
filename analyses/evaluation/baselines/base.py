"""What a baseline is."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from scipy.special import ndtri

from analyses.data.splits import Fit
from analyses.evaluation.evaluator import Scorer
from analyses.evaluation.experiment import Experiment
from analyses.utils.arrays import Array
from featurestore.errors import Caution


class UnavailableError(Exception):
    """The data lacks what a baseline needs. The message completes "There is no such baseline, because …".

    It has none where `ingest baselines` was not run, which is usual, and no cause for a warning.
    """


class Baseline(Protocol):
    """A detector that is fitted on the probe's own folds. A subclass needs only `name`, `__init__` and `scores`."""

    name: str
    cost: float | None = 0  # extra model tokens for one example; None if they are not known
    tasks: tuple[str, ...] = ("binary",)
    cautions: Sequence[Caution] = ()
    unscored: Array = np.empty(0)  # the test rows that it has no score of its own for

    def __init__(self, experiment: Experiment) -> None:
        """Read what it needs of `experiment.rows`, or raise `UnavailableError`."""

    def scores(self, fit: Fit, rows: Array) -> Array:
        """A `Scorer`. A higher score speaks for label 1."""

    def prepare(self, fits: Iterable[Fit]) -> None:
        """These fits will be asked for scores, and may be quicker to make together."""
        return

    def columns(self) -> Sequence[Scorer]:
        """What it brings to the audit's combination of all baselines."""
        return [self.scores]

    def variants(self) -> Mapping[str, Scorer]:
        """The detectors that it chooses from, which the audit also shows."""
        return {}


def measured(values: Array, rows: Array) -> Scorer:
    """A measurement of each example, as normal scores of its ranks among `rows`, so that no long tail rules a fit."""
    known = np.sort(values[rows])
    ranks = np.searchsorted(known, values, "left") + np.searchsorted(known, values, "right")
    normal = ndtri((ranks + 1) / (2 * len(known) + 2))
    return lambda _, scored: normal[scored]
