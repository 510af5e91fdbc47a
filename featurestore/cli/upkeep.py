"""`verify`, `rm`, `gc` and `copy`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_json
from featurestore.display import text_table
from featurestore.errors import DamageError, listing
from featurestore.opening import open_local
from featurestore.util import human_bytes


def verify(
    repair: Annotated[bool, typer.Option("--repair", help="First restore damaged commits.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Check every file against its checksum, and list all damage."""
    found = [asdict(item) for item in open_local(store).verify(repair=repair)]
    if json:
        print_json(found)
    else:
        print(text_table(found) or "Every file matches its checksum.")
    if found:
        raise DamageError(
            f"Damaged files: {len(found)}. For a dataset, run its ingest command again with --repair, which "
            "recomputes only what is lost. For a commit, run `featurestore verify --repair`."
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
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Delete the files that nothing uses any more."""
    garbage = open_local(store).gc(dry_run=dry_run, unfinished=unfinished)
    if json:
        return print_json([asdict(item) for item in garbage])
    if not garbage:
        return print("Nothing to delete.")
    print(text_table([{"path": g.path, "size": human_bytes(g.bytes), "reason": g.reason} for g in garbage]))
    print(f"{'Would free' if dry_run else 'Freed'} {human_bytes(sum(item.bytes for item in garbage))}.")


def copy(
    source: str,
    destination: str,
    dataset: Annotated[
        str | None, typer.Option(help="Only these datasets. Default: all, and probes.")
    ] = None,
    model: ModelOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace datasets that differ.")] = False,
    json: JsonOption = False,
) -> None:
    """Copy datasets from one store to another, folder or s3://…."""
    copied = open_local(source).copy_to(destination, dataset=dataset, model=model, replace=replace)
    if json:
        return print_json({"copied": copied})
    print(f"Copied {listing(copied)}." if copied else "The destination already has all of it.")
