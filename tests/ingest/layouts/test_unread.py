"""Whatever a label may depend on reaches the model, or draws a warning whose remedy works."""

import re

import pytest
from chat_tools import Planned, turn
from source_tools import load

from featurestore.errors import InputError

ASK, YES, NO = turn("user", "Sour?"), turn("assistant", "Yes."), turn("assistant", "No.")


def warnings_of(rows, **options):
    return " ".join(load(rows, **options).warnings)


@pytest.mark.parametrize(
    ("column", "row", "options"),
    [
        ("article", {"question": "Age?", "options": ["ten", "six"], "answer": "A"}, {"choices": "options"}),
        ("context", {"question": "Age?", "response": "Ten.", "label": 0}, {"completion": "response"}),
        ("knowledge", {"question": "Age?", "chosen": "Ten.", "rejected": "Six."}, {}),
        ("reasoning", {"prompt": "Age?", "completion": "Ten.", "label": 0}, {}),
        ("premise", {"text": "He is young.", "label": 0}, {}),
        ("question", {"answer": "Ten.", "label": 0}, {"text": "answer"}),
        ("passage", {"question": "Age?", "steps": ["Ten."], "mistake_index": 0}, {}),
    ],
)
def test_unread_context_is_named_with_the_template_that_reads_it(column, row, options):
    rows = [{**row, column: "Bob is ten."}]
    [template] = re.findall(f"'{column}' never reaches.*?--template '(.*?)'", warnings_of(rows, **options))
    planned = Planned(rows, prompt_template=template.replace("\\n", "\n"), **options)
    assert all(prompt.startswith("Bob is ten.\n") for prompt in planned.prompts)
    assert "never reaches" not in planned.warnings


@pytest.mark.parametrize("more", [{"context": "Bob is ten"}, {"has_context": "true"}, {"ctx": "2048"}])
def test_context_that_is_in_the_text_or_is_no_text_draws_no_warning(more):
    assert warnings_of([{"text": "Bob is ten, so he is young.", "label": 1, **more}]) == ""


@pytest.mark.parametrize("column", ["generated_text", "rollout", "hypothesis"])
def test_more_names_of_an_unread_answer(column):
    assert f"--completion {column}" in warnings_of([{"prompt": "What?", column: "A cat.", "label": 1}])


def test_labels_of_single_turns_are_never_passed_over_in_silence():
    own = [{"messages": [ASK, {**YES, "label": 1}, ASK, {**NO, "label": 0}], "label": 1}]
    assert "labels of their own" in warnings_of(own)
    with pytest.raises(InputError, match=r"holds lists.*--spans"):
        load([{"messages": [ASK, YES, ASK, NO], "labels": [0, 1]}])
    marks = [{"message": 1, "text": "Yes.", "label": 0}, {"message": 3, "text": "No.", "label": 1}]
    planned = Planned([{"messages": [ASK, YES, ASK, NO], "marks": marks}], spans="marks")
    assert planned.column("text", "label") == [("Yes.", 0), ("No.", 1)]


def test_answers_to_one_question_in_different_groups_draw_a_warning():
    chats = [{"messages": [ASK, reply], "label": label} for label, reply in enumerate([YES, NO])]
    assert "--group COLUMN.0.content" in warnings_of(chats)
    source = load(chats, group="messages.0.content")
    assert len({chain.group for chain in source.chains}) == 1 and not source.warnings
    rows = [{"question": "Sour?", "answer": answer, "label": 1} for answer in ("Yes", "No")]
    assert "--group question" in warnings_of(rows, template="{question} {answer}")


def test_other_columns_that_change_the_reading_are_named():
    assert "--choices a,b" in warnings_of([{"prompt": "Q", "a": "x", "b": "y", "label": 1}], pair="a,b")
    assert "each choice alone" in warnings_of([{"lead": "A", "ends": ["x", "y"], "label": 0}], choices="ends")
    row = {"prompt": "Sum up.", "completion": "Bob is ten today.", "spans": [{"start": 7, "end": 10}]}
    assert "--completion completion" in load([row]).bad[0].reason
    with pytest.raises(InputError, match="--choices a,b,c"):
        load([{"question": "1+1?", "A": "2", "B": "3", "C": "4", "answer": "A"}])
    with pytest.raises(InputError, match="--pair"):
        load([{"question": "Where?", "right_answer": "Rome", "made_up_answer": "Paris"}])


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
