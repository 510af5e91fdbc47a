"""From a file or table to questions, with their references and any responses that were made elsewhere."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from featurestore.errors import InputError
from ingest.layouts import alternatives
from ingest.layouts import registry as readers
from ingest.layouts.assembly import Assembly
from ingest.layouts.chains import Chain, Source, refuse
from ingest.layouts.columns import columns_named
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.layouts.responses import Question, Response
from ingest.layouts.sampling import sample
from ingest.options import GenerateOptions
from ingest.readers import names
from ingest.readers.cells import RowError, as_text, brief, is_empty, parse_nested
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names, fill

_QUESTION: names.Tiers = [["question"], ["problem"], ["prompt"], ["query"], ["instruction"], ["input"]]
_QUESTION = [*_QUESTION, *names.MESSAGES, ["text"]]
_ANSWER: names.Tiers = [
    ["answer", "answers", "reference", "references"],
    ["correct_answer", "ground_truth", "gold", "target", "answer_key", "answerkey"],
]
_FINISH: names.Tiers = [["finish_reason"], ["stop_reason"]]
_CUT_OFF = ("length", "max_tokens")
_REFERENCE_KEYS = ("value", "text", "aliases")  # of an object, as in TriviaQA and SQuAD
# What pandas and spreadsheets write where they have no value.
_MISSING = {"NaN", "nan", "n/a", "N/A", "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


def read_questions(data: Any, options: GenerateOptions, needs_references: bool) -> Source:
    """One chain for each response that is given, or else for each sample that is wanted."""
    reading, given = options.as_run(), (options.question, options.answer, options.response)
    header = {
        *names.expected(reading),
        *names.flat(_QUESTION),
        *(names.normal(name) for name in given if name),
    }
    per_row = 1 if options.response else options.samples
    sampler = partial(sample, n=options.n * per_row, seed=options.seed) if options.n else None
    table = readers.read_table(data, options, header, sampler)
    columns = _Columns.of(table, options, needs_references)
    assembly = Assembly(
        table, reading, [columns.question, columns.answer, columns.response, *columns.choices]
    )
    shows_choices = any(column in columns.choices for column in assembly.fields.values())
    if columns.answer in assembly.fields.values():
        table.warnings.append(f"The template shows the model {columns.answer}, by which it is graded.")

    def make(row: Row) -> list[Chain]:
        choices = (
            [str(text) for text in alternatives.choices_of(row, columns.choices).values()]
            if columns.choices
            else []
        )
        text, messages = columns.asked(row, assembly, [] if shows_choices else choices)
        references = columns.references(row)
        responses = columns.responses(row) or [None] * options.samples
        return [
            Question(
                str(number) if len(responses) > 1 else "",
                "",
                text,
                messages=messages,
                references=references,
                choices=choices,
                response=response,
            )
            for number, response in enumerate(responses)
        ]

    source = assembly.source("responses", assembly.chains(make), "error", "question")
    if not source.chains:
        raise refuse(source.bad)
    if sampler:
        source.chains = sampler(source.chains)
    return source


@dataclass(frozen=True)
class _Columns:
    question: Column | None
    template: str  # which is the whole question, where there is no such column
    answer: Column | None
    choices: list[Column]
    way: str | None  # in which the answer names a choice
    by_letter: bool
    response: Column | None
    finish: Column | None

    @classmethod
    def of(cls, table: Table, options: GenerateOptions, needs_references: bool) -> _Columns:
        template = options.template or ""
        fields = field_names(template)
        question = None
        if not template or "text" in fields:
            question = table.find(options.question, _QUESTION, "--question")
            if question is None:
                raise table.lacks("question", "Name it with --question COLUMN.")
        elif not fields or (
            options.question
            and table.named(options.question, "--question")
            not in (table.named(name, "--template") for name in fields)
        ):
            raise InputError(
                "--template has no {text} field, so the question would be lost. Add {text} to it."
            )
        response = table.named(options.response, "--response") if options.response else None
        answer = table.find(options.answer, _ANSWER, "--answer" if needs_references or options.answer else "")
        answer = None if answer == response else answer
        if answer is None and needs_references:
            raise table.lacks("answer", "Name it with --answer COLUMN, or pass --grade none.")
        choices = columns_named(table, options.choices, "--choices")
        by_letter = options.grade == "choice"
        if by_letter and not choices and (usual := table.usual(names.CHOICES)):
            choices = [usual]
        found = {"questions": question, "references": answer, "responses": response}
        found["choices"] = choices[0] if choices else None
        taken = ", ".join(f"{what} from {column}" for what, column in found.items() if column)
        table.notes.append(f"Took {taken or 'questions from the template'}.")
        way = (
            alternatives.way_of_naming(table, choices, answer, options.choice_by)
            if choices and answer
            else None
        )
        table.notes += [f"{answer} is the {way} of the right choice."] * bool(way)
        finish = table.usual(_FINISH) if response else None
        return cls(question, template, answer, choices, way, by_letter, response, finish)

    def asked(self, row: Row, assembly: Assembly, choices: Sequence[str]) -> tuple[str, list[Any] | None]:
        """The question's text with its choices below it, and its messages if it is a chat."""
        if len(choices) > len(string.ascii_uppercase):
            raise RowError(f"it has {len(choices)} choices, more than there are letters")
        listed = "".join(
            f"\n{key}. {text}" for key, text in zip(string.ascii_uppercase, choices, strict=False)
        )
        if self.question is None:
            if listed:
                raise InputError(
                    "--template shows no choices. Put {text} in it, which has them below the question."
                )
            return as_text(fill(self.template, "", assembly.fields_of(row))[0], "the question"), None
        if not holds_messages(value := self.question.of(row)):
            return as_text(value, "the question") + listed, None
        messages = as_messages(value, str(self.question))
        if not messages or usual_role(messages[-1]["role"]) == "assistant":
            raise RowError("its last turn is the assistant's, so there is nothing to respond to")
        messages[-1]["content"] += listed
        return transcript(messages), messages

    def references(self, row: Row) -> list[str]:
        value = self.answer.of(row) if self.answer else None
        if is_empty(value) or not self.way:
            return _texts(value)
        choices = alternatives.choices_of(row, self.choices)
        if not (right := alternatives.WAYS[self.way](value, choices)):
            raise RowError(f"the answer is {brief(value)}, which is not the {self.way} of one of its choices")
        named = string.ascii_uppercase if self.by_letter else [*map(str, choices.values())]
        return [named[index] for index in right]

    def responses(self, row: Row) -> list[Response | None]:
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


def _response(value: Any, cut_off: bool) -> Response:
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 2**31 for item in value):
        return Response("", value, cut_off)
    if isinstance(value, list | dict):
        raise RowError(
            f"the response is {brief(value)}, not a text or token ids. Give --response a dotted path"
        )
    return Response("" if value is None else str(value), None, cut_off)


def _texts(cell: Any) -> list[str]:
    """The references in a cell."""
    value = parse_nested(cell)
    if isinstance(value, dict) and not value.keys().isdisjoint(_REFERENCE_KEYS):
        value = [value[key] for key in _REFERENCE_KEYS if key in value]
    elif isinstance(value, dict):
        raise RowError(
            f"the answer is {brief(value)}. Name the field that holds it, as --answer COLUMN.FIELD"
        )
    if isinstance(value, list):
        return list(dict.fromkeys(text for item in value for text in _texts(item)))
    if isinstance(value, float) and value.is_integer():  # as a column of whole numbers with gaps is saved
        value = int(value)
    return [] if is_empty(value) or str(value).strip() in _MISSING else [str(value)]
