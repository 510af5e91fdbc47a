"""'Wrongness lives in the reasoning, not just the answer': does an error probe transfer between positions?"""

from __future__ import annotations

import altair as alt

from analyses import charts
from analyses.data.examples import but_last
from analyses.evaluation.baselines.confidence import Confidence
from analyses.results import Cell, chart_rows, interval, interval_note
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
from featurestore.catalog.catalog_file import literal
from featurestore.errors import InputError
from featurestore.utils.layer_lists import format_layers

FINAL, STEPS, ANSWER = "final", "intermediate", "answer"
BOTH = [FINAL, STEPS]
# The paper's figures, at its layer 27.
PAPER = {
    (FINAL, FINAL): 0.9799,
    (STEPS, STEPS): 0.9912,
    (FINAL, STEPS): 0.8789,
    (STEPS, FINAL): 0.9789,
    (ANSWER, ANSWER): 0.7963,
    (FINAL, ANSWER): 0.5276,
    (STEPS, ANSWER): 0.5779,
}
PAPER_STEPS = {1: (0.828, 0.843), 2: (0.926, 0.847), 3: (0.960, 0.936)}  # step → final, final → step
CAP = 320


def _name(cell: Cell) -> str:
    return f"{cell.train} → {cell.test}"


def cross_position(run: Runner) -> None:
    run.refuse("train", "test", *AUDIT_OPTIONS)
    (dataset,) = run.datasets(run.options.dataset or "cot_chains")
    positions = {part["slice"] for part in dataset["slices"] if part["kind"] == "position"}
    if not set(BOTH) <= positions:
        raise InputError(
            f"{dataset['dataset']} lacks intermediate or final examples. Choose chains of steps."
        )
    run.report.title, run.report.headline = "Does an error probe transfer across positions?", "headline"
    run.report.method = (
        f"On {dataset['dataset']}: standardise, 256 principal components, balanced L2 logistic regression, five "
        f"folds by chain, and 95% intervals from {run.options.bootstrap} resamples of rows."
    )
    layer = depth_profile(run, dataset["last_layer"])
    headline(run, layer)
    beside_confidence(
        run, layer, [name for name in (FINAL, STEPS, ANSWER) if name in positions], dataset["dataset"]
    )
    capped(run, layer)
    single_steps(run, dataset["dataset"], layer)
    centred(run, layer)
    if ANSWER in positions:
        answer_token(run, layer)
    grid(run)
    run.controls(FINAL, STEPS, layer)


def depth_profile(run: Runner, last: int | None) -> int:
    section = run.section(
        "Depth profile",
        "The two in-position and the two transfer curves. The dashed line marks the headline layer: the highest "
        "mean in-position AUC, leaving out the model's last hidden state.",
    )
    cells = run.ask("sweep", train=BOTH, test=BOTH).cells
    at = {(cell.layer, cell.train, cell.test): cell for cell in cells}
    layers = sorted({cell.layer for cell in cells})
    layer: int = max(but_last(layers, last), key=lambda x: sum(at[x, side, side].value for side in BOTH))
    section.table("depth_profile", [row(_name(cell), cell) for cell in cells])
    rows = [own for cell in cells for own in chart_rows([cell], series=_name(cell))]
    section.figure("depth_profile", charts.curves(rows, marked=layer), TEST_NOTE)
    clear = [x for x in layers if all(is_above_chance(at[x, side, side]) for side in BOTH)]
    section.find(f"The headline layer is {layer}, of {format_layers(layers)}.")
    section.find(
        f"Both in-position test intervals lie above 0.5 at layers {format_layers(clear)}."
        if clear
        else "At no layer do both in-position test intervals lie above 0.5, so there is little here to transfer."
    )
    if last in layers:
        section.find(
            f"At the last hidden state, final → final is {at[last, FINAL, FINAL].auc:.3f} and final → intermediate "
            f"{at[last, FINAL, STEPS].auc:.3f}."
        )
    return layer


def headline(run: Runner, layer: int) -> None:
    section = run.section(
        "The headline layer",
        "The paper does not say whether its components were fitted in each fold or once on all rows, so both are "
        "shown. The layer was chosen on these in-position AUCs, which makes them slightly optimistic. Refits keep "
        "that layer.",
    )
    rows = []
    for pca_fit, words, kind in (("train", "per fold", "refit"), ("all", "on all rows", "test")):
        cells = run.ask(
            "matrix", over="slices", layer=layer, train=BOTH, pca_fit=pca_fit, interval=kind
        ).cells
        cells = sorted(cells, key=lambda cell: cell.train != cell.test)
        rows += [row(_name(cell), cell, PAPER[cell.train, cell.test], pca=words) for cell in cells]
        for cell in cells if pca_fit == "train" else ():
            section.find(f"{_name(cell)}: {figure(cell)}.")
    section.table("headline", rows)
    largest = max(abs(one["auc"] - other["auc"]) for one, other in zip(rows[:4], rows[4:], strict=True))
    section.find(f"Fitting the components on all rows moves an AUC by at most {largest:.3f}.")
    asymmetry = run.ask("compare", layer=layer, train=[STEPS, FINAL], test=[FINAL, STEPS], interval="refit")
    section.table("asymmetry", [gap_row("intermediate → final minus final → intermediate", asymmetry, 0.1)])
    section.find(gap(asymmetry, "intermediate → final", "final → intermediate"))


def beside_confidence(run: Runner, layer: int, positions: list[str], dataset: str) -> None:
    section = run.section(
        "Beside the model's confidence",
        "At each position, the probe and the model's own log-probability of what it read, which needs no probe.",
    )
    known = " OR ".join(f"(extra ->> '{field}') IS NOT NULL" for field in Confidence.fields)
    where = f"dataset = {literal(dataset)} AND model = {literal(run.report.model)} AND ({known})"
    if not len(run.store.sql(f"SELECT row FROM examples WHERE {where} LIMIT 1")):
        command = run.command("run", dataset, run.report.model)
        return section.find(f"The dataset has no log-probabilities. To add them, run: {command} --confidence")
    rows = []
    for name in positions:
        result = run.ask("controls", train=name, layer=layer, shuffles=1, directions=1, interval="refit")
        if own := next((own for own in result.controls if own.control == "model confidence"), None):
            figures = {"auc": own.auc, "ci_low": own.low, "ci_high": own.high, "auc_within_folds": None}
            rows += [
                row(f"{name}: probe", result.probe),
                {**row(f"{name}: confidence", result.probe), **figures},
            ]
            section.find(
                f"At {name}, the probe scores {result.probe.auc:.3f} and the model's confidence {own.auc:.3f}; the "
                f"probe's lead is {own.lead:+.3f} "
                f"(refit interval {interval(own.lead_low, own.lead_high) or 'unknown'})."
            )
        else:
            section.find(f"At {name}, most rows have no log-probability.")
    if rows:
        section.table("confidence", rows)
        section.figure("confidence", charts.intervals(dots(rows)), interval_note("refit"))


def capped(run: Runner, layer: int) -> None:
    section = run.section("Equal training sets", f"Transfer with every probe capped at {CAP} training rows.")
    result = run.ask("compare", layer=layer, train=[STEPS, FINAL], test=[FINAL, STEPS], max_train=CAP)
    cells = {0.955: result.first, 0.879: result.second}
    section.table(
        "capped", [row(_name(cell), cell, paper, n_per_fit=cell.n_per_fit) for paper, cell in cells.items()]
    )
    section.table(
        "capped_asymmetry", [gap_row("intermediate → final minus final → intermediate", result, 0.076)]
    )
    section.find(f"Capped, {gap(result, 'intermediate → final', 'final → intermediate')}")


def single_steps(run: Runner, dataset: str, layer: int) -> None:
    section = run.section(
        "Single steps",
        "Each intermediate step alone, to and from the final step: the first six with 20 rows of each class.",
    )
    is_step = f"position = '{STEPS}'"
    steps = run.store.sql(
        f"SELECT step FROM examples WHERE dataset = {literal(dataset)} AND model = {literal(run.report.model)} "
        f"AND {is_step} AND step IS NOT NULL GROUP BY 1 "
        "HAVING least(sum(label), sum(1 - label)) >= 20 ORDER BY 1 LIMIT 6"
    )["step"].to_pylist()
    rows, gaps = [], []
    for step in steps:
        name, back = f"step{step}", ["train_where=TRUE", f"test_where={is_step}"]
        result = run.ask(
            "compare", layer=layer, train=[name, FINAL], test=[FINAL, name], train_where=is_step, versus=back
        )
        there, here = PAPER_STEPS.get(step, (None, None))
        rows += [
            row(_name(result.first), result.first, there),
            row(_name(result.second), result.second, here),
        ]
        paper = round(there - here, 3) if there and here else None
        gaps.append(gap_row(f"{name} → final minus final → {name}", result, paper))
        section.find(gap(result, f"{name} → final", f"final → {name}"))
    if not steps:
        return section.find("No single step has enough rows.")
    section.table("single_steps", rows)
    section.table("single_step_asymmetry", gaps)
    section.figure("single_steps", charts.intervals(dots(rows)), TEST_NOTE)


def centred(run: Runner, layer: int) -> None:
    section = run.section(
        "Centring",
        "Subtracting a position's own mean shifts all of its scores by one constant, so it cannot change the AUC of "
        "one linear probe on one position: this control of the paper's cannot fail. Within folds the figure is "
        "therefore the same; pooled, it can move, since each fold's probe has its own shift. Centring by step is "
        "a real test, because the intermediate rows span several steps.",
    )
    rows, moved = [], {}
    for train, test, paper in ((FINAL, STEPS, 0.879), (STEPS, FINAL, 0.979)):
        cells = {
            c: run.ask("auc", layer=layer, train=train, test=test, center=c)
            for c in ("none", "position", "step")
        }
        published = {"none": PAPER[train, test], "position": paper}
        rows += [
            row(_name(cell), cell, published.get(center), center=center) for center, cell in cells.items()
        ]
        moved[f"{train} → {test}"] = [cell.value for cell in cells.values()]
    section.table("centred", rows)
    for name, (plain, by_position, by_step) in moved.items():
        section.find(
            f"{name}: {plain:.3f} as it is, {by_position:.3f} centred by position, {by_step:.3f} by step."
        )


def answer_token(run: Runner, layer: int) -> None:
    section = run.section("The answer token", "The line that restates the final result, as a test slice.")
    cells = run.ask("matrix", over="slices", layer=layer, train=[ANSWER, FINAL, STEPS]).cells
    on_answer = [cell for cell in cells if cell.test == ANSWER]
    section.table("answer_token", [row(_name(cell), cell, PAPER[cell.train, ANSWER]) for cell in on_answer])
    section.table(
        "from_answer", [row(_name(cell), cell) for cell in cells if cell.train == ANSWER != cell.test]
    )
    section.figure("positions", charts.heat_map(chart_rows(cells), "slices"), TEST_NOTE)
    for cell in on_answer:
        section.find(f"{_name(cell)}: {figure(cell)}.")


def grid(run: Runner) -> None:
    section = run.section(
        "Train layer × test layer",
        "final → intermediate, with the train layer's scaler and weights on the test layer's states. On another "
        "layer each fold's probe has its own offset, which lowers the pooled AUC but not the mean within folds. "
        "Best cells are chosen on test labels, so they are optimistic.",
    )
    cells = run.ask("matrix", train=FINAL, test=STEPS, stride=run.options.stride, bootstrap=0).cells
    keys = ("layer", "test_layer", "auc", "auc_within_folds")
    section.table("layer_grid", [{key: getattr(cell, key) for key in keys} for cell in cells])
    kinds, rows = {"auc": "pooled", "auc_within_folds": "within folds"}, chart_rows(cells)
    maps = [charts.heat_map(rows, "layers", key, words.capitalize()) for key, words in kinds.items()]
    section.figure("layer_grid", alt.hconcat(*maps))
    best = []
    for where, on_diagonal, paper in (("diagonal", True, 0.879), ("off-diagonal", False, 0.637)):
        for key, words in kinds.items():
            own = [
                cell
                for cell in cells
                if (cell.layer == cell.test_layer) == on_diagonal and getattr(cell, key)
            ]
            if cell := max(own, key=lambda cell: getattr(cell, key), default=None):
                figures = {name: getattr(cell, name) for name in keys}
                best.append(
                    {"best cell": f"{where}, {words}", **figures, PUBLISHED: paper if key == "auc" else None}
                )
                section.find(
                    f"Best {where} cell, {words}: layer {cell.layer} → {cell.test_layer}, with {cell.auc:.3f} pooled "
                    f"and {cell.auc_within_folds or cell.auc:.3f} within folds."
                )
    section.table("best_cells", best)
