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


def _marks(points: Rows, titles: Mapping[str, str | None]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The colour and shape channels, and each point's values in them."""
    channels, columns = {}, {}
    if title := titles["color"]:
        columns["hue"] = values = [point["color"] for point in points]
        known = {value for value in values if value is not None}
        if len(known) > len(COLORS) and all(type(value) in (int, float) for value in known):
            channels["color"] = alt.Color("hue:Q", title=title, scale=alt.Scale(scheme="viridis"))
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
        scale = alt.Scale(zero=False, nice=False, padding=8)
        panels.append(
            chart_of(rows)
            .mark_point(size=side / 16, filled=True, opacity=0.6, color=COLORS[0], invalid="show")
            .encode(
                x=alt.X("x:Q", title=panel["x"], scale=scale),
                y=alt.Y("y:Q", title=panel["y"], scale=scale),
                tooltip=[*tooltip, "dataset:N", "row:Q"],
                **channels,
            )
            .properties(
                width=side,
                height=side,
                title=alt.Title(f"Layer {panel['layer']}", subtitle=_part_of(len(shown))),
            )
        )
    return alt.concat(*panels, columns=4 if len(panels) != 4 else 2)
