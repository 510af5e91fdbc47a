"""`featurestore auc`, `evaluate`, `sweep` and the other queries, `study` and `replay`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import analyses
from featurestore import query
from featurestore.cli.common import JsonOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.errors import FeatureStoreWarning, InputError
from featurestore.options import Options
from featurestore.utils.display import text_table
from featurestore.utils.progress import say

if TYPE_CHECKING:
    from analyses.results import Result

_FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"ppi": 200},
    ".pdf": {},
    ".svg": {},
    ".html": {"inline": True},
}


def _plot_path(path: Path | None) -> Path | None:
    if path and (path.suffix not in _FORMATS or not path.parent.is_dir()):
        raise InputError(f"--plot takes a {', '.join(_FORMATS)} file in a folder that exists, not {path}.")
    return path


PlotOption = Annotated[
    Path | None, typer.Option(help="Save the figure as .png, .pdf, .svg or .html.", callback=_plot_path)
]
WorkersOption = Annotated[
    int | None, typer.Option(help="Spread the layers over this many local Dask workers.")
]
SchedulerOption = Annotated[str | None, typer.Option(help="Spread them over this Dask scheduler's workers.")]


def show(result: Result, json: bool, plot: Path | None, warn: bool = True) -> None:
    if json:
        print_json(result.to_dict())
    else:
        print(result, flush=True)
        if result.query.get("scores"):
            print("\n" + text_table(dict(result)["scores"].to_pylist()), flush=True)
    for warning in result.warnings if warn else ():
        say(f"Warning: {warning}")
    if plot:
        result.plot().save(plot, **_FORMATS[plot.suffix])


def _count(done: int, total: int) -> None:
    """A line that counts the fits, and is erased after the last."""
    print(f"\r{done}/{total} fits" if done < total else "\r\x1b[K", end="", file=sys.stderr, flush=True)


def _counted(
    name: str,
    store: str | None,
    options: dict[str, Any],
    workers: int | None = None,
    scheduler: str | None = None,
) -> Any:
    from analyses.api import ask
    from analyses.utils.execution import Execution

    execution = Execution(report=_count if sys.stderr.isatty() else None)
    try:
        return ask(name, store, options, workers, scheduler, execution)
    finally:
        if sys.stderr.isatty():
            _count(0, 0)


def _command(name: str, model: type[Options], spreads: bool = False) -> Callable[..., None]:
    def alone(
        plot: PlotOption = None, store: StoreOption = None, json: JsonOption = False, **options: Any
    ) -> None:
        show(_counted(name, store, options), json, plot)

    def spread(
        workers: WorkersOption = None,
        scheduler: SchedulerOption = None,
        plot: PlotOption = None,
        store: StoreOption = None,
        json: JsonOption = False,
        **options: Any,
    ) -> None:
        show(_counted(name, store, options, workers, scheduler), json, plot)

    command: Any = spread if spreads else alone
    command.__doc__ = model.__doc__
    return with_flags(model)(command)


auc = _command("auc", query.AucQuery)
evaluate = _command("evaluate", query.EvaluateQuery)
sweep = _command("sweep", query.SweepQuery, spreads=True)
matrix = _command("matrix", query.MatrixQuery, spreads=True)
ensemble = _command("ensemble", query.EnsembleQuery)
compare = _command("compare", query.CompareQuery)
controls = _command("controls", query.ControlsQuery)
project = _command("project", query.ProjectQuery)


@with_flags(query.AuditQuery)
def audit(
    out: Annotated[Path | None, typer.Option(help="Also write a report into this folder.")] = None,
    save: Annotated[str | None, typer.Option(help="Keep the audited probe under this name.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a probe of that name.", rich_help_panel="The audit")
    ] = False,
    plot: PlotOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Say whether a probe knows anything that the baselines do not, or whether it holds on other data."""
    from analyses.operations import OPERATIONS
    from analyses.saving import saving

    def reported(options: dict[str, Any]) -> Any:
        with warnings.catch_warnings(action="ignore", category=FeatureStoreWarning):  # `show` prints them
            report = analyses.study(store, "audit", out=out, **options)
        return OPERATIONS["audit"].read(report.sections[0].answers[0])

    show(
        saving(store, save, replace, options, reported if out else partial(_counted, "audit", store)),
        json,
        plot,
    )
    if out:
        say(f"The report is {out / 'report.html'}.")
    if save:
        say(f"Saved the probe {save}.")


@with_flags(query.StudyOptions)
def study(
    name: Annotated[str, typer.Argument(metavar="audit|cross-position|cross-format")],
    out: Annotated[Path, typer.Option(help="The folder for the report, tables and figures.")],
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Audit a probe against cheaper signals, or reproduce a paper with the controls that it lacks."""
    result = analyses.study(store, name, out=out, **options)
    if json:
        return print_json(result.to_dict())
    print(result)
    print(f"\nThe report is {out / 'report.html'}.")


def replay(
    result: Annotated[str, typer.Argument(metavar="ID_OR_FILE")],
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Run the query of a history id, a --json result or a PNG again. Exits 1 if the numbers differ."""
    replayed = analyses.replay(store, result)
    print_json(replayed.to_dict()) if json else print(replayed)
    if not replayed.matches:
        raise typer.Exit(1)
