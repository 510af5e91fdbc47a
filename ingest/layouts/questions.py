"""From a file or table to questions, with their passages, choices, references and any responses made elsewhere."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase
from typing import Any

from featurestore.errors import InputError
from ingest.layouts import references, registry
from ingest.layouts.alternatives import WAYS, choices_of, find_choices, marks_among, way_of_naming
from ingest.layouts.assembly import Assembly
from ingest.layouts.chains import Chain, Source, refuse
from ingest.layouts.columns import columns_named, is_none, template_columns
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.layouts.responses import Question, Response
from ingest.layouts.sampling import sample
from ingest.options import GenerateOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, as_text, brief, is_empty, parse_nested
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names, fill

_QUESTION: names.Tiers = [
    *(["question"], ["problem"], ["prompt"], ["query"], ["instruction"], ["input"]),
    *(*names.MESSAGES, ["text"], ["question_stem"], ["question_text"], ["goal"], ["sentence"], ["ctx"]),
]
_ANSWER: names.Tiers = [
    ["answer", "answers", "reference", "references"],
    ["correct_answer", "ground_truth", "gold", "target", "answer_key", "answerkey"],
    ["correct_answers", "golden_answer", "golden_answers", "gold_answer", "final_answer", "reference_answer"],
    *(["expected_answer"], ["best_answer"], ["final_decision"], ["answers_spans"], ["solution"]),
]
_PASSAGE = [*names.flat(names.PASSAGE), "body"]
_MAY_GIVE_IT_AWAY = {
    "knowledge",
    "evidence",
}  # a passage in some benchmarks, and in others why the answer is right
_DISTRACTOR = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)_?\d")
_FINISH: names.Tiers = [["finish_reason"], ["stop_reason"]]
_CUT_OFF = ("length", "max_tokens", "model_length")


def read_questions(data: Any, options: GenerateOptions, needs_references: bool) -> Source:
    """Return one chain for each response that is given, or else for each sample that is wanted."""
    given = (options.question, options.answer, options.response)
    header = {
        *names.expected(options.as_run()),
        *names.flat(_QUESTION),
        *map(names.normal, filter(None, given)),
    }
    per_row = 1 if options.response else options.samples
    sampler = partial(sample, n=options.n * per_row, seed=options.seed) if options.n else None
    table = registry.read_table(data, options, header, sampler)

    def source_of(options: GenerateOptions) -> Source:
        columns = _Columns.of(table, options, needs_references)
        used = [columns.question, columns.answer, columns.response, *columns.choices, *columns.passage]
        assembly = Assembly(table, options.as_run(), used)
        return assembly.source(
            "responses", assembly.chains(partial(columns.chains, assembly)), "error", "question"
        )

    source = registry.settled(source_of, table, options)
    if not source.chains:
        raise refuse(source.bad)
    if sampler:
        source.chains = sampler(source.chains)
    return source


@dataclass(frozen=True)
class _Columns:
    options: GenerateOptions
    question: Column | None  # None where the template is the whole question
    passage: list[Column]
    choices: list[Column]
    lists_choices: bool  # unless the template shows them
    answer: Column | None
    way: str | None  # in which the answer names a choice; None if it is the first of `choices`
    separator: str | None
    response: Column | None
    finish: Column | None

    @classmethod
    def of(cls, table: Table, options: GenerateOptions, needs_references: bool) -> _Columns:
        in_template = list(template_columns(table, options.as_run()).values())
        question = _question_column(table, options, in_template)
        response = table.named(options.response, "--response") if options.response else None
        choices = find_choices(table, options.choices)
        answer = _answer_column(table, options, choices, response, needs_references)
        if answer in in_template:
            raise InputError(
                f"--template would show the model {answer}, by which it is graded. Take that field out."
            )
        way = way_of_naming(table, choices, answer, options.choice_by) if choices and answer else None
        if (
            answer
            and not (choices or options.choices)
            and (wrong := [*filter(_DISTRACTOR.fullmatch, table.columns)])
        ):
            choices = [answer, *map(Column, wrong)]
        passage = [
            c for c in _passage_columns(table, options, [question, answer, response]) if c not in in_template
        ]
        lists_choices = not any(column.key == shown.key for column in choices for shown in in_template)
        if question is None and (passage or (choices and lists_choices)):
            what, option = ("passage", "--context") if passage else ("choices", "--choices")
            raise InputError(
                f"--template does not show the {what}. Put {{text}} in it, or pass {option} none."
            )
        taken = {"questions": [question], "passages": passage, "choices": choices, "references": [answer]}
        taken["responses"] = [response]
        told = [
            f"{what} from {' and '.join(map(str, columns))}"
            for what, columns in taken.items()
            if any(columns)
        ]
        table.notes.append(f"Took {', '.join(told) or 'questions from the template'}.")
        if way:
            table.notes.append(f"{answer} is the {way} of the right choice.")
        separator = (
            references.separator_of(table, answer, options.answer_separator)
            if answer and not choices
            else None
        )
        finish = table.usual(_FINISH) if response else None
        return cls(
            options, question, passage, choices, lists_choices, answer, way, separator, response, finish
        )

    def chains(self, assembly: Assembly, row: Row) -> list[Chain]:
        value = (
            self.question.of(row)
            if self.question
            else fill(self.options.template or "", "", assembly.fields_of(row))[0]
        )
        messages = as_messages(value, str(self.question)) if holds_messages(value) else None
        if messages is not None and (not messages or usual_role(messages[-1]["role"]) == "assistant"):
            raise RowError("its last turn is the assistant's, so there is nothing to respond to")
        stem = messages[-1]["content"] if messages else as_text(value, "the question")
        text, choices, right = self._with_choices(stem, row)
        for column in reversed(self.passage):
            if (passage := _passage_text(column.of(row))) not in text:
                text = f"{text}\n\n{passage}" if column.key == "input" else f"{passage}\n\n{text}"
        if messages:
            messages[-1]["content"] = text
            text = transcript(messages)
        if choices:
            named = ascii_uppercase if self.options.grade in ("auto", "choice") else choices
            wanted = [named[index] for index in right]
        else:
            wanted = references.in_cell(self.answer.of(row), self.separator) if self.answer else []
        responses = self._responses(row) or [None] * self.options.samples
        asked: dict[str, Any] = {"messages": messages, "stem": stem, "references": wanted, "choices": choices}
        return [
            Question(str(number) if len(responses) > 1 else "", "", text, response=response, **asked)
            for number, response in enumerate(responses)
        ]

    def _with_choices(self, stem: str, row: Row) -> tuple[str, list[str], list[int]]:
        """The question with each choice in it once, the choices as shown, and the places of the right ones."""
        value, written = self.answer.of(row) if self.answer else None, lettered_choices(stem)
        if not self.choices:
            keyed = dict(zip(ascii_uppercase, written, strict=False))
            right = (WAYS["letter"](value, keyed) or WAYS["text"](value, keyed)) if written else []
            return stem, written if right else [], right
        keyed = choices_of(row, self.choices)
        choices = [str(text) for text in keyed.values()]
        if len(choices) > len(ascii_uppercase):
            raise RowError(f"it has {len(choices)} choices, more than there are letters")
        right = WAYS[self.way](value, keyed) if self.way and not is_empty(value) else []
        if not right and self.way and not is_empty(value):
            raise RowError(f"the answer is {brief(value)}, which is not the {self.way} of one of its choices")
        if self.answer and (not self.way or self.way == "mark"):  # such files have the right choice first
            order = random.Random(stem).sample(range(len(choices)), len(choices))
            choices, right = (
                [choices[at] for at in order],
                [order.index(at) for at in (right if self.way else [0])],
            )
        if {_bare(text) for text in choices} == {*map(_bare, written)}:
            return stem, written, [[*map(_bare, written)].index(_bare(choices[at])) for at in right]
        if not self.lists_choices:
            return stem, choices, right
        lines = [line for line in stem.split("\n") if _bare(_BULLET.sub("", line)) not in map(_bare, choices)]
        if len(lines) + len(choices) == len(stem.split("\n")):  # it lists them, but not by letter
            stem = "\n".join(lines)
        listed = "".join(
            f"\n{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False)
        )
        return stem + listed, choices, right

    def _responses(self, row: Row) -> list[Response | None]:
        """A text, token ids, or a list of either."""
        if self.response is None:
            return []
        value = self.response.of(row)
        if self.response.key.endswith("ids"):  # elsewhere "[1, 2]" is a text
            value = parse_nested(value)
        values = value if isinstance(value, list) and value and type(value[0]) is not int else [value]
        reasons = self.finish.of(row) if self.finish else None
        if not (isinstance(reasons, list) and len(reasons) == len(values)):
            reasons = [reasons] * len(values)
        return [
            _response(item, str(why).lower() in _CUT_OFF) for item, why in zip(values, reasons, strict=True)
        ]


_BULLET = re.compile(r"^\s*(?:[-*•]|\(?\d{1,2}[.)])\s+")


def _bare(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .,;?")


def lettered_choices(question: str) -> list[str]:
    """The choices that a question lists itself, as in "(A) Mars (B) Venus". Of several lists, the last."""
    for letters in (ascii_uppercase, ascii_uppercase.lower()):
        marks: list[re.Match[str]] = []
        for mark in re.finditer(rf"(?<![^\s,;])\(?([{letters}])(?: ?\)|[.:](?=\s))", question):
            if mark[1] == letters[0] and not (
                mark[0] == "A:" and len(marks) > 1
            ):  # that is the cue to answer
                marks = [mark]
            elif mark[1] == letters[len(marks) % len(letters)]:
                marks.append(mark)
        if len(marks) > 1:
            ends = [*(mark.start() for mark in marks[1:]), None]
            texts = (question[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True))
            return [re.sub(r"(?:[,;]? or|[,;?])$", "", text.partition("\n")[0].strip()) for text in texts]
    return []


def _question_column(table: Table, options: GenerateOptions, in_template: list[Column]) -> Column | None:
    if not options.template or "text" in field_names(options.template):
        if (question := table.find(options.question, _QUESTION, "--question")) is None:
            raise table.lacks("question", "Name it with --question COLUMN.")
        return question
    if not in_template or (
        options.question and table.named(options.question, "--question") not in in_template
    ):
        raise InputError("--template has no {text} field, so the question would be lost. Add {text} to it.")
    return None


def _answer_column(
    table: Table, options: GenerateOptions, choices: list[Column], response: Column | None, is_needed: bool
) -> Column | None:
    if options.answer:
        return table.named(options.answer, "--answer")
    usual = [*_ANSWER, *names.RIGHT_CHOICE] if choices else _ANSWER
    tiers = [[name for name in tier if Column(name) != response] for tier in usual]
    answer = (choices and marks_among(table, choices)) or table.usual(tiers, "--answer" if is_needed else "")
    if not answer and is_needed:
        raise table.lacks("answer", "Name it with --answer COLUMN, or pass --grade none.")
    return answer or None


def _passage_columns(table: Table, options: GenerateOptions, used: list[Column | None]) -> list[Column]:
    if options.context:
        return [] if is_none(str(options.context)) else columns_named(table, options.context, "--context")
    keys = [key for key in table.columns if key.rpartition("_")[2] in _PASSAGE]
    if used[0] == Column("instruction"):
        keys.append("input")
    columns = [column for key in keys if (column := table.usual([[key]])) and column not in used]
    columns = [column for column in columns if isinstance(table.first(column), str | list | dict)]
    if len(columns) > 1 or any(
        column.key not in {*_PASSAGE, "input"} - _MAY_GIVE_IT_AWAY for column in columns
    ):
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
        value = next(
            (value[key] for key in ("contexts", "sentences", "text", "content") if key in value), None
        )
        if value is None:
            raise RowError(
                f"the passage is {brief(cell)}. Name the field that holds it, as --context COLUMN.FIELD"
            )
    if isinstance(value, list):
        return "\n".join(filter(None, map(_passage_text, value)))
    return "" if is_empty(value) else str(value).strip()


def _response(value: Any, cut_off: bool) -> Response:
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 2**31 for item in value):
        return Response("", value, cut_off)
    if isinstance(value, list | dict):
        raise RowError(
            f"the response is {brief(value)}, not a text or token ids. Give --response a dotted path"
        )
    return Response("" if value is None else str(value), None, cut_off)
