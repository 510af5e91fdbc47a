"""From a request to its plan and the record of its states, telling the user what was found."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from featurestore.errors import ConflictError, FeatureStoreWarning, NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import StatesRecord
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say
from featurestore.utils.version import versions
from featurestore.writing.dataset_writer import states_record
from ingest.layouts.chains import BadRow, Chain, refuse
from ingest.models.shapes import Shape
from ingest.options import RunOptions
from ingest.prompts.plan import Plan, check_tokens, make_plan, template_for
from ingest.prompts.request import Request
from ingest.prompts.responses import open_ended, question_prompt
from ingest.prompts.settings import Unreadable


def layers_to_keep(options: RunOptions, shape: Shape) -> list[int]:
    possible = range(0 if options.site == "residual" else 1, shape.last_layer + 1)
    layers = sorted(options.layers or possible)
    if absent := [layer for layer in layers if layer not in possible]:
        raise NotFoundError(
            f"The model has {options.site} layers {format_layers(possible)}, not layer "
            f"{format_layers(absent)}. Change --layers."
        )
    return layers


def _taken(chains: list[Chain]) -> Iterator[Chain]:
    """Removes each chain from the list as it is used, so that no text is held both there and in the plan."""
    chains.reverse()
    while chains:
        yield chains.pop()


def question_prompts(request: Request, tokenizer: Any, shape: Shape) -> list[Any]:
    """The tokens of each question's prompt. One that the model cannot answer goes to the source's bad rows."""
    source, settings = request.source, replace(request.settings, date=request.date)
    chat_template = template_for(tokenizer, settings, request.model.name)
    prompts, faults = [], set(source.bad)
    kept: list[Chain] = []
    for chain in source.chains:
        try:
            ids = open_ended([question_prompt(chain, settings, chat_template)], tokenizer)[0].ids
            check_tokens(ids, shape, to_follow=1)
        except Unreadable as reason:
            faults.add(BadRow(chain.origin, str(reason)))
        else:
            prompts.append(ids)
            kept.append(chain)
    source.chains, source.bad = kept, sorted(faults, key=BadRow.place)
    return prompts


def plan_source(request: Request, tokenizer: Any, shape: Shape) -> Plan:
    """Takes the source's chains, and adds those that cannot be read to its bad rows."""
    source, name = request.source, request.name
    settings, model = replace(request.settings, date=request.date), request.model.name
    chains, confidence = _taken(source.chains), request.options.confidence
    plan = make_plan(chains, settings, tokenizer, shape, name, model, request.turn_fields, confidence)
    source.warnings += plan.warnings
    source.bad = sorted(source.bad + plan.bad, key=BadRow.place)
    if source.bad and not (request.options.skip_bad and len(plan.examples)):
        for message in source.warnings:  # one of them may name the cause
            warnings.warn(message, FeatureStoreWarning, stacklevel=4)
        raise refuse(source.bad)
    for note in source.notes:
        say(note)
    skipped = [f"Skipped {row.origin}: {row.reason}" for row in source.bad[:10]]
    if len(source.bad) > 10:
        skipped.append(f"Skipped {len(source.bad)} rows in all. `featurestore show {name}` lists them.")
    for message in source.warnings + skipped:
        warnings.warn(message, FeatureStoreWarning, stacklevel=4)
    labels = plan.examples["label"].to_numpy()
    meaning = (
        source.label_means if source.label_means != "unknown" else "unknown: say what with --label-means"
    )
    counts = f"; {(labels == 1).sum()} labelled 1, {(labels == 0).sum()} labelled 0. Label 1 means {meaning}"
    say(f"{name}: {len(labels)} examples in {len(plan.chains)} chains{'' if source.target else counts}.")
    return plan


def describe_states(
    request: Request, plan: Plan, layers: list[int], shape: Shape, old: Dataset | None, **more: str
) -> StatesRecord:
    return states_record(
        n_rows=len(plan.examples),
        layers=layers,
        width=shape.width,
        content=plan.content(),
        weights_id=request.model.weights_id,
        dtype=request.dtype,
        site=request.options.site,
        prompt=request.settings.record(),
        last_layer=shape.last_layer,
        source=request.model.source,
        versions=versions("torch", "transformers"),
        **_hooks(request, old),
        **more,
    )


def _hooks(request: Request, old: Dataset | None) -> dict[str, str]:
    """What a hook does cannot be hashed, so states made under one get a mark that no others share."""
    if old and request.model.is_hooked and not request.options.replace:
        raise ConflictError(
            f"{old.title} is already stored, and whether the model had the same hooks then cannot be told. "
            "Pass replace=True to compute it again, or choose another name."
        )
    return {"hooks": uuid.uuid4().hex} if request.model.is_hooked else {}
