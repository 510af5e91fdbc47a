"""What a probe family is.

To add one, write a module in this folder that defines `FAMILY`, and add its name to `featurestore.query.PROBES`.
`mass_mean.py` is an example on raw states, and `lda.py` one on standardised principal components.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from analyses.data.features import TokenProbabilities
from analyses.data.targets import Target
from analyses.probes.descent.network import Architecture
from analyses.probes.erasure import Erased
from analyses.probes.probe import Probe
from analyses.probes.training import TrainingSet
from featurestore.query import Fitting


@dataclass(frozen=True)
class Family:
    """`fit(training set, its rows' target, C)` returns a fitted probe, and may run on several threads at once.

    A family that is trained by gradient descent has a `network` in its place, and all of its folds learn together.
    """

    fit: Callable[[TrainingSet, Target, float], Probe] | None
    network: Architecture | None = None
    takes_C: bool = False
    uses_pca: bool = True  # it fits on `TrainingSet.reduced`, and not on raw features
    ignores_rotation: bool = False  # it needs no principal components where all of them would be kept
    uses_seed: bool = False  # its fit depends on `options.seed`
    gives_logits: bool = False
    tasks: tuple[str, ...] = ("binary",)  # the kinds of target that it fits

    @classmethod
    def of_network(cls, network: Architecture) -> Family:
        return cls(None, network, uses_pca=False, uses_seed=True, gives_logits=True)

    def train(self, data: TrainingSet, target: Target, C: float) -> Probe:
        """`fit`, as a probe of raw features: through any eraser, or after choosing among token probabilities."""
        if self.fit is None:
            raise TypeError("A network is trained by Engine.train_networks.")
        if isinstance(data.features, Erased):
            return data.features.on_raw(self.fit(data, target, C))
        if not isinstance(data.features, TokenProbabilities):
            return self.fit(data, target, C)
        columns, dense = data.features.select(data.rows, target.values)
        chosen = TrainingSet(
            dense,
            np.arange(len(data.rows)),
            data.options,
            data.execution,
            row_weights=data.row_weights,
            rotate=not self.ignores_rotation,
        )
        return self.fit(chosen, target, C).after(lambda sparse: sparse[:, columns].toarray())


def family_named(name: str) -> Family:
    return import_module(f"analyses.probes.{name.replace('-', '_')}").FAMILY


def family_of(options: Fitting) -> Family:
    if isinstance(options.probe, str):
        return family_named(options.probe)
    return import_module("analyses.probes.classifier").family(options.probe)
