"""From a file or table to questions, with their passages, choices, references and any responses made elsewhere."""

import random
import re
from functools import partial
from string import ascii_uppercase
from typing import Any

from featurestore.errors import InputError
from featurestore.utils.column_names import MESSAGES, Tiers, normal
from ingest.layouts.assembly import assemble
from ingest.layouts.chains import Chain, Question, Response, Source
from ingest.layouts.choices import (
    RIGHT_CHOICE,
    WAYS,
    choices_of,
    find_choices,
    marks_among,
    right_places,
    way_of_naming,
)
from ingest.layouts.content import (
    PASSAGE,
    Layout,
    completion_column,
    template_columns,
    template_is_text,
    template_values,
)
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.layouts.registry import expected_names
from ingest.options import GenerateOptions, ReadOptions
from ingest.readers.cells import RowError, as_text, brief, is_empty, parse_nested
from ingest.readers.files import read_table
from ingest.readers.table import Ambiguity, Column, Row, Table, is_none
from ingest.readers.templates import fill

_QUESTION: Tiers = [
    *(["question"], ["problem"], ["prompt"], ["query"], ["instruction"], ["input"]),
    *(*MESSAGES, ["text"], ["question_stem"], ["question_text"], ["goal"], ["sentence"], ["ctx"]),
]
_ANSWER: Tiers = [
    ["answer", "answers", "reference", "references"],
    ["correct_answer", "ground_truth", "gold", "target", "answer_key", "answerkey"],
    ["correct_answers", "golden_answer", "golden_answers", "gold_answer", "final_answer", "reference_answer"],
    *(["expected_answer"], ["best_answer"], ["final_decision"], ["answers_spans"], ["possible_answers"]),
    *(["answer_number"], ["solution"]),
]
# What pandas and spreadsheets write where they have no value.
_MISSING = {"NaN", "nan", "n/a", "N/A", "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
# Where each separator parts two answers. A slash does not in 3/4, km/h, AC/DC or an address.
_BETWEEN_ANSWERS = {";": r"[^\\];", "|": r"\w ?\| ?\w", "/": r"[^\W\d_]{3}\W?/ ?[^\W\d_]{3}"}
_ASKS_YES_OR_NO = re.compile(r"(?i)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should) ")
# Beside `PASSAGE`, what a question is about. Those of the second kind may as well be a note or an id.
_MATERIAL, _MAYBE_MATERIAL = (
    ("body", "premises", "theory", "para"),
    ("table", "code", "scenario", "background"),
)
_BULLET = re.compile(r"^\s*(?:[-*•]|\(?\d{1,2}[.)])\s+")


def read_questions(data: Any, options: GenerateOptions, needs_references: bool) -> Source:
    """Return one chain for each response that is given, or else for each sample that is wanted."""
    return questions_of(question_table(data, options), options, needs_references)


def question_table(data: Any, options: GenerateOptions) -> Table:
    given = map(normal, filter(None, (options.question, options.answer, options.response)))
    names = expected_names(options.as_run()).union(*_QUESTION, given)
    return read_table(data, options, names, bool(options.n))


def response_column(table: Table) -> Column | None:
    """The column that is named like a response, and not like a reference."""
    column = table.usual([["response"]]) or completion_column(table, ReadOptions.of({"label": "none"}))
    return None if column and any(column.key in tier for tier in _ANSWER) else column


def questions_of(table: Table, options: GenerateOptions, needs_references: bool) -> Source:
    find_layout = partial(_layout, needs_references=needs_references)
    return assemble(
        table, options, find_layout, (options.n or 0) * options.samples, options.seed
    ).or_refused()


def _layout(table: Table, options: GenerateOptions, needs_references: bool) -> Layout:
    columns = _Columns(table, options, needs_references)
    taken: dict[str, list[Any]] = {
        "questions": [columns.question],
        "passages": columns.passage,
        "choices": columns.choices,
        "references": [columns.answer],
        "responses": [columns.response],
    }
    told = [f"{what} from {' and '.join(map(str, each))}" for what, each in taken.items() if any(each)]
    table.notes.append(f"Took {', '.join(told) or 'questions from the template'}.")
    if columns.way:
        table.notes.append(f"{columns.answer} is the {columns.way} of the right choice.")
    used = [column for each in taken.values() for column in each if column]
    return Layout("responses", used, columns.chains, label_means="error")


class _Columns:
    def __init__(self, table: Table, options: GenerateOptions, needs_references: bool) -> None:
        self.options, self.fields = options, template_columns(table, options)
        in_template = list(self.fields.values())
        self.question = _question_column(table, options, in_template)  # None if the template is all of it
        self.response = table.named(options.response, "response") if options.response else None
        self.finish = table.usual([["finish_reason"], ["stop_reason"]]) if self.response else None
        choices = find_choices(table, options.choices)
        if (
            self.question and isinstance(nested := table.first(self.question), dict) and "stem" in nested
        ):  # ARC's
            self.question, key = Column(self.question.key, ("stem",)), self.question.key
            choices = choices or ([Column(key, ("choices",))] if "choices" in nested else [])
        self.answer = answer = answer_column(table, options, choices, self.response, needs_references)
        if answer in in_template:
            raise InputError(
                f"--template would show the model {answer}, by which it is graded. Take that field out."
            )
        # How the answer names a choice. Beside columns of distractors it is itself the first choice.
        self.way = way_of_naming(table, choices, answer, options.choice_by) if choices and answer else None
        wrong = [
            key for key in table.columns if re.fullmatch(r"((incorrect|wrong)_answer|distractor)_?\d", key)
        ]
        self.choices = (
            [answer, *map(Column, wrong)]
            if answer and wrong and not (choices or options.choices)
            else choices
        )
        passage = _passage_columns(table, options, [self.question, answer, self.response])
        self.passage = [column for column in passage if column not in in_template]
        self.lists_choices = not any(
            column.key == shown.key for column in self.choices for shown in in_template
        )
        if self.question is None and (self.passage or (self.choices and self.lists_choices)):
            what, option = ("passage", "--context") if self.passage else ("choices", "--choices")
            raise InputError(
                f"--template does not show the {what}. Put {{text}} in it, or pass {option} none."
            )
        self.separator = (
            _separator(table, answer, options.answer_separator) if answer and not self.choices else None
        )

    def chains(self, row: Row) -> list[Chain]:
        value = (
            self.question.of(row)
            if self.question
            else fill(self.options.template or "", "", template_values(self.fields, row))[0]
        )
        messages = as_messages(value, str(self.question)) if holds_messages(value) else None
        if messages and usual_role(messages[-1]["role"]) == "assistant":
            raise RowError("its last turn is the assistant's, so there is nothing to respond to")
        stem = messages[-1]["content"] if messages else as_text(value, "the question")
        answer = self.answer.of(row) if self.answer else None
        text, choices, right = self._with_choices(stem, answer, row)
        for column in reversed(self.passage):
            if (passage := _passage_text(column.of(row))) not in text:
                text = f"{text}\n\n{passage}" if column.key == "input" else f"{passage}\n\n{text}"
        if messages:
            messages[-1]["content"] = text
            text = transcript(messages)
        named = ascii_uppercase if self.options.grade in ("auto", "choice") else choices
        wanted = [named[at] for at in right] if choices else references_in(answer, self.separator)
        responses = self._responses(self.response, row) if self.response else [None] * self.options.samples
        if wanted in (["0"], ["1"]) and self.answer == Column("label") and _ASKS_YES_OR_NO.match(stem):
            wanted = ["yes" if wanted == ["1"] else "no"]
        asked: dict[str, Any] = {"messages": messages, "stem": stem, "references": wanted, "choices": choices}
        return [
            Question(str(number) if len(responses) > 1 else "", "", text, response=response, **asked)
            for number, response in enumerate(responses)
        ]

    def _with_choices(self, stem: str, answer: Any, row: Row) -> tuple[str, list[str], list[int]]:
        """The question with each choice in it once, the choices as shown, and the places of the right ones."""
        written, right = written_choices(stem, [answer])
        if not self.choices:
            return stem, written if right else [], right
        keyed = choices_of(row, self.choices)
        choices = [str(text) for text in keyed.values()]
        if len(choices) > len(ascii_uppercase):
            raise RowError(f"it has {len(choices)} choices, more than there are letters")
        right = right_places(answer, keyed, self.way) if self.way else [0] if self.answer else []
        if self.answer and self.way in (None, "mark"):  # such files have the right choice first
            order = random.Random(stem).sample(range(len(choices)), len(choices))
            choices, right = [choices[at] for at in order], [order.index(at) for at in right]
        if {*map(_bare, choices)} == {*map(_bare, written)}:
            return stem, written, [[*map(_bare, written)].index(_bare(choices[at])) for at in right]
        if not self.lists_choices:
            return stem, choices, right
        lines = [line for line in stem.split("\n") if _bare(_BULLET.sub("", line)) not in map(_bare, choices)]
        has_bullets = len(lines) + len(choices) == len(stem.split("\n"))  # it lists them, but not by letter
        lettered = map("{}. {}".format, ascii_uppercase, choices)
        return "\n".join([*((lines or [""]) if has_bullets else [stem]), *lettered]), choices, right

    def _responses(self, column: Column, row: Row) -> list[Response | None]:
        """A text, token ids, or a list of either. In most columns, "[1, 2]" is a text."""
        value = parse_nested(column.of(row)) if column.key.endswith("ids") else column.of(row)
        values = value if isinstance(value, list) and value and type(value[0]) is not int else [value]
        reasons = self.finish.of(row) if self.finish else None
        if not (isinstance(reasons, list) and len(reasons) == len(values)):
            reasons = [reasons] * len(values)
        return list(map(_response, values, reasons))


def _response(value: Any, finish_reason: Any) -> Response:
    cut_off = str(finish_reason).lower() in ("length", "max_tokens", "model_length")
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 2**31 for item in value):
        return Response("", value, cut_off)
    if isinstance(value, list | dict):
        raise RowError(
            f"the response is {brief(value)}, not a text or token ids. Give --response a dotted path"
        )
    return Response("" if value is None else str(value), None, cut_off)


def _bare(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .,;?")


def written_choices(question: str, answers: list[Any]) -> tuple[list[str], list[int]]:
    """The choices that a question lists itself, and the places of those that the answers name by letter or text."""
    written = lettered_choices(question)
    keyed = dict(zip(ascii_uppercase, written, strict=False))
    return written, [
        at for each in answers for at in WAYS["letter"](each, keyed) or WAYS["text"](each, keyed)
    ]


def lettered_choices(question: str) -> list[str]:
    """The choices that a question lists itself, as in "(A) Mars (B) Venus". Of several lists, the last."""
    for letters in (ascii_uppercase, ascii_uppercase.lower()):
        marks: list[re.Match[str]] = []
        for mark in re.finditer(rf"(?<![^\s,;])\(?([{letters}])(?: ?\)|[.:](?=\s))", question):
            # After a list, "A:" is the cue to answer.
            if mark[1] == letters[0] and not (mark[0] == "A:" and len(marks) > 1):
                marks = [mark]
            elif mark[1] == letters[len(marks) % len(letters)]:
                marks.append(mark)
        if len(marks) > 1:
            ends = [*(mark.start() for mark in marks[1:]), None]
            texts = (question[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True))
            return [re.sub(r"(?:[,;]? or|[,;?])$", "", text.partition("\n")[0].strip()) for text in texts]
    return []


def _question_column(table: Table, options: GenerateOptions, in_template: list[Column]) -> Column | None:
    if not template_is_text(options):
        if (question := table.find(options.question, _QUESTION, "question")) is None:
            raise table.lacks("question", "Name it with --question COLUMN.")
        return question
    if not in_template or (options.question and table.named(options.question, "question") not in in_template):
        raise InputError("--template has no {text} field, so the question would be lost. Add {text} to it.")
    return None


def answer_column(
    table: Table, options: GenerateOptions, choices: list[Column], response: Column | None, is_needed: bool
) -> Column | None:
    if options.answer:
        return table.named(options.answer, "answer")
    usual = [*_ANSWER, *RIGHT_CHOICE] if choices else _ANSWER
    empty = {key for key in table.columns if is_empty(table.first(Column(key)))}
    tiers = [[name for name in tier if Column(name) != response and name not in empty] for tier in usual]
    answer = (choices and marks_among(table, choices)) or table.usual(tiers, "answer" if is_needed else "")
    if not answer and is_needed:
        raise table.lacks("answer", "Name it with --answer COLUMN, or pass --grade none.")
    return answer or None


def _passage_columns(table: Table, options: GenerateOptions, used: list[Column | None]) -> list[Column]:
    if options.context:
        return [] if is_none(options.context) else table.all_named(options.context, "context")
    keys = [key for key in table.columns if key.rpartition("_")[2] in (*PASSAGE, *_MATERIAL)]
    keys += [each.key for each in table.present(*_MAYBE_MATERIAL) if " " in str(table.first(each)).strip()]
    usual = table.present(*keys, *(["input"] if used[0] == Column("instruction") else []))
    columns = [
        each for each in usual if each not in used and isinstance(table.first(each), str | list | dict)
    ]
    # Knowledge and evidence are a passage in some benchmarks, and in others why the answer is right.
    plain = {*PASSAGE, *_MATERIAL, "input"} - {"knowledge", "evidence"}
    if len(columns) > 1 or any(column.key not in plain for column in columns):
        raise Ambiguity(
            f"The questions may depend on {' or '.join(map(str, columns))}, or it may give the answers away.",
            *({"context": column.key} for column in columns),
            {"context": "none"},
        )
    return columns


def _passage_text(cell: Any) -> str:
    """Several passages, as a list or as HotpotQA's titles and sentences, are put one below the other."""
    value = parse_nested(cell)
    if isinstance(value, dict):
        value = _fields(value, ("contexts", "sentences", "text", "content"), "context")[0]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_passage_text, value)))
    return "" if is_empty(value) else str(value).strip()


def _fields(cell: dict[str, Any], keys: tuple[str, ...], option: str) -> list[Any]:
    """The values of an object under any of its usual keys."""
    if cell.keys().isdisjoint(keys):
        raise RowError(
            f"the {option} is {brief(cell)}. Name the field that holds it, as --{option} COLUMN.FIELD"
        )
    return [cell[key] for key in keys if key in cell]


def _separator(table: Table, column: Column, given: str | None) -> str | None:
    """What parts the references of a cell: one that many cells have, or any if the column's name is plural."""
    cells = [cell for cell in map(column.of, table.some_rows()) if isinstance(cell, str)]
    plain = [cell for cell in cells if not re.search(r"[\n\\=]|://", cell)]  # no solution, formula or address
    counts = {
        mark: sum(bool(re.search(rule, cell)) for cell in plain) for mark, rule in _BETWEEN_ANSWERS.items()
    }
    likeliest = max(counts, key=counts.__getitem__)
    is_plural = column.name.endswith(("answers", "references", "aliases")) and likeliest != "/"
    separator = given or (
        likeliest if counts[likeliest] >= (1 if is_plural else max(3, len(cells) / 4)) else None
    )
    if not separator or is_none(separator):
        return None
    table.notes.append(
        f"In {column}, {separator!r} parts references of which any is right; see --answer-separator."
    )
    return separator


def references_in(cell: Any, separator: str | None = None) -> list[str]:
    """A cell's references, each once: a text, a list, or an object as in TriviaQA, SQuAD and DROP."""
    value = parse_nested(cell)
    if isinstance(value, dict):
        value = _fields(value, ("value", "text", "aliases", "spans"), "answer")
    elif (
        isinstance(value, list)
        and len(value) > 1
        and not any(isinstance(x, str | list | dict) for x in value)
    ):
        value = cell  # as text, [2, 5] is an interval or a set
    if isinstance(value, list):
        return list(dict.fromkeys(text for item in value for text in references_in(item)))
    if isinstance(value, float) and value.is_integer():  # as a column of whole numbers with gaps is saved
        value = int(value)
    if is_empty(value) or str(value).strip() in _MISSING:
        return []
    if not separator:
        return [str(value)]
    between = r"(?<!\d)/|/(?!\d)" if separator == "/" else re.escape(separator)
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(between, str(value))))))
