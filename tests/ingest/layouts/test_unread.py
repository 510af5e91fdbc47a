"""Whatever a label may depend on reaches the model, or the file is refused with options that read it."""

import pytest
from chat_tools import Planned, call, turn
from source_tools import hints, load

from featurestore.errors import InputError

ASK, YES, NO = turn("user", "Sour?"), turn("assistant", "Yes."), turn("assistant", "No.")


def prompts(rows, template=None, **options):
    return Planned(rows, prompt_template=template, **options).prompts


@pytest.mark.parametrize("column", ["answer", "Model Response", "generated_text", "rollout", "output"])
def test_the_answer_beside_a_question_is_read(column):
    planned = Planned([{"question": "Bees?", column: "Honey", "label": 1}])
    assert (planned.prompts, planned.column("text")) == (["Bees? Honey"], ["Honey"])


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"question": "Bees?", "answer": "Honey", "response": "Wax"}, {}, "Bees? Wax"),
        ({"prompt": "Bees?", "completion": "Wax", "answer": "Honey"}, {}, "Bees? Wax"),
        ({"text": "Bees make honey.", "answer": "honey"}, {}, "Bees make honey."),
        ({"text": "Bob is ten, so young.", "context": "Bob is ten"}, {}, "Bob is ten, so young."),
        ({"text": "Bees?", "has_context": "true", "ctx": "2048"}, {}, "Bees?"),
        ({"question": "Bees?", "answer": "Wax"}, {"text": "question"}, "Bees?"),
        ({"question": "Bees?", "answer": "Wax"}, {"ignore": "answer"}, "Bees?"),
        ({"messages": [ASK, YES], "answer": "No."}, {}, "user: Sour?\nassistant: Yes."),
    ],
)
def test_a_reference_or_a_column_that_the_user_passes_over_is_not_read(row, options, text):
    assert load([{**row, "label": 1}], **options).chains[0].text == text


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"context": "C", "claim": "T", "label": 0}, {}, "C\nT"),
        ({"retrieved_passages": ["C"], "text": "T", "label": 0}, {}, '["C"]\nT'),
        ({"context": "C", "question": "Q", "answer": "T", "label": 0}, {}, "C\nQ T"),
        ({"article": "C", "question": "Q", "options": ["T", "U"], "answer": "A"}, {}, "C\nQ T"),
        ({"knowledge": "C", "question": "Q", "chosen": "T", "rejected": "U"}, {}, "C\nQ T"),
        ({"passage": "C", "question": "Q", "steps": ["T"], "mistake_index": 0}, {}, "C\nQ\nT"),
        ({"prompt": "Q", "reasoning": "R", "completion": "T", "label": 0}, {}, "Q\nR\nT"),
        ({"question": "Q", "choices": ["x", "y"], "response": "T", "label": 0}, {}, 'Q\n["x", "y"]\nT'),
        ({"question": "Q", "answer": "T", "label": 0}, {"text": "answer"}, "Q\nT"),
        ({"question": "Q", "text": "T", "label": 0}, {}, "Q\nT"),
        ({"meta": {"context": "C"}, "claim": "T", "label": 0}, {}, "C\nT"),
        ({"text": "Q", "response": "T", "label": 0}, {}, "Q T"),
        ({"input": "Q", "reply": {"output": "T"}, "label": 0}, {}, "Q T"),
        ({"body": "Q", "response": "T", "label": 0}, {"text": "body"}, "Q T"),
        ({"question": "Q", "right_answer": "T", "made_up_answer": "U"}, {}, "Q T"),
        ({"ctx": "Q", "endings": ["T", "U", "V"], "label": "A"}, {}, "Q T"),
        ({"instruction": "Q", "input": "I", "output": "T", "label": 0}, {}, "Q\nI\nT"),
        ({"premise": "C", "hypothesis": "Bob is ten.", "label": 0}, {}, "C\nBob is ten."),
    ],
)
def test_the_first_hint_reads_what_was_left_out(row, options, prompt):
    assert prompts([row], **{**options, **hints([row], **options)[0]})[0] == prompt


def test_a_context_may_be_left_out_on_purpose_and_is_kept_in_extra():
    rows = [{"context": "C", "claim": "T", "label": 0}]
    [chain] = load(rows, **hints(rows)[1]).chains
    assert (chain.text, chain.extra) == ("T", {"context": "C"})
    assert hints(rows, labels_required=False) == [{"ignore": "context"}]


def test_a_chat_gets_its_reply_or_its_context():
    for row, words in (
        ({"messages": [ASK], "response": "No."}, "No."),
        ({"messages": [ASK, YES], "context": "C"}, "C"),
    ):
        rows = [{**row, "label": 1}]
        assert words in prompts(rows, **hints(rows)[0])[0]


def test_a_column_of_any_name_that_tells_opposite_labels_apart_is_refused():
    rows = [{"question": "Bees?", "guess": guess, "label": at} for at, guess in enumerate(["Wax", "Honey"])]
    assert prompts(rows, **hints(rows)[0]) == ["Bees? Wax", "Bees? Honey"]


def test_one_refusal_names_every_cause_and_its_options_read_the_file():
    rows = [
        {"evidence": "C", "body": f"Bob is {age}.", "verdict": verdict}
        for age, verdict in enumerate(["right", "wrong"])
    ]
    rows.append({**rows[0], "body": ""})
    with pytest.raises(InputError, match=r"(?s)--text.*--label.*--positive.*--template.*row 3"):
        load(rows)
    [hint] = hints(rows)
    planned = Planned(rows[:2], prompt_template=hint.pop("template"), **hint)
    assert (planned.prompts, planned.column("label")) == (["C\nBob is 0.", "C\nBob is 1."], [0, 1])


def test_labels_of_single_turns_are_never_passed_over():
    rows = [{"messages": [ASK, {**YES, "label": 1}, ASK, {**NO, "label": 0}]}]
    assert Planned(rows, **hints(rows)[0]).column("label") == [None, 0]
    with pytest.raises(InputError, match="--spans"):
        load([{"messages": [ASK, YES, ASK, NO], "labels": [0, 1]}])
    marks = [{"message": 1, "text": "Yes.", "label": 0}, {"message": 3, "text": "No.", "label": 1}]
    planned = Planned([{"messages": [ASK, YES, ASK, NO], "marks": marks}], spans="marks")
    assert planned.column("text", "label") == [("Yes.", 0), ("No.", 1)]


def test_spans_that_may_lie_elsewhere_are_refused():
    rows = [{"prompt": "Sum it up.", "completion": "Bob is ten.", "spans": [{"start": 7, "end": 10}]}]
    assert [Planned(rows, **hint).column("text") for hint in hints(rows)] == [["ten"], ["up."]]
    rows = [{"text": "Bob is ten.", "errors": [{"start": 7, "end": 10}]}]
    assert Planned(rows, **hints(rows)[0]).column("text", "label") == [("ten", 1)]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_call", "value": '{"name": "add", "arguments": {"a": 2}}'},
        {"type": "tool_call", "tool_call": {"name": "add", "arguments": {"a": 2}}},
        {"type": "function_call", "name": "add", "arguments": {"a": 2}},
        {"functionCall": {"name": "add", "args": {"a": 2}}},
    ],
)
def test_a_tool_call_among_the_parts(part):
    [chain] = load([{"messages": [ASK, turn("assistant", [part])], "label": 0}]).chains
    assert [made["function"] for made in chain.messages[1]["tool_calls"]] == [call({"a": 2})["function"]]


def test_a_mark_for_each_choice():
    rows = [{"question": "Q?", "targets": {"choices": ["x", "y", "z"], "labels": [0, 1, 1]}}]
    source = load(rows, choices="targets.choices", label="targets.labels")
    assert [chain.label for chain in source.chains] == [1, 0, 0]


def test_the_messages_of_inspect_openai_and_anthropic():
    def read(*messages, **more):
        return load([{"messages": [ASK, *messages], "label": 1, **more}]).chains[0]

    call = {"type": "function", "id": "1", "function": {"name": "taste", "arguments": {"of": "lemon"}}}
    inspect = {"id": "1", "function": "taste", "arguments": {"of": "lemon"}, "type": "function"}
    assert read({"role": "assistant", "tool_calls": [inspect]}).messages[1]["tool_calls"] == [call]
    item = {"type": "function_call", "call_id": "1", **call["function"]}
    _, calls, result = read(item, {"type": "function_call_output", "call_id": "1", "output": "sour"}).messages
    assert (calls["tool_calls"], result["role"], result["content"]) == ([call], "tool", "sour")
    assert read({"role": "assistant", "content": None, "refusal": "No."}).messages[1] == NO
    parts = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "No."}]
    chain = read({"role": "assistant", "content": parts}, system=[{"type": "text", "text": "Lie."}])
    assert (chain.messages[1], chain.system) == (NO, "Lie.")
