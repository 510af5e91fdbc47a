"""What every result has: a table, a chart, a printout and its warnings."""

import html
import json
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from analyses import charts
from analyses.results import captions
from analyses.results.captions import bounded
from featurestore.catalog.frames import to_pandas
from featurestore.errors import Caution
from featurestore.utils.display import html_table, text_table

Row = dict[str, Any]
_INTERVAL_NOTES = {
    "refit": "95% intervals count the variance from both the test and the training rows (interval=refit).",
    "test": "95% intervals resample the test rows under fixed probes (interval=test), and leave out the variance "
    "from the training rows.",
}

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


def interval_note(query: Row) -> list[str]:
    """An audit has no such option, since its intervals are always refit ones."""
    kind = query.get("interval", "refit" if "hold_out" in query else None)
    return [_INTERVAL_NOTES[kind]] if kind and query.get("bootstrap") else []


def _as_table(value: Any) -> pa.Table:
    if isinstance(value, pa.Table):
        return value
    columns = {name: [row[name] for row in value] for name in value[0]}
    types = {field.name: field.type for field in SCORES}
    if any(isinstance(cell, float | str | list) for cell in columns.get("label", ())) or isinstance(
        value[0].get("score"), list
    ):
        del types["label"], types["score"]  # classes and numbers have other types there
    return pa.table({name: pa.array(cells, types.get(name)) for name, cells in columns.items()})


Table = Annotated[
    Any,
    PlainValidator(_as_table, json_schema_input_type=list[Row]),
    PlainSerializer(lambda table: table.to_pylist(), return_type=list[Row]),
]


def _summary(table: pa.Table) -> dict[str, Any]:
    """A few numbers that move when a column of floats does. `by_place` also moves when its order does."""
    summary: dict[str, Any] = {"n_rows": len(table)}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type) and len(table):
            values = np.nan_to_num(column.to_numpy().astype(np.float64), posinf=0, neginf=0)
            weighted = (values * (np.arange(len(values)) % 101 / 50 - 1)).mean()
            summary[name] = {
                "mean": float(values.mean()),
                "sd": float(values.std()),
                "by_place": float(weighted),
            }
    return summary


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Estimate(Record):
    """A metric with its 95% interval. The bounds are null where there are too few groups for one."""

    value: float
    ci_low: float | None = None
    ci_high: float | None = None

    def __str__(self) -> str:
        return bounded(self.value, self.ci_low, self.ci_high)


def metric_columns(metrics: dict[str, Estimate]) -> Row:
    """As columns of a table: `brier`, `brier_ci_low`, `brier_ci_high` and so on."""
    return {
        name if key == "value" else f"{name}_{key}": number
        for name, estimate in metrics.items()
        for key, number in estimate
    }


class Result(Record):
    """What every answer has. It prints as a table, in a terminal and in a notebook."""

    query: dict[str, Any] = Field(description="Every option, with the defaults filled in.")
    datasets: list[Row] = Field(description="The name, weights and fingerprint of what was read.")
    warnings: list[str]
    warning_codes: list[str] = Field([], description="A stable name for each warning, in the same order.")
    operation: str | None = Field(None, description="The kind of query, such as auc.")
    options: dict[str, Any] = Field({}, description="Those of its options that differ from the defaults.")
    inputs: list[Row] = Field([], description="The saved probes and lenses that were read.")
    versions: dict[str, str] = Field({}, description="Of the libraries that computed it.")

    @property
    def cautions(self) -> list[Caution]:
        """Each warning with its code."""
        return list(map(Caution, self.warning_codes, self.warnings))

    def _rows(self) -> list[Row]:
        raise NotImplementedError

    def _brief(self) -> list[Row]:
        """The rows as they are shown to a person."""
        return self._rows()

    def _remarks(self) -> list[str]:
        return []

    def _interval_note(self) -> list[str]:
        """Which interval it shows."""
        return interval_note(self.query)

    def _chart(self) -> Any:
        raise NotImplementedError

    @property
    def table(self) -> pa.Table:
        """The metrics as an Arrow table."""
        return pa.Table.from_pylist(self._rows())

    def to_pandas(self) -> Any:
        """`table` as a DataFrame, with a column for each metric, or for each field of the examples' `extra`."""
        return to_pandas(self.table)

    def plot(self) -> Any:
        """An Altair chart. `.save("figure.pdf")` writes it as PDF, SVG, or a PNG that `replay` takes."""
        plain = self.to_record()
        lines = [*captions.caption([plain]), *self._interval_note()]
        return charts.styled(self._chart(), captions.title(plain), lines, [plain])

    def to_record(self) -> dict[str, Any]:
        """As the history and a PNG keep it: with `summaries` in place of what has a row for each example."""
        tables = {name: value for name, value in self if isinstance(value, pa.Table)}
        plain = json.loads(self.model_dump_json(exclude={"folds", *tables}))
        return {**plain, "summaries": {name: _summary(table) for name, table in tables.items()}}

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it: with `scores` and `folds` only if the query asked for them."""
        return self.model_dump(mode="json", exclude=None if self.query.get("scores") else {"scores", "folds"})

    def __str__(self) -> str:
        return "\n".join([text_table(self._brief()), *self._remarks(), *self._interval_note()])

    def __repr__(self) -> str:
        return "\n".join([str(self), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        lines = [
            *self._remarks(),
            *self._interval_note(),
            *(f"Warning: {warning}" for warning in self.warnings),
        ]
        return html_table(self._brief()) + "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{low:.3f} to {high:.3f}"
