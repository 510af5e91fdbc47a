"""`featurestore probe …` and `featurestore steering`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import analyses
import featurestore
from analyses.cli import PlotOption, show
from featurestore import query
from featurestore.cli.common import JsonOption, StoreOption, new_app, print_json
from featurestore.cli.flags import with_flags
from featurestore.display import columns_text, text_table, visible
from featurestore.errors import ConflictError
from featurestore.opening import open_local
from featurestore.progress import say

if TYPE_CHECKING:
    from featurestore.probes import SavedProbe

ReplaceOption = Annotated[bool, typer.Option("--replace", help="Replace what has the same name.")]

probe = new_app("Fit, keep, apply and share probes.", name="probe")


def _describe(saved: SavedProbe, json: bool) -> None:
    if json:
        return print_json(saved.summary())
    asked, read = saved.training["query"], saved.prompt.get("read", "tokens chosen elsewhere")
    facts = {
        "probe": f"{saved.name}: {asked['probe']}, layer {saved.layer} ({saved.site}), width {len(saved.direction)}",
        "model": f"{saved.model}, weights {saved.weights_id}, {saved.dtype}",
        "trained on": f"{saved.training['n_train']} rows of {asked['train']}, read at {read}",
        "1 means": saved.label_means,
        "threshold": f"{saved.threshold:.3f}, for a false-positive rate of {100 * saved.fpr:g}% of {saved.per}s",
        "probability": "sigmoid({:.3f} × score {:+.3f})".format(*saved.calibration),
    }
    for key, value in facts.items():
        print(f"{key:12} {visible(value)}")
    rows = [
        [name, *(own.get(key) for key in ("value", "ci_low", "ci_high"))]
        for name, own in saved.metrics.items()
    ]
    print("\n" + columns_text(["out of fold", "value", "ci_low", "ci_high"], rows))


@probe.command()
@with_flags(query.FitQuery)
def fit(
    name: str,
    replace: ReplaceOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Fit a probe on a whole slice, and save it in the store."""
    _describe(analyses.fit_probe(store, name, replace=replace, **options), json)


@probe.command()
def ls(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the saved probes."""
    probes = open_local(store).probes
    saved = [probes[name] for name in probes]
    if json:
        return print_json([item.summary() for item in saved])
    if not saved:
        return say("The store has no probes yet. Save one with `featurestore probe fit`.")
    rows = [
        [p.name, p.model, p.layer, p.training["query"]["train"], p.metrics["auc"]["value"], p.threshold]
        for p in saved
    ]
    print(columns_text(["probe", "model", "layer", "train", "auc", "threshold"], rows))


@probe.command("show")
def show_probe(name: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show a probe's model, training slice, metrics and threshold."""
    saved = open_local(store).probes[name]
    _describe(saved, json)
    for warning in saved.warnings:
        say(f"Warning: {warning}")


@probe.command()
@with_flags(query.ApplyQuery)
def apply(
    name: str, plot: PlotOption = None, store: StoreOption = None, json: JsonOption = False, **options: Any
) -> None:
    """Score a stored slice with a probe."""
    show(analyses.apply_probe(store, name, **options), json, plot, warn=False)


@probe.command()
def cosine(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all probes.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show the cosines between probes' directions."""
    probes = open_local(store).probes
    chosen = names or list(probes)
    saved = {name: probes[name] for name in chosen}
    spaces = {name: (item.weights_id, item.site) for name, item in saved.items()}
    # Probes that were named are refused if they do not match; in a table of all, their cell is empty.
    table = {
        a: {b: probes.cosine(a, b) if names or spaces[a] == spaces[b] else None for b in saved} for a in saved
    }
    if json:
        return print_json(table)
    print(text_table([{"": name, **row} for name, row in table.items()]) or "The store has no probes yet.")


@probe.command()
def rm(name: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Remove a probe and its steering measurements."""
    open_local(store).probes.remove(name)
    print_json({"removed": name}) if json else print(f"Removed probe {name}.")


@probe.command()
def export(
    name: str,
    out: Annotated[Path, typer.Option(help="A .safetensors or .json file.")],
    replace: ReplaceOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Write a probe to a file."""
    if out.exists() and not replace:
        raise ConflictError(f"{out} exists. Pass --replace, or choose another --out.")
    open_local(store).probes[name].save(out)
    print_json({"path": str(out)}) if json else print(f"Wrote {out}.")


@probe.command("import")
def import_probe(
    file: Path,
    name: Annotated[str | None, typer.Option(help="Default: the name in the file.")] = None,
    replace: ReplaceOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Read a probe from a file into the store, which is made if there is none."""
    saved = featurestore.SavedProbe.load(file)
    _describe(open_local(store, create=True).probes.add(saved, name=name, replace=replace), json)


def steering(name: str, plot: PlotOption = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show the dose-response curve that `ingest steer` measured for a probe."""
    show(analyses.steering(store, name), json, plot, warn=False)
