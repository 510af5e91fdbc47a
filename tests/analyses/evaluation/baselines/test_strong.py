"""Stored strong baselines in `controls`, against scikit-learn."""

import numpy as np
import pytest
import safetensors.numpy
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import add

import analyses
import featurestore
from analyses.evaluation import baselines
from analyses.evaluation.experiment import Experiment
from analyses.utils.execution import Execution
from featurestore.query import ControlsQuery
from featurestore.storage.records import JudgeRecord, MetadataRecord
from featurestore.writing.baseline_scores import Scores, add_scores

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
LABELS, RNG = np.arange(60) % 2, np.random.default_rng(0)
SIGNAL, NOISE = RNG.normal(size=60) + 1.5 * LABELS, RNG.normal(size=60)
VECTORS = {name: (RNG.normal(size=(60, 70)) + 0.3 * LABELS[:, None]).astype("float32") for name in "ab"}
QUERY = {"train": "a", "test": "b", "layer": 0, "shuffles": 1, "directions": 1, "bootstrap": 0}


def two_datasets(path, label_means="error", **columns):
    store = featurestore.open(path, create=True)
    for seed, name in enumerate("ab"):
        states, groups = (
            np.random.default_rng(seed).normal(size=(60, 4)),
            [f"{name}{row}" for row in range(60)],
        )
        add(store, name, states, label_means=label_means, label=LABELS, group_id=groups, **columns)
    return store


def score(store, names, baseline, cost=9.0, settings=None, **fields):
    for name in names:
        order = RNG.permutation(60)
        tensors = safetensors.numpy.save({"vectors": VECTORS[name][order], "index": np.argsort(order)})
        about = {"model": baseline, "weights_id": baseline, **(settings or {})}
        scores = Scores(about, cost, fields, None if fields else tensors)
        add_scores(store.snapshot(), store.snapshot().find(name, "toy"), baseline, scores)


def available(store, **options):
    return baselines.available(Experiment(store.snapshot(), ControlsQuery.of(QUERY | options), Execution()))


def aucs(store):
    return {row.control: row.auc for row in analyses.controls(store, **QUERY).controls}


def test_each_equals_a_plain_calculation_and_has_its_cost(tmp_path):
    store = two_datasets(tmp_path)
    score(store, "ab", "p_true", 20.0, p_true=-SIGNAL)
    score(store, "ab", "consistency", 300.0, agreement=NOISE, semantic_entropy=SIGNAL + NOISE / 4)
    score(store, "ab", "judge", 80.0, judge_score=SIGNAL - NOISE)
    score(store, "ab", "embedding", 30.0)
    ridge = make_pipeline(StandardScaler(), RidgeClassifier(alpha=70)).fit(VECTORS["a"], LABELS)
    plain = {
        "p_true": SIGNAL,
        "consistency": SIGNAL + NOISE / 4,
        "judge": SIGNAL - NOISE,
        "embedding": ridge.decision_function(VECTORS["b"]),
    }
    reported = aucs(store)
    assert {name: reported[name] for name in plain} == pytest.approx(
        {name: roc_auc_score(LABELS, values) for name, values in plain.items()}
    )
    costs = {name: baseline.cost for name, baseline in available(store)[0].items()}
    assert costs == {"p_true": 20, "consistency": 300, "judge": 80, "embedding": 30}


@pytest.mark.parametrize("task", ["classes", "number"])
def test_the_embedding_predicts_other_targets(tmp_path, task):
    target = np.arange(60) % 6 if task == "classes" else SIGNAL
    store = two_datasets(tmp_path, wanted=target)
    score(store, "ab", "embedding")
    result = analyses.controls(store, **QUERY, target="wanted", task=task)
    [row] = [row for row in result.controls if row.control == "embedding"]
    ridge, metric = (RidgeClassifier, accuracy_score) if task == "classes" else (Ridge, r2_score)
    predicted = (
        make_pipeline(StandardScaler(), ridge(alpha=70)).fit(VECTORS["a"], target).predict(VECTORS["b"])
    )
    assert row.value == pytest.approx(metric(target, predicted), abs=1e-4)


@pytest.mark.parametrize("means", ["error", "true"])
def test_without_training_scores_each_points_as_it_is_meant(tmp_path, means):
    store, auc = two_datasets(tmp_path, means), roc_auc_score(LABELS, SIGNAL)
    score(store, "b", "judge", judge_score=SIGNAL)
    score(store, "b", "p_true", p_true=SIGNAL)
    reported = aucs(store)
    assert (reported["judge"], reported["p_true"]) == pytest.approx(
        (auc, auc if means == "true" else 1 - auc)
    )


def test_the_datas_own_columns_count_only_under_a_telling_name(tmp_path):
    found, cautions = available(two_datasets(tmp_path, p_true=SIGNAL, agreement=SIGNAL))
    assert {name: baseline.cost for name, baseline in found.items()} == {"p_true": None}
    assert not any("consistency" in caution.message for caution in cautions)


def test_embeddings_of_two_encoders_are_not_mixed(tmp_path):
    store = two_datasets(tmp_path)
    score(store, "a", "embedding")
    for _ in range(2):
        found, cautions = available(store)
        assert not found and any("same encoder" in caution.message for caution in cautions)
        score(store, "b", "embedding", settings={"weights_id": "other"})


@pytest.mark.parametrize(
    ("labeller", "left_out"), [("judge", "judge"), ("p_true", "p_true"), ("nli", "consistency")]
)
def test_the_model_that_made_the_labels_is_no_baseline(tmp_path, labeller, left_out):
    store = two_datasets(tmp_path)
    score(store, "ab", "judge", judge_score=SIGNAL)
    score(store, "ab", "p_true", p_true=SIGNAL)
    entailment = {"entailment_model": "nli", "entailment": "nli"}
    score(store, "ab", "consistency", settings=entailment, agreement=NOISE, semantic_entropy=SIGNAL)

    def labelled(commit):
        judges = {"first": JudgeRecord(model="renamed", weights_id=labeller, rubric="?", n_rows=60)}
        for entry, record in commit.records(MetadataRecord).items():
            commit.entries[entry] = record.model_copy(update={"judges": judges})

    featurestore.storage.commits.append(store.storage, "label", labelled)
    found, cautions = available(store)
    assert set(found) == {"judge", "p_true", "consistency"} - {left_out}
    assert any(
        f"no {left_out} baseline" in c.message and "made some of the labels" in c.message for c in cautions
    )
