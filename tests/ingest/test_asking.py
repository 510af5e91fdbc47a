"""How `ingest generate` asks and grades with no options, and how it grades again."""

import json

import pytest
from answer_tools import rows_of
from store_tools import command
from tiny_models import CHAT_TEMPLATE, make_tokenizer, save_model

import featurestore
import ingest
from ingest.layouts.chains import Question
from ingest.options import GenerateOptions
from ingest.prompts.question_defaults import Defaults, choose_defaults
from ingest.prompts.responses import ResponseText

SUMS = [{"question": f"What is {n} + 7?", "answer": f"{n} + 7 = {n + 7}\n#### {n + 7}"} for n in range(6)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With many end tokens, so that its responses end."""
    folder = tmp_path_factory.mktemp("model")
    save_model(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(300, 400)]}))
    return folder


def defaults(text="Why?", template_of_model=CHAT_TEMPLATE, **options):
    tokenizer = make_tokenizer(chat_template=template_of_model)
    return choose_defaults(GenerateOptions(**options), [Question("1", "1", text)], "Mark it.", tokenizer, {})


def test_who_is_asked_through_a_chat_template():
    assert (defaults().chat, defaults().instruction, defaults().stop) == (True, "\n\nMark it.", None)
    for other in (defaults(chat=False), defaults(template="{text}"), defaults(template_of_model=None)):
        assert not other.chat
    assert not defaults("<|user|>\nWhy?</s>\n<|assistant|>\n").chat
    for unmarked in (defaults(template="{text}"), defaults(response="r"), defaults("Put it in \\boxed{}.")):
        assert unmarked.instruction is None


def test_a_model_that_thinks_may_write_more():
    thinks = {"template_of_model": CHAT_TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}"}
    limits = [defaults(), defaults(**thinks), defaults(**thinks, chat_args={"enable_thinking": False})]
    assert [own.max_new_tokens for own in limits] == [1024, 8192, 1024]


@pytest.mark.parametrize(
    ("template", "written", "kept"),
    [
        ("Q: 1 + 1?\nA: 2\n\nQ: {text}\nA:", " 4\n\nQ: 3 + 3?", " 4"),
        (
            "Task: add\nInput: 1 + 1\nOutput:\nStep: 2\nInput: {text}\nOutput:",
            "\nStep: 4\nTask: x\nInput: 5",
            "\nStep: 4\nTask: x",
        ),
        ("### Problem:\n{text}\n### Solution:", " So\n\n4\n\n### Problem:\n", " So\n\n4"),
        ("Rome -> Italy\n{text} ->", " Peru\nOslo", " Peru"),
        ("The capital of Italy is Rome.\nThe capital of {text} is", " Lima.\nThe capital of Chile", " Lima."),
        (None, " 4\nQuestion: Why?", " 4"),
    ],
)
def test_a_base_model_stops_where_another_example_would_start(template, written, kept):
    tokenizer = make_tokenizer(bos=False)
    text = ResponseText(tokenizer, tokenizer(":").input_ids, defaults(template=template, chat=False).stop)
    assert next(filter(None, map(text.add, tokenizer(written).input_ids))).text == kept


@pytest.mark.parametrize(("prompt", "opening"), [("A:", "<think>"), ("A: <think>\n", "")])
def test_a_stop_string_does_not_fire_inside_reasoning(prompt, opening):
    tokenizer, reasoning = make_tokenizer(bos=False), f"{opening}Lodz?\nNo.</think>\n\n"
    text = ResponseText(tokenizer, tokenizer(prompt).input_ids, ["\n"])
    stopped = next(filter(None, map(text.add, tokenizer(f"{reasoning}Paris\nLodz").input_ids)))
    assert stopped.text == f"{reasoning}Paris"


def test_reasoning_is_read_at_its_end_and_is_not_graded(tiny, tmp_path):
    outputs = [
        "<think>Paris?</think>Lodz.",
        "Lodz?</think> Paris<|im_end|>",
        "<think>Paris, or",
        "<think>Paris</think>",
        "Paris",
    ]
    data = [{"question": "Where?", "answer": "Paris", "output": output} for output in outputs]
    result = ingest.generate(data, store=tmp_path, model=tiny, name="d", response="output")
    assert result.responses == {
        "right": 2,
        "wrong": 1,
        "cut_off": 1,
        "empty": 1,
        "undecided": 0,
        "no_reference": 0,
    }
    rows = rows_of(tmp_path, "d")
    assert [
        (row["label"], row["answer_text"], row["grade_note"]) for row in rows if row["position"] == "response"
    ] == [
        (1, "Lodz.", None),
        (0, "Paris", None),
        (None, "", "cut_off"),
        (None, "", "empty"),
        (0, "Paris", None),
    ]
    ends = [row for row in rows if row["position"] == "reasoning_end"]
    assert [row["chain_id"] for row in ends] == ["1", "2", "4"]
    assert all(row["prompt"][: row["char_end"]].endswith("</think>") for row in ends)
    assert len(featurestore.open(tmp_path).select("d:reasoning_end")) == 3


def test_a_dry_run_shows_the_grader_a_prompt_and_the_references(tiny, tmp_path):
    (tmp_path / "sums.json").write_text(json.dumps(SUMS))
    words = ["--dataset", tmp_path / "sums.json", "--model", tiny, "--store", tmp_path / "s", "--dry-run"]
    shown = command("ingest", "generate", *words).stdout
    assert "Grader: math" in shown and "chain 6: '12'" in shown
    assert "<|user|>\nWhat is 0 + 7?\n\n" in shown and "\\boxed{}" in shown and "####" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("made_under", [None, Defaults(chat=True)])
def test_another_grader_runs_no_model(tiny, tmp_path, monkeypatch, made_under):
    """Also where the defaults that made the responses were others than today's."""
    asked = {"store": tmp_path, "model": tiny, "name": "d"}
    with monkeypatch.context() as patch:
        if made_under:
            patch.setattr("ingest.generation.choose_defaults", lambda *_: made_under)
        ingest.generate(SUMS, **asked)
    before = rows_of(tmp_path, "d")
    for grade, label in ((lambda *_: True, 0), ("exact", 1), ("exact", 1)):
        result = ingest.generate(SUMS, **asked, grade=grade, replace=True)
        assert (result.generated, result.computed_chains) == (0, 0)
        rows = rows_of(tmp_path, "d")
        assert {row["label"] for row in rows} - {None} == {label}
        assert [row["prompt"] for row in rows] == [row["prompt"] for row in before]
    assert ingest.generate(SUMS, **asked, max_new_tokens=5, replace=True).generated == len(SUMS)
    assert all("<|user|>" in row["prompt"] for row in rows_of(tmp_path, "d"))


@pytest.mark.slow
def test_sampling_starts_from_the_models_own_settings(tmp_path):
    save_model(folder := tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 5.0}))

    def n_distinct(name, **options):
        ingest.generate(
            SUMS[:1], store=tmp_path / "s", model=folder, name=name, samples=4, max_new_tokens=4, **options
        )
        return len({row["tokens_hash"] for row in rows_of(tmp_path / "s", name)})

    assert [n_distinct("own"), n_distinct("k", top_k=1), n_distinct("p", top_p=1e-4)] == [4, 1, 1]
