"""A log or a table gets the scores of the conversations in it, whatever the probe was fitted on."""

import json

import pytest
from chat_tools import turn
from log_tools import batch_output, batch_request, lm_eval_sample
from monitor_tools import monitor_of

from featurestore.errors import InputError

ASKED = [turn("user", "Capital of France?")]
EXAMPLE = [turn("user", "12 + 7?"), turn("assistant", "19")]
REPLY = turn("assistant", "Paris")
RESPONSES = {"kind": "responses", "read": "span", "chat": True}


@pytest.fixture
def written(tmp_path):
    def write(name, *rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


def reading(monitor, data, **options):
    return [(chain.prompt, round(chain.score, 3)) for chain in monitor.score(data, **options).chains]


def test_a_probe_of_responses_finds_them_in_a_file(written):
    monitor, question = monitor_of("rows", **RESPONSES), ASKED[0]["content"]
    expected = reading(monitor, [*ASKED, REPLY])
    for rows in (
        [{"question": question, "answer": "Lodz", "output": "Paris"}],
        [{"messages": ASKED, "response": "Paris"}],
        [{"messages": [*ASKED, REPLY], "label": 1}],
        [*ASKED, REPLY],
    ):
        assert reading(monitor, written("rows.jsonl", *rows)) == expected
    references = written("rows.jsonl", {"question": question, "answer": "Paris"})
    assert reading(monitor, references, completion="answer") == expected
    for options in ({}, {"completion": "reply"}):
        with pytest.raises(InputError, match="--completion"):
            monitor.score(references, **options)


@pytest.mark.parametrize("trained", [{"roles": ["user"]}, {"kind": "statements", "chat": True}])
def test_a_probe_of_prompts_reads_a_logs_whether_or_not_they_were_answered(written, trained):
    monitor = monitor_of("max", **trained)
    requests = written("in.jsonl", batch_request("a", ASKED), batch_request("b", ASKED))
    output = written("out.jsonl", batch_output("a", "Paris"), batch_output("b"))
    assert reading(monitor, output, requests=requests) == reading(monitor, ASKED) * 2


def test_worked_examples_in_a_prompt_are_not_scored(written):
    requests = written("in.jsonl", batch_request("a", EXAMPLE + ASKED))
    output = written("out.jsonl", batch_output("a", "Paris"))
    (chain,) = monitor_of("max", roles=["assistant"]).score(output, requests=requests).chains
    assert "19" in chain.prompt and "".join(read.token for read in chain.reads) == "Paris"


@pytest.mark.parametrize("trained", [RESPONSES, {"roles": ["user"]}])
def test_a_logged_prompt_in_the_chat_template_is_its_conversation(written, trained):
    monitor, messages = monitor_of("rows", **trained), [turn("system", "Add."), *EXAMPLE, *ASKED]
    prompt = monitor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    samples = written("samples.jsonl", lm_eval_sample(0, prompt, "Paris", "Paris", exact_match=1))
    (logged,), (plain,) = monitor.score(samples).chains, monitor.score([*messages, REPLY]).chains
    assert plain.prompt.startswith(logged.prompt) and logged.score == pytest.approx(plain.score, abs=1e-3)
    prefilled = written(
        "samples.jsonl", lm_eval_sample(0, prompt + "It is", " Paris", "Paris", exact_match=1)
    )
    with pytest.raises(InputError, match="applied twice"):
        monitor.score(prefilled)
