"""Whether new rows come from the same source as those that set a probe's threshold.

Each side gives one random row of each group. Those are independent, however large and alike the groups are, so rank
tests keep their level. A row is kept as its score and a few sums of its state's columns.
"""

import numpy as np

from analyses.data.examples import Examples
from analyses.data.features import HiddenStates
from analyses.evaluation.monitoring import Scored
from analyses.results import Shift
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.probes.fields import STATE_SUMS

LEVEL = 0.01
_LEAST_GROUPS, _MOST_GROUPS = 10, 5000


def one_of_each(groups: Array) -> Array:
    """The places of one random member of each group."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(groups))
    return np.sort(rng.permutation(order[np.unique(groups[order], return_index=True)[1]])[:_MOST_GROUPS])


def summarised(scores: Array, states: Array) -> Array:
    """(rows, 1 + STATE_SUMS). Sum k is of the columns k, k + STATE_SUMS, k + 2 × STATE_SUMS and so on."""
    sums = (states[:, k::STATE_SUMS].sum(axis=1, dtype=np.float64) for k in range(STATE_SUMS))
    return np.column_stack([scores, *sums])


def sample_of(examples: Examples, scored: Scored, layer: int, execution: Execution) -> Array:
    """One of each group, `summarised`. A sequence has its mean state, and a chain of rows its last stored one."""
    sample = scored.only(one_of_each(scored.groups))
    states = HiddenStates(examples, [layer], np.sort(sample.rows), "none", execution)
    return summarised(sample.scores, states.take(sample.rows))


def count_repeated(reference: Array, new: Array) -> int:
    """How many of the new rows are in the reference, by their states' sums."""
    known = {row.tobytes() for row in reference[:, 1:].astype(np.float32)}
    return sum(row.tobytes() in known for row in new[:, 1:].astype(np.float32))


def shift_between(reference: Array, new: Array, threshold: float, may_hold_positives: bool) -> Shift:
    """Four tests, which share the level equally.

    Positives among the new rows raise the scores and the flags, just as a broken threshold does. They cannot lower
    the scores, and those that the probe catches leave the states of the unflagged rows as they were.
    """
    from scipy.stats import hypergeom, ks_2samp

    if len(new) < _LEAST_GROUPS or len(reference) < _LEAST_GROUPS:
        return Shift(status="untested", n_groups=len(new))
    lower, higher = (
        ks_2samp(reference[:, 0], new[:, 0], side, method="asymp").pvalue for side in ("less", "greater")
    )
    passed = [side[side[:, 0] <= threshold, 1:] for side in (reference, new)]
    n_all = len(reference) + len(new)
    flags = hypergeom.sf(len(new) - len(passed[1]) - 1, n_all, n_all - sum(map(len, passed)), len(new))
    states = 1.0
    if min(map(len, passed)) > 1:
        states = STATE_SUMS * ks_2samp(*passed, method="asymp").pvalue.min()
    moved, raised = 4 * min(lower, states), 4 * min(higher, flags)
    p_value = float(min(moved, raised, 1))
    if p_value >= LEVEL:
        return Shift(status="none_found", p_value=p_value, n_groups=len(new))
    is_unclear = may_hold_positives and moved >= LEVEL
    return Shift(status="higher_scores" if is_unclear else "outside", p_value=p_value, n_groups=len(new))
