"""A network of single rows, with one hidden layer."""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes.descent.network import Architecture
from analyses.probes.family import Family
from analyses.utils.arrays import Array


def pooling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    return outputs[:, 0], np.ones_like(outputs)


FAMILY = Family.of_network(Architecture("none", pooling, units=(100, 1), rates=((0.03,),)))
