"""`ls`, `show`, `sql` and `export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import featurestore
from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.store_options import SelectOptions
from featurestore.utils.column_names import distinct_names
from featurestore.utils.display import columns_text, text_table, visible
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say


def ls(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the datasets."""
    datasets = featurestore.open(store).datasets()
    if json:
        return print_json(datasets)
    if not datasets:
        return say("The store has no datasets yet. Add one with `ingest run --dataset capitals`.")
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


def show(name: str, model: ModelOption = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show a dataset's settings, the command that made it, its slices, first examples and skipped rows."""
    facts = featurestore.open(store).show(name, model=model)
    if json:
        return print_json(facts)
    lists = {key: facts.pop(key) for key in ("slices", "examples", "skipped")}
    notes, origin = facts.pop("notes"), facts.pop("origin") or {}
    facts["layers"] = format_layers(facts["layers"])
    facts["versions"] = ", ".join(f"{package} {number}" for package, number in facts["versions"].items())
    lines = [*facts.items(), ("command", origin.get("command"))]
    lines += [("source", f"{file['path']}, SHA-256 {file['sha256']}") for file in origin.get("files", ())]
    for key, value in (*lines, *(("note", note) for note in notes)):
        if value is not None:
            print(f"{key:12} {visible(str(value))}")
    for title, rows in lists.items():
        if rows:
            print(f"\n{'First examples' if title == 'examples' else title.capitalize()}\n{text_table(rows)}")


def sql(query: str, store: StoreOption = None, json: JsonOption = False) -> None:
    """Run one SELECT on the tables examples, chains and datasets."""
    opened = featurestore.open(store)
    if isinstance(opened, featurestore.Store):  # without pyarrow, which is slow to import
        names, rows = opened.snapshot().catalog.query(
            query, lambda relation: (relation.columns, relation.fetchall())
        )
    else:
        table = opened.sql(query)
        names, rows = table.column_names, list(zip(*(c.to_pylist() for c in table.columns), strict=True))
    if json:
        keys = distinct_names(names)
        return print_json([dict(zip(keys, row, strict=True)) for row in rows])
    print(columns_text(names, rows, digits=6))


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
    rows = featurestore.open(store).select(slice, **options)
    rows.export(out, replace=replace, text=text)
    if json:
        return print_json(
            {"path": str(out), "n_examples": len(rows), "layers": rows.layers, "width": rows.width}
        )
    print(f"Wrote {len(rows)} rows to {out}.")
