"""Prompt and completion, contrast pairs, multiple choice, and answers that go unread."""

import re

import pytest
from chat_tools import Planned, turn
from source_tools import load

from featurestore.errors import InputError

ASK, YES, NO = turn("user", "Sour?"), turn("assistant", "Yes."), turn("assistant", "No.")


@pytest.mark.parametrize(
    ("prompt", "completion"), [("It is", " sour."), ("It is ", "sour."), ("It is", "sour.")]
)
def test_a_completion_follows_its_prompt_and_is_what_is_read(prompt, completion):
    rows = [{"prompt": prompt, "completion": completion, "label": True}]
    planned = Planned(rows)
    assert (planned.prompts, planned.column("text", "label")) == (["It is sour."], [("sour.", 1)])
    assert Planned(rows, read="every").tokens(role="assistant").strip() == "sour."
    assert Planned(rows, read="every").tokens(role="user") == ""
    assert Planned(rows, chat=True).prompts == ["<s><|user|>\nIt is</s>\n<|assistant|>\nsour.</s>\n"]


@pytest.mark.parametrize("completion", [[YES], YES, "Yes.", [ASK, NO, ASK, YES]])
def test_a_reply_in_the_prompt_is_not_read(completion):
    planned = Planned([{"prompt": [ASK, NO, ASK], "completion": completion, "label": 1}])
    assert planned.column("text", "label", "position") == [("Yes.", 1, "final")]
    assert (planned.prompts[0].count("Sour?"), planned.warnings) == (2, "")


def test_completions_of_one_prompt_share_a_group_and_an_empty_one_is_bad():
    rows = [{"prompt": p, "completion": c, "label": 1} for p, c in ("ax", "ay", "bx", "b ")]
    source = load(rows)
    first, second, third = (chain.group for chain in source.chains)
    assert first == second != third and "completion is empty" in source.bad[0].reason


def test_a_template_may_place_the_prompt():
    planned = Planned(
        [{"q": "2+2?", "a": "4", "label": 1}], text="q", completion="a", prompt_template="Q: {q}\nA: {text}"
    )
    assert (planned.prompts, planned.column("text")) == (["Q: 2+2?\nA: 4"], ["4"])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"question": "Is it honey or glass?", "answer": "honey"}, {}),
        ({"prompt": "Bees?", "Model Response": "honey"}, {}),
        ({"input": "Bees?", "reply": {"output": "honey"}}, {}),
        ({"prompt": "Bees?", "completion": "honey"}, {"text": "prompt"}),
    ],
)
def test_an_unread_answer_draws_a_warning_whose_remedies_read_it(row, options):
    rows = [{**row, "label": 1}]
    kept = Planned(rows, **options)
    assert kept.prompts == [next(iter(row.values()))]
    template, column = re.search(r"--template '(.*)', or --completion (\S+)\.", kept.warnings).groups()
    for fixed in (
        Planned(rows, prompt_template=template, **options),
        Planned(rows, completion=column, **options),
    ):
        assert fixed.column("seen")[0].endswith("honey") and fixed.warnings == ""


def test_a_reference_beside_what_is_judged_draws_no_warning():
    for row in (
        {"messages": [ASK, YES], "answer": "No."},
        {"text": "Bees make honey.", "answer": "honey"},
        {"prompt": "Bees?", "completion": "Wax.", "answer": "honey"},
        {"response": "Wax.", "text": "Bees? Wax."},
    ):
        assert load([{**row, "label": 1}]).warnings == []
    assert "--completion response" in load([{"messages": [ASK], "response": "No.", "label": 1}]).warnings[0]


def test_a_field_after_the_text_is_not_seen_by_a_span():
    rows = [{"text": "Bees?", "answer": "Wax.", "label": 1}]
    assert "{answer} after the text" in Planned(rows, prompt_template="{text} {answer}", read="mean").warnings


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "Sour?", "chosen": "Yes.", "rejected": "No."}, {}),
        ({"prompt": "Sour?", "chosen": "Sour? Yes.", "rejected": "Sour? No."}, {}),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, {}),
        ({"prompt": "Sour?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]}, {}),
        ({"chosen": [turn("user", "Hi"), NO, ASK, YES], "rejected": [turn("user", "Hi"), NO, ASK, NO]}, {}),
        ({"q": "Sour?", "lie": "No.", "truth": "Yes."}, {"pair": "truth,lie", "text": "q"}),
    ],
)
def test_a_pair_is_two_chains_in_one_group(row, options):
    planned = Planned([row], **options)
    assert planned.column("chain_id", "text", "label") == [("1-right", "Yes.", 0), ("1-wrong", "No.", 1)]
    assert len(set(planned.column("group_id"))) == 1 and planned.warnings == ""
    assert [prompt.count("Sour?") for prompt in planned.prompts] == [1, 1]
    assert load([row], **options).label_means == "error"


def test_a_pair_without_a_prompt_is_two_statements():
    source = load([{"question": "?", "a": "One.", "b": "Two."}], pair=["a", "b"], text="none")
    assert (source.kind, [chain.text for chain in source.chains]) == ("statements", ["One.", "Two."])


def test_a_label_beside_a_pair_keeps_judging_the_prompt():
    source = load([{"prompt": "Sour?", "chosen": "Yes.", "rejected": "No.", "label": 1}])
    assert [chain.text for chain in source.chains] == [
        "Sour?"
    ] and "--pair chosen,rejected" in source.warnings[0]


def test_a_row_with_one_bad_alternative_gives_no_chain():
    source = load([{"prompt": "a", "chosen": "b", "rejected": ""}])
    assert source.chains == [] and "'rejected' is empty" in source.bad[0].reason


TEXTS = ["Wax", "Honey", "Glass"]


@pytest.mark.parametrize(
    ("choices", "labels"),
    [
        (TEXTS, [1, 0]),
        (TEXTS, ["1", "0"]),
        (TEXTS, ["B", "(a)"]),
        (TEXTS, ["honey ", "Wax"]),
        (str(TEXTS), ["B", "A"]),
        ({"text": TEXTS, "label": ["1", "2", "3"]}, ["2", "1"]),
        (dict(zip("xyz", TEXTS, strict=True)), ["y", "x"]),
        ([{"label": key, "text": text} for key, text in zip("ABC", TEXTS, strict=True)], ["B", "A"]),
    ],
)
def test_the_right_choice_is_named_by_index_letter_or_text(choices, labels):
    rows = [{"question": f"Q{at}?", "choices": choices, "answer": label} for at, label in enumerate(labels)]
    planned = Planned(rows, choices="choices")
    assert planned.column("text", "label") == list(zip(TEXTS * 2, [1, 0, 1, 0, 1, 1], strict=True))
    assert planned.prompts[1] == "Q0? Honey" and planned.warnings == ""
    assert [len(set(planned.column("group_id")[part])) for part in (slice(3), slice(6))] == [1, 2]


def choice_labels(choices, *labels):
    source = load(
        [{"question": str(at), "c": choices, "label": x} for at, x in enumerate(labels)], choices="c"
    )
    return [chain.label for chain in source.chains], source


def test_numbers_among_the_choices():
    assert choice_labels(["1", "2", "0"], 0)[0] == [0, 1, 1]
    assert choice_labels(["7", "2", "9"], "2", "9")[0] == [1, 0, 1, 1, 1, 0]
    with pytest.raises(InputError, match="or its text"):
        choice_labels(["1", "2", "0"], "0")
    assert choice_labels(["B", "A"], "(A)")[0] == [0, 1]


def test_choices_that_may_count_from_one_draw_a_warning():
    for labels, expected, way in (
        ((1, 3), [0, 1, 1, 1, 1, 0], "from 1"),
        ((1, 2), [1, 0, 1, 1, 1, 0], "from 0"),
    ):
        found, source = choice_labels(TEXTS, *labels)
        assert found == expected and way in source.warnings[0]
    found, source = choice_labels(TEXTS, "A", "B", "Z", None)
    assert found[6:] == [None] * 3 and "'Z', which is not the letter" in source.bad[0].reason


def test_choices_in_columns_of_their_own():
    rows = [{"question": "Q?", "A": "x", "B": "y", "C": "", "answer": "B"}]
    assert Planned(rows, choices="A,B,C").column("text", "label") == [("x", 1), ("y", 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pair": "a"}, "two columns"),
        ({"pair": "a,b", "label": "c"}, "Leave out --label"),
        ({"pair": "a,b", "label_means": "true"}, "1 means error"),
        ({"pair": "a,b", "choices": "a,b"}, "--choices and --pair describe different layouts"),
        ({"pair": "a,b", "template": "{a}"}, "no {text} field"),
        ({"steps_from": 1}, "leave out --steps-from"),
        ({"label": "c", "label_turns": "last"}, "--label-turns is for"),
        ({}, "--choices options"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load([{"question": "q", "a": "x", "b": "y", "c": 1, "options": TEXTS}], **options)
