"""The probing script of a competent researcher: scikit-learn on memory-mapped .npy files, at its usual settings."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.pools import mapper

FOLDER = Path(__file__).resolve().parent.parent / ".bench"
POSITIONS = ("final", "intermediate")


@cache
def load(name):
    columns = json.loads((FOLDER / f"{name}.json").read_text())
    return {
        "states": np.load(columns.pop("states"), mmap_mode="r"),
        **{k: np.array(v) for k, v in columns.items()},
    }


def fit(states, labels, pca):
    reduce = [PCA(pca, random_state=0)] if pca else []
    model = make_pipeline(
        StandardScaler(), *reduce, LogisticRegression(class_weight="balanced", max_iter=1000)
    )
    return model.fit(states, labels).decision_function


def resampled(labels, scores, count=2000, seed=0):
    draws = np.random.default_rng(seed).integers(0, len(labels), (count, len(labels)))
    return [roc_auc_score(labels[rows], scores[rows]) for rows in draws]


def _fold(task, fold):
    data = load(task["dataset"])
    states, inside = data["states"][task["layer"]], data["fold"] == fold
    train, test = (data["position"] == "final") & ~inside, (data["position"] == "answer") & inside
    return data["label"][test], fit(states[train], data["label"][train], 256)(states[test])


def auc(processes=1):
    each = mapper(processes, load, "hard")

    def run(task):
        labels, scores = map(np.concatenate, zip(*each(partial(_fold, task), range(5)), strict=True))
        draws = each(partial(resampled, labels, scores, 2000 // processes), range(processes))
        results = {"aucs": [roc_auc_score(labels, scores)], "interval": np.percentile(draws, [2.5, 97.5])}
        return lambda: results

    return run


def in_position(fitter, task, layer):
    """A layer's ten fits, and the two AUCs."""
    data, aucs = load(task["dataset"]), []
    for position in POSITIONS:
        own = data["position"] == position
        states, labels, folds = data["states"][layer][own], data["label"][own], data["fold"][own]
        scores = np.empty(len(labels))
        for fold in range(5):
            scores[folds == fold] = fitter(states[folds != fold], labels[folds != fold], task["pca"])(
                states[folds == fold]
            )
        aucs.append(roc_auc_score(labels, scores))
    return aucs


def sweep(processes=1, fitter=fit):
    each = mapper(
        processes, fitter, np.random.default_rng(0).random((20, 5), dtype="float32"), np.arange(20) % 2, 0
    )

    def run(task):
        aucs = each(partial(in_position, fitter, task), task["layers"])
        return lambda: {"aucs": np.ravel(aucs)}

    return run


def read(path):
    def run(task):
        for layer in task["layers"]:
            states = np.array(np.load(path, mmap_mode="r")[layer])
        return lambda: {"states": states}

    return run
