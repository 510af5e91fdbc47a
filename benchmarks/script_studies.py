"""Both studies in scikit-learn. Each probe is fitted once, and the closing section of controls is left out."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.pools import mapper
from benchmarks.script_probes import FOLDER, POSITIONS, fit, load, resampled

LAYERS = range(29)
FORMATS = ("arithmetic", "capitals")


def with_interval(labels, scores):
    return [roc_auc_score(labels, scores), *np.percentile(resampled(labels, scores), [2.5, 97.5])]


def linear(states, labels, pca):
    """The fitted pipeline as one vector and bias, which makes a layer × layer grid cheap."""
    steps = [step for _, step in fit(states, labels, pca).__self__.steps]
    weights = (steps[1].components_.T @ steps[-1].coef_[0] if pca else steps[-1].coef_[0]) / steps[0].scale_
    return weights, steps[-1].intercept_[0] - weights @ steps[0].mean_


def _rows(data, name):
    return data["step"] == int(name[4:]) if name.startswith("step") else data["position"] == name


def _cross_fit(data, states, train, cap=None, pca=256):
    order = np.random.default_rng(0).permutation(np.flatnonzero(_rows(data, train)))
    sets = [order[data["fold"][order] != fold][:cap] for fold in range(5)]
    weights, biases = zip(*(linear(states[rows], data["label"][rows], pca) for rows in sets), strict=True)

    def score(test, on=states):
        own = _rows(data, test)
        every = on[own] @ np.transpose(weights).astype("float32") + biases
        return data["label"][own], every[np.arange(own.sum()), data["fold"][own]]

    return score


def _position_layer(layer):
    data = load("hard")
    probes = {train: _cross_fit(data, data["states"][layer], train) for train in POSITIONS}
    curves = [with_interval(*probes[train](test)) for train in POSITIONS for test in POSITIONS]
    grid, folds = [], data["fold"][_rows(data, "intermediate")]
    for other in LAYERS:
        labels, scores = probes["final"]("intermediate", data["states"][other])
        within = [roc_auc_score(labels[folds == fold], scores[folds == fold]) for fold in range(5)]
        grid.append([roc_auc_score(labels, scores), np.mean(within)])
    return curves, grid


def _position_table(layer, job):
    data, (train, tests, how) = load("hard"), job
    states = np.array(data["states"][layer])
    for kind in set(data[how]) if how in ("position", "step") else ():
        states[data[how] == kind] -= states[data[how] == kind].mean(axis=0)
    if how == "all":
        states = make_pipeline(StandardScaler(), PCA(256, random_state=0)).fit_transform(states)
        own, found = _rows(data, train), np.empty(len(states))
        for fold in range(5):
            rows, model = (
                own & (data["fold"] != fold),
                LogisticRegression(class_weight="balanced", max_iter=1000),
            )
            found[data["fold"] == fold] = model.fit(states[rows], data["label"][rows]).decision_function(
                states[data["fold"] == fold]
            )
        return [with_interval(data["label"][_rows(data, test)], found[_rows(data, test)]) for test in tests]
    score = _cross_fit(data, states, train, 320 if how == "cap" else None)
    return [with_interval(*score(test)) for test in tests]


def cross_position(each, layers):
    curves = np.array([curves for curves, _ in each(_position_layer, layers)])
    if len(layers) == len(LAYERS):
        layer, steps = int(np.argmax(curves[:-1, [0, 3], 0].sum(axis=1))), ["step1", "step2", "step3"]
        jobs = [
            (train, [test], how)
            for train, test in (POSITIONS, POSITIONS[::-1])
            for how in ("cap", "position", "step")
        ]
        jobs += [(train, POSITIONS, "all") for train in POSITIONS] + [(step, ["final"], "") for step in steps]
        jobs += [
            ("final", [*steps, "answer"], ""),
            ("intermediate", ["answer"], ""),
            ("answer", ["answer"], ""),
        ]
        each(partial(_position_table, layer), jobs)
    return curves[:, :, 0]


def _on_tokens(lens, labels, _):
    one, other = lens[labels == 1], lens[labels == 0]
    d = np.abs(one.mean(0) - other.mean(0)) / (np.sqrt((one.var(0) + other.var(0)) / 2) + 1e-30)
    kept = np.argsort(-d)[:50]
    score = fit(lens[:, kept], labels, 0)
    return lambda rows: score(rows[:, kept])


def _out_of_fold(fitter, states, labels, splits):
    scores = np.empty(len(labels))
    for train, test in splits:
        scores[test] = fitter(states[train], labels[train], 0)(states[test])
    return scores


def _format_layer(layer):
    data, files = [load(name) for name in FORMATS], [np.load(FOLDER / f"{name}-lens.npz") for name in FORMATS]
    ids = [file["ids"][layer] for file in files]
    seen, lenses = np.unique(np.concatenate(ids)), []
    for own, file in zip(ids, files, strict=True):
        lenses.append(np.zeros((len(own), len(seen))))
        np.put_along_axis(lenses[-1], np.searchsorted(seen, own), file["probabilities"][layer], axis=1)
    aucs, forward = [], []
    for side in (0, 1):
        source, target = data[side], data[1 - side]
        states, labels = np.array(source["states"][layer]), source["label"]
        stratified = list(StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels))
        grouped = [(source["fold"] != fold, source["fold"] == fold) for fold in range(5)]
        weights, bias = linear(states, labels, 0)
        grid = [target["states"][other] @ weights.astype("float32") + bias for other in LAYERS]
        forward.append(grid[layer])
        aucs += [
            with_interval(labels, _out_of_fold(fit, states, labels, stratified))[0],
            roc_auc_score(labels, _out_of_fold(fit, states, labels, grouped)),
            with_interval(target["label"], grid[layer])[0],
        ]
        for scores in grid:
            roc_auc_score(target["label"], scores)
        with_interval(labels, _out_of_fold(_on_tokens, lenses[side], labels, stratified))
        with_interval(target["label"], _on_tokens(lenses[side], labels, 0)(lenses[1 - side]))
    return aucs, forward[0]


def _concatenated(layers):
    source, target = (load(name) for name in FORMATS)
    score = fit(np.hstack(source["states"][layers]), source["label"], 0)
    return with_interval(target["label"], score(np.hstack(target["states"][layers])))


def cross_format(each, layers):
    aucs, scores = map(np.array, zip(*each(_format_layer, layers), strict=True))
    if len(layers) == len(LAYERS):
        each(_concatenated, [list(LAYERS), np.argsort(-aucs[:-1, 0])[:5], np.argsort(-aucs[:, 0])[:5]])
        with_interval(load("capitals")["label"], scores.mean(axis=0))
    return aucs


def study(processes=1):
    each = mapper(processes, load, "hard")

    def run(task):
        aucs = {"cross-position": cross_position, "cross-format": cross_format}[task["study"]](
            each, task["layers"]
        )
        return lambda: {"aucs": aucs}

    return run
