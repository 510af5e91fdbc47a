"""Columns on which a label may depend and that the model does not see. They are refused until the user chooses."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from featurestore.errors import listing
from featurestore.utils.column_names import TEXT, normal, several
from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.choices import find_choices
from ingest.layouts.content import (
    PASSAGE,
    PROMPT,
    SYSTEM,
    Layout,
    answer_columns,
    ends_in,
    is_answer,
    template_columns,
)
from ingest.layouts.messages import MEDIA_KEYS, as_messages, holds_messages, transcript, usual_role
from ingest.options import ReadOptions
from ingest.readers.cells import is_empty
from ingest.readers.table import Ambiguity, Column, Table, is_none, survey

_SHARE = 0.2  # of the rows, beyond which something is the file's way and not a slip
_BEFORE_ANSWER = {"input", "reasoning", "thinking", "scratchpad", "cot", "thought", "thoughts"}

Unread = Iterator[
    tuple[list[Column], str, dict[str, str]]
]  # columns, why they matter, and options that read them


def check(table: Table, options: ReadOptions, layout: Layout, *, takes_template: bool) -> None:
    """Raise `Ambiguity` for the first such column. Where a template cannot be given, none is suggested."""
    read = [*layout.columns, *template_columns(table, options).values()]
    named = several([options.system or "", options.tools or "", options.label or ""])
    taken = {*map(normal, named), *(column.dotted for column in [*read, layout.label] if column)}
    is_chat = any(holds_messages(table.first(column)) for column in layout.columns)
    usable = {
        "completion": True,
        "system": is_chat and not options.system,
        "template": takes_template and not is_chat,
    }
    answers = _answers(table, options, layout, read) if layout.kind == "statements" else ()
    for columns, cause, remedies in chain(answers, _contexts(table, options, layout, read)):
        if not any(column.key in taken or column.dotted in taken for column in columns):
            raise Ambiguity(
                f"{listing(columns)} would not reach the model, {cause}.",
                *({option: value} for option, value in remedies.items() if usable[option]),
                table.ignoring(*columns),
            )


def _answers(table: Table, options: ReadOptions, layout: Layout, read: list[Column]) -> Unread:
    """Columns that may be what the label judges, beside a text that is read alone."""
    telling = _telling_apart(table, read, layout.label) if layout.label else []
    causes = dict.fromkeys(telling, "so rows with one text would differ in label")
    # A user who names a column that would have been found anyway has chosen it over the others.
    is_chosen = not layout.columns or normal(options.text or "") in chain(*TEXT)
    for column in [] if is_chosen or any(map(is_answer, read)) else answer_columns(table):
        if _is_common(_lacks_answer, table, column, read):
            causes[column] = "though it looks like the answer that is judged"
    for column, cause in causes.items():
        in_template = {"template": f"{options.template}\n{{{column.dotted}}}"}
        yield [column], cause, {"completion": column.dotted} if layout.columns else in_template


def _contexts(table: Table, options: ReadOptions, layout: Layout, read: list[Column]) -> Unread:
    """Columns that the text may depend on: choices, a passage, a question, reasoning or an image."""

    def placed(columns: list[Column], after_prompt: bool) -> dict[str, str]:
        template = options.template or "{text}"
        fields = "".join(f"{{{column.dotted}}}\n" for column in columns)
        if not (after_prompt and layout.kind == "completions"):
            return {"template": fields + template}
        prompt = "" if read[0] in read[1:] else f"{{{read[0].dotted}}}\n"
        return {"template": template.replace("{text}", prompt + fields + "{text}")}

    choices = find_choices(table) if layout.kind == "completions" else []
    if choices and _is_common(_is_unseen, table, choices[0], read):
        yield choices, "though the answer may name a choice", placed(choices, True)
    openings = PROMPT[0] if any(is_answer(each) or each.key == "text" for each in read) else ["instruction"]
    for column in [] if is_none(options.text) else table.fields():
        is_later = column.dotted in _BEFORE_ANSWER
        is_context = is_later or ends_in(column, PASSAGE) or column.dotted in openings
        if column.name in MEDIA_KEYS and table.first(column) is not None:
            yield [column], "which is given only text", {}
        elif is_context and _is_common(_is_unseen, table, column, read):
            as_system = {} if is_later else {"system": column.dotted}
            yield [column], "though the label may depend on it", as_system | placed([column], is_later)


def _is_common(
    test: Callable[[Any, list[Any]], bool], table: Table, column: Column, read: list[Column]
) -> bool:
    """Whether a test of a column's cell and the cells that are read holds in many of the rows that fill it."""
    filled = [row for row in table.some_rows() if not is_empty(column.of(row))]
    results = survey(lambda row: test(column.of(row), [each.of(row) for each in read]), filled)
    return sum(results) > _SHARE * len(filled)


def _is_unseen(value: Any, read: list[Any]) -> bool:
    return _is_prose(value) and not any(_as_text(value) in _as_text(cell) for cell in read)


def _lacks_answer(answer: Any, read: list[Any]) -> bool:
    """A question often names its answer, so the text must end in it. Beside a chat's reply, it is a reference."""
    if holds_messages(read[0]):
        return usual_role(as_messages(read[0], "")[-1]["role"]) != "assistant"
    return not _as_text(read[0]).rstrip(".").endswith(_as_text(answer).rstrip("."))


def _telling_apart(table: Table, read: list[Column], label: Column) -> list[Column]:
    """Where many of the first rows share a text and not its label, the columns of prose that differ among those."""
    rows, by_text = table.rows[:20_000], defaultdict(list)
    for row in [] if holds_messages(table.first(read[0])) else rows:
        by_text[hash(str([column.of(row) for column in read]))].append(row)
    copies = [same for same in by_text.values() if len(same) > 1]
    mixed = [same for same in copies if len({spelling(label.of(row)) for row in same} - {None}) > 1]
    if sum(map(len, mixed)) <= _SHARE * len(rows):
        return []
    return [
        column
        for column in table.fields()
        if not ends_in(column, ["id", "group", "format"])
        and column.key not in SYSTEM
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
