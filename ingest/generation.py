"""`ingest generate`: from questions to the model's own graded responses, with their states and confidence."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.errors import InputError, NotFoundError, needs_extra
from featurestore.opening import StoreLike
from featurestore.options import takes
from featurestore.storage.datasets import Dataset
from featurestore.utils.hashing import digest
from featurestore.utils.locations import local_location
from featurestore.utils.progress import say
from ingest import pipeline
from ingest.grading import graders, labels
from ingest.grading.graders import Grader
from ingest.layouts.chains import refuse
from ingest.layouts.own_fields import moved_aside, warning
from ingest.layouts.questions import read_questions
from ingest.layouts.responses import POSITIONS, Question
from ingest.options import GenerateOptions
from ingest.pipeline import IngestResult
from ingest.prompts.command import made_by
from ingest.prompts.question_defaults import Defaults, choose_defaults
from ingest.prompts.request import Request, make_request
from ingest.prompts.settings import prompt_settings

if TYPE_CHECKING:
    from ingest.workers.responding import Decoding

_TRIED = 200  # questions whose responses are looked for in a stored dataset


@dataclass(frozen=True)
class GenerateResult(IngestResult):
    """What `generate` did, beside what `run` reports."""

    grader: str = ""
    """The grader that was named, or that `auto` chose."""
    responses: dict[str, int] = field(default_factory=dict)
    """How many are `right` and `wrong`, and how many have no label: `cut_off`, `empty`, `undecided`, `no_reference`."""
    generated: int = 0
    """How many the model wrote in this call. The rest were given, stored, or left by an interrupted run."""
    references: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """Of a dry run: each chain's references as they were read, by its id."""


@takes(GenerateOptions)
def generate(
    data: Any, *, store: StoreLike = None, model: Any = None, tokenizer: Any = None, **options: Any
) -> GenerateResult:
    """Let a model answer questions, grade its responses, and store their states and its confidence.

    Args:
        data: A file, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
        store: Where to write. Default: `FEATURESTORE`, else `./store`.
        model: A hub id, a folder, or a loaded transformers model.
        tokenizer: That of a loaded model, if it is not found.

    Returns:
        What was stored, and how the responses were graded. Label 1 means wrong.

    Raises:
        InputError: If the file can be read in several ways, or has rows that cannot be used.
        ConflictError: If the name is taken by other responses or labels, and `replace` is not set.
    """
    location, asked = local_location(store), GenerateOptions.of(options)
    with needs_extra("ingest"):
        request, grader = _request(data, location, model, tokenizer, asked)
        if request.old and (result := pipeline.repeated(request)):
            return GenerateResult(
                **vars(result), grader=grader.name, responses=request.old.metadata.responses or {}
            )
        return _generate(request, asked, grader, made_by(request, "generate", data, asked))


def _request(
    data: Any, location: str, model: Any, tokenizer: Any, asked: GenerateOptions
) -> tuple[Request, Grader]:
    if isinstance(data, str | os.PathLike) and not Path(data).expanduser().exists():
        raise NotFoundError(f"There is no file {data}. Give a file of questions.")
    source, options = read_questions(data, asked, graders.needs_references(asked.grade)), asked.as_run()
    if source.kind == "chats" and asked.chat is False:
        raise InputError("`messages` go through the model's chat template. Leave --no-chat out.")
    questions = [chain for chain in source.chains if isinstance(chain, Question)]
    grader = graders.choose_grader(asked.grade, questions)
    is_built_in = grader.name in graders.GRADERS
    if is_built_in:
        for question in questions:
            question.references = list(dict.fromkeys(map(graders.final_answer, question.references)))
    source.notes.append(
        f"Grader: {grader.name}" + (", chosen from the file." if asked.grade == "auto" else ".")
    )
    settings = replace(prompt_settings(source, options), kind="responses", read=asked.read)
    source.kind = "responses"
    if asked.dry_run:
        options = options.model_copy(update={"show_prompt": asked.show_prompt or "first"})
    request = make_request(source, settings, location, model, tokenizer, options)
    # What the user's own grader does cannot be hashed, so its responses are graded again.
    if request.key is None or not is_built_in:
        return replace(request, key=None), grader
    decoding = asked.model_dump(
        include={"chat", "max_new_tokens", "stop", "temperature", "top_p", "top_k", "seed"}
    )
    files = request.model.ref.files_id(["generation_config.json"])
    return replace(request, key=digest(request.key, files, grader.name, decoding)), grader


def _generate(
    request: Request, asked: GenerateOptions, grader: Grader, command: dict[str, Any]
) -> GenerateResult:
    from ingest.prompts import dataset_plan, responses
    from ingest.workers.responding import Written, write_responses

    request, decoding, defaults = _settled(request, asked, grader)
    source, tokenizer, written, in_reasoning = request.source, request.model.tokenizer, Written(), False
    if asked.response:
        for question in _questions(request):
            if question.response:
                question.response = responses.settled(
                    question.response, decoding.stops, decoding.end_tokens, tokenizer
                )
    else:
        prompts = dataset_plan.question_prompts(request)
        if source.bad and not (asked.skip_bad and prompts):
            raise refuse(source.bad)
        in_reasoning = responses.ResponseText(tokenizer, prompts[0]).starts_in_reasoning
        source.notes.append(decoding.describe())
    request.tell()  # before the long wait, so that a wrong reading can be stopped
    questions, counts, references = _questions(request), {}, {}
    if not (asked.response or asked.dry_run):
        written = write_responses(request, questions, prompts, decoding)
    shown = "Nothing is generated in a dry run, so only each chain's row at `prompt` is counted."
    if asked.response or not asked.dry_run:
        moved: dict[str, str] = {}
        for question, fields in zip(questions, labels.grade(questions, grader, in_reasoning), strict=True):
            question.extra = moved_aside(question.extra or {}, fields, moved) | fields
        source.notes += warning(moved)
        groups = labels.by_outcome(questions)
        counts = {outcome: len(members) for outcome, members in groups.items()}
        shown = f"{labels.examples(groups)}\n{labels.summary(counts)}"
    generation = {"grader": grader.name, "defaults": asdict(defaults)}
    result = pipeline.ingested(
        request, {"made_by": command, "responses": counts, "generation": generation}, written
    )
    if asked.dry_run:
        references = {question.id: list(question.references) for question in questions}
    say(shown)
    return GenerateResult(
        **vars(result),
        grader=grader.name,
        responses=counts,
        generated=written.n_generated,
        references=references,
    )


def _settled(request: Request, asked: GenerateOptions, grader: Grader) -> tuple[Request, Decoding, Defaults]:
    """Fill in what the user left open: as the stored dataset has it, if that lets its responses be used again."""
    from ingest.forward.sampling import Sampling
    from ingest.models import loading
    from ingest.prompts import dataset_plan, stored_responses
    from ingest.workers.responding import Decoding, wanted_responses

    model, old = request.model, request.old
    context, generation_config = model.shape.context, loading.load_generation_config(model.ref)
    ends = loading.end_tokens(generation_config, loading.load_config(model.ref), model.tokenizer)

    def under(defaults: Defaults, request: Request) -> tuple[Request, Decoding]:
        chat = defaults.chat if asked.chat is None else asked.chat
        stops = sorted(asked.stop or defaults.stop or ())
        settings = replace(request.settings, chat=chat, instruction=defaults.instruction, stop=stops or None)
        sampling = Sampling(
            **defaults.sampling
            | asked.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        )
        decoding = Decoding(asked.max_new_tokens or defaults.max_new_tokens, sampling, stops, ends, context)
        return dataset_plan.settled(replace(request, settings=settings)), decoding

    def finds_responses(defaults: Defaults, old: Dataset) -> bool:
        if asked.response:
            return old.states.responses == "given" and old.states.prompt["template"] == asked.template
        some = replace(request.source, chains=request.source.chains[:_TRIED], bad=[], notes=[])
        trial, decoding = under(defaults, replace(request, source=some))
        wanted = wanted_responses(trial, dataset_plan.question_prompts(trial), decoding)
        return bool(stored_responses.held_responses(request.before, [old], dict(wanted)))

    sampling = asdict(Sampling.of(generation_config))
    defaults = choose_defaults(asked, _questions(request), grader.instruction, model.tokenizer, sampling)
    if old and old.states.responses:
        stored = Defaults(
            **(old.metadata.generation or {}).get("defaults", {"chat": old.states.prompt["chat"]})
        )
        if stored != defaults and finds_responses(stored, old):
            defaults = stored
            request.source.notes.append(
                "The stored responses are used, with the settings that made them. For new ones, choose another --name."
            )
    if not defaults.reads_reasoning_end:
        for question in _questions(request):
            question.positions = [position for position in POSITIONS if position != "reasoning_end"]
    request, decoding = under(defaults, request)
    if not (asked.response or decoding.sampling.temperature) and (
        asked.samples > 1 or asked.top_p or asked.top_k
    ):
        raise InputError(
            "Greedy responses to one question are all the same. To sample, give a --temperature."
        )
    return request, decoding, defaults


def _questions(request: Request) -> list[Question]:
    return [chain for chain in request.source.chains if isinstance(chain, Question)]
