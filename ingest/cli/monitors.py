"""`ingest lens`, `ingest steer` and `featurestore score`."""

from __future__ import annotations

import os
import sys
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, ModelOption, StoreOption, print_json
from featurestore.cli.flags import flag, with_flags
from featurestore.errors import InputError, needs_extra
from ingest.options import LiveOptions, ScoreOptions, SteerOptions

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


class _ScoreFlags(LiveOptions, ScoreOptions):
    pass


@with_flags(_ScoreFlags)
def score(
    data: Annotated[
        str,
        typer.Argument(
            metavar="FILE_OR_TEXT", help="A file, the text itself, messages in JSON, or - for stdin."
        ),
    ],
    probe: Annotated[str, typer.Option(help="The saved probe.")],
    generate: Annotated[
        bool, typer.Option("--generate", help="Let the model respond, and score each token as it is written.")
    ] = False,
    tokens: Annotated[bool, typer.Option("--tokens", help="List every token's score and weight.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the probe's model is, if it has moved.")] = None,
    device: DeviceOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Score a text or a conversation with a saved probe, or the model's response while it writes it."""
    if data == "-":
        data = _standard_input(options.pop("encoding", None))
    kind: Any = LiveOptions if generate else ScoreOptions
    if others := [flag(name) for name in options if name not in kind.model_fields]:
        remedy = "is not for --generate. Leave it out" if generate else "is for --generate. Add that"
        raise InputError(f"{others[0]} {remedy}.")
    kind.of(options)
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    with needs_extra("ingest"):
        if generate:
            from ingest.cli.live import show

            monitor = ingest.Monitor(probe, store=store, model=model, device=device)
            return show(monitor.generate(data, **options), json, color, tokens)
        result = ingest.score(data, probe=probe, store=store, model=model, device=device, **options)
    if json:
        return print_json(result.to_dict())
    print(result.text(color, tokens))


def _standard_input(encoding: str | None) -> str:
    try:
        return sys.stdin.buffer.read().decode(encoding or "utf-8").lstrip("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        raise InputError(
            f"Standard input is not valid {encoding or 'UTF-8'} ({error}). Convert it, or name its encoding with "
            "--encoding, such as cp1252 or utf-16."
        ) from None
