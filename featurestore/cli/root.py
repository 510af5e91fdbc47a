"""The `featurestore` command, which reads and maintains a store.

Other packages add subcommands through entry points, imported on use.
"""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from featurestore.catalog.slices import no_datasets
from featurestore.cli.common import (
    Commands,
    JsonOption,
    ModelOption,
    StoreOption,
    new_app,
    print_json,
    print_result,
    run_app,
)
from featurestore.cli.flags import with_flags
from featurestore.errors import DamageError, InputError, listing, suggestion
from featurestore.history.records import FOLDER
from featurestore.opening import open_local, opened
from featurestore.options import HistoryOptions, SelectOptions
from featurestore.store import Store
from featurestore.utils.column_names import distinct_names
from featurestore.utils.display import (
    columns_text,
    facts_text,
    human_bytes,
    option_words,
    text_table,
    visible,
)
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say
from featurestore.utils.version import __version__


@cache
def _added() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group="featurestore.commands")}


class _Commands(Commands):
    def list_commands(self, ctx: Any) -> list[str]:
        return [*self.commands, *(name for name in _added() if name not in self.commands)]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            if cmd_name not in _added():
                if not cmd_name.startswith("-"):
                    ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, self.list_commands(ctx))}")
                return None
            target = _added()[cmd_name].load()
            if not isinstance(target, typer.Typer):
                target, function = new_app(), target
                target.command(cmd_name)(function)
            self.commands[cmd_name] = typer.main.get_command(target)
        return self.commands[cmd_name]


app = new_app("Fit and audit probes of stored hidden states. `ingest run` fills the store.", cls=_Commands)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
def ls(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the datasets."""
    source = opened(store)
    datasets = source.datasets()
    if json:
        return print_json(datasets)
    if not datasets:
        return say(no_datasets(source.location if isinstance(source, Store) else None))
    rows = [
        {
            "dataset": item["dataset"],
            "model": item["model"],
            "examples": item["n_examples"],
            "label 1": None if item.get("target") else item["n_positive"],
            "1 means": f"({item['task']}: {item['target']})" if item.get("target") else item["label_means"],
            "layers": format_layers(item["layers"]),
            "width": item["width"],
            "positions": ", ".join(part["slice"] for part in item["slices"] if part["kind"] == "position"),
        }
        for item in datasets
    ]
    print(text_table(rows))


@app.command()
def show(name: str, model: ModelOption = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show a dataset's settings, the command that made it, its slices, first examples and skipped rows."""
    facts = opened(store).show(name, model=model)
    if json:
        return print_json(facts)
    lists = {key: facts.pop(key) for key in ("slices", "examples", "skipped")}
    notes, origin, judges = facts.pop("notes"), facts.pop("origin") or {}, facts.pop("judges", ())
    facts["layers"] = format_layers(facts["layers"])
    facts["versions"] = ", ".join(f"{package} {number}" for package, number in facts["versions"].items())
    lines = list(facts.items())
    for judge in judges:
        place = f" at {judge['server']}" if judge.get("server") else ""
        lines += [("judge", f"{judge['model']}{place}, {judge['n_rows']} rows"), ("rubric", judge["rubric"])]
    lines.append(("command", origin.get("command")))
    lines += [("source", f"{file['path']}, SHA-256 {file['sha256']}") for file in origin.get("files", ())]
    print(facts_text([*lines, *(("note", note) for note in notes)]))
    for title, rows in lists.items():
        if rows:
            print(f"\n{'First examples' if title == 'examples' else title.capitalize()}\n{text_table(rows)}")


@app.command()
def sql(query: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Run one SELECT on the tables examples, chains and datasets."""
    source = opened(store)
    if isinstance(source, Store):  # without pyarrow, which is slow to import
        names, rows = source.snapshot().catalog.query(
            query, lambda relation: (relation.columns, relation.fetchall())
        )
    else:
        table = source.sql(query)
        names, rows = table.column_names, list(zip(*(c.to_pylist() for c in table.columns), strict=True))
    if json:
        keys = distinct_names(names)
        return print_json([dict(zip(keys, row, strict=True)) for row in rows])
    print(columns_text(names, rows, digits=6))


@app.command()
@with_flags(SelectOptions)
def export(
    out: Annotated[
        Path, typer.Option(help="A .npz, .safetensors or .parquet file; .csv for metadata alone.")
    ],
    slice: Annotated[str | None, typer.Argument(help="The slice. Default: every dataset.")] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Add the text and prompt of each row's chain.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Write over an existing file.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Write a slice's states and metadata to a file."""
    rows = opened(store).select(slice, **options)
    rows.export(out, replace=replace, text=text)
    written = {"path": str(out), "n_examples": len(rows), "layers": rows.layers, "width": rows.width}
    print_result(written, json, f"Wrote {len(rows)} rows to {out}.")


_SHOWN = 30


@app.command()
@with_flags(HistoryOptions)
def history(
    id: Annotated[str | None, typer.Argument(help="Show this one result.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """List past results, newest first."""
    filters, source = HistoryOptions.of(options), opened(store)
    if id is not None:
        if options:
            raise InputError("An id names one result, so there is nothing to filter. Give the id alone.")
        answer = source.answer(id)
        return print_json(answer) if json else _show(answer)
    if json:
        return print_json(source.history_rows(filters))
    rows = source.history_rows(filters.model_copy(update={"limit": filters.limit or _SHOWN + 1}))
    if not rows:
        return say("No past result fits." if options else "No result has been recorded in this store yet.")
    shown = rows[: filters.limit or _SHOWN]
    print(text_table([_brief(row) for row in shown]))
    if len(shown) < len(rows):
        print(f"These are the newest {_SHOWN}. --limit and --offset give others.")
    most = max(shown, key=lambda row: row["n_on_test"] or 0)
    if (most["n_on_test"] or 0) > 1:
        print(f"\n{_times_tested(most)}")


def _brief(row: dict[str, Any]) -> dict[str, Any]:
    probe = [row["probe"]] if row.get("probe") and "probe" not in row["options"] else []
    return {
        "id": row["id"],
        "time (UTC)": row["time"][:16].replace("T", " "),
        "data": "changed" if row["changed"] else "same",
        "on test": row["n_on_test"],
        "result": row["headline"],
        "query": " ".join([row["operation"], *probe, *option_words(row["options"])]),
    }


def _times_tested(row: dict[str, Any]) -> str:
    said = f"{row['n_on_test']} different queries have been tested on {', '.join(row['test'])}."
    return visible(f"{said} The best of many is optimistic.")


def _show(row: dict[str, Any]) -> None:
    result, brief = row["result"], _brief(row)
    facts = [(key, brief[key]) for key in ("id", "time (UTC)", "query", "result")]
    facts += [("read", f"{d['dataset']} of {d['model']}, {d['fingerprint']}") for d in row["datasets"]]
    facts += [("read", f"{item['kind']} {item['name']}, {item['fingerprint']}") for item in result["inputs"]]
    facts += [("versions", ", ".join(f"{name} {number}" for name, number in result["versions"].items()))]
    facts += [("since then", change) for change in row["changes"] or ["Its data has not changed."]]
    facts += [("warning", warning) for warning in result["warnings"]]
    print(facts_text(facts))
    if (row["n_on_test"] or 0) > 1:
        print(f"\n{_times_tested(row)}")


@app.command()
def verify(
    repair: Annotated[bool, typer.Option("--repair", help="First restore damaged commits.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Check every file against its checksum, and list all damage."""
    damage = [vars(item) for item in open_local(store).verify(repair=repair)]
    print_result(damage, json, text_table(damage) or "Every file matches its checksum.")
    if damage:
        raise DamageError(
            f"Damaged files: {len(damage)}. For a dataset, run `featurestore copy BACKUP STORE`, or its ingest command "
            "with --repair, which recomputes only what is lost. For a commit, run `featurestore verify --repair`. "
            "`featurestore gc` deletes damaged results of the history."
        )


@app.command()
def rm(name: str, model: ModelOption = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Remove a dataset. `gc` then frees its space."""
    open_local(store).remove(name, model=model)
    print_result({"removed": name}, json, f"Removed {name}. `featurestore gc` frees its space.")


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also delete the blocks of running and resumable ingests.")
    ] = False,
    history_before: Annotated[
        str | None, typer.Option(metavar="DAY", help="Also delete the history from before this day, in UTC.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Delete the files that nothing uses any more."""
    garbage = open_local(store).gc(dry_run=dry_run, unfinished=unfinished, history_before=history_before)
    if json or not garbage:
        return print_result(garbage, json, "Nothing to delete.")
    sizes = defaultdict(list)
    for item in garbage:  # a year's results are one line
        sizes[FOLDER if item.path.startswith(f"{FOLDER}/") else item.path, item.reason].append(item.bytes)
    rows = [
        {
            "path": f"{path} ({len(files)})" if path == FOLDER else path,
            "size": human_bytes(sum(files)),
            "reason": reason,
        }
        for (path, reason), files in sizes.items()
    ]
    print(text_table(rows))
    print(f"{'Would free' if dry_run else 'Freed'} {human_bytes(sum(item.bytes for item in garbage))}.")


@app.command()
def copy(
    source: str,
    destination: str,
    dataset: Annotated[
        str | None, typer.Option(help="Only these datasets, with commas between. Default: all, and probes.")
    ] = None,
    model: ModelOption = None,
    result: Annotated[
        str | None,
        typer.Option(metavar="ID_OR_FILE", help="Only the datasets, layers and probes behind this result."),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace datasets that differ.")] = False,
    json: JsonOption = False,
) -> None:
    """Copy datasets from one store to another, folder or s3://…, and mend any that are damaged there."""
    copied = open_local(source).copy_to(
        destination, dataset=dataset, model=model, replace=replace, result=result
    )
    print_result(
        {"copied": copied},
        json,
        f"Copied {listing(copied)}." if copied else "The destination already has all of it.",
    )


def main() -> None:
    run_app(app, "featurestore")
