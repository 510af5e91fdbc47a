"""The probe, the baselines and their combinations, each as a scorer of any fit's test rows."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from analyses.data.splits import Fit
from analyses.data.targets import Target
from analyses.evaluation import baselines
from analyses.evaluation.audit.nested import NestedProbes
from analyses.evaluation.baselines.stacking import Column, stacked
from analyses.evaluation.engine import fits_of
from analyses.evaluation.evaluator import Pooling, Scorer
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC
from analyses.results.audit import COMBINED, WITH_PROBE, Detector
from analyses.utils.arrays import Array

_HANDED_ON = (0, 0.1, 0.2, 0.3, 0.5, 0.75, 1)


class Detectors:
    """Each fit learns its combinations on out-of-fold values of its own training rows."""

    def __init__(self, experiment: Experiment, probes: NestedProbes, columns: Sequence[str]) -> None:
        self._experiment, self._probes, self._truth = experiment, probes, experiment.examples.target
        self.baselines, self.cautions = baselines.available(experiment, columns)
        self.scorers: dict[str, Scorer] = {"probe": self.probe}
        inner = fits_of(map(experiment.splitter.inner_pair, fits_of(experiment.pairs)))
        for name, baseline in self.baselines.items():
            baseline.prepare([*fits_of(experiment.pairs), *inner])
            self.scorers[name] = baseline.scores
            self.scorers |= {f"{name}: {variant}": scorer for variant, scorer in baseline.variants().items()}
        self._members = [baseline.scores for baseline in self.baselines.values()]
        self._columns = [column for baseline in self.baselines.values() for column in baseline.columns()]
        self._inner = cache(self._out_of_fold)
        self.scorers[COMBINED] = partial(self._combined, with_probe=False)
        self.scorers[WITH_PROBE] = partial(self._combined, with_probe=True)

    def probe(self, fit: Fit, rows: Array, shuffled: Target | None = None) -> Array:
        return self._probes[fit, shuffled or self._truth].at(rows)

    def _out_of_fold(self, scorer: Scorer, fit: Fit) -> Array:
        if scorer == self.probe:
            return self._probes[fit, self._truth].inner
        return self._experiment.splitter.inner_pair(fit).gathered(scorer)

    def _stacked(
        self, fit: Fit, rows: Array, scorers: Sequence[Scorer], optional: Sequence[Scorer], balanced: bool
    ) -> Array:
        def columns(some: Sequence[Scorer]) -> list[Column]:
            return [(self._inner(scorer, fit), scorer(fit, rows)) for scorer in some]

        trained = self._experiment.splitter.inner_pair(fit).rows
        return stacked(self._experiment, trained, rows, columns(scorers), columns(optional), balanced)

    def _training_auc(self, fit: Fit, scorer: Scorer) -> float:
        experiment = self._experiment
        pooling = Pooling(
            experiment.examples, experiment.splitter.inner_pair(fit).rows, experiment.query.aggregate
        )
        return AUC.of(pooling.scores(self._inner(scorer, fit)), pooling.target(self._truth).values)

    def _combined(self, fit: Fit, rows: Array, with_probe: bool) -> Array:
        """The best baseline, and as much of the other columns as the rows support."""
        best = sorted(self._members, key=lambda scorer: -self._training_auc(fit, scorer))[:1]
        others = [column for column in self._columns if column not in best] if len(self._columns) > 1 else []
        return self._stacked(fit, rows, [*best, self.probe] if with_probe else best, others, balanced=True)

    def unscored(self, *names: str) -> Array:
        """The examples that any of these baselines has no score for."""
        return np.concatenate([[], *(self.baselines[name].unscored for name in names)])

    def log_odds(self, fit: Fit, rows: Array) -> Array:
        """The probe's, calibrated."""
        return self._stacked(fit, rows, [self.probe], [], balanced=False)

    def _rising_log_odds(self, scorer: Scorer, fit: Fit, rows: Array) -> Array:
        """With the classes balanced, and in the detector's own order even where its training rows are against that."""
        odds, scores = self._stacked(fit, rows, [scorer], [], balanced=True), scorer(fit, rows)
        return odds if (odds - odds.mean()) @ scores >= 0 else -odds

    def cascade(self, aucs: dict[str, Detector]) -> list[dict[str, Any]]:
        """The AUC where the rows that the probe is least sure of get the best costly baseline's score instead."""
        costly = [name for name, baseline in self.baselines.items() if baseline.cost != 0]
        if not costly:
            return []
        name, evaluator = max(costly, key=lambda name: aucs[name].auc or 0), self._experiment.evaluator
        cost, chains = self.baselines[name].cost, self._experiment.examples.chains
        first, second = (
            evaluator.scores(partial(self._rising_log_odds, self.scorers[one])) for one in ("probe", name)
        )

        def certainty(odds: Array) -> Array:
            """Each row's share of the rows that the probe is less sure of. A pooled chain is handed on whole."""
            rows = evaluator.pair.rows
            units = rows if self._experiment.query.aggregate == "none" else chains[rows]
            _, places, index = np.unique(units, return_index=True, return_inverse=True)
            return ((np.abs(odds[places]).argsort(kind="stable").argsort() + 0.5) / len(places))[index]

        certainties, points = list(map(certainty, first)), []
        for share in _HANDED_ON:
            scores = list(np.where(np.less(certainties, share), second, first))
            auc = Detector.of(evaluator.estimate(scores))
            points.append({"share": share, **dict(auc), "baseline": name, "cost": cost and cost * share})
        return points
