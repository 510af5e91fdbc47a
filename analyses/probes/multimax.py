"""A small network with ten heads on each token. A chain's score is the sum of each head's maximum."""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes.descent.network import Architecture
from analyses.probes.family import Family
from analyses.utils.arrays import Array


def pooling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    highest, slopes = runs.argmax(outputs), np.zeros_like(outputs)
    np.put_along_axis(slopes, highest, 1, axis=2)
    return np.take_along_axis(outputs, highest, axis=2).sum(axis=1), slopes


FAMILY = Family.of_network(Architecture("multimax", pooling, units=(100, 100, 10), rates=((0.03,),)))
