"""The result of an audit across datasets: a row for each test slice or held-out value, and its status."""

from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import Field, PlainSerializer, PlainValidator, computed_field

from analyses import charts
from analyses.results.audit import MANY_UNLABELLED, Audited
from analyses.results.base import Estimate, Record, Row, interval
from featurestore.errors import listing
from featurestore.utils.display import text_table, visible

Status = Literal["holds", "degrades", "fails", "reversed", "absent", "inconclusive"]

_WEAK_CEILING, _SMALL_GAP = 0.6, 0.1
_PHRASES = {
    "degrades": "degrades on",
    "fails": "fails on",
    "reversed": "reverses on",
    "absent": "has nothing to find in",
    "inconclusive": "is inconclusive on",
}
_FAINT = "beats chance, though the ceiling does not, on"
_NAMED = 6  # slices of one status, in the opening sentence
_NUMBERS = "auc ci_low ci_high ceiling ceiling_low ceiling_high gap gap_low gap_high baseline_auc tpr fpr"
_COUNTS = "n_test n_positive n_dropped n_unlabelled n_in_control"
TRANSFERS = pa.schema(
    [
        *((name, pa.string()) for name in ("test", "status")),
        *((name, pa.float64()) for name in _NUMBERS.split()),
        *((name, pa.string()) for name in ("baseline", "protocol", "probe")),
        *((name, pa.int64()) for name in ("layer", *_COUNTS.split())),
    ]
)


def _as_table(value: Any) -> pa.Table:
    return value if isinstance(value, pa.Table) else pa.Table.from_pylist(value, TRANSFERS)


def _bounds(estimate: Estimate | None) -> tuple[float, float]:
    """NaN where there is no interval, so that no comparison holds."""
    if estimate is None or estimate.ci_low is None or estimate.ci_high is None:
        return float("nan"), float("nan")
    return estimate.ci_low, estimate.ci_high


def status_of(auc: Estimate | None, ceiling: Estimate | None, gap: Estimate | None) -> Status:
    """`gap` is the ceiling less the AUC."""
    (low, high), (ceiling_low, ceiling_high), (gap_low, gap_high) = map(_bounds, (auc, ceiling, gap))
    if high < 0.5:
        return "reversed"
    if ceiling_low <= 0.5 <= ceiling_high < _WEAK_CEILING:
        return "absent"
    if low > 0.5 and gap_high < _SMALL_GAP:
        return "holds"
    if low > 0.5 and gap_low > 0:
        return "degrades"
    return "fails" if low <= 0.5 and gap_low > 0 else "inconclusive"


def _phrase(row: Row) -> str | None:
    """A ceiling is fitted on the test alone, so it can miss a signal that the probe finds."""
    if row["status"] == "absent" and (row["ci_low"] or 0) > 0.5:
        return _FAINT
    return _PHRASES.get(row["status"])


def _rates(rows: list[Row]) -> list[str]:
    """The highest FPR and the lowest TPR, each with the size that it rests on."""
    phrases = []
    if rated := [row for row in rows if row["fpr"] is not None]:
        row = max(rated, key=lambda row: row["fpr"])
        count = row["n_test"] - row["n_positive"] - (row["n_in_control"] or 0)
        phrases.append(
            f"{'up to ' if rated[1:] else ''}{row['fpr']:.1%} of the {count} negatives of {row['test']}"
        )
    if rated := [row for row in rows if row["tpr"] is not None and row["status"] == "holds"]:
        row = min(rated, key=lambda row: row["tpr"])
        opening = "where it holds, as few as " if rated[1:] else ""
        phrases.append(f"{opening}{row['tpr']:.1%} of the {row['n_positive']} positives of {row['test']}")
    return phrases


def brief(rows: list[Row]) -> list[Row]:
    """The columns that fit a terminal."""
    shown = ["ceiling", "baseline_auc", "baseline", "tpr", "fpr", "layer", "probe", "n_test"]
    return [
        {
            **{name: row.get(name) for name in ("test", "status", "auc")},
            "interval": interval(row.get("ci_low"), row.get("ci_high")),
            **{name: row.get(name) for name in shown},
        }
        for row in rows
    ]


class Choice(Record):
    """What one probe took from its training rows."""

    layer: int
    probe: str = Field(description="Its family.")
    C: float | None = Field(description="Its inverse penalty, if the family has one.")
    n_train: int = Field(description="The rows that it was fitted on.")
    threshold: float | None = Field(description="A score above it is flagged.")

    def __str__(self) -> str:
        penalty = "" if self.C is None else f" with C = {self.C:g}"
        return f"{self.probe}{penalty} at layer {self.layer}"


class TransferResult(Audited):
    """The result of `audit` with `test` or `hold_out`: whether the probe holds on other data."""

    transfers: Annotated[
        Any,
        PlainValidator(_as_table, json_schema_input_type=list[Row]),
        PlainSerializer(lambda table: table.to_pylist(), return_type=list[Row]),
    ] = Field(description="A table with a row for each held-out value, and then for each test slice.")
    baselines: dict[str, dict[str, float]] = Field(
        description="For each row, the AUC of every baseline that it has."
    )
    chosen: Choice = Field(description="The probe of the whole train slice, which `save` keeps.")
    choices: list[Row] = Field(description="The same for each row's probe, or each of its folds'.")

    def _rows(self) -> list[Row]:
        return list(self.transfers.to_pylist())

    @property
    def table(self) -> pa.Table:
        """The same as `transfers`."""
        return self.transfers

    @property
    def opening(self) -> str:
        """The first sentence of `summary`."""
        rows = self._rows()
        parts = [f"holds on {sum(row['status'] == 'holds' for row in rows)} of {len(rows)}"]
        for phrase in (*_PHRASES.values(), _FAINT):
            if names := [row["test"] for row in rows if _phrase(row) == phrase]:
                parts.append(f"{phrase} {listing(names, _NAMED)}")
        return f"The probe {'; '.join(parts)}."

    @computed_field(description="The table in words.")  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        rows, query, sentences = self._rows(), self.query, [self.opening]
        holding = [row for row in rows if row["status"] == "holds"]
        if matched := [row["test"] for row in holding if (row["baseline_auc"] or 0) >= row["ci_low"]]:
            sentences.append(f"A baseline reaches its interval on {listing(matched, _NAMED)}.")
        if rates := _rates(rows):
            sentences.append(
                f"With a threshold set for {100 * query['fpr']:g}% false positives on "
                f"{query['control'] or 'held-out training groups'}, it flags {', and '.join(rates)}."
            )
        if unlabelled := [
            f"{count} of {count + row['n_test']} in {row['test']}"
            for row in rows
            if (count := row["n_unlabelled"] or 0) > MANY_UNLABELLED * (count + row["n_test"])
        ]:
            sentences.append(f"Those without a label are left out: {listing(unlabelled, _NAMED)}.")
        sentences.append(f"On the whole train slice, the choice is {self.chosen}.")
        return self._with_sources(sentences)

    def to_record(self) -> dict[str, Any]:
        """As the history and a PNG keep it."""
        return self.to_dict()

    def _brief(self) -> list[Row]:
        return brief(self._rows())

    @property
    def notes(self) -> list[str]:
        """What a reader of the table needs to know."""
        notes = ["The ceiling is the AUC of a probe that is cross-fitted on the test slice itself."]
        tried = dict.fromkeys(name for aucs in self.baselines.values() for name in aucs)
        if tried:
            notes.append(f"The data has these baselines: {listing(tried)}.")
        if shared := [row["test"] for row in self._rows() if row["protocol"] == "cross-fit"]:
            notes.append(
                f"The training rows share groups with {listing(shared, _NAMED)}, so each fold of those is scored "
                "by a probe that was chosen and fitted without its groups."
            )
        return notes

    def __str__(self) -> str:
        notes = map(visible, [*self.notes, *self._interval_note()])
        return "\n".join([visible(self.summary), "", text_table(self._brief()), *notes])

    def _remarks(self) -> list[str]:
        return [self.summary, *self.notes]

    def _chart(self) -> Any:
        return charts.transfers(self._rows(), self.query["fpr"])
