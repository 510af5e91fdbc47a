"""Folds that share one Gram matrix, against scikit-learn on each fold alone."""

import numpy as np
import oracle
import pytest
from oracle import Side, assert_scores
from sklearn.linear_model import RidgeClassifier
from tuned import FLOAT32, tuned

import featurestore
from analyses.solvers import panels

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def grams(monkeypatch):
    """The number of rows of each Gram matrix that is made."""
    sizes, real = [], panels.Panels.gram
    monkeypatch.setattr(panels.Panels, "gram", lambda self: sizes.append(self.n) or real(self))
    return sizes


def stored(path, change=lambda hidden: None, shift=0.1):
    rng, labels = np.random.default_rng(0), (np.arange(150) % 3 == 0).astype(int)
    hidden = rng.normal(size=(150, 2, 200)) * rng.lognormal(size=200) + 40 + shift * labels[:, None, None]
    hidden[..., 7] = 3  # constant
    change(hidden)
    store = featurestore.open(path, create=True)
    store.add("rows", hidden, {"label": labels, "group_id": range(150)}, model="m")
    return store


def expected(store, result, layers=0, classifier=None):
    side = Side(store, "rows", layers)
    return oracle.cross_fit(side, side, result.folds, lambda x, y: oracle.fitted(x, y, 0, classifier))


@pytest.mark.parametrize("shift", [0, 2])
@pytest.mark.parametrize(
    ("probe", "C"), [("logistic", 1), ("logistic", 1e-3), ("logistic", 100), ("ridge", 1)]
)
def test_one_gram_matrix_gives_each_fold_its_own_optimum(tmp_path, grams, probe, C, shift):
    store = stored(tmp_path, shift=shift)
    result = tuned(FLOAT32, store, layer=0, train="rows", pca=0, probe=probe, C=C)
    classifier = RidgeClassifier(1 / C, class_weight="balanced") if probe == "ridge" else oracle.logistic(C)
    assert_scores(result, expected(store, result, 0, classifier))
    assert grams == [150]


def test_concatenated_layers_share_it_too(tmp_path, grams):
    store = stored(tmp_path)
    result = tuned(FLOAT32, store, "ensemble", train="rows", method="concat", layers=[0, 1], pca=0)
    assert_scores(result, expected(store, result, [0, 1]))
    assert grams == [150]


@pytest.mark.slow
def test_real_states(real, grams):
    result = tuned(FLOAT32, real, layer=18, train="capitals", pca=0)
    side = Side(real, "capitals", 18)
    assert_scores(
        result, oracle.cross_fit(side, side, result.folds, lambda x, y: oracle.fitted(x, y, 0)), 2e-3
    )
    assert grams[0] == len(side.labels)


def test_a_fold_that_lacks_a_columns_outlier_gets_its_own(tmp_path, grams):
    def spike(hidden):
        hidden[0, :, 7:9] += 60

    store = stored(tmp_path, spike)
    result = tuned(FLOAT32, store, layer=0, train="rows", pca=0)
    assert_scores(result, expected(store, result))
    assert grams == [150, 120]


def test_a_probe_does_not_depend_on_which_rows_are_tested(tmp_path, grams):
    store = stored(tmp_path)
    whole = tuned(FLOAT32, store, layer=0, train="rows", pca=0)
    own = [row for row in range(150) if whole.folds[str(row)] == 2]
    part = tuned(FLOAT32, store, layer=0, train="rows", pca=0, test_where=f"row IN {tuple(own)}")
    assert part.scores["score"].to_pylist() == whole.scores["score"].take(own).to_pylist()
