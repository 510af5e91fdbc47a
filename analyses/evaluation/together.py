"""Which binary logistic and ridge fits are solved together, and doing that."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from analyses.data.examples import Slice
from analyses.data.features import Features
from analyses.data.splits import Fit, Splitter
from analyses.data.targets import Target
from analyses.probes.probe import Probe
from analyses.probes.training import FLOAT32_C
from analyses.solvers.newton import batches
from analyses.solvers.panels import ImpreciseError
from analyses.solvers.sharing import Line, SharedGram
from analyses.solvers.spaces import Problem
from analyses.utils.arrays import Array, grouped
from analyses.utils.execution import Execution
from featurestore.query import Evaluating

Job = tuple[Fit, Target]  # training rows, and the true or shuffled target of all examples
Jobs = Mapping[Job, Sequence[float]]  # with the values of C of each
Trained = Mapping[Job, Sequence[Probe]]  # a probe for each value of C

_OWN_FLOPS = 3e8  # worth as much time as a fit on its own takes to be set up and stepped through
_LEAST_FITS = 3


class Together:
    def __init__(
        self,
        splitter: Splitter,
        options: Evaluating,
        squared: bool,
        execution: Execution,
    ) -> None:
        self._splitter, self._options, self._squared = splitter, options, squared
        self._execution = execution

    def reads_its_slice(self, fit: Fit) -> bool:
        """Beyond its own rows."""
        return self._is_large_fold(fit)

    def _is_large_fold(self, fit: Fit) -> bool:
        """It uses its whole slice's Gram matrix, alone, so that a probe is the same whichever others are asked for."""
        n_rows, options = len(fit.train.rows), self._options
        is_plain = not (options.pca or options.max_train or fit.basis or fit.subset)
        return is_plain and len(fit.without) == 1 and 0.55 * n_rows < len(fit.rows) < n_rows

    def _joins_others(self, fit: Fit, n_problems: int, width: int) -> bool:
        """Whether it needs no components, and its passes over the shared rows cost less than a Gram matrix."""
        n_rows, pca = len(fit.rows), self._options.pca
        passes = n_problems * (16 if self._squared else 48) * min(len(fit.train.rows), 4 * n_rows) * width
        return (
            (fit.subset is not None or len(fit.without) > 1)
            and not fit.basis
            and n_rows <= min(width, pca + 1 if pca else width)
            and passes < n_rows**2 * width + _OWN_FLOPS
        )

    def _problems(self, jobs: Sequence[Job], Cs: Jobs, rows: Array) -> list[Problem]:
        problems, places = [], {fit: np.searchsorted(rows, fit.rows) for fit, _ in jobs}
        for fit, target in jobs:
            labels, weights = target.take(fit.rows), self._splitter.costs(fit, target, self._options.balanced)
            problems += [Problem(labels.values, C * weights, places[fit]) for C in Cs[fit, target]]
        return problems

    def _solved(self, shared: SharedGram, Cs: Jobs, jobs: Sequence[Job]) -> dict[Job, Sequence[Probe]]:
        lines = iter(shared.fit(self._problems(jobs, Cs, shared.rows), self._squared))
        of_jobs: dict[Job, list[Line | None]] = {job: [next(lines) for _ in Cs[job]] for job in jobs}
        trained: dict[Job, Sequence[Probe]] = {
            job: [Probe.linear(*line, C) for line, C in zip(some, Cs[job], strict=True) if line]
            for job, some in of_jobs.items()
            if all(some)
        }
        self._execution.advance(sum(len(probes) == 1 for probes in trained.values()))
        return trained

    def _run(self, shared: SharedGram, runs: Sequence[list[Job]], jobs: Jobs) -> Trained:
        parts = self._execution.map(partial(self._solved, shared, jobs), runs, most=4)
        return {job: probes for part in parts for job, probes in part.items()}

    def _runs(self, members: list[Job], jobs: Jobs, width: int) -> list[list[Job]]:
        """Batches, in which fits have about the same number of rows."""
        runs = []
        for alike in grouped(members, lambda job: round(3 * math.log2(len(job[0].rows)))).values():
            n_rows = max(len(fit.rows) for fit, _ in alike)
            runs += [alike[cut] for cut in batches(len(alike), n_rows, width, len(jobs[alike[0]]))]
        return runs

    def _on_one_gram(self, features: Features, train: Slice, members: list[Job], jobs: Jobs) -> Trained:
        tuning, width, by_fit = self._execution.tuning, features.width, grouped(members, lambda job: job[0])
        counts = {fit: sum(len(jobs[job]) for job in of_fit) for fit, of_fit in by_fit.items()}
        rows, runs = train.rows, list[list[Job]]()
        if len(rows) <= width and SharedGram.suits(len(rows), width, tuning.float32_flops, tuning):
            runs = [by_fit[fit] for fit, count in counts.items() if count == 1 and self._is_large_fold(fit)]
        joined = [fit for fit, count in counts.items() if self._joins_others(fit, count, width)]
        if len(joined) >= _LEAST_FITS:
            rows = rows if runs else np.flatnonzero(np.bincount(np.hstack([fit.rows for fit in joined])))
            if SharedGram.suits(len(rows), width, tuning.float32_flops / 20, tuning):
                runs += self._runs([job for fit in joined for job in by_fit[fit]], jobs, width)
        try:
            return self._run(SharedGram(features, rows, self._execution), runs, jobs) if runs else {}
        except ImpreciseError:
            return {}

    def train(self, features: Features, jobs: Jobs) -> dict[Job, Sequence[Probe]]:
        """Probes for those of the jobs that gain by it."""
        trained: dict[Job, Sequence[Probe]] = {}
        by_fit = grouped((job for job, Cs in jobs.items() if max(Cs) <= FLOAT32_C), lambda job: job[0])
        for train, fits in grouped(by_fit, lambda fit: fit.train).items():
            trained |= self._on_one_gram(features, train, [job for fit in fits for job in by_fit[fit]], jobs)
        return trained
