"""`ingest run`: from labelled text to a committed dataset.

A repeat of a stored ingest is known before torch is imported, so the stages that need torch are imported on use.
"""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from featurestore.errors import needs_extra
from featurestore.opening import StoreLike, local_location, open_local
from featurestore.options import takes
from featurestore.storage.records import StatesRecord
from featurestore.utils.progress import say
from ingest.datasets.builtin import cot_generated
from ingest.datasets.sources import load_source
from ingest.layouts.chains import refuse
from ingest.options import RunOptions
from ingest.prompts import preview, settings
from ingest.prompts.request import Request, command_of

if TYPE_CHECKING:
    from ingest.workers.responding import Written


@dataclass(frozen=True)
class IngestResult:
    """What `run` did."""

    dataset: str
    model: str
    status: str  # stored, unchanged, repaired or dry-run
    n_examples: int
    n_chains: int
    layers: list[int]
    width: int
    label_means: str
    computed_chains: int = 0
    reused_chains: int = 0  # held by the store, or finished by an interrupted run
    skipped: list[dict[str, str]] = field(default_factory=list)
    disk_bytes: int = 0  # an estimate
    tokens: list[dict[str, Any]] = field(default_factory=list, repr=False)  # of a dry run
    prompts: list[dict[str, Any]] = field(default_factory=list, repr=False)  # of one with show_prompt


@takes(RunOptions)
def run(
    dataset: Any, *, store: StoreLike = None, model: Any = None, tokenizer: Any = None, **options: Any
) -> IngestResult:
    """Run a model over a dataset once, and store its states.

    Args:
        dataset: A built-in name, a file, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
        store: Where to write. Default: `FEATURESTORE`, else `./store`.
        model: A hub id, a folder, or a loaded transformers model. Default: the store's model.
        tokenizer: That of a loaded model, if it is not found.

    Returns:
        What was stored, and how many chains were computed or reused.

    Raises:
        InputError: If the data can be read in several ways, or has rows that cannot be used.
        NotFoundError: If the file, the model or a layer does not exist.
        ConflictError: If the name is taken by other content or settings, and `replace` is not set.
    """
    location, asked = local_location(store), RunOptions.of(options)
    with needs_extra("ingest"):
        source = load_source(dataset, asked)
        request = Request(source, settings.prompt_settings(source, asked), location, model, tokenizer, asked)
        if result := repeated(request):
            return result
        request.settle()
        if not source.chains:
            from ingest.forward.decoding import Decoder

            decode = Decoder(request.model.weights, asked.batch_tokens, say).run
            request.source = cot_generated(
                decode, request.model.tokenizer, asked.n, asked.seed, asked.temperature
            )
        return ingested(request, {"made_by": command_of(request, "run", dataset, asked)})


def repeated(request: Request) -> IngestResult | None:
    """If this very request made the stored dataset, and that is whole."""
    old, options = request.old, request.options
    if old is None or request.key is None or options.dry_run:
        return None
    if old.metadata.as_written(options.replace).request != request.key or not request.is_whole(old):
        return None
    if request.source.bad and not options.skip_bad:
        raise refuse(request.source.bad)
    say(f"{old.title} is already stored, with the same content and settings. Nothing to do.")
    if old.metadata.relabelled:
        say("It keeps the labels that `relabel` or a judge gave it. --replace brings back the source's.")
    open_local(request.before.storage.url).refresh()
    return _result(request, old.states, old.metadata.n_chains, "unchanged")


def ingested(request: Request, notes: dict[str, Any], written: Written | None = None) -> IngestResult:
    """Plan a settled request, and store it or show it. `notes` are more fields of the dataset's record."""
    from ingest.workers.storing import store

    plan = request.plan()
    states = request.states(plan, **({"responses": written.mark} if written else {}))
    n_chains, title = len(plan.chains), f"Dataset {request.name!r} of {request.ref.name}"
    if request.options.dry_run:
        prompts = preview.whole_prompts(plan, wanted) if (wanted := request.options.show_prompt) else []
        tokens = preview.chosen_tokens(plan, request.model.tokenizer)
        return replace(_result(request, states, n_chains, "dry-run"), tokens=tokens, prompts=prompts)
    began = time.monotonic()
    status, computed = store(request, plan, states, notes, written)
    if written and written.checkpoints:
        written.checkpoints.release()
    if status != "unchanged":
        say(
            f"{title} is {status}: {states.n_rows} × {len(states.layers)} × {states.width} in "
            f"{time.monotonic() - began:.1f} s. Computed {computed} chains and reused {n_chains - computed}."
        )
    else:
        say(f"{title} is already stored" + (", by another process." if computed else ". Nothing to do."))
    del plan  # the catalog needs as much memory again
    open_local(request.before.storage.url).refresh()
    return _result(request, states, n_chains, status, computed)


def _result(
    request: Request, states: StatesRecord, n_chains: int, status: str, computed: int = 0
) -> IngestResult:
    # How well real states compress.
    bytes_a_value = 1.9 if states.dtype == "bfloat16" and states.prompt["read"] != "mean" else 3.7
    return IngestResult(
        dataset=request.name,
        model=request.ref.name,
        status=status,
        n_examples=states.n_rows,
        n_chains=n_chains,
        layers=states.layers,
        width=states.width,
        label_means=request.source.label_means,
        computed_chains=computed,
        reused_chains=0 if status == "dry-run" else n_chains - computed,
        skipped=[asdict(row) for row in request.source.bad],
        disk_bytes=int(states.n_rows * len(states.layers) * states.width * bytes_a_value),
    )
