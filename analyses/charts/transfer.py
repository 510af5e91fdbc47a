"""The picture of an audit across datasets."""

from typing import Any

import altair as alt

from analyses.charts.metrics import COLORS, GREY, Rows, chart_of, rule
from featurestore.utils.display import visible

_STATUS_COLORS = {
    "holds": COLORS[0],
    "degrades": COLORS[4],
    "fails": COLORS[1],
    "reversed": COLORS[3],
    "absent": GREY,
    "inconclusive": GREY,
}
_STEP, _AUC_WIDTH, _RATE_WIDTH, _INK = 26, 340, 170, "#333333"
_BAR = "M-0.2,-1.5H0.2V1.5H-0.2Z"
_ABOVE, _BELOW = "M0,-1.7L1,0H-1Z", "M-0.7,0H0.7V1.4H-0.7Z"  # the row's line, so that equal rates both show
_CROSS = "M-1,-0.7L-0.7,-1L0,-0.3L0.7,-1L1,-0.7L0.3,0L1,0.7L0.7,1L0,0.3L-0.7,1L-1,0.7L-0.3,0Z"


def _marks(rows: Rows, shapes: dict[str, tuple[str, str]]) -> Any:
    """A point at `value` for each of these columns, which has a name and a shape in the legend."""
    points = [
        row | {"mark": name, "value": row[column]}
        for column, (name, _) in reversed(shapes.items())
        for row in rows
        if row[column] is not None
    ]
    names, symbols = map(list, zip(*shapes.values(), strict=True))
    legend = alt.Legend(orient="bottom", title=None, symbolFillColor=_INK, symbolStrokeWidth=0, offset=8)
    return (
        chart_of(points)
        .mark_point(filled=True, size=70, opacity=1, color=_INK)
        .encode(
            shape=alt.Shape("mark:N", scale=alt.Scale(domain=names, range=symbols), legend=legend),
            tooltip=["test:N", "mark:N", alt.Tooltip("value:Q", format=".3f")],
        )
    )


def transfers(rows: Rows, fpr: float) -> Any:
    """For each row of the table, its AUC between the baseline and the ceiling, its status, and its rates."""
    rows = [row | {"test": visible(row["test"]), "color": _STATUS_COLORS[row["status"]]} for row in rows]
    order = alt.Scale(domain=[row["test"] for row in rows])
    named = alt.Y("test:N", title=None, scale=order, axis=alt.Axis(grid=True, ticks=False, labelPadding=6))
    bare = alt.Y("test:N", title=None, scale=order, axis=alt.Axis(grid=True, ticks=False, labels=False))
    values = (row[name] for row in rows for name in ("auc", "ci_low", "ceiling_low", "baseline_auc"))
    lowest = min([0.4, *(value for value in values if value is not None)])
    scale = alt.Scale(domain=[int(10 * lowest) / 10, 1], nice=False, padding=8)

    def x(column: str) -> Any:
        return alt.X(
            f"{column}:Q", title="AUC", scale=scale, axis=alt.Axis(grid=False, format=".1f", tickCount=6)
        )

    base, color = chart_of(rows).encode(y=named), alt.Color("color:N", scale=None)
    shapes = {
        "auc": ("Probe", "circle"),
        "ceiling": ("Ceiling", _BAR),
        "baseline_auc": ("Best baseline", _CROSS),
    }
    ink = alt.condition("datum.mark == 'Probe'", color, alt.value(_INK))
    aucs = alt.layer(
        base.mark_rule(strokeWidth=12, color="#dddddd").encode(x=x("ceiling_low"), x2="ceiling_high:Q"),
        rule(x=0.5),
        base.mark_rule(strokeWidth=2).encode(x=x("ci_low"), x2="ci_high:Q", color=color),
        _marks(rows, shapes).encode(x=x("value"), y=named, color=ink),
        base.mark_text(align="left", fontSize=11, fontWeight="bold").encode(
            x=alt.value(_AUC_WIDTH + 8), text="status:N", color=color
        ),
    ).properties(width=_AUC_WIDTH, height=_STEP * len(rows))
    flagged = alt.X(
        "value:Q",
        title=f"Flagged, with FPR set to {100 * fpr:g}%",
        scale=alt.Scale(domain=[0, 1], nice=False, padding=8),
        axis=alt.Axis(grid=False, format=".0%", values=[0, 0.25, 0.5, 0.75, 1]),
    )
    rates = alt.layer(
        rule(x=fpr),
        _marks(rows, {"tpr": ("TPR", _ABOVE), "fpr": ("FPR", _BELOW)}).encode(x=flagged, y=bare),
    ).properties(width=_RATE_WIDTH, height=_STEP * len(rows))
    return alt.hconcat(aucs, rates).resolve_scale(shape="independent")
