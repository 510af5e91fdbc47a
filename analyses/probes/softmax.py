"""A weighted mean of the tokens' scores, whose weights are the softmax of those scores."""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes import attention
from analyses.probes.descent.network import Architecture
from analyses.probes.family import Family
from analyses.utils.arrays import Array
from featurestore.probes.aggregates import TEMPERATURE


def pooling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    scores, slopes = attention.pooling(np.concatenate([outputs, outputs / TEMPERATURE], axis=1), runs)
    return scores, slopes[:, :1] + slopes[:, 1:] / TEMPERATURE


FAMILY = Family.of_network(Architecture("softmax", pooling, units=(1,), rates=((0.1,), (1.0,))))
