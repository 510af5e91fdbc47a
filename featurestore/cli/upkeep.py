"""`verify`, `rm`, `gc` and `copy`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated

import typer

from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_json
from featurestore.errors import DamageError, listing
from featurestore.history.records import FOLDER
from featurestore.opening import open_local
from featurestore.utils.display import human_bytes, text_table


def verify(
    repair: Annotated[bool, typer.Option("--repair", help="First restore damaged commits.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Check every file against its checksum, and list all damage."""
    damage = [asdict(item) for item in open_local(store).verify(repair=repair)]
    if json:
        print_json(damage)
    else:
        print(text_table(damage) or "Every file matches its checksum.")
    if damage:
        raise DamageError(
            f"Damaged files: {len(damage)}. For a dataset, run `featurestore copy BACKUP STORE`, or its ingest command "
            "with --repair, which recomputes only what is lost. For a commit, run `featurestore verify --repair`. "
            "`featurestore gc` deletes damaged answers of the history."
        )


def rm(name: str, model: ModelOption = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Remove a dataset. `gc` then frees its space."""
    open_local(store).remove(name, model=model)
    if json:
        return print_json({"removed": name})
    print(f"Removed {name}. `featurestore gc` frees its space.")


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also delete the blocks of running and resumable ingests.")
    ] = False,
    history_before: Annotated[
        str | None, typer.Option(metavar="DAY", help="Also delete the answers from before this day, in UTC.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Delete the files that nothing uses any more."""
    garbage = open_local(store).gc(dry_run=dry_run, unfinished=unfinished, history_before=history_before)
    if json:
        return print_json([asdict(item) for item in garbage])
    if not garbage:
        return print("Nothing to delete.")
    sizes = defaultdict(list)
    for item in garbage:  # a year's answers are one line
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
    if json:
        return print_json({"copied": copied})
    print(f"Copied {listing(copied)}." if copied else "The destination already has all of it.")
