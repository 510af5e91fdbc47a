"""From what a user asks to have scored to chains: text, conversations, token ids, a file or a table."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from featurestore.errors import InputError, NotFoundError
from ingest.layouts import registry
from ingest.layouts.chains import BadRow, Chain, Source
from ingest.layouts.questions import read_questions
from ingest.monitoring.reading import Reading
from ingest.options import GenerateOptions, MonitorOptions, ReadOptions, ScoreOptions
from ingest.readers import names
from ingest.readers.cells import RowError, clean, parse_nested
from ingest.readers.files import read_plain_text

_FILE_NAME = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|txt)(\.gz)?", re.IGNORECASE)
_JSON_CHAT = re.compile(r"""[\s\[]*\{.{0,2000}?["'](role|from)["']\s*:""", re.DOTALL)
_CONVERSATION_ID = re.compile(r"(conversation|conv|chat|dialog(ue)?|session|thread|group|chain)(_?id)?")
_CONTENT = {"content", "value", "parts", "tool_calls"}


class Input(NamedTuple):
    layout: str  # the kind of a source, or `text` for plain texts
    chains: list[Chain]
    bad: list[BadRow]
    warnings: list[str]

    @classmethod
    def of(cls, source: Source) -> Input:
        return cls(source.kind, source.chains, source.bad, source.warnings)


def read_input(data: Any, asked: ScoreOptions, reading: Reading) -> Input:
    path = _path(data)
    is_text_file = path is not None and path.suffix == ".txt"
    is_list = isinstance(data, list | tuple) and bool(data) and all(isinstance(item, str) for item in data)
    general = {*MonitorOptions.model_fields, "prompt_tokens", "encoding" if is_text_file else ""}
    of_table = asked.model_dump(exclude=general, exclude_none=True)
    if not (is_list or is_text_file or (isinstance(data, str) and not path)):
        return _from_table(data, of_table | {"drop": asked.drop}, reading)
    if any(of_table.values()):
        flags = " and ".join(f"--{name}" for name in of_table)
        raise InputError(
            f"This is plain text, and options such as {flags} describe a file or table. Leave them out."
        )
    if is_list:
        return _from_texts(data)
    return from_text(read_plain_text(path, asked.encoding) if path else data, reading)


def from_text(text: str, reading: Reading) -> Input:
    """For a probe of one-line statements, each line is one."""
    is_one = (
        reading.kind != "statements" or reading.probe.training["has_line_breaks"] or _JSON_CHAT.match(text)
    )
    lines = [] if is_one else [line for line in text.splitlines() if line.strip()]
    return _from_texts(lines or [text])


def prompt_of(data: Any) -> Chain:
    """One text or conversation, for the model to respond to."""
    path = _path(data)
    data = read_plain_text(path, None) if path else data
    rows = [] if isinstance(data, str) else _conversations(data)
    if not (rows or isinstance(data, str)):
        raise InputError("A prompt is one text or one list of messages. For a batch, use Monitor.watch.")
    _, chains, bad, _ = _from_rows(rows, ReadOptions()) if rows else _from_texts([data])
    if bad:
        raise InputError(f"The conversation cannot be read: {bad[0].reason}.")
    if len(chains) > 1:
        raise InputError("This is several conversations. For a batch, use Monitor.watch.")
    return replace(chains[0], label=None, origin="the prompt")


def _path(data: Any) -> Path | None:
    if isinstance(data, os.PathLike) or (isinstance(data, str) and os.path.isfile(os.path.expanduser(data))):
        return Path(data).expanduser()
    if isinstance(data, str) and _FILE_NAME.fullmatch(data):
        raise NotFoundError(f"There is no file {data}. Check the path.")
    return None


def _from_texts(texts: list[str]) -> Input:
    chats = [_json_conversations(text) for text in texts]
    if all(chats):
        return _from_rows([row for rows in chats for row in rows], ReadOptions())
    if any(chats):
        raise InputError("Some of these texts are conversations in JSON, and some are not. Score them apart.")
    chains = []
    for number, text in enumerate(texts, start=1):
        try:
            clean(text)
        except RowError as error:
            raise InputError(f"Text {number} cannot be read: {error}.") from None
        if not text.strip():
            raise InputError(f"Text {number} is empty. Give something to score.")
        chains.append(Chain(str(number), str(number), re.sub("\r\n?", "\n", text), origin=f"text {number}"))
    return Input("text", chains, [], [])


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and ("role" in item or "from" in item) and not _CONTENT.isdisjoint(item)


def _is_conversation(items: Any) -> bool:
    return isinstance(items, list | tuple) and any(map(_is_message, items))


def _conversations(data: Any) -> list[dict[str, Any]]:
    """A row for each conversation, if the data is a message, a conversation or a list of conversations."""
    if _is_message(data) and isinstance(data.get("role", data.get("from")), str):
        return [{"messages": [data]}]
    if isinstance(data, Mapping):
        return [dict(data)] if any(map(_is_conversation, data.values())) else []
    if not _is_conversation(data):
        is_batch = isinstance(data, list | tuple) and any(map(_is_conversation, data))
        return [{"messages": item} for item in data] if is_batch else []
    for key in next(filter(_is_message, data)):
        values = {str(item.get(key)) for item in data if isinstance(item, Mapping)}
        if _CONVERSATION_ID.fullmatch(str(key).lower()) and len(values) > 1:
            raise InputError(
                f"These messages have {len(values)} values of {key!r}, so they are not one conversation. Give "
                "each conversation as one row with its `messages`, or score each message alone with --text."
            )
    return [{"messages": list(data)}]


def _json_conversations(text: str) -> list[dict[str, Any]]:
    """The same, of JSON or JSON Lines. What is meant as such is never scored as plain text."""
    if not _JSON_CHAT.match(text):
        return []
    value = None
    with suppress(RowError):
        value = parse_nested(text)
    if not isinstance(value, list | dict):
        try:
            value = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"This looks like a conversation in JSON, but is not valid JSON ({error}). Write it as "
                '[{"role": "user", "content": "…"}].'
            ) from None
    rows = value if isinstance(value, list) else []
    is_rows = all(isinstance(row, dict) and _conversations(row) for row in rows)
    return _conversations(value) or (rows if is_rows else [])


def _as_ids(data: Any) -> list[list[int]]:
    """The rows, if the data is a list, array or tensor of token ids, or a batch of them."""
    rows = data.tolist() if hasattr(data, "tolist") else data
    if not (isinstance(rows, list | tuple) and rows) or isinstance(rows[0], Mapping):
        return []
    rows = clean(rows if hasattr(rows[0], "__len__") else [rows])
    is_ids = all(isinstance(row, list) and row and all(type(item) is int for item in row) for row in rows)
    return rows if is_ids else []


def _from_table(data: Any, asked: dict[str, Any], reading: Reading) -> Input:
    context = asked.pop("context", None) if reading.kind == "responses" else None
    options = ReadOptions.of(asked)
    if not options.text and (rows := _conversations(data)):
        return _from_rows(rows, options)
    if batch := _as_ids(data):
        chains = [Chain(str(n), str(n), input_ids=ids, origin=f"chain {n}") for n, ids in enumerate(batch, 1)]
        return Input("ids", chains, [], [])
    if reading.kind == "responses":
        return _responses(data, options, context, reading.settings.template)
    # Labels are not needed, and a file's may be the classes or numbers that the probe predicts.
    label = None if reading.probe.task == "binary" else "none"
    templated = options.model_copy(update={"template": reading.settings.template, "label": label})
    table = registry.read_table(data, options, names.expected(templated), None)
    if not (options.text or table.bad) and all(_is_message(row.cells) for row in table.rows):
        return _from_rows(_conversations([dict(row.cells) for row in table.rows]), options)
    return Input.of(registry.read_rows(table, templated, labels_required=False))


def _from_rows(rows: list[dict[str, Any]], options: ReadOptions) -> Input:
    in_memory = options.model_copy(update={"encoding": None, "columns": None})
    return Input.of(registry.read(rows, in_memory, labels_required=False))


def _responses(data: Any, asked: ReadOptions, context: Any, template: str | None) -> Input:
    """A file of questions and responses, for a probe of what `ingest generate` stored."""
    if asked.steps or asked.pair or asked.spans:
        raise InputError(
            "This probe reads questions and responses. Name their columns with --text and --completion."
        )
    given = asked.model_dump(
        include={"choices", "system", "tools", "encoding", "columns", "choice_by", "ignore"}
    )
    options = GenerateOptions(question=asked.text, response=asked.completion or "response", **given)
    options = options.model_copy(update={"template": template, "context": context})
    return Input.of(read_questions(data, options, needs_references=False))
