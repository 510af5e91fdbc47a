"""`featurestore score`."""

from __future__ import annotations  # naming a class of `ingest` would import torch

import dataclasses
import os
import sys
from collections import deque
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, StoreOption, print_json
from featurestore.cli.flags import flag, with_flags
from featurestore.errors import InputError
from featurestore.utils.display import visible
from ingest.options import LiveOptions, ScoreOptions

DeviceOption = Annotated[str | None, typer.Option(help="cpu, mps, cuda, cuda:N or spread. Default: best.")]


class _ScoreFlags(LiveOptions, ScoreOptions):
    pass


@with_flags(_ScoreFlags)
def score(
    data: Annotated[
        str,
        typer.Argument(
            metavar="FILE_OR_TEXT", help="A file or a log, the text itself, messages in JSON, or - for stdin."
        ),
    ],
    probe: Annotated[str, typer.Option(help="A saved probe's name, or its file.")],
    out: Annotated[
        str | None, typer.Option(help="Write one row for each input to this .jsonl, .csv or .parquet file.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Write over the file of --out.")] = False,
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
    if out and generate:
        raise InputError("--out is not for --generate. Leave it out, or redirect the output of --json.")
    if out:
        from featurestore.catalog.export import TABLE_WRITERS, writable

        writable(out, replace, TABLE_WRITERS)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    given: dict[str, Any] = {"probe": probe, "store": store, "model": model, "device": device}
    if generate:
        return _show_live(ingest.Monitor(**given).generate(data, **options), json, colour, tokens)
    result = ingest.score(data, **given, **options)
    if out:
        result.save(out, replace)
    if json:
        return print_json(result.to_dict())
    by_row = dataclasses.replace(result, scores_chains=True)  # the file has no row for a read point
    written = f"Wrote {len(result.chains)} rows to {out}. {by_row.summary()}"
    print(visible(written) if out and not tokens else result.text(colour, tokens))


def _show_live(response: ingest.Generation, json: bool, colour: bool, tokens: bool) -> None:
    """The response and its score, as they are written."""
    from ingest.monitoring.results import passage_lines, token_table

    if json:
        deque(response, maxlen=0)
        return print_json(response.to_dict())
    if colour and response.threshold is not None:
        _redraw(response, response.threshold)
    else:
        print(f"{'score':>8}  flag  token")
        for event in response:
            print(f"{_score(event):>8}  {'FLAG' if event.flagged else '':4}  {event.token!r}", flush=True)
    scored = response.scored
    print(*passage_lines(scored.chains[0], scored.threshold if colour else None), sep="\n")
    if tokens:
        print(token_table(scored.chains[0].reads))
    print(response.verdict())


def _score(event: ingest.Event) -> str:
    return "" if event.score is None else f"{event.score:.3f}"


def _redraw(response: ingest.Generation, threshold: float) -> None:
    """The last 200 tokens, each coloured by the chain's score at it, and below them the latest score."""
    from rich.live import Live
    from rich.text import Text

    from ingest.monitoring.results import painted

    shown, reach = deque[Text](maxlen=200), 0.0
    with Live(transient=True, refresh_per_second=8) as screen:
        for event in response:
            distance = 0 if event.score is None else event.score - threshold
            reach = max(reach, abs(distance))
            shown.append(Text.from_ansi(painted(event.token, distance / (reach or 1))))
            status = f"\nscore {_score(event) or 'none yet'}, live threshold {threshold:.3f}"
            screen.update(Text.assemble(*shown, status, ("  FLAG" if event.flagged else "", "bold red")))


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
