"""From a request to its plan and the record of its states, telling the user what was found."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from featurestore.errors import FeatureStoreWarning, NotFoundError
from featurestore.storage.records import StatesRecord
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say
from featurestore.utils.version import versions
from featurestore.writing.dataset_writer import states_record
from ingest.layouts.chains import BadRow, Chain, refuse
from ingest.prompts.chats.template import DEFAULT_DATE, prints_date
from ingest.prompts.plan import Plan, check_tokens, make_plan, template_for
from ingest.prompts.request import Request
from ingest.prompts.responses import open_ended, question_prompt
from ingest.prompts.settings import TurnFields, Unreadable


def settled(request: Request) -> Request:
    """With the layers and the date, which depend on the model and its tokenizer."""
    options, source, settings = request.options, request.source, request.settings
    possible = range(0 if options.site == "residual" else 1, request.model.shape.last_layer + 1)
    layers = sorted(options.layers or possible)
    if absent := [layer for layer in layers if layer not in possible]:
        raise NotFoundError(
            f"The model has {options.site} layers {format_layers(possible)}, not layer "
            f"{format_layers(absent)}. Change --layers."
        )
    date = None
    if prints_date(request.model.tokenizer, settings):
        date = settings.date or (request.old and request.old.states.prompt.get("date")) or DEFAULT_DATE
        source.notes.append(
            f"The chat template prints the date, which is fixed at {date}; --chat-date sets it."
        )
    elif settings.date:
        source.notes.append("The chat template does not ask for the date, so --chat-date has no effect.")
    has_ids = bool(source.chains) and all(chain.input_ids for chain in source.chains)
    settings = replace(settings, date=date, token_ids=has_ids or None)
    return replace(request, settings=settings, options=options.model_copy(update={"layers": layers}))


def question_prompts(request: Request) -> list[Any]:
    """The tokens of each question's prompt. One that the model cannot answer goes to the source's bad rows."""
    source, settings, model = request.source, request.settings, request.model
    chat_template = template_for(model.tokenizer, settings, model.ref.name)
    prompts, kept, faults = [], [], set(source.bad)
    for chain in source.chains:
        try:
            ids = open_ended([question_prompt(chain, settings, chat_template)], model.tokenizer)[0].ids
            check_tokens(ids, model.shape, to_follow=1)
        except Unreadable as reason:
            faults.add(BadRow(chain.origin, str(reason)))
        else:
            prompts.append(ids)
            kept.append(chain)
    source.chains, source.bad = kept, sorted(faults, key=BadRow.place)
    return prompts


def _taken(chains: list[Chain]) -> Iterator[Chain]:
    """Removes each chain from the list as it is used, so that no text is held both there and in the plan."""
    chains.reverse()
    while chains:
        yield chains.pop()


def plan_source(request: Request) -> Plan:
    """Takes the source's chains, and adds those that cannot be read to its bad rows."""
    source, name, model, options = request.source, request.name, request.model, request.options
    has_turns = (request.settings.chat and source.kind != "responses") or source.kind == "completions"
    turn_fields = TurnFields.beside(source.chains) if has_turns else None
    if turn_fields and turn_fields != TurnFields():
        source.notes.append(
            f"The data's own columns keep their names, so a turn's fields are {' and '.join(turn_fields)}."
        )
    chains, settings = _taken(source.chains), request.settings
    plan = make_plan(
        chains, settings, model.tokenizer, model.shape, name, model.ref.name, turn_fields, options.confidence
    )
    source.bad = sorted(source.bad + plan.bad, key=BadRow.place)
    warn(source.warnings + plan.warnings)  # before a refusal too, whose cause one of them may name
    if source.bad and not (options.skip_bad and len(plan.examples)):
        raise refuse(source.bad)
    request.tell()
    warn([f"Skipped {row.origin}: {row.reason}" for row in source.bad[:10]])
    if len(source.bad) > 10:
        warn([f"Skipped {len(source.bad)} rows in all. `featurestore show {name}` lists them."])
    labels = plan.examples["label"].to_numpy()
    meaning = (
        source.label_means if source.label_means != "unknown" else "unknown: say what with --label-means"
    )
    counts = f"; {(labels == 1).sum()} labelled 1, {(labels == 0).sum()} labelled 0. Label 1 means {meaning}"
    say(f"{name}: {len(labels)} examples in {len(plan.chains)} chains{'' if source.target else counts}.")
    return plan


def warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, FeatureStoreWarning, stacklevel=6)  # the caller of `run` or `generate`


def describe_states(request: Request, plan: Plan, **more: str) -> StatesRecord:
    model = request.model
    if (
        model.ref.is_hooked
    ):  # what a hook does cannot be hashed, so its states get a mark that no others share
        more["hooks"] = uuid.uuid4().hex
    return states_record(
        n_rows=len(plan.examples),
        layers=request.options.layers or (),
        width=model.shape.width,
        content=plan.content(),
        weights_id=model.ref.weights_id,
        dtype=model.dtype,
        site=request.options.site,
        prompt=request.settings.record(),
        last_layer=model.shape.last_layer,
        source=model.ref.source,
        versions=versions("torch", "transformers"),
        **more,
    )
