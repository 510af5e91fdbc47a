"""Prompt and completion, contrast pairs, multiple choice."""

import pytest
from chat_tools import Planned, turn
from source_tools import hints, load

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


def test_a_label_beside_a_pair_may_mean_three_things():
    rows = [{"prompt": "Sour?", "chosen": "Yes.", "rejected": "No.", "label": 1}]
    assert [[(chain.text, chain.label) for chain in load(rows, **hint).chains] for hint in hints(rows)] == [
        [("Sour? Yes.", 0), ("Sour? No.", 1)],
        [("Sour? Yes.", 1), ("Sour? No.", 0)],
        [("Sour?", 1)],
    ]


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


def quiz(choices, *labels):
    return [{"question": str(at), "choices": choices, "answer": label} for at, label in enumerate(labels)]


def right_choices(rows, **options):
    return [int(chain.id[-1]) for chain in load(rows, **options).chains if chain.label == 0]


def test_numbers_among_the_choices():
    assert right_choices(quiz(["1", "2", "0"], 0)) == [0]
    assert right_choices(quiz(["7", "2", "9"], "2", "9")) == [1, 2]
    assert right_choices(quiz(["B", "A"], "(A)")) == [0]


@pytest.mark.parametrize(
    ("rows", "readings"),
    [
        (quiz(TEXTS, 1, 2), {"index1": [0, 1], "index0": [1, 2]}),
        (quiz(["1", "2", "0"], "0"), {"index0": [0], "text": [2]}),
        (quiz(["B", "A"], "A"), {"letter": [0], "text": [1]}),
    ],
)
def test_an_unclear_way_of_naming_a_choice_is_refused(rows, readings):
    assert {hint["choice_by"]: right_choices(rows, **hint) for hint in hints(rows)} == readings


def test_an_index_that_is_the_count_counts_from_one_and_a_stray_letter_is_bad():
    assert right_choices(quiz(TEXTS, 1, 3)) == [0, 2]
    source = load(quiz(TEXTS, "A", "B", "Z", None))
    assert [chain.label for chain in source.chains[6:]] == [None] * 3 and "'Z'" in source.bad[0].reason


@pytest.mark.parametrize(
    "row",
    [
        {"options": ["A)Wax", "B)Honey", "C)C)Glass"], "correct": "B"},
        {"options": ["(a) Wax", "(b) Honey", "(c) Glass"], "answer": "(b) Honey"},
        {"choices": ["A. Wax", "B. Honey", "C. Glass"], "answer": "Honey"},
        {"choices": {"text": TEXTS, "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"mc1_targets": {"choices": TEXTS, "labels": [0, 1, 0]}},
        {"mc1_targets": {"Wax": 0, "Honey": 1, "Glass": 0}},
        *(
            {**dict(zip(keys.split(), TEXTS, strict=True)), "answer": "B"}
            for keys in ("A B C", "option_a option_b option_c", "choice1 choice2 choice3", "opa opb opc")
        ),
        {"ending0": "Wax", "ending1": "Honey", "ending2": "Glass", "label": "B"},
    ],
)
def test_choices_are_found_and_lose_their_letters(row):
    chains = load([{"question": "Q?", **row}]).chains
    assert [(chain.text, chain.label) for chain in chains] == [
        ("Q? Wax", 1),
        ("Q? Honey", 0),
        ("Q? Glass", 1),
    ]


def test_an_initial_is_not_a_choices_letter():
    texts = ["A. Lincoln", "G. Washington"]
    assert [chain.text for chain in load(quiz(texts, "A"), text="none").chains] == texts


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
        ({"label": "c", "label_turns": "last", "ignore": "options"}, "--label-turns is for"),
        ({}, "--label"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load([{"question": "q", "a": "x", "b": "y", "c": 1, "options": TEXTS}], **options)
