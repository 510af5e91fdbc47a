"""Classes and numbers in every question, against scikit-learn."""

import json

import numpy as np
import oracle
import pytest
from chain_stores import chain_store
from scipy.special import log_softmax
from scipy.stats import spearmanr
from serving import served
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge, RidgeClassifier, RidgeCV
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor, NearestCentroid
from store_tools import command
from support import add
from target_stores import KINDS, cross_predicted, places, scores_of
from tuned import FLOAT32, FLOAT64, STREAMED, tuned

import analyses
import featurestore
from analyses.data.targets import Classes, Number
from analyses.evaluation.metrics import Sample, all_of
from analyses.results import EvaluateResult
from analyses.solvers.panels import Panels
from analyses.solvers.ridge_path import RidgePath
from analyses.utils.execution import Execution
from featurestore.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = {"train": "places", "layer": 2, "bootstrap": 0}
PAPERS = {"interval": "test", "auc_method": "pooled"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return places(tmp_path_factory.mktemp("places"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return places(tmp_path_factory.mktemp("wide"), n=90, width=100)


def by(model, method, pca=256):
    return lambda x, y, new: getattr(oracle.fitted(x, y, pca, model), method)(new)


def message(result, code):
    return " ".join(text for own, text in result.cautions if own == code)


@pytest.mark.parametrize("tuning", [FLOAT64, FLOAT32, STREAMED])
@pytest.mark.parametrize(
    ("shape", "pca", "C"), [("store", 256, 1), ("store", 5, 30), ("wide", 20, 1), ("wide", 0, 0.05)]
)
def test_classes_and_numbers_equal_scikit_learn(request, shape, pca, C, tuning):
    store, asked = request.getfixturevalue(shape), {**ASKED, "pca": pca, "C": C}
    result = tuned(tuning, store, "evaluate", target="kind", **asked)
    _, expected = cross_predicted(store, result, "kind", by(oracle.logistic(C), "predict_proba", pca))
    assert np.abs(np.exp(scores_of(result)) - expected).max() < 2e-3
    result = tuned(tuning, store, "evaluate", target="north, east", **asked)
    _, expected = cross_predicted(store, result, ["north", "east"], by(Ridge(1 / C), "predict", pca))
    assert (np.abs(scores_of(result) - expected).max(axis=0) < 1e-3 * expected.std(axis=0)).all()


def test_the_metrics_of_classes(store):
    result = analyses.evaluate(store, layer=2, train="places", target="kind", bootstrap=200, **PAPERS)
    true, predicted = (result.scores[name].to_pylist() for name in ("label", "predicted"))
    assert (result.task, result.metric, result.auc, result.names) == ("classes", "accuracy", None, [*KINDS])
    assert {name: own.value for name, own in result.metrics.items()} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, predicted),
            "macro_f1": metrics.f1_score(true, predicted, average="macro"),
            "auc_ovr": metrics.roc_auc_score(true, np.exp(scores_of(result)), multi_class="ovr"),
        }
    )
    assert result.confusion == metrics.confusion_matrix(true, predicted).tolist()
    assert result.chance == true.count("ant") / len(true) < result.ci_low < result.value < result.ci_high
    assert result.chance_levels == {
        "accuracy": result.chance,
        "balanced_accuracy": 0.25,
        "macro_f1": 0.25,
        "auc_ovr": 0.5,
    }
    assert "macro_f1" in str(result) and "Predicted" in json.dumps(result.plot().to_dict())


def test_the_metrics_of_numbers(store):
    result = analyses.evaluate(
        store, layer=2, train="places", target="north,east", bootstrap=200, scores=True, interval="test"
    )
    true, predicted = np.array(result.scores["label"].to_pylist()), scores_of(result)
    assert (result.task, result.metric, result.query["probe"], result.query["C"]) == (
        "number",
        "r2",
        "ridge",
        "cv",
    )
    assert result.value == pytest.approx(metrics.r2_score(true, predicted))
    assert result.metrics["mae[north]"].value == pytest.approx(np.abs(true - predicted)[:, 0].mean())
    assert result.metrics["spearman[east]"].value == pytest.approx(spearmanr(true[:, 1], predicted[:, 1])[0])
    assert result.chance_levels["mae[east]"] == pytest.approx(
        np.abs(true[:, 1] - np.median(true[:, 1])).mean()
    )
    again = EvaluateResult.model_validate(json.loads(json.dumps(result.to_dict())))
    assert again.scores.equals(result.scores) and "east: R²" in json.dumps(
        again.plot().to_dict(), ensure_ascii=False
    )


def test_a_resample_equals_the_metric_of_the_rows_drawn():
    rng = np.random.default_rng(0)
    units, counts = rng.integers(0, 25, 60), rng.integers(0, 4, (25, 1)).astype(np.int16)
    drawn = np.repeat(np.arange(60), counts[units, 0])
    labels, logs = (
        rng.integers(0, 3, 60),
        log_softmax(rng.normal(size=(6, 3)), axis=1)[rng.integers(0, 6, 60)],
    )
    true, guess = rng.integers(0, 9, (2, 60, 1)).astype(float)
    y, p, a, b = labels[drawn], logs[drawn], true[drawn], guess[drawn]
    expected = {
        "accuracy": metrics.accuracy_score(y, p.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(1)),
        "macro_f1": metrics.f1_score(y, p.argmax(1), average="macro"),
        "auc_ovr": metrics.roc_auc_score(y, np.exp(p), multi_class="ovr"),
        "r2": metrics.r2_score(a, b),
        "spearman": spearmanr(a, b)[0],
        "mae": metrics.mean_absolute_error(a, b),
    }
    found = {
        metric.name: metric.weighted(Sample(scores, target.values, units))(counts)[0]
        for target, scores in ((Classes(labels, ("a", "b", "c")), logs), (Number(true, ("x",)), guess))
        for metric in all_of(target)
    }
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("probe", "model", "method"),
    [
        ("ridge", RidgeClassifier(class_weight="balanced"), "predict"),
        (
            "lda",
            LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto", priors=[0.25] * 4),
            "predict_proba",
        ),
        (oracle.logistic(0.1, False), oracle.logistic(0.1, False), "predict_proba"),
        ("mass-mean", None, "predict"),
    ],
)
def test_other_families_fit_classes(store, probe, model, method):
    result = analyses.evaluate(store, target="kind", probe=probe, **ASKED)
    predict = by(model, method) if model else lambda x, y, new: NearestCentroid().fit(x, y).predict(new)
    _, expected = cross_predicted(store, result, "kind", predict)
    if method == "predict":
        assert result.scores["predicted"].to_pylist() == expected.tolist()
    else:
        assert np.exp(scores_of(result)) == pytest.approx(expected, abs=1e-3)


def test_a_regressor_fits_a_number(store):
    result = analyses.evaluate(store, target="north", probe=KNeighborsRegressor(), **ASKED)
    assert scores_of(result) == pytest.approx(
        cross_predicted(store, result, "north", by(KNeighborsRegressor(), "predict"))[1]
    )


def test_two_classes_equal_the_binary_probe(store):
    binary = analyses.evaluate(store, **ASKED)
    assert (binary.task, binary.metric, binary.value) == ("binary", "auc", analyses.auc(store, **ASKED).auc)
    logs = scores_of(analyses.evaluate(store, task="classes", **ASKED))
    assert logs[:, 1] - logs[:, 0] == pytest.approx(scores_of(binary), abs=1e-3)


@pytest.mark.parametrize("width", [4, 29, 40])
def test_the_ridge_path_equals_refits_without_each_group(width):
    rng = np.random.default_rng(width)
    x, y, weights = rng.normal(size=(30, width)), rng.normal(size=(30, 2)), rng.uniform(0.2, 3, 30)
    groups, alphas = np.repeat(np.arange(9), [1, 1, 1, 2, 2, 3, 3, 5, 12]), [0.01, 1, 100]
    found = RidgePath(Panels(x, Execution()), weights, False).left_out_errors(y, groups, alphas)
    for alpha, own in zip(alphas, found, strict=True):
        guess = cross_val_predict(
            Ridge(alpha), x, y, groups=groups, cv=LeaveOneGroupOut(), params={"sample_weight": weights}
        )
        assert own == pytest.approx(weights @ (guess - y) ** 2, rel=1e-6)


@pytest.mark.parametrize("pca", [0, 20])
def test_cv_chooses_the_penalty_of_ridge_cv(wide, pca):
    result = analyses.evaluate(wide, target="north", group_by="row", pca=pca, **ASKED)
    rows, folds = wide.select("places"), result.scores["fold"].to_numpy()
    x, y = rows.array(2).astype(float), rows.to_pandas()["north"].to_numpy()
    models = [
        oracle.fitted(x[folds != k], y[folds != k], pca, RidgeCV(np.logspace(-2, 7, 10))) for k in range(5)
    ]
    assert result.chosen_C == pytest.approx([1 / model[-1].alpha_ for model in models])
    assert scores_of(result)[folds == 0] == pytest.approx(models[0].predict(x[folds == 0]))


@pytest.mark.parametrize(
    ("target", "metric"), [pytest.param("kind", "accuracy", marks=pytest.mark.slow), ("north", "r2")]
)
def test_every_query_finds_the_layer(store, target, metric):
    asked = {"train": "places", "target": target, "bootstrap": 100, "interval": "test"}
    one = analyses.evaluate(store, layer=2, **asked)
    sweep = analyses.sweep(store, **asked)
    frame = sweep.to_pandas()
    assert set(frame["metric"]) == {metric} and frame["value"][2] == one.value
    assert (frame["value"][:2] < frame["chance"][:2] + 0.02).all() and one.ci_low > one.chance + 0.1
    matrix = analyses.matrix(store, layers="1,2", **asked)
    assert matrix.best_diagonal.value == one.value > matrix.best_off_diagonal.value + 0.2
    compare = analyses.compare(store, layer=[2, 1], **asked)
    assert 0 < compare.ci_low < compare.difference == pytest.approx(one.value - frame["value"][1])
    controls = analyses.controls(store, layer=2, shuffles=9, **asked)
    shuffled, text = controls.controls
    assert shuffled.p_value == 0.1 and shuffled.value < one.chance + 0.02
    assert text.lead == pytest.approx(one.value - text.value) and text.auc is None
    assert (text.value > 0.7) == (target == "kind")  # two texts in three name the kind
    for result in (sweep, matrix, compare, controls):
        assert metric in str(result) and "AUC" not in json.dumps(result.plot().to_dict())
    chosen = analyses.evaluate(store, layer="cv", layers="1,2", **asked)
    assert (chosen.layer, chosen.value) == (2, one.value)
    refit = analyses.evaluate(store, layer=2, **asked | {"interval": "refit"})
    assert refit.ci_low < one.ci_low and refit.metrics[metric].ci_low == pytest.approx(refit.ci_low)


def test_refit_intervals_are_not_cut_at_an_aucs_bounds(store):
    result = analyses.evaluate(
        store, layer=1, train="places", target="north", C=1, interval="refit", bootstrap=100
    )
    assert (
        result.ci_low < result.value < 0 and result.metrics["mae"].ci_high > result.metrics["mae"].value > 1
    )


def test_classes_choose_C_inside_the_folds_and_split_by_rows(store):
    result = analyses.evaluate(store, target="kind", C="cv", split="rows", folds=3, **ASKED)
    counts = result.scores.to_pandas().groupby(["label", "fold"]).size().unstack()
    assert len(result.chosen_C) == 3 and result.value > 0.65
    assert (counts.max(axis=1) - counts.min(axis=1) <= 1).all()


@pytest.mark.slow
def test_pooled_states_and_scores(tmp_path):
    store, chains = chain_store(tmp_path, n=60, shift=1.0)
    asked = {"train": "chats", "layer": 1, "bootstrap": 0, "target": "label * 2.5", "C": 1}
    pooled, means = (
        analyses.evaluate(store, pool="mean", **asked),
        np.array([own.mean(axis=0) for own in chains]),
    )
    folds, true = pooled.scores["fold"].to_numpy(), np.arange(60) % 2 * 2.5
    expected = oracle.fitted(means[folds != 0], true[folds != 0], 0, Ridge()).predict(means[folds == 0])
    assert scores_of(pooled)[folds == 0] == pytest.approx(expected, abs=1e-4)
    rows = analyses.evaluate(store, **asked).scores.to_pandas()
    assert scores_of(analyses.evaluate(store, aggregate="mean", **asked)) == pytest.approx(
        rows.groupby("chain_id")["score"].mean().to_numpy()
    )
    assert analyses.evaluate(store, pool="mean", **asked | {"target": "'c' || label"}).value > 0.85
    for way in ("pool", "aggregate"):
        with pytest.raises(InputError, match="differs between the rows of 60 chains"):
            analyses.evaluate(store, **asked | {"target": "role", way: "mean"})
    for way in ("pool", "aggregate"):
        probe = analyses.fit_probe(store, way, **asked | {way: "mean"})
        applied = analyses.apply_probe(store, probe, test="chats")
        assert scores_of(applied)[3] == pytest.approx(probe.predict(chains[3]))
        assert probe.predict(chains[3]) == pytest.approx(
            chains[3].mean(axis=0) @ probe.direction + probe.bias
        )


def test_what_is_assumed_or_left_out_is_said(tmp_path):
    store, rng = featurestore.open(tmp_path, create=True), np.random.default_rng(0)
    written = [f"{n},5" for n in range(55)] + ["", None, "", "n/a", "far"]
    columns = {"stars": np.arange(60) % 5 + 1, "year": 1900 + np.arange(60), "km": written}
    add(
        store,
        "d",
        rng.normal(size=(60, 4)),
        label=[0, 1] * 30,
        kind=["rare"] + ["a", "b"] * 29 + [None],
        **columns,
    )

    def ask(target, **more):
        return analyses.evaluate(store, train="d", layer=0, bootstrap=0, target=target, **more)

    assert "5 different whole numbers, from 1 to 5, and they are read as classes" in message(
        ask("stars"), "task_assumed"
    )
    assert ask("year").task == "number" and "a quantity" in message(ask("year"), "task_assumed")
    assert (
        ask("stars", task="number").metric == "r2"
        and "task_assumed" not in ask("stars", task="number").warning_codes
    )
    km = ask("km")
    assert km.scores["label"].to_pylist() == [n + 0.5 for n in range(55)]
    assert "55 numbers" in message(km, "number_format_assumed")
    assert "5 of the 60 rows" in message(km, "values_left_out") and "'far' (1)" in message(
        km, "values_left_out"
    )
    kind = ask("kind")
    assert "1 of the 59 test rows" in message(kind, "class_not_trained") and "'rare' (1)" in message(
        kind, "class_not_trained"
    )
    assert kind.scores["predicted"][0].as_py() != "rare"
    assert ask("kind", train_where="row > 0", test_where="row > 0").names == ["a", "b"]


@pytest.mark.parametrize(
    ("operation", "options", "cause"),
    [
        ("auc", {"target": "kind"}, "evaluate"),
        ("evaluate", {"target": "kind", "task": "number"}, "holds no numbers"),
        ("evaluate", {"target": "kind,north", "task": "classes"}, "Only numbers"),
        ("evaluate", {"target": "kind", "flip": "places"}, "flip inverts binary"),
        ("evaluate", {"target": "kind", "control": "places"}, "control sets"),
        ("evaluate", {"target": "north", "probe": "lda"}, "Choose ridge"),
        ("evaluate", {"target": "kind", "probe": "mlp"}, "does not fit the task classes"),
        ("evaluate", {"target": "2.5"}, "has one value"),
        ("compare", {"target": "kind", "versus": "target=north"}, "cannot be subtracted"),
        ("compare", {"versus": "C=1"}, "are the same"),
    ],
)
def test_refusals(store, operation, options, cause):
    with pytest.raises(InputError, match=cause):
        getattr(analyses, operation)(store, **ASKED, **options)


def test_one_wild_row_is_pointed_out(store):
    wild = analyses.evaluate(store, target="north + 500 * (row = 7)::INT", **ASKED)
    missed = (scores_of(wild) - wild.scores["label"].to_numpy()) ** 2
    assert f"{missed[7] / missed.sum():.0%} of the squared error" in message(wild, "one_row_dominates")
    beside = analyses.evaluate(store, target="north + 500 * (row = 7)::INT, east", **ASKED)
    missed = (scores_of(beside) - np.array(beside.scores["label"].to_pylist()))[:, 0] ** 2
    assert f"{missed[7] / missed.sum():.0%} of" in message(beside, "one_row_dominates")
    assert "one_row_dominates" not in analyses.evaluate(store, target="north", **ASKED).warning_codes


@pytest.mark.slow
def test_a_default_target_needs_no_options(tmp_path):
    store, rng = featurestore.open(tmp_path, create=True), np.random.default_rng(0)
    x = rng.normal(size=(50, 3))
    add(store, "ids", x, settings={"task": "number"}, label=np.rint(2 * x[:, 0]).astype(int))
    add(
        store, "map", x, settings={"task": "number", "target": ["a b", "c"]}, **{"a b": x[:, 0], "c": x[:, 1]}
    )
    result = analyses.evaluate(store, train="ids", layer=0, bootstrap=0)
    assert result.task == "number" and result.value > 0.9 and "task_assumed" not in result.warning_codes
    assert analyses.sweep(store, train="map").cells[0].value > 0.99
    with pytest.raises(InputError, match="Ask evaluate"):
        analyses.auc(store, train="ids", layer=0)
    with pytest.raises(InputError, match="default targets differ"):
        analyses.evaluate(store, train="ids", test="map", layer=0)
    probe = analyses.fit_probe(store, "map", train="map", layer=0, train_where="row < 30")
    assert analyses.replay(store, store.history(limit=1)["id"][0].as_py()).matches
    assert analyses.evaluate(store, train="ids", layer=0, C=1).options["C"] == 1
    assert analyses.apply_probe(store, probe, test="map").metrics["r2[a b]"].value > 0.99
    elsewhere = analyses.apply_probe(store, probe, test="ids")
    assert elsewhere.metrics == {} and scores_of(elsewhere) == pytest.approx(x[:, :2], abs=0.01)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
@pytest.mark.slow
def test_a_saved_probe_of_classes(tmp_path, suffix):
    store = places(tmp_path / "store")
    where = "row < 100 AND kind != 'bee'"
    analyses.fit_probe(store, "kind", target="kind", train_where=where, **ASKED).save(tmp_path / f"p{suffix}")
    probe, rows = featurestore.SavedProbe.load(tmp_path / f"p{suffix}"), store.select("places", where=where)
    model, states = (
        oracle.fitted(rows.array(2).astype(float), rows.to_pandas()["kind"]),
        store.select().array(2),
    )
    assert probe.probability(probe.score(states)) == pytest.approx(model.predict_proba(states), abs=1e-3)
    assert (probe.threshold, probe.metric, probe.names) == (None, "accuracy", ["ant", "cat", "dog"])
    result = analyses.apply_probe(store, probe, test="places")
    frame = result.scores.to_pandas()
    assert frame["predicted"].tolist() == probe.predict(states).tolist()
    assert frame["label"].tolist() == store.select().to_pandas()["kind"].tolist()
    assert result.metrics["accuracy"].value == pytest.approx(
        (frame["label"] == frame["predicted"])[~frame["seen"]].mean()
    )
    assert "'bee'" in message(result, "class_not_trained") and result.plot().to_dict()
    for words in (["show", "kind"], ["ls"], ["apply", "kind", "--test", "places"]):
        assert "accuracy" in command("featurestore", "probe", *words, "--store", store.location).stdout


@pytest.mark.slow
def test_the_shell_and_a_server_agree_with_python(store):
    asked = {**ASKED, "target": "north"}
    chosen, given = analyses.evaluate(store, **asked), analyses.evaluate(store, C=1, **asked)
    assert len(chosen.chosen_C) == 5 and given.chosen_C is None
    flags = [f"--{name}={value}" for name, value in asked.items()]
    printed = command("featurestore", "evaluate", *flags, "--store", store.location, "--json").stdout
    assert json.loads(printed) == chosen.to_dict()
    with served(store) as client:
        assert client.ok("/evaluate", **asked).json() == chosen.to_dict()
        assert client.ok("/evaluate", C=1, **asked).json() == given.to_dict()
        remote = featurestore.open(client.url)
        for more in ({}, {"C": 1}, {"target": "kind"}):
            assert analyses.evaluate(remote, **asked | more) == analyses.evaluate(store, **asked | more)
