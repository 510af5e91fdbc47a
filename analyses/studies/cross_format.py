"""'Depth, not surface': does an error probe transfer between formats, and at which layers?"""

from __future__ import annotations

from typing import Any

import altair as alt

from analyses import charts
from analyses.data.examples import but_last
from analyses.evaluation.diagnostics import REVERSAL, is_reversed
from analyses.results import Cell, chart_rows
from analyses.studies.report import PUBLISHED
from analyses.studies.runner import (
    AUDIT_OPTIONS,
    TEST_NOTE,
    Runner,
    dots,
    figure,
    gap,
    gap_row,
    is_above_chance,
    row,
)
from featurestore.errors import InputError, WarningCode
from featurestore.utils.layer_lists import format_layers

# The paper's table by layer: arithmetic and capitals in format, arithmetic → capitals, capitals → arithmetic.
PAPER_LAYERS = {
    0: (0.5720, 0.2869, 0.4977, 0.5695),
    6: (0.5310, 0.8845, 0.6085, 0.5053),
    10: (0.6310, 0.9977, 0.3050, 0.6003),
    12: (0.6561, 0.9991, 0.8182, 0.6495),
    16: (0.7793, 0.9998, 0.8618, 0.7817),
    20: (0.8281, 0.9999, 0.9817, 0.8109),
    24: (0.8047, 0.9998, 0.8739, 0.8023),
    28: (0.9973, 0.9994, 0.7669, 0.8276),
}

Curve = dict[int, Cell]
Direction = tuple[str, str]


class _Curves:
    """For one kind of features, the AUC by layer of each (train, test): in format by stratified folds, and across."""

    def __init__(self, run: Runner, source: str, target: str, **options: Any) -> None:
        self.forward, self.back = (source, target), (target, source)
        cells = run.ask("sweep", train=[source, target], split="rows", **options).cells
        for train, test in (self.forward, self.back):
            cells = cells + run.ask("sweep", train=train, test=test, **options).cells
        self.answers = list(run.report.sections[-1].answers)
        self.of: dict[Direction, Curve] = {}
        for cell in cells:
            self.of.setdefault((cell.train, cell.test), {})[cell.layer] = cell
        self.layers = list(self.of[self.forward])

    def ranked(self, direction: Direction, layers: list[int]) -> list[int]:
        """Best first by the train dataset's own cross-validation, which never sees the test dataset."""
        return sorted(layers, key=lambda layer: -self.of[direction[0], direction[0]][layer].value)

    def peak(self, direction: Direction) -> Cell:
        return max(self.of[direction].values(), key=lambda cell: cell.value)

    def rows(self, direction: Direction, series: str) -> list[dict[str, Any]]:
        return chart_rows(list(self.of[direction].values()), series=series)


def _name(direction: Direction) -> str:
    return f"{direction[0]} in format" if direction[0] == direction[1] else " → ".join(direction)


def cross_format(run: Runner) -> None:
    run.refuse("dataset", *AUDIT_OPTIONS)
    source, target = run.options.train or "arithmetic", run.options.test or "capitals"
    if source == target:
        raise InputError("--train and --test name the same dataset. Choose two.")
    datasets = run.datasets(source, target)
    last = datasets[0]["last_layer"]
    run.probe["pca"] = 0
    if {dataset["label_means"] for dataset in datasets} == {"error", "true"}:
        run.probe["flip"] = next(item["dataset"] for item in datasets if item["label_means"] == "true")
        run.report.warn(
            WarningCode.LABELS_INVERTED,
            f"The labels of {run.probe['flip']} are inverted, so that 1 means error in both.",
        )
    run.report.title, run.report.headline = "Does an error probe transfer across formats?", "chosen_layers"
    run.report.method = (
        f"Between {source} and {target}: standardise, L2 logistic regression with no PCA, and 95% intervals from "
        f"{run.options.bootstrap} resamples of rows."
    )
    curves = by_layer(run, source, target, last)
    matrix(run, curves)
    ensembles(run, curves, last)
    chosen = chosen_layers(run, curves, last)
    distributions(run, curves, chosen, datasets[1]["label_means"] in ("error", "true"))
    if missing := [item["dataset"] for item in datasets if not item["lens"]]:
        command = run.command("lens", ",".join(missing), run.report.model)
        run.report.warn(
            WarningCode.BASELINE_LEFT_OUT,
            f"The black-box baseline and the logit lens are left out. For them, run: {command}",
        )
    else:
        black_box(run, curves, last, chosen)
    run.controls(source, target, chosen)


def by_layer(run: Runner, source: str, target: str, last: int | None) -> _Curves:
    section = run.section(
        "By layer",
        "In format: five stratified folds, as in the paper, and beside them folds that keep each group whole. "
        "Across formats: one probe on the whole of one dataset, tested on the whole of the other.",
    )
    curves = _Curves(run, source, target)
    grouped = {
        (cell.train, cell.layer): cell for cell in run.ask("sweep", train=[source, target], bootstrap=0).cells
    }
    rows = []
    for layer in curves.layers:
        own: dict[str, Any] = {"layer": layer}
        for name in (source, target):
            own[f"{name} in format"] = curves.of[name, name][layer].value
            own[f"{name}, folds by group"] = grouped[name, layer].value
        for direction in (curves.forward, curves.back):
            cell, name = curves.of[direction][layer], _name(direction)
            own.update({name: cell.value, f"{name} ci_low": cell.ci_low, f"{name} ci_high": cell.ci_high})
        rows.append(own)
    section.table("by_layer", rows)
    names = ("arithmetic in format", "capitals in format", "arithmetic → capitals", "capitals → arithmetic")
    published = [
        {
            "layer of 28": layer,
            **{f"{PUBLISHED}: {name}": value for name, value in zip(names, own, strict=True)},
        }
        for layer, own in PAPER_LAYERS.items()
    ]
    if run.report.quotes_paper:
        section.table("by_layer_published", published)
    lines = [line for direction in curves.of for line in curves.rows(direction, _name(direction))]
    section.figure("by_layer", charts.curves(lines), TEST_NOTE)
    for direction in (curves.forward, curves.back):
        above = [layer for layer, cell in curves.of[direction].items() if is_above_chance(cell)]
        where = f"layers {format_layers(above)}" if above else "no layer"
        section.find(f"The test interval of {_name(direction)} lies above 0.5 at {where}.")
    for name in (source, target):
        if low := [
            layer for layer, cell in curves.of[name, name].items() if is_reversed(cell.value, cell.ci_high)
        ]:
            least = min(grouped[name, layer].auc for layer in low)
            section.find(
                f"{name} in format is far below 0.5 at layers {format_layers(low)}. {REVERSAL} These folds ignore "
                f"groups, and with folds by group the least AUC there is {least:.3f}."
            )
    if last in curves.layers:
        section.find(
            f"At the last hidden state, {_name(curves.forward)} is {figure(curves.of[curves.forward][last])}."
        )
    name, layer = max(
        grouped, key=lambda key: abs(grouped[key].value - curves.of[key[0], key[0]][key[1]].value)
    )
    section.find(
        f"The two kinds of folds differ most for {name} at layer {layer}: {curves.of[name, name][layer].auc:.3f} "
        f"stratified, {grouped[name, layer].auc:.3f} by group."
    )
    return curves


def matrix(run: Runner, curves: _Curves) -> None:
    section = run.section(
        "Train layer × test layer",
        "The train layer's scaler and weights on the test layer's states. Best cells are chosen on target labels, "
        "so they are optimistic.",
    )
    grid, best, maps = [], [], []
    for direction, papers in ((curves.forward, (0.9817, 0.9971)), (curves.back, (0.828, None))):
        result = run.ask(
            "matrix", train=direction[0], test=direction[1], stride=run.options.stride, bootstrap=0
        )
        grid += result.table.select(["train", "test", "layer", "test_layer", "auc"]).to_pylist()
        maps.append(charts.heat_map(chart_rows(result.cells), "layers", title=_name(direction)))
        cells = {"diagonal": result.best_diagonal, "off-diagonal": result.best_off_diagonal}
        for (where, cell), paper in zip(cells.items(), papers, strict=True):
            if cell:
                figures = {
                    "layer": cell.layer,
                    "test_layer": cell.test_layer,
                    "auc": cell.value,
                    PUBLISHED: paper,
                }
                best.append({"best cell": f"{_name(direction)}, {where}", **figures})
                section.find(
                    f"{_name(direction)}, best {where} cell: {cell.auc:.3f} at layer {cell.layer} → {cell.test_layer}."
                )
    section.table("best_cells", best)
    section.table("layer_grid", grid)
    section.figure("layer_grid", alt.hconcat(*maps))


def ensembles(run: Runner, curves: _Curves, last: int | None) -> None:
    source, target = curves.forward
    section = run.section(
        "Ensembles",
        f"{_name(curves.forward)}. The top five are the best layers of {source} in format. The paper's figures imply "
        "that it left the last hidden state out of that choice, so both ways are shown.",
    )
    recipes = {
        "all layers concatenated": ("concat", curves.layers, 0.9862),
        "top five concatenated": (
            "concat",
            curves.ranked(curves.forward, but_last(curves.layers, last))[:5],
            0.9783,
        ),
        "top five, last state allowed": ("concat", curves.ranked(curves.forward, curves.layers)[:5], None),
        "mean of the layers' scores": ("mean", curves.layers, 0.9438),
    }
    rows = []
    for name, (method, layers, paper) in recipes.items():
        result = run.ask("ensemble", train=source, test=target, method=method, layers=layers)
        rows.append(row(name, result, paper, layers=format_layers(sorted(layers))))
        section.find(f"{name.capitalize()}: {figure(result)}.")
    section.table("ensembles", rows)
    section.figure("ensembles", charts.intervals(dots(rows)), TEST_NOTE)


def chosen_layers(run: Runner, curves: _Curves, last: int | None) -> int:
    section = run.section(
        "Choosing a layer",
        "The layer with the best in-format AUC on the training dataset never sees the target's labels. The peak is "
        "chosen on them, so it is optimistic. Refits keep the chosen layer.",
    )
    rows, chosen = [], {}
    for direction, papers in ((curves.forward, (0.96, 0.9817)), (curves.back, (None, 0.828))):
        curve, name, peak = curves.of[direction], _name(direction), curves.peak(direction)
        chosen[direction] = layer = curves.ranked(direction, but_last(curves.layers, last))[0]
        cell = run.ask("auc", train=direction[0], test=direction[1], layer=layer, interval="refit")
        rows += [
            row(f"{name}, chosen on the source", cell, papers[0]),
            row(
                f"{name}, chosen on the source, last state allowed",
                curve[curves.ranked(direction, curves.layers)[0]],
            ),
            row(f"{name}, peak (optimistic)", peak, papers[1]),
        ]
        section.find(
            f"{name}: the source chooses layer {layer}, which gives {figure(cell)}. The optimistic peak is "
            f"{peak.auc:.3f}, at layer {peak.layer}."
        )
    section.table("chosen_layers", rows)
    sides = {"train": list(curves.forward), "test": list(curves.back)}
    fair = run.ask("compare", layer=list(chosen.values()), interval="refit", **sides)
    peaks = run.ask("compare", layer=[curves.peak(direction).layer for direction in chosen], **sides)
    gaps = [gap_row("forward minus back, layers chosen on the source", fair)]
    section.table(
        "asymmetry", [*gaps, gap_row("forward minus back, at the peaks (optimistic)", peaks, 0.1537)]
    )
    section.find(f"At the chosen layers, {gap(fair, _name(curves.forward), _name(curves.back))}")
    return chosen[curves.forward]


def distributions(run: Runner, curves: _Curves, chosen: int, is_about_errors: bool) -> None:
    source, target = curves.forward
    section = run.section("Score distributions", f"Scores of {target} under the probe trained on {source}.")
    names = ("right", "wrong") if is_about_errors else ("label 0", "label 1")
    panels, rows = [], []
    for why, layer in (
        ("chosen on the source", chosen),
        ("peak (optimistic)", curves.peak(curves.forward).layer),
    ):
        result = run.ask("auc", train=source, test=target, layer=layer, bootstrap=0)
        panels.append(charts.histograms(result.scores, names, f"Layer {layer}, {why}: AUC {result.auc:.3f}"))
        scores = result.scores.select(["row", "label", "score"])
        rows += [{"choice": why, "layer": layer, **own} for own in scores.to_pylist()]
        means = {
            own["label"]: own["score_mean"]
            for own in scores.group_by("label").aggregate([("score", "mean")]).to_pylist()
        }
        section.find(
            f"Layer {layer}, {why}: the mean score is {means[0]:.2f} for {names[0]} and {means[1]:.2f} for {names[1]}."
        )
    section.table("scores", rows)
    section.figure("score_distributions", alt.hconcat(*panels))


def black_box(run: Runner, states: _Curves, last: int | None, chosen: int) -> None:
    source, target = forward = states.forward
    section = run.section(
        "The black-box probe, at every layer",
        "Logistic regression on the probabilities of the 50 next tokens with the largest |Cohen's d| on the training "
        "rows, through the logit lens. At the last layer these are the model's own output, which makes this the "
        "paper's baseline on the same rows. It separates the depth that is read from the kind of feature.",
    )
    tokens = _Curves(run, source, target, features="tokens")
    panels = [
        charts.curves(
            states.rows(direction, "hidden states") + tokens.rows(direction, "next-token probabilities")
        ).properties(width=330, height=200, title=_name(direction))
        for direction in states.of
    ]
    section.figure("logit_lens", alt.concat(*panels, columns=2), TEST_NOTE, also=states.answers)
    section.table(
        "logit_lens", [row(_name(d), cell) for d, curve in tokens.of.items() for cell in curve.values()]
    )
    if last not in tokens.layers:
        return section.find(
            "The model's last layer is not stored, so the black-box baseline itself is left out."
        )
    papers = {(source, source): 0.9683, forward: 0.649}
    section.table("black_box", [row(_name(d), curve[last], papers.get(d)) for d, curve in tokens.of.items()])
    section.find(
        f"The black-box probe scores {tokens.of[source, source][last].auc:.3f} on {source} in format, and "
        f"{figure(tokens.of[forward][last])} on {_name(forward)}."
    )
    gaps = []
    for first, second, layers, options in (
        (f"hidden states at layer {chosen}", "the black box", [chosen, last], {"versus": "features=tokens"}),
        (f"hidden states at layer {chosen}", "tokens at that layer", [chosen], {"versus": "features=tokens"}),
        ("hidden states at the last layer", "the black box", [last], {"versus": "features=tokens"}),
        (f"tokens at layer {chosen}", "the black box", [chosen, last], {"features": "tokens"}),
    ):
        if chosen != last or len(layers) == 1:
            result = run.ask("compare", train=source, test=target, layer=layers, **options)
            gaps.append(gap_row(f"{first} minus {second}", result))
            section.find(gap(result, f"The AUC of {first}", f"that of {second}"))
    section.table("depth_or_features", gaps)
