"""What the two papers' studies share: their settings, their datasets, and words for their numbers."""

import os
import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import altair as alt

from analyses import charts
from analyses.results import Cell, CompareResult
from analyses.results.base import Row, interval
from analyses.results.cells import chart_rows
from analyses.studies.report import PUBLISHED
from analyses.studies.runner import Runner
from featurestore.catalog import slices
from featurestore.errors import InputError, NotFoundError, WarningCode, listing
from featurestore.opening import default_location

PAPERS: Row = {"interval": "test", "auc_method": "pooled", "resample": "rows"}
OURS: Row = {"interval": "refit", "auc_method": "within_folds", "resample": "groups"}
OPTIONS = ("model", "stride", "seed", "bootstrap")
SETTINGS = (
    "As in the paper, an AUC pools the folds' scores, and its 95% interval resamples the test rows. Columns that start "
    "with default have this package's defaults: the AUC within folds, and a refit interval over groups."
)


def command(run: Runner, verb: str, dataset: str, model: str | None) -> str:
    words, location = (
        ["ingest", verb, "--dataset", dataset, *(["--model", model] if model else [])],
        run.store.location,
    )
    is_default = location == os.path.abspath(default_location(None)) or location.startswith("http")
    return shlex.join(words if is_default else [*words, "--store", location])


def datasets(run: Runner, *names: str) -> list[Row]:
    """These datasets of one model, or an error with the commands that make them."""
    stored, model = run.store.datasets(), run.options.model
    models = sorted({item["model"] for item in stored})
    if model is None:
        holders = [
            m for m in models if set(names) <= {d["dataset"] for d in stored if d["model"] == m}
        ] or models
        if len(holders) > 1:
            raise InputError(f"The store has several models: {listing(holders)}. Choose one with --model.")
        model = holders[0] if holders else None
    elif any(known == model or known.endswith("/" + model) for known in models) or os.path.isdir(model):
        model = slices.find_model(models, model)
    held = {item["dataset"]: item for item in stored if item["model"] == model}
    if missing := [name for name in names if name not in held]:
        commands = [command(run, "run", name, model) for name in missing]
        if run.report.study == "cross-format":
            commands.append(command(run, "lens", ",".join(names), model))
        raise NotFoundError("\n  ".join([f"The study needs {listing(missing)}. Run:", *commands]))
    run.make_folder()
    run.execution.fitted = {}
    run.read([held[name] for name in names])
    run.report.quotes_paper = names in (("cot_chains",), ("arithmetic", "capitals"))
    run.shared = PAPERS | {
        "model": model,
        "dataset": names,
        "bootstrap": run.options.bootstrap,
        "seed": run.options.seed,
    }
    return [held[name] for name in names]


def name_of(cell: Cell) -> str:
    return f"{cell.train} → {cell.test}"


def row(name: str, cell: Cell, published: float | None = None, **more: Any) -> Row:
    keys = ("auc", "ci_low", "ci_high", "interval", "auc_within_folds", "n_test")
    return {
        "analysis": name,
        "layer": cell.layer,
        **more,
        **{key: getattr(cell, key) for key in keys},
        PUBLISHED: published,
    }


def gap_row(name: str, result: CompareResult, published: float | None = None, **more: Any) -> Row:
    numbers = result.model_dump(include={"difference", "ci_low", "ci_high", "paired"})
    return {"comparison": name, **numbers, "interval": result.first.interval, **more, PUBLISHED: published}


def defaults(result: Cell | CompareResult | None) -> Row:
    """The columns that set a result under `OURS` beside the paper's."""
    value = "difference" if isinstance(result, CompareResult) else "auc"
    return {f"default_{key}": result and getattr(result, key) for key in (value, "ci_low", "ci_high")}


def sentence(row: Row) -> str:
    """A `row` or a `gap_row` in words, with where its intervals lie."""
    key, null = ("auc", 0.5) if "auc" in row else ("difference", 0)

    def words(prefix: str, kind: str) -> str:
        value, low, high = (row[prefix + name] for name in (key, "ci_low", "ci_high"))
        if low is None:
            return f"{value:.3f} (too few groups for an interval)"
        side = "above" if low > null else "below" if high < null else "includes"
        return f"{value:.3f} ({kind} interval {interval(low, high)}, {side} {null})"

    ours = "" if row.get(f"default_{key}") is None else f"; by our defaults, {words('default_', 'refit')}"
    return f"{row.get('analysis') or row['comparison']}: {words('', row['interval'])}{ours}."


def dots(rows: Sequence[Row]) -> Any:
    return charts.intervals([one | {"name": one["analysis"], "value": one["auc"]} for one in rows])


def is_above_chance(cell: Cell) -> bool:
    return cell.ci_low is not None and cell.ci_low > 0.5


def layer_grid(run: Runner, published: Mapping[tuple[str, str], tuple[float | None, float | None]]) -> None:
    """For each (train, test), with the paper's best cells on and off the diagonal."""
    grid, best, maps = [], [], []
    for (train, test), papers in published.items():
        cells = run.ask("matrix", train=train, test=test, stride=run.options.stride, bootstrap=0).cells
        keys = ("train", "test", "layer", "test_layer", "auc", "auc_within_folds")
        rows = [{key: getattr(cell, key) for key in keys} for cell in cells]
        grid += rows
        kinds = (
            {"auc": ", pooled", "auc_within_folds": ", within folds"}
            if cells[0].protocol == "cross-fit"
            else {"auc": ""}
        )
        maps += [
            charts.heat_map(chart_rows(cells), "layers", key, f"{train} → {test}{kinds[key]}")
            for key in kinds
        ]
        for (where, paper), key in product(zip(("diagonal", "off-diagonal"), papers, strict=True), kinds):
            among = [one for one in rows if (one["layer"] == one["test_layer"]) == (where == "diagonal")]
            if top := max(among, key=lambda one: one[key] or 0, default=None):
                name = f"{train} → {test}, {where}{kinds[key]}"
                best.append({"best cell": name, **top, PUBLISHED: paper if key == "auc" else None})
    run.section(
        "Train layer × test layer",
        "The train layer's scaler and weights on the test layer's states. On another layer each fold's probe has its "
        "own offset, which lowers a pooled AUC but not the mean within folds. Best cells are chosen on test labels, "
        "so they are optimistic.",
        (
            f"Best cell of {one['best cell']}: layer {one['layer']} → {one['test_layer']}, with {one['auc']:.3f} "
            f"pooled and {one['auc_within_folds'] or one['auc']:.3f} within folds."
            for one in best
        ),
        {"best_cells": best, "layer_grid": grid},
        {"layer_grid": alt.hconcat(*maps)},
    )


def controls(run: Runner, train: str, test: str, layer: int) -> None:
    result = run.ask("controls", train=train, test=test, layer=layer)
    findings = [message for code, message in result.cautions if code == WarningCode.BASELINE_LEFT_OUT]
    for control in result.controls:
        if control.p_value is None:
            lead = f"{control.lead:+.3f} (test interval {interval(control.lead_low, control.lead_high) or 'unknown'})"
            findings.append(
                f"The {control.control} baseline scores {control.auc:.3f}; the probe's lead is {lead}."
            )
        else:
            doubt = (
                " It often does as well, so the probe's AUC may be chance." if control.p_value > 0.05 else ""
            )
            findings.append(
                f"The control with {control.control} has mean AUC {control.auc:.3f}, against the probe's "
                f"{result.probe.auc:.3f} (p = {control.p_value:.3f}).{doubt}"
            )
    run.section(
        "Controls",
        f"{train} → {test} at layer {layer}, beside refits on shuffled labels, random directions, and baselines that "
        "see no states. For shuffles and directions, low to high is the middle 95%.",
        findings,
        {"controls": result.table.to_pylist()},
        {"controls": result},
    )
