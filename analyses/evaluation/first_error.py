"""The metric of ProcessBench and BIG-Bench Mistake: is the first flagged step the first wrong one?"""

from __future__ import annotations

import numpy as np

from analyses.data.examples import Examples
from analyses.data.splits import Pair
from analyses.evaluation.bootstrap import Resamples, estimates, mean
from analyses.evaluation.diagnostics import few_groups
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.pooling import ChainPooling
from analyses.results import Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution


def applies(examples: Examples, pair: Pair, asked: bool) -> bool:
    """For whole chains of steps in which 1 is an error: step-labelled files always, and others when asked."""
    datasets = pair.test.datasets
    if any(examples.meaning(dataset) != "error" for dataset in datasets):
        return False
    if not asked and any(dataset.states.prompt.get("kind") != "steps" for dataset in datasets):
        return False
    in_its_chains = np.isin(examples.chains, examples.chains[pair.rows]) & examples.target.known
    return bool(in_its_chains.sum() == len(pair.rows) and examples.integers("step")[pair.rows].max() > 1)


def _bounds(examples: Examples, rows: Array, scores: Array) -> tuple[Array, Array, Array]:
    """For each chain: one of its rows' places, and the thresholds `low <= t < high` that get it right.

    `high` is infinite for a clean chain. A step's score is the highest of its rows'.
    """
    _, first, chains = np.unique(examples.chains[rows], return_index=True, return_inverse=True)
    steps, wrong = examples.integers("step")[rows].astype(np.float64), examples.target.values[rows] == 1
    first_wrong = np.full(len(first), np.inf)
    np.minimum.at(first_wrong, chains[wrong], steps[wrong])
    low, high = np.full(len(first), -np.inf), np.where(np.isinf(first_wrong), np.inf, -np.inf)
    for bound, own in ((low, steps < first_wrong[chains]), (high, steps == first_wrong[chains])):
        np.maximum.at(bound, chains[own], scores[own])
    return first, low, high


def best_threshold(examples: Examples, rows: Array, scores: Array) -> float | None:
    """The threshold with the best harmonic mean on these rows; None unless they hold wrong and clean chains."""
    _, low, high = _bounds(examples, rows, scores)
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


def first_error_metrics(
    evaluator: Evaluator, scores: Array, thresholds: dict[int, float], bootstrap: int
) -> dict[str, Estimate]:
    """`scores` are of the pair's rows, and `thresholds` of its folds."""
    examples, pair, options = evaluator.examples, evaluator.pair, evaluator.options
    margins = scores - np.array([thresholds[fold] for fold in pair.folds.tolist()])
    first, low, high = _bounds(examples, pair.rows, margins)
    is_right, is_clean = (low <= 0) & (high > 0), np.isinf(high)
    units = examples.groups[pair.rows[first]] if options.resample == "groups" else first
    resamples = Resamples([units], bootstrap, options.seed)
    wrong, clean = (mean(is_right, resamples.units[0], among) for among in (~is_clean, is_clean))
    statistics = {
        "first_error_accuracy_wrong": wrong,
        "first_error_accuracy_clean": clean,
        "first_error_harmonic_mean": lambda counts: _harmonic(wrong(counts), clean(counts)),
    }
    return estimates(statistics, resamples)


def cautions(evaluator: Evaluator) -> list[Caution]:
    """Nearly every chain has clean steps, so the count of their groups says nothing of the clean chains."""
    examples, pair = evaluator.examples, evaluator.pair
    chains = ChainPooling(examples, pair.rows)
    is_clean = chains.pool(evaluator.labels) == 0
    groups = examples.groups[pair.rows[chains.last][is_clean]]
    name = f"{pair.test.name}, counted by chain for first-error accuracy,"
    return few_groups(name, np.zeros_like(groups), groups) if evaluator.options.bootstrap else []
