"""The charts. Each takes rows of plain values, or a table."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pyarrow as pa

from analyses.charts.saving import carrying
from featurestore.utils.display import visible

Rows = list[dict[str, Any]]

# Okabe and Ito's colours, which stay distinct with colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
TITLES = {"auc": "AUC", "accuracy": "Accuracy", "r2": "R²"}
GREY = "#777777"
_CAPTION_CHARACTERS = 100
_FONT = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"


def styled(chart: Any, title: str, lines: Sequence[str], answers: Sequence[dict[str, Any]]) -> Any:
    """A finished figure: under a title and some lines of caption, and carrying the answers that it shows."""
    wrapped = [piece for line in lines for piece in textwrap.wrap(visible(line), _CAPTION_CHARACTERS)]
    heading = alt.Title(
        visible(title), subtitle=wrapped, fontSize=14, subtitleFontSize=11, subtitleColor="#555555", offset=12
    )
    chart = (chart if chart.title in ("", alt.Undefined) else alt.vconcat(chart)).properties(title=heading)
    text = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "labelLimit": 0}
    return carrying(
        chart.configure(font=_FONT, background="white")
        .configure_axis(gridColor="#ececec", domainColor=GREY, tickColor=GREY, **text)
        .configure_legend(**text)
        .configure_title(fontSize=13, fontWeight="normal", anchor="start")
        .configure_view(stroke=None),
        answers,
    )


def chart_of(rows: Rows) -> Any:
    return alt.Chart({"values": rows})


def _rule(**at: float) -> Any:
    encoding = {axis: alt.datum(value) for axis, value in at.items()}
    return chart_of([{}]).mark_rule(color=GREY, strokeDash=[4, 3]).encode(**encoding)


def _colour(field: str, names: Sequence[str]) -> Any:
    palette: Any = {"range": COLOURS} if len(names) <= len(COLOURS) else {"scheme": "tableau20"}
    columns = 1 if max(map(len, names)) > 36 else 2
    legend = alt.Legend(orient="bottom", columns=columns, title=None, symbolOpacity=1)
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=list(names), **palette), legend=legend)


def _metric(rows: Rows) -> str:
    return str(rows[0].get("metric", "auc"))


def _tooltip(rows: Rows, *names: str) -> list[Any]:
    first, last = ("auc", "auc_within_folds") if _metric(rows) == "auc" else ("value", "chance")
    figures = [alt.Tooltip(f"{name}:Q", format=".3f") for name in (first, "ci_low", "ci_high", last)]
    return [*(f"{name}:N" for name in names), *figures, "protocol:N"]


def curves(rows: Rows, by_depth: bool = False, marked: int | None = None) -> Any:
    """A metric against layer, with interval bands: one line for each `series`."""
    names, title = list(dict.fromkeys(row["series"] for row in rows)), TITLES[_metric(rows)]
    value, floor = ("auc", 0.4) if _metric(rows) == "auc" else ("value", 0)
    lowest = min(min(row[value], row["ci_low"] or 1) for row in rows)
    scale = alt.Scale(domain=[min(floor, np.floor(lowest * 10) / 10), 1], nice=False)
    x = alt.X(
        "layer:Q",
        title="Layer",
        axis=alt.Axis(tickMinStep=1, format="d"),
        scale=alt.Scale(nice=False, zero=False),
    )
    base = chart_of(rows).encode(
        x=alt.X("depth:Q", title="Relative depth") if by_depth else x, color=_colour("series", names)
    )
    y = alt.Y(f"{value}:Q", title=title, scale=scale)
    return alt.layer(
        base.mark_area(opacity=0.14).encode(y=alt.Y("ci_low:Q", title=title, scale=scale), y2="ci_high:Q"),
        *(_rule(y=chance) for chance in sorted({row.get("chance", 0.5) for row in rows})),
        *([] if marked is None else [_rule(x=marked)]),
        base.mark_line(strokeWidth=1.8).encode(y=y),
        base.mark_circle(size=28, opacity=1).encode(y=y, tooltip=_tooltip(rows, "series", "layer")),
    ).properties(width=520, height=280)


def heat_map(rows: Rows, over: str, value: str = "auc", title: str = "") -> Any:
    if over == "layers":
        sparse = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4)
        x = alt.X("test_layer:O", title="Test layer", axis=sparse)
        y = alt.Y("layer:O", title="Train layer", sort="descending", axis=sparse)
        size: dict[str, Any] = {"width": 330, "height": 330}
    else:
        x = alt.X("test:N", title="Test slice", sort=None, axis=alt.Axis(labelAngle=-30))
        y = alt.Y("train:N", title="Train slice", sort=None)
        size = {"width": alt.Step(76), "height": alt.Step(52)}
    chance = rows[0].get("chance", 0.5)  # it is white, and 1 is the darkest blue
    shades: dict[str, Any] = {"domain": [0, 1]}
    if chance != 0.5:
        shades = {"domain": [-1 if _metric(rows) == "r2" else 0, 1], "domainMid": chance, "clamp": True}
    scale = alt.Scale(scheme="redblue", interpolate="lab", **shades)
    base = chart_of(rows).encode(x=x, y=y, tooltip=_tooltip(rows, "train", "test", "layer", "test_layer"))
    chart = base.mark_rect().encode(color=alt.Color(f"{value}:Q", title=TITLES[_metric(rows)], scale=scale))
    if over == "slices":
        ink = alt.condition(
            f"abs(datum.{value} - {chance}) > {0.6 * (1 - chance)}", alt.value("white"), alt.value("black")
        )
        chart += base.mark_text(fontSize=13, dy=-6).encode(
            text=alt.Text(f"{value}:Q", format=".3f"), color=ink
        )
        chart += base.mark_text(fontSize=10, dy=9).encode(text="protocol:N", color=ink)
    return chart.properties(title=title, **size)


def intervals(rows: Rows, title: str = "AUC", reference: float = 0.5) -> Any:
    """A dot and a bar for each row's `value`, `low` and `high`, beside its `name`."""
    base = chart_of(rows).encode(y=alt.Y("name:N", sort=[row["name"] for row in rows], title=None))
    scale = alt.Scale(zero=False, padding=12, nice=False)
    figures = [alt.Tooltip(f"{name}:Q", format=".3f") for name in ("value", "low", "high")]
    return alt.layer(
        base.mark_rule(strokeWidth=2, color=COLOURS[0]).encode(
            x=alt.X("low:Q", title=title, scale=scale), x2="high:Q"
        ),
        base.mark_circle(size=60, opacity=1, color=COLOURS[0]).encode(
            x="value:Q", tooltip=["name:N", *figures]
        ),
        _rule(x=reference),
    ).properties(width=380, height=alt.Step(24))


def histograms(scores: pa.Table, names: tuple[str, str] = ("label 0", "label 1"), title: str = "") -> Any:
    values, labels = scores["score"].to_numpy(), scores["label"].fill_null(-1).to_numpy()
    edges = np.histogram_bin_edges(values, 30)
    classes = {
        label: name for label, name in ((0, names[0]), (1, names[1]), (-1, "unlabelled")) if label in labels
    }
    rows = [
        {"class": name, "start": float(start), "end": float(end), "count": int(count)}
        for label, name in classes.items()
        for start, end, count in zip(
            edges, edges[1:], np.histogram(values[labels == label], edges)[0], strict=False
        )
    ]
    return (
        chart_of(rows)
        .mark_rect(opacity=0.6)
        .encode(
            x=alt.X(
                "start:Q", title="Score", axis=alt.Axis(grid=False), scale=alt.Scale(zero=False, nice=False)
            ),
            x2="end:Q",
            y=alt.Y("count:Q", title="Examples", stack=None),
            y2=alt.datum(0),
            color=_colour("class", list(classes.values())),
        )
        .properties(width=280, height=220, title=title)
    )


def roc_and_histograms(fpr: list[float], tpr: list[float], scores: pa.Table, titles: tuple[str, str]) -> Any:
    rows = [{"order": i, "fpr": x, "tpr": y} for i, (x, y) in enumerate(zip(fpr, tpr, strict=True))]
    axes = {"x": alt.X("fpr:Q", title="False-positive rate"), "y": alt.Y("tpr:Q", title="True-positive rate")}
    diagonal = (
        chart_of([rows[0], rows[-1]]).mark_line(color=GREY, strokeDash=[4, 3], strokeWidth=1).encode(**axes)
    )
    line = chart_of(rows).mark_line(color=COLOURS[0]).encode(order="order:Q", **axes)
    left = (diagonal + line).properties(width=220, height=220, title=titles[0])
    return alt.hconcat(left, histograms(scores, title=titles[1]))


def difference(sides: Rows, gap: Rows, title: str = "AUC", chance: float = 0.5) -> Any:
    """Two figures above their difference, each as `intervals` takes them."""
    return alt.vconcat(
        intervals(sides, title, chance), intervals(gap, f"Difference in {title.replace('Acc', 'acc')}", 0)
    )


def learning_curve(rows: Rows) -> Any:
    """The AUCs `probe` and `text` against `n_train`."""
    names = [name for name in ("probe", "text") if rows[0][name] is not None]
    points = [{"n": row["n_train"], "auc": row[name], "series": name} for row in rows for name in names]
    line = (
        chart_of(points)
        .mark_line(point=True)
        .encode(
            x=alt.X("n:Q", title="Training rows of a fit"),
            # Up to 1, since a scale that fits the points would make noise look like learning.
            y=alt.Y("auc:Q", title="AUC", scale=alt.Scale(zero=False, domainMax=1)),
            color=_colour("series", names),
        )
    )
    return (line + _rule(y=0.5)).properties(width=380, height=200)


def calibration(rows: Rows) -> Any:
    """The `observed` rate against the `predicted` one."""
    axes = {
        "x": alt.X("predicted:Q", title="Predicted probability"),
        "y": alt.Y("observed:Q", title="Share with label 1"),
    }
    ends = chart_of([{"predicted": end, "observed": end} for end in (0, 1)])
    return alt.layer(
        ends.mark_line(color=GREY, strokeDash=[4, 3], strokeWidth=1).encode(**axes),
        chart_of(rows).mark_line(point={"color": COLOURS[0]}, color=COLOURS[0]).encode(**axes),
    ).properties(width=220, height=220)


def dose_response(rows: Rows) -> Any:
    """`effect`, `low` and `high` against `strength` for each `series`. No strength means projected out."""
    colour, title = (
        _colour("series", list(dict.fromkeys(row["series"] for row in rows))),
        'Change in log-odds of "no"',
    )
    base = chart_of([row for row in rows if row["strength"] is not None]).encode(
        x=alt.X("strength:Q", title="Strength, in standard deviations along the probe"), color=colour
    )
    curve = alt.layer(
        base.mark_area(opacity=0.18).encode(y=alt.Y("low:Q", title=title), y2="high:Q"),
        _rule(y=0),
        base.mark_line(point=True).encode(y="effect:Q"),
    )
    out = chart_of([row for row in rows if row["strength"] is None]).encode(
        x=alt.X("series:N", title="Projected out", axis=alt.Axis(labels=False, ticks=False)), color=colour
    )
    dots = alt.layer(
        out.mark_rule(strokeWidth=2).encode(y=alt.Y("low:Q", title=None), y2="high:Q"),
        _rule(y=0),
        out.mark_circle(size=50, opacity=1).encode(y="effect:Q"),
    )
    panels = curve.properties(width=400, height=260), dots.properties(width=80, height=260)
    return alt.hconcat(*panels).resolve_scale(y="shared")
