"""'Depth, not surface': does an error probe transfer between formats, and at which layers?"""

from typing import Any

import altair as alt

from analyses import charts
from analyses.data.examples import but_last
from analyses.evaluation.diagnostics import REVERSAL, is_reversed
from analyses.results.base import Row
from analyses.results.cells import Cell, chart_rows
from analyses.studies import papers
from analyses.studies.papers import OURS, defaults, dots, gap_row, row, sentence
from analyses.studies.report import PUBLISHED
from analyses.studies.runner import Runner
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

Direction = tuple[str, str]


class _Curves:
    """For one kind of features, the AUC by layer of each (train, test): in format by stratified folds, and across."""

    def __init__(self, run: Runner, source: str, target: str, **options: Any) -> None:
        self.forward, self.back = (source, target), (target, source)
        sweeps = [run.ask("sweep", train=[source, target], split="rows", **options)]
        sweeps += [
            run.ask("sweep", train=train, test=test, **options) for train, test in (self.forward, self.back)
        ]
        self.answers = [sweep.to_record() for sweep in sweeps]
        self.of: dict[Direction, dict[int, Cell]] = {}
        for cell in (cell for sweep in sweeps for cell in sweep.cells):
            self.of.setdefault((cell.train, cell.test), {})[cell.layer] = cell
        self.layers = list(self.of[self.forward])

    def ranked(self, direction: Direction, last: int | None = None) -> list[int]:
        """Best first by the train dataset's own cross-validation, which never sees the test dataset."""
        return sorted(
            but_last(self.layers, last), key=lambda layer: -self.of[direction[0], direction[0]][layer].value
        )

    def peak(self, direction: Direction) -> Cell:
        return max(self.of[direction].values(), key=lambda cell: cell.value)

    def rows(self, direction: Direction, name: str) -> list[Row]:
        return chart_rows(list(self.of[direction].values()), name=name)


def _name(direction: Direction) -> str:
    return f"{direction[0]} in format" if direction[0] == direction[1] else " → ".join(direction)


def cross_format(run: Runner) -> None:
    run.accept([*papers.OPTIONS, "train", "test"])
    source, (target, *others) = run.options.train or "arithmetic", run.options.test or ["capitals"]
    if others:
        raise InputError("The cross-format study takes one --test.")
    if source == target:
        raise InputError("--train and --test name the same dataset. Choose two.")
    datasets = papers.datasets(run, source, target)
    last, run.shared["pca"] = datasets[0]["last_layer"], 0
    if {dataset["label_means"] for dataset in datasets} == {"error", "true"}:
        run.shared["flip"] = flipped = next(
            item["dataset"] for item in datasets if item["label_means"] == "true"
        )
        run.report.warn(
            WarningCode.LABELS_INVERTED,
            f"The labels of {flipped} are inverted, so that 1 means error in both.",
        )
    run.report.title, run.report.headline = "Does an error probe transfer across formats?", "chosen_layers"
    run.report.method = (
        f"Between {source} and {target}: L2 logistic regression with no PCA. {papers.SETTINGS}"
    )
    curves = by_layer(run, source, target, last)
    papers.layer_grid(run, {curves.forward: (0.9817, 0.9971), curves.back: (0.828, None)})
    ensembles(run, curves, last)
    chosen = chosen_layers(run, curves, last)
    distributions(run, curves, chosen, datasets[1]["label_means"] in ("error", "true"))
    if missing := [item["dataset"] for item in datasets if not item["lens"]]:
        command = papers.command(run, "lens", ",".join(missing), run.report.model)
        run.report.warn(
            WarningCode.BASELINE_LEFT_OUT,
            f"The black-box baseline and the logit lens are left out. For them, run: {command}",
        )
    else:
        black_box(run, curves, last, chosen)
    papers.controls(run, source, target, chosen)


def by_layer(run: Runner, source: str, target: str, last: int | None) -> _Curves:
    curves = _Curves(run, source, target)
    grouped = {
        (cell.train, cell.layer): cell.value
        for cell in run.ask("sweep", train=[source, target], bootstrap=0).cells
    }
    rows: dict[int, Row] = {layer: {"layer": layer} for layer in curves.layers}
    findings = []
    for (train, test), curve in curves.of.items():
        name = _name((train, test))
        for layer, cell in curve.items():
            bounds = {f"{name} ci_low": cell.ci_low, f"{name} ci_high": cell.ci_high}
            rows[layer] |= {name: cell.value} | (
                {f"{train}, folds by group": grouped[train, layer]} if train == test else bounds
            )
        if train != test:
            above = format_layers(layer for layer, cell in curve.items() if papers.is_above_chance(cell))
            findings.append(f"The test interval of {name} lies above 0.5 at these layers: {above or 'none'}.")
        elif low := [layer for layer, cell in curve.items() if is_reversed(cell.value, cell.ci_high)]:
            findings.append(
                f"{name} is far below 0.5 at layers {format_layers(low)}. {REVERSAL} These folds ignore groups, "
                f"and with folds by group the least AUC there is {min(grouped[train, layer] for layer in low):.3f}."
            )
    if last in curves.layers:
        findings.append(
            sentence(
                row(f"At the last hidden state, {_name(curves.forward)}", curves.of[curves.forward][last])
            )
        )
    name, layer = max(grouped, key=lambda key: abs(grouped[key] - curves.of[key[0], key[0]][key[1]].value))
    findings.append(
        f"The two kinds of folds differ most for {name} at layer {layer}: {curves.of[name, name][layer].auc:.3f} "
        f"stratified, {grouped[name, layer]:.3f} by group."
    )
    published = [
        {"layer of 28": layer}
        | {f"{PUBLISHED}: {_name(key)}": auc for key, auc in zip(curves.of, aucs, strict=True)}
        for layer, aucs in PAPER_LAYERS.items()
    ]
    run.section(
        "By layer",
        "In format: five stratified folds, as in the paper, and beside them folds that keep each group whole. "
        "Across formats: one probe on the whole of one dataset, tested on the whole of the other.",
        findings,
        {"by_layer": list(rows.values()), "by_layer_published": published if run.report.quotes_paper else []},
        {"by_layer": charts.curves([point for key in curves.of for point in curves.rows(key, _name(key))])},
    )
    return curves


def ensembles(run: Runner, curves: _Curves, last: int | None) -> None:
    source, target = curves.forward
    recipes = {
        "all layers concatenated": ("concat", curves.layers, 0.9862),
        "top five concatenated": ("concat", curves.ranked(curves.forward, last)[:5], 0.9783),
        "top five, last state allowed": ("concat", curves.ranked(curves.forward)[:5], None),
        "mean of the layers' scores": ("mean", curves.layers, 0.9438),
    }
    rows = []
    for name, (method, layers, paper) in recipes.items():
        result = run.ask("ensemble", train=source, test=target, method=method, layers=layers)
        rows.append(row(name, result, paper, layers=format_layers(sorted(layers))))
    run.section(
        "Ensembles",
        f"{_name(curves.forward)}. The top five are the best layers of {source} in format. The paper's numbers imply "
        "that it left the last hidden state out of that choice, so both ways are shown.",
        map(sentence, rows),
        {"ensembles": rows},
        {"ensembles": dots(rows)},
    )


def chosen_layers(run: Runner, curves: _Curves, last: int | None) -> int:
    directions = {curves.forward: (0.96, 0.9817), curves.back: (None, 0.828)}
    chosen, rows = [curves.ranked(direction, last)[0] for direction in directions], []
    sides = {"train": curves.forward, "test": curves.back}
    fair, ours = (run.ask("compare", layer=chosen, **sides, **settings) for settings in ({}, OURS))
    for (direction, published), side in zip(directions.items(), ("first", "second"), strict=True):
        name, with_last = _name(direction), curves.of[direction][curves.ranked(direction)[0]]
        rows += [
            row(
                f"{name}, chosen on the source",
                getattr(fair, side),
                published[0],
                **defaults(getattr(ours, side)),
            ),
            row(f"{name}, chosen on the source, last state allowed", with_last, **defaults(None)),
            row(f"{name}, peak (optimistic)", curves.peak(direction), published[1], **defaults(None)),
        ]
    peaks, our_peaks = (
        run.ask(
            "compare", layer=[curves.peak(direction).layer for direction in directions], **sides, **settings
        )
        for settings in ({}, OURS)
    )
    gaps = [
        gap_row("forward minus back, layers chosen on the source", fair, **defaults(ours)),
        gap_row("forward minus back, at the peaks (optimistic)", peaks, 0.1537, **defaults(our_peaks)),
    ]
    run.section(
        "Choosing a layer",
        "The layer with the best in-format AUC on the training dataset never sees the target's labels. The peak is "
        "chosen on them, so it is optimistic. Refits keep the chosen layer.",
        [*(f"Layer {one['layer']}, {sentence(one)}" for one in rows), sentence(gaps[0])],
        {"chosen_layers": rows, "asymmetry": gaps},
    )
    return chosen[0]


def distributions(run: Runner, curves: _Curves, chosen: int, is_about_errors: bool) -> None:
    source, target = curves.forward
    names = ("right", "wrong") if is_about_errors else ("label 0", "label 1")
    panels, rows, findings = [], [], []
    for why, layer in (
        ("chosen on the source", chosen),
        ("peak (optimistic)", curves.peak(curves.forward).layer),
    ):
        result = run.ask("auc", train=source, test=target, layer=layer, bootstrap=0)
        panels.append(charts.histograms(result.scores, names, f"Layer {layer}, {why}: AUC {result.auc:.3f}"))
        rows += [
            {"choice": why, "layer": layer, **one}
            for one in result.scores.select(["row", "label", "score"]).to_pylist()
        ]
        low, high = (
            result.scores.group_by("label")
            .aggregate([("score", "mean")])
            .sort_by("label")["score_mean"]
            .to_pylist()
        )
        findings.append(
            f"Layer {layer}, {why}: the mean score is {low:.2f} for {names[0]} and {high:.2f} for {names[1]}."
        )
    run.section(
        "Score distributions",
        f"Scores of {target} under the probe trained on {source}.",
        findings,
        {"scores": rows},
        {"score_distributions": alt.hconcat(*panels)},
    )


def black_box(run: Runner, states: _Curves, last: int | None, chosen: int) -> None:
    source, target = states.forward
    tokens = _Curves(run, source, target, features="tokens")
    panels = [
        charts.curves(
            states.rows(key, "hidden states") + tokens.rows(key, "next-token probabilities")
        ).properties(width=330, height=200, title=_name(key))
        for key in states.of
    ]
    published = {(source, source): 0.9683, states.forward: 0.649}
    rows = [
        row(_name(key), curve[last], published.get(key)) for key, curve in tokens.of.items() if last in curve
    ]
    comparisons = {
        f"hidden states at layer {chosen} minus the black box": (
            [chosen, last],
            {"versus": "features=tokens"},
        ),
        f"hidden states at layer {chosen} minus tokens at that layer": (
            [chosen],
            {"versus": "features=tokens"},
        ),
        "hidden states at the last layer minus the black box": ([last], {"versus": "features=tokens"}),
        f"tokens at layer {chosen} minus the black box": ([chosen, last], {"features": "tokens"}),
    }
    gaps = [
        gap_row(name, run.ask("compare", train=source, test=target, layer=layers, **options))
        for name, (layers, options) in comparisons.items()
        if rows and layers != [last, last]
    ]
    run.section(
        "The black-box probe, at every layer",
        "Logistic regression on the probabilities of the 50 next tokens with the largest |Cohen's d| on the training "
        "rows, through the logit lens. At the last layer these are the model's own output, which makes this the "
        "paper's baseline on the same rows. It separates the depth that is read from the kind of feature.",
        [*(f"The black box, {sentence(one)}" for one in rows), *map(sentence, gaps)]
        or ["The model's last layer is not stored, so the black-box baseline itself is left out."],
        {
            "logit_lens": [
                row(_name(key), cell) for key, curve in tokens.of.items() for cell in curve.values()
            ],
            "black_box": rows,
            "depth_or_features": gaps,
        },
        {"logit_lens": alt.concat(*panels, columns=2)},
        also=states.answers,
    )
