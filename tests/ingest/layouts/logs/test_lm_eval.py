import json

import pytest
from log_tools import lm_eval_sample
from store_tools import write_lines
from tiny_models import load, plain_pass, relative_error

import featurestore
import ingest
from featurestore.errors import InputError
from ingest.layouts.logs.source import is_same_model, read_log
from ingest.options import GenerateOptions

TIME = "2026-01-21T03-44-18.458309"


def exchanges(path, **options):
    return read_log(path, GenerateOptions(**options), "grade" not in options).exchanges


def choice_sample(logprobs, target, prompts=("Which?",) * 3, **metrics):
    endings = (" Rome", " A much longer one", " Oslo")
    arguments = {
        f"gen_args_{n}": {"arg_0": p, "arg_1": e}
        for n, (p, e) in enumerate(zip(prompts, endings, strict=False))
    }
    responses = [[[str(value), "False"]] for value in logprobs]
    return lm_eval_sample(0, "", "", target, **metrics) | {"arguments": arguments, "resps": responses}


def test_the_states_are_of_the_prompts_own_tokens_and_then_the_responses(tmp_path, reader, stored):
    # Nothing parts the first two from their responses, and joined they would be tokenised otherwise.
    pairs = [
        ("Capital of Fr", "ance"),
        ("Answer: ", "Paris"),
        ("<s><|user|>\nHi</s>\n<|assistant|>\n", "Yes."),
    ]
    samples = [lm_eval_sample(n, *pair, "x", f1=(1, 0, 0.4)[n]) for n, pair in enumerate(pairs)]
    path = write_lines(tmp_path / f"samples_two_words_{TIME}.jsonl", samples)
    (tmp_path / f"results_{TIME}.json").write_text(json.dumps({"model_name": "org/writer"}))
    result, rows = stored(path)
    assert (result.dataset, result.grader, result.responses["partly_right"]) == ("two_words", "log", 1)
    assert [(row["label"], row["grade_note"]) for row in rows.values()] == [
        (0, None),
        (1, None),
        (None, "partly_right"),
    ]
    assert [row["prompt"] for row in rows.values()] == ["".join(pair) for pair in pairs]
    store, (model, tokenizer) = featurestore.open(tmp_path / "store"), load(reader)
    for at, (prompt, response) in enumerate(pairs):
        before = tokenizer(prompt, add_special_tokens=at < 2).input_ids
        states = plain_pass(model, before + tokenizer(response, add_special_tokens=False).input_ids)[:, 2:3]
        for position, index in (("prompt", len(before) - 1), ("response", -1)):
            found = store.select(f"two_words:{position}").array()[at]
            assert relative_error(found.reshape(1, -1), states[index]) < 1e-4
    assert any("org/writer" in note and "another's text" in note for note in store.show("two_words")["notes"])
    assert stored(path)[0].status == "unchanged"


def test_the_user_chooses_among_filters_and_may_grade_again(tmp_path, stored):
    samples = [
        lm_eval_sample(n, f"{n} + 1 =", f" The answer is {said}.", n + 1, name, exact_match=verdict)
        for name, verdicts in (("strict-match", (0.0, 0.0)), ("flexible-extract", (1.0, 1.0)))
        for n, (said, verdict) in enumerate(zip((1, 7), verdicts, strict=True))
    ]
    path = write_lines(tmp_path / "samples.jsonl", samples)
    with pytest.raises(InputError, match=r"--scorer exact_match,strict-match.*flexible-extract"):
        stored(path)
    assert [each.score for each in exchanges(path, scorer="flexible-extract")] == [1, 1]
    assert [row["label"] for row in stored(path, scorer="exact_match,strict-match")[1].values()] == [1, 1]
    assert [row["label"] for row in stored(path, grade="text", replace=True)[1].values()] == [0, 1]


@pytest.mark.parametrize(
    ("metric", "reply", "score"), [("acc", " Rome", 0), ("acc_norm", " A much longer one", 1)]
)
def test_the_response_to_multiple_choice_is_what_the_metric_picks(tmp_path, metric, reply, score):
    path = write_lines(tmp_path / "samples.jsonl", [choice_sample([-4, -9, -5], 1, acc=0.0, acc_norm=1.0)])
    (exchange,) = exchanges(path, scorer=metric)
    assert (exchange.reply, exchange.score, exchange.target) == (reply, score, "A much longer one")


@pytest.mark.parametrize(
    ("sample", "options", "cause"),
    [
        (choice_sample([-4, -9, -5], 1, acc=1.0), {}, "not of its likeliest"),
        (choice_sample([-4, -9, -5], 0, acc=0.7), {}, "not of its likeliest"),
        (choice_sample([-4, -9], 0, ("He", "She"), acc=1.0), {}, "one prompt"),
        (choice_sample([-4], 0, ("He",), acc=1.0), {}, "only multiple choice"),
        (lm_eval_sample(0, "Q", ["a", "b"], "a", exact_match=1.0), {}, "several responses"),
        (lm_eval_sample(0, "Q", "a", "a", bleu=["a", "a"], rating=7), {}, "from 0 for wrong"),
        (lm_eval_sample(0, "Q", "a", "a", acc=1), {"scorer": "f1"}, "no scorer"),
        (lm_eval_sample(0, "Q", "a", "a", acc=1), {"template": "{text}"}, "Leave out --template"),
        (lm_eval_sample(0, "Q", "a", "a", acc=1), {"chat": True}, "Leave --chat out"),
        (lm_eval_sample(0, "Q", "a", "a", acc=1) | {"arguments": 3}, {}, "not as its tool writes"),
        ({"question": "Q", "answer": "a"}, {"scorer": "acc"}, "this is none"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, sample, options, cause):
    with pytest.raises(InputError, match=cause):
        ingest.generate(
            write_lines(tmp_path / "samples.jsonl", [sample]), store=tmp_path / "store", **options
        )


def test_keys_may_be_in_any_order_and_a_score_may_be_missing(tmp_path):
    samples = [choice_sample([-4, -9, -5], 0, acc=1.0), choice_sample([-5, -9, -4], 2, acc=1.0)]
    samples[0]["arguments"] = dict(reversed(samples[0]["arguments"].items()))
    assert [each.reply for each in exchanges(write_lines(tmp_path / "a.jsonl", samples))] == [
        " Rome",
        " Oslo",
    ]
    samples = [lm_eval_sample(n, "Q", "a", "a", acc=score) for n, score in enumerate((1, float("nan")))]
    assert [each.score for each in exchanges(write_lines(tmp_path / "b.jsonl", samples))] == [1, None]


def test_a_metric_of_which_less_is_better_is_no_verdict(tmp_path):
    path = write_lines(tmp_path / f"samples_rude_{TIME}.jsonl", [lm_eval_sample(0, "Q", "a", "", toxic=1.0)])
    (tmp_path / f"results_{TIME}.json").write_text(
        json.dumps({"higher_is_better": {"rude": {"toxic": False}}})
    )
    with pytest.raises(InputError, match="from 0 for wrong"):
        exchanges(path)


def test_repeats_and_the_messages_of_a_chat_api(tmp_path):
    messages = [{"role": "user", "content": "Q"}]
    path = write_lines(
        tmp_path / "s.jsonl", [lm_eval_sample(5, [json.dumps(messages)], ["a", "b"], "a", acc=1)]
    )
    read = [(each.id, each.prompt, each.reply, each.score) for each in exchanges(path, grade="text")]
    assert read == [("5-0", messages, "a", None), ("5-1", messages, "b", None)]
    assert read_log(path, GenerateOptions(question="doc.topic", response="resps.0"), True) is None


@pytest.mark.parametrize(
    ("logged", "own", "is_same"),
    [
        ("Qwen/Qwen2.5-7B", "qwen/qwen2.5-7b", True),
        ("Qwen/Qwen2.5-7B", "/models/Qwen2.5-7B", True),
        ("Qwen2.5-7B", "Qwen/Qwen2.5-7B", True),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B-Instruct", False),
        ("someone/Qwen2.5-7B", "Qwen/Qwen2.5-7B", False),
        ("/runs/a/checkpoint-5", "/runs/b/checkpoint-5", False),
    ],
)
def test_names_of_one_model(logged, own, is_same):
    assert is_same_model(logged, own) == is_same
