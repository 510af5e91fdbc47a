"""Spans as objects, pairs of offsets and strings."""

import pytest
from chat_tools import Planned, turn
from source_tools import load

TEXT = "The bees make cheese; he said so."


@pytest.mark.parametrize(
    "cell",
    [
        ["cheese"],
        "cheese",
        '["cheese"]',
        [[14, 20]],
        [14, 20],
        [{"start": 14, "end": 20}],
        [{"char_start": 14, "char_end": 20, "text": "cheese"}],
        [{"quote": "cheese"}],
        {"items": [{"start": 14, "end": 20}]},
        {"start": [14], "end": [20]},
    ],
)
def test_spans_without_labels_mark_what_is_one(cell):
    rows = [{"text": TEXT, "labels": cell}, {"text": "Fine.", "labels": []}]
    planned = Planned(rows, spans="labels")
    assert (planned.column("text", "label"), planned.warnings) == ([("cheese", 1), ("Fine.", 0)], "")
    every = Planned(rows, spans="labels", read="every")
    assert every.tokens(label=1).strip() == "cheese" and None not in every.column("label")
    assert Planned(rows, spans="labels", read="last").column("label") == [1, 0]
    assert Planned(rows, spans="labels", label="none").column("label") == [None, None]


def test_spans_take_their_own_label_else_the_rows():
    rows = [{"text": TEXT, "spans": [[4, 8, "no"], "cheese"], "label": 1}]
    assert Planned(rows).column("text", "label") == [("bees", 0), ("cheese", 1)]


def test_the_chain_files_own_spans_may_stay_unlabelled():
    source = load([{"text": TEXT, "spans": [{"start": 4, "end": 8, "is_true": True}]}])
    assert [(span.label, span.extra) for span in source.chains[0].spans] == [(None, {"is_true": True})]


def test_a_string_is_found_as_a_whole_word_and_an_unclear_repeat_is_bad():
    assert Planned([{"text": TEXT, "spans": ["he"]}]).column("char_start") == [22]
    twice = [{"text": "5 and 5", "spans": ["5", "5"]}]
    assert (Planned(twice).column("char_start"), Planned(twice).warnings) == ([0, 6], "")
    assert "2 times" in load([{"text": "5 and 5", "spans": ["5"]}]).bad[0].reason


@pytest.mark.parametrize(("start", "end"), [(5, 9), (0, 3), (4, 7)])
def test_offsets_that_miss_their_own_text_make_a_bad_row(start, end):
    source = load([{"text": TEXT, "spans": [{"start": start, "end": end, "text": "bees", "label": 1}]}])
    assert source.chains == [] and "'bees'" in source.bad[0].reason


def test_spans_of_a_chat_or_a_completion_count_in_the_reply():
    items = [{"char_start": 0, "char_end": 3, "is_true": False}, {"text": "bees", "is_true": True}]
    for row in (
        {"messages": [turn("user", "The bees?"), turn("assistant", TEXT)]},
        {"prompt": "The bees?", "completion": TEXT},
    ):
        rows = [{**row, "marks": {"items": items}}]
        planned = Planned(rows, spans="marks.items")
        assert planned.column("text", "label", "role") == [("The", 0, "assistant"), ("bees", 1, "assistant")]
        assert planned.warnings == "" and load(rows, spans="marks").label_means == "true"


def test_a_key_of_the_spans_can_be_the_label():
    rows = [
        {"text": TEXT, "spans": [{"start": 0, "end": 3, "kind": "ok"}, {"start": 4, "end": 8, "kind": "bad"}]}
    ]
    assert Planned(rows, label="kind", positive="bad").column("label") == [0, 1]
