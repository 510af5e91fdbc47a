"""`ingest generate`: from questions to the model's own graded responses, with their states and confidence."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import NotFoundError, needs_extra
from featurestore.opening import StoreLike
from featurestore.options import takes
from featurestore.storage.datasets import Dataset
from featurestore.utils.hashing import digest
from featurestore.utils.locations import local_location
from featurestore.utils.progress import say
from featurestore.writing.repository import Repository
from ingest import pipeline
from ingest.grading.graders import GRADERS, Grader, grader_of
from ingest.grading.labels import grade
from ingest.layouts.chains import refuse
from ingest.layouts.questions import read_questions
from ingest.layouts.responses import Question
from ingest.options import GenerateOptions
from ingest.pipeline import IngestResult
from ingest.prompts.command import with_command
from ingest.prompts.request import Request
from ingest.prompts.settings import prompt_settings


@dataclass(frozen=True)
class GenerateResult(IngestResult):
    """What `generate` did, beside what `run` reports."""

    responses: dict[str, int] = field(default_factory=dict)
    """How many are `right`, `wrong`, `cut_off`, `empty` and `ungradable`. One that is cut off may count twice."""
    generated: int = 0
    """How many the model wrote in this call. The rest were given, stored, or left by an interrupted run."""


@takes(GenerateOptions)
def generate(
    data: Any, *, store: StoreLike = None, model: Any = None, tokenizer: Any = None, **options: Any
) -> GenerateResult:
    """Let a model answer questions, grade its responses, and store their states and its confidence.

    `data` is a file, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
    `model` is a hub id, a folder, or a loaded transformers model, with its `tokenizer` if that is not found.
    """
    location, asked = local_location(store), GenerateOptions.of(options)
    grader = grader_of(asked.grade)
    with needs_extra("ingest"):
        before = pipeline.snapshot_of(location)
        request = _request(data, model, tokenizer, asked, grader, before)
        old = before.find(request.name, request.model.name)
        if old and not asked.dry_run and pipeline.is_repeat(request, old, before):
            result = GenerateResult(
                **vars(pipeline.repeated(request, old)), responses=old.metadata.responses or {}
            )
        else:
            result = _generate(with_command(request, "generate", data, asked), asked, grader, old, before)
        if not asked.dry_run:
            Repository(location).refresh()
        return result


def _request(
    data: Any, model: Any, tokenizer: Any, asked: GenerateOptions, grader: Grader, before: Snapshot
) -> Request:
    if isinstance(data, str | os.PathLike) and not Path(data).expanduser().exists():
        raise NotFoundError(f"There is no file {data}. Give a file of questions.")
    source, options = read_questions(data, asked, grader.needs_references), asked.as_run()
    settings = replace(
        prompt_settings(source, options),
        kind="responses",
        read=asked.read,
        stop=asked.stop and sorted(asked.stop),
    )
    source.kind = "responses"
    request = pipeline.request_for(source, settings, model, tokenizer, options, before)
    # What the user's own grader does cannot be hashed, so its responses are graded again.
    if request.key is None or grader not in GRADERS.values():
        return replace(request, key=None)
    own = asked.model_dump(include={"grade", "max_new_tokens", "stop", "temperature", "seed"})
    return replace(request, key=digest(request.key, request.model.generation_id(), own))


def _generate(
    request: Request, asked: GenerateOptions, grader: Grader, old: Dataset | None, before: Snapshot
) -> GenerateResult:
    from ingest.models import loading
    from ingest.prompts import dataset_plan, repeats, responses, stored_responses
    from ingest.workers.responding import Sampling, Written, write_responses

    shape, tokenizer = loading.load_shape(request.model), loading.load_tokenizer(request.model)
    layers = dataset_plan.layers_to_keep(request.options, shape)
    request = repeats.settle(request, tokenizer, old, before)
    ends = loading.load_end_tokens(request.model, tokenizer)
    sampling = Sampling(
        asked.max_new_tokens, asked.temperature, sorted(asked.stop or ()), ends, shape.context
    )
    written = Written()
    if asked.response:
        questions = _questions(request)
        for question in questions:
            question.response = question.response and responses.settled(
                question.response, sampling.stops, ends, tokenizer
            )
    else:
        prompts = dataset_plan.question_prompts(request, tokenizer, shape)
        questions = _questions(request)
        if request.source.bad and not (asked.skip_bad and questions):
            raise refuse(request.source.bad)
        if asked.dry_run:
            say(
                "Nothing is generated in a dry run, so only each chain's row at `prompt` is shown and counted."
            )
        else:
            written = write_responses(request, questions, prompts, sampling, before)
    counts = grade(request.source, questions, grader) if asked.response or not asked.dry_run else {}
    plan = dataset_plan.plan_source(request, tokenizer, shape)
    states = dataset_plan.describe_states(request, plan, layers, shape, old, responses=written.mark)
    if asked.dry_run:
        return GenerateResult(**vars(pipeline.previewed(request, plan, states, tokenizer)), responses=counts)
    keyed = [
        (key, item.response) for key, item in zip(written.keys, questions, strict=False) if item.response
    ]
    files = stored_responses.responses_file(plan, keyed)
    result = pipeline.stored(replace(request, outcomes=counts), plan, states, before, written.weights, files)
    if written.checkpoints:
        written.checkpoints.release()
    return GenerateResult(**vars(result), responses=counts, generated=written.n_generated)


def _questions(request: Request) -> list[Question]:
    return [chain for chain in request.source.chains if isinstance(chain, Question)]
