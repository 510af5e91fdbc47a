"""`featurestore probe …` and `featurestore steering`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import analyses
import featurestore
from analyses.cli.queries import PlotOption, show
from featurestore import query
from featurestore.cli.common import JsonOption, StoreOption, new_app, print_json, print_result
from featurestore.cli.flags import with_flags
from featurestore.errors import ConflictError, listing
from featurestore.opening import open_local
from featurestore.utils.display import columns_text, facts_text, text_table
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say

ReplaceOption = Annotated[bool, typer.Option("--replace", help="Replace what has the same name.")]

_WHOSE_METRICS = (
    "Those at the threshold are this probe's, on the rows that set it. "
    "Those with an interval are cross-validation's, on the whole slice."
)

probe = new_app("Fit, keep, apply and share probes.", name="probe")


def _task_facts(saved: "featurestore.SavedProbe") -> dict[str, str]:
    if saved.threshold is None or saved.calibration is None:
        return {
            "predicts": saved.label_means,
            **({"classes": listing(saved.names)} if saved.task == "classes" else {}),
        }
    bound = "" if saved.threshold_cautions() else f"; at most {saved.fpr_bound:.1%}, with 95% confidence"
    unit, percent = "chains" if saved.per == "chain" else "rows", 100 * (saved.fpr or 0)
    facts = {
        "1 means": saved.label_means,
        "threshold": f"{saved.threshold:.3f}, for a false-positive rate of {percent:g}% of {unit}{bound}",
    }
    if control := saved.training.get("control"):
        name = dict(saved.training["query"]).get("control")
        facts["control"] = (
            f"{control['n_used']} {unit} of {name}, in {control['n_groups']} groups; "
            f"left out {control['n_positive']} with label 1, and {control['n_seen']} tied to the training rows"
        )
    if saved.live_threshold is not None:
        facts["live"] = (
            f"{saved.live_threshold:.3f}, for that rate of chains that are tested at each row as it comes"
        )
    return facts | {"probability": "sigmoid({:.3f} × score {:+.3f})".format(*saved.calibration)}


def _choice_facts(saved: "featurestore.SavedProbe") -> dict[str, str]:
    if (choice := saved.training.get("choice")) is None:
        return {}
    C = dict(saved.training).get("C")
    among = f"among layers {format_layers(choice['layers'])} and {', '.join(choice['probes'])}"
    return {"chosen": f"by cross-validation {among}" + (f", with C {C:g}" if C else "")}


def _describe(saved: "featurestore.SavedProbe", json: bool) -> None:
    if json:
        return print_json(saved.summary())
    options, read = (
        dict[str, Any](saved.training["query"]),
        saved.prompt.get("read", "tokens chosen elsewhere"),
    )
    pooling = [
        f"{name} {options[name]}" for name in ("pool", "aggregate") if options.get(name, "none") != "none"
    ]
    unit = "chains" if saved.scores_chains and options.get("aggregate", "none") == "none" else "rows"
    facts = {
        "probe": f"{saved.name}: {', '.join([options['probe'], *pooling])}, layer {saved.layer} ({saved.site}), "
        f"width {saved.width}",
        "model": f"{saved.model}, weights {saved.weights_id}, {saved.dtype}",
        "trained on": f"{saved.training['n_train']} {unit} of {options['train']}, read at {read}",
        **_choice_facts(saved),
        **({"tokens": saved.token_where} if saved.token_where else {}),
        **({"erased": options["erase"]} if options.get("erase") else {}),
        **_task_facts(saved),
    }
    print(facts_text(facts.items()))
    keys = ["value", "ci_low", "ci_high", *([] if saved.task == "binary" else ["chance"])]
    rows = [[name, *map(metric.get, keys)] for name, metric in saved.metrics.items()]
    print("\n" + columns_text([f"held out, by {saved.level}", *keys], rows))
    if saved.task == "binary" and not saved.threshold_cautions():
        print(_WHOSE_METRICS)
    if saved.by_length:
        print("\nBy the number of rows read in a chain:\n" + text_table(saved.by_length))
    if saved.audit:
        from analyses.results.transfers import brief  # which is slow to import

        print("\nIts audit on other data:\n" + text_table(brief(saved.audit)))


@probe.command()
@with_flags(query.FitQuery)
def fit(
    name: str,
    replace: ReplaceOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Fit a probe on a slice, and save it in the store."""
    _describe(analyses.fit_probe(store, name, replace=replace, **options), json)


@probe.command()
def ls(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the saved probes."""
    probes = featurestore.open(store).probes
    saved = [probes[name] for name in probes]
    if json:
        return print_json([item.summary() for item in saved])
    if not saved:
        return say("The store has no probes yet. Save one with `featurestore probe fit`.")
    rows = [
        {
            "probe": item.name,
            "model": item.model,
            "layer": item.layer,
            "train": item.training["query"]["train"],
            "metric": item.metric,
            "value": item.metrics[item.metric]["value"],
            "threshold": item.threshold,
            "level": item.level,
        }
        for item in saved
    ]
    print(text_table(rows))


@probe.command("show")
def show_probe(name: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show a probe's model, training slice, metrics and threshold."""
    saved = featurestore.open(store).probes[name]
    _describe(saved, json)
    for warning in saved.warnings + [caution.message for caution in saved.threshold_cautions()]:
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
    probes = featurestore.open(store).probes
    saved = {name: probes[name] for name in names or probes}
    spaces = {name: (p.weights_id, p.site) for name, p in saved.items() if p.direction is not None}
    # Probes that were named are refused if they do not match; in a table of all, their cell is empty.
    table = {
        a: {b: probes.cosine(a, b) if names or spaces.get(a, 0) == spaces.get(b, 1) else None for b in saved}
        for a in saved
    }
    if json:
        return print_json(table)
    print(text_table([{"": name, **row} for name, row in table.items()]) or "The store has no probes yet.")


@probe.command()
def rm(name: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Remove a probe and its steering measurements."""
    open_local(store).probes.remove(name)
    print_result({"removed": name}, json, f"Removed probe {name}.")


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
    featurestore.open(store).probes[name].save(out)
    print_result({"path": str(out)}, json, f"Wrote {out}.")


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
