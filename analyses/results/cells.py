"""A cell, which is one metric of one probe, and the results that set several side by side."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from analyses import charts
from analyses.results.base import Record, Result, Row, interval
from analyses.results.captions import model_names


class Cell(Record):
    """One metric: an AUC, an accuracy or an R²."""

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


def table_row(cell: Cell) -> Row:
    return {**cell.model_dump(include=set(Cell.model_fields)), cell.metric: cell.value}


def printed_row(cell: Cell) -> Row:
    other_auc = {"within folds": cell.auc_within_folds} if cell.auc_method == "pooled" else {}
    return {
        "layer": cell.layer if cell.layer == cell.test_layer else f"{cell.layer} → {cell.test_layer}",
        "train": cell.train,
        "test": cell.test,
        cell.metric: cell.value,
        "95% interval": interval(cell.ci_low, cell.ci_high),
        **(other_auc if cell.task == "binary" else {"chance": cell.chance}),
        "protocol": cell.protocol,
        "n_train": cell.n_train,
        "n_test": cell.n_test,
    }


def erasure_note(query: Row, cells: Sequence[Cell]) -> list[str]:
    correlations = dict.fromkeys(
        f"{c.concept_correlation:.2f}" for c in cells if c.concept_correlation is not None
    )
    what = f"Erased: {query['erase']}" if query.get("erase") else "With erasure"
    return (
        [f"{what}. The concept's correlation with the target is {', '.join(correlations)}."]
        if correlations
        else []
    )


def chart_rows(cells: Sequence[Cell], **more: Any) -> list[Row]:
    """What the charts show of each cell. By default its `name` is that of its slices."""
    shown = {name for name in Cell.model_fields if not name.startswith("n_")}
    return [
        {**cell.model_dump(include=shown), "name": f"{cell.train} → {cell.test}", **more} for cell in cells
    ]


class _Cells(Result):
    cells: list[Cell]

    def _rows(self) -> list[Row]:
        return [table_row(cell) for cell in self.cells]

    def _remarks(self) -> list[str]:
        return erasure_note(self.query, self.cells)


class SweepResult(_Cells):
    """The result of `sweep`, with one of its `cells` for each layer and pair of slices."""

    def _brief(self) -> list[Row]:
        several = len({cell.model for cell in self.cells}) > 1
        return [
            ({"model": cell.model, "depth": cell.depth} if several else {}) | printed_row(cell)
            for cell in self.cells
        ]

    def _chart(self) -> Any:
        rows, names = chart_rows(self.cells), model_names(cell.model for cell in self.cells)
        if len(names) > 1:
            rows = [row | {"name": f"{row['name']}, {names[row['model']]}"} for row in rows]
        return charts.curves(rows, by_depth=len(names) > 1 and all(row["depth"] is not None for row in rows))


class MatrixResult(_Cells):
    """The result of `matrix`, with one of its `cells` for each pair of layers or slices."""

    over: Literal["layers", "slices"]
    best_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")
    best_off_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")

    def _brief(self) -> list[Row]:
        if self.over == "slices":
            return [printed_row(cell) for cell in self.cells]
        rows: dict[int | None, Row] = {}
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
        return charts.heat_map(chart_rows(self.cells), self.over)


class CompareResult(Result):
    """The result of `compare`."""

    difference: float = Field(description="The first metric minus the second.")
    ci_low: float | None
    ci_high: float | None
    paired: Literal["rows", "groups", "no"] = Field(description="What the two sides' resamples share.")
    first: Cell
    second: Cell

    def _rows(self) -> list[Row]:
        sides = {
            f"first_{self.first.metric}": self.first.value,
            f"second_{self.first.metric}": self.second.value,
        }
        return [sides | self.model_dump(include={"difference", "ci_low", "ci_high", "paired"})]

    def _brief(self) -> list[Row]:
        return [{"": "first", **printed_row(self.first)}, {"": "second", **printed_row(self.second)}]

    def _remarks(self) -> list[str]:
        how = "unpaired" if self.paired == "no" else f"paired by {self.paired}"
        bounds = interval(self.ci_low, self.ci_high) or "no interval"
        return [
            f"First minus second: {self.difference:+.3f} ({bounds}, {how}).",
            *erasure_note({}, [self.first, self.second]),
        ]

    def _chart(self) -> Any:
        sides = [
            row | {"name": f"{side}: {row['name']}, layer {row['layer']}"}
            for side, row in zip(("first", "second"), chart_rows([self.first, self.second]), strict=True)
        ]
        gap = {
            "name": "first minus second",
            "value": self.difference,
            "ci_low": self.ci_low,
            "ci_high": self.ci_high,
        }
        return charts.difference(sides, gap)


class Control(Record):
    """One thing that a probe is set beside."""

    control: str
    auc: float | None = Field(description="The same as value, and null unless the task is binary.")
    low: float | None = Field(description="For those, the 2.5th percentile; else of the interval.")
    high: float | None
    p_value: float | None = Field(None, description="The chance that the control does as well as the probe.")
    lead: float | None = Field(None, description="The probe's metric minus a baseline's, paired.")
    lead_low: float | None = None
    lead_high: float | None = None
    metric: str = "auc"
    value: float = Field(description="For shuffles and directions, their mean.")

    @classmethod
    def of(
        cls, name: str, metric: str, value: float, low: float | None, high: float | None, **more: Any
    ) -> Self:
        auc = value if metric == "auc" else None
        return cls(control=name, metric=metric, value=value, auc=auc, low=low, high=high, **more)


class ControlsResult(Result):
    """The result of `controls`."""

    probe: Cell
    controls: list[Control]

    def _rows(self) -> list[Row]:
        probe = Control.of(
            "probe", self.probe.metric, self.probe.value, self.probe.ci_low, self.probe.ci_high
        )
        return [control.model_dump() | {control.metric: control.value} for control in (probe, *self.controls)]

    def _brief(self) -> list[Row]:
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
        return erasure_note(self.query, [self.probe])

    def _chart(self) -> Any:
        return charts.intervals(
            [
                row
                | {
                    "name": row["control"],
                    "ci_low": row["low"],
                    "ci_high": row["high"],
                    "chance": self.probe.chance,
                }
                for row in self._rows()
            ]
        )
