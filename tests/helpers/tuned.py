"""Queries without the refits of an interval, also made to take one of the solver's paths."""

import analyses
from analyses.api import ask
from analyses.utils.execution import Execution, Tuning

FLOAT64 = Tuning(float32_flops=float("inf"))
FLOAT32 = Tuning(float32_flops=0)
STREAMED = Tuning(float32_flops=0, panel_values=0, matrix_bytes=0, states_bytes=0)


def tuned(tuning, store, operation="auc", **options):
    return ask(operation, store, {"bootstrap": 0, **options}, execution=Execution(tuning=tuning))


def auc(store, **options):
    return analyses.auc(store, **{"bootstrap": 0, **options})
