"""Saved probes of every kind score as their formulas say: whole, a token at a time, and after a round trip."""

import json
import pickle

import numpy as np
import pytest
from chain_formulas import KINDS, plain_score, random_probe

from featurestore import InputError, SavedProbe

STATES = np.random.default_rng(1).normal(size=(95, 6)).astype("float32") - 2


@pytest.mark.parametrize("kind", KINDS)
def test_every_prefix_scores_as_the_formula_says_however_the_tokens_arrive(kind):
    probe = random_probe(kind, 6)
    expected = [plain_score(probe, STATES[:n]) for n in range(1, 96)]
    trace = probe.trace(STATES)
    np.testing.assert_allclose(trace.so_far, expected, atol=1e-10)
    np.testing.assert_allclose(trace.token_scores, [plain_score(probe, [x]) for x in STATES], atol=1e-10)
    assert trace.weights.sum() == pytest.approx(1)
    if probe.direction is not None and kind != "pool=max":
        assert trace.weights @ trace.token_scores == pytest.approx(trace.score)
    np.testing.assert_allclose(
        probe.score(STATES), trace.score if probe.scores_chains else trace.token_scores
    )
    for runs in (STATES, np.split(STATES, [1, 1, 38, 41, 90])):
        running = probe.running()
        np.testing.assert_allclose(np.concatenate([running.push(run) for run in runs]), expected, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_a_running_score_keeps_no_more_as_the_chain_grows(kind):
    running, sizes = random_probe(kind, 6).running(), []
    for _ in range(20):
        running.push(STATES)
        sizes.append(len(pickle.dumps({**vars(running), "aggregate": None})))
    assert sizes[-1] <= sizes[0] + 8


def test_attention_survives_logits_that_overflow():
    probe, states = random_probe("attention", 6), STATES * np.linspace(1, 3000, 95)[:, None]
    expected = [plain_score(probe, states[:n]) for n in range(1, 96)]
    np.testing.assert_allclose(probe.trace(states).so_far, expected, atol=1e-6)


@pytest.mark.parametrize("suffix", ["json", "safetensors"])
@pytest.mark.parametrize("kind", ["mlp pool=max", "attention", "multimax"])
def test_a_file_holds_the_whole_probe(tmp_path, kind, suffix):
    probe = random_probe(kind, 6, token_where="role = 'user'", live_threshold=2.5)
    probe.save(tmp_path / f"p.{suffix}")
    loaded = SavedProbe.load(tmp_path / f"p.{suffix}")
    assert loaded.summary() == probe.summary()
    assert loaded.score(STATES) == probe.score(STATES)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("attention", {"tensors": {}}),
        ("attention", {"tensors": {"query": [1.0]}}),
        ("attention", {"pool": "mean"}),
        ("rows", {"direction": None}),
        ("multimax", {"aggregate": "none"}),
        ("mlp", {"tensors": {"0.weight": [[1.0, 2.0]], "0.bias": [1.0, 2.0]}}),
    ],
)
def test_parts_that_do_not_fit_are_refused(tmp_path, kind, change):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(random_probe(kind, 6).model_dump_json()) | change))
    with pytest.raises(InputError, match="Export the probe again"):
        SavedProbe.load(tmp_path / "p.json")


@pytest.mark.parametrize("states", [STATES[:0], STATES[:, :5], STATES[None]])
def test_states_of_another_shape_are_refused(states):
    with pytest.raises(InputError, match=r"\(\w+, 6\)"):
        random_probe("softmax", 6).score(states)
