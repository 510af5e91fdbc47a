"""'Wrongness lives in the reasoning, not just the answer': does an error probe transfer between positions?"""

from itertools import zip_longest

from analyses import charts
from analyses.data.examples import but_last
from analyses.evaluation.baselines.stored import Confidence
from analyses.results.cells import Cell, chart_rows
from analyses.studies import papers
from analyses.studies.papers import OURS, defaults, dots, gap_row, name_of, row, sentence
from analyses.studies.runner import Runner
from featurestore.catalog.database import literal
from featurestore.errors import InputError
from featurestore.utils.layer_lists import format_layers

FINAL, STEPS, ANSWER = "final", "intermediate", "answer"
BOTH = [FINAL, STEPS]
# The paper's AUCs, at its layer 27.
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
_ASYMMETRY = "intermediate → final minus final → intermediate"


def cross_position(run: Runner) -> None:
    run.accept([*papers.OPTIONS, "dataset"])
    (dataset,) = papers.datasets(run, run.options.dataset or "cot_chains")
    name, positions = (
        dataset["dataset"],
        {part["slice"] for part in dataset["slices"] if part["kind"] == "position"},
    )
    if not set(BOTH) <= positions:
        raise InputError(f"{name} lacks intermediate or final examples. Choose chains of steps.")
    run.report.title, run.report.headline = "Does an error probe transfer across positions?", "headline"
    run.report.method = (
        f"On {name}: standardise, 256 principal components, balanced L2 logistic regression, and five folds by "
        f"chain. {papers.SETTINGS}"
    )
    rows = f"examples WHERE dataset = {literal(name)} AND model = {literal(run.report.model)}"
    layer = depth_profile(run, dataset["last_layer"])
    headline(run, layer)
    beside_confidence(run, layer, [position for position in (*BOTH, ANSWER) if position in positions], rows)
    capped(run, layer)
    single_steps(run, layer, rows)
    centred(run, layer)
    if ANSWER in positions:
        answer_token(run, layer)
    papers.layer_grid(run, {(FINAL, STEPS): (0.879, 0.637)})
    papers.controls(run, FINAL, STEPS, layer)


def depth_profile(run: Runner, last: int | None) -> int:
    cells = run.ask("sweep", train=BOTH, test=BOTH).cells
    at = {(cell.layer, cell.train, cell.test): cell for cell in cells}
    layers = sorted({cell.layer for cell in cells})
    layer: int = max(but_last(layers, last), key=lambda x: sum(at[x, side, side].value for side in BOTH))
    clear = [x for x in layers if all(papers.is_above_chance(at[x, side, side]) for side in BOTH)]
    at_last = [cell for cell in cells if cell.layer == last and cell.train == FINAL]
    run.section(
        "Depth profile",
        "The two in-position and the two transfer curves. The dashed line marks the headline layer: the highest "
        "mean in-position AUC, leaving out the model's last hidden state.",
        [
            f"The headline layer is {layer}, of {format_layers(layers)}.",
            f"Both in-position test intervals lie above 0.5 at layers {format_layers(clear)}."
            if clear
            else "At no layer do both in-position test intervals lie above 0.5, so there is little here to transfer.",
            *(f"At the last hidden state, {name_of(cell)} is {cell.auc:.3f}." for cell in at_last),
        ],
        {"depth_profile": [row(name_of(cell), cell) for cell in cells]},
        {"depth_profile": charts.curves(chart_rows(cells), marked=layer)},
    )
    return layer


def headline(run: Runner, layer: int) -> None:
    def cells(**options: str) -> list[Cell]:
        result = run.ask("matrix", over="slices", layer=layer, train=BOTH, **options)
        return sorted(result.cells, key=lambda cell: cell.train != cell.test)

    per_fold, ours, on_all = cells(), cells(**OURS), cells(pca_fit="all")
    rows = [
        row(
            name_of(cell),
            cell,
            PAPER[cell.train, cell.test],
            pca="per fold" if beside else "on all rows",
            **defaults(beside),
        )
        for cell, beside in zip_longest(per_fold + on_all, ours)
    ]
    moved = max(abs(one.value - other.value) for one, other in zip(per_fold, on_all, strict=True))
    sides = {"layer": layer, "train": [STEPS, FINAL], "test": BOTH}
    asymmetry = gap_row(
        _ASYMMETRY, run.ask("compare", **sides), 0.1, **defaults(run.ask("compare", **sides, **OURS))
    )
    run.section(
        "The headline layer",
        "The paper does not say whether its components were fitted in each fold or once on all rows, so both are "
        "shown. The layer was chosen on these in-position AUCs, which makes them slightly optimistic. Refits keep "
        "that layer.",
        [
            *map(sentence, rows[:4]),
            f"Fitting the components on all rows moves an AUC by at most {moved:.3f}.",
            sentence(asymmetry),
        ],
        {"headline": rows, "asymmetry": [asymmetry]},
    )


def beside_confidence(run: Runner, layer: int, positions: list[str], stored: str) -> None:
    known = " OR ".join(f"(extra ->> '{field}') IS NOT NULL" for field in Confidence.fields)
    rows, leads = [], []
    for name in positions if len(run.store.sql(f"SELECT row FROM {stored} AND ({known}) LIMIT 1")) else ():
        result = run.ask("controls", train=name, layer=layer, shuffles=1, directions=1, **OURS)
        if rival := next(
            (control for control in result.controls if control.control == "model confidence"), None
        ):
            numbers = {
                "auc": rival.auc,
                "ci_low": rival.low,
                "ci_high": rival.high,
                "auc_within_folds": rival.auc,
            }
            rows += [row(f"{name}: probe", result.probe), row(f"{name}: confidence", result.probe) | numbers]
            lead = {"difference": rival.lead, "ci_low": rival.lead_low, "ci_high": rival.lead_high}
            leads.append({"comparison": f"{name}: the probe's lead", "interval": "refit", **lead})
    command = papers.command(run, "run", run.report.datasets[0]["dataset"], run.report.model)
    run.section(
        "Beside the model's confidence",
        "At each position, the probe and the model's own log-probability of what it read, which needs no probe. The "
        "paper has no such baseline, so these use our defaults.",
        [*map(sentence, rows + leads)]
        or [f"Most rows have no log-probability. To add them, run: {command} --confidence"],
        {"confidence": rows},
        {"confidence": dots(rows)} if rows else None,
    )


def capped(run: Runner, layer: int) -> None:
    result = run.ask("compare", layer=layer, train=[STEPS, FINAL], test=BOTH, max_train=CAP)
    cells, gap = {0.955: result.first, 0.879: result.second}, gap_row(_ASYMMETRY, result, 0.076)
    run.section(
        "Equal training sets",
        f"Transfer with every probe capped at {CAP} training rows.",
        [sentence(gap)],
        {
            "capped": [
                row(name_of(cell), cell, paper, n_per_fit=cell.n_per_fit) for paper, cell in cells.items()
            ],
            "capped_asymmetry": [gap],
        },
    )


def single_steps(run: Runner, layer: int, stored: str) -> None:
    is_step = f"position = '{STEPS}'"
    steps = run.store.sql(
        f"SELECT step FROM {stored} AND {is_step} AND step IS NOT NULL GROUP BY 1 "
        "HAVING least(sum(label), sum(1 - label)) >= 20 ORDER BY 1 LIMIT 6"
    )
    rows, gaps = [], []
    for step in steps["step"].to_pylist():
        name, back = f"step{step}", ["train_where=TRUE", f"test_where={is_step}"]
        result = run.ask(
            "compare", layer=layer, train=[name, FINAL], test=[FINAL, name], train_where=is_step, versus=back
        )
        there, here = PAPER_STEPS.get(step, (None, None))
        rows += [
            row(name_of(result.first), result.first, there),
            row(name_of(result.second), result.second, here),
        ]
        paper = round(there - here, 3) if there and here else None
        gaps.append(gap_row(f"{name} → final minus final → {name}", result, paper))
    run.section(
        "Single steps",
        "Each intermediate step alone, to and from the final step: the first six with 20 rows of each class.",
        [*map(sentence, gaps)] or ["No single step has enough rows."],
        {"single_steps": rows, "single_step_asymmetry": gaps},
        {"single_steps": dots(rows)} if rows else None,
    )


def centred(run: Runner, layer: int) -> None:
    rows = []
    for train, test, by_position in ((FINAL, STEPS, 0.879), (STEPS, FINAL, 0.979)):
        for center, published in (("none", PAPER[train, test]), ("position", by_position), ("step", None)):
            cell = run.ask("auc", layer=layer, train=train, test=test, center=center)
            rows.append(row(name_of(cell), cell, published, center=center))
    run.section(
        "Centring",
        "Subtracting a position's own mean shifts all of its scores by one constant, so it cannot change the AUC of "
        "one linear probe on one position: this control of the paper's cannot fail. Within folds the AUC is "
        "therefore the same; pooled, it can move, since each fold's probe has its own shift. Centring by step is "
        "a real test, because the intermediate rows span several steps.",
        (f"{one['analysis']} with center={one['center']}: {one['auc']:.3f}." for one in rows),
        {"centred": rows},
    )


def answer_token(run: Runner, layer: int) -> None:
    cells = run.ask("matrix", over="slices", layer=layer, train=[ANSWER, FINAL, STEPS]).cells
    rows = [row(name_of(cell), cell, PAPER[cell.train, ANSWER]) for cell in cells if cell.test == ANSWER]
    run.section(
        "The answer token",
        "The line that restates the final result, as a test slice.",
        map(sentence, rows),
        {
            "answer_token": rows,
            "from_answer": [row(name_of(cell), cell) for cell in cells if cell.train == ANSWER != cell.test],
        },
        {"positions": charts.heat_map(chart_rows(cells), "slices")},
    )
