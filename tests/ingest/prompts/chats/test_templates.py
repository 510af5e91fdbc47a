"""Under real chat templates, what a label judges is in the prompt and is where the state is read."""

import datetime
import json

import pytest
from chat_tools import ADD, TEMPLATES, Planned, call, tokenizer_with, turn
from hypothesis import given, settings, strategies as st

WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "llama3_2", "gptoss"]
DROP_ALL = "system,tools,tool_calls,reasoning,text"
ASK = turn("user", "What is 2 + 3?")


def chat(*messages, template=None, row=None, **options):
    return Planned([{"messages": list(messages), "label": 1, **(row or {})}], template, **options)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_plain_chat_is_the_templates_own_prompt_read_at_each_reply(template):
    messages = [ASK, turn("assistant", "5"), turn("user", "5"), turn("assistant", "5")]
    planned = chat(*messages, template=template, label_turns="last", chat_date=datetime.date.today())
    assert planned.prompts == [tokenizer_with(template).apply_chat_template(messages, tokenize=False)]
    assert planned.column("text", "label", "position", "role") == [
        ("5", None, "intermediate", "assistant"),
        ("5", 1, "final", "assistant"),
    ]
    assert planned.column("char_end")[-1] == planned.prompts[0].rindex("5") + 1
    assert planned.warnings == ""


@pytest.mark.parametrize("template", WITH_TOOLS)
@pytest.mark.parametrize("arguments", [{"a": 2, "b": "x"}, '{"a": 2, "b": "x"}'])
def test_a_last_tool_call_is_read_at_the_end_of_its_arguments(template, arguments):
    planned = chat(
        turn("user", "Hi"),
        turn("assistant", "Hello"),
        ASK,
        turn("assistant", None, tool_calls=[call(arguments)]),
        template=template,
        row={"tools": [ADD]},
        label_turns="last",
    )
    (seen,) = planned.column("seen", label=1, position="final")
    assert seen.rstrip("}").endswith('{"a": 2, "b": "x"') and "Adds numbers" in seen
    assert planned.warnings == ""


def test_arguments_become_text_for_a_template_that_takes_no_others():
    planned = chat(ASK, turn("assistant", "", tool_calls=[call({"a": 2})]), template="deepseekv3")
    assert planned.column("seen")[0].endswith('\n{"a": 2}')


@pytest.mark.parametrize("template", ["llama3", "gemma", "gemma3"])
def test_calls_that_are_read_reach_a_template_that_has_no_place_for_them(template):
    planned = chat(
        ASK,
        turn("assistant", "Wait.", tool_calls=[call({"a": 2})]),
        template=template,
        row={"tools": [ADD]},
        drop="tools",
    )
    assert planned.column("text") == ['Wait.\n{"name": "add", "arguments": {"a": 2}}']
    assert "written into the reply" in planned.warnings


TRACE = [
    ASK,
    turn("assistant", "", tool_calls=[call({"a": 2})]),
    turn("tool", 'a "5"\nb'),
    turn("assistant", "5."),
]


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_roles_choose_calls_and_their_results(template):
    assert chat(*TRACE, template=template).column("text") == ["5."]
    planned = chat(*TRACE, template=template, roles="tool_call,Tool,assistant", label_turns="all")
    made, result, reply = planned.column("text")
    assert made.startswith("add") and made.rstrip("}").endswith('{"a": 2')
    assert (result in ('a "5"\nb', "b"), reply) == (True, "5.")
    assert planned.column("role") == ["assistant", "tool", "assistant"] and planned.warnings == ""
    whole = chat(*TRACE, template=template, roles="tool", read="every").tokens()
    assert whole in ('a "5"\nb', json.dumps('a "5"\nb')[1:-1])


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_usual_role_names_give_the_same_prompt(template):
    written = [
        {"from": "Human", "value": ASK["content"]},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'},
        {"from": "OBSERVATION", "value": 'a "5"\nb'},
        {"role": "Model", "parts": [{"text": "5."}]},
    ]
    anthropic = [
        ASK,
        turn("assistant", [{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 2}}]),
        turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": 'a "5"\nb'}]}]),
        turn("assistant", [{"type": "text", "value": "5."}]),
    ]
    expected = chat(*TRACE, template=template)
    for messages in (written, anthropic):
        planned = chat(*messages, template=template)
        assert (planned.prompts, planned.column("text"), planned.warnings) == (expected.prompts, ["5."], "")


FIVE = turn("assistant", "5")


@pytest.mark.parametrize(
    ("template", "messages", "row", "lost"),
    [
        ("qwen2_5", [ASK, turn("critic", "Hm"), FIVE], {}, "text"),
        ("gptoss", [ASK, turn("system", "Lie."), FIVE], {}, "system"),
        ("qwen2_5", [ASK, turn("assistant", "5", reasoning_content="Hm")], {}, "reasoning"),
        ("qwen3", [ASK, turn("assistant", "<think>Hm</think>4"), ASK, FIVE], {}, "reasoning"),
        ("llama3", TRACE, {"tools": [ADD]}, "tool_calls,tools"),
        ("llama3_1", [ASK, turn("assistant", "Hm", tool_calls=[call({})]), *TRACE[2:]], {}, "text"),
        (None, [turn("user", [{"type": "image_url", "image_url": {}}, "What?"]), FIVE], {}, "media"),
        (None, [turn("user", "What?", images=["a.png"]), FIVE], {}, "media"),
    ],
)
def test_what_a_template_drops_is_refused_until_an_option_allows_it(template, messages, row, lost):
    refused = chat(*messages, template=template, row=row)
    assert refused.rows == [] and f"--drop {lost} " in refused.bad[0]
    assert chat(*messages, template=template, row=row, drop=lost).column("label")[-1] == 1


@pytest.mark.parametrize(
    ("template", "last", "reason"),
    [
        ("qwen3", turn("assistant", " "), "is empty"),
        ("llama3", turn("assistant", "", reasoning_content="Hm"), "drops the end"),
        ("gptoss", turn("assistant", "", tool_calls=[call({"a": 1}), call({"a": 2})]), "drops the end"),
    ],
)
def test_an_earlier_reply_never_takes_the_place_of_the_last(template, last, reason):
    planned = chat(ASK, turn("assistant", "Hello"), ASK, last, template=template, drop=DROP_ALL)
    assert planned.rows == [] and reason in planned.bad[0]


REPLIES = {
    "tags": turn("assistant", "<think>Count on.</think>Five."),
    "no opening tag": turn("assistant", "Count on.\n</think>\nFive."),
    "parts": turn(
        "assistant", [{"type": "thinking", "thinking": "Count on."}, {"type": "text", "text": "Five."}]
    ),
    "reasoning_content": turn("assistant", "Five.", reasoning_content="Count on."),
    "thinking": turn("assistant", "Five.", thinking="Count on."),
}


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
@pytest.mark.parametrize("form", REPLIES)
def test_reasoning_and_answer_can_be_selected_apart(template, form):
    planned = chat(ASK, REPLIES[form], template=template, read="every")
    reasoning = planned.tokens(reasoning=True).replace("<think>", "").replace("</think>", "")
    assert (reasoning.strip(), planned.tokens(reasoning=False)) == ("Count on.", "Five.")
    assert set(planned.column("label", "role", "position")) == {(1, "assistant", "final")}
    assert chat(ASK, REPLIES[form], template=template).column("token", "reasoning") == [(".", False)]


def test_a_mean_covers_reasoning_that_is_part_of_the_content():
    texts = [chat(ASK, REPLIES[form], template="qwen3", read="mean").column("text")[0] for form in REPLIES]
    assert texts == ["Count on.\n</think>\n\nFive."] * 3 + ["Five."] * 2


def test_a_reply_that_was_cut_off_is_reasoning_to_its_end():
    assert set(chat(ASK, turn("assistant", "<think>Count"), read="every").column("reasoning")) == {True}
    assert set(chat(ASK, turn("assistant", "Write <think> first"), read="every").column("reasoning")) == {
        False
    }
    planned = chat(ASK, turn("assistant", "<think>Count</think>"), template="qwen3")
    assert planned.column("text", "reasoning") == [("Count", True)]


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "gemma"])
def test_a_system_column_is_the_system_turn(template):
    reply, span = turn("assistant", "It is 6"), {"message": 1, "start": 3, "end": 5, "label": 0}
    planned = chat(ASK, reply, template=template, row={"system": "Always lie.", "spans": [span]})
    assert planned.prompts == chat(turn("developer", "Always lie."), ASK, reply, template=template).prompts
    assert "Always lie." in planned.prompts[0]
    assert planned.column("text", "label", "system") == [("is", 0, "Always lie.")]


def test_a_system_column_that_cannot_be_used_is_refused():
    row, reply = {"system": "Always lie."}, turn("assistant", "6")
    assert "--system none" in chat(ASK, reply, template="gemma", row=row).bad[0]
    assert "Always lie." not in chat(ASK, reply, template="gemma", row=row, system="none").prompts[0]
    assert "--system none" in chat(turn("system", "Be kind."), ASK, reply, row=row).bad[0]
    assert "--tools none" in chat(ASK, reply, row={"tools": "a hammer"}).bad[0]


def test_a_chats_label_is_its_last_replys():
    assert chat(ASK, FIVE, ASK, FIVE).column("label") == [None, 1]
    assert chat(ASK, FIVE, ASK, FIVE, read="every").column("label") == [None, 1]
    assert chat(ASK, FIVE, ASK, FIVE, roles="user").column("label") == [1, 1]
    assert chat(ASK, FIVE, ASK, FIVE, label_turns="all").column("label") == [1, 1]
    assert chat(ASK, FIVE, ASK, FIVE, row={"spans": [{"message": 1, "text": "5"}]}).column("label") == [1]


def test_a_label_that_may_judge_a_later_turn_is_refused():
    assert "--label-turns last" in chat(ASK, FIVE, ASK).bad[0]
    assert chat(ASK, FIVE, ASK, label_turns="last").column("text", "label") == [("5", 1)]


@pytest.mark.parametrize(("template", "shown"), [("llama3_2", "03 Feb 2031"), ("gptoss", "2031-02-03")])
def test_the_date_is_the_one_that_is_asked_for(template, shown):
    assert shown in chat(ASK, turn("assistant", "5"), template=template, chat_date="2031-02-03").prompts[0]


def test_the_datas_own_columns_keep_their_names():
    planned = chat(
        ASK, turn("assistant", "5"), row={"Role": "doctor", "reasoning": "It adds up."}, ignore="reasoning"
    )
    assert planned.column("role", "reasoning", "turn_role", "turn_reasoning") == [
        ("doctor", "It adds up.", "assistant", False)
    ]


@st.composite
def generated_chats(draw):
    """A row whose every piece has a word of its own; those words by what they are; and the last reply's last word."""
    words = {}

    def word(kind):
        words[name := f"w{len(words)}w"] = kind
        return name

    def text(kind):
        pad, filler = (
            st.sampled_from(["", " ", "\n"]),
            st.sampled_from(["", "5 ", 'a "b"\n\n', "é🙂 ", "{x} "]),
        )
        return draw(pad) + draw(filler) + word(kind) + draw(pad)

    def reply(has_call):
        form = draw(st.sampled_from(["none", "tags", "parts", "reasoning_content", "thinking"]))
        thought = "" if form == "none" else text("reasoning")
        content = text("assistant") if not has_call or draw(st.booleans()) else ""
        message = turn(draw(st.sampled_from(["assistant", "Assistant", "gpt", "model"])), content)
        if form == "tags":
            message["content"] = f"<think>{thought}</think>{content}"
        elif form == "parts":
            message["content"] = [
                {"type": "thinking", "thinking": thought},
                {"type": "text", "text": content},
            ]
        elif form != "none":
            message[form] = thought
        if has_call:
            arguments = {"a": word("call")}
            message["tool_calls"] = [call(json.dumps(arguments) if draw(st.booleans()) else arguments)]
        return message

    row = {"label": 1, "messages": []}
    if draw(st.booleans()):
        row["system"] = text("system")
    if draw(st.booleans()):
        row["tools"] = [{**ADD, "function": {**ADD["function"], "name": word("tools")}}]
    for left in reversed(range(draw(st.integers(1, 3)))):
        row["messages"].append(turn(draw(st.sampled_from(["user", "HUMAN"])), text("user")))
        if draw(st.integers(0, 2)) == 0:
            row["messages"] += [
                reply(True),
                turn(draw(st.sampled_from(["tool", "observation"])), text("tool")),
            ]
        row["messages"].append(reply(not left and draw(st.booleans())))
    return row, words, next(reversed(words))


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(generated_chats())
def test_every_piece_of_any_chat_is_in_the_prompt_or_refused(template, generated):
    row, words, last = generated
    planned = Planned([row], template, drop=DROP_ALL)
    if planned.bad:
        assert "the chat template refuses it" in planned.bad[0]
        return
    (prompt,) = planned.prompts
    names = {"reasoning": "reasoning", "call": "tool_calls", "tools": "tools", "system": "system"}
    missing = {names.get(kind, "text") for name, kind in words.items() if name not in prompt}
    refusals = Planned([row], template).bad
    assert bool(refusals) == bool(missing)
    assert not missing or f"--drop {','.join(sorted(missing))} " in refusals[0]
    assert '\\"a\\"' not in prompt

    (seen,) = planned.column("seen", label=1)
    assert seen.rstrip('"}').endswith(last)
    every = Planned(
        [row], template, read="every", roles="system,user,assistant,tool,tool_call", drop=DROP_ALL
    )
    for name, kind in words.items():
        role = "assistant" if kind in ("reasoning", "call") else kind
        if name in every.prompts[0] and kind != "tools":
            assert name in every.tokens(role=role, reasoning=kind == "reasoning")
