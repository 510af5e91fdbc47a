"""Default intervals: how often they hold the truth on simulated data."""

import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER, Line

_WIDTH, _ROWS, _RUNS = 30, 300, 200
# How many standard deviations apart the classes lie in each column.
_USUAL = 0.6 * (np.arange(_WIDTH) < 6)
_OTHER = 1.0 * (np.arange(_WIDTH) // 10 == 1)
# The signal in the training rows and, for a transfer, in the test rows.
_SIGNALS = {
    "cross-fit": [_USUAL],
    "transfer": [_USUAL, 0.6 * _USUAL + _OTHER],
    "cross-fit, no signal": [0 * _USUAL],
    "transfer, AUC near 1": [2.2 * _USUAL] * 2,
}
_POSITIVE_SHARES = {"balanced": 0.5, "rare": 0.08}
_GROUP_SIZES = {"even": [2], "uneven": [1, 1, 1, 1, 1, 1, 2, 2, 5, 15]}


class Case(NamedTuple):
    signal: str
    classes: str
    groups: str


CASES = [
    *(Case(*case) for case in product(list(_SIGNALS)[:2], _POSITIVE_SHARES, _GROUP_SIZES)),
    Case("cross-fit, no signal", "balanced", "uneven"),
    Case("transfer, AUC near 1", "rare", "even"),
]


class Coverage(NamedTuple):
    share: float  # of the runs whose interval holds the mean AUC of all runs
    width: float  # the mean, as a multiple of 3.92 standard deviations of the runs' AUCs


def _add(store: featurestore.Store, name: str, case: Case, signal: np.ndarray, runs: int) -> None:
    """Half of the noise is shared within a group, and so is the label of most of its rows."""
    rng = np.random.default_rng([CASES.index(case), name == "test"])
    groups = np.repeat(np.arange(_ROWS), np.resize(_GROUP_SIZES[case.groups], _ROWS))[:_ROWS]
    leaning = rng.normal(size=_ROWS)[groups] + rng.normal(size=_ROWS) / 2
    labels = (leaning > np.quantile(leaning, 1 - _POSITIVE_SHARES[case.classes])).astype(int)
    shared, single = rng.normal(size=(2, _ROWS, runs, _WIDTH)) / np.sqrt(2)
    states = shared[groups] + single + (labels - 0.5)[:, None, None] * signal
    store.add(
        name, states, {"label": labels, "group_id": [f"{name}{group}" for group in groups]}, model="simulated"
    )


def simulate(folder: Path, case: Case, runs: int) -> dict[str, Coverage]:
    """For each kind of interval. Each run is a layer of fresh states, so that one sweep answers them all."""
    store, signals = (
        featurestore.open(folder, create=True),
        dict(zip(("train", "test"), _SIGNALS[case.signal], strict=False)),
    )
    for name, signal in signals.items():
        _add(store, name, case, signal, runs)
    coverages = {}
    for interval in ("test", "refit"):
        with warnings.catch_warnings(action="ignore"):
            table = analyses.sweep(
                store, train="train", test=list(signals)[-1], probe="ridge", interval=interval
            ).table
        auc, low, high = (table[name].to_numpy() for name in ("auc", "ci_low", "ci_high"))
        holds = (low <= auc.mean()) & (auc.mean() <= high)
        coverages[interval] = Coverage(holds.mean(), (high - low).mean() / (3.92 * auc.std(ddof=1)))
    return coverages


def coverage() -> Iterator[Line]:
    for number, case in enumerate(CASES):
        test, refit = simulate(FOLDER / "scratch" / str(number), case, _RUNS).values()
        yield Line(
            f"Coverage of {_RUNS} runs: {', '.join(case)}",
            f"refit: {refit.share:.1%}",
            f"test: {test.share:.1%}",
            f"{refit.width:.2f}× the ideal width",
            "90%",
            refit.share >= 0.9,
        )
