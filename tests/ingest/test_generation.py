"""`ingest generate` against plain transformers, one question at a time."""

import json
import shutil

import numpy as np
import pytest
import torch
from answer_tools import confidence_of, interrupt, rows_of
from store_tools import command
from support import SMOL
from tiny_models import (
    load,
    make_model,
    make_tokenizer,
    plain_confidence,
    plain_logprobs,
    plain_pass,
    relative_error,
    save_model,
)

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError
from ingest.prompts.responses import ResponseText
from ingest.prompts.tokens import tokens_hash
from ingest.workers import jobs

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

QUESTIONS = [
    {"question": f"Is {n**3} in {'Peru' if n % 2 else 'Poland'}?", "answer": "yes"} for n in range(12)
]
TEMPLATE = "Q: Capital of France?\nA: Paris\nQ: {text}\nA:"
SAMPLED = {"temperature": 1.0, "samples": 2, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With many end tokens, so that responses differ in length."""
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, tokenizer=make_tokenizer(eos=True))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(350, 400)]}))
    return str(folder)


def generate(path, model, data=QUESTIONS, **options):
    return ingest.generate(data, store=path, model=model, **{"name": "d", **options})


def responses(path, name="d"):
    rows = [row for row in rows_of(path, name) if row["position"] == "prompt"]
    return sorted((row["prompt"], row["tokens_hash"], row["cut_off"]) for row in rows)


def assert_plain(path, model, prompts, n_tokens, ends, every=False):
    """Tokens, states and confidence. Returns the responses' tokens."""
    rows, states, found = rows_of(path, "d"), featurestore.open(path).select("d").array(), []
    for number, prompt in enumerate(prompts, 1):
        inputs = torch.tensor([prompt])
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=n_tokens,
            do_sample=False,
            eos_token_id=ends,
        )[0].tolist()
        ids, first = output[:-1] if output[-1] in ends else output, len(prompt)
        own = [row for row in rows if row["chain_id"] == str(number)]
        places = [("prompt", first - 1)]
        if len(ids) > first:
            middle = [("response_middle", at) for at in range(first + 1, len(ids) - 1) if every]
            places += [("response_start", first), *middle, ("response", len(ids) - 1)]
        assert [(row["position"], row["token_index"]) for row in own] == places
        assert own[0]["tokens_hash"] == tokens_hash(np.array(ids))
        assert own[0]["cut_off"] == (output[-1] not in ends)
        plain = plain_pass(model, ids)[[at for _, at in places]]
        assert relative_error(states[[row["row"] for row in own]], plain) < 1e-4
        logprobs = plain_logprobs(model, output)  # at `prompt`, the likeliest token is the one that came
        wanted = [plain_confidence(logprobs, output, range(first, max(at, first) + 1)) for _, at in places]
        np.testing.assert_allclose(confidence_of(own), wanted, atol=5e-4)
        found.append(ids[first:])
    return found


@pytest.mark.parametrize("chat", [False, True])
def test_tokens_states_and_confidence_are_plain_transformers(tiny, tmp_path, chat):
    generate(tmp_path, tiny, template=TEMPLATE, max_new_tokens=6, chat=chat, read="every" if chat else "span")
    model, tokenizer = load(tiny)
    texts = [TEMPLATE.format(text=row["question"]) for row in QUESTIONS]
    prompts = [tokenizer(text).input_ids[:-1] for text in texts]
    if chat:
        turns = ([{"role": "user", "content": text}] for text in texts)
        prompts = [
            tokenizer.apply_chat_template(own, add_generation_prompt=True)["input_ids"] for own in turns
        ]
    found = assert_plain(tmp_path, model, prompts, 6, model.generation_config.eos_token_id, every=chat)
    assert len(set(map(len, found))) > 1
    assert any(tokenizer(tokenizer.decode(ids), add_special_tokens=False).input_ids != ids for ids in found)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mamba", "gemma2"])
def test_a_loaded_model_of_another_kind(architecture, tmp_path):
    model, tokenizer = make_model(architecture), make_tokenizer()
    options = {"tokenizer": tokenizer, "template": TEMPLATE, "max_new_tokens": 4}
    generate(tmp_path, model, QUESTIONS[:4], **options)
    again = generate(tmp_path, model, QUESTIONS[:4], **options)
    assert (again.status, again.generated, again.computed_chains) == ("unchanged", 0, 0)
    prompts = [tokenizer(TEMPLATE.format(text=row["question"])).input_ids for row in QUESTIONS[:4]]
    assert_plain(tmp_path, model, prompts, 4, [1])


@pytest.mark.slow
def test_a_real_model_is_graded(tmp_path):
    data = [{"question": "What is the capital of Italy?", "answer": answer} for answer in ("rome", "Milan")]
    template = "Q: What is the capital of France?\nA: Paris\nQ: {text}\nA:"
    result = generate(tmp_path, SMOL, data, template=template, stop="\\n", device="cpu")
    assert result.responses == {
        "right": 1,
        "wrong": 1,
        "cut_off": 0,
        "empty": 0,
        "undecided": 0,
        "no_reference": 0,
    }
    rows = rows_of(tmp_path, "d")
    assert [row["label"] for row in rows] == [0, 0, 0, 1, 1, 1]
    assert {(row["response_text"], row["group_id"]) for row in rows} == {(" Rome", rows[0]["group_id"])}
    model, tokenizer = load(SMOL)
    prompt = tokenizer(template.format(text=data[0]["question"])).input_ids
    assert_plain(tmp_path, model, [prompt], 8, tokenizer("\n").input_ids)


@pytest.mark.parametrize(
    ("stops", "text", "kept"),
    [
        (["\n"], " Paris é", " Paris é"),
        (["ris"], " Pa", " Paris"),  # inside a token that holds some of the response
        (["Par"], " ", ""),
        (["é\nAns", "never"], " Paris ", " Paris "),  # over several tokens, two of them halves of a character
    ],
)
def test_where_a_stop_string_cuts(stops, text, kept):
    tokenizer = make_tokenizer(bos=False)
    ids = tokenizer(" Paris é\nAnswer").input_ids
    assert tokenizer.decode(ids[0]) == " Paris"
    growing = ResponseText(tokenizer, tokenizer("A:").input_ids, stops)
    response = next(filter(None, map(growing.add, ids)))
    assert (response.text, tokenizer.decode(response.ids), response.cut_off) == (text, kept, False)


@pytest.mark.slow
def test_samples_depend_on_the_seed_alone(tiny, tmp_path, monkeypatch):
    generate(tmp_path / "a", tiny, **SAMPLED)
    generate(tmp_path / "b", tiny, QUESTIONS[::-1], batch_tokens=2, **SAMPLED)
    generate(tmp_path / "c", tiny, seed=1, **SAMPLED)
    assert responses(tmp_path / "a") == responses(tmp_path / "b") != responses(tmp_path / "c")
    assert len(set(responses(tmp_path / "a"))) > 20

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "_SAVED_EVERY_SECONDS", 0)
        interrupt(patch, jobs.Checkpoints, "put", after=7)
        generate(tmp_path / "d", tiny, batch_tokens=1, **SAMPLED)
    store = featurestore.open(tmp_path / "d")
    assert store.gc() == []
    given_up = featurestore.open(shutil.copytree(tmp_path / "d", tmp_path / "e"))
    assert any("responses of 'd'" in item.reason for item in given_up.gc(unfinished=True))
    assert generate(tmp_path / "d", tiny, **SAMPLED).generated == 24 - 7
    assert responses(tmp_path / "d") == responses(tmp_path / "a")
    assert store.gc(unfinished=True) == []


@pytest.mark.slow
def test_what_is_stored_is_not_made_again(tiny, tmp_path, monkeypatch):
    first = generate(tmp_path, tiny, QUESTIONS[:8], **SAMPLED)
    with monkeypatch.context() as patch:
        patch.delattr("ingest.models.loading.load_model")
        again = generate(tmp_path, tiny, QUESTIONS[:8], **SAMPLED)
        assert (again.status, again.responses) == ("unchanged", first.responses)
        for change in ({"seed": 1}, {"grade": "none"}):
            with pytest.raises(ConflictError, match="--replace"):
                generate(tmp_path, tiny, QUESTIONS[:8], **SAMPLED, **change)
        assert featurestore.open(tmp_path).gc(unfinished=True) == []
        generate(tmp_path, tiny, QUESTIONS[:8], grade=lambda *_: True, replace=True, **SAMPLED)
        assert {row["label"] for row in rows_of(tmp_path, "d")} - {None} == {0}
        other = [{**row, "answer": "no"} for row in QUESTIONS[:8]]
        generate(tmp_path, tiny, other, replace=True, **SAMPLED)
        assert {row["reference"] for row in rows_of(tmp_path, "d")} == {"no"}
    assert generate(tmp_path, tiny, replace=True, **SAMPLED).generated == 8
    store, before = featurestore.open(tmp_path), responses(tmp_path)
    store.gc()
    for name, n_generated in (("hidden.zarr/hidden/c/0/1/0", 0), ("responses.parquet", 24)):
        next(tmp_path.glob(f"entries/*/{name}")).write_bytes(b"broken")
        result = generate(tmp_path, tiny, repair=True, **SAMPLED)
        assert (result.status, result.generated) == ("repaired", n_generated)
        assert store.verify() == [] and responses(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("grade", ["none", lambda *_: None])
def test_a_repeat_keeps_a_judges_labels(tiny, tmp_path, grade):
    def run(**options):
        status = generate(tmp_path, tiny, QUESTIONS[:2], grade=grade, max_new_tokens=2, **options).status
        return status, [row["label"] for row in rows_of(tmp_path, "d") if row["position"] == "prompt"]

    run()
    featurestore.open(tmp_path).relabel("d", {"chain_id": ["1", "2"], "label": [1, 0]})
    assert run() == ("unchanged", [1, 0])
    assert run(replace=True) == ("stored", [None, None])


def test_the_context_bounds_questions_and_responses(tmp_path):
    model, tokenizer = make_model("gpt2", context=12), make_tokenizer()
    tokenizer.chat_template = None
    data = [{"question": "It is" + " not" * n, "answer": "Lodz"} for n in (6, 30)]
    with pytest.raises(InputError, match=r"row 2: .* no room for a response"):
        generate(tmp_path, model, data, tokenizer=tokenizer)
    result = generate(tmp_path, model, data, tokenizer=tokenizer, skip_bad=True)
    assert len(result.skipped) == 1
    assert {(row["n_tokens"], row["cut_off"]) for row in rows_of(tmp_path, "d")} == {(12, True)}


GIVEN = [
    {"question": "3 + 4?", "answer": 7, "output": "It is 7\nQ: 9", "finish_reason": "length"},
    {"question": "3 + 5?", "answer": [8, 8.0], "output": "7", "finish_reason": "stop"},
    {"question": "3 + 6?", "answer": 9, "output": "9 or", "finish_reason": "length"},
    {"question": "3 + 7?", "answer": 10, "output": "", "finish_reason": "stop"},
    {"question": "3 + 8?", "answer": 11, "output": "no", "finish_reason": "stop"},
    {"question": "3 + 9?", "answer": None, "output": "12", "finish_reason": "stop"},
]


@pytest.mark.parametrize(
    ("grade", "labels", "last_notes"),
    [
        ("contains", [0, 1, None, None, 1, None], [None, "no_reference"]),
        ("exact", [1, 1, None, None, 1, None], [None, "no_reference"]),
        ("auto", [0, 1, None, None, None, None], ["undecided", "no_reference"]),
        ("none", [None] * 6, [None, None]),
    ],
)
def test_responses_made_elsewhere(tiny, tmp_path, capsys, grade, labels, last_notes):
    result = generate(tmp_path, tiny, GIVEN, response="output", grade=grade, stop="\n", chat=False)
    said = capsys.readouterr().err
    assert "1 cut off, 1 empty" in said and "'9 or'" in said
    assert (result.generated, result.responses["wrong"]) == (0, labels.count(1))
    notes = [row["grade_note"] for row in rows_of(tmp_path, "d") if row["position"] == "prompt"]
    assert notes == [None, None, "cut_off", "empty", *last_notes]
    rows = rows_of(tmp_path, "d")
    assert [row["label"] for row in rows if row["position"] == "prompt"] == labels
    model, tokenizer = load(tiny)
    ids, first = tokenizer("3 + 4? It is 7").input_ids[:-1], len(tokenizer("3 + 4?").input_ids) - 1
    assert [row["token_index"] for row in rows[:3]] == [first - 1, first, len(ids) - 1]
    logprobs = plain_logprobs(model, ids)
    assert rows[0]["logprob"] == pytest.approx(logprobs[first - 1].max(), abs=1e-4)
    assert rows[2]["logprob"] == pytest.approx(
        plain_confidence(logprobs, ids, range(first, len(ids)))[0], abs=1e-4
    )


def test_choices_chats_and_token_ids(tiny, tmp_path):
    tokenizer = make_tokenizer(bos=False)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Lodz?"}]
    spelt = [token for letter in "Poland" for token in tokenizer(letter).input_ids]
    data = [
        {
            "messages": turns,
            "choices": ["Peru", "Poland"],
            "answer": "Poland",
            "ids": [[*spelt, 1, 9], tokenizer("A").input_ids],
        }
    ]
    generate(tmp_path, tiny, data, grade="choice", response="ids")
    rows = [row for row in rows_of(tmp_path, "d") if row["position"] == "response"]
    assert [(row["label"], row["reference"], row["token"]) for row in rows] == [(0, "B", "d"), (1, "B", "A")]
    assert rows[0]["prompt"].endswith("Lodz?\nA. Peru\nB. Poland</s>\n<|assistant|>\nPoland")


@pytest.mark.slow
def test_a_probe_of_responses_scores_and_steers(tiny, tmp_path):
    data = [{**row, "response": ("yes", "It is not, no")[at % 3 > 0]} for at, row in enumerate(QUESTIONS * 2)]
    generate(tmp_path, tiny, data, response="response", template=TEMPLATE)
    store = featurestore.open(tmp_path)
    probe = analyses.fit_probe(store, name="p", train="d:response", layer=1)
    wanted = probe.score(store.select("d:response").array()[:, 1])
    np.testing.assert_allclose(
        ingest.score(data, probe="p", store=tmp_path).table["score"], wanted, atol=1e-3
    )
    text = f"{data[1]['question']}\n{data[1]['response']}"
    assert ingest.score(text, probe="p", store=tmp_path).table["score"].to_pylist() == pytest.approx(
        [wanted[1]], abs=1e-3
    )
    generate(tmp_path, tiny, name="own", **SAMPLED)
    steered = ingest.steer(store=tmp_path, probe="p", test="own:response", n=8, strengths=[1], directions=0)
    assert len(set(steered["row"].to_pylist())) == 8


def test_the_command_and_its_dry_run(tiny, tmp_path):
    (tmp_path / "quiz.json").write_text(json.dumps(dict(enumerate(QUESTIONS))))
    words = [
        "ingest",
        "generate",
        "--dataset",
        tmp_path / "quiz.json",
        "--model",
        tiny,
        "--store",
        tmp_path / "s",
    ]
    words += [
        "--template",
        r"Q: {question}\nA:",
        "--stop",
        r"\n",
        "--stop",
        ", ",
        "--n",
        3,
        "--max-new-tokens",
        3,
    ]
    assert "?\nA⟦:⟧" in command(*words, "--dry-run", "--show-prompt", "first").stdout
    assert not (tmp_path / "s").exists()
    result = json.loads(command(*words, "--json").stdout)
    assert (result["dataset"], result["generated"], result["label_means"]) == ("quiz", 3, "error")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (QUESTIONS, {"samples": 2}, "--temperature"),
        (QUESTIONS, {"response": "answer", "temperature": 1}, "nothing is generated"),
        (QUESTIONS, {"template": "Q:"}, "would be lost"),
        (QUESTIONS, {"stop": ""}, "stop"),
        ([{"question": "Why?"}], {}, "--grade none"),
        ([{"ask": "Why?", "answer": "no"}], {}, "--question"),
        ("absent.csv", {}, "no file"),
    ],
)
def test_what_is_refused(tiny, tmp_path, data, options, message):
    with pytest.raises(featurestore.FeatureStoreError, match=message):
        generate(tmp_path, tiny, data, **options)
