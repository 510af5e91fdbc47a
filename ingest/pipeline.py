"""`ingest run`: from labelled text to a committed dataset.

A repeat of a stored ingest is known before torch is imported, so the stages that need torch are imported on use.
"""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, needs_extra
from featurestore.opening import StoreLike
from featurestore.options import takes
from featurestore.storage import commits
from featurestore.storage.datasets import Dataset, check_name
from featurestore.storage.objects import connect
from featurestore.storage.records import StatesRecord
from featurestore.store import Store
from featurestore.utils.locations import local_location
from featurestore.utils.progress import say
from ingest.datasets.sources import load_source
from ingest.layouts.chains import Source, refuse
from ingest.models.defaults import choose_dtype, choose_model
from ingest.options import RunOptions
from ingest.prompts import preview, repeats
from ingest.prompts.command import with_command
from ingest.prompts.request import Request
from ingest.prompts.settings import PromptSettings, prompt_settings

if TYPE_CHECKING:
    from ingest.prompts.plan import Plan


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

    `dataset` is a built-in name, a file, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
    `model` is a hub id, a folder, or a loaded transformers model, with its `tokenizer` if that is not found.
    """
    location, asked = local_location(store), RunOptions.of(options)
    with needs_extra("ingest"):
        before = snapshot_of(location)
        request = _request(dataset, model, tokenizer, asked, before)
        old = before.find(request.name, request.model.name)
        if old and not asked.dry_run and is_repeat(request, old, before):
            result = repeated(request, old)
        else:
            result = _ingest(with_command(request, "run", dataset, asked), old, before)
        if not asked.dry_run:  # here, as the catalog needs as much memory as the plan did
            Store(location).refresh()
        return result


def snapshot_of(location: str) -> Snapshot:
    """The store is not created until there is something to write to it."""
    storage = connect(location)
    return Snapshot(storage, commits.latest(storage) if commits.exists(storage) else commits.Commit())


def _request(data: Any, model: Any, tokenizer: Any, options: RunOptions, before: Snapshot) -> Request:
    source = load_source(data, options)
    return request_for(source, prompt_settings(source, options), model, tokenizer, options, before)


def request_for(
    source: Source,
    settings: PromptSettings,
    model: Any,
    tokenizer: Any,
    options: RunOptions,
    before: Snapshot,
) -> Request:
    if options.show_prompt and not options.dry_run:
        raise InputError("--show-prompt is part of a dry run. Add --dry-run, or leave it out.")
    if not (options.name or source.name):
        raise InputError("Data from Python needs a name for its dataset. Pass name=.")
    name = check_name(options.name or source.name or "")
    ref = choose_model(model, tokenizer, options, before.datasets, name)
    old = before.find(name, ref.name)
    if old and old.metadata.confidence:  # once a dataset has it, it keeps it
        options = options.model_copy(update={"confidence": True})
    peers = [old] if old else [item for item in before.datasets if item.model == ref.name]
    return Request.of(name, source, settings, ref, choose_dtype(ref, options, peers), options)


def is_repeat(request: Request, old: Dataset, before: Snapshot) -> bool:
    is_same = bool(request.key) and old.metadata.as_written(request.options.replace).request == request.key
    lacks_confidence = request.options.confidence and not old.metadata.confidence
    return is_same and not lacks_confidence and repeats.is_whole(old, before, request.options)


def repeated(request: Request, old: Dataset) -> IngestResult:
    if request.source.bad and not request.options.skip_bad:
        raise refuse(request.source.bad)
    say(f"{old.title} is already stored, with the same content and settings. Nothing to do.")
    if old.metadata.relabelled:
        say("It keeps the labels that `relabel` gave it. --replace brings back the source's.")
    return _result(request, old.states, old.metadata.n_chains, "unchanged")


def _ingest(request: Request, old: Dataset | None, before: Snapshot) -> IngestResult:
    from ingest.models import loading
    from ingest.prompts import dataset_plan

    shape, weights = loading.load_shape(request.model), None
    layers, tokenizer = (
        dataset_plan.layers_to_keep(request.options, shape),
        loading.load_tokenizer(request.model),
    )
    if not request.source.chains:
        request, weights = _written_by_the_model(request, tokenizer)
    request = repeats.settle(request, tokenizer, old, before)
    plan = dataset_plan.plan_source(request, tokenizer, shape)
    states = dataset_plan.describe_states(request, plan, layers, shape, old)
    if request.options.dry_run:
        return previewed(request, plan, states, tokenizer)
    return stored(request, plan, states, before, weights, {})


def previewed(request: Request, plan: Plan, states: StatesRecord, tokenizer: Any) -> IngestResult:
    result = _result(request, states, len(plan.chains), "dry-run")
    prompts = preview.whole_prompts(plan, wanted) if (wanted := request.options.show_prompt) else []
    return replace(result, tokens=preview.chosen_tokens(plan, tokenizer), prompts=prompts)


def _written_by_the_model(request: Request, tokenizer: Any) -> tuple[Request, Any]:
    """The request with the chains of `cot_generated`, and the model that was loaded to write them."""
    from ingest.datasets.generated import cot_generated
    from ingest.forward.decoding import Decoder
    from ingest.models import loading

    options = request.options
    weights = loading.load_model(request.model, options.device, request.dtype, options.attention)
    decode = Decoder(weights, options.batch_tokens, say).run
    source = cot_generated(decode, tokenizer, options.n, options.seed, options.temperature)
    return replace(request, source=source), weights


def stored(
    request: Request,
    plan: Plan,
    states: StatesRecord,
    before: Snapshot,
    weights: Any,
    files: dict[str, bytes],
) -> IngestResult:
    from ingest.models.devices import choose_device
    from ingest.workers.storing import store

    if not request.options.scheduler:
        choose_device(request.options.device)
    began = time.monotonic()
    status, computed = store(request, plan, states, before, weights, files)
    n_chains, title = len(plan.chains), f"Dataset {request.name!r} of {request.model.name}"
    if status != "unchanged":
        say(
            f"{title} is {status}: {states.n_rows} × {len(states.layers)} × {states.width} in "
            f"{time.monotonic() - began:.1f} s. Computed {computed} chains and reused {n_chains - computed}."
        )
    else:
        say(f"{title} is already stored" + (", by another process." if computed else ". Nothing to do."))
    result = _result(request, states, n_chains, status)
    return replace(result, computed_chains=computed, reused_chains=n_chains - computed)


def _result(request: Request, states: StatesRecord, n_chains: int, status: str) -> IngestResult:
    return IngestResult(
        dataset=request.name,
        model=request.model.name,
        status=status,
        n_examples=states.n_rows,
        n_chains=n_chains,
        layers=states.layers,
        width=states.width,
        label_means=request.source.label_means,
        reused_chains=n_chains if status == "unchanged" else 0,
        skipped=[asdict(row) for row in request.source.bad],
        disk_bytes=preview.disk_bytes(states),
    )
