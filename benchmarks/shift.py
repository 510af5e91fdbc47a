"""How often `probe apply` reports a shift: where there is none, where there are more positives, and where there is one.

Run it as `python -m benchmarks.shift [RUNS [CASE ...]]`.
"""

import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from analyses.evaluation.shift import one_of_each, shift_between, summarised
from analyses.evaluation.thresholds import fit_threshold

_WIDTH, _UNEVEN = 32, (1, 1, 1, 2, 20)


class Traffic(NamedTuple):
    """Unlabelled states of variance 1. The probe's score is their first column."""

    n_groups: int = 400
    group_sizes: tuple[int, ...] = (1,)  # equally likely
    correlation: float = 0.0  # within a group
    is_skewed: bool = False
    positives: float = 0.0  # their share of the groups
    signal: float = 3.0  # what a positive's score has more
    along: float = 0.0  # a shift of every score
    across: float = 0.0  # the root mean square of a random shift of the other columns

    def draw(self, rng: np.random.Generator) -> tuple[Any, Any]:
        """The rows' states and groups."""

        def noise(n: int) -> Any:
            return rng.exponential(size=(n, _WIDTH)) - 1 if self.is_skewed else rng.normal(size=(n, _WIDTH))

        groups = np.repeat(np.arange(self.n_groups), rng.choice(self.group_sizes, self.n_groups))
        states = np.sqrt(1 - self.correlation) * noise(len(groups))
        states += np.sqrt(self.correlation) * noise(self.n_groups)[groups]
        states[:, 0] += self.along + self.signal * (rng.random(self.n_groups) < self.positives)[groups]
        states[:, 1:] += self.across * rng.normal(size=_WIDTH - 1)
        return states, groups


# The control, and the new rows.
CASES = {
    "same source": (Traffic(), Traffic()),
    "same source, 20 new rows": (Traffic(), Traffic(20)),
    "same source, 5000 new rows": (Traffic(100), Traffic(5000)),
    "same source, skewed": (Traffic(is_skewed=True), Traffic(is_skewed=True)),
    "same source, groups": (Traffic(100, (8,), 0.9),) * 2,
    "same source, uneven groups": (Traffic(200, _UNEVEN, 0.5),) * 2,
    "same source, larger groups": (Traffic(200, (1,), 0.5), Traffic(50, (5, 50), 0.5)),
    "20% positives": (Traffic(), Traffic(positives=0.2)),
    "50% positives": (Traffic(), Traffic(positives=0.5)),
    "50% positives, weak probe": (Traffic(), Traffic(positives=0.5, signal=1)),
    "scores up 0.5": (Traffic(), Traffic(along=0.5)),
    "scores down 0.5": (Traffic(), Traffic(along=-0.5)),
    "other columns moved 0.3": (Traffic(), Traffic(across=0.3)),
    "other columns moved 0.3, 20% positives": (Traffic(), Traffic(across=0.3, positives=0.2)),
}
STATUSES = ("none_found", "higher_scores", "outside")


def simulate(case: str, runs: int) -> dict[str, float]:
    """The share of runs with each status. Each run draws a control, sets a 5% threshold, and draws new rows."""
    rng, statuses = np.random.default_rng(list(CASES).index(case)), Counter[str]()
    for _ in range(runs):
        control, new = (traffic.draw(rng) for traffic in CASES[case])
        threshold = fit_threshold(control[0][:, 0], control[1], 0.05).value
        reference, sample = (
            summarised(states[:, 0], states)[one_of_each(groups)] for states, groups in (control, new)
        )
        statuses[shift_between(reference, sample, threshold, may_hold_positives=True).status] += 1
    return {status: statuses[status] / runs for status in STATUSES}


def main(runs: str = "1000", *cases: str) -> None:
    print(f"| Case | {' | '.join(STATUSES)} |\n|---|---|---|---|")
    for case in cases or CASES:
        shares = simulate(case, int(runs)).values()
        print(f"| {case} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
