"""The result of `evaluate`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from analyses import charts
from analyses.results.base import Estimate, Record, interval
from analyses.results.questions import AucResult


def _titled(metric: str, figure: Estimate) -> str:
    bounds, title = interval(figure.ci_low, figure.ci_high), charts.TITLES[metric]
    return f"{title} {figure.value:.3f}" + (f" ({bounds})" if bounds else "")


class Predictions(Record):
    """What a result adds for classes and numbers."""

    names: list[str] = Field(
        [], description="The classes or numeric columns, in the order of a row's scores."
    )
    chance_levels: dict[str, float] = Field(
        {}, description="For classes and numbers, each metric's by guessing."
    )
    confusion: list[list[int]] | None = Field(
        None, description="Counts, with a row for each true class and a column for each predicted one."
    )

    def _predictions_chart(self, scores: pa.Table | None, metrics: dict[str, Estimate]) -> Any:
        """The confusion matrix, or a panel for each numeric column. None if it has not the rows for that."""
        names = self.names
        if self.confusion:
            return charts.confusion(self.confusion, names, _titled("accuracy", metrics["accuracy"]))
        if scores is None or not (names and metrics):
            return None
        known = scores.filter(scores["label"].is_valid())
        predicted, true = (np.reshape(known[key].to_pylist(), (-1, len(names))) for key in ("score", "label"))
        figures = (metrics.get(f"r2[{name}]" if len(names) > 1 else "r2") for name in names)
        titles = [
            f"{name}: {_titled('r2', own)}" if own else name for name, own in zip(names, figures, strict=True)
        ]
        return charts.predicted_against_true(predicted, true, titles)


class EvaluateResult(Predictions, AucResult):
    """The answer of `evaluate`. Its headline is `value`, and `metrics` holds the other figures."""

    def _tested(self) -> str:
        if self.confusion:
            return f"{self.n_test} examples of {sum(map(any, self.confusion))} classes"
        return f"{self.n_test} values of {' and '.join(self.names)}" if self.names else super()._tested()

    def _figure(self, name: str) -> str:
        chance = self.chance_levels.get(name)
        return super()._figure(name) + ("" if chance is None else f", chance {chance:.3f}")

    def _chart(self) -> Any:
        return self._predictions_chart(self.scores, self.metrics) or super()._chart()
