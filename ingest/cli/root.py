"""The `ingest` command."""

from itertools import islice, starmap
from typing import Annotated, Any

import typer

import ingest
from featurestore.cli.common import JsonOption, StoreOption, new_app, print_json, print_result, run_app
from featurestore.cli.flags import with_flags
from featurestore.utils.display import human_bytes, text_table, visible
from featurestore.utils.layer_lists import format_layers
from ingest.cli.monitors import DeviceOption
from ingest.grading.labels import reference_line
from ingest.options import (
    BaselineOptions,
    CheckOptions,
    GenerateOptions,
    JudgeOptions,
    RunOptions,
    SteerOptions,
)

_SHOWN_TOKENS = 40
_SHOWN_REFERENCES = 8

ModelOption = Annotated[str | None, typer.Option(help="A hub id or a folder. Default: the store's model.")]

app = new_app("Run a model over labelled text once, and store what it computes.")


@app.command()
@with_flags(RunOptions)
def run(
    dataset: Annotated[
        str, typer.Option(help="A file, or cot_chains, arithmetic, capitals, logic_chains or cot_generated.")
    ],
    model: ModelOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Store a dataset's hidden states. An interrupted run goes on where it stopped."""
    _print(ingest.run(dataset, store=store, model=model, **options), json)


@app.command()
@with_flags(GenerateOptions)
def generate(
    dataset: Annotated[
        str, typer.Option(help="A file of questions, or the log of an evaluation or a batch.")
    ],
    model: ModelOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Let the model answer questions, grade its responses, and store their states and its confidence."""
    result = ingest.generate(dataset, store=store, model=model, **options)
    if result.references and not json:
        shown = islice(result.references.items(), _SHOWN_REFERENCES)
        print(f"Grader: {result.grader}", "References, as they were read:", sep="\n")
        print(*starmap(reference_line, shown), "", sep="\n")
    _print(result, json)


@app.command()
@with_flags(BaselineOptions)
def baselines(
    name: Annotated[str, typer.Argument(help="A stored dataset.")],
    model: Annotated[str | None, typer.Option(help="Its model, where the store has several.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Add strong baselines to a stored dataset, for the audit. An interrupted run goes on where it stopped."""
    print_result(ingest.baselines(name, store=store, model=model, **options), json)


def _print(result: "ingest.IngestResult", json: bool) -> None:
    if json:
        return print_json(result)
    for chain in result.prompts:
        lines = map(visible, chain["marked"].split("\n"))
        print(f"The prompt of chain {visible(chain['chain_id'])}:", *lines, "", sep="\n")
    if result.tokens:
        print(text_table(result.tokens[:_SHOWN_TOKENS]))
        if len(result.tokens) > _SHOWN_TOKENS:
            print(f"… and {len(result.tokens) - _SHOWN_TOKENS} more; --json lists them all.")
    print(
        f"{result.dataset} ({result.status}): {result.n_examples} examples, layers "
        f"{format_layers(result.layers)}, width {result.width}, about {human_bytes(result.disk_bytes)} on disk."
    )


@app.command()
@with_flags(JudgeOptions)
def judge(
    name: Annotated[str, typer.Argument(help="The dataset.")],
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Have a model label a dataset by a rubric, or only the responses that the grader left undecided."""
    print_result(ingest.judge(name, store=store, **options), json)


@app.command()
@with_flags(CheckOptions)
def check(
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Default: random weights.")] = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Check that this machine and model give the right states, and say how fast. Exits with 1 if they do not."""
    result = ingest.check(model, **options)
    print_result(result, json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def lens(
    dataset: Annotated[str, typer.Option(help="A stored dataset, or several with commas between.")],
    model: Annotated[str | None, typer.Option(help="The model, where the store has several.")] = None,
    device: DeviceOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Compute a stored lens again.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Store each example's 50 likeliest next tokens at each layer, for features=tokens."""
    statuses = ingest.lens(dataset, store=store, model=model, device=device, replace=replace)
    print_result(
        statuses, json, "\n".join(f"The logit lens of {name} is {one}." for name, one in statuses.items())
    )


@app.command()
@with_flags(SteerOptions)
def steer(store: StoreOption = None, json: JsonOption = False, **options: Any) -> None:
    """Add a saved probe's direction to the model's states, and store what its answers do."""
    rows = ingest.steer(store=store, **options).to_pylist()
    print_result(
        rows,
        json,
        f"Stored {len(rows)} measurements. `featurestore steering {options['probe']}` shows the curve.",
    )


def main() -> None:
    run_app(app, "ingest")
