"""Every question, about whole chains."""

import numpy as np
import oracle
import pytest
from chain_stores import chain_store
from serving import served
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import add
from tuned import STREAMED, tuned

import analyses
import featurestore
from analyses.evaluation.audit import nested
from analyses.operations import audit
from featurestore.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = {"train": "chats", "bootstrap": 100, "folds": 3, "interval": "test"}
POOLS = {"mean": lambda x: x.mean(axis=0), "max": lambda x: x.max(axis=0), "last": lambda x: x[-1]}
TOKENS = {
    None: lambda x: x,
    "role = 'user'": lambda x: x[: len(x) // 2],
    "from_end <= 3": lambda x: x[-3:],
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return chain_store(tmp_path_factory.mktemp("chains"), n=60, lengths=(4, 12), shift=1.2)


@pytest.fixture
def store(planted):
    return planted[0]


@pytest.mark.parametrize(
    ("pool", "train", "test"),
    [(pool, None, None) for pool in POOLS]
    + [("last", "role = 'user'", "role = 'user'"), ("mean", "role = 'user'", "from_end <= 3")],
)
def test_pooled_states_equal_scikit_learn_on_the_chosen_tokens(planted, pool, train, test):
    store, chains = planted
    options = {"layer": 1, "pool": pool, "train_where": train, "test_where": test, **ASKED}
    found = analyses.auc(store, **options)
    assert found.folds == analyses.auc(store, layer=1, **ASKED).folds
    fitted, tested = (np.array([POOLS[pool](TOKENS[where](x)) for x in chains]) for where in (train, test))
    labels, folds, expected = np.arange(60) % 2, found.scores["fold"].to_numpy(), np.empty(60)
    for fold in range(3):
        model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-10))
        model.fit(fitted[folds != fold], labels[folds != fold])
        expected[folds == fold] = model.decision_function(tested[folds == fold])
    assert found.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert (found.level, found.n_test, found.n_train) == ("chain", 60, 60)
    assert tuned(STREAMED, store, **options).scores["score"].to_numpy() == pytest.approx(expected, abs=1e-2)


def test_a_sequence_is_in_token_order_and_positive_if_any_label_is(tmp_path):
    store, chain = featurestore.open(tmp_path, create=True), np.tile(np.arange(20), 3)
    place = np.repeat([2, 0, 1], 20)  # chains interleave, and the last token is stored first
    states = np.column_stack([np.where(place == 2, chain % 2, 7), chain / 100])
    labels = [
        None if at == 2 else int(at == 0 and number % 2) for number, at in zip(chain, place, strict=True)
    ]
    add(store, "chats", states, label=labels, chain_id=chain, group_id=chain, token_index=place)
    found = analyses.auc(store, layer=0, pool="last", **ASKED)
    assert (found.auc, found.n_test_positive, found.n_test_negative) == (1, 10, 10)


@pytest.mark.parametrize(
    "way", [{"pool": "max", "probe": "lda"}, pytest.param({"probe": "softmax"}, marks=pytest.mark.slow)]
)
def test_the_queries_agree_with_auc(store, way, monkeypatch):
    monkeypatch.setattr("analyses.probes.descent.MOST_EPOCHS", 8)
    options = ASKED | way
    one = analyses.auc(store, layer=1, **options)
    sweep, matrix = analyses.sweep(store, **options).table, analyses.matrix(store, **options).table
    assert sweep["auc"][1].as_py() == matrix["auc"][3].as_py() == one.auc > 0.75
    assert analyses.auc(store, layer="cv", layers="0,1", **options).auc == pytest.approx(one.auc, abs=0.005)
    assert analyses.ensemble(store, **options).auc > 0.7
    refit = analyses.auc(store, layer=1, **options | {"interval": "refit"})
    assert refit.auc == pytest.approx(one.auc, abs=0.005)
    assert refit.ci_low < one.ci_low
    controls = analyses.controls(store, layer=1, shuffles=19, directions=9, **options)
    shuffled = controls.controls[0]
    assert (controls.probe.auc, shuffled.p_value) == (one.auc, 0.05)
    assert shuffled.auc == pytest.approx(0.5, abs=0.1)


def test_compare_pairs_chains_whatever_tokens_each_side_reads(store):
    options = {"layer": 1, "pool": "mean", "resample": "rows", **ASKED}
    found = analyses.compare(store, versus=["probe=attention", "test_where=role = 'user'"], **options)
    second = analyses.auc(store, layer=1, probe="attention", test_where="role = 'user'", **ASKED)
    assert (found.paired, found.second.auc) == ("rows", second.auc)
    same = analyses.compare(store, versus="test_where=from_end < 99", **options)
    assert same.difference == 0 < same.ci_high == -same.ci_low < 0.1
    assert "levels_differ" in analyses.compare(store, versus="pool=none", **options).warning_codes


@pytest.mark.parametrize("way", [{"pool": "mean"}, {"aggregate": "mean"}, {"probe": "softmax"}])
@pytest.mark.slow
def test_the_audit_judges_chains(store, way, monkeypatch):
    monkeypatch.setattr(audit, "_SHUFFLES", 1)
    monkeypatch.setattr("analyses.evaluation.refit.SPLITS", 2)
    monkeypatch.setattr(nested, "_CS", (1.0,))
    monkeypatch.setattr("analyses.probes.descent.MOST_EPOCHS", 5)
    answers, real = [], audit.AuditResult
    monkeypatch.setattr(audit, "AuditResult", lambda **fields: answers.append(real(**fields)) or answers[0])
    report = analyses.study(store, "audit", train="chats", by="topic", bootstrap=100, **way)
    (found,) = answers
    assert report.to_dict()["verdict"] == "beyond_baselines"
    assert {own["layer"] for own in found.choices} == {1}
    assert (found.level, found.n_rows, sum(kind["n"] for kind in found.kinds)) == ("chain", 60, 60)
    assert sum(own["n"] for own in found.calibration) == 60
    alone = analyses.auc(store, layer=1, train="chats", **way).scores
    assert found.detectors["probe"].auc == pytest.approx(
        oracle.within_folds(alone["label"], alone["score"], alone["fold"]), abs=0.03
    )
    for other in (found.within_kinds, found.kinds_held_out):  # the kinds are all alike
        assert other.auc == pytest.approx(found.detectors["probe"].auc, abs=0.05)


@pytest.mark.slow
def test_a_server_counts_chains_against_its_limit(store):
    options = {"layer": 1, "probe": "rolling", **ASKED}
    with served(store, slice_rows=100) as client:
        assert "rows, and the limit here is 100" in client.refused(422, "/auc", layer=1, train="chats")
        assert (
            analyses.auc(featurestore.open(client.url), **options).auc == analyses.auc(store, **options).auc
        )
    with served(store, slice_rows=50) as client:
        assert "60 chains, and the limit here is 50" in client.refused(422, "/auc", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "mean", "probe": "attention"}, "each make one score of a chain"),
        ({"pool": "mean", "aggregate": "max"}, "each make one score of a chain"),
        ({"pool": "mean", "features": "tokens"}, "need states"),
        ({"probe": "attention", "C": 0.1}, "C applies only"),
        ({"pool": "mean", "group_by": "token_index"}, "lie in several groups"),
    ],
)
def test_what_cannot_be_pooled_is_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        analyses.auc(store, layer=1, **ASKED, **options)


@pytest.mark.parametrize("aggregate", ["last", "mean", "max"])
def test_where_labels_stop_does_not_reach_the_pooled_score(tmp_path, aggregate):
    """The states show only the step. Labels stop at the first error, so a wrong chain's last labelled step is early."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    chains, steps = np.divmod(np.arange(1200), 6)
    first_wrong = rng.choice([0, 1, 2, 9, 9, 9], 200)[chains]
    labels = [
        None if step > first else int(step == first) for step, first in zip(steps, first_wrong, strict=True)
    ]
    add(
        store,
        "d",
        rng.normal(size=(1200, 2)) / 9 + steps[:, None],
        label=labels,
        chain_id=chains,
        step=steps + 1,
    )
    result = analyses.controls(store, train="d", layer=0, aggregate=aggregate, shuffles=3, interval="test")
    assert (result.probe.n_test, result.probe.auc) == (200, pytest.approx(0.5, abs=0.1))
