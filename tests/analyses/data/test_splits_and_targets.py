"""Folds, leaks, label meanings and refusals: what decides whether an AUC means what it seems to."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import add
from tuned import auc

import featurestore
from analyses.api import ask
from analyses.utils.execution import Execution
from featurestore import FeatureStoreWarning, InputError, LimitError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path, create=True)


def noise(n, width=30, seed=0):
    return np.random.default_rng(seed).normal(size=(n, width))


def signal(labels, seed=0):
    return noise(len(labels), seed=seed) + 3 * np.outer(labels, np.arange(30) == 0)


@pytest.mark.slow
def test_identical_vectors_in_groups_do_not_leak(store):
    # One draw of 200 labels can be 0.15 off by chance, with scikit-learn too, so the test is on the mean of six.
    for seed in range(6):
        labels = np.repeat(np.random.default_rng(1 + seed).integers(0, 2, 200), 4)
        add(
            store,
            f"d{seed}",
            np.repeat(noise(200, 200), 4, axis=0),
            label=labels,
            group_id=np.arange(800) // 4,
        )
    aucs = [auc(store, layer=0, train=f"d{seed}").auc for seed in range(6)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.05)
    assert auc(store, layer=0, train="d0", split="rows").auc > 0.95


@pytest.mark.parametrize("pca", [0, 256])
@pytest.mark.parametrize("probe", ["logistic", "ridge", "lda", "mass-mean"])
def test_a_constant_layer_scores_a_half(planted, probe, pca):
    result = auc(planted, layer=0, train="final", test="intermediate", probe=probe, pca=pca)
    assert (result.auc, result.auc_pooled) == (0.5, 0.5)
    assert np.isfinite(result.scores["score"]).all()


def test_a_shared_direction_transfers_and_an_orthogonal_one_does_not(planted):
    aucs = {
        test: auc(planted, layer=2, train="intermediate", test=test).auc
        for test in ("final", "facts", "answer")
    }
    assert min(aucs["final"], aucs["facts"], auc(planted, layer=2, train="answer").auc) > 0.88
    assert aucs["answer"] == pytest.approx(0.5, abs=0.15)


def test_folds_are_even_and_depend_on_neither_order_filter_nor_test_slice(store, planted):
    first = auc(planted, layer=2, train="final", test="intermediate")
    assert np.bincount(list(first.folds.values())).tolist() == [24] * 5
    assert auc(planted, layer=2, train="step2", train_where="even", test="answer").folds == first.folds
    assert auc(planted, layer=2, train="final", seed=1).folds != first.folds

    rows, order = planted.select("chains"), np.random.default_rng(0).permutation(600)
    store.add("chains", rows.array()[order], rows.meta.take(order), model="toy")
    moved = auc(store, layer=2, train="final", test="intermediate")
    assert moved.folds == first.folds
    assert moved.auc == pytest.approx(first.auc, abs=1e-9)

    wider = auc(planted, layer=2, train="final", test="intermediate,facts")
    assert wider.scores["score"].to_numpy()[:360] == pytest.approx(first.scores["score"].to_numpy(), abs=1e-9)
    assert {wider.folds[f"f{group}"] for group in range(75)} == set(range(5))


def test_results_repeat_exactly_on_any_number_of_threads(planted):
    options = {"layer": 3, "train": "intermediate", "test": "final", "metrics": True, "scores": True}
    options |= {"folds": 2, "bootstrap": 100}
    one, many = (ask("auc", planted, options, execution=Execution(threads)).to_dict() for threads in (1, 4))
    assert one == many


def test_counts_and_within_folds(planted):
    result = auc(planted, layer=3, train="final", test="intermediate")
    labels = {name: planted.select(name).meta["label"].to_numpy() for name in ("final", "intermediate")}
    assert (result.n_train, result.n_per_fit, result.n_train_positive) == (120, 96, labels["final"].sum())
    assert (result.n_test, result.n_test_negative) == (360, (1 - labels["intermediate"]).sum())
    table = result.scores.to_pandas()
    assert result.auc_pooled == pytest.approx(roc_auc_score(table.label, table.score), abs=1e-12)
    each = [roc_auc_score(own.label, own.score) for _, own in table.groupby("fold")]
    assert result.auc_within_folds == pytest.approx(np.mean(each), abs=1e-12)
    assert table.fold.tolist() == [result.folds[group] for group in table.group_id]
    held = auc(planted, layer=3, train="facts", test="final", max_train=50)
    assert (held.protocol, held.folds, held.n_train, held.auc_within_folds) == ("held-out", {}, 50, held.auc)
    assert auc(planted, layer=3, train="intermediate", max_train=50).n_per_fit == 50


def test_a_shifted_test_slice_is_warned_about(store):
    labels = np.arange(400) // 2 % 2
    hidden = signal(labels) + np.outer(np.arange(400) % 2, 100 * noise(1, seed=5))
    add(store, "d", hidden, label=labels, group_id=np.arange(400) // 2, position=["final", "answer"] * 200)
    with pytest.warns(FeatureStoreWarning, match="within folds"):
        result = auc(store, layer=0, train="final", test="answer", auc_method="pooled")
    assert result.auc_within_folds > 0.9 > 0.75 > result.auc
    assert auc(store, layer=0, train="final", test="answer", center="position").auc_pooled > 0.9


def test_repeated_texts_are_dropped_and_unlabelled_rows_counted(store):
    labels = np.arange(60) % 2
    add(store, "a", signal(labels), label=labels, group_id=range(60), text=[f"t{i}" for i in range(60)])
    partly = [None] * 4 + labels[4:].tolist()
    add(
        store,
        "b",
        signal(labels, 1),
        label=partly,
        group_id=range(100, 160),
        text=[f"t{i}" for i in range(50, 110)],
    )
    result = auc(store, layer=0, train="a", test="b")
    assert (result.n_test_unlabelled, result.n_dropped, result.n_test) == (4, 6, 50)
    assert result.scores["row"].to_pylist() == list(range(10, 60))
    assert any("6 rows of b were dropped" in warning for warning in result.warnings)
    assert auc(store, layer=0, train="a", test="b", split="rows").n_dropped == 0


def test_groups_match_across_datasets_and_can_be_redefined(store):
    labels = np.arange(80) % 2
    add(store, "a", signal(labels), label=labels, group_id=np.arange(80) // 2, topic=np.arange(80) // 8)
    add(
        store,
        "b",
        signal(labels, 1),
        label=labels,
        group_id=np.arange(80) // 2,
        topic=50 + np.arange(80) // 8,
    )
    assert auc(store, layer=0, train="a", test="b").protocol == "cross-fit"
    assert auc(store, layer=0, train="a", test="b", group_by="topic").protocol == "held-out"
    assert set(auc(store, layer=0, train="a", group_by="topic % 5").folds) == set("01234")


def test_opposite_meanings_need_a_flip(store):
    labels = np.arange(80) % 2
    add(store, "errors", signal(labels), label=labels, group_id=range(80))
    add(store, "truths", signal(labels, 1), label_means="Correct", label=1 - labels, group_id=range(80, 160))
    add(store, "other", signal(labels, 2), label_means="toxic", label=labels, group_id=range(160, 240))
    question = {"layer": 0, "train": "errors", "test": "truths"}
    for flip in (None, "errors,truths"):
        with pytest.raises(InputError, match="--flip"):
            auc(store, **question, flip=flip)
    with pytest.raises(InputError, match="--flip"):
        auc(store, **question, target="(LABEL = 1)")
    for flip in ("truths", "errors"):
        result = auc(store, **question, flip=flip)
        assert result.auc > 0.9
        assert result.warnings == []
    assert "meaning of label 1 differs" in auc(store, layer=0, train="errors", test="other").warnings[0]


def test_another_target(store):
    labels, other = np.arange(80) % 2, np.arange(80) // 2 % 2
    columns = {"is long": np.where(other, "yes", "no"), "size": other * 10 + labels}
    add(store, "a", signal(other), label=labels, group_id=range(80), **columns)
    for target in ("is long", "size > 5"):
        result = auc(store, layer=0, train="a", target=target)
        assert result.scores["label"].to_pylist() == other.tolist()
        assert result.auc > 0.9
    with pytest.raises(InputError, match="must be 1/0"):
        auc(store, layer=0, train="a", target="size")


@pytest.mark.parametrize("how", ["mean", "max", "last"])
def test_aggregate_pools_each_chain(planted, how):
    question = {"layer": 3, "train": "facts", "test": "intermediate"}
    rows = auc(planted, **question).scores.to_pandas().groupby("chain_id")
    result = auc(planted, **question, aggregate=how)
    pooled = result.scores.to_pandas().set_index("chain_id").sort_index()
    assert pooled.score.to_numpy() == pytest.approx(rows.score.agg(how).to_numpy())
    assert result.auc == pytest.approx(roc_auc_score(rows.label.max(), rows.score.agg(how)))
    assert result.n_test == 120


def test_spread_over_seeds(planted):
    spread = auc(planted, layer=3, train="final", repeats=3, seed=4).spread
    aucs = [auc(planted, layer=3, train="final", seed=seed).auc for seed in (4, 5, 6)]
    assert (spread.aucs, spread.sd) == (aucs, np.std(aucs, ddof=1))
    assert spread.sd > 0


def test_a_reversed_score_is_explained(tmp_path):
    """Each state is seen twice with a little noise, in neighbouring groups and with opposite labels."""
    store, rows = featurestore.open(tmp_path, create=True), np.arange(200)
    cities = (rows + 1) // 2 % 100
    states = np.random.default_rng(0).normal(size=(100, 128))[cities] + 0.01 * noise(200, 128, seed=1)
    add(store, "d", states, label=rows % 2, group_id=rows // 2, city=cities)
    leaky = auc(store, layer=0, train="d", interval="test", bootstrap=200)
    assert leaky.auc < 0.2
    assert "opposite label" in leaky.warnings[-1]
    assert auc(store, layer=0, train="d", group_by="city").auc == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_a_leak_by_rows_is_explained(real):
    leaky = auc(real, layer=9, train="final", test="answer", split="rows")
    assert leaky.protocol == "cross-fit"
    assert "share a group with their probe's training rows" in " ".join(leaky.warnings)


@pytest.mark.slow
def test_different_tokens_and_templates_are_warned_about(real):
    warnings = " ".join(auc(real, layer=9, train="final", test="capitals").warnings)
    assert all(words in warnings for words in ("template differs", "read rule differs", "mostly at digits"))
    assert "differs" not in " ".join(auc(real, layer=9, train="final", test="answer").warnings)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"train": "finale"}, NotFoundError, "Did you mean 'final'"),
        ({"layer": 9}, NotFoundError, "holds layers 0-4"),
        ({"test_layer": 9}, NotFoundError, "holds layers 0-4"),
        ({"layer": -1}, InputError, "not a layer"),
        ({"model": "other"}, NotFoundError, "No model"),
        ({"train_where": "label = 1"}, InputError, "one class"),
        ({"test_where": "label = 0"}, InputError, "one class"),
        ({"train_where": "false"}, InputError, "No row"),
        ({"train_where": "nonsense >"}, InputError, "SQL failed"),
        ({"group_by": "row % 3"}, InputError, "too few groups"),
        ({"group_by": "NULL"}, InputError, "group_by is empty"),
        ({"train": "chains", "group_by": "step"}, InputError, "repeat a training row"),
        ({"flip": "nothing"}, NotFoundError, "No dataset"),
        ({"features": "tokens"}, NotFoundError, "ingest lens --dataset chains"),
        ({"probe": "lda", "C": 2}, InputError, "C applies only"),
        ({"probe": "svm"}, InputError, "not one of"),
        ({"C": "cv", "folds": 2}, InputError, "Raise folds"),
        ({"C": 0}, InputError, "from 1e-8"),
        ({"fold": 3}, InputError, "Did you mean 'folds'"),
        ({"bootstrap": 10**6}, InputError, "bootstrap"),
    ],
)
def test_bad_questions_are_refused(planted, options, error, words):
    with pytest.raises(error, match=words):
        auc(planted, **{"layer": 2, "train": "final", **options})


def test_other_weights_are_refused(store):
    labels = np.arange(40) % 2
    for name in "ab":
        add(store, name, signal(labels), label=labels, group_id=range(40), settings={"weights_id": name})
    with pytest.raises(InputError, match="weights_id differs"):
        auc(store, layer=0, train="a", test="b")


def test_a_slice_limit_and_cancellation(planted):
    with pytest.raises(LimitError, match="limit here is 100"):
        ask("auc", planted, {"layer": 2, "train": "final"}, execution=Execution(max_rows=100))

    def stop(done, total):
        if done >= 3:
            raise KeyboardInterrupt(total)

    with pytest.raises(KeyboardInterrupt, match="25"):
        ask("sweep", planted, {"train": "final", "bootstrap": 0}, execution=Execution(2, stop))
