"""Step-labelled reasoning: a question, its steps, and a label for each or the index of the first mistake."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.utils.labels import MISSING, spelling
from ingest.layouts import labelling
from ingest.layouts.assembly import Assembly, group_of
from ingest.layouts.chains import Chain, Source, Span
from ingest.layouts.columns import is_none
from ingest.layouts.content import text_lost
from ingest.layouts.layout import Layout
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, as_integer, as_list, as_text, looks_nested
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names

# From a label cell and the number of steps to each step's label, where 1 is an error.
StepLabels = Callable[[Any, int], list[int | None]]

_AFTER_ERROR = " Steps after the first error are unlabelled."
_PROCESSBENCH = {"problem", "steps", "label", "final_answer_correct"}


def _recognises(table: Table, options: ReadOptions) -> bool:
    if options.steps is not None:
        return True
    column = table.usual(names.STEPS)
    if column is None or table.usual(names.SPANS):
        return False
    return any(looks_nested(column.of(row)) for row in table.rows)


def _read(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    if options.template and "text" not in field_names(options.template):
        raise text_lost("steps")
    steps = table.find(options.steps, names.STEPS, "--steps")
    question = table.find(options.text, names.QUESTION, "--text")
    if steps is None or question is None:
        raise table.lacks("question", "Name the question that the steps answer with --text COLUMN.")
    table.notes.append(f"Took questions from {question} and steps from {steps}.")
    label, labels = _find_labels(table, options, labels_required)

    def make(row: Row) -> Chain:
        items = as_list(steps.of(row), str(steps))
        if not items:
            raise RowError(f"{steps} is empty")
        texts = [as_text(item, f"step {number}") for number, item in enumerate(items, 1)]
        marks = labels(label.of(row), len(texts)) if label and labels else None
        return _chain(as_text(question.of(row), "the question"), texts, marks, options.independent_steps)

    assembly = Assembly(table, options, [question, steps, label])
    means = "error" if options.label_means in (None, "", "true") else str(options.label_means)
    return assembly.source("steps", assembly.chains(make), means, "question")


def _chain(question: str, steps: list[str], labels: list[int | None] | None, independent: bool) -> Chain:
    spans, at, mistaken = [], len(question) + 1, False
    for number, (step, label) in enumerate(zip(steps, labels or [None] * len(steps), strict=True), 1):
        start, end = at + len(step) - len(step.lstrip()), at + len(step.rstrip())
        position = "final" if number == len(steps) else "intermediate"
        spans.append(Span(start, end, None if mistaken else label, number, position))
        mistaken = mistaken or (label == 1 and not independent)
        at += len(step) + 1
    return Chain("", group_of(question), "\n".join([question, *steps]), spans, reply_start=len(question) + 1)


def _find_labels(
    table: Table, options: ReadOptions, required: bool
) -> tuple[Column | None, StepLabels | None]:
    if is_none(options.label):
        return None, None
    optional = not required and options.label is None and options.positive is None
    try:
        column = table.find(options.label, names.STEP_LABELS, "--label")
        if column is None:
            raise table.lacks(
                "label",
                "Name the steps' labels, or the index of the first wrong step, with --label COLUMN; "
                "--label none ingests it unlabelled.",
            )
        n_lists = sum(looks_nested(column.of(row)) for row in table.rows)
        n_filled = sum(spelling(column.of(row)) is not None for row in table.rows)
        if n_lists > n_filled / 2:
            rule = _by_step(table, options, column)
        else:  # where labels are optional they go unused, so how the index counts needs no warning
            rule = _by_index(table, options.model_copy(update={"steps_from": 0} if optional else {}), column)
    except InputError:
        if not optional:
            raise
        table.notes.append("No usable labels were found for the steps.")
        return None, None
    return column, _lenient(rule) if optional else rule


def _lenient(rule: StepLabels) -> StepLabels:
    def labels(value: Any, n_steps: int) -> list[int | None]:
        try:
            return rule(value, n_steps)
        except RowError:
            return [None] * n_steps

    return labels


def _by_index(table: Table, options: ReadOptions, column: Column) -> StepLabels:
    if options.positive is not None or options.label_means == "true":
        raise InputError(
            f"{column} has one value a row, so it is read as the index of the first wrong step, and 1 means "
            "error. Leave out --positive and --label-means, or name a list of labels with --label."
        )
    found = {spelling(column.of(row)) for row in table.rows}
    values = {text for text in found if text is not None} - MISSING
    unsure = (
        options.label is None and column.key in ("label", "labels") and _PROCESSBENCH - set(table.columns)
    )
    if (values and not any(text.lstrip("-").isdigit() for text in values)) or (
        unsure and values <= {"0", "1"}
    ):
        raise InputError(
            f"{column} holds {listing(map(repr, sorted(values)), 8)}, which may judge whole chains. "
            "Steps need a list of labels or the index of the first wrong one. Name that column with --label, "
            "even if it is this one; --label none ingests the steps unlabelled."
        )
    # BIG-Bench Mistake marks a clean chain with null, ProcessBench with -1.
    first = options.steps_from or 0
    clean = sorted(values & ({"-1", "0"} if first else {"-1"}))
    empty_is_clean, none = not clean, " or ".join(clean) or "empty"
    table.notes.append(
        f"{column} is the first wrong step, counted from {first}; {none} means that "
        "none is wrong. That step is 1, earlier ones are 0, and later ones are unlabelled."
    )
    if not empty_is_clean and found - values:
        table.warnings.append(
            f"{column} has both {none} and empty values. Rows with an empty one are unlabelled."
        )
    if options.steps_from is None and "0" not in values and values - {"-1"}:
        table.warnings.append(
            f"{column} is never 0, and is read as counting from 0. If it counts from 1, every label is one step "
            "late: pass --steps-from 1. --steps-from 0 confirms this reading."
        )

    def labels(value: Any, n_steps: int) -> list[int | None]:
        if spelling(value) not in values:
            return [0 if empty_is_clean else None] * n_steps
        index = as_integer(value, "the index of the first wrong step")
        steps = range(first, first + n_steps)
        if not -1 <= index <= steps[-1]:
            remedy = ". If they count from 1, pass --steps-from 1" * (index == n_steps)
            raise RowError(
                f"the first wrong step is {index}, but the steps are {first} to {steps[-1]}{remedy}"
            )
        return [None if first <= index < step else int(step == index) for step in steps]

    return labels


def _by_step(table: Table, options: ReadOptions, column: Column) -> StepLabels:
    if options.steps_from is not None:
        raise InputError(f"{column} has a label for each step, and no index. Leave out --steps-from.")
    lists = []
    for row in table.rows:
        with suppress(RowError):
            lists.append(as_list(column.of(row), ""))
    values = (value for each in lists for value in each)
    read = labelling.fit(values, f"The column {column}", options.positive, table)
    error = _error_class(options, column, read, lists)
    later = "" if options.independent_steps else _AFTER_ERROR
    table.notes.append(
        f"Took the steps' labels from {column}: {read.spellings(error)} is an error and becomes 1, and "
        f"{read.spellings(1 - error)} becomes 0.{later}"
    )

    def labels(value: Any, n_steps: int) -> list[int | None]:
        items = as_list(value, str(column)) or [None] * n_steps
        if len(items) != n_steps:
            raise RowError(f"it has {n_steps} steps and {len(items)} labels")
        marks = [read(item, f"the label of step {number}") for number, item in enumerate(items, 1)]
        return [None if mark is None else int(mark == error) for mark in marks]

    return labels


def _error_class(options: ReadOptions, column: Column, read: labelling.Labels, lists: list[list[Any]]) -> int:
    """Which of the two classes marks a wrong step. Public sets differ, so a doubt is an error."""
    positive = spelling(options.positive)
    means = labelling.meaning(options, column)
    # `--positive true` may name the errors or the true steps; `good` and `+` hardly name errors.
    if options.label_means or (means and positive != "true"):
        return 0 if means == "true" else 1
    if labelling.says_error(column) or (positive and positive not in ("true", "yes", "good", "right", "+")):
        return 1
    named_correct = any(word in str(column) for word in ("correct", "valid", "true", "good"))
    if not positive and not named_correct and read.by_spelling.keys() <= {None, "0", "1", *MISSING}:
        # Chains begin right and go wrong, so ones that mark errors come after zeros.
        runs = [[text for text in map(spelling, each) if text in ("0", "1")] for each in lists]
        openings = [run[0] for run in runs if len(set(run)) == 2] or [run[0] for run in runs if run]
        if openings.count("1") <= openings.count("0"):
            return 1
    raise InputError(
        f"In {column}, it is not clear whether {read.spellings(1)} marks a wrong step or a correct one. "
        "Pass --label-means error if it marks a wrong step, or --label-means true if a correct one; "
        "either way errors are stored as 1."
    )


STEPS = Layout("steps", _recognises, _read, ("steps", "steps_from", "independent_steps"))
