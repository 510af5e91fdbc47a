"""Copies, and answers to one question, stay on one side of every split. Equal tokens and preambles join nothing."""

import numpy as np
import pytest
from support import add
from tiny_models import save_model

import analyses
import featurestore
import ingest
from featurestore import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUICK = {"layer": 0, "bootstrap": 0}
RNG = np.random.default_rng(0)
STATES, LABELS = RNG.normal(size=(100, 120)), RNG.integers(0, 2, 100)
FOUR = np.tile(np.arange(100), 4)


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path / "store", create=True)


def n_groups(result):
    return len(result.scores["group_id"].unique())


@pytest.mark.parametrize("shared", ["states", "text", "question"])
def test_copies_in_different_groups_become_one_group(store, shared):
    states = STATES[FOUR] + (shared != "states") * 0.01 * np.random.default_rng(1).normal(size=(400, 120))
    column = {} if shared == "states" else {shared: [f"Row {row}" for row in FOUR]}
    add(store, "d", states, label=LABELS[FOUR], group_id=range(400), **column)
    result = analyses.auc(store, train="d", **QUICK)
    assert (n_groups(result), result.n_dropped, len(result.folds)) == (100, 0, 400)
    assert all(result.folds[str(row)] == result.folds[str(row % 100)] for row in range(400))
    assert result.auc < 0.7
    assert analyses.auc(store, train="d", split="rows", **QUICK).auc > 0.95


def test_a_dataset_that_repeats_another_is_cross_fitted_and_a_few_repeats_are_dropped(store):
    add(store, "a", STATES, label=LABELS, group_id=range(100))
    add(store, "copy", STATES, label=LABELS, group_id=range(100, 200))
    add(store, "b", np.vstack([STATES[:10], -STATES[10:]]), label=LABELS, group_id=range(200, 300))
    copied = analyses.auc(store, train="a", test="copy", **QUICK)
    assert (copied.protocol, copied.n_test) == ("cross-fit", 100)
    assert copied.auc < 0.7
    partly = analyses.auc(store, train="a", test="b", **QUICK)
    assert (partly.protocol, partly.n_dropped) == ("held-out", 10)
    probe = analyses.fit_probe(store, "p", train="a", **QUICK)
    assert [analyses.apply_probe(store, probe, test=name).n_seen for name in ("copy", "b")] == [100, 10]


def test_a_shared_prompt_row_joins_answers_and_a_shared_preamble_does_not(store):
    chains = np.arange(300) // 3
    states = np.random.default_rng(2).normal(size=(300, 8))
    states[::3], states[1::3] = 1.0, STATES[np.arange(100) // 4, :8]
    add(store, "d", states, label=chains % 2, chain_id=chains)
    result = analyses.auc(store, train="d", **QUICK)
    assert (n_groups(result), result.n_dropped) == (25, 0)


def test_states_of_a_few_tokens_join_nothing(store):
    add(store, "d", STATES[np.arange(400) % 7], label=LABELS[FOUR], group_id=range(400))
    result = analyses.auc(store, train="d", **QUICK)
    assert (n_groups(result), result.n_dropped) == (400, 0)


def test_states_that_differ_only_in_signs_or_in_order_are_no_copies(store):
    signs = 1.0 - 2 * (np.arange(512)[:, None] >> np.arange(9) & 1)
    add(store, "signs", signs, label=np.arange(512) % 2, group_id=range(512))
    assert n_groups(analyses.auc(store, train="signs", **QUICK)) == 512
    # Every chain's two rows have the same sum of bits.
    steps = np.arange(1, 101, dtype=np.int32)
    bits = np.float32(1.5).view(np.int32) + np.column_stack([steps, -steps]).reshape(200, 1) * [1000, 2000]
    chains = np.arange(200) // 2
    add(store, "sums", bits.astype(np.int32).view(np.float32), label=chains % 2, chain_id=chains)
    result = analyses.auc(store, train="sums", **QUICK)
    assert (n_groups(result), result.n_dropped) == (100, 0)


def test_one_text_in_every_group_does_not_make_them_one(store):
    texts = ["Hello" if row % 10 == 0 else f"Row {row}" for row in range(100)]
    add(store, "d", STATES, label=LABELS, group_id=np.arange(100) // 10, text=texts)
    result = analyses.auc(store, train="d", **QUICK)
    assert (n_groups(result), result.n_dropped) == (10, 10)


@pytest.mark.slow
def test_replies_to_one_question_are_joined_whatever_their_groups_and_greeting(store, tmp_path):
    model = save_model(tmp_path / "model")
    for name, questions in (("a", range(15)), ("b", range(12, 24))):
        rows = [
            {
                "prompt": f"Hi. What is {q} + 1?",
                "completion": f"{name} {q + i}",
                "label": i,
                "group": f"{name}{q}-{i}",
            }
            for q in questions
            for i in (0, 1)
        ]
        ingest.run(rows, store=store, name=name, model=model)
    assert n_groups(analyses.auc(store, train="a", **QUICK)) == 15
    assert analyses.auc(store, train="a", test="b", **QUICK).n_dropped == 6
    assert (
        analyses.apply_probe(store, analyses.fit_probe(store, "p", train="a", **QUICK), test="b").n_seen == 6
    )


def test_positions_of_different_datasets_must_be_asked_for(store):
    for name, position, sign in (("a", "final", 1), ("b", "answer", -1)):
        add(store, name, sign * STATES, label=LABELS, group_id=range(100), position=[position] * 100)
    for asked in (
        {"train": "final", "test": "answer"},
        {"train": "a:final", "test": "answer"},
        {"train": "final,answer"},
    ):
        with pytest.raises(InputError, match="b:answer"):
            analyses.auc(store, **asked, **QUICK)
    for asked in (
        {"train": "a:final", "test": "b:answer"},
        {"train": "final", "test": "answer", "dataset": "a,b"},
    ):
        assert analyses.auc(store, **asked, **QUICK).n_test == 100


def test_every_flip_is_listed(store):
    for index, (name, means) in enumerate({"a": "error", "b": "true", "c": "true"}.items()):
        add(store, name, STATES + index, label_means=means, label=LABELS, group_id=range(100))
    probe = analyses.fit_probe(store, "p", train="a", **QUICK)
    for flip in (None, "b"):
        with pytest.raises(InputError, match="--flip b,c "):
            analyses.auc(store, train="a", test="b,c", flip=flip, **QUICK)
        with pytest.raises(InputError, match="--flip b,c "):
            analyses.apply_probe(store, probe, test="b,c", flip=flip)
    assert analyses.auc(store, train="a", test="b,c", flip="b,c", **QUICK).n_test == 200
