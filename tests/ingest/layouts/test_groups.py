"""Answers to one question are one group, in every layout."""

import pytest
from chat_tools import turn
from source_tools import load

from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions

ANSWERS = [(f"What is {n} + {n}?", answer) for n in range(4) for answer in ("5", "It is six.")]
BY_QUESTION = [0, 0, 1, 1, 2, 2, 3, 3]


def chat(*texts):
    return [turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


def numbered(source):
    groups = [chain.group for chain in source.chains]
    return [list(dict.fromkeys(groups)).index(group) for group in groups]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (lambda q, a: {"messages": chat(q, a)}, {}),
        (lambda q, a: {"messages": [turn("system", a), *chat(q, a)]}, {}),
        (lambda q, a: {"messages": chat("Hello!", "Hi.", q, a)}, {}),
        (lambda q, a: {"messages": chat("Hi there" if a == "5" else "Good morning.", "Hi.", q, a)}, {}),
        (lambda q, a: {"messages": chat("Dzień dobry", "Hi.", "What is 9 + 9?", "18", q, a)}, {}),
        (lambda q, a: {"messages": chat(q, a, "Are you sure?", "Yes.")}, {}),
        (lambda q, a: {"messages": chat(q, a, f"Why {a}?", "Because.")}, {}),
        (lambda q, a: {"prompt": chat("Hello", a, q), "completion": a}, {}),
        (lambda q, a: {"question": q, "answer": a}, {}),
        (lambda q, a: {"question": q, "answer": a}, {"template": "Q: {question} A: {answer}"}),
        (lambda q, a: {"question": q, "text": f"{q} {a}"}, {}),
        (lambda q, a: {"question": q, "text": f"{q} {a}", "spans": [a]}, {}),
        (lambda q, a: {"question": q, "steps": [a], "first_error": 0}, {}),
    ],
)
def test_a_question_is_a_group_and_a_greeting_is_not(row, options):
    source = load([{**row(*answer), "label": 1} for answer in ANSWERS], **options)
    assert numbered(source) == BY_QUESTION
    assert source.chains[0].group == load([{"text": ANSWERS[0][0], "label": 1}]).chains[0].group


def test_chats_of_a_greeting_alone_and_texts_under_one_question_stay_apart():
    assert numbered(load([{"messages": chat("Hello", reply), "label": 1} for reply in "ab"])) == [0, 1]
    rows = [{"question": "Is it true?", "text": f"Fact {n}.", "label": 1} for n in range(20)]
    assert numbered(load(rows, template="{question} {text}")) == list(range(20))


def test_generate_groups_by_the_question_too():
    rows = [{"messages": [turn("system", a), *chat("Hi", "Hi.", q)], "answer": "5"} for q, a in ANSWERS]
    assert numbered(read_questions(rows, GenerateOptions(), True)) == BY_QUESTION
