"""Layouts with a label for each whole text: statements, chats and completions, contrast pairs and multiple choice."""

from dataclasses import replace
from itertools import takewhile

from featurestore.errors import InputError, listing
from featurestore.storage.records import DefaultTarget
from featurestore.utils.column_names import LABEL, TEXT
from featurestore.utils.labels import is_binary
from ingest.layouts import content, labels
from ingest.layouts.chains import Chain
from ingest.layouts.choices import (
    RIGHT_CHOICE,
    choices_of,
    find_choices,
    marks_among,
    right_places,
    way_of_naming,
)
from ingest.layouts.content import PAIR, PASSAGE, Layout, Prompts
from ingest.layouts.messages import as_messages, holds_messages
from ingest.options import ReadOptions
from ingest.readers.cells import as_single, looks_nested
from ingest.readers.table import Ambiguity, Column, Row, Table, is_none, survey


def statements(table: Table, options: ReadOptions) -> Layout:
    """One label a row, of a text, a chat, or a prompt and its completion. This takes any table."""
    unlabelled = content.find_content(table, options, content.completion_column(table, options))
    fields = {} if options.task == "binary" else labels.target_columns(table, options)
    for column in [] if fields or is_none(options.label) or options.label_turns else unlabelled.columns:
        if holds_messages(table.first(column)):
            _refuse_labels_of_turns(table, options, column)
    label, rule = (next(iter(fields.values())), None) if fields else labels.find(table, options)

    def make(row: Row) -> list[Chain]:
        (chain,) = unlabelled.make(row)
        chain.label = rule.of(label.of(row)) if label and rule else None
        chain.extra = {
            name: as_single(column.of(row), f"the target {column}") for name, column in fields.items()
        }
        return [chain]

    means = labels.meaning(options, label.name if label and rule else "")
    target = DefaultTarget(task=options.task, fields=list(fields)) if fields else None
    return replace(unlabelled, make=make, label=label, label_means=means, target=target)


def _refuse_labels_of_turns(table: Table, options: ReadOptions, chats: Column) -> None:
    remedy = (
        'To label each reply, give a column of spans such as [{"message": 1, "text": "the reply", "label": 0}], '
        "and name it with --spans."
    )
    label = table.find(options.label, LABEL, "label")
    if label and looks_nested(table.first(label)):
        raise Ambiguity(f"{label} holds lists, and a chat takes one label. {remedy}")
    some_chats = survey(lambda row: as_messages(chats.of(row), ""), table.some_rows())
    if any("label" in message for messages in some_chats for message in messages):
        raise Ambiguity(
            f"The messages have labels of their own. {remedy} Or label only the last reply.",
            {"label": label.dotted if label else f"{chats.dotted}.-1.label", "label_turns": "last"},
        )


def pairs(table: Table, options: ReadOptions) -> Layout | None:
    """A right and a wrong text in each row."""
    has_label, usual = options.label and not is_none(options.label), table.present(*PAIR)
    is_usual = len(usual) == 2 and not (has_label or options.text or content.is_placed(table, options, usual))
    if not (options.pair or is_usual):
        return None
    columns = table.all_named(options.pair, "pair") or usual
    if len(columns) != 2 or columns[0] == columns[1]:
        raise InputError("--pair takes two columns, the right one first, such as --pair truth,lie.")
    if has_label:
        raise InputError("--pair labels its two columns 0 and 1. Leave out --label.")
    label = None if options.label else table.usual(LABEL)
    if label and label not in columns:
        raise Ambiguity(
            f"{columns[0]} may be right in every row, or {label} may say which of the two is (then leave out any "
            "--pair), or judge the prompt.",
            table.ignoring(label),
            {"choices": [column.dotted for column in columns], "choice_by": "index0"},
            table.ignoring(*columns),
        )
    prompts = Prompts(table, options)
    prompts.column = None if prompts.column in columns else prompts.column
    table.notes.append(f"Each row is two chains: {columns[0]} is 0, and {columns[1]} is 1.")

    def make(row: Row) -> list[Chain]:
        texts, prompt = [column.of(row) for column in columns], prompts.of(row)
        if isinstance(prompt, str) and all(_goes_on_from(prompt, text) for text in texts):
            texts = [text.removeprefix(prompt) for text in texts]
        chains = [prompts.chain(row, text, str(column)) for text, column in zip(texts, columns, strict=True)]
        # The turns that two conversations begin with alike are their prompt: no label judges those.
        turns = zip(*((chain.messages or [])[:-1] for chain in chains), strict=False)
        n_shared = len(list(takewhile(lambda pair: pair[0] == pair[1], turns)))
        for number, chain in enumerate(chains):
            chain.id, chain.label = ("right", "wrong")[number], None if options.label else number
            if n_shared:
                chain.reply_start = max(n_shared, chain.reply_start or 0)
        return chains

    return _following(prompts, Layout("statements", columns, make), table, options)


def _goes_on_from(prompt: str, text: object) -> bool:
    return isinstance(text, str) and text.startswith(prompt) and bool(text.removeprefix(prompt).strip())


def choices(table: Table, options: ReadOptions) -> Layout | None:
    """A question, its choices and which is right."""
    columns = find_choices(table, options.choices)
    if not columns or not (options.choices or _are_judged(table, options, columns)):
        return None
    prompts = Prompts(table, options)
    table.notes.append(f"Each choice in {listing(columns)} is a chain.")
    if prompts.column is None and not (options.text or options.template):
        likely = [
            each.dotted for each in table.present(*PASSAGE)[:1] or table.fields() if each not in columns
        ]
        remedy = "Name it, or have the model see each choice alone."
        raise table.lacks("question", remedy, *({"text": name} for name in (*likely[:3], "none")))
    marks = None if options.label else marks_among(table, columns)
    label = marks or table.find(options.label, RIGHT_CHOICE, "label")
    if not (label or options.label):
        raise table.lacks(
            "label", "Name the right choice with --label COLUMN, or read none.", {"label": "none"}
        )
    way = way_of_naming(table, columns, label, options.choice_by) if label else ""
    if label:
        table.notes.append(f"{label} is the {way} of the right choice, which is 0. The others are 1.")

    def make(row: Row) -> list[Chain]:
        texts = choices_of(row, columns)
        right = right_places(label.of(row), texts, way) if label else []
        chains = [prompts.chain(row, text, f"choice {key}") for key, text in texts.items()]
        for index, chain in enumerate(chains):
            chain.id, chain.label = str(index), int(index not in right) if right else None
        return chains

    return _following(prompts, Layout("statements", columns, make, label), table, options)


def _are_judged(table: Table, options: ReadOptions, columns: list[Column]) -> bool:
    """Whether choices that no option names are what the label is about, and not a part of the question."""
    if options.task != "binary" or content.is_placed(table, options, columns) or table.usual(TEXT[:2]):
        return False
    label = table.find(options.label, LABEL, "label")
    if not (label and is_binary(label.of(row) for row in table.rows)):
        return True
    if any(column not in (label, *columns) for column in content.answer_columns(table)):
        return False
    raise Ambiguity(
        f"{label} may be the index of the right choice in {listing(columns)}, or judge the question.",
        {"choices": [column.key for column in columns]},
        table.ignoring(*columns),
    )


def _following(prompts: Prompts, alternatives: Layout, table: Table, options: ReadOptions) -> Layout:
    """A layout of alternatives, of which the right one is 0, with any prompt before them."""
    if options.positive is not None or options.label_means == "true":
        raise InputError(
            "The right alternative is labelled 0 and the others 1, so 1 means error. Leave out --positive and "
            "--label-means true."
        )
    alternatives = replace(alternatives, label_means=options.label_means or "error")
    if prompts.column is None:
        return alternatives
    table.notes.append(f"Each follows the prompt in {prompts.column}; --text none leaves that out.")
    return replace(alternatives, kind="completions", columns=[prompts.column, *alternatives.columns])
