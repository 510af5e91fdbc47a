"""Fitting a probe to keep, and applying it to stored rows."""

import json
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import Side
from sklearn.metrics import roc_auc_score
from store_tools import command
from support import add, planted_store, shell

import analyses
import featurestore
from featurestore import ConflictError, InputError, SavedProbe

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def store(tmp_path):
    return planted_store(tmp_path / "store")


def test_a_saved_probe_is_the_pipeline_folded_into_one_direction(store):
    saved = analyses.fit_probe(store, "p", train="intermediate", layer=3, pca=20, fpr=0.1, bootstrap=0)
    train, test, is_fitted = (
        Side(store, "intermediate", 3),
        Side(store, "facts", 3),
        oracle.fitted_rows(store, saved),
    )
    assert (is_fitted.sum(), (~is_fitted).sum()) == (saved.training["n_train"], saved.training["n_held_out"])
    assert is_fitted.mean() == pytest.approx(0.75, abs=0.03)
    assert not set(np.array(train.groups)[is_fitted]) & set(np.array(train.groups)[~is_fitted])
    model = oracle.fitted(train.states[is_fitted], train.labels[is_fitted], 20)
    expected = model.decision_function(test.states)
    assert test.states @ store.probes["p"].direction + saved.bias == pytest.approx(expected, abs=1e-3)
    along = train.states[is_fitted] @ saved.direction
    assert saved.spread == pytest.approx(along.std() / np.linalg.norm(saved.direction))

    assert (
        saved.metrics["auc"]["value"]
        == analyses.auc(store, train="intermediate", layer=3, pca=20, bootstrap=0).auc
    )
    scores, labels = model.decision_function(train.states[~is_fitted]), train.labels[~is_fitted]
    assert (scores[labels == 0] > saved.threshold).mean() == pytest.approx(0.1, abs=0.03)
    assert saved.metrics["tpr_at_threshold"]["value"] == (scores[labels == 1] > saved.threshold).mean()
    assert saved.probability(scores).mean() == pytest.approx(labels.mean(), abs=0.01)
    assert saved.threshold_cautions() == []

    applied = analyses.apply_probe(store, "p", test="facts")
    assert applied.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
    assert applied.metrics["auc"].value == pytest.approx(roc_auc_score(test.labels, expected), abs=0.002)
    assert applied.to_pandas()["auc"].tolist() == [applied.metrics["auc"].value]
    assert applied.metrics["fpr_at_threshold"].value == (expected[test.labels == 0] > saved.threshold).mean()


def test_too_few_negatives_give_a_high_threshold_or_none(store):
    saved = analyses.fit_probe(store, "p", train="final", layer=2, fpr=0.001, bootstrap=0)
    assert "2000 groups" in saved.warnings[saved.warning_codes.index("few_negatives")]
    assert saved.metrics["fpr_at_threshold"]["value"] == 0
    add(store, "tiny", np.eye(4), label=[0, 1, 0, 1], group_id=list("aabb"))
    with pytest.raises(InputError, match="too few groups with label 0"):
        analyses.fit_probe(store, "q", train="tiny", layer=0, folds=2)


def test_a_probe_with_no_signal_says_so_and_its_probability_never_falls(store):
    asked = {"train": "final", "layer": 1, "bootstrap": 100, "folds": 2}
    probes = [analyses.fit_probe(store, f"p{seed}", seed=seed, **asked) for seed in range(4)]
    assert all("not_above_chance" in saved.warning_codes for saved in probes)
    flattest = min(probes, key=lambda saved: saved.calibration[0])
    base_rate = Side(store, "final", 1).labels.mean()
    assert flattest.probability(np.array([-3.0, 3.0])) == pytest.approx(base_rate, abs=0.02)


def test_rows_without_the_probes_groups_are_refused(store):
    analyses.fit_probe(store, "p", train="final", layer=2, group_by="chain_id || even", bootstrap=0)
    with pytest.raises(InputError, match="--group-by group_id"):
        analyses.apply_probe(store, "p", test="facts")
    assert analyses.apply_probe(store, "p", test="facts", group_by="group_id").metrics["auc"].value > 0.8


def test_a_probe_of_an_earlier_release_keeps_its_fields_and_promises_no_bound():
    store = featurestore.open(Path(__file__).parents[1] / "fixtures/release-0.2.0/store")
    for name in store.probes:
        assert store.probes[name].fpr_bound > 0
        printed = command("featurestore", "probe", "show", name, "--store", store.location)
        assert "at most" not in printed.stdout
        assert "Fit it again" in printed.stderr


def test_seen_rows_stay_out_of_the_metrics_and_other_models_are_refused(store):
    analyses.fit_probe(store, "p", train="intermediate", train_where="even", layer=2, bootstrap=0)
    applied = analyses.apply_probe(store, "p", test="final")
    unseen = applied.scores.to_pandas().query("not seen")
    assert (applied.n_scored, applied.n_seen, set(unseen.chain_id.astype(int) % 2)) == (120, 60, {1})
    assert applied.metrics["auc"].value == pytest.approx(roc_auc_score(unseen.label, unseen.score))
    add(store, "elsewhere", np.ones((4, 5, 48)), model="other", label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="means nothing on other"):
        analyses.apply_probe(store, "p", test="elsewhere", model="other")
    add(store, "truths", np.ones((4, 5, 48)), label_means="true", label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="--flip truths"):
        analyses.apply_probe(store, "p", test="truths")


def test_a_probe_is_applied_with_its_own_target_and_groups_and_remembers_its_rows(store):
    asked = {"layer": 2, "target": "label = 0", "group_by": "chain_id::INT % 40", "train_where": "row < 100"}
    analyses.fit_probe(store, "p", train="chains:intermediate", bootstrap=0, **asked)
    applied = analyses.apply_probe(store, "p", test="final")
    assert applied.n_seen == 60  # 20 chains, and two more in each one's group
    assert applied.scores["label"].to_pylist() == (1 - Side(store, "final", 2).labels).tolist()
    assert applied.metrics["auc"].value > 0.8

    analyses.fit_probe(store, "q", train="chains:intermediate", layer=2, target="even", bootstrap=0)
    assert analyses.apply_probe(store, "q", test="facts").metrics == {}
    rows = store.select("chains")
    store.add("copy", rows.array(), rows.meta, model="toy")
    store.remove("chains")
    assert analyses.apply_probe(store, "q", test="copy").n_seen == 600


@pytest.mark.slow
def test_probes_from_the_shell(store, tmp_path):
    def probe(*words, run=command, **settings):
        return run("featurestore", "probe", *words, "--store", store.location, **settings)

    fitted = json.loads(probe("fit", "a", "--train", "final", "--layer", 2, "--json", run=shell).stdout)
    assert fitted == store.probes["a"].summary()
    assert "exists" in probe("fit", "a", "--train", "facts", "--layer", 2, ok=False).stderr
    other = analyses.fit_probe(store, "b", train="answer", layer=2, probe="mass-mean")
    for suffix in ("json", "safetensors"):
        probe("export", "a", "--out", tmp_path / f"a.{suffix}")
        probe("import", tmp_path / f"a.{suffix}", "--name", suffix)
        assert store.probes[suffix].direction.tolist() == store.probes["a"].direction.tolist()
        assert store.probes[suffix].summary() == {**fitted, "name": suffix}
    one = store.probes["a"].direction
    cosine = one @ other.direction / np.linalg.norm(one) / np.linalg.norm(other.direction)
    assert json.loads(probe("cosine", "--json").stdout)["a"]["b"] == pytest.approx(cosine)
    probe("rm", "json")
    assert [line.split()[0] for line in probe("ls").stdout.splitlines()[1:]] == ["a", "b", "safetensors"]
    assert "threshold" in probe("show", "b").stdout
    assert "tpr_at_threshold" in probe("apply", "a", "--test", "facts", "--plot", tmp_path / "f.png").stdout
    (tmp_path / "bad.safetensors").write_bytes(b"not one")
    with pytest.raises(InputError, match="is not a file from"):
        SavedProbe.load(tmp_path / "bad.safetensors")
    with pytest.raises(ConflictError):
        store.probes.add(other)
