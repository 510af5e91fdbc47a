"""Columns on which a label may depend and that the model does not see. They are refused until the user chooses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.alternatives import find_choices
from ingest.layouts.assembly import Reading
from ingest.layouts.columns import answer_columns, ends_in, is_answer, is_none, template_columns
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, is_empty
from ingest.readers.table import Column, Table

_SHARE = 0.2  # of the rows, beyond which something is the file's way and not a slip
_ROWS_COMPARED = 20_000


def check(table: Table, options: ReadOptions, reading: Reading, *, takes_template: bool) -> None:
    """Raise `Ambiguity` for the first such column. Where a template cannot be given, none is suggested."""
    read = [*reading.columns, *template_columns(table, options).values()]
    named = {names.normal(name) for name in names.several([options.system or "", options.tools or ""])}
    targets = map(names.normal, names.several(options.label))
    taken = {*named, *targets, *(column.dotted for column in [*read, reading.label] if column)}
    is_chat = any(holds_messages(table.first(column)) for column in reading.columns)
    template = options.template or "{text}"

    def refuse(columns: Sequence[Column], cause: str, *readings: dict[str, Any]) -> Ambiguity:
        ignore = {"ignore": [*sorted(table.ignored), *(column.dotted for column in columns)]}
        usable = [each for each in readings if "template" not in each or (takes_template and not is_chat)]
        return Ambiguity(
            f"{' and '.join(map(str, columns))} would not reach the model, {cause}.", *usable, ignore
        )

    def placed(columns: Sequence[Column], after_prompt: bool) -> dict[str, str]:
        fields = "".join(f"{{{column.dotted}}}\n" for column in columns)
        if not (after_prompt and reading.kind == "completions"):
            return {"template": fields + template}
        prompt = "" if read[0] in read[1:] else f"{{{read[0].dotted}}}\n"
        return {"template": template.replace("{text}", prompt + fields + "{text}")}

    def as_answer(column: Column) -> dict[str, str]:
        return (
            {"completion": column.dotted}
            if reading.columns
            else {"template": f"{template}\n{{{column.dotted}}}"}
        )

    if reading.kind == "statements" and not any(map(is_answer, read)):
        # A user who names a column that would have been found anyway has chosen it over the others.
        is_chosen = not reading.columns or names.normal(options.text or "") in names.flat(names.TEXT)
        for column in answer_columns(table):
            if column.dotted not in taken and not is_chosen and _is_left_out(table, column, read):
                raise refuse([column], "though it looks like the answer that is judged", as_answer(column))
    if reading.kind == "statements" and reading.label and not is_chat:
        for column in _telling_apart(table, read, reading.label):
            if column.dotted not in taken:
                raise refuse(
                    [column], "so that rows with one text would have different labels", as_answer(column)
                )
    choices = find_choices(table) if reading.kind == "completions" else []
    if (
        choices
        and taken.isdisjoint(column.dotted for column in choices)
        and _is_unseen(table, choices[0], read)
    ):
        raise refuse(choices, "though the answer may name a choice", placed(choices, True))
    questions = names.PROMPT[0] if any(map(is_answer, read)) else ()
    for column in table.fields():
        is_passage = ends_in(column, names.flat(names.PASSAGE)) or column.key in {
            *questions,
            "instruction",
        } - {"input"}
        is_named = is_passage or column.key in names.BEFORE_ANSWER
        if column.path or column.key in taken or is_none(options.text):
            continue
        if column.key in names.MEDIA and table.first(column) is not None:
            raise refuse([column], "which is given only text")
        if is_named and _is_unseen(table, column, read):
            as_system = [{"system": column.key}] if is_chat and is_passage and not options.system else []
            raise refuse(
                [column], "though the label may depend on it", *as_system, placed([column], not is_passage)
            )


def _is_unseen(table: Table, column: Column, read: Sequence[Column]) -> bool:
    """Whether a column has prose that is in none of those that are read."""
    filled = [(row, value) for row in table.some_rows() if not is_empty(value := column.of(row))]
    n_unseen = sum(
        _is_prose(value) and not any(_as_text(value) in _as_text(each.of(row)) for each in read)
        for row, value in filled
    )
    return n_unseen > _SHARE * len(filled)


def _is_left_out(table: Table, column: Column, read: Sequence[Column]) -> bool:
    """Whether the text lacks the answer in a column. A question often names its answer, so it must end in it."""
    filled = [row for row in table.some_rows() if not is_empty(column.of(row))]
    n_lacking = 0
    for row in filled:
        with suppress(RowError):
            if holds_messages(text := read[0].of(row)):  # beside a chat that has its reply, it is a reference
                n_lacking += usual_role(as_messages(text, "")[-1]["role"]) != "assistant"
            else:
                n_lacking += not _as_text(text).rstrip(".").endswith(_as_text(column.of(row)).rstrip("."))
    return n_lacking > _SHARE * len(filled)


def _telling_apart(table: Table, read: Sequence[Column], label: Column) -> list[Column]:
    """Where many rows share a text and not its label, the columns of prose that differ among such rows."""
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
    with suppress(RowError):
        if holds_messages(value):
            return transcript(as_messages(value, ""))
    return str(value[0] if isinstance(value, list) and value else value).strip()
