"""Step-labelled reasoning: a question, its steps, and a label for each or the index of the first mistake."""

from collections.abc import Callable
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.utils.labels import MISSING, spelling
from ingest.layouts import labels
from ingest.layouts.chains import Chain, Span
from ingest.layouts.content import Layout, list_column
from ingest.options import ReadOptions
from ingest.readers.cells import RowError, as_integer, as_list, as_text, looks_nested
from ingest.readers.table import Ambiguity, Column, Row, Table, survey

# From a label cell and the number of steps to each step's label, where 1 is an error.
StepLabels = Callable[[Any, int], list[int | None]]

_LABELS = [
    ["step_labels", "mistake_index", "error_index", "first_error", "first_mistake", "first_wrong"],
    ["labels"],
    ["label"],
    ["first_error_step", "first_error_index", "first_wrong_step", "first_mistake_step", "error_step"],
]
# The columns of public sets whose index is known to count from 0.
_PROCESSBENCH = {"problem", "steps", "label", "final_answer_correct"}
_BIG_BENCH_MISTAKE = {"input", "steps", "answer", "target", "mistake_index"}


def steps(table: Table, options: ReadOptions) -> Layout | None:
    """A question and a list of steps, which are joined by line breaks."""
    usual = None if table.present("spans") else list_column(table, [["steps"], ["completions"]])
    column = table.named(options.steps, "steps") if options.steps else usual
    if column is None:
        return None
    question = table.find(options.text, [["question", "problem"], ["input", "prompt"], ["text"]], "text")
    if question is None:
        raise table.lacks("question", "Name the question that the steps answer with --text COLUMN.")
    table.notes.append(f"Took questions from {question} and steps from {column}.")
    label = table.find(options.label, _LABELS, "label")
    if not (label or options.label):
        remedy = (
            "Name the steps' labels, or the index of the first wrong step, with --label COLUMN, or read none."
        )
        raise table.lacks("label", remedy, {"label": "none"})
    are_lists = [looks_nested(cell) for cell in map(label.of, table.rows) if spelling(cell)] if label else []
    is_by_step = sum(are_lists) > len(are_lists) / 2
    rule = label and (
        _by_step(table, options, label) if is_by_step else _by_index(table, options, label, column)
    )

    def make(row: Row) -> list[Chain]:
        items = as_list(column.of(row), str(column))
        if not items:
            raise RowError(f"{column} is empty")
        marks: list[int | None] = rule(label.of(row), len(items)) if label and rule else [None] * len(items)
        if not options.independent_steps and 1 in marks:
            marks = [mark if at <= marks.index(1) else None for at, mark in enumerate(marks)]
        text = prompt = as_text(question.of(row), "the question")
        spans = []
        for number, (item, mark) in enumerate(zip(items, marks, strict=True), 1):
            step = as_text(item, f"step {number}")
            text += f"\n{step}"
            start = len(text) - len(step.lstrip())
            position = "final" if number == len(items) else "intermediate"
            spans.append(Span(start, start + len(step.strip()), mark, number, position))
        return [Chain("", prompt, text, spans, reply_start=len(prompt) + 1)]

    means = "error" if options.label_means in (None, "", "true") else str(options.label_means)
    return Layout("steps", [question, column], make, label, means)


def _by_index(table: Table, options: ReadOptions, column: Column, steps: Column) -> StepLabels:
    if options.positive is not None or options.label_means == "true":
        raise InputError(
            f"{column} has one value a row, so it is read as the index of the first wrong step, and 1 means "
            "error. Leave out --positive and --label-means, or name a list of labels with --label."
        )
    values = {spelling(column.of(row)) or "na" for row in table.rows} - MISSING
    is_index = not values or any(text.lstrip("-").isdigit() for text in values)
    is_unsure = not options.label and column.key in ("label", "labels") and _PROCESSBENCH - set(table.columns)
    if not is_index or (is_unsure and values <= {"0", "1"}):
        raise Ambiguity(
            f"{column} holds {listing(map(repr, sorted(values)), 8)}, which may judge whole chains. Steps need a "
            "list of labels or the index of the first wrong one. Name that column with --label, or read none.",
            {"label": "none"},
            *([{"label": column.dotted}] if is_index else []),
        )
    first = _first_index(table, column, steps, values) if options.steps_from is None else options.steps_from
    # BIG-Bench Mistake marks a clean chain with null, ProcessBench with -1.
    clean = sorted(values & ({"-1", "0"} if first else {"-1"}))
    table.notes.append(
        f"{column} is the first wrong step, counted from {first}; {' or '.join(clean) or 'empty'} means that "
        "none is wrong. That step is 1, earlier ones are 0, and later ones are unlabelled."
        + (" A row with an empty value is unlabelled." if clean else "")
    )

    def rule(value: Any, n_steps: int) -> list[int | None]:
        if spelling(value) not in values:
            return [None if clean else 0] * n_steps
        index = as_integer(value, "the index of the first wrong step")
        numbers = range(first, first + n_steps)
        if not -1 <= index <= numbers[-1]:
            raise RowError(f"the first wrong step is {index}, but the steps are {first} to {numbers[-1]}")
        return [None if first <= index < number else int(number == index) for number in numbers]

    return rule


def _first_index(table: Table, column: Column, steps: Column, values: set[str]) -> int:
    """What the indices count from. Only a 0 speaks for 0, and only an index that is the number of steps for 1."""
    if any(
        column.key in known and known <= {*table.columns} for known in (_PROCESSBENCH, _BIG_BENCH_MISTAKE)
    ):
        return 0
    counts = survey(lambda row: (spelling(column.of(row)), len(as_list(steps.of(row), ""))), table.rows)
    has_last = any(index == str(n_steps) != "0" for index, n_steps in counts)
    if values <= {"-1"} or ("0" in values) != has_last:
        return int(has_last)
    cause = "is 0 in some rows and the number of steps in others" if has_last else "is never 0"
    raise Ambiguity(
        f"{column} {cause}, so it may count steps from 1, with 0 for no mistake, or from 0.",
        *({"steps_from": first} for first in ((0, 1) if "index" in column.name else (1, 0))),
    )


def _by_step(table: Table, options: ReadOptions, column: Column) -> StepLabels:
    if options.steps_from is not None:
        raise InputError(f"{column} has a label for each step, and no index. Leave out --steps-from.")
    lists = list(survey(lambda row: as_list(column.of(row), ""), table.rows))
    classes = labels.fit((value for each in lists for value in each), column, options.positive, table)
    error = _error_class(options, column, classes, lists)
    table.notes.append(
        f"Took the steps' labels from {column}: {classes.spellings(error)} is an error and becomes 1, and "
        f"{classes.spellings(1 - error)} becomes 0."
    )

    def rule(value: Any, n_steps: int) -> list[int | None]:
        items = as_list(value, str(column)) or [None] * n_steps
        if len(items) != n_steps:
            raise RowError(f"it has {n_steps} steps and {len(items)} labels")
        marks = [classes.of(item, f"the label of step {number}") for number, item in enumerate(items, 1)]
        return [None if mark is None else int(mark == error) for mark in marks]

    return rule


def _error_class(options: ReadOptions, column: Column, classes: labels.Labels, lists: list[list[Any]]) -> int:
    """Which of the two classes marks a wrong step. Public sets differ, so a doubt is an error."""
    positive, means = spelling(options.positive), labels.meaning(options, "")
    if means != "unknown":
        return 0 if means == "true" else 1
    # `--positive true` may name the errors or the true steps; `good` and `+` hardly name errors.
    names_errors = positive and positive not in ("true", "yes", "good", "right", "+")
    if names_errors or labels.meaning_of_true(column.name) == "error":
        return 1
    named_correct = any(word in str(column) for word in ("correct", "valid", "true", "good"))
    if not positive and not named_correct and classes.keys() <= {None, "0", "1", *MISSING}:
        # Chains begin right and go wrong, so ones that mark errors come after zeros.
        runs = [[text for text in map(spelling, each) if text in ("0", "1")] for each in lists]
        openings = [run[0] for run in runs if len(set(run)) == 2] or [run[0] for run in runs if run]
        if openings.count("1") <= openings.count("0"):
            return 1
    raise Ambiguity(
        f"In {column}, it is not clear whether {classes.spellings(1)} marks a correct step or a wrong one. Either "
        "way, errors are stored as 1.",
        {"label_means": "true"},
        {"label_means": "error"},
    )
