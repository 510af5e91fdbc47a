"""From a slice to a monitor: the choice of layer and kind, a control's threshold, and new data."""

import numpy as np
import oracle
import pytest
from scipy.stats import norm
from serving import served
from store_tools import command
from support import add

import analyses
import featurestore
from featurestore import InputError, SavedProbe

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
WIDTH, MOVED = 12, 1.5
QUICK = {"train": "train", "bootstrap": 0, "folds": 3}


def states(seed, labels, moved=0.0):
    """Three layers of noise. Layer 1 holds the label in its first column, and another source moves every column."""
    hidden = np.random.default_rng(seed).normal(size=(len(labels), 3, WIDTH)) + moved
    hidden[:, 1, 0] += 3 * np.asarray(labels)
    return hidden.astype("float32")


def rows(store, name, hidden, **meta):
    usual = {"text": [f"{name} {row}" for row in range(len(hidden))], "label": [None] * len(hidden)}
    add(store, name, hidden, **usual | meta)


LABELS = np.arange(200) % 2
TRAIN, TRAFFIC = states(0, LABELS), states(1, np.zeros(999), MOVED)


@pytest.fixture
def store(tmp_path):
    store = featurestore.open(tmp_path / "store", create=True)
    rows(store, "train", TRAIN, label=LABELS, group_id=[f"t{row}" for row in range(200)])
    rows(store, "traffic", TRAFFIC)
    return store


def test_a_control_sets_the_threshold_of_a_probe_on_all_rows(store):
    saved = analyses.fit_probe(store, "p", layer=1, control="traffic", fpr=0.02, **QUICK)
    model = oracle.fitted(TRAIN[:, 1].astype(float), LABELS)
    assert (saved.training["n_train"], saved.training["n_held_out"]) == (200, 0)
    assert saved.threshold == pytest.approx(np.sort(model.decision_function(TRAFFIC[:, 1]))[-20], abs=0.01)
    assert saved.metrics["fpr_at_threshold"]["value"] == pytest.approx(0.02, abs=0.002)

    def share_above(mean):
        return norm.sf(saved.threshold, saved.score(mean[None])[0], np.linalg.norm(saved.direction))

    assert 0.012 < share_above(np.full(WIDTH, MOVED)) < saved.fpr_bound < 0.03
    assert saved.metrics["tpr_at_threshold"]["value"] == pytest.approx(
        share_above(3 * np.eye(WIDTH)[0]), abs=0.12
    )
    assert saved.threshold_cautions() == []


def test_positives_and_rows_tied_to_training_never_set_the_threshold(store):
    loud = states(2, np.full(30, 10))
    rows(
        store,
        "mixed",
        np.concatenate([TRAFFIC, loud]),
        label=[None] * 500 + [0] * 499 + [1] * 10 + [None] * 20,
        group_id=[f"m{row}" for row in range(1009)] + [f"t{row}" for row in range(10)] + list("abcdefghij"),
        text=[f"mixed {row}" for row in range(1019)] + [f"train {row}" for row in range(10)],
    )
    clean, mixed = (
        analyses.fit_probe(store, name, layer=1, control=name, **QUICK) for name in ("traffic", "mixed")
    )
    assert mixed.threshold == pytest.approx(clean.threshold)
    counts = mixed.training["control"]
    assert (counts["n_used"], counts["n_positive"], counts["n_seen"]) == (999, 10, 20)


def test_a_controls_labels_must_mean_what_the_probes_do(store):
    for name, means, seed in (("claims", "safe", 4), ("facts", "safe", 5), ("kind", "harmless", 6)):
        rows(store, name, states(seed, LABELS), label=LABELS, label_means=means)
    options = {"train": "claims", "flip": "claims", "bootstrap": 100, "probe": "mass-mean"}
    with pytest.raises(InputError, match="on the rows to flag"):
        analyses.fit_probe(store, "p", layer=1, control="facts", **options)
    saved = analyses.fit_probe(store, "p", layer=1, control="kind", **options)
    audited = analyses.audit(store, test="train", layers="1", control="kind", **options)
    for warnings in (saved.warnings, audited.warnings):
        assert any("harmless in the control" in text for text in warnings)


def test_traffic_without_labels_has_no_meaning_to_clash_with(store):
    saved = analyses.fit_probe(store, "p", layer=1, control="traffic", flip="train", **QUICK)
    assert (saved.label_means, saved.warnings) == ("true", [])
    rows(store, "fresh", states(5, np.zeros(400), MOVED))
    assert analyses.apply_probe(store, "p", test="fresh").warnings == []


def test_a_control_that_is_too_small_says_how_many_rows_it_takes(store):
    rows(store, "copies", np.repeat(TRAFFIC[:60], 4, axis=0), group_id=np.arange(240) // 4)
    for options, words in (
        ({"control": "traffic", "control_where": "row < 98"}, "at least 99 control rows"),
        ({"control": "copies"}, "at least 396 control rows"),
        ({"control": "train"}, "200 more share a group"),
        ({"control_where": "row < 98"}, "Name that with control"),
    ):
        with pytest.raises(InputError, match=words):
            analyses.fit_probe(store, "p", layer=1, fpr=0.01, **QUICK, **options)
    assert not len(store.probes)
    saved = analyses.fit_probe(
        store, "p", layer=1, fpr=0.01, control="traffic", control_where="row < 99", **QUICK
    )
    assert saved.threshold == pytest.approx(saved.score(TRAFFIC[:99, 1]).max())


@pytest.mark.parametrize("pooling", [{"per": "chain"}, {"pool": "mean"}, {"aggregate": "max"}])
def test_a_control_of_chains_leaves_out_those_with_a_positive(store, pooling):
    rows(
        store, "steps", TRAIN, label=np.sort(LABELS) * LABELS, chain_id=[f"s{row // 2}" for row in range(200)]
    )
    labels, chains = [1, None, None] * 4 + [None] * 297, [f"c{row // 3}" for row in range(309)]
    rows(
        store,
        "chats",
        np.concatenate([states(2, np.full(12, 10)), TRAFFIC[:297]]),
        label=labels,
        chain_id=chains,
    )
    saved = analyses.fit_probe(store, "p", layer=1, control="chats", **QUICK | {"train": "steps"}, **pooling)
    scores = (TRAFFIC[:297, 1] @ saved.direction + saved.bias).reshape(99, 3)
    finished = scores.mean(axis=1) if "pool" in pooling else scores.max(axis=1)
    peaks = (scores.cumsum(axis=1) / [1, 2, 3]).max(axis=1) if "pool" in pooling else finished
    assert (saved.threshold, saved.live_threshold) == pytest.approx(
        np.sort([finished, peaks])[:, -5], abs=1e-4
    )
    assert analyses.apply_probe(store, "p", test="chats", bootstrap=0).shift.status == "none_found"


def test_the_choice_of_layer_and_kind_never_sees_the_rows_that_set_the_threshold(store):
    saved = analyses.fit_probe(store, "p", layer="cv", probe="cv", **QUICK)
    assert (saved.layer, saved.training["choice"]["layers"]) == (1, [0, 1, 2])
    again = analyses.fit_probe(store, "again", **saved.training["query"])
    assert (again.threshold, *again.direction) == pytest.approx((saved.threshold, *saved.direction), abs=1e-4)

    is_held, changed = ~oracle.fitted_rows(store, saved), TRAIN.copy()
    changed[is_held] = states(3, np.zeros(is_held.sum()))
    changed[is_held, 2, 0] += 100 * LABELS[is_held]
    rows(store, "changed", changed, label=LABELS, group_id=[f"t{row}" for row in range(200)])
    other = analyses.fit_probe(store, "q", layer="cv", probe="cv", **QUICK | {"train": "changed"})
    assert other.direction == pytest.approx(saved.direction, abs=1e-4)


def test_the_kind_is_chosen_on_its_merits(store):
    """The difference of the means is lost in noise that two columns share, and is best where noise is round."""
    rng = np.random.default_rng(0)
    tilted = TRAIN[:, 1] + 20 * rng.normal(size=(200, 1)) * (np.arange(WIDTH) < 2)
    round_noise = rng.normal(size=(200, 150)) + 0.2 * LABELS[:, None]
    kinds = []
    for name, hidden in (("tilted", tilted), ("round", round_noise)):
        rows(store, name, hidden, label=LABELS, model=name)
        saved = analyses.fit_probe(store, name, layer=0, probe="cv", C=100, pca=0, **QUICK | {"train": name})
        assert saved.metrics["auc"]["value"] > 0.8
        kinds.append(saved.training["query"]["probe"])
    assert kinds[0] != "mass-mean" and kinds[1] != "logistic"


@pytest.mark.slow
def test_the_auc_of_a_choice_among_noise_is_not_raised_by_it(store):
    aucs = []
    for seed in range(8):
        rows(
            store,
            f"n{seed}",
            np.random.default_rng(seed).normal(size=(80, 20, 4)),
            label=LABELS[:80],
            model="n",
        )
        saved = analyses.fit_probe(store, f"p{seed}", layer="cv", probe="cv", train=f"n{seed}", bootstrap=0)
        aucs.append(saved.metrics["auc"]["value"])
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.07)  # the best of 20 layers would have about 0.63


@pytest.mark.parametrize("task", ["classes", "number"])
def test_other_targets_choose_too_and_take_no_control(store, task):
    values = np.arange(200) % 3
    rows(store, "many", states(4, values), value=values)
    asked = QUICK | {"train": "many", "target": "value", "task": task, "layer": "cv", "probe": "cv"}
    saved = analyses.fit_probe(store, "p", **asked)
    assert (saved.layer, saved.threshold) == (1, None)
    assert saved.metrics[saved.metric]["value"] > 0.75
    with pytest.raises(InputError, match="set a threshold"):
        analyses.fit_probe(store, "q", control="traffic", **asked)


def test_apply_gives_the_rate_only_where_it_finds_no_shift(store):
    saved = analyses.fit_probe(store, "p", layer=1, control="traffic", **QUICK)
    labels = (np.arange(400) % 4 == 0).astype(int)
    rows(store, "fresh", states(5, np.zeros(400), MOVED))
    rows(store, "elsewhere", states(6, np.zeros(400)))
    rows(store, "attacked", states(7, labels, MOVED))
    rows(store, "labelled", states(7, labels, MOVED), label=labels)
    rows(store, "drifted", states(8, labels, MOVED), label=np.zeros(400, dtype=int))
    expected = {
        "fresh": ("none_found", []),
        "labelled": ("none_found", []),
        "traffic": ("none_found", ["control_overlaps"]),
        "elsewhere": ("outside", ["data_shifted"]),
        "drifted": ("outside", ["data_shifted"]),
        "attacked": ("higher_scores", ["scores_higher"]),
        "train": ("untested", ["trained_rows_left_out"]),
    }
    for name, (status, codes) in expected.items():
        result = analyses.apply_probe(store, "p", test=name, bootstrap=0)
        assert (result.shift.status, result.warning_codes) == (status, codes), name
        holds = status == "none_found"
        assert (result.fpr, result.fpr_bound) == ((0.05, saved.fpr_bound) if holds else (None, None))
        assert ("is 5%" in repr(result)) == holds
        assert (
            result.n_flagged
            == (saved.score(store.select(name).array(layers=[1])[:, 0]) > saved.threshold).sum()
        )


def test_a_monitor_from_the_shell_is_exported_replayed_and_served(store, tmp_path):
    def run(*words):
        return command("featurestore", *words, "--store", store.location).stdout

    flags = "--train train --layer cv --probe cv --control traffic --fpr 0.01 --bootstrap 0 --folds 3"
    printed = run("probe", "fit", "p", *flags.split())
    assert "999 rows of traffic" in printed and "among layers 0-2" in printed
    ((id, operation),) = [(row["id"], row["operation"]) for row in store.history().to_pylist()]
    saved = featurestore.open(store.location).probes["p"]
    assert (operation, store.answer(id)["result"]["saved"]["threshold"]) == ("fit", saved.threshold)
    assert analyses.replay(store, id).matches

    audited = saved.model_copy(update={"audit": [{"test": "other", "auc": 0.75, "status": "degrades"}]})
    for suffix in ("json", "safetensors"):
        audited.save(path := tmp_path / f"p.{suffix}")
        assert np.array_equal(SavedProbe.load(path).reference, saved.reference)
        assert "degrades" in run("probe", "import", path, "--name", suffix)

    local = analyses.apply_probe(store.location, "p", test="traffic")
    with served(featurestore.open(store.location)) as client:
        assert client.ok("/apply", probe="p", test="traffic").json() == local.to_dict()
        assert client.ok("/replay", id=store.history(limit=1)["id"][0].as_py()).json()["matches"]
        analyses.fit_probe(store, "p", layer=1, replace=True, **QUICK)
        assert client.ok("/apply", probe="p", test="traffic").json()["shift"]["status"] == "outside"
