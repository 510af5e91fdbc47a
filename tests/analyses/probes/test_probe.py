"""Equal states tie, and no others do. A classifier's results repeat."""

import numpy as np
import oracle
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from support import add
from tuned import STREAMED, auc, tuned

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

LABELS = np.arange(600) % 2


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path, create=True)


def states(seed, width=37):
    return np.random.default_rng(seed).normal(size=(600, width)) + LABELS[:, None] / 8


def train_and_test(store, train, test, **columns):
    add(store, "train", train, label=LABELS, group_id=range(1000, 1600))
    add(store, "test", test, **{"label": LABELS, "group_id": range(600), **columns})
    return {"layer": 0, "train": "train", "test": "test"}


@pytest.mark.parametrize("probe", ["logistic", "mass-mean"])
@pytest.mark.parametrize("change", ["one extreme row", "a far offset", "a tiny scale", "a huge scale"])
def test_different_states_do_not_tie(store, probe, change):
    train, test = states(0), states(1)
    scale = {"a tiny scale": 1e-12, "a huge scale": 1e12}.get(change, 1)
    test[0] *= 1e14 if change == "one extreme row" else 1
    test[:, 0] = 1e11 if change == "a far offset" else test[:, 0]
    question = train_and_test(store, train * scale, test * scale)
    saved = analyses.fit_probe(store, "p", train="train", layer=0, probe=probe, bootstrap=0)
    expected = roc_auc_score(LABELS, store.select("test").array(layer=0) @ saved.direction)
    assert expected > 0.6
    assert len(auc(store, **question, probe=probe).scores["score"].unique()) > 590
    assert analyses.apply_probe(store, "p", test="test").metrics["auc"].value == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("probe", ["logistic", "lda", "mass-mean", SVC(), oracle.logistic()])
@pytest.mark.parametrize(("width", "offset"), [(37, 0), (203, 1e6)])
def test_equal_states_tie_wherever_they_lie(store, probe, width, offset):
    kinds = np.random.default_rng(0).integers(0, 7, 600)
    question = train_and_test(store, states(0, width) + offset, states(1, width)[kinds] + offset)
    for result in (
        auc(store, **question, probe=probe),
        tuned(STREAMED, store, **question, probe=probe),
    ):
        assert len(result.scores["score"].unique()) == 7


def test_chains_of_the_same_states_have_the_same_mean(store):
    rng = np.random.default_rng(0)
    kinds = [rng.permutation(5) for _ in range(60)] + [[6] * size for size in range(1, 25)]
    ids = np.repeat(np.arange(84), [len(own) for own in kinds])
    test = states(1)[np.concatenate(kinds)]
    question = train_and_test(store, states(0), test, label=ids % 2, group_id=ids, chain_id=ids)
    assert len(auc(store, **question, aggregate="mean").scores["score"].unique()) == 2


@pytest.mark.parametrize("probe", ["logistic", "ridge", "lda", "mass-mean"])
def test_classes_of_the_same_states_give_no_direction(store, probe):
    half = states(0)[:300]
    train = np.empty((600, 37))
    train[::2], train[1::2] = half, half[::-1]
    result = auc(store, **train_and_test(store, train, states(1)), probe=probe)
    assert len(result.scores["score"].unique()) == 1


@pytest.mark.parametrize(
    "classifier",
    [
        RandomForestClassifier(3),
        make_pipeline(RandomForestClassifier(3)),
        CalibratedClassifierCV(oracle.logistic(), cv=KFold(2, shuffle=True)),
    ],
)
def test_the_seed_reaches_a_classifier(store, classifier):
    question, before = train_and_test(store, states(0), states(1)), repr(classifier)
    first, again, other = (auc(store, **question, probe=classifier, seed=seed) for seed in (1, 1, 2))
    assert first.scores == again.scores != other.scores
    assert repr(classifier) == before
    spread = auc(store, **question, probe=classifier, seed=1, repeats=2)
    assert (spread.spread.aucs, spread.warnings) == ([first.auc, other.auc], [])


def test_a_classifier_keeps_a_seed_of_its_own(store):
    question, forest = train_and_test(store, states(0), states(1)), RandomForestClassifier(3, random_state=7)
    first, other = (auc(store, **question, probe=forest, seed=seed) for seed in (1, 2))
    assert first.scores == other.scores
