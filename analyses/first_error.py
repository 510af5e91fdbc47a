"""The metric of ProcessBench and BIG-Bench Mistake: is the first flagged step the first wrong one?"""

from __future__ import annotations

import numpy as np

from analyses import statistics
from analyses.design import Pair
from analyses.judging import Judge
from analyses.lapack import Array
from analyses.metrics import estimates, share
from analyses.results import Estimate
from analyses.scene import Scene


def applies(scene: Scene, pair: Pair, asked: bool) -> bool:
    """For whole chains of steps in which 1 is an error: step-labelled files always, and others when asked."""
    datasets = pair.test.datasets
    if any(scene.meaning(dataset) != "error" for dataset in datasets):
        return False
    if not asked and any(dataset.states["prompt"].get("kind") != "steps" for dataset in datasets):
        return False
    in_its_chains = np.isin(scene.chains, scene.chains[pair.rows]) & (scene.labels >= 0)
    return bool(in_its_chains.sum() == len(pair.rows) and scene.integers("step")[pair.rows].max() > 1)


def _bounds(scene: Scene, rows: Array, scores: Array) -> tuple[Array, Array, Array]:
    """For each chain: one of its rows' places, and the thresholds `low <= t < high` that get it right.

    `high` is infinite for a clean chain. A step's score is the highest of its rows'.
    """
    _, first, chains = np.unique(scene.chains[rows], return_index=True, return_inverse=True)
    steps, wrong = scene.integers("step")[rows].astype(np.float64), scene.labels[rows] == 1
    first_wrong = np.full(len(first), np.inf)
    np.minimum.at(first_wrong, chains[wrong], steps[wrong])
    low, high = np.full(len(first), -np.inf), np.where(np.isinf(first_wrong), np.inf, -np.inf)
    for bound, own in ((low, steps < first_wrong[chains]), (high, steps == first_wrong[chains])):
        np.maximum.at(bound, chains[own], scores[own])
    return first, low, high


def best_threshold(scene: Scene, rows: Array, scores: Array) -> float | None:
    """The threshold with the best harmonic mean on these rows; None unless they hold wrong and clean chains."""
    _, low, high = _bounds(scene, rows, scores)
    is_clean = np.isinf(high)
    if is_clean.all() or not is_clean.any():
        return None
    distinct = np.unique(scores)
    cuts = np.append((distinct[1:] + distinct[:-1]) / 2, distinct[-1])

    def accuracy(own: Array) -> Array:
        can = own & (low < high)
        right = np.searchsorted(np.sort(low[can]), cuts, "right") - np.searchsorted(
            np.sort(high[can]), cuts, "right"
        )
        return right / own.sum()

    return float(cuts[np.argmax(_harmonic(accuracy(~is_clean), accuracy(is_clean)))])


def _harmonic(first: Array, second: Array) -> Array:
    return 2 * first * second / np.maximum(first + second, 1e-300)


def first_error_metrics(judge: Judge, scores: Array, thresholds: dict[int, float]) -> dict[str, Estimate]:
    """`scores` are of the pair's rows, and `thresholds` of its folds."""
    scene, pair, options = judge.scene, judge.pair, judge.options
    margins = scores - np.array([thresholds[fold] for fold in pair.folds.tolist()])
    first, low, high = _bounds(scene, pair.rows, margins)
    is_right, is_clean = (low <= 0) & (high > 0), np.isinf(high)
    units = scene.groups[pair.rows[first]] if options.resample == "groups" else first
    resamples = statistics.Resamples([units], options.bootstrap, options.seed)

    def statistic(counts: Array) -> dict[str, Array]:
        weights = counts[resamples.units[0]].astype(np.float64)
        wrong, clean = share(weights, is_right, ~is_clean), share(weights, is_right, is_clean)
        return {
            "first_error_accuracy_wrong": wrong,
            "first_error_accuracy_clean": clean,
            "first_error_harmonic_mean": _harmonic(wrong, clean),
        }

    return estimates(statistic, resamples)
