"""`interval=refit`: how often it holds the truth on simulated data, and what it costs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER, REPEATS, Line, race, running, start

_WIDTH, _TRAIN_ROWS, _TEST_ROWS = 200, 200, 400
# How many standard deviations apart the classes lie in each column.
_NONE = np.zeros(_WIDTH)
_USUAL = 0.5 * (np.arange(_WIDTH) < 20)
_OTHER = 1.0 * (np.arange(_WIDTH) // 40 == 1)
# The signal in the training rows and, for a transfer, in the test rows.
SIGNALS = {
    "cross-fit, no signal": [_NONE],
    "cross-fit, signal": [_USUAL],
    "transfer, the same signal": [_USUAL, _USUAL],
    "transfer, a weaker signal and another": [_USUAL, 0.6 * _USUAL + _OTHER],
    "transfer, only another signal": [_USUAL, _OTHER],
}


class Coverage(NamedTuple):
    share: float  # of the runs whose interval holds the mean AUC of all runs
    width: float  # the mean, as a multiple of 3.92 standard deviations of the runs' AUCs


def simulate(folder: Path, case: str, runs: int) -> dict[str, Coverage]:
    """For each kind of interval. Each run is a layer of fresh states, so that one sweep answers them all."""
    rng, store = np.random.default_rng(list(SIGNALS).index(case)), featurestore.open(folder, create=True)
    names = ["train", "test"][: len(SIGNALS[case])]
    for name, n, signal in zip(names, (_TRAIN_ROWS, _TEST_ROWS), SIGNALS[case], strict=False):
        labels = np.arange(n) % 2
        states = rng.normal(size=(n, runs, _WIDTH)) + (labels - 0.5)[:, None, None] * signal
        meta = {"label": labels, "group_id": [f"{name}{row}" for row in range(n)]}
        store.add(name, states / np.sqrt(np.arange(1, _WIDTH + 1)), meta, model="simulated")
    found = {}
    for interval in ("test", "refit"):
        with warnings.catch_warnings(action="ignore"):
            table = analyses.sweep(
                store, train="train", test=names[-1], probe="ridge", interval=interval
            ).table
        auc, low, high = (table[name].to_numpy() for name in ("auc", "ci_low", "ci_high"))
        holds = (low <= auc.mean()) & (auc.mean() <= high)
        found[interval] = Coverage(holds.mean(), (high - low).mean() / (3.92 * auc.std(ddof=1)))
    return found


def coverage() -> Iterator[Line]:
    for number, case in enumerate(SIGNALS):
        test, refit = simulate(FOLDER / "scratch" / str(number), case, 200).values()
        yield Line(
            f"Coverage of 200 runs: {case}",
            f"refit: {refit.share:.1%}",
            f"test: {test.share:.1%}",
            f"{refit.width:.2f}× the ideal width",
            "90%, within 1.6×",
            refit.share >= 0.9 and refit.width <= 1.6,
        )


def cost() -> Iterator[Line]:
    from benchmarks import data

    with running(start("ours", "ours:auc", store=data.wide_store())) as (ours,):
        for name in ("hard", "easy"):
            seconds = {}
            for interval in ("test", "refit"):
                race((ours,), {"dataset": name, "layer": 27, "interval": interval}, 2 * REPEATS + 1)
                seconds[interval] = ours.median
            ratio = seconds["refit"] / seconds["test"]
            times = (f"{interval}: {seconds[interval]:.2f} s" for interval in ("refit", "test"))
            own, other = times
            yield Line(
                f"One new /auc, refit, {name}",
                own,
                other,
                f"{ratio:.1f}× its time",
                "within 12×",
                ratio <= 12,
            )
