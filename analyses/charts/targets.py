"""Charts of classes, of numbers, and of the states themselves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np

from analyses.charts.metrics import COLORS, Rows, chart_of, diagonal, palette
from analyses.utils.arrays import Array

_COUNTED_CLASSES = 12  # a larger confusion matrix shows its counts on hover only
_DRAWN_POINTS = 5000  # in a panel
_SHAPES = (
    "circle",
    "triangle-up",
    "square",
    "cross",
    "diamond",
    "triangle-down",
    "triangle-left",
    "triangle-right",
)
_MOST_COLORS = 20
_NO_VALUE = "#999999"
_FAR = 2  # an outlier lies this many times the range of the middle 90% beyond that range


def _thinned(count: int) -> Array:
    """The rows to draw, in a fixed random order so that no class hides the others."""
    return np.random.default_rng(0).permutation(count)[:_DRAWN_POINTS]


def _part_of(count: int) -> str:
    return f"{_DRAWN_POINTS:,} of {count:,} rows, at random" if count > _DRAWN_POINTS else ""


def confusion(counts: Sequence[Sequence[int]], names: Sequence[str], title: str) -> Any:
    rows = [
        {"true": true, "predicted": predicted, "count": count, "share": count / sum(of_class)}
        for true, of_class in zip(names, counts, strict=True)
        for predicted, count in zip(names, of_class, strict=True)
        if count
    ]
    is_small, scale = len(names) <= _COUNTED_CLASSES, alt.Scale(domain=list(names))
    axis = {"labelFontSize": 11 if is_small else 8, "labelLimit": 200, "labelOverlap": len(names) > 100}
    base = chart_of(rows).encode(
        x=alt.X("predicted:N", title="Predicted", scale=scale, axis=alt.Axis(labelAngle=-45, **axis)),
        y=alt.Y("true:N", title="True", scale=scale, axis=alt.Axis(**axis)),
        tooltip=["true:N", "predicted:N", "count:Q", alt.Tooltip("share:Q", format=".0%")],
    )
    shade = alt.Scale(scheme="blues", domain=[0, 1])
    chart = base.mark_rect().encode(color=alt.Color("share:Q", title="Share of the true class", scale=shade))
    if is_small:
        ink = alt.condition("datum.share > 0.55", alt.value("white"), alt.value("black"))
        chart += base.mark_text(fontSize=11).encode(text="count:Q", color=ink)
    side = min(40 * len(names), max(400, 9 * len(names)), 900)
    return chart.properties(width=side, height=side, title=title)


def predicted_against_true(predicted: Array, true: Array, titles: Sequence[str]) -> Any:
    """A panel for each column of the (rows, columns) values."""
    panels, drawn = [], _thinned(len(true))
    for ours, theirs, title in zip(predicted[drawn].T, true[drawn].T, titles, strict=True):
        ends = [float(min(ours.min(), theirs.min())), float(max(ours.max(), theirs.max()))]
        scale = alt.Scale(domain=ends, nice=False, zero=False, padding=6)
        axes = {
            "x": alt.X("true:Q", title="True", scale=scale),
            "y": alt.Y("predicted:Q", title="Predicted", scale=scale),
        }
        rows = [{"true": x, "predicted": y} for x, y in zip(theirs.tolist(), ours.tolist(), strict=True)]
        dots = chart_of(rows).mark_circle(size=14, opacity=0.45, color=COLORS[0])
        panel = dots.encode(tooltip=["true:Q", "predicted:Q"], **axes) + diagonal(
            ends, "true", "predicted"
        ).encode(**axes)
        panels.append(
            panel.properties(width=280, height=280, title=alt.Title(title, subtitle=_part_of(len(true))))
        )
    return alt.concat(*panels, columns=3)


def _kinds(values: Sequence[Any], most: int) -> tuple[list[str], list[str]]:
    """Each value as a legend names it, and the legend. The rarest are joined where there are too many."""
    names = ["(empty)" if value is None else str(value) for value in values]
    counts = Counter(names)
    kept = {name for name, _ in counts.most_common(most - (len(counts) > most))}
    rest = f"({len(counts) - len(kept)} others)"
    legend = sorted(kept, key=lambda name: (len(name) if name.isdigit() else 99, name))
    return [name if name in kept else rest for name in names], [*legend, rest] if len(
        counts
    ) > most else legend


def _bulk(values: Sequence[float]) -> list[float]:
    """The least and the greatest of the values, without those so far out that they would squeeze the rest together."""
    ordered, n_outer = np.sort(values), -(-len(values) // 20)
    low, high = ordered[n_outer % len(values)], ordered[-1 - n_outer % len(values)]
    if len(values) >= 10 and low < high:
        reach = _FAR * (high - low)
        ordered = ordered[(low - reach <= ordered) & (ordered <= high + reach)]
    return [float(ordered[0]), float(ordered[-1])]


def _marks(points: Rows, titles: Mapping[str, str | None]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The colour and shape channels, and each point's values in them."""
    channels, columns = {}, {}
    if title := titles["color"]:
        columns["hue"] = values = [point["color"] for point in points]
        known = {value for value in values if value is not None}
        if len(known) > len(COLORS) and all(type(value) in (int, float) for value in known):
            ends = _bulk([value for value in values if value is not None])
            # Vega-Lite would give a null the scale's lowest colour, before it looks at any condition.
            columns["is_grey"] = [value is None for value in values]
            columns["hue"] = [ends[0] if value is None else value for value in values]
            shade = alt.Color(
                "hue:Q", title=title, scale=alt.Scale(scheme="viridis", domain=ends, clamp=True)
            )
            channels["color"] = alt.condition("!datum.is_grey", shade, alt.value(_NO_VALUE))
        else:
            columns["hue"], legend = _kinds(values, _MOST_COLORS)
            channels["color"] = alt.Color(
                "hue:N", title=title, scale=palette(legend), legend=alt.Legend(symbolOpacity=1)
            )
    if title := titles["shape"]:
        columns["form"], legend = _kinds([point["shape"] for point in points], len(_SHAPES))
        channels["shape"] = alt.Shape(
            "form:N", title=title, scale=alt.Scale(domain=legend, range=list(_SHAPES))
        )
    return channels, columns


def projection(points: Rows, axes: Rows, titles: Mapping[str, str | None]) -> Any:
    """A panel for each of `axes`. `titles` names what `color` and `shape` show, where they show anything."""
    channels, columns = _marks(points, titles)
    tooltip = ["text:N", *(alt.Tooltip(f"{key}:N", title=title) for key, title in titles.items() if title)]
    panels, side = [], 420 if len(axes) == 1 else 230
    for panel in axes:
        shown = [index for index, point in enumerate(points) if point["layer"] == panel["layer"]]
        rows = [
            {
                **{key: points[shown[place]][key] for key in ("x", "y", "text", "dataset", "row", *titles)},
                **{key: values[shown[place]] for key, values in columns.items()},
            }
            for place in _thinned(len(shown))
        ]
        ends = {key: _bulk([row[key] for row in rows]) for key in ("x", "y")}
        scales = {key: alt.Scale(domain=ends[key], nice=False, padding=12, clamp=True) for key in ends}
        for row in rows:
            row["is_far"] = any(not low <= row[key] <= high for key, (low, high) in ends.items())
        n_far, n_grey = sum(row["is_far"] for row in rows), sum(row.get("is_grey", 0) for row in rows)
        notes = [
            _part_of(len(shown)),
            n_far and f"Far outliers, ringed at the edge: {n_far:,}",
            n_grey and f"Without {titles['color']}, in grey: {n_grey:,}",
        ]
        panels.append(
            chart_of(rows)
            .mark_point(size=side / 16, filled=True, opacity=0.6, color=COLORS[0], invalid="show")
            .encode(
                x=alt.X("x:Q", title=panel["x"], scale=scales["x"]),
                y=alt.Y("y:Q", title=panel["y"], scale=scales["y"]),
                stroke=alt.condition("datum.is_far", alt.value("black"), alt.value(None)),
                tooltip=[*tooltip, "dataset:N", "row:Q"],
                **channels,
            )
            .properties(
                width=side,
                height=side,
                title=alt.Title(f"Layer {panel['layer']}", subtitle=[note for note in notes if note] or ""),
            )
        )
    return alt.concat(*panels, columns=4 if len(panels) != 4 else 2)
