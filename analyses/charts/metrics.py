"""Charts of metrics and scores. Each takes rows of plain values, or a table."""

import textwrap
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pyarrow as pa

from analyses.charts.saving import carrying
from featurestore.utils.display import visible

Rows = list[dict[str, Any]]

# Okabe and Ito's colours, which stay distinct with color blindness.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_TITLES = {"auc": "AUC", "accuracy": "Accuracy", "r2": "R²"}
GREY = "#777777"
_CAPTION_CHARACTERS = 100
_FONT = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"


def styled(chart: Any, title: str, lines: Sequence[str], answers: Sequence[dict[str, Any]]) -> Any:
    """A finished chart: under a title and some lines of caption, and carrying the answers that it shows."""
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


def rule(**at: float) -> Any:
    encoding = {axis: alt.datum(value) for axis, value in at.items()}
    return chart_of([{}]).mark_rule(color=GREY, strokeDash=[4, 3]).encode(**encoding)


def palette(names: Sequence[str]) -> Any:
    colors: Any = {"range": COLORS} if len(names) <= len(COLORS) else {"scheme": "tableau20"}
    return alt.Scale(domain=list(names), **colors)


def _color(field: str, rows: Rows) -> Any:
    names = list(dict.fromkeys(row[field] for row in rows))
    columns = 1 if max(map(len, names)) > 36 else 2
    legend = alt.Legend(orient="bottom", columns=columns, title=None, symbolOpacity=1)
    return alt.Color(f"{field}:N", scale=palette(names), legend=legend)


def diagonal(ends: Sequence[float], x: str, y: str) -> Any:
    """The dashed line on which the fields `x` and `y` are equal."""
    return chart_of([{x: end, y: end} for end in ends]).mark_line(
        color=GREY, strokeDash=[4, 3], strokeWidth=1
    )


def _tooltip(*names: str) -> list[Any]:
    numbers = [alt.Tooltip(f"{name}:Q", format=".3f") for name in ("value", "ci_low", "ci_high")]
    return [*(f"{name}:N" for name in names), *numbers]


def _whole_ticks(numbers: Sequence[int]) -> list[int]:
    """Vega's own ticks can fall between whole numbers, and would then repeat their labels."""
    low, high = min(numbers), max(numbers)
    step = next((step for step in (1, 2, 5, 10, 20, 50) if high - low <= 16 * step), 100)
    return [tick for tick in range(low, high + 1) if tick % step == 0]


def curves(rows: Rows, by_depth: bool = False, marked: int | None = None) -> Any:
    """The cells' metric against layer, with interval bands: one line for each `name`."""
    title, floor = _TITLES[rows[0]["metric"]], 0.4 if rows[0]["metric"] == "auc" else 0
    lowest = min(min(row["value"], row["ci_low"] or 1) for row in rows)
    scale = alt.Scale(domain=[min(floor, np.floor(lowest * 10) / 10), 1], nice=False)
    x = alt.X(
        "layer:Q",
        title="Layer",
        axis=alt.Axis(values=_whole_ticks([row["layer"] for row in rows]), format="d"),
        scale=alt.Scale(nice=False, zero=False),
    )
    base = chart_of(rows).encode(
        x=alt.X("depth:Q", title="Relative depth") if by_depth else x, color=_color("name", rows)
    )
    y = alt.Y("value:Q", title=title, scale=scale)
    return alt.layer(
        base.mark_area(opacity=0.14).encode(y=alt.Y("ci_low:Q", title=title, scale=scale), y2="ci_high:Q"),
        *(rule(y=chance) for chance in sorted({row["chance"] for row in rows})),
        *([] if marked is None else [rule(x=marked)]),
        base.mark_line(strokeWidth=1.8).encode(y=y),
        base.mark_circle(size=28, opacity=1).encode(y=y, tooltip=_tooltip("name", "layer", "protocol")),
    ).properties(width=520, height=280)


def heat_map(rows: Rows, over: str, value: str = "value", title: str = "") -> Any:
    if over == "layers":
        sparse = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4)
        x = alt.X("test_layer:O", title="Test layer", axis=sparse)
        y = alt.Y("layer:O", title="Train layer", sort="descending", axis=sparse)
        size: dict[str, Any] = {"width": 330, "height": 330}
    else:
        x = alt.X("test:N", title="Test slice", sort=None, axis=alt.Axis(labelAngle=-30))
        y = alt.Y("train:N", title="Train slice", sort=None)
        size = {"width": alt.Step(76), "height": alt.Step(52)}
    metric, chance = rows[0]["metric"], rows[0]["chance"]  # chance is white, and 1 is the darkest blue
    domain = [-1 if metric == "r2" else 0, 1]
    scale = alt.Scale(scheme="redblue", interpolate="lab", domain=domain, domainMid=chance, clamp=True)
    base = chart_of(rows).encode(
        x=x, y=y, tooltip=_tooltip("train", "test", "layer", "test_layer", "protocol")
    )
    chart = base.mark_rect().encode(color=alt.Color(f"{value}:Q", title=_TITLES[metric], scale=scale))
    if over == "slices":
        ink = alt.condition(
            f"abs(datum.{value} - {chance}) > {0.6 * (1 - chance)}", alt.value("white"), alt.value("black")
        )
        chart += base.mark_text(fontSize=13, dy=-6).encode(
            text=alt.Text(f"{value}:Q", format=".3f"), color=ink
        )
        chart += base.mark_text(fontSize=10, dy=9).encode(text="protocol:N", color=ink)
    return chart.properties(title=title, **size)


def intervals(rows: Rows, title: str = "") -> Any:
    """A dot and a bar for each row's `value`, `ci_low` and `ci_high`, beside its `name`. By default they are AUCs."""
    base = chart_of(rows).encode(y=alt.Y("name:N", sort=[row["name"] for row in rows], title=None))
    title, scale = (
        title or _TITLES[rows[0].get("metric", "auc")],
        alt.Scale(zero=False, padding=12, nice=False),
    )
    return alt.layer(
        base.mark_rule(strokeWidth=2, color=COLORS[0]).encode(
            x=alt.X("ci_low:Q", title=title, scale=scale), x2="ci_high:Q"
        ),
        base.mark_circle(size=60, opacity=1, color=COLORS[0]).encode(x="value:Q", tooltip=_tooltip("name")),
        rule(x=rows[0].get("chance", 0.5)),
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
            color=_color("class", rows),
        )
        .properties(width=280, height=220, title=title)
    )


def roc_and_histograms(fpr: list[float], tpr: list[float], scores: pa.Table, titles: tuple[str, str]) -> Any:
    rows = [{"order": i, "fpr": x, "tpr": y} for i, (x, y) in enumerate(zip(fpr, tpr, strict=True))]
    axes = {"x": alt.X("fpr:Q", title="False-positive rate"), "y": alt.Y("tpr:Q", title="True-positive rate")}
    line = chart_of(rows).mark_line(color=COLORS[0]).encode(order="order:Q", **axes)
    left = (diagonal([0, 1], "fpr", "tpr").encode(**axes) + line).properties(
        width=220, height=220, title=titles[0]
    )
    return alt.hconcat(left, histograms(scores, title=titles[1]))


def difference(sides: Rows, gap: dict[str, Any]) -> Any:
    """Two metrics above their difference, each as `intervals` takes them."""
    title = f"Difference in {_TITLES[sides[0]['metric']].replace('Acc', 'acc')}"
    return alt.vconcat(intervals(sides), intervals([gap | {"chance": 0}], title))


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
            color=_color("series", points),
        )
    )
    return (line + rule(y=0.5)).properties(width=380, height=200)


def cascade(rows: Rows) -> Any:
    """`auc` and its interval against `share`."""
    x = alt.X("share:Q", title="Share of rows handed on", axis=alt.Axis(format=".0%"))
    base, scale = chart_of(rows).encode(x=x), alt.Scale(zero=False)
    return alt.layer(
        base.mark_area(opacity=0.14, color=COLORS[0]).encode(
            y=alt.Y("ci_low:Q", title="AUC", scale=scale), y2="ci_high:Q"
        ),
        base.mark_line(point={"color": COLORS[0]}, color=COLORS[0]).encode(y="auc:Q"),
    ).properties(width=380, height=200)


def calibration(rows: Rows) -> Any:
    """The `observed` rate against the `predicted` one."""
    axes = {
        "x": alt.X("predicted:Q", title="Predicted probability"),
        "y": alt.Y("observed:Q", title="Share with label 1"),
    }
    return alt.layer(
        diagonal([0, 1], "predicted", "observed").encode(**axes),
        chart_of(rows).mark_line(point={"color": COLORS[0]}, color=COLORS[0]).encode(**axes),
    ).properties(width=220, height=220)


def dose_response(rows: Rows) -> Any:
    """`effect`, `low` and `high` against `strength` for each `series`. No strength means projected out."""
    color, title = (
        _color("series", rows),
        'Change in log-odds of "no"',
    )
    base = chart_of([row for row in rows if row["strength"] is not None]).encode(
        x=alt.X("strength:Q", title="Strength, in standard deviations along the probe"), color=color
    )
    curve = alt.layer(
        base.mark_area(opacity=0.18).encode(y=alt.Y("low:Q", title=title), y2="high:Q"),
        rule(y=0),
        base.mark_line(point=True).encode(y="effect:Q"),
    )
    out = chart_of([row for row in rows if row["strength"] is None]).encode(
        x=alt.X("series:N", title="Projected out", axis=alt.Axis(labels=False, ticks=False)), color=color
    )
    dots = alt.layer(
        out.mark_rule(strokeWidth=2).encode(y=alt.Y("low:Q", title=None), y2="high:Q"),
        rule(y=0),
        out.mark_circle(size=50, opacity=1).encode(y="effect:Q"),
    )
    panels = curve.properties(width=400, height=260), dots.properties(width=80, height=260)
    return alt.hconcat(*panels).resolve_scale(y="shared")
