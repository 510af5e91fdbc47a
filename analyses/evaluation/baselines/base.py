"""What a baseline is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from analyses.data.splits import Fit
from analyses.evaluation.experiment import Experiment
from analyses.utils.arrays import Array
from featurestore.errors import Caution

# From a fit and some examples to a score for each. It may read the labels of the fit's rows, and of no others.
Scorer = Callable[[Fit, Array], Array]


class UnavailableError(Exception):
    """The data lacks what a baseline needs. The message completes "There is no such baseline, because …"."""


class Baseline(Protocol):
    """A detector that is fitted on the probe's own folds. A subclass needs only `name`, `__init__` and `scores`."""

    name: str
    cost: float = 0  # extra model tokens for one example
    tasks: tuple[str, ...] = ("binary",)
    cautions: Sequence[Caution] = ()

    def __init__(self, experiment: Experiment) -> None:
        """Read what it needs of the rows of `experiment.pair`, or raise `UnavailableError`."""

    def scores(self, fit: Fit, rows: Array) -> Array:
        """A `Scorer`. A higher score speaks for label 1."""

    def columns(self) -> Sequence[Scorer]:
        """What it brings to the audit's combination of all baselines."""
        return [self.scores]

    def variants(self) -> Mapping[str, Scorer]:
        """The detectors that it chooses from, which the audit also shows."""
        return {}
