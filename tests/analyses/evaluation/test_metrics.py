"""Intervals and metrics against loops over scikit-learn's."""

import json

import numpy as np
import oracle
import pytest
from sklearn import metrics as reference
from support import add

import analyses
import featurestore
import ingest
from analyses.evaluation import bootstrap, metrics
from analyses.results import Roc

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def tpr_at(labels, scores, fpr, weights=None):
    rates, hits, _ = reference.roc_curve(labels, scores, sample_weight=weights, drop_intermediate=False)
    return hits[rates <= fpr + 1e-12].max()


@pytest.mark.parametrize("seed", range(4))
def test_each_resample_equals_a_weighted_scikit_learn_metric(seed):
    rng = np.random.default_rng(seed)
    labels, units = rng.integers(0, 2, 300), rng.integers(0, 80, 300)
    scores = (rng.normal(size=300) + labels).round(1 if seed % 2 else 12)  # with and without ties
    resamples = bootstrap.Resamples([units], 25, seed)
    counts = resamples.apply(lambda counts: counts)
    assert (counts.sum(axis=0) == len(set(units))).all()
    weights = counts[resamples.units[0]].T
    found = resamples.apply(metrics.AUC.weighted(metrics.Sample(scores, labels, resamples.units[0])))
    assert found == pytest.approx([reference.roc_auc_score(labels, scores, sample_weight=w) for w in weights])

    plain = {
        "accuracy": lambda w: reference.accuracy_score(labels, scores > 0, sample_weight=w),
        "average_precision": lambda w: reference.average_precision_score(labels, scores, sample_weight=w),
        "brier": lambda w: reference.brier_score_loss(labels, 1 / (1 + np.exp(-scores)), sample_weight=w),
        "tpr_at_1pct_fpr": lambda w: tpr_at(labels, scores, 0.01, w),
        "tpr_at_5pct_fpr": lambda w: tpr_at(labels, scores, 0.05, w),
    }
    figures = metrics.estimate(
        metrics.EXTRA["binary"], metrics.Sample(scores, labels, units, is_logit=True), 25, seed
    )
    assert set(figures) == set(plain)
    for name, figure in figures.items():
        assert figure.value == pytest.approx(plain[name](None)), name
    for metric in metrics.EXTRA["binary"][:4]:
        drawn = resamples.apply(metric.weighted(metrics.Sample(scores, labels, resamples.units[0])))
        assert drawn == pytest.approx([plain[metric.name](w) for w in weights]), metric.name
    curve = Roc.of(scores, labels)
    assert reference.auc(curve.fpr, curve.tpr) == pytest.approx(reference.roc_auc_score(labels, scores))


@pytest.mark.parametrize("digits", [0, 12], ids=["ties", "no ties"])
def test_within_folds_only_rows_of_one_fold_are_compared(digits):
    """Each fold has an offset of its own, and the last has only negatives."""
    rng = np.random.default_rng(0)
    folds, units = rng.choice(4, 200, p=[0.5, 0.3, 0.1, 0.1]), np.arange(200)
    labels = rng.integers(0, 2, 200) * (folds < 3)
    scores = (rng.normal(size=200) + labels + 3 * folds).round(digits)
    sample, counts = metrics.Sample(scores, labels, units, folds=folds), rng.integers(1, 4, (200, 1))
    each = [(labels[folds == fold], scores[folds == fold], counts[folds == fold, 0]) for fold in range(3)]
    aucs = [reference.roc_auc_score(y, x, sample_weight=w) for y, x, w in each]
    pairs = [w[y == 1].sum() * w[y == 0].sum() for y, _, w in each]
    assert metrics.AUC.weighted(sample)(counts)[0] == pytest.approx(np.mean(aucs))
    assert metrics.auc(sample, by_pairs=True)(counts)[0] == pytest.approx(np.average(aucs, weights=pairs))


def test_the_folds_offsets_spoil_neither_the_auc_nor_the_ranking_metrics(tmp_path):
    """The test rows are far off along columns of noise, on which each fold's probe has other weights."""
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path, create=True),
        np.arange(300) % 2,
    )
    for name, shift in (("near", 0), ("far", 200)):
        states = rng.normal(size=(300, 20)) + shift * (np.arange(20) > 0)
        states[:, 0] += 3 * labels
        add(store, name, states, label=labels, group_id=range(300))
    asked = {"layer": 0, "train": "near", "test": "far", "metrics": True, "interval": "test"}
    result, pooled = analyses.auc(store, **asked), analyses.auc(store, auc_method="pooled", **asked)
    assert result.auc == pytest.approx(
        oracle.within_folds(*(result.scores[k] for k in ("label", "score", "fold")))
    )
    assert result.auc > 0.95 > 0.7 > pooled.auc == result.auc_pooled
    assert result.metrics["average_precision"].value > 0.95 > 0.8 > pooled.metrics["average_precision"].value
    drawn = analyses.auc(store, **asked | {"metrics": False}).roc
    assert reference.auc(drawn.fpr, drawn.tpr) == pytest.approx(result.auc, abs=0.01)


@pytest.mark.slow
def test_intervals_match_an_independent_bootstrap_of_groups_and_of_rows(tmp_path):
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    labels = rng.integers(0, 2, 100)
    hidden = rng.normal(size=(100, 5)) + labels[:, None] / 2
    add(
        store,
        "copies",
        np.repeat(hidden, 4, axis=0),
        label=np.repeat(labels, 4),
        group_id=np.arange(400) // 4,
    )
    for resample, size in (("groups", 100), ("rows", 400)):
        result = analyses.auc(
            store, layer=0, train="copies", resample=resample, interval="test", auc_method="pooled"
        )
        y, scores = (result.scores[name].to_numpy()[:: 400 // size] for name in ("label", "score"))
        aucs = [reference.roc_auc_score(y[i], scores[i]) for i in rng.integers(0, size, (600, size))]
        assert [result.ci_low, result.ci_high] == pytest.approx(
            np.percentile(aucs, [2.5, 97.5]), abs=np.std(aucs) / 2
        )
    assert analyses.auc(store, layer=0, train="copies", bootstrap=0, metrics=True).ci_low is None


def test_a_control_slice_sets_the_threshold(planted):
    question = {"layer": 3, "train": "intermediate", "test": "final", "bootstrap": 0}
    result = analyses.auc(planted, **question, control="answer", control_where="label = 0")
    control = (
        analyses.auc(planted, layer=3, train="intermediate", test="answer", bootstrap=0)
        .scores.to_pandas()
        .query("label == 0")
    )
    cut = np.sort(control.score)[::-1][int(0.05 * len(control))]
    test = result.scores.to_pandas()
    assert result.metrics["tpr_at_5pct_fpr"].value == pytest.approx(
        (test.query("label == 1").score > cut).mean()
    )
    assert result.metrics["test_fpr_at_5pct_fpr"].value == pytest.approx(
        (test.query("label == 0").score > cut).mean()
    )
    assert any("negatives of answer lie above" in warning for warning in result.warnings)
    with pytest.raises(featurestore.InputError, match="no negatives"):
        analyses.auc(planted, **question, control="answer", control_where="label = 1")
    with pytest.raises(featurestore.InputError, match="shares groups"):
        analyses.auc(planted, layer=3, train="intermediate", test="facts", control="answer")


def first_error_accuracies(table, cut):
    right = {True: [], False: []}
    for _, chain in table.groupby("chain_id"):
        wrong, flagged = (
            np.flatnonzero(chain.label)[:1],
            np.flatnonzero(chain.score > chain.get("cut", cut))[:1],
        )
        right[bool(len(wrong))].append(wrong.tolist() == flagged.tolist())
    wrong, clean = np.mean(right[True]), np.mean(right[False])
    return wrong, clean, 2 * wrong * clean / max(wrong + clean, 1e-12)


def test_first_error_accuracy_with_a_threshold_from_training_rows(tmp_path):
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    for name in ("seen", "new"):
        rows = []
        for chain in range(40):
            first = int(rng.integers(1, 8))  # past step 4, the chain is clean
            labels = [0 if step < first else 1 if step == first else None for step in range(1, 5)]
            rows += [(f"{name}{chain}", step, label) for step, label in enumerate(labels, start=1)]
        chains, steps, labels = zip(*rows, strict=True)
        hidden = rng.normal(size=(160, 4)) + np.array([label == 1 for label in labels])[:, None]
        add(store, name, hidden, label=labels, chain_id=chains, step=steps)
    inner = analyses.auc(store, layer=0, train="seen", bootstrap=0).scores.to_pandas()
    distinct = np.unique(inner.score)
    cuts = (distinct[1:] + distinct[:-1]) / 2
    cut = cuts[np.argmax([first_error_accuracies(inner, cut)[2] for cut in cuts])]
    result = analyses.auc(store, layer=0, train="seen", test="new", metrics=True, bootstrap=0)
    names = ("first_error_accuracy_wrong", "first_error_accuracy_clean", "first_error_harmonic_mean")
    expected = first_error_accuracies(result.scores.to_pandas(), cut)
    assert [result.metrics[name].value for name in names] == pytest.approx(expected)
    assert 0.3 < expected[2] < 1
    assert (
        names[0]
        not in analyses.auc(store, layer=0, train="seen", test="new:step2", metrics=True, bootstrap=0).metrics
    )


@pytest.mark.slow
def test_step_files_get_the_first_error_metric_and_chats_weigh_equally(tmp_path):
    from tiny_models import save_model

    model, rng = save_model(tmp_path / "model"), np.random.default_rng(0)
    steps = [
        {
            "question": f"Task {i}",
            "steps": [f"{i} + {k}" for k in range(3)],
            "mistake_index": [None, 0, 1, 2][i % 4],
        }
        for i in range(40)
    ]
    ingest.run(steps, store=tmp_path / "store", name="steps", model=model)
    store = featurestore.open(tmp_path / "store")
    assert "first_error_harmonic_mean" in analyses.auc(store, layer=1, train="steps").metrics

    texts = [
        {"text": " ".join(map(str, rng.integers(0, 99, 1 + i % 7))) + f" n{i}", "label": i % 2}
        for i in range(40)
    ]
    ingest.run(texts, store=store, name="tokens", model=model, read="every")
    result = analyses.auc(store, layer=1, train="tokens", test="steps", test_where="step = 1", pca=0)
    train = oracle.Side(store, "tokens", 1)
    _, chains, sizes = np.unique(train.meta["chain_id"].to_pylist(), return_inverse=True, return_counts=True)
    weights = 1 / sizes[chains]
    weights /= np.bincount(train.labels, weights)[
        train.labels
    ]  # older scikit-learn balances by rows, not weights
    plain = oracle.pipeline(train.states, 0, oracle.logistic(balanced=False))
    plain.fit(train.states, train.labels, logisticregression__sample_weight=weights / weights.mean())
    expected = plain.decision_function(oracle.Side(store, "steps", 1, where="step = 1").states)
    assert result.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
    by_chain = analyses.auc(store, layer=1, train="tokens", aggregate="mean", scores=True)
    assert len(json.loads(json.dumps(by_chain.to_dict()))["scores"]) == by_chain.n_test == 40
