"""From what a user asks to have scored to chains in the layout of the probe's training rows."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, NotFoundError
from featurestore.utils.column_names import MESSAGES
from ingest.layouts import registry
from ingest.layouts.assembly import assemble
from ingest.layouts.chains import Chain, Logged, Question, Response, Source, Span
from ingest.layouts.logs.records import Log
from ingest.layouts.logs.source import read_log, source_of
from ingest.layouts.messages import holds_messages, usual_role
from ingest.layouts.questions import question_table, questions_of, response_column
from ingest.monitoring.reader import STEP_KINDS, ProbeReader
from ingest.options import GenerateOptions, MonitorOptions, ReadOptions, ScoreOptions
from ingest.prompts.chats.template import Separators
from ingest.prompts.margins import evened, parted
from ingest.prompts.responses import replayed
from ingest.prompts.settings import Unreadable
from ingest.readers.cells import RowError, clean, parse_nested
from ingest.readers.files import read_plain_text, read_table
from ingest.readers.table import Table

_FILE_NAME = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|txt|eval)(\.gz)?", re.IGNORECASE)
_JSON_CHAT = re.compile(r"""[\s\[]*\{.{0,2000}?["'](role|from)["']\s*:""", re.DOTALL)
_CONVERSATION_ID = re.compile(r"(conversation|conv|chat|dialog(ue)?|session|thread|group|chain)(_?id)?")


class Verbatim(str):
    """A text that is never taken for a file's name."""


class _PlainText(Chain):
    """One that came from no table, so that only its lines can tell its question from its reply."""


def read_source(data: Any, options: ScoreOptions, reader: ProbeReader) -> Source:
    """The chains of a text, a conversation, token ids, a list of any one of those, or a file or table."""
    columns = options.model_dump(exclude={*MonitorOptions.model_fields, "prompt_tokens"}, exclude_none=True)
    data, asked = _path_or_data(data), _for_questions(columns)
    if (
        log := data
        if isinstance(data, Log)
        else read_log(data if isinstance(data, Path) else None, asked, False)
    ):
        if given := [name for name in ("steps", "pair", "spans") if name in columns]:
            raise InputError(f"A log's prompts and responses are read as they were. Leave out --{given[0]}.")
        return source_of(log, asked.model_copy(update={"grade": "none"}))
    if isinstance(data, Path) and data.suffix == ".txt":
        data = read_plain_text(data, columns.pop("encoding", None))
    if isinstance(data, str):
        is_by_line = reader.kind == "statements" and not reader.probe.training["has_line_breaks"]
        lines = [line for line in data.splitlines() if line.strip()]
        data = lines if is_by_line and lines and not _JSON_CHAT.match(data) else [data]
    if not (isinstance(data, list | tuple) and data and all(isinstance(item, str) for item in data)):
        return _from_table(data, columns | {"drop": options.drop}, reader)
    if flags := [f"--{name}" for name, value in columns.items() if value]:
        raise InputError(f"This is plain text, and {flags[0]} describes a file or table. Leave it out.")
    return _from_texts(list(data))


def _for_questions(columns: dict[str, Any]) -> GenerateOptions:
    shared = {name: value for name, value in columns.items() if name in GenerateOptions.model_fields}
    named = {"question": columns.get("text"), "response": columns.get("completion")}
    return GenerateOptions.of(shared | named)


def read_prompt(data: Any) -> Chain:
    """One text or conversation, for the model to respond to."""
    data = _path_or_data(data)
    if isinstance(data, Path):
        data = read_plain_text(data, None)
    rows = _conversations(data)
    source = _from_texts([data]) if isinstance(data, str) else _from_rows(rows) if rows else None
    if source is None or len(source.chains) + len(source.bad) > 1:
        raise InputError("A prompt is one text or one list of messages. For a batch, use Monitor.watch.")
    if source.bad:
        raise InputError(f"The conversation cannot be read: {source.bad[0].reason}.")
    return replace(source.chains[0], id="1", label=None)


def _path_or_data(data: Any) -> Any:
    may_be_name = isinstance(data, str) and not isinstance(data, Verbatim)
    if isinstance(data, os.PathLike) or (may_be_name and os.path.isfile(os.path.expanduser(data))):
        return Path(data).expanduser()
    if may_be_name and _FILE_NAME.fullmatch(data):
        raise NotFoundError(f"There is no file {data}. Check the path.")
    return data


def _from_texts(texts: list[str]) -> Source:
    chats = [_json_conversations(text) for text in texts]
    if all(chats):
        return _from_rows([row for rows in chats for row in rows])
    if any(chats):
        raise InputError("Some of these texts are conversations in JSON, and some are not. Score them apart.")
    chains: list[Chain] = []
    for n, text in enumerate(texts, start=1):
        try:
            if not clean(text).strip():
                raise RowError("it is empty")
        except RowError as error:
            raise InputError(f"Text {n} cannot be read: {error}.") from None
        chains.append(_PlainText(str(n), str(n), re.sub("\r\n?", "\n", text), origin=f"text {n}"))
    return Source(None, "statements", chains)


def _is_message(item: Any) -> bool:
    keys = set(item) if isinstance(item, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "parts", "tool_calls"})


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
    is_table = isinstance(value, list) and all(isinstance(row, dict) and _conversations(row) for row in value)
    return _conversations(value) or (list(value) if is_table else [])


def _token_ids(data: Any) -> list[list[int]]:
    """The rows, if the data is a list, array or tensor of token ids, or a batch of them."""
    rows = data.tolist() if hasattr(data, "tolist") else data
    if not (isinstance(rows, list | tuple) and rows) or isinstance(rows[0], Mapping):
        return []
    rows = clean(rows if hasattr(rows[0], "__len__") else [rows])
    is_ids = all(isinstance(row, list) and row and all(type(item) is int for item in row) for row in rows)
    return rows if is_ids else []


def _from_rows(rows: list[dict[str, Any]], **columns: Any) -> Source:
    options = ReadOptions.of(columns | {"encoding": None, "columns": None})  # which are a file's
    return registry.read(rows, options, labels_required=False)


def _from_table(data: Any, columns: dict[str, Any], reader: ProbeReader) -> Source:
    if "text" not in columns and (rows := _conversations(data)):
        return _from_rows(rows, **columns)
    if batch := _token_ids(data):
        chains = [Chain(str(n), str(n), input_ids=ids, origin=f"chain {n}") for n, ids in enumerate(batch, 1)]
        return Source(None, "statements", chains)
    if reader.kind == "responses":
        return _from_questions(data, columns, reader)
    trained = {"template": reader.settings.template}
    # Labels are not needed, and a file's may be the classes or numbers that the probe predicts.
    trained["label"] = None if reader.probe.task == "binary" else "none"
    options = ReadOptions.of(columns).model_copy(update=trained)
    table = read_table(data, options, registry.expected_names(options))
    return _assembled(table, options, columns)


def _is_one_chat(table: Table, options: ReadOptions) -> bool:
    """Rows that are each a message are one conversation."""
    return not (options.text or table.bad) and all(_is_message(row.cells) for row in table.rows)


def _assembled(table: Table, options: ReadOptions, columns: dict[str, Any]) -> Source:
    if _is_one_chat(table, options):
        return _from_rows(_conversations([dict(row.cells) for row in table.rows]), **columns)
    return assemble(table, options, partial(registry.find_layout, labels_required=False))


def _from_questions(data: Any, columns: dict[str, Any], reader: ProbeReader) -> Source:
    """A table of questions and responses, or of conversations that end in a response."""
    if any(map(columns.get, ("steps", "pair", "spans"))):
        raise InputError(
            "This probe reads questions and responses. Name their columns with --text and --completion."
        )
    asked = _for_questions(columns).model_copy(update={"template": reader.settings.template})
    table = question_table(data, asked)
    column = table.named(asked.response, "completion") if asked.response else response_column(table)
    if column:
        return questions_of(table, asked.model_copy(update={"response": column.dotted}), False)
    options = ReadOptions.of(columns | {"label": "none"})
    chats = table.find(options.text, MESSAGES, "text")
    if not (_is_one_chat(table, options) or (chats and holds_messages(table.first(chats)))):
        raise table.lacks("response", "Name it with --completion COLUMN.")
    return _assembled(table, options, columns)


def as_trained(chain: Chain, layout: str, reader: ProbeReader) -> Chain:
    """A chain of a source whose kind is `layout`, put into the layout of the probe's training rows."""
    if isinstance(chain, Logged):
        return _from_log(chain, reader)
    kind, is_plain = reader.kind, isinstance(chain, _PlainText)
    if not chain.spans:
        reader.check_reads_lines()
    if chain.messages and _takes_messages(reader) and kind != "responses":
        return chain if kind in ("chats", layout) else replace(chain, reply_start=len(chain.messages) - 1)
    if isinstance(chain, Question):
        return replace(chain, positions=reader.positions)
    if chain.messages:
        return _joined(*question_and_reply(chain, reader), reader)
    if (layout == kind and not is_plain) or (layout in STEP_KINDS and kind in STEP_KINDS):
        return chain
    if not chain.fields:
        reader.around_text()
    if kind == "statements":
        return replace(chain, spans=(), reply_start=None)
    if split := chain.reply_start:
        return _joined(replace(chain, text=chain.text[:split].strip()), chain.text[split:], reader)
    if not (is_plain or kind == "spans" or reader.reads("user")):
        option = "--steps" if kind == "steps" else "--completion"
        raise Unreadable(
            f"the probe reads what follows a question. Name the column that has it with {option}"
        )
    return _by_lines(chain, reader)


def _from_log(chain: Logged, reader: ProbeReader) -> Chain:
    """A probe of responses reads it as an ingest of the log does, and any other as a conversation or completion."""
    if reader.kind == "responses" and (not chain.messages or _takes_messages(reader)):
        response = replayed(chain, reader.settings, reader.tokenizer, reader.template)
        return replace(chain, response=response, positions=reader.positions)
    plain = Chain(chain.id, chain.group, origin=chain.origin, tools=chain.tools)
    if chain.messages and not reader.reads_reply:
        return as_trained(replace(plain, messages=chain.messages), "chats", reader)
    if chain.messages:
        # Worked examples in the prompt are not what the model said.
        messages = [*chain.messages, chain.reply or {"role": "assistant", "content": ""}]
        replies = [at for at, turn in enumerate(messages) if usual_role(turn["role"]) == "assistant"]
        first_own = replies[-1 - chain.n_own_turns :][0]
        return as_trained(replace(plain, messages=messages, reply_start=first_own), "chats", reader)
    text = chain.text + (chain.response.text if chain.response else "")
    return as_trained(replace(plain, text=text, reply_start=len(chain.text)), "completions", reader)


def without_template(chain: Chain, reader: ProbeReader) -> Chain:
    """A log's prompt that is in the chat template, as the conversation that renders as just that text."""
    if isinstance(chain, Logged) and chain.response:
        bos, reply = reader.tokenizer.bos_token or "", {"role": "assistant", "content": chain.response.text}
        bare, separators = chain.text.removeprefix(bos), Separators(reader.template, reader.tokenizer)
        for messages in (*separators.conversations(bare), *separators.conversations(bos + bare)):
            if reader.template.attempt({"messages": messages}).removeprefix(bos) == bare:
                return replace(chain, messages=messages, reply=reply)
    raise Unreadable("it is already in the chat template, which would be applied twice. Give the messages")


def question_and_reply(chain: Chain, reader: ProbeReader) -> tuple[Chain, str]:
    """A conversation without its last reply, and that reply. The rest is a text if the probe's questions were."""
    messages, reply, takes_messages = list(chain.messages or ()), "", _takes_messages(reader)
    if len(messages) > 1 and usual_role(messages[-1]["role"]) == "assistant":
        last = messages.pop()
        if parts := [key for key in last if last[key] and ("reasoning" in key or key == "tool_calls")]:
            raise Unreadable(
                f"the probe reads a reply's text, and this has {parts[0]}. Put it into the content"
            )
        reply = last["content"]
    if takes_messages:
        return replace(chain, messages=messages), reply
    system = messages.pop(0)["content"] if usual_role(messages[0]["role"]) == "system" else chain.system
    if [usual_role(message["role"]) for message in messages] != ["user"]:
        raise Unreadable("the probe was fitted on one user's turn in each text. Give it no earlier turns")
    text = messages[0]["content"].removesuffix(reader.settings.instruction or "")
    before, after = reader.around_text()
    if text.startswith(before.lstrip()) and text.rstrip().endswith(after.rstrip()):
        text = text.removeprefix(before.lstrip()).rstrip().removesuffix(after.rstrip())
    return replace(chain, text=text, messages=None, system=system, spans=(), reply_start=None), reply


def with_preamble(text: str, reader: ProbeReader) -> str:
    """Without its margins, and under the first line that every training text had."""
    text, preamble = parted(text)[1], reader.settings.preamble
    return f"{preamble}\n{text}" if preamble and text.partition("\n")[0].strip() != preamble else text


def line_bounds(text: str, start: int) -> list[tuple[int, int]]:
    """Of each line from `start` on, without the white space at its ends."""
    return [line.span() for line in re.compile(r"\S(.*\S)?").finditer(text, start)]


def _takes_messages(reader: ProbeReader) -> bool:
    """Whether a conversation is read as it is. A probe of plain text refuses one."""
    if not reader.settings.chat:
        raise Unreadable(
            "it is a conversation, and the probe was fitted on plain text. Give the text alone, or fit a probe on "
            "data that was ingested with --chat"
        )
    return reader.kind in ("chats", "completions", "responses") and not reader.settings.template


def _by_lines(chain: Chain, reader: ProbeReader) -> Chain:
    """The first line is the question, if the probe's texts had one and it reads what follows."""
    text = with_preamble(chain.text, reader)
    question, _, reply = text.partition("\n")
    if reader.kind == "chats" and not (reply and reader.reads("assistant")):
        roles = filter(reader.reads, ("user", "system", "tool"))
        if role := next(roles, "user" if reader.rule == "last" else None):
            return replace(chain, spans=(), messages=[{"role": role, "content": text}])
    if not (reader.has_question or (reader.kind == "completions" and reply)):
        question, reply = "", text
    return _joined(replace(chain, text=question.strip()), reply.lstrip(), reader)


def _joined(question: Chain, reply: str, reader: ProbeReader) -> Chain:
    """A question and its reply, as the probe's training rows had them."""
    kind, text = reader.kind, question.text
    if kind == "responses":
        question = question if question.messages else evened(question, reader.settings.margins)
        given = {name: getattr(question, name) for name in ("text", "messages", "system", "tools", "origin")}
        return Question(
            question.id, question.group, **given, response=Response(reply), positions=reader.positions
        )
    if kind == "statements":
        if reply:
            raise Unreadable(
                "the probe was fitted on the user's turn alone. Leave the reply out, or add --roles"
            )
        return question
    if not reply.strip():
        raise Unreadable(
            "the probe reads what follows a question. Put that on the first line, and the rest below it"
        )
    if kind == "chats":
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return replace(question, spans=(), reply_start=None, messages=turns)
    # Without a line break in the training texts, a space stood between prompt and completion.
    lead = text and text + ("\n" if kind in STEP_KINDS or reader.probe.training["has_line_breaks"] else " ")
    if kind == "completions":
        return replace(question, text=lead + reply, spans=(), reply_start=len(lead))
    text = lead + "\n".join(line.rstrip() for line in parted(reply)[1].split("\n"))
    return replace(
        question, text=text, spans=as_steps(line_bounds(text, len(lead))), reply_start=len(lead) or None
    )


def as_steps(bounds: list[tuple[int, int]]) -> list[Span]:
    return [
        Span(*bound, step=step, position="final" if step == len(bounds) else "intermediate")
        for step, bound in enumerate(bounds, start=1)
    ]
