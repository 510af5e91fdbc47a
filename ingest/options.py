"""The options of `ingest`'s commands, for the shell and Python alike."""

import datetime
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from featurestore.options import COMMON, OR_LIST, LayerList, Options, comma_separated, group
from featurestore.utils.column_names import several
from featurestore.utils.display import option_words
from featurestore.utils.labels import meaning

READS = ("span", "step-end", "last", "every", "mean")


_CHATS, _MODEL, _RUNNING = group("Chats"), group("The model"), group("Where it runs")

Dtype = Literal["float32", "bfloat16", "float16"]
Device = Annotated[
    str | None,
    Field(
        json_schema_extra=_RUNNING,
        description="cpu, mps, cuda, cuda:N, or spread for all GPUs. Default: best.",
    ),
]
Attention = Annotated[
    Literal["sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3"] | None,
    Field(
        json_schema_extra=_RUNNING,
        description="Which of transformers' attention kernels runs. Default: sdpa where it is exact, else eager.",
    ),
]

BatchTokens = Annotated[
    int | None,
    Field(
        ge=1,
        json_schema_extra=_RUNNING,
        description="Tokens in one forward pass, lowered if memory runs out. Default: 768 on a CPU, else 2,048.",
    ),
]
Workers = Annotated[
    int | None,
    Field(ge=1, json_schema_extra=_RUNNING, description="Start this many Dask workers, one for each GPU."),
]
Scheduler = Annotated[
    str | None,
    Field(json_schema_extra=_RUNNING, description="Use the workers of the Dask scheduler at this address."),
]


def _split(value: Any) -> Any:
    """`a,b` as a list. A repeated flag gives several such texts."""
    return several(texts) if isinstance(texts := comma_separated(value), str) and texts else value


def _known_read(read: str | None) -> str | None:
    if read is None or read in READS:
        return read
    if not read.startswith("regex:") or read == "regex:":
        raise ValueError(f"{read!r} is not one of {', '.join(READS)} or regex:PATTERN")
    try:
        re.compile(read.removeprefix("regex:"))
    except re.error as error:
        raise ValueError(f"the pattern is not a valid regular expression: {error}") from None
    return read


def _unescaped(text: str) -> str:
    """A shell passes `\\n` as two characters. LaTeX such as `\\neq` needs its backslash doubled."""
    return re.sub(r"\\([n\\])", lambda m: "\n" if m[1] == "n" else "\\", text)


def as_flags(options: Mapping[str, Any]) -> str:
    """Options as they are typed in a shell."""

    def typed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [typed(name, item) for item in value]
        if name in ("template", "stop"):
            return value.replace("\\", "\\\\").replace("\n", "\\n")
        if isinstance(value, dict):
            return json.dumps(value, default=str)
        return f"<the function {getattr(value, '__name__', '')}>" if callable(value) else value

    return " ".join(option_words({name: typed(name, value) for name, value in options.items()}))


Columns = str | list[str] | None
Roles = Annotated[list[str] | None, BeforeValidator(_split)]


Droppable = Literal["system", "tools", "tool_calls", "reasoning", "text", "media"]

Drop = Annotated[
    list[Droppable] | None,
    BeforeValidator(_split),
    Field(description="What a chat may lose where the chat template has no place for it. Default: nothing."),
]


class FileOptions(Options):
    """How a file becomes rows."""

    encoding: str | None = Field(
        None, description="The file's encoding, such as cp1252 or utf-16. Default: UTF-8."
    )
    columns: Columns = Field(
        None, description="Names for the columns of a file that has no header, such as text,label."
    )
    ignore: Columns = Field(
        None, description="Columns that are not to be read, whatever their names. They are kept in extra."
    )


class _ChatOptions(FileOptions):
    drop: Drop = None
    choice_by: Literal["index0", "index1", "letter", "key", "text"] | None = Field(
        None, description="How the file names the right choice. Needed only where several ways fit."
    )
    system: str | None = Field(
        None, description="The column with a chat's system turn, or none. Default: by name."
    )
    tools: str | None = Field(None, description="The column with a chat's tools, or none. Default: by name.")


class _ColumnOptions(_ChatOptions):
    """Columns that are named in the same way for an ingest and for scoring a file."""

    completion: str | None = Field(
        None, description="The column with what follows the prompt, and is read. Default: completion."
    )
    pair: Columns = Field(
        None, description="Two columns, RIGHT,WRONG: two chains labelled 0 and 1. Default: chosen,rejected."
    )
    choices: Columns = Field(None, description="The column or columns of choices: one chain for each.")
    spans: str | None = Field(
        None, description="The column of spans: objects, pairs of offsets or strings. Default: spans."
    )


class _TableOptions(_ChatOptions):
    """What applies to any file or table, whatever its columns hold."""

    group: Columns = Field(
        None,
        description="The column whose values never straddle train and test, or several, such as city,year.",
        json_schema_extra=COMMON,
    )
    template: Annotated[str, AfterValidator(_unescaped)] | None = Field(
        None, description="The prompt around the text, with {text} and {column} fields."
    )
    skip_bad: bool = Field(False, description="Go on without bad rows, and record which they were.")


class ReadOptions(_TableOptions, _ColumnOptions):
    """How to understand a file or table."""

    text: str | None = Field(
        None,
        description="The column with the text, or a dotted path. Default: by name.",
        json_schema_extra=COMMON,
    )
    label: Annotated[str | None, OR_LIST] = Field(
        None,
        description="The column with the label, or a dotted path. Default: by name.",
        json_schema_extra=COMMON,
    )
    task: Literal["binary", "classes", "number"] = Field(
        "binary", description="What the label column holds. For numbers, label may name several columns."
    )
    label_turns: Literal["all", "last"] | None = Field(
        None, description="Which of the turns that are read take a chat's label. Default: last."
    )
    steps: str | None = Field(
        None, description="The column with a list of reasoning steps. Default: by name."
    )
    steps_from: int | None = Field(
        None,
        ge=0,
        le=1,
        description="What the index of the first wrong step counts from. Needed if no index is 0.",
    )
    independent_steps: bool = Field(
        True, description="Keep the labels that a file gives to the steps after the first error."
    )
    positive: str | None = Field(
        None, description="The label value that counts as 1.", coerce_numbers_to_str=True
    )
    label_means: Annotated[str, AfterValidator(meaning)] | None = Field(
        None, description="What label 1 means: error, true, or your own words."
    )

    def has(self, name: str) -> bool:
        """Whether an option differs from its default."""
        value, default = getattr(self, name), type(self).model_fields[name].default
        return value != default if isinstance(default, str) else value is not default


class IngestOptions(_TableOptions):
    """What `run` and `generate` share."""

    name: str | None = Field(
        None,
        json_schema_extra=COMMON,
        description="The dataset's name. Default: the built-in name or the file's stem.",
    )
    n: int | None = Field(
        None,
        ge=1,
        json_schema_extra=COMMON,
        description="Chains to generate, or to sample from a file in whole groups.",
    )
    seed: int = Field(0, ge=0, description="Seed for generating and sampling.")
    chat: bool = Field(
        False, json_schema_extra=_CHATS, description="Put the text through the model's chat template."
    )
    chat_args: dict[str, Any] | None = Field(
        None, json_schema_extra=_CHATS, description="Chat-template arguments, as a JSON object."
    )
    chat_date: datetime.date | None = Field(
        None,
        json_schema_extra=_CHATS,
        description="The day that a chat template prints as today, as YYYY-MM-DD. Default: 2026-01-01.",
    )
    site: Literal["residual", "attention", "mlp"] = Field(
        "residual", json_schema_extra=_MODEL, description="What to read in each decoder layer."
    )
    layers: LayerList = Field(
        None, json_schema_extra=COMMON, description="Layers to keep, such as 0-8,27. Default: all."
    )
    revision: str | None = Field(
        None, json_schema_extra=_MODEL, description="The model's branch, tag or commit on the hub."
    )
    adapter: str | None = Field(
        None, json_schema_extra=_MODEL, description="A LoRA adapter, by hub name or folder."
    )
    model_name: str | None = Field(
        None,
        json_schema_extra=_MODEL,
        description="What the store calls the model. Default: its id or folder. A model with hooks needs one.",
    )
    device: Device = None
    attention: Attention = None
    dtype: Dtype | None = Field(
        None,
        json_schema_extra=_MODEL,
        description="Default: as already stored for the model, else bfloat16 on a GPU that has it, else float32.",
    )
    batch_tokens: BatchTokens = None
    workers: Workers = None
    scheduler: Scheduler = None
    replace: bool = Field(
        False,
        json_schema_extra=COMMON,
        description="Replace a stored dataset that differs. Held states are reused.",
    )
    repair: bool = Field(
        False,
        json_schema_extra=_RUNNING,
        description="Check every stored chunk, and recompute the damaged blocks.",
    )
    dry_run: bool = Field(
        False,
        json_schema_extra=COMMON,
        description="Show the chosen tokens and the disk needed. Loads no weights.",
    )
    show_prompt: str | None = Field(
        None,
        description="With --dry-run, show the whole prompt of this chain: its id, first or all.",
        coerce_numbers_to_str=True,
    )

    @field_validator("chat_args", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("""write a JSON object, such as '{"enable_thinking": false}'""") from None


class RunOptions(IngestOptions, ReadOptions):
    confidence: bool = Field(
        False, description="Also keep the model's log-probabilities. On a stored dataset it adds only those."
    )
    temperature: float = Field(0.0, ge=0, description="Sampling temperature for cot_generated; 0 is greedy.")
    roles: Roles = Field(
        None, description="The chat turns to read, such as user,assistant. Default: assistant."
    )
    read: Annotated[str | None, AfterValidator(_known_read)] = Field(
        None,
        description="span, step-end, last, every, mean or regex:PATTERN. Default: span; last for statements.",
    )


_OR_PATH = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)


class _LogOptions(Options, title="Evaluation logs"):
    requests: Annotated[str | None, _OR_PATH] = Field(
        None, description="For the output of a batch, the file of its requests."
    )
    scorer: str | None = Field(
        None, description="Where a log has several, Inspect's scorer, or lm-eval's metric and filter."
    )


class GenerateOptions(_LogOptions, IngestOptions, title="Questions and responses"):
    question: str | None = Field(
        None, description="The column with the question, as text or messages. Default: by name."
    )
    answer: str | None = Field(
        None, description="The column with one or several references. Default: by name."
    )
    answer_separator: str | None = Field(
        None,
        min_length=1,
        description="What parts several references in one cell, or none. Default: ; | or / where many cells have it.",
    )
    grade: str | Callable[..., Any] = Field(
        "auto",
        description="auto, choice, math (also called number), text, contains, exact, none, or a function such as "
        "file.py:function. auto takes a log's own verdicts, else choice, math or text, as the references suggest.",
        json_schema_extra=COMMON,
    )
    choices: Columns = Field(
        None,
        description="The column or columns of choices, which are listed below the question, or none. Default: by name.",
    )
    context: Columns = Field(
        None,
        description="The column or columns with a passage that goes before the question, or none. Default: by name.",
    )
    chat: bool | None = Field(  # type: ignore[assignment]
        None,
        description="Ask through the model's chat template. Default: if it has one, and there is no --template.",
    )
    response: str | None = Field(
        None, description="The column with responses made elsewhere. Nothing is generated."
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens of a response. Default: 1,024, or 8,192 for a model that thinks.",
    )
    stop: Annotated[
        list[Annotated[str, Field(min_length=1), AfterValidator(_unescaped)]] | None,
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field(
        None,
        description="Text that ends a response, and is not part of it. Repeat it for several. Default: outside a "
        "chat, where another example would start.",
    )
    temperature: float | None = Field(
        None,
        ge=0,
        description="Sampling temperature; 0 is greedy. Default: the model's generation_config.json, else 0.",
    )
    top_p: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Sample among the likeliest tokens with this total probability. Default: the model's.",
    )
    top_k: int | None = Field(
        None, ge=0, description="Sample among this many likeliest tokens; 0 is all. Default: the model's."
    )
    samples: int = Field(1, ge=1, description="Responses to each question.")
    read: Literal["span", "every"] = Field(
        "span",
        description="span reads the prompt's last token and the response's first and last; every adds the rest.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.response and any(
            (self.temperature, self.top_p, self.top_k, self.samples > 1, self.max_new_tokens)
        ):
            raise ValueError(
                "with --response nothing is generated. Leave out --temperature, --top-p, --top-k, --samples and "
                "--max-new-tokens"
            )
        return self

    def as_run(self) -> RunOptions:
        """The options of the ingest that stores the responses."""
        shared = {name: getattr(self, name) for name in IngestOptions.model_fields}
        shared["chat"] = (
            not self.template if self.chat is None else self.chat
        )  # until the model's template is seen
        return RunOptions(confidence=True).model_copy(update=shared)


_JUDGE = "A Hugging Face instruct or entailment model, or the base URL of an OpenAI-compatible server."


class _AskingOptions(Options, title="The judge"):
    judge_model: str | None = Field(
        None,
        description="The server's model. Default: the only one that it lists. Its key is read from OPENAI_API_KEY.",
    )
    rubric: str | Path | None = Field(
        None,
        description="A question whose answer is yes for label 1, or a file with one. Default: is the text right?",
    )
    concurrency: int = Field(8, ge=1, le=256, description="Requests to a server that are under way at once.")
    ask_again: bool = Field(
        False,
        description="Ignore the judge's cached verdicts, as when a server has a new model under the same name.",
    )


class JudgeOptions(_AskingOptions, title="Labels"):
    judge: Annotated[str, _OR_PATH] = Field(min_length=1, description=_JUDGE)
    undecided: bool = Field(
        False,
        description="Ask only about the responses that the grader left undecided. A rubric then says what is right.",
    )
    label_means: Annotated[str, Field(min_length=1), AfterValidator(meaning)] | None = Field(
        None, description="What label 1 means: error, true, or your own words."
    )
    model: str | None = Field(None, description="The dataset's model, where the store has several.")
    device: Device = None


class BaselineOptions(_AskingOptions, title="Baselines"):
    only: Annotated[
        list[Literal["p_true", "consistency", "embedding", "judge"]] | None, BeforeValidator(_split)
    ] = Field(None, min_length=1, description="The baselines to add. Default: all that the dataset allows.")
    judge: Annotated[str | None, _OR_PATH] = Field(None, description=_JUDGE)
    samples: int = Field(5, ge=2, description="For consistency, the fresh samples of each question.")
    temperature: float = Field(1.0, gt=0, description="Their sampling temperature.")
    seed: int = Field(0, ge=0, description="Their seed.")
    entailment: str = Field(
        "facebook/bart-large-mnli", description="The model that compares answers where no grader can."
    )
    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2", description="The text encoder of the embedding baseline."
    )
    replace: bool = Field(False, description="Replace a stored baseline that had other settings.")
    device: Device = None
    batch_tokens: BatchTokens = None
    workers: Workers = None
    scheduler: Scheduler = None


class SteerOptions(Options):
    probe: str = Field(description="The saved probe whose direction is added.")
    test: Annotated[str | None, OR_LIST] = Field(
        None, description="The slice to steer. Default: the probe's training slice."
    )
    test_where: str | None = Field(None, description="An SQL condition on those rows.")
    n: int = Field(100, ge=2, description="How many of its rows, as a seeded sample.")
    strengths: Annotated[list[float], Field(min_length=1, max_length=100), BeforeValidator(_split)] = Field(
        [-8, -4, -2, 0, 2, 4, 8],
        description="Multiples of the states' standard deviation along the direction.",
    )
    directions: int = Field(5, ge=0, le=100, description="Random directions of the same norm, as a control.")
    question: str = Field(
        "Is this step right? Answer yes or no.", min_length=1, description="Asked after the read token."
    )
    replace: bool = Field(False, description="Replace a stored measurement that had other options.")
    model: str | None = Field(None, description="Where the probe's model is, if it has moved.")
    seed: int = Field(0, ge=0, description="Seed for the sample and the random directions.")
    device: Device = None


class MonitorOptions(Options, title="Where to read"):
    """Where a saved probe reads new text. Template and chat settings are the probe's own."""

    read: Annotated[str | None, AfterValidator(_known_read)] = Field(
        None,
        description="Where to read, such as every for each token. Default: as in training. Any other gives no flags.",
    )
    roles: Roles = Field(
        None,
        description="The turns to read, such as user,assistant. Default: as in training. Any others give no flags.",
    )
    drop: Drop = None


class LiveOptions(MonitorOptions, title="With --generate"):
    max_new_tokens: int = Field(
        200,
        ge=1,
        description="The most tokens to write. An end token, a full context or a --stop of training ends it sooner.",
    )
    stop_on_flag: bool = Field(False, description="Stop writing at the first flag.")
    temperature: float = Field(0.0, ge=0, description="Sampling temperature; 0 is greedy.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed for sampling.")


class ScoreOptions(_LogOptions, MonitorOptions, _ColumnOptions, title="Reading the input"):
    """How to understand text that is to be scored."""

    prompt_tokens: int | None = Field(
        None,
        ge=1,
        description="How many of the token ids are the prompt's. Default: found from the template.",
    )
    text: str | None = Field(None, description="In a file, the column with the text. Default: by name.")
    steps: str | None = Field(None, description="In a file, the column with the steps. Default: by name.")
    context: Columns = Field(
        None, description="For a probe of responses, the columns with a passage, or none. Default: by name."
    )


class CheckOptions(Options):
    adapter: str | None = Field(None, description="A LoRA adapter for the model, by hub name or folder.")
    device: Device = None
    dtype: Dtype | None = Field(None, description="Default: bfloat16 on a GPU that has it, else float32.")
    attention: Attention = None
    folder: str | None = Field(
        None,
        description="A folder on the store's disk, where the writer is timed. Default: the temporary one.",
    )
