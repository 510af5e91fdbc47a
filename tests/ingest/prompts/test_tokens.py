"""Finding the tokens to read: spans, templates, chats and every `--read`."""

import unicodedata

import pytest
from hypothesis import given, settings, strategies as st
from support import SMOL
from tiny_models import CHAT_TEMPLATE, make_tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

from ingest.layouts.chains import Chain, Span
from ingest.models.shapes import Shape
from ingest.prompts.plan import make_plan
from ingest.prompts.settings import PromptSettings

PIECES = ["12", "1", " = ", "step", " the", "  ", "\n", "é", "日本", "🙂", "👩‍🔬", "{text}", ".", "Paris"]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
words = st.sampled_from([piece for piece in PIECES if piece == piece.rstrip()])
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="module", params=["plain", "both ends", "trimmed", SMOL, "distilbert/distilgpt2"])
def any_tokenizer(request):
    tiny = {"plain": {"bos": False}, "both ends": {"eos": True}, "trimmed": {"trim_offsets": True}}
    if request.param in tiny:
        return make_tokenizer(**tiny[request.param])
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    return tokenizer


def plan_of(tokenizer, read="span", prompt=None, **chain):
    chosen = PromptSettings("spans", read, **{"chat": "messages" in chain, **(prompt or {})})
    return make_plan(
        [Chain("c", "g", **chain)], chosen, tokenizer, Shape(1, 1, 500, len(tokenizer)), "d", "m"
    )


def column(plan, name):
    assert not plan.bad
    return plan.examples[name].to_pylist()


def pieces_read(plan):
    prompt = plan.chains["prompt"][0].as_py()
    return [prompt[a:b] for a, b in zip(column(plan, "char_start"), column(plan, "char_end"), strict=True)]


def token_at(tokenizer, ids, before):
    """The oracle, which uses no offsets: a byte-level token's name has one letter for each of its bytes."""
    names, special = tokenizer.convert_ids_to_tokens(ids.tolist()), tokenizer.bos_token
    assert set("".join(names)) <= set(ByteLevel.alphabet())
    added = names[0] == special and not before.startswith(special)
    left = len(before.encode()) + added * len(special)
    return next(index for index, name in enumerate(names) if (left := left - len(name)) <= 0)


@seeded
@given(texts, texts, words, texts, st.sampled_from([None, "12 {text}\n12", "é{text}1"]))
def test_a_span_is_read_at_the_token_with_its_last_byte(any_tokenizer, before, lead, word, after, template):
    span = Span(len(before), len(before + lead + word))
    plan = plan_of(
        any_tokenizer, text=before + lead + word + after, spans=[span], prompt={"template": template}
    )
    opening = (template or "").partition("{text}")[0]
    assert pieces_read(plan) == [lead + word]
    assert column(plan, "token_index") == [
        token_at(any_tokenizer, plan.ids[0], opening + before + lead + word)
    ]


@seeded
@given(words, texts, words, texts)
def test_a_span_in_a_repeated_message_is_read_in_its_own_turn(any_tokenizer, first, middle, word, after):
    content = first + middle + word
    messages = [{"role": role, "content": content + after} for role in ("user", "assistant") * 2]
    span = Span(len(first + middle), len(content), message=1)
    if word == word.lstrip() or first.strip():
        plan = plan_of(any_tokenizer, messages=messages, spans=[span])
        opening = any_tokenizer.apply_chat_template(
            [messages[0], {"role": "assistant", "content": "§"}], tokenize=False
        )
        trims = "trim" in any_tokenizer.chat_template
        wanted = opening.partition("§")[0] + (content.lstrip() if trims else content)
        assert column(plan, "token_index") == [token_at(any_tokenizer, plan.ids[0], wanted)]


@seeded
@given(words, texts, words)
def test_every_leaves_out_no_token_of_the_text(any_tokenizer, first, middle, last):
    text = (first + middle + last).strip()
    plan = plan_of(any_tokenizer, "every", text=text)
    assert any_tokenizer.decode(plan.ids[0][column(plan, "token_index")]) == text


@pytest.mark.parametrize("word", ["café", "한국", "Việt"])
def test_a_span_may_end_in_an_accent_that_the_tokenizer_composes(word):
    tokenizer, apart = make_tokenizer(nfc=True), unicodedata.normalize("NFD", word)
    plan = plan_of(tokenizer, text=f"{apart} 12", spans=[Span(0, len(apart))])
    assert column(plan, "token_index") == [token_at(tokenizer, plan.ids[0], word)]


STEPS = {
    "text": "Solve.\n12 + 7 = 19 it is\nAnswer: 15 ",
    "spans": [Span(16, 18, 0, 1, "final"), Span(33, 35, 1, 2, "answer")],
}


@pytest.mark.parametrize(
    ("read", "pieces", "labels"),
    [
        ("span", ["19", "15"], [0, 1]),
        ("mean", ["19", "15"], [0, 1]),
        ("step-end", ["19 it is", "15"], [0, 1]),
        ("last", [" "], [1]),
        (r"regex:\d+", ["12", "7", "19", "15"], [None, None, 0, 1]),
        (r"regex:= (\d+) it", ["19"], [0]),
    ],
)
def test_each_read_rule(read, pieces, labels):
    tokenizer = make_tokenizer(eos=True)
    plan = plan_of(tokenizer, read, **STEPS, prompt={"template": "Step 0: {text}"})
    assert (pieces_read(plan), column(plan, "label")) == (pieces, labels)
    prompt = plan.chains["prompt"][0].as_py()
    assert column(plan, "token_index") == [
        token_at(tokenizer, plan.ids[0], prompt[:e]) for e in column(plan, "char_end")
    ]


def test_mean_covers_the_whole_span(tokenizer):
    plan = plan_of(tokenizer, "mean", text="Solve step by step.", spans=[Span(6, 13)])
    assert tokenizer.decode(plan.ids[0][plan.starts[0] : plan.ends[0] + 1]) == " step by"


def test_with_every_a_token_takes_its_spans_label_else_its_chains(tokenizer):
    plan = plan_of(tokenizer, "every", text="Solve step by step.", spans=[Span(11, 13, 1)], label=0)
    found = dict(zip(column(plan, "token"), column(plan, "label"), strict=True))
    assert found == {"Solve": 0, " step": 0, " by": 1, ".": 0}


CHAT = [
    {"role": "system", "content": "Solve"},
    {"role": "user", "content": " step by step\n"},
    {"role": "assistant", "content": "<think>12</think>Answer: 19"},
    {"role": "user", "content": "Is this right?"},
    {"role": "assistant", "content": "no"},
]


@pytest.mark.parametrize(
    "variant",
    [{}, {"bos": False}, {"eos": True}, {"chat_template": CHAT_TEMPLATE.replace("{{ bos_token }}", "")}],
)
def test_a_chat_has_one_bos_and_nothing_after_its_template(tokenizer, variant):
    plan = plan_of(make_tokenizer(**variant), messages=CHAT)
    assert plan.ids[0].tolist() == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert plan.ids[0].tolist().count(tokenizer.bos_token_id) == 1
    assert column(plan, "position") == ["intermediate", "final"]


@pytest.mark.parametrize(
    ("roles", "text"),
    [(None, "<think>12</think>Answer: 19no"), (["system", "user"], "Solvestep by stepIs this right?")],
)
def test_roles_choose_turns_and_template_tokens_are_left_out(tokenizer, roles, text):
    plan = plan_of(tokenizer, "every", messages=CHAT, label=1, prompt={"roles": roles})
    assert ("".join(column(plan, "token")), column(plan, "label")[-1]) == (text, 1)


def test_what_a_template_drops_is_never_read():
    forgetful = make_tokenizer(
        chat_template=CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    )
    chat = {"messages": CHAT, "prompt": {"drop": ["reasoning"]}}
    assert "".join(column(plan_of(forgetful, "every", **chat), "token")) == "Answer: 19no"
    assert pieces_read(plan_of(forgetful, **chat, spans=[Span(25, 27, message=2)])) == ["19"]
    (bad,) = plan_of(forgetful, **chat, spans=[Span(7, 9, message=2)]).bad
    assert "drops or rewrites span 7-9 of message 2" in bad.reason


def test_chat_puts_a_statement_in_a_user_turn_and_steps_in_the_reply(tokenizer):
    plan = plan_of(tokenizer, "last", text="12", prompt={"chat": True, "template": "Is {text}"})
    assert plan.chains["prompt"][0].as_py() == "<s><|user|>\nIs 12</s>\n<|assistant|>\n"
    assert column(plan, "token_index") == [len(plan.ids[0]) - 1]
    plan = plan_of(tokenizer, **STEPS, reply_start=7, prompt={"chat": True})
    assert "Solve.</s>\n<|assistant|>\n12 + 7" in plan.chains["prompt"][0].as_py()
    assert pieces_read(plan) == ["19", "15"]
    plan = plan_of(tokenizer, text="12", prompt={"chat": True, "chat_args": {"add_generation_prompt": False}})
    assert plan.chains["prompt"][0].as_py() == "<s><|user|>\n12</s>\n"


def test_input_ids_are_used_as_given(tokenizer):
    plan = plan_of(tokenizer, input_ids=[200, 201, 30, 31], spans=[Span(0, 2), Span(2, 3)])
    assert (plan.ids[0].tolist(), column(plan, "token_index")) == ([200, 201, 30, 31], [1, 2])


@pytest.mark.parametrize(
    ("chain", "reason"),
    [
        ({"text": "12   7", "spans": [Span(0, 3)]}, "on no token"),
        ({"text": "12", "read": "regex:[a-z]"}, "finds nothing"),
        ({"text": "7 " * 600}, "context of 500"),
        ({"input_ids": [9999]}, "vocabulary"),
        ({"messages": CHAT[:2]}, "--roles"),
    ],
)
def test_a_chain_that_cannot_be_read_becomes_a_bad_row(chain, reason):
    plan = plan_of(make_tokenizer(trim_offsets=True), **chain)
    assert reason in plan.bad[0].reason
    assert len(plan.examples) == 0
