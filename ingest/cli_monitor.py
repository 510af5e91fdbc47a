"""`ingest lens`, `ingest steer` and `featurestore score`."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.errors import needs_extra
from ingest.options import ScoreOptions, SteerOptions

DeviceOption = Annotated[str | None, typer.Option(help="cpu, mps, cuda, cuda:N or spread. Default: best.")]


def lens(
    dataset: Annotated[str, typer.Option(help="A stored dataset, or several with commas between.")],
    model: ModelOption = None,
    device: DeviceOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Compute a stored lens again.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Store each example's 50 likeliest next tokens at each layer, for features=tokens."""
    with needs_extra("ingest"):
        statuses = ingest.lens(dataset, store=store, model=model, device=device, replace=replace)
    if json:
        return print_json(statuses)
    for name, status in statuses.items():
        print(f"The logit lens of {name} is {status}.")


@with_flags(SteerOptions)
def steer(store: StoreOption = None, json: JsonOption = False, **options: Any) -> None:
    """Add a saved probe's direction to the model's states, and store what its answers do."""
    with needs_extra("ingest"):
        table = ingest.steer(store=store, **options)
    if json:
        return print_json(table.to_pylist())
    print(f"Stored {len(table)} measurements. `featurestore steering {options['probe']}` shows the curve.")


@with_flags(ScoreOptions)
def score(
    data: Annotated[
        str, typer.Argument(metavar="FILE_OR_TEXT", help="A file, the text itself, or - for stdin.")
    ],
    probe: Annotated[str, typer.Option(help="The saved probe.")],
    model: Annotated[str | None, typer.Option(help="Where the probe's model is, if it has moved.")] = None,
    device: DeviceOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Score new text with a saved probe, and mark the suspect steps."""
    with needs_extra("ingest"):
        result = ingest.score(
            sys.stdin.read() if data == "-" else data,
            probe=probe,
            store=store,
            model=model,
            device=device,
            **options,
        )
    if json:
        return print_json(result.to_dict())
    print(result.text(colour=sys.stdout.isatty()))
