"""`erase`: the algebra against the authors' package, and the worlds in which the truth is known."""

import numpy as np
import oracle
import pytest
from chain_stores import chain_store
from sklearn.linear_model import LogisticRegression
from support import add
from target_stores import scores_of

import analyses
import featurestore
from analyses.data.features import Features
from analyses.evaluation.experiment import Experiment
from analyses.probes.erasure import fit_eraser
from analyses.utils.arrays import beyond, span
from analyses.utils.execution import Execution, Tuning
from featurestore.errors import InputError
from featurestore.opening import open_local
from featurestore.query import AucQuery

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = {"train": "world", "bootstrap": 0}
CONCEPT, LABEL, BOTH = 0, 1, 2


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The topic agrees with the label in 85% of rows. The layers hold only it, only the label, and both."""
    store, rng = featurestore.open(tmp_path_factory.mktemp("world"), create=True), np.random.default_rng(0)
    for name in ("world", "other"):
        labels = (rng.random(600) < 0.35).astype(int)
        topics = np.where(rng.random(600) < 0.85, labels, 1 - labels)
        hidden = rng.normal(size=(600, 3, 10))
        hidden[:, [CONCEPT, BOTH], 0] += 5 * topics[:, None]
        hidden[:, [LABEL, BOTH], 1] += 2.5 * labels[:, None]
        add(
            store,
            name,
            (hidden @ np.linalg.qr(np.random.default_rng(1).normal(size=(10, 10)))[0]).astype("float32"),
            label=labels,
            group_id=[f"{name}{row // 2}" for row in range(600)],
            topic=np.array(["art", "law"])[topics].tolist(),
            size=topics + 0.5,
            amount=labels + rng.normal(size=600) / 10,
        )
    return store


def package_eraser(states, labels, concept):
    """LEACE as its authors wrote it, fitted on states and a concept less their class means."""
    import torch

    # The package compiles a helper with a function that the newest torch lacks.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        from concept_erasure import LeaceEraser

    def within(values):
        return torch.tensor(values - np.array([values[labels == label].mean(axis=0) for label in labels]))

    matrix = LeaceEraser.fit(
        within(states), within(concept), svd_tol=1e-8, constrain_cov_trace=False
    ).P.numpy()
    return lambda rows: (rows - states.mean(axis=0)) @ matrix.T + states.mean(axis=0)


@pytest.mark.parametrize(("n", "width", "n_classes"), [(700, 9, 1), (700, 9, 3), (40, 60, 1), (40, 60, 2)])
@pytest.mark.slow
def test_the_algebra_equals_the_packages(n, width, n_classes):
    rng = np.random.default_rng(n)
    labels, concept = rng.integers(0, n_classes, n), np.eye(3)[rng.integers(0, 3, n)]
    states = rng.normal(size=(n, width)) @ rng.normal(size=(width, width)) + concept @ rng.normal(
        size=(3, width)
    )
    states += labels[:, None] + 5
    classes, new = span(np.eye(n_classes)[labels]), rng.normal(size=(5, width))
    arguments = np.arange(n), slice(0, width), classes, span(beyond(concept, classes)), Tuning(panel_values=0)
    eraser = fit_eraser(Features(states), *arguments)
    assert eraser(new) == pytest.approx(package_eraser(states, labels, concept)(new), abs=1e-6)


@pytest.mark.slow
def test_each_fold_has_an_eraser_of_its_training_rows(world):
    result, side = analyses.auc(world, layer=BOTH, erase="topic", **ASKED), oracle.Side(world, "world", BOTH)
    topics, folds = (
        (world.select("world").to_pandas()[["topic"]] == "law").to_numpy(float),
        side.folds(result.folds),
    )
    for fold in range(5):
        x, y = side.states[folds != fold], side.labels[folds != fold]
        erase = package_eraser(x, y, topics[folds != fold])
        expected = oracle.fitted(erase(x), y).decision_function(erase(side.states[folds == fold]))
        assert scores_of(result)[folds == fold] == pytest.approx(expected, abs=1e-3)
    assert result.concept_correlation == pytest.approx(np.corrcoef(topics[:, 0], side.labels)[0, 1])
    assert f"{result.concept_correlation:.2f}" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {"erase": "topic"},
        {"erase": "size", "probe": "mass-mean"},
        {"erase": "topic", "test": "other", "pca": 0, "C": "cv"},
        {"erase": "topic = 'law'", "probe": LogisticRegression()},
        pytest.param({"erase": "topic", "probe": "mlp"}, marks=pytest.mark.slow),
    ],
)
def test_it_removes_the_concept_and_leaves_the_label(world, options):
    plain = {name: value for name, value in options.items() if not name.startswith("erase")}
    before, after = (analyses.sweep(world, **ASKED, **own).to_pandas()["auc"] for own in (plain, options))
    assert before[CONCEPT] > 0.8 and after[CONCEPT] == pytest.approx(0.5, abs=0.08)
    assert before[LABEL] > 0.93 and after[LABEL] == pytest.approx(before[LABEL], abs=0.03)
    assert after[BOTH] == pytest.approx(before[LABEL], abs=0.03)


@pytest.mark.parametrize(("target", "chance"), [("amount", 0), ("'class ' || label", 0.5)])
def test_both_worlds_for_other_targets(world, target, chance):
    before, after = (
        analyses.sweep(world, target=target, erase=e, **ASKED).to_pandas()["value"] for e in (None, "topic")
    )
    assert before[CONCEPT] > chance + 0.3 and after[CONCEPT] < chance + 0.08
    assert after[LABEL] > 0.85 * before[LABEL] > 0.4


@pytest.mark.slow
def test_erase_on_fits_the_eraser_there_and_takes_several_concepts(world):
    result = analyses.auc(world, layer=BOTH, erase="topic, row % 7 + 0.5", erase_on="other", **ASKED)
    ours, theirs = (oracle.Side(world, name, BOTH) for name in ("world", "other"))
    concept = np.column_stack([world.select("other").to_pandas()["topic"] == "law", np.arange(600) % 7])
    ours.states = package_eraser(theirs.states, theirs.labels, concept)(ours.states)
    oracle.assert_scores(result, oracle.cross_fit(ours, ours, result.folds))


def test_what_an_eraser_of_too_few_rows_leaves_is_reported(world, tmp_path):
    store, frame = featurestore.open(tmp_path, create=True), world.select("world").to_pandas()[:200]
    hidden, topics = (
        np.random.default_rng(0).normal(size=(200, 300)),
        (frame["topic"] == "law").to_numpy(float),
    )
    hidden[:, :100] += topics[:, None]
    add(store, "world", hidden, label=frame["label"], topic=frame["topic"])
    result, labels = analyses.auc(store, layer=0, erase="topic", **ASKED), frame["label"].to_numpy()
    within = [
        own - np.array([own[labels == y].mean() for y in labels]) for own in (scores_of(result), topics)
    ]
    assert result.auc > 0.6 and result.concept_left == pytest.approx(np.corrcoef(within)[0, 1], abs=0.01)
    assert "still follow the concept" in " ".join(result.warnings)
    clean = analyses.auc(world, layer=LABEL, erase="topic", **ASKED)
    assert clean.concept_left == 0 and "erasure_incomplete" not in clean.warning_codes


def test_the_other_queries_erase_too(world):
    asked = {**ASKED, "erase": "topic"}
    alone = analyses.auc(world, layer=CONCEPT, **asked).auc
    assert analyses.controls(world, layer=CONCEPT, shuffles=2, **asked).probe.auc == alone
    assert analyses.matrix(world, layers=[CONCEPT], **asked).cells[0].auc == alone
    assert analyses.compare(world, layer=CONCEPT, versus="erase=topic", **ASKED).second.auc == alone
    assert (
        analyses.ensemble(world, layers=[CONCEPT, LABEL], **asked).auc
        < analyses.ensemble(world, layers=[CONCEPT, LABEL], **ASKED).auc - 0.01
    )
    probe = analyses.fit_probe(world, "erased", layer=CONCEPT, **asked)
    fitted = f"row IN {np.flatnonzero(oracle.fitted_rows(world, probe)).tolist()}"
    assert analyses.apply_probe(world, probe, test="other").metrics["auc"].value == pytest.approx(
        analyses.auc(world, layer=CONCEPT, test="other", train_where=fitted, **asked).auc
    )
    world.probes.remove("erased")


@pytest.mark.parametrize(
    "way", [{"pool": "mean"}, pytest.param({"probe": "softmax"}, marks=pytest.mark.slow)]
)
def test_chains_lose_a_concept(tmp_path, way):
    store, _ = chain_store(tmp_path, n=200, lengths=(3, 6), shift=3.0)
    asked = {"train": "chats", "layer": 1, "target": "(label = 1) != (chain_id[-3:]::INT % 7 = 0)", **way}
    assert analyses.auc(store, bootstrap=0, **asked).auc > 0.75
    assert analyses.auc(store, bootstrap=0, erase="label", **asked).auc == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("test", ["world", "other"])
def test_erase_on_never_sees_a_tested_group(world, test):
    asked = AucQuery.of(
        {
            **ASKED,
            "layer": 0,
            "test": test,
            "test_where": "row < 300",
            "erase": "topic",
            "erase_on": "world,other",
            "C": "cv",
        }
    )
    experiment = Experiment(open_local(world).snapshot(), asked, Execution())
    splitter, groups, pair = experiment.splitter, experiment.examples.groups, experiment.pair
    for fold, outer in pair.fits.items():
        tested, inner = pair.rows[pair.folds == fold], splitter.inner_pair(outer)
        assert len(splitter.eraser_rows(outer)) > 850
        assert not np.isin(groups[splitter.eraser_rows(outer)], groups[tested]).any()
        for own, fit in inner.fits.items():
            assert not np.isin(
                groups[splitter.eraser_rows(fit)], groups[[*tested, *inner.rows[inner.folds == own]]]
            ).any()


@pytest.mark.parametrize(
    ("erase", "code", "words"),
    [
        ("amount", "concept_follows_target", "correlation 0.98"),
        ("CASE WHEN row >= 7 THEN topic END", "values_left_out", "7 of the 600 rows"),
        ("group_id || 'x'", "erasure_incomplete", "600 of the 600 test rows"),
        ("CASE label WHEN 1 THEN 'own' ELSE topic END", "erasure_incomplete", "1 of the 2 directions"),
    ],
)
def test_its_limits_are_said(world, erase, code, words):
    result = analyses.auc(world, layer=BOTH, erase=erase, **ASKED)
    assert any(own == code and words in text for own, text in result.cautions), result.warnings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"erase": "1 - label"}, "The target decides"),
        ({"erase": "dataset"}, "does not vary"),
        ({"erase": "topic", "erase_on": "other", "test": "other"}, "the 0 rows"),
        ({"erase_on": "other"}, "Name what it removes"),
        ({"erase": "colour"}, "colour"),
    ],
)
def test_refusals(world, options, cause):
    with pytest.raises(InputError, match=cause):
        analyses.auc(world, layer=BOTH, **ASKED, **options)
