"""How long each example is."""

from collections.abc import Sequence

import numpy as np

from analyses.data.splits import Fit
from analyses.evaluation.baselines.base import Baseline, Scorer, UnavailableError, measured
from analyses.evaluation.baselines.stacking import stacked
from analyses.evaluation.experiment import Experiment
from analyses.utils.arrays import Array


class Length(Baseline):
    """Those that all rows have: the characters and tokens so far, a response's characters, and a chain's rows."""

    name = "length"

    def __init__(self, experiment: Experiment) -> None:
        examples, rows, self._experiment = experiment.examples, experiment.rows, experiment
        responses = [extra.get("response_text") for extra in examples.extras(rows)]
        table = np.full((4, len(examples)), np.nan)
        for lengths, texts in zip(table, (examples.texts_read(rows), responses), strict=False):
            lengths[rows] = [len(text) if isinstance(text, str) else None for text in texts]
        table[2, rows] = examples.meta["token_index"].take(rows).to_pylist()
        if experiment.query.scores_chains:  # the highest of many scores tends to be high
            sizes = np.bincount(examples.chains[rows], minlength=len(examples))[examples.chains]
            sizes = examples.sequences.sizes if examples.sequences else sizes
            table[3] = sizes if np.ptp(sizes[rows]) else np.nan
        self._columns = [measured(lengths, rows) for lengths in table if not np.isnan(lengths[rows]).any()]
        if not self._columns:
            raise UnavailableError("the store has neither the text nor the token of some of these rows")

    def scores(self, fit: Fit, rows: Array) -> Array:
        return stacked(
            self._experiment,
            fit.rows,
            rows,
            [(column(fit, fit.rows), column(fit, rows)) for column in self._columns],
        )

    def columns(self) -> Sequence[Scorer]:
        return self._columns
