"""The `ingest` command."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, StoreOption, new_app, print_json, run_app
from featurestore.cli.flags import with_flags
from featurestore.display import text_table
from featurestore.errors import needs_extra
from featurestore.util import format_layers, human_bytes
from ingest import cli_monitor
from ingest.options import RunOptions

_SHOWN_TOKENS = 40

app = new_app("Run a model over labelled text once, and store what it computes.")


@app.command()
@with_flags(RunOptions)
def run(
    dataset: Annotated[
        str, typer.Option(help="A file, or cot_chains, arithmetic, capitals, logic_chains or cot_generated.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A hub id or a folder. Default: the store's model.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Store a dataset's hidden states. An interrupted run goes on where it stopped."""
    with needs_extra("ingest"):
        result = ingest.run(dataset, store=store, model=model, **options)
    if json:
        return print_json(asdict(result))
    if result.tokens:
        print(text_table(result.tokens[:_SHOWN_TOKENS]))
        if len(result.tokens) > _SHOWN_TOKENS:
            print(f"… and {len(result.tokens) - _SHOWN_TOKENS} more; --json lists them all.")
    print(
        f"{result.dataset} ({result.status}): {result.n_examples} examples, layers "
        f"{format_layers(result.layers)}, width {result.width}, about {human_bytes(result.disk_bytes)} on disk."
    )


app.command()(cli_monitor.lens)
app.command()(cli_monitor.steer)


def main() -> None:
    run_app(app, "ingest")
