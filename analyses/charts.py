"""One Altair chart for each result. The same definition serves the notebook, the explorer, PNG and PDF."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np

from analyses import results
from analyses.metrics import roc
from analyses.results import Cell

Rows = list[dict[str, Any]]

# Okabe and Ito's colours, which stay distinct with colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_GREY = "#777777"
_FONT = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"
_KEYS = (
    "layer",
    "test_layer",
    "train",
    "test",
    "model",
    "depth",
    "auc",
    "ci_low",
    "ci_high",
    "auc_within_folds",
    "protocol",
)


def styled(chart: Any) -> Any:
    text = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "labelLimit": 420}
    return (
        chart.configure(font=_FONT, background="white")
        .configure_axis(gridColor="#ececec", domainColor=_GREY, tickColor=_GREY, **text)
        .configure_legend(**text)
        .configure_title(fontSize=13, fontWeight="normal", anchor="start")
        .configure_view(stroke=None)
    )


def _chart(rows: Rows) -> Any:
    return alt.Chart({"values": rows})


def _rule(**at: float) -> Any:
    encoding = {axis: alt.datum(value) for axis, value in at.items()}
    return _chart([{}]).mark_rule(color=_GREY, strokeDash=[4, 3]).encode(**encoding)


def _colour(field: str, names: Sequence[str]) -> Any:
    palette: Any = {"range": COLOURS} if len(names) <= len(COLOURS) else {"scheme": "tableau20"}
    columns = 1 if max(map(len, names)) > 36 else 2
    legend = alt.Legend(orient="bottom", columns=columns, title=None, symbolOpacity=1)
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=list(names), **palette), legend=legend)


def _tooltip(*names: str) -> list[Any]:
    figures = [
        alt.Tooltip(f"{name}:Q", format=".3f") for name in ("auc", "ci_low", "ci_high", "auc_within_folds")
    ]
    return [*(f"{name}:N" for name in names), *figures, "protocol:N"]


def cell_rows(cells: Sequence[Cell], **more: Any) -> Rows:
    return [{**{key: getattr(cell, key) for key in _KEYS}, **more} for cell in cells]


def curves(rows: Rows, by_depth: bool = False, marked: int | None = None) -> Any:
    """AUC against layer, with interval bands: one line for each `series`."""
    names = list(dict.fromkeys(row["series"] for row in rows))
    lowest = min(min(row["auc"], row["ci_low"] or 1) for row in rows)
    scale = alt.Scale(domain=[min(0.4, np.floor(lowest * 10) / 10), 1], nice=False)
    x = alt.X(
        "layer:Q",
        title="Layer",
        axis=alt.Axis(tickMinStep=1, format="d"),
        scale=alt.Scale(nice=False, zero=False),
    )
    base = _chart(rows).encode(
        x=alt.X("depth:Q", title="Relative depth") if by_depth else x, color=_colour("series", names)
    )
    y = alt.Y("auc:Q", title="AUC", scale=scale)
    return alt.layer(
        base.mark_area(opacity=0.14).encode(y=alt.Y("ci_low:Q", title="AUC", scale=scale), y2="ci_high:Q"),
        _rule(y=0.5),
        *([] if marked is None else [_rule(x=marked)]),
        base.mark_line(strokeWidth=1.8).encode(y=y),
        base.mark_circle(size=28, opacity=1).encode(y=y, tooltip=_tooltip("series", "layer")),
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
    scale = alt.Scale(scheme="redblue", domain=[0, 1], interpolate="lab")
    base = _chart(rows).encode(x=x, y=y, tooltip=_tooltip("train", "test", "layer", "test_layer"))
    chart = base.mark_rect().encode(color=alt.Color(f"{value}:Q", title="AUC", scale=scale))
    if over == "slices":
        ink = alt.condition(f"abs(datum.{value} - 0.5) > 0.3", alt.value("white"), alt.value("black"))
        chart += base.mark_text(fontSize=13, dy=-6).encode(
            text=alt.Text(f"{value}:Q", format=".3f"), color=ink
        )
        chart += base.mark_text(fontSize=10, dy=9).encode(text="protocol:N", color=ink)
    return chart.properties(title=title, **size)


def intervals(rows: Rows, title: str = "AUC", reference: float = 0.5) -> Any:
    """A dot and a bar for each row's `value`, `low` and `high`, beside its `name`."""
    base = _chart(rows).encode(y=alt.Y("name:N", sort=[row["name"] for row in rows], title=None))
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


def histograms(scores: Any, names: tuple[str, str] = ("label 0", "label 1"), title: str = "") -> Any:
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
        _chart(rows)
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


def _auc(result: results.AucResult) -> Any:
    if result.scores is None:
        return intervals([_dot(f"{result.train} → {result.test}", result)])
    curve = result.roc or roc(result.scores["score"].to_numpy(), result.scores["label"].to_numpy())
    rows = [
        {"order": i, "fpr": x, "tpr": y} for i, (x, y) in enumerate(zip(curve.fpr, curve.tpr, strict=True))
    ]
    axes = {"x": alt.X("fpr:Q", title="False-positive rate"), "y": alt.Y("tpr:Q", title="True-positive rate")}
    diagonal = (
        _chart([rows[0], rows[-1]]).mark_line(color=_GREY, strokeDash=[4, 3], strokeWidth=1).encode(**axes)
    )
    line = _chart(rows).mark_line(color=COLOURS[0]).encode(order="order:Q", **axes)
    left = (diagonal + line).properties(width=220, height=220, title=f"AUC {result.auc:.3f}")
    return alt.hconcat(left, histograms(result.scores, title=f"{result.train} → {result.test}"))


def _dot(name: str, cell: Cell) -> dict[str, Any]:
    return {"name": name, "value": cell.auc, "low": cell.ci_low, "high": cell.ci_high}


def _sweep(result: results.SweepResult) -> Any:
    rows, several = cell_rows(result.cells), len({cell.model for cell in result.cells}) > 1
    for row in rows:
        row["series"] = f"{row['train']} → {row['test']}" + (
            f", {row['model'].rpartition('/')[2]}" if several else ""
        )
    return curves(rows, by_depth=several and all(row["depth"] is not None for row in rows))


def _compare(result: results.CompareResult) -> Any:
    sides = {"first": result.first, "second": result.second}
    dots = [
        _dot(f"{side}: {cell.train} → {cell.test}, layer {cell.layer}", cell) for side, cell in sides.items()
    ]
    gap = {
        "name": "first minus second",
        "value": result.difference,
        "low": result.ci_low,
        "high": result.ci_high,
    }
    return alt.vconcat(intervals(dots), intervals([gap], "Difference in AUC", 0))


def _steering(result: results.SteeringResult) -> Any:
    rows: Rows = [
        {"strength": dose.strength, "series": name, "effect": effect, "low": low, "high": high}
        for dose in result.doses
        for name, effect, low, high in (
            ("probe (95% interval)", dose.effect, dose.ci_low, dose.ci_high),
            ("random directions (range)", dose.random_mean, dose.random_low, dose.random_high),
        )
        if effect is not None
    ]
    colour, title = (
        _colour("series", list(dict.fromkeys(row["series"] for row in rows))),
        'Change in log-odds of "no"',
    )
    base = _chart([row for row in rows if row["strength"] is not None]).encode(
        x=alt.X("strength:Q", title="Strength, in standard deviations along the probe"), color=colour
    )
    curve = alt.layer(
        base.mark_area(opacity=0.18).encode(y=alt.Y("low:Q", title=title), y2="high:Q"),
        _rule(y=0),
        base.mark_line(point=True).encode(y="effect:Q"),
    )
    out = _chart([row for row in rows if row["strength"] is None]).encode(
        x=alt.X("series:N", title="Projected out", axis=alt.Axis(labels=False, ticks=False)), color=colour
    )
    dots = alt.layer(
        out.mark_rule(strokeWidth=2).encode(y=alt.Y("low:Q", title=None), y2="high:Q"),
        _rule(y=0),
        out.mark_circle(size=50, opacity=1).encode(y="effect:Q"),
    )
    panels = curve.properties(width=400, height=260), dots.properties(width=80, height=260)
    return alt.hconcat(*panels).resolve_scale(y="shared")


def plot(result: Any) -> Any:
    draw: dict[type, Any] = {
        results.AucResult: _auc,
        results.SweepResult: _sweep,
        results.MatrixResult: lambda r: heat_map(cell_rows(r.cells), r.over),
        results.CompareResult: _compare,
        results.ControlsResult: lambda r: intervals(
            [{**x, "name": x["control"], "value": x["auc"]} for x in r._rows()]
        ),
        results.ApplyResult: lambda r: histograms(r.scores, title=f"Probe {r.probe} on {r.test}"),
        results.SteeringResult: _steering,
    }
    return styled(draw[type(result)](result))
