"""The metric of ProcessBench and BIG-Bench Mistake: is the first flagged step the first wrong one?"""

from collections.abc import Mapping, Sequence

import numpy as np

from analyses.data.examples import Examples
from analyses.data.splits import Fit, Pair
from analyses.evaluation.bootstrap import Resamples, Statistic, estimates, mean
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.results import Estimate
from analyses.utils.arrays import Array, grouped
from featurestore.errors import InputError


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
    for bound, chosen in ((low, steps < first_wrong[chains]), (high, steps == first_wrong[chains])):
        np.maximum.at(bound, chains[chosen], scores[chosen])
    return first, low, high


def _best_threshold(examples: Examples, rows: Array, scores: Array) -> float:
    """The threshold with the best harmonic mean on these rows."""
    _, low, high = _bounds(examples, rows, scores)
    is_clean = np.isinf(high)
    if is_clean.all() or not is_clean.any():
        raise InputError("The training rows do not hold both wrong and clean chains.")
    distinct = np.unique(scores)
    cuts = np.append((distinct[1:] + distinct[:-1]) / 2, distinct[-1])

    def accuracy(chosen: Array) -> Array:
        can = chosen & (low < high)
        right = np.searchsorted(np.sort(low[can]), cuts, "right") - np.searchsorted(
            np.sort(high[can]), cuts, "right"
        )
        return right / chosen.sum()

    return float(cuts[np.argmax(_harmonic(accuracy(~is_clean), accuracy(is_clean)))])


def _harmonic(first: Array, second: Array) -> Array:
    return 2 * first * second / np.maximum(first + second, 1e-300)


def _statistics(examples: Examples, rows: Array, margins: Array, units: Array) -> dict[str, Statistic]:
    """`margins` are the rows' scores less their thresholds."""
    first, low, high = _bounds(examples, rows, margins)
    is_right, is_clean = (low <= 0) & (high > 0), np.isinf(high)
    wrong, clean = (mean(is_right, units[first], among) for among in (~is_clean, is_clean))
    harmonic = Statistic(
        lambda counts: _harmonic(wrong(counts), clean(counts)), min(wrong.n_groups, clean.n_groups)
    )
    return {
        "first_error_accuracy_wrong": wrong,
        "first_error_accuracy_clean": clean,
        "first_error_harmonic_mean": harmonic,
    }


def metrics(
    experiment: Experiment, scores: Sequence[Array], layers: Mapping[Fit, Sequence[int]]
) -> dict[str, Estimate]:
    """From the scores of the evaluator's pairs. Each threshold is set out of fold on its probe's training rows."""
    examples, evaluator, query = experiment.examples, experiment.evaluator, experiment.query
    thresholds = {}
    for chosen, outer in grouped(fits_of(evaluator.pairs), lambda fit: tuple(layers[fit])).items():
        inner = [experiment.splitter.inner_pair(fit) for fit in outer]
        inner_scores, _ = experiment.engine.run(
            inner, dict.fromkeys(fits_of(inner), chosen), query.test_layer
        )
        for fit, pair, out_of_fold in zip(outer, inner, inner_scores, strict=True):
            thresholds[fit] = _best_threshold(examples, pair.rows, out_of_fold)
    rows = evaluator.rows
    units = examples.groups[rows] if query.resample == "groups" else examples.chains[rows]
    resamples = Resamples([units], query.bootstrap, query.seed)
    cuts = evaluator.scores(lambda fit, scored: np.full(len(scored), thresholds[fit]))
    each = [_statistics(examples, rows, margins, resamples.units[0]) for margins in np.subtract(scores, cuts)]
    return estimates(
        {name: evaluator.over_pairs([of_pair[name] for of_pair in each]) for name in each[0]}, resamples
    )
