"""Saving probes of whole chains, and applying them to stored ones."""

import numpy as np
import pytest
from chain_formulas import plain_score
from chain_stores import add_chains, chain_store
from sklearn.metrics import roc_auc_score
from store_tools import command
from support import planted_store
from tuned import auc

import analyses
import featurestore
from featurestore import SavedProbe
from featurestore.errors import InputError
from featurestore.query import CHAIN_PROBES

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
WAYS = [
    *({"probe": name} for name in CHAIN_PROBES),
    *(
        {"pool": "mean"},
        {"pool": "max", "probe": "mlp"},
        {"aggregate": "mean"},
        {"aggregate": "max", "probe": "mlp"},
    ),
]


def fit(store, **options):
    asked = {"train": "chats", "layer": 1, "bootstrap": 0, "folds": 3, **options}
    return analyses.fit_probe(store, "p", replace=True, **asked)


def values(metrics):
    return {name: dict(metric)["value"] for name, metric in metrics.items()}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    store, _ = chain_store(tmp_path_factory.mktemp("chains"), n=210, shift=1)
    return store, add_chains(store, "new", n=40, shift=1, seed=1)


@pytest.mark.parametrize(
    "way", [way if way in WAYS[4::2] else pytest.param(way, marks=pytest.mark.slow) for way in WAYS], ids=str
)
def test_a_saved_probe_scores_its_own_tokens_by_the_plain_formula(planted, way, tmp_path):
    (store, chains), where = planted, "role = 'assistant' AND topic < 2"
    saved = fit(store, train_where=where, fpr=0.3, **way)
    asked = auc(store, train="chats", layer=1, folds=3, train_where=where, test_where=where, **way)
    assert (saved.level, saved.per) == ("chain", "chain")
    assert saved.metrics["auc"]["value"] == pytest.approx(asked.auc, abs=0.005)
    assert saved.token_choice.columns == ["role"]
    saved.save(tmp_path / "p.safetensors")
    found = analyses.apply_probe(store, SavedProbe.load(tmp_path / "p.safetensors"), test="new", bootstrap=0)
    read, labels = [x[len(x) // 2 :] for x in chains], np.arange(40) % 2
    expected = np.array([plain_score(saved, x) for x in read])
    peaks = np.array([max(plain_score(saved, x[: end + 1]) for end in range(len(x))) for x in read])
    assert found.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-9)
    metrics = values(found.metrics)
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, expected))
    assert metrics["auc"] > 0.75
    assert metrics["live_fpr_at_threshold"] == np.mean(peaks[::2] > saved.threshold)
    assert metrics["live_tpr_at_live_threshold"] == np.mean(peaks[1::2] > saved.live_threshold)
    lengths = np.array(list(map(len, read)))
    assert len(found.by_length) == 2
    for band in found.by_length:
        own = (lengths >= band["shortest"]) & (lengths <= band["longest"])
        assert band["auc"] == pytest.approx(roc_auc_score(labels[own], expected[own]))
        assert band["fpr"] == np.mean(expected[own & (labels == 0)] > saved.threshold)
    assert analyses.apply_probe(store, saved, test="chats", test_where="topic < 2").metrics == {}


def test_a_probe_of_rows_that_flags_chains_reports_the_auc_of_chains(planted):
    store, asked = planted[0], {"train": "chats", "layer": 1, "folds": 3}
    rows, chains = auc(store, **asked).auc, analyses.auc(store, aggregate="max", **asked).auc
    by_step, by_chain = fit(store), fit(store, per="chain")
    assert (by_step.level, values(by_step.metrics)["auc"]) == ("row", pytest.approx(rows))
    assert [values(by_chain.metrics)[name] for name in ("auc", "step_auc")] == pytest.approx([chains, rows])
    assert by_step.live_threshold == by_chain.live_threshold == by_chain.threshold > by_step.threshold
    assert [by_step.threshold_for(repeated) for repeated in (False, True)] == [
        by_step.threshold,
        by_chain.threshold,
    ]
    printed = command("featurestore", "probe", "show", "p", "--store", store.location).stdout
    assert "held out, by chain" in printed
    assert "cross-validation's" in printed
    assert f"at most {by_chain.fpr_bound:.1%}" in printed
    assert "shortest" in printed
    found, labels = analyses.apply_probe(store, by_chain, test="new"), np.arange(40) % 2
    highest = [by_chain.score(x).max() for x in planted[1]]
    assert found.metrics["auc"].value == pytest.approx(roc_auc_score(labels, highest))


def test_a_threshold_from_short_chains_is_shown_to_fail_on_long_ones(tmp_path):
    store, _ = chain_store(tmp_path, n=200, lengths=(3, 6), shift=1)
    add_chains(store, "long", n=300, lengths=(2, 120), shift=1, seed=1)
    saved = fit(store, aggregate="max")
    assert "fpr_varies_with_length" not in saved.warning_codes
    found = analyses.apply_probe(store, saved, test="long", bootstrap=0)
    assert found.by_length[-1]["fpr"] > 4 * saved.fpr > found.by_length[0]["fpr"]
    assert found.warning_codes.count("fpr_varies_with_length") == 2
    assert "Chains of 2 to" in str(found)


def test_a_choice_of_tokens_is_kept_or_says_why_not(tmp_path):
    store, _ = chain_store(tmp_path, n=40, shift=1)
    last = fit(store, pool="mean", train_where="from_end <= 300")
    assert (last.token_where, last.live_threshold) == ("from_end <= 300", None)
    assert fit(store, pool="mean", train_where="topic < 2").token_where is None
    with pytest.raises(InputError, match="no live threshold"):
        last.threshold_for(repeated=True)
    with pytest.raises(InputError, match="row % 2 = 0"):
        fit(store, pool="mean", train_where="row % 2 = 0")
    own_column = fit(store, pool="mean", train_where="token_index > topic")
    assert "new text has no topic" in " ".join(own_column.warnings)
    store.add("bare", np.ones((4, 2, 8)), {"label": [0, 1, 0, 1], "group_id": list("abcd")}, model="toy")
    with pytest.raises(InputError, match="reads only the tokens where token_index > topic"):
        analyses.apply_probe(store, own_column, test="bare")


def test_a_slice_that_names_some_steps_is_a_choice_of_rows_for_a_pooled_probe(tmp_path):
    store, asked = planted_store(tmp_path, n_chains=40, width=4), {"train": "chains:intermediate", "layer": 2}
    assert fit(store, train_where="step < 3", **asked).token_where is None
    saved = fit(store, pool="max", train_where="step > 1 AND even", **asked)
    assert saved.token_choice.columns == ["position", "step"]
    states = store.select("chains", layers=[2]).array().reshape(40, 5, 4)
    scores = analyses.apply_probe(store, saved, test="chains").scores.to_pydict()
    assert scores["score"] == pytest.approx(
        [plain_score(saved, states[int(c), 1:3]) for c in scores["chain_id"]]
    )


def test_the_auc_of_steps_counts_only_labelled_ones(tmp_path):
    store, rows = featurestore.open(tmp_path, create=True), np.arange(240)
    labels = (rows % 8 == 1).astype(int)
    states = np.random.default_rng(0).normal(size=(240, 2, 4)) + np.isin(rows % 8, [1, 2, 3])[:, None, None]
    after_error = np.isin(rows % 8, [2, 3])
    meta = {
        "label": np.where(after_error, None, labels).tolist(),
        "chain_id": rows // 4,
        "step": rows % 4 + 1,
    }
    store.add("chats", states, meta, model="toy")
    of_steps = auc(store, train="chats", layer=1, folds=3).auc
    assert fit(store, per="chain").metrics["step_auc"]["value"] == pytest.approx(of_steps)
