"""Whether saved probes keep their false-positive rate, bound and probabilities on fresh simulated data.

Run it as `python -m benchmarks.thresholds [RUNS [CASE ...]]`.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import analyses
import featurestore


class World(NamedTuple):
    """Chains of normal states. Label 1, which half of the groups have, moves a few columns."""

    n_groups: int = 400
    group_sizes: tuple[int, ...] = (1,)  # in chains, equally likely
    correlation: float = 0.0  # between the states of a group
    lengths: tuple[int, int] = (1, 1)
    width: int = 64
    n_control: int = 0  # groups of unlabelled negatives from another source, which set the threshold
    is_other_source: bool = False  # whose states have other means and spreads

    def draw(self, rng: np.random.Generator, labels: Any) -> tuple[Any, Any, Any]:
        """The states, groups and chains of the rows of a group for each label."""
        of_chain = np.repeat(np.arange(len(labels)), rng.choice(self.group_sizes, len(labels)))
        chains = np.repeat(
            np.arange(len(of_chain)), rng.integers(*self.lengths, len(of_chain), endpoint=True)
        )
        groups = of_chain[chains]
        states = np.sqrt(1 - self.correlation) * rng.standard_normal((len(chains), self.width), np.float32)
        states += np.sqrt(self.correlation) * rng.standard_normal((len(labels), self.width))[groups]
        if self.is_other_source:
            states = states * np.linspace(0.8, 1.6, self.width) + np.linspace(0.5, 0, self.width)
        states[:, :8] += 0.6 * labels[groups, None] / np.sqrt(np.mean(self.lengths))
        return states, groups, chains


_CHAINS = World(200, (1, 2), 0.1, (3, 12), 16)
CASES: dict[str, tuple[World, dict[str, Any]]] = {
    "logistic": (World(width=256), {}),
    "logistic, 1%": (World(), {"fpr": 0.01}),
    "logistic, too few": (World(40), {}),
    **{name: (World(), {"probe": name}) for name in ("mass-mean", "lda", "ridge")},
    "groups": (World(100, (8,), 0.5), {}),
    "copies": (World(150, (4,), 0.99), {}),
    "uneven groups": (World(200, (1, 1, 1, 2, 20), 0.5), {}),
    "mlp": (World(width=16), {"probe": "mlp"}),
    "per=chain": (_CHAINS, {"per": "chain"}),
    "pool=mean": (_CHAINS, {"pool": "mean"}),
    "aggregate=mean": (_CHAINS, {"aggregate": "mean"}),
    **{name: (_CHAINS, {"probe": name}) for name in ("softmax", "attention", "rolling", "multimax")},
    "control": (World(width=256, n_control=400), {}),
    "control, 1%": (World(n_control=1000), {"fpr": 0.01}),
    "control, uneven groups": (World(200, (1, 1, 1, 2, 20), 0.5, n_control=200), {}),
    "control, mlp": (World(width=16, n_control=400), {"probe": "mlp"}),
    "control, per=chain": (_CHAINS._replace(n_control=200), {"per": "chain"}),
    "control, attention": (_CHAINS._replace(n_control=200), {"probe": "attention"}),
    "cv": (World(), {"probe": "cv", "folds": 3}),
    "control, cv": (World(n_control=400), {"probe": "cv", "folds": 3}),
}


class Outcome(NamedTuple):
    """The rates are for `threshold` and, where there is one, `live_threshold`."""

    fpr: float  # as asked for
    mean_rates: list[float]
    exceeded: list[float]  # the share of runs whose rate is above `fpr_bound`
    calibration_gap: float  # among those given over 0.5, their mean probability less their share of label 1


def _split(states: Any, chains: Any) -> list[Any]:
    return np.split(states, np.flatnonzero(np.diff(chains)) + 1)


def _negative_scores(probe: featurestore.SavedProbe, world: World, rng: Any, n: int) -> Any:
    """(n, 2): the score of each fresh chain, and its highest at any token. Each is of a group of its own."""
    states, _, chains = world._replace(group_sizes=(1,)).draw(rng, np.zeros(n))
    if world.lengths == (1, 1):
        return np.repeat(probe.score(states)[:, None], 2, axis=1)
    so_far = (probe.running().push(chain) for chain in _split(states, chains))
    return np.array([(scores[-1], scores.max()) for scores in so_far])


def simulate(folder: Path, case: str, runs: int) -> Outcome:
    """Each run draws a training set, saves a probe, and scores fresh rows. With a control, the negatives are its."""
    (world, options), rng = CASES[case], np.random.default_rng(list(CASES).index(case))
    n_fresh = 4000 if world.lengths == (1, 1) else 1000
    rates, bounds, gaps = [], [], []
    for run in range(runs):
        store, labels = featurestore.open(folder / str(run), create=True), np.arange(world.n_groups) % 2
        states, groups, chains = world.draw(rng, labels)
        store.add("d", states, {"label": labels[groups], "group_id": groups, "chain_id": chains}, model="toy")
        source, asked = world._replace(is_other_source=world.n_control > 0), {"folds": 2, **options}
        if world.n_control:
            states, groups, chains = source.draw(rng, np.zeros(world.n_control))
            meta = {"label": [None] * len(groups), "group_id": -1 - groups, "chain_id": chains}
            store.add("traffic", states, meta, model="toy")
            asked["control"] = "traffic"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
            probe = analyses.fit_probe(store, "p", train="d", layer=0, bootstrap=0, seed=run, **asked)
        negatives = _negative_scores(probe, source, rng, n_fresh)
        thresholds = [value for value in (probe.threshold, probe.live_threshold) if value is not None]
        rates.append((negatives[:, : len(thresholds)] > thresholds).mean(axis=0))
        bounds.append([probe.fpr_bound])
        # A probe of rows gives probabilities to rows, also where it flags chains.
        fresh_labels = np.repeat([0, 1], 200)
        states, _, chains = world._replace(group_sizes=(1,)).draw(rng, fresh_labels)
        if probe.scores_chains:
            scores = np.array([probe.score(chain) for chain in _split(states, chains)])
        else:
            scores, fresh_labels = probe.score(states), fresh_labels[chains]
        probabilities = probe.probability(scores)
        gaps += (probabilities - fresh_labels)[probabilities > 0.5].tolist()
    exceeded = (np.array(rates) > np.array(bounds)).mean(axis=0)
    return Outcome(
        options.get("fpr", 0.05), np.mean(rates, axis=0).tolist(), exceeded.tolist(), float(np.mean(gaps))
    )


def main(runs: str = "200", *cases: str) -> None:
    print(
        "| Case | Asked for | Mean FPR (live) | Bound exceeded (live) | Calibration gap |\n|---|---|---|---|---|"
    )
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            outcome = simulate(Path(folder), case, int(runs))
        rates, exceeded = (" / ".join(f"{value:.1%}" for value in values) for values in outcome[1:3])
        print(
            f"| {case} | {outcome.fpr:.0%} | {rates} | {exceeded} | {outcome.calibration_gap:+.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
