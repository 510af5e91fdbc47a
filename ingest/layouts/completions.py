"""Prompt and completion, as text or as messages: one chain, read at the completion."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError
from ingest.layouts.assembly import Assembly, group_of
from ingest.layouts.chains import Chain, Source
from ingest.layouts.columns import is_none
from ingest.layouts.content import list_column, text_lost
from ingest.layouts.layout import Layout
from ingest.layouts.messages import Message, as_messages, holds_messages, transcript, usual_role
from ingest.layouts.statements import read_labelled
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import as_text
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names


@dataclass(frozen=True)
class Prompts:
    """The column of prompts, which pairs and multiple choice have too."""

    column: Column | None
    in_template: bool  # then the template places the prompt, and its {text} is the completion alone

    @classmethod
    def of(cls, table: Table, options: ReadOptions) -> Prompts:
        if options.template and "text" not in field_names(options.template):
            raise text_lost("completion")
        column = None if is_none(options.text) else table.find(options.text, names.PROMPT, "--text")
        return cls(column, column in _template_columns(table, options))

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
        group = group_of(transcript(opening)) if opening else ""
        return Chain("", group, transcript(messages), messages=messages, reply_start=len(opening))


@dataclass(frozen=True)
class Completions:
    prompts: Prompts
    column: Column

    def columns(self) -> list[Column | None]:
        return [self.prompts.column, self.column]

    def chain(self, row: Row, assembly: Assembly) -> Chain:
        return self.prompts.chain(row, self.column.of(row), "the completion")

    def note(self) -> str:
        return f"Took prompts from {self.prompts.column}, and what is read after them from {self.column}."


def _turns(value: Any, role: str, what: str) -> list[Message]:
    return (
        as_messages(value, what)
        if holds_messages(value)
        else [{"role": role, "content": as_text(value, what)}]
    )


def _template_columns(table: Table, options: ReadOptions) -> list[Column]:
    return [table.named(name, "--template") for name in field_names(options.template or "") if name != "text"]


def chooses_text(table: Table, options: ReadOptions, columns: list[Column]) -> bool:
    """Whether the options already say what the text is, or place any of these columns in it."""
    if options.text or (options.template and "text" not in field_names(options.template)):
        return True
    return any(column in columns for column in _template_columns(table, options))


def has_completions(table: Table, options: ReadOptions) -> bool:
    """Without --completion, only where no column or option gives a text that may have the completion in it."""
    if options.completion:
        return True
    column = table.usual(names.COMPLETION)
    if (
        column is None
        or chooses_text(table, options, [column])
        or names.normal(options.label or "") == column.key
    ):
        return False
    if (
        table.usual(names.TEXT[:2])
        or list_column(table, names.MESSAGES)
        or list_column(table, names.INPUT_IDS)
    ):
        return False
    first = table.first(column)
    return table.usual(names.PROMPT) is not None and (type(first) in (str, int) or holds_messages(first))


def find_completions(table: Table, options: ReadOptions) -> Completions:
    column, prompts = (
        table.find(options.completion, names.COMPLETION, "--completion"),
        Prompts.of(table, options),
    )
    if column is None or prompts.column is None:
        raise table.lacks("prompt", "Name it with --text COLUMN.")
    if column == prompts.column:
        raise InputError(
            f"{column} cannot be both the prompt and the completion. Name the prompt with --text."
        )
    return Completions(prompts, column)


def _read(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    return read_labelled(table, options, labels_required, find_completions(table, options), "completions")


COMPLETIONS = Layout("completions", has_completions, _read, ("completion",))
