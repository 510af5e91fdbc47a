"""`ingest generate`: from questions to the model's own graded responses, with their states and confidence."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from featurestore.errors import InputError, listing, needs_extra
from featurestore.opening import StoreLike, local_location
from featurestore.options import takes
from featurestore.utils.column_names import renaming_notes, with_fields
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say
from ingest import pipeline
from ingest.grading import graders, labels
from ingest.layouts.chains import POSITIONS, BadRow, Logged, Question, Source, refuse
from ingest.layouts.logs.records import Log
from ingest.layouts.logs.source import is_same_model, read_log, source_of
from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions
from ingest.prompts import plan, responses
from ingest.prompts.chats.template import prints_date
from ingest.prompts.question_defaults import Defaults, choose_defaults
from ingest.prompts.request import Request, command_of
from ingest.prompts.responses import replayed
from ingest.prompts.settings import PromptSettings, prompt_settings

_TRIED = 200  # questions whose responses are looked for in a stored dataset


@dataclass(frozen=True)
class GenerateResult(pipeline.IngestResult):
    """What `generate` did, beside what `run` reports."""

    grader: str = ""
    """The grader that was named, or that `auto` chose. It is `log` for a log's own verdicts."""
    responses: dict[str, int] = field(default_factory=dict)
    """How many are `right` and `wrong`, and how many have no label, by their `grade_note`."""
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
        data: A file, an evaluation's log, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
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
        log = read_log(data, asked, needs_verdicts=asked.grade == "auto")
        needs_references = not log and graders.needs_references(asked.grade)
        source = source_of(log, asked).or_refused() if log else read_questions(data, asked, needs_references)
        settled = _as_logged(asked, log, source) if log else asked
        request, grader = _request(source, log, location, model, tokenizer, settled)
        if request.old and (result := pipeline.repeated(request)):
            return GenerateResult(
                **vars(result), grader=grader.name, responses=request.old.metadata.responses or {}
            )
        return _generate(request, log, settled, grader, command_of(request, "generate", data, asked))


def _as_logged(asked: GenerateOptions, log: Log, source: Source) -> GenerateOptions:
    """With the options under which the log's responses were made."""
    is_chat = source.kind == "chats"
    if asked.chat and not is_chat:
        raise InputError("The log has each prompt as the model saw it. Leave --chat out.")
    chat_args = {**((is_chat and log.chat_args) or {}), **(asked.chat_args or {})}
    if is_chat and log.chat_args:
        source.notes.append(f"The log gives the chat template its {listing(log.chat_args)}.")
    chat = is_chat if asked.chat is None else asked.chat
    return asked.model_copy(
        update={"response": "logged", "chat": chat, "chat_args": chat_args or None, "stop": log.stop}
    )


def _request(
    source: Source, log: Log | None, location: str, model: Any, tokenizer: Any, asked: GenerateOptions
) -> tuple[Request, graders.Grader]:
    options = asked.as_run()
    if source.kind == "chats" and asked.chat is False:
        raise InputError("`messages` go through the model's chat template. Leave --no-chat out.")
    questions = cast(list[Question], source.chains)
    scorer = log and log.scorer
    grader = graders.LOG if scorer else graders.choose_grader(asked.grade, questions)
    is_built_in = grader is graders.LOG or grader.name in graders.GRADERS
    if is_built_in:
        for question in questions:
            question.references = list(dict.fromkeys(map(graders.final_answer, question.references)))
    if scorer:
        source.notes.append(
            f"The labels are the log's verdicts by {scorer}: a score of 0 is wrong, and label 1."
        )
    else:
        source.notes.append(
            f"Grader: {grader.name}" + (", chosen from the file." if asked.grade == "auto" else ".")
        )
    settings = replace(prompt_settings(source, options), kind="responses", read=asked.read)
    source.kind = "responses"
    if asked.dry_run:
        options = options.model_copy(update={"show_prompt": asked.show_prompt or "first"})
    request = Request(source, settings, location, model, tokenizer, options)
    decoding = asked.model_dump(
        include={"chat", "max_new_tokens", "stop", "temperature", "top_p", "top_k", "seed"}
    )
    if log:
        decoding |= {"model": log.model, "date": log.date}
    files = request.ref.files_id(["generation_config.json"])
    # What the user's own grader does cannot be hashed, so its responses are graded again.
    request.key = digest(request.key, files, grader.name, decoding) if request.key and is_built_in else None
    return request, grader


def _generate(
    request: Request, log: Log | None, asked: GenerateOptions, grader: graders.Grader, made_by: dict[str, Any]
) -> GenerateResult:
    from ingest.workers.responding import Decoding, Written, write_responses

    source, tokenizer, defaults = request.source, request.model.tokenizer, _defaults(request, asked, grader)
    request.settings, decoding = (
        defaults.applied(request.settings, asked),
        Decoding.of(request.model, asked, defaults),
    )
    if not (asked.response or decoding.sampling.temperature) and (
        asked.samples > 1 or asked.top_p or asked.top_k
    ):
        raise InputError(
            "Greedy responses to one question are all the same. To sample, give a --temperature."
        )
    if log and not asked.chat_date and prints_date(tokenizer, request.settings):
        request.settings = replace(request.settings, date=log.date)
    request.settle()
    questions, written, in_reasoning = cast(list[Question], source.chains), Written(), False
    if not defaults.reads_reasoning_end:
        for question in questions:
            question.positions = [position for position in POSITIONS if position != "reasoning_end"]
    if log:
        questions = _replay(request)
    elif asked.response:
        for question in questions:
            if question.response:
                question.response = responses.settled(
                    question.response, decoding.stops, decoding.end_tokens, tokenizer
                )
    else:
        questions, prompts = _prompts(request, questions, request.settings, source.bad)
        source.chains, source.bad = list(questions), sorted(set(source.bad), key=BadRow.place)
        if source.bad and not (asked.skip_bad and prompts):
            raise refuse(source.bad)
        in_reasoning = responses.ResponseText(tokenizer, prompts[0]).starts_in_reasoning
        source.notes.append(decoding.describe())
        request.tell()  # before the long wait, so that a wrong reading can be stopped
        if not asked.dry_run:
            written = write_responses(request, questions, prompts, decoding)
    counts: dict[str, int] = {}
    shown = "Nothing is generated in a dry run, so only each chain's row at `prompt` is counted."
    if asked.response or not asked.dry_run:
        counts, shown = _grade(request, questions, grader, in_reasoning)
    references = {question.id: list(question.references) for question in questions if asked.dry_run}
    generation: dict[str, Any] = {"grader": grader.name, "defaults": asdict(defaults)}
    if not asked.response:
        generation["max_new_tokens"] = decoding.max_new_tokens
    if log and (writer := _other_writer(request, log)):
        generation["written_by"] = writer
    result = pipeline.ingested(
        request, {"made_by": made_by, "responses": counts, "generation": generation}, written
    )
    say(shown)
    return GenerateResult(
        **vars(result),
        grader=grader.name,
        responses=counts,
        generated=written.n_generated,
        references=references,
    )


def _replay(request: Request) -> list[Question]:
    """Give each of a log's chains its response's whole text and its tokens. Returns those that can be read."""
    source, settings, tokenizer = request.source, request.settings, request.model.tokenizer
    chat_template, kept = plan.template_for(tokenizer, settings, request.ref.name), list[Question]()
    for chain in cast(list[Logged], source.chains):
        with plan.noting(chain, source.bad):
            chain.response = replayed(chain, settings, tokenizer, chat_template)
            kept.append(chain)
    source.chains = list(kept)
    source.or_refused()
    n_cut_off = sum(
        chain.response.cut_off for chain in kept if chain.response and cast(Logged, chain).outcome == "wrong"
    )
    if n_cut_off:
        source.warnings.append(
            f"{n_cut_off} responses that the log calls wrong were cut off by its token limit, and a probe may learn "
            "just that. To leave those without a final answer unlabelled, name a grader with --grade."
        )
    return kept


def _other_writer(request: Request, log: Log) -> str | None:
    """The model that the log names, if that is not the one that reads it."""
    ref, source = request.ref, request.source
    if not log.model:
        source.notes.append(f"The log does not name its model, so it is not known to be {ref.name}.")
        return None
    loaded_from = ref.source and (ref.source["adapter"] or ref.source["model"])
    if any(is_same_model(log.model, name) for name in (ref.name, loaded_from) if name):
        return None
    source.notes.append(f"The log is of {log.model}, not {ref.name}: one model is reading another's text.")
    return log.model


def _grade(
    request: Request, questions: list[Question], grader: graders.Grader, in_reasoning: bool
) -> tuple[dict[str, int], str]:
    """Label the questions. Returns the count of each outcome, and what to show of them."""
    moved: dict[str, str] = {}
    for question, fields in zip(questions, labels.grade(questions, grader, in_reasoning), strict=True):
        question.extra = with_fields(question.extra or {}, fields, moved)
    request.source.notes += renaming_notes(moved)
    groups = labels.by_outcome(questions)
    counts = {outcome: len(members) for outcome, members in groups.items()}
    counts = {outcome: count for outcome, count in counts.items() if count or outcome not in labels.OF_LOGS}
    return counts, f"{labels.examples(groups, request.name)}\n{labels.summary(counts)}"


def _defaults(request: Request, asked: GenerateOptions, grader: graders.Grader) -> Defaults:
    """What the user left open is as the stored dataset has it, if that lets its responses be used again."""
    from ingest.forward.sampling import Sampling
    from ingest.workers import responding

    old, model, questions = request.old, request.model, cast(list[Question], request.source.chains)
    sampling = asdict(Sampling.of(model.generation_config))
    todays = choose_defaults(asked, questions, grader.instruction, model.tokenizer, sampling)
    if not (old and old.states.responses):
        return todays
    stored = Defaults(**(old.metadata.generation or {}).get("defaults", {"chat": old.states.prompt["chat"]}))
    if stored == todays:
        return todays
    if asked.response:
        has_responses = old.states.responses == "given" and old.states.prompt["template"] == asked.template
    else:
        settings = request.dated(stored.applied(request.settings, asked))
        _, prompts = _prompts(request, questions[:_TRIED], settings, [])
        wanted = responding.wanted_responses(request, prompts, responding.Decoding.of(model, asked, stored))
        has_responses = bool(responding.held_responses(request.before, [old], dict(wanted)))
    if not has_responses:
        return todays
    request.source.notes.append(
        "The stored responses are used, with the settings that made them. For new ones, choose another --name."
    )
    return stored


def _prompts(
    request: Request, questions: Sequence[Question], settings: PromptSettings, bad: list[BadRow]
) -> tuple[list[Question], list[Any]]:
    """The questions that the model can answer, and the tokens of their prompts. The others are added to `bad`."""
    model, kept, prompts = request.model, [], []
    chat_template = plan.template_for(model.tokenizer, settings, request.ref.name)
    for question in questions:
        with plan.noting(question, bad):
            prompt = responses.question_prompt(question, settings, chat_template)
            ids = responses.open_ended([prompt], model.tokenizer)[0].ids
            plan.check_tokens(ids, model.shape, to_follow=1)
            kept.append(question)
            prompts.append(ids)
    return kept, prompts
