"""The results of the probe questions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from analyses import charts
from analyses.results.base import Estimate, Record, Result, Table, interval, interval_note
from analyses.results.captions import model_names
from analyses.utils.arrays import Array
from featurestore.utils.layer_lists import format_layers

_ROC_POINTS = 1000


class Cell(Record):
    """One figure: an AUC, an accuracy or an R²."""

    layer: int | None = Field(description="Null where several layers were used.")
    test_layer: int | None
    train: str
    test: str
    auc: float | None = Field(description="The same as value, and null unless the task is binary.")
    ci_low: float | None
    ci_high: float | None
    auc_within_folds: float | None = Field(description="The mean of the folds' own AUCs; auc when held out.")
    auc_pooled: float | None = Field(None, description="The AUC of all folds' scores together.")
    auc_method: Literal["within_folds", "pooled"] = Field("pooled", description="Which of those two auc is.")
    protocol: Literal["cross-fit", "held-out"]
    model: str
    depth: float | None = Field(description="The layer as a share of the model's decoder layers.")
    n_train: int = Field(
        description="Rows that at least one fit was trained on, or chains where it fits those."
    )
    n_train_positive: int | None
    n_train_negative: int | None
    n_per_fit: int = Field(description="Rows of the largest single fit.")
    n_test: int = Field(description="Scored rows or chains, as level says.")
    n_test_positive: int | None
    n_test_negative: int | None
    n_train_unlabelled: int
    n_test_unlabelled: int
    n_dropped: int = Field(
        description="Test rows left out because their text, states or question were trained on."
    )
    interval: Literal["test", "refit"] = Field("test", description="Which interval ci_low and ci_high are.")
    level: Literal["row", "chain"] = Field("row", description="What gets a score.")
    task: Literal["binary", "classes", "number"] = "binary"
    metric: str = Field("auc", description="auc, accuracy or r2, by the task.")
    value: float = Field(description="The metric.")
    chance: float = Field(0.5, description="Its value for the best guess that ignores the states.")
    largest_miss: float | None = Field(
        None, description="For numbers, the worst row's share of a column's squared error."
    )
    concept_correlation: float | None = Field(
        None, description="With erase, between the concept and the target, from 0 to 1."
    )
    concept_left: float | None = Field(
        None, description="With erase, between the concept and the scores of test rows of the same target."
    )


def note_on(cells: Sequence[Cell]) -> list[str]:
    """Which interval these cells of one question show."""
    if all(cell.ci_low is None for cell in cells):
        return []
    return interval_note(
        cells[0].interval,
        any(c.train != c.test or c.layer != c.test_layer or c.protocol == "held-out" for c in cells),
    )


def _brief(cell: Cell) -> dict[str, Any]:
    other_auc = {"within folds": cell.auc_within_folds} if cell.auc_method == "pooled" else {}
    beside = other_auc if cell.task == "binary" else {"chance": cell.chance}
    return {
        "layer": cell.layer if cell.layer == cell.test_layer else f"{cell.layer} → {cell.test_layer}",
        "train": cell.train,
        "test": cell.test,
        cell.metric: cell.value,
        "95% interval": interval(cell.ci_low, cell.ci_high),
        **beside,
        "protocol": cell.protocol,
        "n_train": cell.n_train,
        "n_test": cell.n_test,
    }


def _erasure_note(query: dict[str, Any], cells: Sequence[Cell]) -> list[str]:
    figures = ", ".join(
        dict.fromkeys(f"{c.concept_correlation:.2f}" for c in cells if c.concept_correlation is not None)
    )
    what = f"Erased: {query['erase']}" if query.get("erase") else "With erasure"
    return [f"{what}. The concept's correlation with the target is {figures}."] * bool(figures)


def _dot(name: str, value: float, bounds: Cell | CompareResult) -> dict[str, Any]:
    return {"name": name, "value": value, "low": bounds.ci_low, "high": bounds.ci_high}


def chart_rows(cells: Sequence[Cell], **more: Any) -> list[dict[str, Any]]:
    """What `charts.curves` and `charts.heat_map` show of each cell."""
    shown = {name for name in Cell.model_fields if not name.startswith("n_")}
    return [{**cell.model_dump(include=shown), **more} for cell in cells]


class Roc(Record):
    """The corners of an ROC curve."""

    fpr: list[float]
    tpr: list[float]

    @classmethod
    def of(cls, scores: Array, labels: Array) -> Roc:
        """The curve's corners, thinned evenly where there are very many."""
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits, misses = (np.append(0, np.cumsum(labels[order] == label)[ends]) for label in (1, 0))
        up, across = np.diff(hits), np.diff(misses)
        corners = np.flatnonzero(np.r_[True, up[1:] * across[:-1] != up[:-1] * across[1:], True])
        corners = corners[np.unique(np.linspace(0, len(corners) - 1, _ROC_POINTS).round().astype(int))]
        return cls(fpr=(misses[corners] / misses[-1]).tolist(), tpr=(hits[corners] / hits[-1]).tolist())


class Spread(Record):
    """The AUC, or other headline figure, for each of several fold seeds."""

    aucs: list[float]
    mean: float
    sd: float


class AucResult(Cell, Result):
    """The answer of `auc` and of `ensemble`."""

    chosen_layers: list[list[int]] | None = Field(None, description="The layers that each fit used.")
    chosen_C: list[float] | None = Field(None, description="With C=cv, each fit's choice.")
    spread: Spread | None = None
    metrics: dict[str, Estimate] = Field({})
    roc: Roc | None = None
    scores: Table | None = Field(None, description="dataset, row, chain_id, group_id, label, score and fold.")
    folds: dict[str, int] | None = Field(None, description="Each group's fold; empty when held out.")

    def _rows(self) -> list[dict[str, Any]]:
        return [self.model_dump(include=set(Cell.model_fields))]

    def _brief(self) -> list[dict[str, Any]]:
        return [_brief(self)]

    def _tested(self) -> str:
        return f"{self.n_test_positive} positives and {self.n_test_negative} negatives"

    def _figure(self, name: str) -> str:
        figure = self.metrics[name]
        bounds = interval(figure.ci_low, figure.ci_high)
        return f"{name}: {figure.value:.3f}" + (f" ({bounds})" if bounds else "")

    def _remarks(self) -> list[str]:
        lines = [
            f"{self._tested()} tested{' as whole chains' if self.level == 'chain' else ''}, on {self.model}."
        ]
        lines += _erasure_note(self.query, [self])
        if self.chosen_layers:
            each = [format_layers(layers) for layers in self.chosen_layers]
            lines.append(f"Layers of each fit: {'; '.join(each if len(set(each)) > 1 else each[:1])}.")
        if self.chosen_C:
            lines.append(f"C of each fit: {', '.join(f'{value:g}' for value in self.chosen_C)}.")
        if spread := self.spread:
            lines.append(f"Over {len(spread.aucs)} seeds: mean {spread.mean:.3f}, SD {spread.sd:.3f}.")
        return lines + [self._figure(name) for name in self.metrics if name != self.metric]

    def _interval_note(self) -> list[str]:
        return note_on([self])

    def _chart(self) -> Any:
        name = f"{self.train} → {self.test}"
        if self.scores is None:
            return charts.intervals([_dot(name, self.value, self)], charts.TITLES[self.metric], self.chance)
        curve = self.roc or Roc.of(self.scores["score"].to_numpy(), self.scores["label"].to_numpy())
        bounds = interval(self.ci_low, self.ci_high)
        title = f"AUC {self.value:.3f}" + (f" ({bounds})" if bounds else "")
        return charts.roc_and_histograms(curve.fpr, curve.tpr, self.scores, (title, name))


class _Cells(Result):
    cells: list[Cell]

    def _rows(self) -> list[dict[str, Any]]:
        return [cell.model_dump() for cell in self.cells]

    def _remarks(self) -> list[str]:
        return _erasure_note(self.query, self.cells)

    def _interval_note(self) -> list[str]:
        return note_on(self.cells)


class SweepResult(_Cells):
    """The answer of `sweep`, with one of its `cells` for each layer and pair of slices."""

    def _brief(self) -> list[dict[str, Any]]:
        several = len({cell.model for cell in self.cells}) > 1
        return [
            {**({"model": cell.model, "depth": cell.depth} if several else {}), **_brief(cell)}
            for cell in self.cells
        ]

    def _chart(self) -> Any:
        rows, several = chart_rows(self.cells), len({cell.model for cell in self.cells}) > 1
        names = model_names(cell.model for cell in self.cells)
        for row in rows:
            model = f", {names[row['model']]}" if several else ""
            row["series"] = f"{row['train']} → {row['test']}{model}"
        return charts.curves(rows, by_depth=several and all(row["depth"] is not None for row in rows))


class MatrixResult(_Cells):
    """The answer of `matrix`, with one of its `cells` for each pair of layers or slices."""

    over: Literal["layers", "slices"]
    best_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")
    best_off_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")

    def _brief(self) -> list[dict[str, Any]]:
        if self.over == "slices":
            return [_brief(cell) for cell in self.cells]
        rows: dict[int | None, dict[str, Any]] = {}
        for cell in self.cells:
            rows.setdefault(cell.layer, {"train \\ test": cell.layer})[str(cell.test_layer)] = (
                f"{cell.value:.2f}"
            )
        return list(rows.values())

    def _remarks(self) -> list[str]:
        best = {"diagonal": self.best_diagonal, "off-diagonal": self.best_off_diagonal}
        return super()._remarks() + [
            f"Best {name} cell, chosen on test labels: {cell.metric} {cell.value:.3f} "
            f"at layer {cell.layer} → {cell.test_layer}."
            for name, cell in best.items()
            if cell and self.over == "layers"
        ]

    def _chart(self) -> Any:
        return charts.heat_map(
            chart_rows(self.cells), self.over, "auc" if self.cells[0].task == "binary" else "value"
        )


class CompareResult(Result):
    """The answer of `compare`."""

    difference: float = Field(description="The first figure minus the second.")
    ci_low: float | None
    ci_high: float | None
    paired: Literal["rows", "groups", "no"] = Field(description="What the two sides' resamples share.")
    first: Cell
    second: Cell

    def _rows(self) -> list[dict[str, Any]]:
        figures = self.model_dump(include={"difference", "ci_low", "ci_high", "paired"})
        metric = self.first.metric
        return [{f"first_{metric}": self.first.value, f"second_{metric}": self.second.value, **figures}]

    def _brief(self) -> list[dict[str, Any]]:
        return [{"": "first", **_brief(self.first)}, {"": "second", **_brief(self.second)}]

    def _remarks(self) -> list[str]:
        how = "unpaired" if self.paired == "no" else f"paired by {self.paired}"
        bounds = interval(self.ci_low, self.ci_high)
        return [
            f"First minus second: {self.difference:+.3f} ({bounds}{', ' if bounds else ''}{how}).",
            *_erasure_note({}, [self.first, self.second]),
        ]

    def _interval_note(self) -> list[str]:
        return note_on([self.first, self.second])

    def _chart(self) -> Any:
        sides = [
            _dot(f"{side}: {cell.train} → {cell.test}, layer {cell.layer}", cell.value, cell)
            for side, cell in (("first", self.first), ("second", self.second))
        ]
        gap = [_dot("first minus second", self.difference, self)]
        return charts.difference(sides, gap, charts.TITLES[self.first.metric], self.first.chance)


class Control(Record):
    """One thing that a probe is set beside."""

    control: str
    auc: float | None = Field(description="The same as value, and null unless the task is binary.")
    low: float | None = Field(description="For those, the 2.5th percentile; else of the interval.")
    high: float | None
    p_value: float | None = Field(None, description="The chance that the control does as well as the probe.")
    lead: float | None = Field(None, description="The probe's figure minus a baseline's, paired.")
    lead_low: float | None = None
    lead_high: float | None = None
    metric: str = "auc"
    value: float = Field(description="For shuffles and directions, their mean.")

    @classmethod
    def of(
        cls, name: str, metric: str, value: float, low: float | None, high: float | None, **more: Any
    ) -> Control:
        auc = value if metric == "auc" else None
        return cls(control=name, metric=metric, value=value, auc=auc, low=low, high=high, **more)


class ControlsResult(Result):
    """The answer of `controls`."""

    probe: Cell
    controls: list[Control]

    def _rows(self) -> list[dict[str, Any]]:
        own = Control.of("probe", self.probe.metric, self.probe.value, self.probe.ci_low, self.probe.ci_high)
        return [control.model_dump() for control in (own, *self.controls)]

    def _brief(self) -> list[dict[str, Any]]:
        return [
            {
                "control": row["control"],
                row["metric"]: row["value"],
                "95% range": interval(row["low"], row["high"]),
                "p": row["p_value"],
                "probe's lead": row["lead"],
                "its interval": interval(row["lead_low"], row["lead_high"]),
            }
            for row in self._rows()
        ]

    def _remarks(self) -> list[str]:
        return _erasure_note(self.query, [self.probe])

    def _interval_note(self) -> list[str]:
        return note_on([self.probe])

    def _chart(self) -> Any:
        rows = [{**row, "name": row["control"]} for row in self._rows()]
        return charts.intervals(rows, charts.TITLES[self.probe.metric], self.probe.chance)
