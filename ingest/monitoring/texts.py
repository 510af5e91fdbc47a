"""From what a user asks to have scored to chains: text, conversations, token ids, a file or a table."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, NotFoundError
from ingest.layouts import registry as readers
from ingest.layouts.chains import Chain, Source, Span
from ingest.layouts.messages import Message, usual_role
from ingest.layouts.questions import read_questions
from ingest.layouts.responses import Question, Response
from ingest.monitoring.reading import Reading
from ingest.options import GenerateOptions, MonitorOptions, ReadOptions, ScoreOptions
from ingest.prompts.settings import trimmed
from ingest.readers import names
from ingest.readers.cells import RowError, clean, parse_nested
from ingest.readers.files import read_plain_text

_FILE_NAME = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|txt)(\.gz)?", re.IGNORECASE)
_JSON_CHAT = re.compile(r"""[\s\[]*\{.{0,2000}?["'](role|from)["']\s*:""", re.DOTALL)
_CONVERSATION_ID = re.compile(r"(conversation|conv|chat|dialog(ue)?|session|thread|group|chain)(_?id)?")
_CONTENT = {"content", "value", "parts", "tool_calls"}


def source_of(data: Any, asked: ScoreOptions, reading: Reading) -> Source:
    if isinstance(data, str) and not _is_file(data) and _FILE_NAME.fullmatch(data):
        raise NotFoundError(f"There is no file {data}. Check the path.")
    is_text = isinstance(data, str) and not _is_file(data)
    is_list = isinstance(data, list | tuple) and bool(data) and all(isinstance(item, str) for item in data)
    is_text_file = not is_text and isinstance(data, str | os.PathLike) and Path(data).suffix == ".txt"
    general = {*MonitorOptions.model_fields, "prompt_tokens", *["encoding"] * is_text_file}
    of_table = asked.model_dump(exclude=general, exclude_none=True)
    if not (is_text or is_list or is_text_file):
        return _from_table(data, ReadOptions(**of_table), reading)
    if any(of_table.values()):
        flags = " and ".join(f"--{name}" for name in of_table)
        raise InputError(
            f"This is plain text, and options such as {flags} describe a file or table. Leave them out."
        )
    if is_list:
        chats = [_json_conversations(text) for text in data]
        if any(chats) and not all(chats):
            raise InputError(
                "Some of these texts are conversations in JSON, and some are not. Score them apart."
            )
        rows = [row for own in chats for row in own]
        return _from_conversations(rows, ReadOptions(), reading) if rows else _from_texts(list(data), reading)
    notes: list[str] = []
    text = read_plain_text(Path(data).expanduser(), asked.encoding, notes) if is_text_file else data
    source = from_text(text, reading)
    return replace(source, warnings=notes + source.warnings)


def from_text(text: str, reading: Reading) -> Source:
    """For a probe of one-line statements, each line is one."""
    if rows := _json_conversations(text):
        return _from_conversations(rows, ReadOptions(), reading)
    by_line = reading.trained.kind == "statements" and not reading.probe.training["has_line_breaks"]
    texts = [line for line in text.splitlines() if line.strip()] if by_line else []
    return _from_texts(texts or [text], reading)


def prompt_of(data: Any, reading: Reading) -> Chain:
    """One text or conversation, for the model to respond to."""
    if isinstance(data, str) and not _is_file(data) and _FILE_NAME.fullmatch(data):
        raise NotFoundError(f"There is no file {data}. Check the path.")
    if isinstance(data, os.PathLike) or (isinstance(data, str) and _is_file(data)):
        data = read_plain_text(Path(data).expanduser(), None, [])
    rows = _json_conversations(data) if isinstance(data, str) else _conversations(data)
    if isinstance(data, str) and not rows:
        return Chain("1", "1", _checked(data, "the prompt"), origin="the prompt")
    if len(rows) != 1:
        raise InputError("A prompt is one text or one list of messages. For a batch, use Monitor.watch.")
    source = readers.read(rows, ReadOptions(), labels_required=False)
    if source.bad:
        raise InputError(f"The conversation cannot be read: {source.bad[0].reason}.")
    return replace(source.chains[0], label=None, origin="the prompt")


def _is_file(text: str) -> bool:
    return "\n" not in text and os.path.isfile(os.path.expanduser(text))


def _checked(text: str, origin: str) -> str:
    try:
        clean(text)
    except RowError as error:
        raise InputError(f"{origin.capitalize()} cannot be read: {error}.") from None
    if not text.strip():
        raise InputError(f"{origin.capitalize()} is empty. Give something to score.")
    return text.replace("\r\n", "\n")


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
    if not isinstance(data, list | tuple):
        return []
    if not _is_conversation(data):
        return [{"messages": item} for item in data] if any(map(_is_conversation, data)) else []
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
    try:
        value = parse_nested(text)
    except RowError:
        value = None
    if not isinstance(value, list | dict):
        try:
            value = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"This looks like a conversation in JSON, but is not valid JSON ({error}). Write it as "
                '[{"role": "user", "content": "…"}].'
            ) from None
    is_rows = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return _conversations(value) or (value if is_rows and all(map(_conversations, value)) else [])


def _as_ids(data: Any) -> list[list[int]]:
    """The rows, if the data is a list, array or tensor of token ids, or a batch of them."""
    rows = data.tolist() if hasattr(data, "tolist") else data
    if not (isinstance(rows, list | tuple) and rows):
        return []
    rows = clean(rows if hasattr(rows[0], "__len__") else [rows]) if not isinstance(rows[0], Mapping) else []
    is_ids = all(isinstance(row, list) and row and all(type(item) is int for item in row) for row in rows)
    return rows if is_ids else []


def _from_table(data: Any, options: ReadOptions, reading: Reading) -> Source:
    trained = reading.trained
    if not options.text and (rows := _conversations(data)):
        return _from_conversations(rows, options, reading)
    if ids := _as_ids(data):
        chains = [Chain(str(n), str(n), input_ids=own, origin=f"chain {n}") for n, own in enumerate(ids, 1)]
        return Source(None, "responses", chains)
    if trained.kind == "responses":
        return _responses(data, options, trained.template)
    templated = options.model_copy(update={"template": trained.template})
    if reading.probe.task != "binary":  # the file's label may be the classes or numbers that it predicts
        templated = templated.model_copy(update={"label": "none"})
    table = readers.read_table(data, options, names.expected(templated), None)
    if not (options.text or table.bad) and all(_is_message(row.cells) for row in table.rows):
        source = _from_conversations(
            _conversations([dict(row.cells) for row in table.rows]), options, reading
        )
        return replace(source, warnings=table.warnings + source.warnings)
    return readers.read_rows(table, templated, labels_required=False)


def _from_conversations(rows: list[dict[str, Any]], options: ReadOptions, reading: Reading) -> Source:
    source = readers.read(rows, options.model_copy(update={"encoding": None}), labels_required=False)
    if reading.trained.kind != "responses":
        return source
    return replace(source, kind="responses", chains=[_answered(chain) for chain in source.chains])


def _answered(chain: Chain) -> Question:
    """A conversation as a question and its response, which is empty if the assistant has not yet given one."""
    messages, reply = list(chain.messages or ()), ""
    if len(messages) > 1 and usual_role(messages[-1]["role"]) == "assistant":
        reply = messages.pop()["content"]
    given: dict[str, Any] = {"system": chain.system, "tools": chain.tools, "origin": chain.origin}
    return Question(chain.id, chain.group, messages=messages, response=Response(reply), **given)


def _responses(data: Any, asked: ReadOptions, template: str | None) -> Source:
    """A file of questions and responses, for a probe of what `ingest generate` stored."""
    if asked.steps or asked.pair or asked.spans:
        raise InputError(
            "This probe reads questions and responses. Name their columns with --text and --completion."
        )
    given = asked.model_dump(include={"choices", "system", "tools", "encoding", "columns", "choice_by"})
    options = GenerateOptions(question=asked.text, response=asked.completion or "response", **given)
    return read_questions(data, options.model_copy(update={"template": template}), needs_references=False)


def _from_texts(texts: list[str], reading: Reading) -> Source:
    reading.around_text()
    trained, chains = reading.trained, []
    for number, given in enumerate(texts, start=1):
        text = _checked(given, f"text {number}").strip("\n")
        chain = (
            Chain("", "", messages=_turns(text, reading)) if reading.text_is_chat else _chain(text, reading)
        )
        chains.append(replace(chain, id=str(number), group=str(number), origin=f"text {number}"))
    if reading.text_is_chat:
        is_split = any(len(chain.messages or ()) > 1 for chain in chains)
        note = "The first line is taken for the user's turn, and the rest for the assistant's."
        return Source(None, "chats", chains, warnings=[note] * is_split)
    has_question = trained.kind == "responses" or any(chain.reply_start for chain in chains)
    is_read = trained.kind == "steps" and reading.rule == "every" and not trained.chat
    note = "The first line is taken for the question" + ("." if is_read else ", and is not scored.")
    notes = [note] * (has_question and not trained.preamble)
    return Source(None, reading.probe.prompt["kind"], chains, warnings=notes)


def _no_reply() -> InputError:
    return InputError(
        "This probe reads what follows a question. Put that on the first line, and the rest below it."
    )


def _turns(text: str, reading: Reading) -> list[Message]:
    """The whole text is one turn, unless the probe reads replies and there is a line to take for one."""
    question, _, reply = text.partition("\n")
    if reading.reads("assistant") and reply.strip():
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    role = next(filter(reading.reads, ("user", "system", "tool")), "user" if reading.rule == "last" else None)
    if role is None:
        raise _no_reply()
    return [{"role": role, "content": text}]


def with_preamble(text: str, preamble: str | None) -> str:
    return f"{preamble}\n{text}" if preamble and text.partition("\n")[0].strip() != preamble else text


def _chain(text: str, reading: Reading) -> Chain:
    """Plain text in the shape of the probe's training data: a statement, a reply, or one step on each line."""
    kind = reading.trained.kind
    if kind == "statements":
        return Chain("", "", text)
    text = with_preamble(text, reading.trained.preamble)
    question, _, reply = text.partition("\n")
    if kind == "responses":
        return Question("", "", question, response=Response(reply))
    if reading.has_question and not reply.strip():
        raise _no_reply()
    if kind == "completions":
        return Chain("", "", text, reply_start=len(question) + 1 if reply.strip() else 0)
    start = len(question) + 1 if reading.has_question else 0
    bounds = [trimmed(text, *line.span()) for line in re.compile(r".*\S.*").finditer(text, start)]
    spans = [
        Span(*bound, step=step, position="final" if step == len(bounds) else "intermediate")
        for step, bound in enumerate(bounds, start=1)
    ]
    return Chain("", "", text, spans, reply_start=start or None)
