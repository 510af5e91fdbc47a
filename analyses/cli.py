"""`featurestore auc`, `sweep`, `matrix`, `ensemble`, `compare`, `controls` and `study`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import analyses
from featurestore import query
from featurestore.cli.common import JsonOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.display import text_table
from featurestore.errors import InputError
from featurestore.progress import say

_FIGURES = (".png", ".pdf", ".svg", ".html")


def _figure(path: Path | None) -> Path | None:
    if path and (path.suffix not in _FIGURES or not path.parent.is_dir()):
        raise InputError(f"--plot takes a {', '.join(_FIGURES)} file in a folder that exists, not {path}.")
    return path


PlotOption = Annotated[
    Path | None, typer.Option(help="Save the figure as .png, .pdf, .svg or .html.", callback=_figure)
]
WorkersOption = Annotated[
    int | None, typer.Option(help="Spread the layers over this many local Dask workers.")
]
SchedulerOption = Annotated[str | None, typer.Option(help="Spread them over this Dask scheduler's workers.")]


def show(result: Any, json: bool, plot: Path | None, warn: bool = True) -> None:
    if json:
        print_json(result.to_dict())
    else:
        print(result, flush=True)
        if result.query.get("scores"):
            print("\n" + text_table(result.scores.to_pylist()), flush=True)
    for warning in result.warnings if warn else ():
        say(f"Warning: {warning}")
    if plot:
        result.plot().save(plot, ppi=200, inline=plot.suffix == ".html")


@contextmanager
def _counter() -> Iterator[Callable[[int, int], None] | None]:
    """In a terminal, a line that counts the fits and then goes away."""
    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield lambda done, total: print(f"\r{done}/{total} fits", end="", file=sys.stderr) if total else None
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _answer(
    name: str,
    store: str | None,
    json: bool,
    plot: Path | None,
    options: dict[str, Any],
    workers: int | None = None,
    scheduler: str | None = None,
) -> None:
    from analyses.api import ask
    from analyses.work import Work

    with _counter() as report:
        result = ask(name, store, options, workers, scheduler, Work(report=report))
    show(result, json, plot)


def _command(name: str, model: Any, spreads: bool = False) -> Callable[..., None]:
    def alone(
        plot: PlotOption = None, store: StoreOption = None, json: JsonOption = False, **options: Any
    ) -> None:
        _answer(name, store, json, plot, options)

    def spread(
        workers: WorkersOption = None,
        scheduler: SchedulerOption = None,
        plot: PlotOption = None,
        store: StoreOption = None,
        json: JsonOption = False,
        **options: Any,
    ) -> None:
        _answer(name, store, json, plot, options, workers, scheduler)

    command: Any = spread if spreads else alone
    command.__doc__ = model.__doc__
    return with_flags(model)(command)


auc = _command("auc", query.AucQuery)
sweep = _command("sweep", query.SweepQuery, spreads=True)
matrix = _command("matrix", query.MatrixQuery, spreads=True)
ensemble = _command("ensemble", query.EnsembleQuery)
compare = _command("compare", query.CompareQuery)
controls = _command("controls", query.ControlsQuery)


@with_flags(query.StudyOptions)
def study(
    name: Annotated[str, typer.Argument(metavar="cross-position|cross-format")],
    out: Annotated[Path, typer.Option(help="The folder for the report, tables and figures.")],
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Reproduce a paper from the store, with the controls that it lacks."""
    result = analyses.study(store, name, out=out, **options)
    if json:
        return print_json(result.to_dict())
    print(result)
    print(f"\nThe report is {out / 'report.html'}.")
