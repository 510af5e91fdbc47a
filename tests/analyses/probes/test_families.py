"""Every kind of probe against scikit-learn, on real states and on each of the solver's paths."""

import re
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import Side, assert_scores
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit, StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support import add
from tuned import FLOAT32, FLOAT64, STREAMED, auc, tuned

import analyses
import featurestore
from analyses.probes import families
from featurestore import query

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.mark.parametrize("pca", [0, 64, 256])
@pytest.mark.parametrize(
    ("train", "test"), [("capitals", "capitals"), ("intermediate", "final"), ("arithmetic", "capitals")]
)
@pytest.mark.slow
def test_logistic_on_real_states(real, train, test, pca):
    result = auc(real, layer=18, train=train, test=test, pca=pca)
    sides = Side(real, train, 18), Side(real, test, 18)
    assert_scores(result, oracle.cross_fit(*sides, result.folds, lambda x, y: oracle.fitted(x, y, pca)))
    assert result.protocol == ("held-out" if train == "arithmetic" else "cross-fit")


@pytest.mark.parametrize("pca", [0, 256])
@pytest.mark.slow
def test_float32_path_on_real_states(real, pca):
    result = tuned(FLOAT32, real, layer=18, train="capitals", pca=pca)
    side = Side(real, "capitals", 18)
    assert_scores(
        result, oracle.cross_fit(side, side, result.folds, lambda x, y: oracle.fitted(x, y, pca)), 1e-2
    )
    assert result.auc > 0.8


@pytest.mark.slow
def test_nearly_collinear_real_layers_are_solved_in_float32_to_the_same_scores(real, tmp_path):
    rows, store = real.select("cot_chains"), featurestore.open(tmp_path, create=True)
    states = rows.array(layer=9)
    store.add(
        "wide", np.hstack([states + k * rows.array(layer=18) / 20 for k in range(6)]), rows.meta, model="m"
    )
    found = {}
    for small in (0, np.inf):
        found[small] = tuned(FLOAT64 if small else FLOAT32, store, layer=0, train="wide", pca=0, C=10)
    assert_scores(found[0], found[np.inf].scores["score"].to_numpy(), 1e-2)


@pytest.mark.slow
def test_layer_zero_of_real_states_has_exact_ties(real):
    result = auc(real, layer=0, train="final", test="intermediate")
    tokens = real.select("intermediate").meta["token"].to_pylist()
    assert len(result.scores["score"].unique()) == len(
        set(zip(tokens, result.scores["fold"].to_pylist(), strict=True))
    )
    expected = oracle.cross_fit(Side(real, "final", 0), Side(real, "intermediate", 0), result.folds)
    assert_scores(result, expected.round(9))


@pytest.mark.slow
def test_another_test_layer(real):
    result = auc(real, layer=18, test_layer=9, train="capitals", pca=0)
    sides = Side(real, "capitals", 18), Side(real, "capitals", 9)
    assert_scores(result, oracle.cross_fit(*sides, result.folds, lambda x, y: oracle.fitted(x, y, 0)))


@pytest.mark.parametrize("pca", [0, 40])
@pytest.mark.parametrize(
    ("options", "classifier"),
    [
        ({"C": 0.001}, oracle.logistic(0.001)),
        ({"C": 30, "balanced": False}, oracle.logistic(30, False)),
        ({"probe": "ridge", "C": 0.01}, RidgeClassifier(alpha=100, class_weight="balanced")),
        ({"probe": "lda"}, LinearDiscriminantAnalysis("lsqr", "auto", priors=[0.5, 0.5])),
        ({"probe": "lda", "balanced": False}, LinearDiscriminantAnalysis("lsqr", "auto")),
        ({"probe": SVC()}, SVC()),
    ],
)
@pytest.mark.slow
def test_other_probes(real, options, classifier, pca):
    where = "label = 1 OR row % 3 > 0"  # unbalanced, so that the weights matter
    result = auc(real, layer=18, train="capitals", train_where=where, test="arithmetic", pca=pca, **options)
    train = Side(real, "capitals", 18, where=where)
    expected = oracle.fitted(train.states, train.labels, pca, classifier).decision_function(
        Side(real, "arithmetic", 18).states
    )
    assert_scores(result, expected, 2e-3)


def test_classifier_with_only_probabilities(planted):
    forest = RandomForestClassifier(20, min_samples_leaf=5, random_state=0)
    result = auc(planted, layer=2, train="facts", test="final", probe=forest, pca=0)
    train, test = Side(planted, "facts", 2), Side(planted, "final", 2)
    chances = oracle.fitted(train.states, train.labels, 0, forest).predict_proba(test.states)[:, 1]
    assert result.auc == pytest.approx(roc_auc_score(test.labels, chances), abs=0.002)


@pytest.mark.slow
def test_mass_mean_is_on_raw_states(real):
    result = auc(real, layer=18, train="capitals", test="arithmetic", probe="mass-mean")
    train = Side(real, "capitals", 18)
    right, wrong = (train.states[train.labels == label].mean(axis=0) for label in (0, 1))
    assert_scores(result, (Side(real, "arithmetic", 18).states - (right + wrong) / 2) @ (wrong - right), 1e-9)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Correlated, badly scaled states, as real ones are, in a tall and a wide dataset."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path_factory.mktemp("shapes"), create=True)
    for name, n, width in (("tall", 1400, 60), ("wide", 150, 300)):
        labels = (rng.random(n) < 0.3).astype(int)
        mixed = (rng.normal(size=(n, width)) + np.outer(labels, np.arange(width) < 3)) * 0.9 ** (
            np.arange(width) % 30
        )
        hidden = mixed @ rng.normal(size=(width, width)) * np.logspace(-3, 3, width) + 1000 * rng.normal(
            size=width
        )
        hidden[:, 5] = 7.0
        add(store, name, hidden, label=labels, group_id=np.arange(n) // 2)
    return store


@pytest.mark.parametrize("pca", [0, 20])
@pytest.mark.parametrize("name", ["tall", "wide"])
@pytest.mark.parametrize("path", [FLOAT64, FLOAT32, STREAMED], ids=["float64", "float32", "streamed"])
def test_each_form_of_the_solver(shapes, name, pca, path):
    result = tuned(path, shapes, layer=0, train=name, pca=pca)
    side = Side(shapes, name, 0)
    assert_scores(
        result, oracle.cross_fit(side, side, result.folds, lambda x, y: oracle.fitted(x, y, pca)), 5e-3
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_extreme_scales_fall_back_to_float64(tmp_path, scale):
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    labels = np.arange(100) % 2
    hidden = rng.normal(size=(100, 8)) + labels[:, None] / 2
    for name, factor in (("plain", 1), ("scaled", scale)):
        add(store, name, hidden * factor, label=labels, group_id=range(100))
    plain, scaled = (tuned(FLOAT32, store, layer=0, train=name) for name in ("plain", "scaled"))
    assert_scores(scaled, plain.scores["score"].to_numpy(), 5e-3)


@pytest.mark.slow
def test_pca_fitted_on_all_rows(real):
    result = auc(real, layer=18, train="final", test="intermediate", pca=30, pca_fit="all")
    everything = Side(real, "cot_chains", 18).states
    scaler = StandardScaler().fit(everything)
    pca = PCA(30, svd_solver="full").fit(scaler.transform(everything))
    sides = Side(real, "final", 18), Side(real, "intermediate", 18)
    for side in sides:
        side.states = pca.transform(scaler.transform(side.states))
    assert_scores(result, oracle.cross_fit(*sides, result.folds, lambda x, y: oracle.logistic().fit(x, y)))
    assert any("pca_fit=all" in warning for warning in result.warnings)


@pytest.mark.slow
def test_split_by_rows_is_scikit_learns_stratified_one(real):
    result = auc(real, layer=18, train="capitals", split="rows", pca=0, seed=3)
    side, folds = Side(real, "capitals", 18), StratifiedKFold(5, shuffle=True, random_state=3)
    model = oracle.pipeline(side.states, 0)
    assert_scores(
        result, cross_val_predict(model, side.states, side.labels, cv=folds, method="decision_function")
    )
    assert any("split=rows" in warning for warning in result.warnings)


def test_centring_by_step(planted):
    result = auc(planted, layer=3, train="final", test="intermediate", center="step", pca=0)
    sides = Side(planted, "final", 3), Side(planted, "intermediate", 3)
    for side in sides:
        steps = side.meta["step"].to_numpy()
        for step in set(steps):
            side.states[steps == step] -= side.states[steps == step].mean(axis=0)
    assert_scores(result, oracle.cross_fit(*sides, result.folds, lambda x, y: oracle.fitted(x, y, 0)))


@pytest.mark.slow
def test_C_is_chosen_inside_the_folds(planted):
    result = auc(planted, layer=3, train="final", C="cv", pca=0)
    side, choices = Side(planted, "final", 3), []
    folds, expected = side.folds(result.folds), np.empty(len(side.labels))
    for fold in range(5):
        grid = {"logisticregression__C": [1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0]}
        search = GridSearchCV(
            oracle.pipeline(side.states, 0), grid, scoring="roc_auc", cv=PredefinedSplit(folds[folds != fold])
        )
        search.fit(side.states[folds != fold], side.labels[folds != fold])
        choices += search.best_params_.values()
        expected[folds == fold] = search.decision_function(side.states[folds == fold])
    assert result.chosen_C == choices
    assert_scores(result, expected)


def test_layer_is_chosen_inside_the_folds(planted):
    # Neither layer holds the answer's label for this target, so the choice varies and only nesting is right.
    result = auc(planted, layer="cv", layers="1,4", train="final", pca=0)
    sides = {layer: Side(planted, "final", layer) for layer in (1, 4)}
    folds, labels = sides[1].folds(result.folds), sides[1].labels
    expected, choices = np.empty(len(labels)), []

    def merit(layer, outer):
        x, each = sides[layer].states, []
        for inner in set(range(5)) - {outer}:
            train = ~np.isin(folds, [outer, inner])
            scores = oracle.fitted(x[train], labels[train], 0).decision_function(x[folds == inner])
            each.append(roc_auc_score(labels[folds == inner], scores))
        return np.mean(each)

    for fold in range(5):
        choices.append([max(sides, key=lambda layer: merit(layer, fold))])
        x = sides[choices[-1][0]].states
        expected[folds == fold] = oracle.fitted(x[folds != fold], labels[folds != fold], 0).decision_function(
            x[folds == fold]
        )
    assert result.chosen_layers == choices
    assert_scores(result, expected)
    assert auc(planted, layer="cv", train="final").layer == 2


def test_a_new_family_takes_the_documented_file_and_its_name(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    (module,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "FAMILIES" in code)
    (tmp_path / "median.py").write_text(module)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(query, "PROBES", (*query.PROBES, "median"))
    store, labels = featurestore.open(tmp_path / "store", create=True), np.arange(80) % 2
    add(store, "d", np.random.default_rng(0).normal(size=(80, 4)) + 2 * labels[:, None], label=labels)
    saved = analyses.fit_probe(store, "p", train="d", layer=0, probe="median", bootstrap=0)
    assert saved.metrics["auc"]["value"] > 0.95
    assert roc_auc_score(labels, saved.score(store.select("d").array(layer=0))) > 0.95
