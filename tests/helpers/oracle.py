"""Probe questions in plain scikit-learn, with none of the product's numerical code."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from analyses.evaluation.experiment import Experiment
from analyses.evaluation.flagging import Flagging
from analyses.utils.execution import Execution
from featurestore.query import FitQuery


def logistic(C=1.0, balanced=True, **settings):
    """A converged LogisticRegression. From scikit-learn 1.10 on, its penalty is `alpha`, which is 1 / C."""
    penalty = {"alpha": 1 / C} if "alpha" in LogisticRegression().get_params() else {"C": C}
    defaults = {"class_weight": "balanced" if balanced else None, "tol": 1e-8, "max_iter": 100_000}
    return LogisticRegression(**penalty, **(defaults | settings))


def pipeline(states, pca=256, classifier=None):
    reduce = [PCA(min(pca, len(states) - 1, states.shape[1]), svd_solver="full")] if pca else []
    return make_pipeline(StandardScaler(), *reduce, logistic() if classifier is None else classifier)


def fitted(states, labels, pca=256, classifier=None):
    with threadpool_limits(1):
        return pipeline(states, pca, classifier).fit(states, labels)


class Side:
    """A slice's float64 states, labels and groups."""

    def __init__(self, store, name, layers, **narrow):
        rows = store.select(name, **narrow)
        self.meta = rows.meta
        self.states = rows.array(layers=np.atleast_1d(layers).tolist()).reshape(len(rows), -1).astype(float)
        self.labels = rows.meta["label"].to_numpy()
        self.groups = rows.meta["group_id"].to_pylist()

    def folds(self, fold_map):
        return np.array([fold_map[group] for group in self.groups])


def cross_fit(train, test, fold_map, fit=fitted):
    """Each test row's score. `fit(states, labels)` returns something with a decision_function."""
    if not fold_map:
        return fit(train.states, train.labels).decision_function(test.states)
    scores, ours, theirs = np.empty(len(test.labels)), train.folds(fold_map), test.folds(fold_map)
    for fold in set(theirs):
        model = fit(train.states[ours != fold], train.labels[ours != fold])
        scores[theirs == fold] = model.decision_function(test.states[theirs == fold])
    return scores


def within_folds(labels, scores, folds):
    """The mean AUC of the folds that have both labels. Held-out rows have the fold None."""
    labels, scores, folds = (
        np.asarray(labels),
        np.asarray(scores),
        np.nan_to_num(np.asarray(folds, dtype=float)),
    )
    each = [folds == fold for fold in set(folds)]
    return np.mean([roc_auc_score(labels[rows], scores[rows]) for rows in each if np.ptp(labels[rows])])


def auc(train, test, fold_map, **settings):
    scores = cross_fit(train, test, fold_map, lambda x, y: fitted(x, y, **settings))
    return within_folds(test.labels, scores, test.folds(fold_map) if fold_map else np.zeros(len(scores)))


def assert_scores(result, expected, tolerance=1e-3):
    """The AUC within 0.002, and each score within a share of the scores' spread."""
    assert result.auc_pooled == pytest.approx(roc_auc_score(result.scores["label"], expected), abs=0.002)
    assert np.abs(result.scores["score"].to_numpy() - expected).max() <= tolerance * expected.std()


def fitted_rows(store, probe):
    """Which of its slice's labelled rows, or pooled chains, a saved probe was fitted on."""
    asked = FitQuery.of(probe.training["query"])
    experiment = Experiment(store.snapshot(), asked.cross_fit(), Execution())
    return ~Flagging(experiment, asked, probe.token_where).held[experiment.pair.train.rows]
