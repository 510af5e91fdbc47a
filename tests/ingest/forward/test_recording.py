"""States and confidence from decoding against plain transformers, and which chains still get a pass."""

import shutil

import numpy as np
import pytest
from answer_tools import confidence_of, rows_of
from forward_tools import quick_only
from tiny_models import (
    ARCHITECTURES,
    make_model,
    make_tokenizer,
    plain_confidence,
    plain_logprobs,
    plain_pass,
    relative_error,
)

import featurestore
import ingest
from ingest.forward.extractor import Extractor
from ingest.forward.recording import Recording
from ingest.forward.sampling import Sampling

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

# What is written after each question. The last is cut off, and the stop string takes tokens back from the second.
SCRIPTS = {
    "Lodz?": "<think>It is in Poland.</think> It is not in Peru, no.</s>",
    "Peru?": " It is in Poland, yes\nQ: and",
    "Paris?": "</s>",
    "France?": " no</s>",
    "Is this step right?": " yes" * 60,
}
MOST_TOKENS = 40


@pytest.fixture
def passed(monkeypatch):
    """The chains that the extractor is given."""
    chains, run = [], Extractor.run
    monkeypatch.setattr(
        Extractor, "run", lambda self, some, *rest: chains.extend(some) or run(self, some, *rest)
    )
    return chains


def write_scripts(path, model, monkeypatch, stop="\nQ:", **options):
    """Returns each question's prompt followed by its script, as tokens, and the length of the prompt."""
    tokenizer = make_tokenizer(bos=False, chat_template=None)

    def drawer(_self, _seed, prompt):
        tokens = iter(tokenizer(SCRIPTS[tokenizer.decode(prompt)]).input_ids)
        return lambda _: next(tokens)

    monkeypatch.setattr(Sampling, "drawer", drawer)
    data = [{"question": question} for question in SCRIPTS]
    options |= {"name": "d", "grade": "none", "stop": stop, "max_new_tokens": MOST_TOKENS}
    ingest.generate(data, store=path, model=model, tokenizer=tokenizer, **options)
    pairs = (tokenizer(list(pair)).input_ids for pair in SCRIPTS.items())
    return [(prompt + script, len(prompt)) for prompt, script in pairs]


def assert_plain(path, model, texts, layers=slice(None)):
    states = featurestore.open(path).select("d").array()
    for row in rows_of(path, "d"):
        (ids, first), at = texts[int(row["chain_id"]) - 1], row["token_index"]
        assert relative_error(states[row["row"]], plain_pass(model, ids)[at, layers]) < 1e-4
        logprobs = plain_logprobs(model, ids)
        if at < first:
            ids = [*ids[:first], logprobs[at].argmax()]
        wanted = plain_confidence(logprobs, ids, range(first, max(at, first) + 1))
        np.testing.assert_allclose(confidence_of([row])[0], wanted, atol=5e-4)


@pytest.mark.parametrize("architecture", quick_only(ARCHITECTURES, "llama"))
def test_only_the_longest_response_gets_a_pass(architecture, tmp_path, monkeypatch, passed):
    model = make_model(architecture)
    texts = write_scripts(tmp_path, model, monkeypatch)
    assert [len(chain.ids) for chain in passed] == [texts[-1][1] + MOST_TOKENS]
    assert [row["position"] for row in rows_of(tmp_path, "d")].count("reasoning_end") == 1
    assert_plain(tmp_path, model, texts)


def test_a_response_that_is_cut_far_back_gets_a_pass(tmp_path, monkeypatch, passed):
    model = make_model()
    texts = write_scripts(tmp_path, model, monkeypatch, stop=" Poland, yes\nQ: and", layers=[1, 3])
    assert len(passed) == 2
    assert_plain(tmp_path, model, texts, [1, 3])


@pytest.mark.slow
def test_bfloat16_states_are_recorded(tmp_path, monkeypatch, passed):
    model = make_model().bfloat16()
    texts = write_scripts(tmp_path, model, monkeypatch)
    assert len(passed) == 1
    rows = rows_of(tmp_path, "d")
    wanted = [plain_pass(model, texts[int(row["chain_id"]) - 1][0])[row["token_index"]] for row in rows]
    assert relative_error(featurestore.open(tmp_path).select("d").array(), np.stack(wanted)) < 0.06


def test_a_sublayer_is_recorded(tmp_path, monkeypatch, passed):
    model = make_model()
    texts = write_scripts(tmp_path, model, monkeypatch, site="mlp", layers=[2])
    assert len(passed) == 1
    outputs = []
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _args, output: outputs.append(output[0]))
    for ids, _ in texts:
        plain_pass(model, ids)
    wanted = [outputs[int(row["chain_id"]) - 1][row["token_index"]] for row in rows_of(tmp_path, "d")]
    assert relative_error(featurestore.open(tmp_path).select("d").array()[:, 0], np.stack(wanted)) < 1e-4


def test_states_that_differ_from_a_pass_are_not_stored(tmp_path, monkeypatch, capsys):
    model, hear = make_model(), Recording._hear
    monkeypatch.setattr(Recording, "_hear", lambda self, at, states: hear(self, at, states * 1.01))
    assert_plain(tmp_path, model, write_scripts(tmp_path, model, monkeypatch))
    assert "differ from a plain pass" in capsys.readouterr().err


def test_with_no_room_on_disk_every_response_gets_a_pass(tmp_path, monkeypatch, passed):
    model, usage = make_model(), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert_plain(tmp_path, model, write_scripts(tmp_path, model, monkeypatch))
    assert len(passed) == len(SCRIPTS)
