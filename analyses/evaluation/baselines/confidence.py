"""The model's own confidence as a detector of the label."""

from __future__ import annotations

import json
from functools import cache
from typing import Any

import numpy as np

from analyses.data.examples import Examples
from analyses.data.splits import Fit, Pair
from analyses.evaluation.metrics import AUC
from analyses.utils.arrays import Array
from featurestore.errors import Caution, WarningCode

# In order of preference, each with the sign that makes it rise as the model grows less sure.
FIELDS = {"logprob": -1, "logprob_mean": -1, "logprob_min": -1, "logprob_first": -1, "entropy": 1}


def _number(value: Any) -> float:
    try:
        return float(value) if np.isfinite(float(value)) else np.nan
    except (TypeError, ValueError):
        return np.nan


class Confidence:
    """The fields that at least half of a pair's test rows have. `field` is the first that the most rows have."""

    def __init__(self, examples: Examples, pair: Pair) -> None:
        self._examples, self._pair = examples, pair
        names = [name for name in FIELDS if any(name in d.metadata.extra_types for d in pair.test.datasets)]
        rows, table = np.union1d(pair.train.rows, pair.rows), np.full((len(examples), len(names)), np.nan)
        if names:
            extras = (json.loads(text or "{}") for text in examples.meta["extra"].take(rows).to_pylist())
            table[rows] = [[_number(extra.get(name)) for name in names] for extra in extras]
        self._lacking = dict(zip(names, np.isnan(table[pair.rows]).sum(axis=0).tolist(), strict=True))
        # From the test rows' median, so that fits of opposite sign give scores that can be pooled.
        self._doubt = {
            name: FIELDS[name] * (column - np.nanmedian(column[pair.rows]))
            for name, column in zip(names, table.T, strict=True)
            if 2 * self._lacking[name] <= len(pair.rows)
        }
        self.fields = list(self._doubt)
        self.field = min(self.fields, key=self._lacking.__getitem__, default=None)
        self._learnt = cache(self._learnt_sign)
        self._means = examples.meaning(pair.test.datasets[0])

    def doubt(self, field: str) -> Array:
        """For each example, how much less sure the model is than at the median. It is 0 where that is unknown."""
        return np.nan_to_num(self._doubt[field])

    def _learnt_sign(self, fit: Fit, field: str) -> int:
        """Whether doubt goes with label 1 in the fit's rows, or 0 if they do not say."""
        rows = fit.rows[~np.isnan(self._doubt[field][fit.rows])]
        labels = self._examples.target.values[rows]
        if len(np.unique(labels)) < 2:
            return 0
        return int(np.sign(AUC.of(self._doubt[field][rows], labels) - AUC.chance))

    @property
    def _assumed_sign(self) -> int:
        return -1 if self._means == "true" or self._means.startswith("not ") else 1

    def scores(self, pair: Pair, field: str) -> Array:
        """With the sign that each fit's training rows give or, where they give none, what the label means."""
        doubt = self.doubt(field)
        return pair.gathered(lambda fit, rows: (self._learnt(fit, field) or self._assumed_sign) * doubt[rows])

    def cautions(self) -> list[Caution]:
        pair, field, found = self._pair, self.field, []
        if field is None:
            names = ", ".join(dataset.name for dataset in pair.test.datasets)
            message = (
                f"There is no confidence baseline, because most rows of {names} have no log-probabilities. To add "
                "them, repeat the ingest with --confidence, or give store.add a logprob column."
            )
            return [Caution(WarningCode.BASELINE_LEFT_OUT, message)]
        if self._lacking[field]:
            message = (
                f"{self._lacking[field]} of the {len(pair.rows)} test rows have no {field} and were given the "
                "median, which can make the confidence baseline look weaker than it is."
            )
            found.append(Caution(WarningCode.BASELINE_INCOMPLETE, message))
        is_assumed = not all(self._learnt(fit, field) for fit in pair.fits.values())
        if is_assumed and self._means not in ("error", "true"):
            message = (
                f"The training rows do not show which way {field} points, and label 1 means {self._means!r}, so the "
                f"confidence baseline guesses that the model is {'less' if self._assumed_sign > 0 else 'more'} sure "
                "of those rows. If that is wrong, its AUC is 1 minus the one shown."
            )
            found.append(Caution(WarningCode.BASELINE_INCOMPLETE, message))
        return found
