"""The columns that hold what the model reads: a text, messages, token ids, or a prompt and what follows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from featurestore.errors import InputError, listing
from ingest.layouts.chains import Chain
from ingest.layouts.columns import (
    answer_columns,
    chooses_text,
    ends_in,
    is_none,
    list_column,
    template_columns,
    template_is_text,
    template_values,
)
from ingest.layouts.messages import Message, as_messages, holds_messages, transcript, usual_role
from ingest.layouts.sampling import group_of
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, as_integer, as_list, as_text, is_empty, nested_or_text
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import fill


class Content(NamedTuple):
    """The columns that hold a row's content, any prompt first, and what makes a chain of them."""

    columns: list[Column]
    chain: Callable[[Row], Chain]


def find_content(table: Table, options: ReadOptions) -> Content:
    """Return a text, messages or token ids. A row uses the first of those columns that it fills."""
    if template_is_text(options):
        fields, template = template_columns(table, options), options.template or ""
        table.notes.append("The text is the filled template.")
        return Content([], lambda row: _text(fill(template, "", template_values(fields, row))[0]))
    messages, input_ids = list_column(table, names.MESSAGES), list_column(table, names.INPUT_IDS)
    if options.text or not (messages or input_ids):
        column = table.find(options.text, names.TEXT, "--text")
        if column is None:
            raise _no_text(table)
        makers = {column: _maker_for(column, table.first(column))}
    elif messages and not any(is_empty(messages.of(row)) for row in table.rows):
        makers = {messages: _chat}
    else:
        usual = {messages: _chat, table.usual(names.TEXT[:1]): _text, input_ids: _token_ids}
        makers = {column: make for column, make in usual.items() if column}
    table.notes.append(f"Took the text from {', else '.join(map(str, makers))}.")
    columns = list(makers)

    def chain(row: Row) -> Chain:
        for column in columns:
            if not is_empty(value := column.of(row)):
                return makers[column](value)
        raise RowError("the text is empty")

    return Content(columns, chain)


def _no_text(table: Table) -> InputError:
    """A column is suggested if it has messages, or is the only one with several words that is not a passage."""
    firsts = {
        each.dotted: table.first(each)
        for each in table.fields()
        if not ends_in(each, names.flat(names.PASSAGE))
    }
    chats = [name for name, value in firsts.items() if holds_messages(value)]
    likely = chats or [
        name for name, value in firsts.items() if isinstance(value, str) and " " in value.strip()
    ]
    return table.lacks(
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
    """What one column holds, going by its first value."""
    first = nested_or_text(written)
    item = first[0] if isinstance(first, list) and first else None
    is_ids = isinstance(item, int) and (
        written is first or column.key == "input_ids"
    )  # "[1, 2]" may be a text
    return _chat if holds_messages(item) else _token_ids if is_ids else _text


@dataclass(frozen=True)
class Prompts:
    """The column of prompts, which completions, pairs and multiple choice have."""

    column: Column | None
    in_template: bool  # then the template places the prompt, and its {text} is the completion alone

    @classmethod
    def of(cls, table: Table, options: ReadOptions) -> Prompts:
        column = None if is_none(options.text) else table.find(options.text, names.PROMPT, "--text")
        return cls(column, column in template_columns(table, options).values())

    def chain(self, row: Row, completion: Any, what: str) -> Chain:
        prompt = self.column.of(row) if self.column else None
        if holds_messages(prompt) or holds_messages(completion):
            return self._chat(prompt, _turns(completion, "assistant", what))
        completion = as_text(completion, what)
        if self.column is None:
            return Chain("", "", completion)
        prompt = as_text(prompt, "the prompt")
        lead = prompt if prompt[-1].isspace() or completion[0].isspace() else prompt + " "
        lead = "" if self.in_template else lead
        return Chain("", group_of(prompt), lead + completion, reply_start=len(lead))

    def _chat(self, prompt: Any, completion: list[Message]) -> Chain:
        opening = _turns(prompt, "user", "the prompt") if self.column else []
        # In some files the completion is the whole conversation, prompt and all.
        if opening and usual_role(completion[0]["role"]) != "assistant" and opening[-1] in completion[:-1]:
            is_prefix = completion[: len(opening)] == opening
            cut = len(opening) if is_prefix else completion.index(opening[-1]) + 1
            opening, completion = completion[:cut], completion[cut:]
        messages = opening + completion
        return Chain("", "", transcript(messages), messages=messages, reply_start=len(opening))


def _turns(value: Any, role: str, what: str) -> list[Message]:
    return (
        as_messages(value, what)
        if holds_messages(value)
        else [{"role": role, "content": as_text(value, what)}]
    )


def completion_column(table: Table, options: ReadOptions) -> Column | None:
    """Return the column of --completion, else the one answer beside a prompt, if nothing else gives the text.

    Raises:
        Ambiguity: If several columns may be that answer.
    """
    if options.completion:
        return table.named(options.completion, "--completion")
    labels = map(names.normal, names.several(options.label))
    taken = {*labels, *map(names.normal, names.several(options.group))}
    answers = [column for column in answer_columns(table) if not column.path and column.key not in taken]
    has_text = (
        table.usual(names.TEXT[:2])
        or list_column(table, names.MESSAGES)
        or list_column(table, names.INPUT_IDS)
    )
    if not answers or has_text or chooses_text(table, options, answers) or not table.usual(names.PROMPT):
        return None
    if column := table.usual(names.COMPLETION):
        return column
    if options.task != "binary":  # a topic or a difficulty may well be the question's
        return None
    references = [column for column in answers if set(column.key.split("_")) & names.REFERENCE_WORDS]
    responses = [column for column in answers if column not in references]
    responses = [column for column in responses if column.key not in ("answer", "solution")] or responses
    if len(answers) == 2 and len(references) == 1 and not (options.label or table.usual(names.LABEL)):
        raise Ambiguity(
            f"There is no label, and {answers[0]} and {answers[1]} may be a right and a wrong answer.",
            {"pair": [references[0].key, responses[0].key]},
            {"completion": responses[0].key},
        )
    if len(responses) > 1:
        raise Ambiguity(
            f"Any of {listing(responses)} may be the answer to read. If one is right and another wrong, "
            "--pair RIGHT,WRONG reads both.",
            *({"completion": column.key} for column in responses),
        )
    return responses[0] if responses else None


def find_completions(table: Table, options: ReadOptions, column: Column) -> Content:
    """Return a prompt and, after it, the completion in `column`."""
    try:
        prompts = Prompts.of(table, options)
    except Ambiguity as clash:  # --text alone would leave the completion out
        raise Ambiguity(
            clash.cause, *({**each, "completion": column.dotted} for each in clash.readings)
        ) from None
    if prompts.column in (None, column):
        raise table.lacks("prompt", f"Name the text that {column} follows with --text COLUMN.")
    table.notes.append(f"Took prompts from {prompts.column}, and what is read after them from {column}.")
    return Content(
        [*filter(None, [prompts.column]), column],
        lambda row: prompts.chain(row, column.of(row), "the completion"),
    )
