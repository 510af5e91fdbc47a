"""`ingest check`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, print_json
from featurestore.cli.flags import with_flags
from featurestore.errors import needs_extra
from ingest.options import CheckOptions


@with_flags(CheckOptions)
def check(
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Default: random weights.")] = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Check that this machine and model give the right states, and say how fast. Exits with 1 if they do not."""
    with needs_extra("ingest"):
        result = ingest.check(model, **options)
    if json:
        print_json(result.to_dict())
    else:
        print(result)
    raise typer.Exit(0 if result.ok else 1)
