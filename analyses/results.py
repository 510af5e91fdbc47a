"""What the operations return. Each result is plain data, and survives a round trip through JSON."""

from __future__ import annotations

import html
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from featurestore.display import html_table, text_table

SCORES = pa.schema(
    [
        ("dataset", pa.string()),
        ("row", pa.int64()),
        ("chain_id", pa.string()),
        ("group_id", pa.string()),
        ("label", pa.int32()),
        ("score", pa.float64()),
        ("fold", pa.int32()),
    ]
)


def _as_table(value: Any) -> pa.Table:
    if isinstance(value, pa.Table):
        return value
    known = {field.name: field.type for field in SCORES}
    return pa.table({name: pa.array([row[name] for row in value], known.get(name)) for name in value[0]})


Table = Annotated[
    Any,
    PlainValidator(_as_table, json_schema_input_type=list[dict[str, Any]]),
    PlainSerializer(lambda table: table.to_pylist(), return_type=list[dict[str, Any]]),
]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Estimate(Record):
    """A figure with its 95% bootstrap interval."""

    value: float
    ci_low: float | None = None
    ci_high: float | None = None


class Cell(Record):
    """One AUC."""

    layer: int | None = Field(description="Null where several layers were used.")
    test_layer: int | None
    train: str
    test: str
    auc: float = Field(description="Over the pooled scores of all folds.")
    ci_low: float | None
    ci_high: float | None
    auc_within_folds: float | None = Field(description="The mean of the folds' own AUCs; auc when held out.")
    protocol: Literal["cross-fit", "held-out"]
    model: str
    depth: float | None = Field(description="The layer as a share of the model's blocks.")
    n_train: int = Field(description="Rows that at least one fit was trained on.")
    n_train_positive: int
    n_train_negative: int
    n_per_fit: int = Field(description="Rows of the largest single fit.")
    n_test: int = Field(description="Scored rows, or chains with aggregate.")
    n_test_positive: int
    n_test_negative: int
    n_train_unlabelled: int
    n_test_unlabelled: int
    n_dropped: int = Field(description="Test rows left out because their text was trained on.")


class Result(Record):
    query: dict[str, Any] = Field(description="Every option, with the defaults filled in.")
    datasets: list[dict[str, Any]] = Field(description="The name, weights and fingerprint of what was read.")
    warnings: list[str]

    def _rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _brief(self) -> list[dict[str, Any]]:
        """The rows as they are shown to a person."""
        return self._rows()

    def _remarks(self) -> list[str]:
        return []

    @property
    def table(self) -> pa.Table:
        return pa.Table.from_pylist(self._rows())

    def plot(self) -> Any:
        """An Altair chart. `.save("figure.pdf")` writes it as PDF, PNG or SVG."""
        from analyses.charts import plot

        return plot(self)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it: with `scores` and `folds` only if the question asked for them."""
        return self.model_dump(mode="json", exclude=None if self.query.get("scores") else {"scores", "folds"})

    def __str__(self) -> str:
        return "\n".join([text_table(self._brief()), *self._remarks()])

    def __repr__(self) -> str:
        return "\n".join([str(self), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        lines = [*self._remarks(), *(f"Warning: {warning}" for warning in self.warnings)]
        return html_table(self._brief()) + "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{low:.3f} to {high:.3f}"


def _brief(cell: Cell) -> dict[str, Any]:
    return {
        "layer": cell.layer if cell.layer == cell.test_layer else f"{cell.layer} → {cell.test_layer}",
        "train": cell.train,
        "test": cell.test,
        "auc": cell.auc,
        "95% interval": interval(cell.ci_low, cell.ci_high),
        "within folds": cell.auc_within_folds,
        "protocol": cell.protocol,
        "n_train": cell.n_train,
        "n_test": cell.n_test,
    }


class Roc(Record):
    fpr: list[float]
    tpr: list[float]


class Spread(Record):
    """The AUC for each of several fold seeds."""

    aucs: list[float]
    mean: float
    sd: float


class AucResult(Cell, Result):
    chosen_layers: list[list[int]] | None = Field(None, description="The layers that each fit used.")
    chosen_C: list[float] | None = Field(None, description="With C=cv, each fit's choice.")
    spread: Spread | None = None
    metrics: dict[str, Estimate] = {}
    roc: Roc | None = None
    scores: Table | None = Field(None, description="dataset, row, chain_id, group_id, label, score and fold.")
    folds: dict[str, int] | None = Field(None, description="Each group's fold; empty when held out.")

    def _rows(self) -> list[dict[str, Any]]:
        return [self.model_dump(include=set(Cell.model_fields))]

    def _brief(self) -> list[dict[str, Any]]:
        return [_brief(self)]

    def _remarks(self) -> list[str]:
        from featurestore.util import format_layers

        lines = [
            f"{self.n_test_positive} positives and {self.n_test_negative} negatives tested, on {self.model}."
        ]
        if self.chosen_layers:
            each = [format_layers(layers) for layers in self.chosen_layers]
            lines.append(f"Layers of each fit: {'; '.join(each if len(set(each)) > 1 else each[:1])}.")
        if self.chosen_C:
            lines.append(f"C of each fit: {', '.join(f'{value:g}' for value in self.chosen_C)}.")
        if spread := self.spread:
            lines.append(f"Over {len(spread.aucs)} seeds: mean {spread.mean:.3f}, SD {spread.sd:.3f}.")
        for name, figure in self.metrics.items():
            bounds = interval(figure.ci_low, figure.ci_high)
            lines.append(f"{name}: {figure.value:.3f}" + (f" ({bounds})" if bounds else ""))
        return lines


class _Cells(Result):
    cells: list[Cell]

    def _rows(self) -> list[dict[str, Any]]:
        return [cell.model_dump() for cell in self.cells]


class SweepResult(_Cells):
    def _brief(self) -> list[dict[str, Any]]:
        several = len({cell.model for cell in self.cells}) > 1
        return [
            {**({"model": cell.model, "depth": cell.depth} if several else {}), **_brief(cell)}
            for cell in self.cells
        ]


class MatrixResult(_Cells):
    over: Literal["layers", "slices"]
    best_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")
    best_off_diagonal: Cell | None = Field(description="Chosen on test labels, so optimistic.")

    def _brief(self) -> list[dict[str, Any]]:
        if self.over == "slices":
            return [_brief(cell) for cell in self.cells]
        rows: dict[int | None, dict[str, Any]] = {}
        for cell in self.cells:
            rows.setdefault(cell.layer, {"train \\ test": cell.layer})[str(cell.test_layer)] = (
                f"{cell.auc:.2f}"
            )
        return list(rows.values())

    def _remarks(self) -> list[str]:
        best = {"diagonal": self.best_diagonal, "off-diagonal": self.best_off_diagonal}
        return [
            f"Best {name} cell, chosen on test labels: {cell.auc:.3f} at layer {cell.layer} → {cell.test_layer}."
            for name, cell in best.items()
            if cell and self.over == "layers"
        ]


class CompareResult(Result):
    difference: float = Field(description="The first AUC minus the second.")
    ci_low: float | None
    ci_high: float | None
    paired: Literal["rows", "groups", "no"] = Field(description="What the two sides' resamples share.")
    first: Cell
    second: Cell

    def _rows(self) -> list[dict[str, Any]]:
        figures = self.model_dump(include={"difference", "ci_low", "ci_high", "paired"})
        return [{"first_auc": self.first.auc, "second_auc": self.second.auc, **figures}]

    def _brief(self) -> list[dict[str, Any]]:
        return [{"": "first", **_brief(self.first)}, {"": "second", **_brief(self.second)}]

    def _remarks(self) -> list[str]:
        how = "unpaired" if self.paired == "no" else f"paired by {self.paired}"
        bounds = interval(self.ci_low, self.ci_high)
        return [f"First minus second: {self.difference:+.3f} ({bounds}{', ' if bounds else ''}{how})."]


class Control(Record):
    control: str
    auc: float = Field(description="For shuffles and directions, their mean.")
    low: float | None = Field(description="For those, the 2.5th percentile; else of the bootstrap.")
    high: float | None
    p_value: float | None = Field(None, description="The chance that the control does as well as the probe.")
    lead: float | None = Field(None, description="The probe's AUC minus a baseline's, paired.")
    lead_low: float | None = None
    lead_high: float | None = None


class ControlsResult(Result):
    probe: Cell
    controls: list[Control]

    def _rows(self) -> list[dict[str, Any]]:
        own = Control(control="probe", auc=self.probe.auc, low=self.probe.ci_low, high=self.probe.ci_high)
        return [control.model_dump() for control in (own, *self.controls)]

    def _brief(self) -> list[dict[str, Any]]:
        return [
            {
                "control": row["control"],
                "auc": row["auc"],
                "95% range": interval(row["low"], row["high"]),
                "p": row["p_value"],
                "probe's lead": row["lead"],
                "its interval": interval(row["lead_low"], row["lead_high"]),
            }
            for row in self._rows()
        ]


class ApplyResult(Result):
    probe: str
    test: str
    n_scored: int
    n_flagged: int
    n_seen: int = Field(
        description="Rows whose group or text the probe was trained on. Metrics leave them out."
    )
    metrics: dict[str, Estimate]
    scores: Table | None = Field(None, description="Each row's score, probability, flagged and seen.")

    def _rows(self) -> list[dict[str, Any]]:
        return [{"metric": name, **figure.model_dump()} for name, figure in self.metrics.items()]

    def _remarks(self) -> list[str]:
        return [f"Probe {self.probe} flags {self.n_flagged} of the {self.n_scored} rows of {self.test}."]


class Dose(Record):
    """The change in log-odds of "no" against "yes" from the untouched model, as a mean over rows."""

    strength: float | None = Field(description="In standard deviations; null for projecting out.")
    effect: float
    ci_low: float | None
    ci_high: float | None
    random_mean: float | None
    random_low: float | None = Field(description="The lowest of the random directions' effects.")
    random_high: float | None


class SteeringResult(Result):
    probe: str
    test: str
    n_rows: int
    log_odds: float = Field(description='Mean log-odds of "no" in the untouched model.')
    answer_share: float = Field(description='Its mean probability of answering "yes" or "no" at all.')
    answer_auc: float | None = Field(description="How well its own answer ranks the labels.")
    doses: list[Dose]

    def _rows(self) -> list[dict[str, Any]]:
        return [dose.model_dump() for dose in self.doses]

    def _brief(self) -> list[dict[str, Any]]:
        return [
            {
                "strength": "projected out" if dose.strength is None else f"{dose.strength:g}",
                "effect": dose.effect,
                "95% interval": interval(dose.ci_low, dose.ci_high),
                "random directions": interval(dose.random_low, dose.random_high),
            }
            for dose in self.doses
        ]

    def _remarks(self) -> list[str]:
        own = "" if self.answer_auc is None else f", and its answer has AUC {self.answer_auc:.3f}"
        return [
            f"On {self.n_rows} rows of {self.test}, the model was asked {self.query['question']!r}",
            f'The effect is the change in log-odds of "no". Untouched, the model gives '
            f'{self.log_odds:+.2f}, puts {self.answer_share:.0%} on "yes" or "no"{own}.',
        ]
