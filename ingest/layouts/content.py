"""The columns that hold what the model reads: a text, messages, token ids, or a prompt and what follows it."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from featurestore.errors import listing
from featurestore.storage.records import DefaultTarget
from featurestore.utils.column_names import LABEL, MESSAGES, TEXT, Tiers, normal, several
from ingest.layouts.chains import Chain, Kind
from ingest.layouts.messages import Message, as_messages, holds_messages, transcript, usual_role
from ingest.options import GenerateOptions, ReadOptions
from ingest.readers.cells import (
    RowError,
    as_integer,
    as_list,
    as_text,
    is_empty,
    looks_nested,
    nested_or_text,
)
from ingest.readers.table import Ambiguity, Column, Row, Table
from ingest.readers.templates import field_names, fill

PROMPT: Tiers = [["prompt", "question", "problem", "query", "instruction", "input"], *MESSAGES, ["text"]]
SYSTEM = ("system", "system_prompt", "system_message")
PAIR = ("chosen", "rejected")
# A text that a question or a claim is about.
PASSAGE = (
    *("context", "contexts", "ctx", "passage", "passages", "article", "document", "documents", "paragraph"),
    *("story", "knowledge", "evidence", "premise"),
)
# Words that end the name of a column with an answer in it, such as `model_response`.
_ANSWER_WORDS = {
    *("answer", "response", "completion", "output", "reply", "generation", "continuation", "solution"),
    *("prediction", "summary", "hypothesis", "translation", "ending", "assistant", "generated", "rollout"),
}
# Words in the name of an answer that is the right one, and so not what a label judges.
_REFERENCE_WORDS = {"correct", "right", "gold", "golden", "reference", "best", "true", "expected", "target"}


@dataclass(frozen=True)
class Layout:
    """How one table's rows become chains."""

    kind: Kind
    columns: list[Column]  # those that the model sees, any prompt first
    # A row's chains, of which several each have an id. Their `group` is the prompt that they follow, if any. It
    # raises `RowError` for a bad row, and may be called twice on a row.
    make: Callable[[Row], list[Chain]]
    label: Column | None = None
    label_means: str = "unknown"
    target: DefaultTarget | None = None
    has_spans: bool = False  # then ids must differ


def list_column(table: Table, tiers: Tiers) -> Column | None:
    """Return the column by a usual name, unless it holds no lists but, say, a count of messages."""
    column = table.usual(tiers)
    return column if column and any(looks_nested(column.of(row)) for row in table.rows) else None


def template_columns(table: Table, options: ReadOptions | GenerateOptions) -> dict[str, Column]:
    names = field_names(options.template or "")
    return {name: table.named(name, "template") for name in names if name != "text"}


def template_values(columns: Mapping[str, Column], row: Row) -> dict[str, str]:
    values = {name: column.of(row) for name, column in columns.items()}
    if missing := [columns[name] for name, value in values.items() if value is None]:
        raise RowError(f"{missing[0]} has no value for the template")
    return {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in values.items()}


def template_is_text(options: ReadOptions | GenerateOptions) -> bool:
    """Whether there is a template without {text}, which is filled to make the text."""
    return bool(options.template) and "text" not in field_names(options.template or "")


def is_placed(table: Table, options: ReadOptions, columns: Collection[Column]) -> bool:
    """Whether the template is the whole text, or has any of these columns."""
    return template_is_text(options) or not set(columns).isdisjoint(template_columns(table, options).values())


def ends_in(column: Column, words: Collection[str]) -> bool:
    """Whether the last word of a column's name, apart from `_text`, a number or a plural, is one of these."""
    last = normal(column.name).removesuffix("_text").rstrip("0123456789_").rpartition("_")[2]
    return last in words or last.removesuffix("s") in words


def is_answer(column: Column) -> bool:
    return ends_in(column, _ANSWER_WORDS) or column.name in PAIR


def answer_columns(table: Table) -> list[Column]:
    """Return the columns of text, numbers or messages that are named like an answer."""
    firsts = ((column, table.first(column)) for column in table.fields() if is_answer(column))
    return [column for column, value in firsts if type(value) in (str, int) or holds_messages(value)]


def completion_column(table: Table, options: ReadOptions) -> Column | None:
    """Return the column of --completion, else the one answer beside a prompt, if nothing else gives the text.

    Raises:
        Ambiguity: If several columns may be that answer.
    """
    if options.completion:
        return table.named(options.completion, "completion")
    taken = set(map(normal, several(options.label) + several(options.group)))
    answers = [column for column in answer_columns(table) if not column.path and column.key not in taken]
    has_text = table.usual(TEXT[:2]) or list_column(table, MESSAGES) or list_column(table, [["input_ids"]])
    if (
        not answers
        or has_text
        or options.text
        or is_placed(table, options, answers)
        or not table.usual(PROMPT)
    ):
        return None
    column = table.usual([["completion"]])
    if column or options.task != "binary":  # a topic or a difficulty may well be the question's
        return column
    references = [column.key for column in answers if _REFERENCE_WORDS.intersection(column.key.split("_"))]
    responses = [column.key for column in answers if column.key not in references]
    responses = [key for key in responses if key not in ("answer", "solution")] or responses
    if len(answers) == 2 and len(references) == 1 and not (options.label or table.usual(LABEL)):
        raise Ambiguity(
            f"There is no label, and {answers[0]} and {answers[1]} may be a right and a wrong answer.",
            {"pair": [references[0], responses[0]]},
            {"completion": responses[0]},
        )
    if len(responses) > 1:
        raise Ambiguity(
            f"Any of {listing(map(repr, responses))} may be the answer to read. If one is right and another "
            "wrong, --pair RIGHT,WRONG reads both.",
            *({"completion": key} for key in responses),
        )
    return Column(responses[0]) if responses else None


def find_content(table: Table, options: ReadOptions, completion: Column | None) -> Layout:
    """Return a layout without labels: a prompt and `completion`, or else a text, messages or token ids."""
    if completion:
        return _completions(table, options, completion)
    if template_is_text(options):
        fields, template = template_columns(table, options), options.template or ""
        table.notes.append("The text is the filled template.")
        return Layout(
            "statements", [], lambda row: [_text(fill(template, "", template_values(fields, row))[0])]
        )
    messages, input_ids = list_column(table, MESSAGES), list_column(table, [["input_ids"]])
    if options.text or not (messages or input_ids):
        column = table.find(options.text, TEXT, "text") or _refuse_without_text(table)
        makers = {column: _maker_for(column, table.first(column))}
    elif messages and not any(is_empty(messages.of(row)) for row in table.rows):
        makers = {messages: _chat}
    else:
        usual = {messages: _chat, table.usual(TEXT[:1]): _text, input_ids: _token_ids}
        makers = {column: make for column, make in usual.items() if column}
    table.notes.append(f"Took the text from {', else '.join(map(str, makers))}.")

    def make(row: Row) -> list[Chain]:
        for column, chain_of in makers.items():
            if not is_empty(value := column.of(row)):
                return [chain_of(value)]
        raise RowError("the text is empty")

    return Layout("statements", list(makers), make)


def _refuse_without_text(table: Table) -> Column:
    """A column is suggested if it has messages, or is the only one with several words that is not a passage."""
    firsts = {each.dotted: table.first(each) for each in table.fields() if not ends_in(each, PASSAGE)}
    chats = [name for name, value in firsts.items() if holds_messages(value)]
    likely = chats or [name for name, text in firsts.items() if isinstance(text, str) and " " in text.strip()]
    raise table.lacks(
        "text", "Name it with --text COLUMN.", *({"text": name} for name in likely if len(likely) == 1)
    )


def _text(value: Any) -> Chain:
    return Chain("", "", as_text(value, "the text"))


def _chat(value: Any) -> Chain:
    messages = as_messages(value, "the chat")
    return Chain("", "", transcript(messages), messages=messages)


def _token_ids(value: Any) -> Chain:
    ids = [as_integer(item, "a token id") for item in as_list(value, "'input_ids'")]
    if not ids or min(ids) < 0:
        raise RowError("a token id is negative" if ids else "the list of token ids is empty")
    return Chain("", "", input_ids=ids)


def _maker_for(column: Column, written: Any) -> Callable[[Any], Chain]:
    """What one column holds, going by its first value. In most columns, "[1, 2]" is a text."""
    first = nested_or_text(written)
    item = first[0] if isinstance(first, list) and first else None
    is_ids = isinstance(item, int) and (written is first or column.key == "input_ids")
    return _chat if holds_messages(item) else _token_ids if is_ids else _text


def _completions(table: Table, options: ReadOptions, column: Column) -> Layout:
    usual = [] if options.text else table.present(*PROMPT[0])
    if len(usual) > 1:  # --text alone would leave the completion out
        raise Ambiguity(
            f"Any of {listing(usual)} may be the prompt of {column}.",
            *({"text": each.key, "completion": column.dotted} for each in usual),
        )
    prompts = Prompts(table, options)
    if prompts.column is None or prompts.column == column:
        raise table.lacks("prompt", f"Name the text that {column} follows with --text COLUMN.")
    table.notes.append(f"Took prompts from {prompts.column}, and what is read after them from {column}.")
    return Layout(
        "completions",
        [prompts.column, column],
        lambda row: [prompts.chain(row, column.of(row), "the completion")],
    )


class Prompts:
    """The column of prompts, which completions, pairs and multiple choice have."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.column = table.find(options.text, PROMPT, "text")
        # Then the template places the prompt, and its {text} is the completion alone.
        self._in_template = self.column in template_columns(table, options).values()

    def of(self, row: Row) -> Any:
        return self.column.of(row) if self.column else None

    def chain(self, row: Row, completion: Any, what: str) -> Chain:
        """Return the chain of a row's prompt and a completion, either of which may be messages."""
        prompt = self.of(row)
        if holds_messages(prompt) or holds_messages(completion):
            opening = _turns(prompt, "user", "the prompt") if self.column else []
            return _continued(opening, _turns(completion, "assistant", what))
        completion = as_text(completion, what)
        if self.column is None:
            return Chain("", "", completion)
        prompt = as_text(prompt, "the prompt")
        space = "" if prompt[-1].isspace() or completion[0].isspace() else " "
        lead = "" if self._in_template else prompt + space
        return Chain("", prompt, lead + completion, reply_start=len(lead))


def _turns(value: Any, role: str, what: str) -> list[Message]:
    return as_messages(
        value if holds_messages(value) else {"role": role, "content": as_text(value, what)}, what
    )


def _continued(opening: list[Message], reply: list[Message]) -> Chain:
    messages, start = opening + reply, len(opening)
    # In some files the completion is the whole conversation, prompt and all.
    if opening and usual_role(reply[0]["role"]) != "assistant" and opening[-1] in reply[:-1]:
        messages, start = reply, start if reply[:start] == opening else reply.index(opening[-1]) + 1
    return Chain("", "", transcript(messages), messages=messages, reply_start=start)
