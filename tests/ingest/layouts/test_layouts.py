"""Users' files and tables become the right chains, or a message that names the cause."""

import json
import subprocess
import sys

import pytest
from source_tools import hints, labelled, load, saver, summary

from featurestore.errors import InputError
from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import Span

CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is 5."}]


def labels(source):
    return [chain.label for chain in source.chains]


def step_labels(source):
    return [[span.label for span in chain.spans] for chain in source.chains]


def reasoning(*lists, column="labels"):
    return [{"question": "q", "steps": ["a", "b", "c"], column: each} for each in lists]


@pytest.fixture
def save(tmp_path):
    return saver(tmp_path)


@pytest.mark.slow
def test_readers_import_no_heavy_library():
    heavy = {"torch", "transformers", "pandas", "datasets"}
    code = f"import sys, ingest.layouts.registry; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_labels_as_people_spell_them():
    ones = [1, 1.0, True, "TRUE", " yes ", "1.0", "1,0", "1.000000e+00"]
    source = load(labelled(*ones, 0, "False", "no", "", None, float("nan"), "NA"))
    assert labels(source) == [1] * 8 + [0] * 3 + [None] * 4
    assert "'na'" in " ".join(source.notes)


def test_other_pairs_need_positive():
    rows = labelled("Correct", "wrong ", "correct")
    with pytest.raises(InputError, match="--positive"):
        load(rows)
    with pytest.raises(InputError, match="not among"):
        load(rows, positive="bad")
    wrong, correct = load(rows, positive="WRONG"), load(rows, positive="correct")
    assert (labels(wrong), wrong.label_means) == ([0, 1, 0], "error")
    assert (labels(correct), correct.label_means) == ([1, 0, 1], "true")
    assert any("'wrong' is 1" in note for note in wrong.notes)
    assert load(rows, positive="wrong", label_means="a lie").label_means == "a lie"
    assert labels(load(labelled("EU", "NA"), positive="EU")) == [1, 0]


def test_labels_can_be_left_out():
    rows = labelled("a", "b", "c")
    for source in (load(rows, labels_required=False), load(rows, label="none")):
        assert summary(source)[0] == ("1", "t0", None, {"label": "a"})
    with pytest.raises(InputError, match="3 different"):
        load(rows, labels_required=False, label="label")
    assert labels(load(labelled(1, 0), labels_required=False)) == [1, 0]
    assert summary(load(["new"], labels_required=False)) == [("1", "new", None, None)]


def test_conflicting_duplicates_draw_a_warning():
    rows = [{"text": text, "label": label} for text, label in zip("abab", (1, 0, 0, 0), strict=True)]
    source = load(rows)
    assert len(source.chains) == 4
    assert "1 row(s)" in source.warnings[0] and "row 3 against row 1" in source.warnings[0]


def test_groups_ids_and_formats():
    rows = [
        {"id": "x", "text": "a", "label": 1, "city": 7.0, "format": "prose"},
        {"id": "y", "text": "b", "label": 0, "city": " 7", "format": None},
    ]
    first, second = load(rows, group="City").chains
    assert (first.id, first.group, first.format, first.extra) == ("x", "7", "prose", {"city": 7.0})
    assert (second.group, second.format) == ("7", None)
    assert load(rows).chains[0].group == text_hash("a")
    rows[1].update(id="x", city="")
    assert [(chain.id, chain.extra["id"]) for chain in load(rows).chains] == [("1", "x"), ("2", "x")]
    assert "group" in load(rows, group="city").bad[0].reason


def test_dotted_paths_and_templates():
    rows = [{"item": {"Claim": "c", "votes": [1, 0]}, "a.b": 3, "topic": "{text}"}]
    (chain,) = load(rows, text="item.claim", label="item.votes.0", template="{a.b} {Topic}: {text}").chains
    assert (chain.text, chain.label, chain.fields) == ("c", 1, {"a.b": "3", "Topic": "{text}"})
    (chain,) = load(rows, label="none", template="{item.Claim} is about {topic}").chains
    assert chain.text == "c is about {text}"
    with pytest.raises(InputError, match=r"--template names 'item\.nope'"):
        load(rows, label="none", template="{item.nope}")


def test_chain_file():
    spans = [{"start": 9, "end": 11, "step": 1, "position": "Final", "label": 1, "op": "+"}]
    rows = [
        {"id": "2", "group": "g", "text": "12 + 7 = 20", "spans": spans},
        {"text": "whole", "label": "no"},
        {"id": "2", "text": "again"},
        {"input_ids": [5, 6], "spans": [{"start": 1, "end": 2}]},
    ]
    source = load(rows)
    first, whole, tokens = source.chains
    assert (source.kind, first.group, first.extra) == ("spans", "g", None)
    assert first.spans == [Span(9, 11, 1, 1, "final", None, {"op": "+"})]
    assert (whole.id, whole.spans, whole.label, whole.group) == ("row-2", (), 0, text_hash("whole"))
    assert (tokens.text, tokens.input_ids, tokens.spans) == ("", [5, 6], [Span(1, 2)])
    assert [(row.origin, "already" in row.reason) for row in source.bad] == [("row 3", True)]
    assert load([{"input_ids": [1, 2], "label": 1}]).kind == "statements"


@pytest.mark.parametrize(
    ("span", "reason"),
    [
        ({"start": 0, "end": 4}, "outside the 3"),
        ({"start": -1, "end": 2}, "outside"),
        ({"start": 2, "end": 2}, "empty"),
        ({"start": 0.5, "end": 2}, "whole number"),
        ({"start": True, "end": 2}, "whole number"),
        ({"start": 0}, "missing"),
        ({"start": 0, "end": 1, "step": 0}, "from 1"),
        ({"start": 0, "end": 1, "message": 0}, "no messages"),
        (7, "not an object"),
        ([2, 9], "outside the 3"),
        ("x", "not in the text"),
        (" ", "empty"),
    ],
)
def test_bad_spans(span, reason):
    source = load([{"text": "abc", "spans": [span]}])
    assert source.chains == [] and reason in source.bad[0].reason


def test_big_bench_mistake():
    rows = [
        {
            "input": "Q?",
            "steps": [" one\n", "two", "three"],
            "answer": "6",
            "target": "7",
            "mistake_index": index,
        }
        for index in (1, None, 3)
    ]
    source = load(rows)
    chain = source.chains[0]
    assert (source.kind, source.label_means) == ("steps", "error")
    assert (chain.text, chain.reply_start, chain.label) == ("Q?\n one\n\ntwo\nthree", 3, None)
    assert (chain.group, chain.extra) == (text_hash("Q?"), {"answer": "6", "target": "7"})
    assert chain.spans == [
        Span(4, 7, 0, 1, "intermediate"),
        Span(9, 12, 1, 2, "intermediate"),
        Span(13, 18, None, 3, "final"),
    ]
    assert step_labels(source)[1] == [0, 0, 0]
    assert "0 to 2" in source.bad[0].reason


def test_processbench():
    rows = [{"problem": "p", "steps": ["a", "b"], "label": index} for index in (0, -1, 1, None)]
    assert step_labels(load(rows)) == [[1, None], [0, 0], [0, 1], [None, None]]


def test_a_binary_label_beside_steps_is_an_index_only_when_named():
    rows = reasoning(0, 1, column="label")
    with pytest.raises(InputError, match="whole chains"):
        load(rows)
    assert step_labels(load(rows, label="label")) == [[1, None, None], [0, 1, None]]


@pytest.mark.parametrize(
    ("right", "wrong", "options"),
    [
        (0, 1, {}),
        (1, 0, {"label_means": "true"}),
        (1, 0, {"positive": "0"}),
        (True, False, {"positive": "false"}),
        (False, True, {"label_means": "error"}),
        ("correct", "wrong", {"positive": "correct"}),
        ("correct", "wrong", {"positive": "wrong"}),
        ("+", "-", {"positive": "-"}),
    ],
)
def test_one_means_error_for_steps(right, wrong, options):
    source = load(reasoning([right, wrong, wrong], [right] * 3, [right]), **options)
    assert (step_labels(source), source.label_means) == ([[0, 1, 1], [0, 0, 0]], "error")
    assert source.bad[0].reason == "it has 3 steps and 1 labels"


@pytest.mark.parametrize(
    ("marks", "options"),
    [
        ([1, 1, 0], {}),
        ([1, 1, 1], {}),
        ([False, True, True], {}),
        ([True, True, False], {"positive": "true"}),
    ],
)
def test_doubtful_step_labels_are_refused(marks, options):
    with pytest.raises(InputError, match="--label-means"):
        load(reasoning(marks), **options)


def test_steps_in_csv_cells_and_in_objects(save):
    text = 'ask,work,bad\nq,"[""a"", ""b""]",1\nq,"[\'a\', \'b\']",\nq,[\'a\' ... \'b\'],0\n'
    source = load(save("a.csv", text), text="ask", steps="work", label="bad", steps_from=0)
    assert step_labels(source) == [[0, 1], [0, 0]]
    assert [row.origin for row in source.bad] == ["a.csv line 4"]
    rows = [{"question": "q", "steps": [{"text": "a", "error": False}, {"text": "b", "error": True}]}]
    assert step_labels(load(rows, steps="steps.text", label="steps.error")) == [[0, 1]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": None},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "It is 5."}]},
        {"messages": [{**CHAT[0], "content": [{"type": "text", "text": "2+"}, "2?"], "name": None}, CHAT[1]]},
    ],
)
def test_chats(row):
    source = load([{**row, "label": 1}])
    (chain,) = source.chains
    assert (source.kind, chain.messages, chain.label) == ("chats", CHAT, 1)
    assert chain.text == "user: 2+2?\nassistant: It is 5."


def test_spans_in_chats():
    chat = [CHAT[0], {**CHAT[1], "name": "bot"}]
    rows = [
        {"messages": chat, "spans": [{"message": m, "start": 6, "end": 7, "label": 1}]} for m in (1, 0, 2)
    ]
    source = load([*rows, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}])
    assert [(chain.messages, chain.spans) for chain in source.chains] == [(chat, [Span(6, 7, 1, message=1)])]
    for words, row in zip(("4 characters of message 0", "0 to 1", "any text"), source.bad, strict=True):
        assert words in row.reason


def test_step_indices_from_one():
    rows = reasoning(1, 3, None, column="first_error_step")
    assert step_labels(load(rows, steps_from=1)) == [[1, None, None], [0, 0, 1], [0, 0, 0]]
    assert step_labels(load(reasoning(0, 2, column="first_error"), steps_from=1)) == [[0, 0, 0], [0, 1, None]]
    assert load(rows) == load(rows, steps_from=1)  # only 1 fits, as there is no step 3 from 0


@pytest.mark.parametrize("indices", [(1, 2), (1, -1), (2, None), (0, 3)])
def test_an_index_that_may_count_from_either_is_refused(indices):
    assert hints(reasoning(*indices, column="first_error")) == [{"steps_from": "1"}, {"steps_from": "0"}]


def test_an_index_is_read_as_the_option_says_and_needs_none_for_scoring():
    rows = reasoning(1, 2, column="first_error")
    assert step_labels(load(rows, steps_from=1)) == [[1, None, None], [0, 1, None]]
    assert step_labels(load(rows, steps_from=0)) == [[0, 1, None], [0, 0, 1]]
    assert step_labels(load(rows, labels_required=False)) == [[None] * 3] * 2


def test_labels_that_the_file_gives_are_kept():
    rows = reasoning([False, True, False])
    assert step_labels(load(rows, label_means="true")) == [[1, 0, 1]]
    assert step_labels(load(rows, label_means="true", independent_steps=False)) == [[1, None, None]]
    with pytest.raises(InputError, match="--steps-from"):
        load(rows, label_means="true", steps_from=1)


def test_several_columns_make_one_group():
    values = [("a b", "c"), ("a", "b c"), ("a", "b c "), ("a", "")]
    rows = [{"text": str(at), "label": 1, "x": x, "y": y, "x,z": "k"} for at, (x, y) in enumerate(values)]
    for group in ("x, y", ["x", "y"]):
        source = load(rows, group=group)
        first, second, third = (chain.group for chain in source.chains)
        assert first != second == third and "'y' is empty" in source.bad[0].reason
    assert {chain.group for chain in load(rows, group="x,z").chains} == {"k"}


@pytest.mark.parametrize(
    ("column", "means"),
    [
        *((name, "error") for name in ("is_hallucination", "is_false", "has_errors", "not_correct")),
        *((name, "true") for name in ("label", "is_true", "correct", "error_free", "is_factual")),
        *((name, "unknown") for name in ("is_spam", "toxic", "refused", "flag")),
    ],
)
def test_positive_true_answers_the_name_of_the_column(column, means):
    source = load([{"text": "a", column: True}, {"text": "b", column: False}], label=column, positive="true")
    assert (labels(source), source.label_means) == ([1, 0], means)


def test_chats_that_differ_only_in_a_call_or_their_system_text_do_not_conflict():
    def row(label, argument, system):
        calls = [{"name": "f", "arguments": {"a": argument}}]
        return {"messages": [CHAT[0], {**CHAT[1], "tool_calls": calls}], "label": label, "system": system}

    assert load([row(0, 1, "a"), row(1, 2, "a"), row(1, 1, "b")]).warnings == []
    assert "different label" in load([row(0, 1, "a"), row(1, 1, "a")]).warnings[0]
