import csv
import json

import pyarrow.parquet as pq
import pytest
from chat_tools import ADD, call, tokenizer_with, turn
from log_tools import batch_output, batch_request
from monitor_tools import monitor_of
from store_tools import command, write_lines
from tiny_models import save_model

import analyses
import featurestore
import ingest
from featurestore.errors import FeatureStoreWarning, InputError
from ingest.layouts.logs.source import read_log, source_of
from ingest.options import GenerateOptions
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.responses import replayed
from ingest.prompts.settings import PromptSettings


def written(folder, requests, outputs):
    return write_lines(folder / "out.jsonl", outputs), write_lines(folder / "in.jsonl", requests)


def test_lines_are_joined_by_id_and_graded_by_the_requests_references(tmp_path, stored):
    quiz = "Which?\nA. Rome\nB. Oslo"
    requests = [batch_request(name, quiz, metadata={"answer": "Oslo"}) for name in ("a", "b")]
    requests += [batch_request(name, f"{name}?\nA. x\nB. y", metadata={"answer": "A"}) for name in "cde"]
    outputs = [
        batch_output("d"),
        batch_output("c", "Let me see", finish_reason="length"),
        batch_output("b", "Answer: A", "Answer: B"),
        batch_output("a", "Answer: B"),
    ]
    path, asked = written(tmp_path, requests, outputs)
    with pytest.warns(FeatureStoreWarning, match="1 of 5 requests"):
        _, rows = stored(path, requests=asked)
    outcomes = {name: row["grade_note"] or row["label"] for name, row in rows.items()}
    assert outcomes == {"a": 0, "b-0": 1, "b-1": 0, "c": "cut_off", "d": "error"}
    assert rows["a"]["prompt"] == f"<s><|user|>\n{quiz}</s>\n<|assistant|>\nAnswer: B"
    assert rows["a"]["group_id"] == rows["b-1"]["group_id"] != rows["c"]["group_id"]


def test_plain_completions_without_references_are_stored_unlabelled(tmp_path, stored):
    request = {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "2 + 2 ="}}
    output = {"custom_id": 7, "response": {"body": {"choices": [{"text": "4"}]}}}
    path, asked = written(tmp_path, [request], [output])
    row = stored(path, requests=asked)[1]["7"]
    assert (row["prompt"], row["label"], row["grade_note"]) == ("2 + 2 =4", None, "no_reference")


@pytest.mark.parametrize(
    ("requests", "outputs", "cause"),
    [
        (None, [batch_output("a", "x")], "Add --requests"),
        (None, [batch_request("a", "Q")], "Give it to --requests"),
        ([batch_output("a", "x")], [batch_output("a", "x")], "no custom_id and body"),
        ([batch_request("a", "Q")], [batch_output("b", "x")], "no request with"),
        (
            [batch_request("a", "Q"), batch_request("a", "R")],
            [batch_output("a", "x")],
            "repeats the custom_id",
        ),
        (
            [batch_request("a", [turn("user", "Q"), turn("assistant", "I")])],
            [batch_output("a", "x")],
            "ends in a",
        ),
        ([batch_request("a", "Q\nA. x\nB. y", answer=1)], [batch_output("a", "B")], "index of a choice"),
        ([{"custom_id": "a", "body": {"input": "Q"}}], [batch_output("a", "x")], "no request of"),
    ],
)
def test_refusals(tmp_path, requests, outputs, cause):
    path, asked = written(tmp_path, requests or [], outputs)
    with pytest.raises(InputError, match=cause):
        ingest.generate(path, store=tmp_path / "store", requests=asked if requests else None)


THOUGHT, CALL = {"reasoning": "Hm.", "content": "Five."}, {"content": None, "tool_calls": [call('{"a": 5}')]}
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 5}}\n</tool_call>'


@pytest.mark.parametrize(
    ("template", "reply", "finish_reason", "text"),
    [
        ("qwen3", THOUGHT, "stop", "<think>\nHm.\n</think>\n\nFive."),
        ("qwen3", THOUGHT | {"content": None}, "length", "<think>\nHm."),
        ("qwen3", THOUGHT | CALL, "tool_calls", f"<think>\nHm.\n</think>\n\n{QWEN_CALL}"),
        ("qwen3", {"content": " Five."}, "stop", " Five."),
        ("qwen2_5", CALL, "tool_calls", QWEN_CALL),
        ("llama3_1", CALL, "tool_calls", '{"name": "add", "parameters": {"a": 5}}'),
        ("deepseek_r1_distill", THOUGHT, "stop", "Hm.\n</think>\n\nFive."),
        ("gemma3", THOUGHT, "stop", "<think>\nHm.\n</think>\n\nFive."),
        ("gemma3", CALL, "tool_calls", '{"name": "add", "arguments": {"a": 5}}'),
        ("gemma3", {"content": None, "refusal": "No."}, "stop", "No."),
        (
            "gptoss",
            THOUGHT,
            "stop",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Five.",
        ),
    ],
)
def test_reasoning_and_calls_are_as_the_model_writes_them(tmp_path, template, reply, finish_reason, text):
    path, asked = written(
        tmp_path, [batch_request("a", "Q")], [batch_output("a", reply, finish_reason=finish_reason)]
    )
    options, settings = GenerateOptions(requests=asked), PromptSettings("responses", "span", chat=True)
    (chain,), tokenizer = source_of(read_log(path, options, True), options).chains, tokenizer_with(template)
    response = replayed(chain, settings, tokenizer, ChatTemplate(tokenizer, settings))
    assert response.text == tokenizer.decode(response.ids) == text


def test_the_prompt_has_the_requests_tools_turns_and_template_arguments(tmp_path, stored):
    tokenizer = tokenizer_with("qwen3")
    turns = [turn("user", "Q"), turn("assistant", "", tool_calls=[call('{"a": 5}')]), turn("tool", "5")]
    body = {"tools": [ADD], "chat_template_kwargs": {"enable_thinking": False}}
    path, asked = written(tmp_path, [batch_request("a", turns, body)], [batch_output("a", "Five.")])
    model = save_model(tmp_path / "writer", tokenizer=tokenizer, context=2048)
    prompt = tokenizer.apply_chat_template(
        turns, tools=[ADD], enable_thinking=False, add_generation_prompt=True, tokenize=False
    )
    assert stored(path, requests=asked, model=model)[1]["a"]["prompt"] == prompt + "Five."
    assert "another's text" not in str(featurestore.open(tmp_path / "store").show("out")["notes"])


NAMES = [f"={n}" for n in range(41)]


@pytest.fixture
def towns(tmp_path, stored, one_thread):
    """A stored batch whose first request failed: its output, its requests and the store."""
    requests = [batch_request(name, f"Name {n}?", answer="Paris") for n, name in enumerate(NAMES)]
    outputs = [batch_output(name, ("Paris", "Peru")[n % 2]) for n, name in enumerate(NAMES[1:])]
    path, asked = written(tmp_path, requests, [*outputs, batch_output(NAMES[0])])
    stored(path, requests=asked)
    return path, asked, featurestore.open(tmp_path / "store")


@pytest.mark.slow
def test_the_audit_says_that_one_model_reads_anothers_text(towns):
    summary = analyses.audit(towns[2], train="out:response").summary
    assert "org/writer" in summary and "another's text" in summary and "1 failed" in summary


def test_a_probe_of_a_batch_scores_it_into_a_file(tmp_path, towns):
    path, asked, store = towns
    analyses.fit_probe(store, "p", train="out:response", layer=2)
    probe = store.probes["p"]
    expected = probe.score(store.select("out:response").array().reshape(40, -1))
    readers = {
        "jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
        "parquet": lambda file: pq.read_table(file).to_pylist(),
        "csv": lambda file: list(csv.DictReader(file.read_text().splitlines())),
    }
    words = (
        "featurestore",
        "score",
        path,
        "--requests",
        asked,
        "--probe",
        "p",
        "--store",
        tmp_path / "store",
    )
    for suffix, read in readers.items():
        assert "41 rows" in command(*words, "--out", tmp_path / f"scored.{suffix}").stdout
        failed, *rows = read(tmp_path / f"scored.{suffix}")
        assert [row["id"] for row in (failed, *rows)] == [
            ("'" if suffix == "csv" else "") + name for name in NAMES
        ]
        assert not failed["score"] and list(failed) == ["id", "score", "probability", "flagged"]
        assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-3)
        assert [str(row["flagged"]) for row in rows] == [str(score > probe.threshold) for score in expected]
    assert "--replace" in command(*words, "--out", path, ok=False).stderr
    assert "not known" in command(*words, "--out", tmp_path / "scored.xls", ok=False).stderr
    assert "flags" in command(*words).stdout


def test_a_probe_of_conversations_reads_a_log_as_its_conversations(tmp_path):
    path, asked = written(tmp_path, [batch_request("a", "Q")], [batch_output("a", THOUGHT)])
    monitor, turns = monitor_of(), [turn("user", "Q"), turn("assistant", "<think>\nHm.\n</think>\n\nFive.")]
    (logged,), (plain,) = monitor.score(path, requests=asked).chains, monitor.score(turns).chains
    assert (logged.chain_id, logged.prompt, logged.score) == ("a", plain.prompt, plain.score)
