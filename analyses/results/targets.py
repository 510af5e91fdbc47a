"""The results of `auc`, `ensemble` and `evaluate`: one probe, for each kind of target."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from analyses import charts
from analyses.results.base import Estimate, Record, Result, Row, Table, metric_columns
from analyses.results.captions import bounded
from analyses.results.cells import Cell, chart_rows, erasure_note, printed_row, table_row
from analyses.utils.arrays import Array
from featurestore.utils.layer_lists import format_layers

_ROC_POINTS = 1000


class Roc(Record):
    """The corners of an ROC curve."""

    fpr: list[float]
    tpr: list[float]

    @classmethod
    def of(cls, scores: Array, labels: Array) -> Self:
        """The curve's corners, thinned evenly where there are very many."""
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits, misses = (np.append(0, np.cumsum(labels[order] == label)[ends]) for label in (1, 0))
        up, across = np.diff(hits), np.diff(misses)
        corners = np.flatnonzero(np.r_[True, up[1:] * across[:-1] != up[:-1] * across[1:], True])
        corners = corners[np.unique(np.linspace(0, len(corners) - 1, _ROC_POINTS).round().astype(int))]
        return cls(fpr=(misses[corners] / misses[-1]).tolist(), tpr=(hits[corners] / hits[-1]).tolist())


class Spread(Record):
    """The AUC, or other headline metric, for each of several fold seeds."""

    aucs: list[float]
    mean: float
    sd: float


class AucResult(Cell, Result):
    """The result of `auc` and of `ensemble`."""

    chosen_layers: list[list[int]] | None = Field(None, description="The layers that each fit used.")
    chosen_C: list[float] | None = Field(None, description="With C=cv, each fit's choice.")
    spread: Spread | None = None
    metrics: dict[str, Estimate] = Field({})
    roc: Roc | None = None
    scores: Table | None = Field(None, description="dataset, row, chain_id, group_id, label, score and fold.")
    folds: dict[str, int] | None = Field(None, description="Each group's fold; empty when held out.")

    def _rows(self) -> list[Row]:
        return [table_row(self) | metric_columns(self.metrics)]

    def _brief(self) -> list[Row]:
        return [printed_row(self)]

    def _remarks(self) -> list[str]:
        binary = f"{self.n_test_positive} positives and {self.n_test_negative} negatives"
        tested = binary if self.task == "binary" else f"{self.n_test} examples"
        lines = [f"{tested} tested{' as whole chains' if self.level == 'chain' else ''}, on {self.model}."]
        if self.chosen_layers:
            each = [format_layers(layers) for layers in self.chosen_layers]
            lines.append(f"Layers of each fit: {'; '.join(each if len(set(each)) > 1 else each[:1])}.")
        if self.chosen_C:
            lines.append(f"C of each fit: {', '.join(f'{value:g}' for value in self.chosen_C)}.")
        if spread := self.spread:
            lines.append(f"Over {len(spread.aucs)} seeds: mean {spread.mean:.3f}, SD {spread.sd:.3f}.")
        chances = {
            name: f", chance {level:.3f}" for name, level in getattr(self, "chance_levels", {}).items()
        }
        metrics = [
            f"{name}: {one}{chances.get(name, '')}"
            for name, one in self.metrics.items()
            if name != self.metric
        ]
        return lines + erasure_note(self.query, [self]) + metrics

    def _chart(self) -> Any:
        if self.scores is None:
            return charts.intervals(chart_rows([self]))
        curve = self.roc or Roc.of(self.scores["score"].to_numpy(), self.scores["label"].to_numpy())
        titles = f"AUC {bounded(self.value, self.ci_low, self.ci_high)}", f"{self.train} → {self.test}"
        return charts.roc_and_histograms(curve.fpr, curve.tpr, self.scores, titles)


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
            return charts.confusion(self.confusion, names, f"Accuracy {metrics['accuracy']}")
        if scores is None or not (names and metrics):
            return None
        known = scores.filter(scores["label"].is_valid())
        predicted, true = (np.reshape(known[key].to_pylist(), (-1, len(names))) for key in ("score", "label"))
        r2 = {name: metrics.get(f"r2[{name}]" if len(names) > 1 else "r2") for name in names}
        return charts.predicted_against_true(
            predicted, true, [f"{name}: R² {r2[name]}" if r2[name] else name for name in names]
        )


class EvaluateResult(Predictions, AucResult):
    """The result of `evaluate`. Its headline is `value`, and `metrics` holds the others."""

    def _chart(self) -> Any:
        return self._predictions_chart(self.scores, self.metrics) or super()._chart()
