"""Columns on which a label may depend and that the model does not see. They are refused until the user chooses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from featurestore.errors import listing
from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.alternatives import find_choices
from ingest.layouts.assembly import Reading
from ingest.layouts.columns import answer_columns, ends_in, is_answer, is_none, template_columns
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import is_empty
from ingest.readers.table import Column, Row, Table, survey

_SHARE = 0.2  # of the rows, beyond which something is the file's way and not a slip
_ROWS_COMPARED = 20_000


Suggestion = dict[str, Any]
Unread = tuple[
    list[Column], str, list[Suggestion]
]  # the columns, why they matter, and the options that read them


def check(table: Table, options: ReadOptions, reading: Reading, *, takes_template: bool) -> None:
    """Raise `Ambiguity` for the first such column. Where a template cannot be given, none is suggested."""
    read = [*reading.columns, *template_columns(table, options).values()]
    named = names.several([options.system or "", options.tools or "", options.label or ""])
    taken = {*map(names.normal, named), *(column.dotted for column in [*read, reading.label] if column)}
    is_chat = any(holds_messages(table.first(column)) for column in reading.columns)
    usable = {
        "completion": True,
        "system": is_chat and not options.system,
        "template": takes_template and not is_chat,
    }
    causes = chain(_answers(table, options, reading, read), _contexts(table, options, reading, read))
    for columns, cause, suggestions in causes:
        if not any(column.key in taken or column.dotted in taken for column in columns):
            raise Ambiguity(
                f"{listing(columns)} would not reach the model, {cause}.",
                *(each for each in suggestions if all(usable[name] for name in each)),
                table.ignoring(*columns),
            )


def _answers(table: Table, options: ReadOptions, reading: Reading, read: list[Column]) -> Iterator[Unread]:
    """Columns that may be what the label judges, beside a text that is read alone."""
    if reading.kind != "statements":
        return
    # A user who names a column that would have been found anyway has chosen it over the others.
    is_chosen = not reading.columns or names.normal(options.text or "") in names.flat(names.TEXT)
    candidates = [] if is_chosen or any(map(is_answer, read)) else answer_columns(table)
    causes = dict.fromkeys(
        _telling_apart(table, read, reading.label), "so rows with one text would differ in label"
    )
    for column in candidates:
        if _is_common(partial(_lacks_answer, read[0], column), table, column):
            causes[column] = "though it looks like the answer that is judged"
    for column, cause in causes.items():
        in_template = {"template": f"{options.template}\n{{{column.dotted}}}"}
        yield [column], cause, [{"completion": column.dotted} if reading.columns else in_template]


def _contexts(table: Table, options: ReadOptions, reading: Reading, read: list[Column]) -> Iterator[Unread]:
    """Columns that the text may depend on: choices, a passage, a question, reasoning or an image."""

    def is_unseen(column: Column) -> bool:
        return _is_common(partial(_is_unseen, read, column), table, column)

    def placed(columns: list[Column], after_prompt: bool) -> Suggestion:
        template, fields = (
            options.template or "{text}",
            "".join(f"{{{column.dotted}}}\n" for column in columns),
        )
        if not (after_prompt and reading.kind == "completions"):
            return {"template": fields + template}
        prompt = "" if read[0] in read[1:] else f"{{{read[0].dotted}}}\n"
        return {"template": template.replace("{text}", prompt + fields + "{text}")}

    choices = find_choices(table) if reading.kind == "completions" else []
    if choices and is_unseen(choices[0]):
        yield choices, "though the answer may name a choice", [placed(choices, True)]
    is_reply = any(is_answer(column) or column.key == "text" for column in read)
    openings = names.PROMPT[0] if is_reply else ["instruction"]
    cause = "though the label may depend on it"
    for column in [] if is_none(options.text) else table.fields():
        if column.name in names.MEDIA and table.first(column) is not None:
            yield [column], "which is given only text", []
        elif column.dotted in names.BEFORE_ANSWER and is_unseen(column):
            yield [column], cause, [placed([column], True)]
        elif (ends_in(column, names.flat(names.PASSAGE)) or column.dotted in openings) and is_unseen(column):
            yield [column], cause, [{"system": column.dotted}, placed([column], False)]


def _is_common(test: Callable[[Row], bool], table: Table, column: Column) -> bool:
    """Whether a test holds in many of the rows that fill a column."""
    filled = [row for row in table.some_rows() if not is_empty(column.of(row))]
    return sum(survey(test, filled)) > _SHARE * len(filled)


def _is_unseen(read: Sequence[Column], column: Column, row: Row) -> bool:
    value = column.of(row)
    return _is_prose(value) and not any(_as_text(value) in _as_text(each.of(row)) for each in read)


def _lacks_answer(text: Column, answer: Column, row: Row) -> bool:
    """A question often names its answer, so the text must end in it. Beside a chat's reply, it is a reference."""
    if holds_messages(value := text.of(row)):
        return usual_role(as_messages(value, "")[-1]["role"]) != "assistant"
    return not _as_text(value).rstrip(".").endswith(_as_text(answer.of(row)).rstrip("."))


def _telling_apart(table: Table, read: Sequence[Column], label: Column | None) -> list[Column]:
    """Where many rows share a text and not its label, the columns of prose that differ among such rows."""
    if label is None or holds_messages(table.first(read[0])):
        return []
    rows, by_text = table.rows[:_ROWS_COMPARED], defaultdict(list)
    for row in rows:
        by_text[hash(str([column.of(row) for column in read]))].append(row)
    copies = [same for same in by_text.values() if len(same) > 1]
    mixed = [same for same in copies if len({spelling(label.of(row)) for row in same} - {None}) > 1]
    if sum(map(len, mixed)) <= _SHARE * len(rows):
        return []
    return [
        column
        for column in table.fields()
        if not ends_in(column, ["id", "group", "format"])
        and column.key not in names.flat(names.SYSTEM)
        and _is_prose(table.first(column))
        and all(len({str(column.of(row)) for row in same}) > 1 for same in mixed)
    ]


def _is_prose(value: Any) -> bool:
    """A text, or a list or object with one in it, and not a number or a flag."""
    if isinstance(value, list | dict):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and spelling(value) not in SPELLINGS and any(map(str.isalpha, value))


def _as_text(value: Any) -> str:
    if holds_messages(value):
        return transcript(as_messages(value, ""))
    return str(value[0] if isinstance(value, list) and value else value).strip()
