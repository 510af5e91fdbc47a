"""The audit as a researcher would script it in scikit-learn: the same choices, refits, shuffles and baselines."""

import numpy as np
from scipy.stats import norm, rankdata
from sklearn.calibration import calibration_curve
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from benchmarks.pools import mapper
from benchmarks.script_probes import load, resampled

CS = (1e-3, 1e-2, 1e-1, 1.0)
DATA = "scratch/answers"


def logistic(C=1.0, class_weight="balanced"):
    return LogisticRegression(C=C, class_weight=class_weight, max_iter=1000)


def ridge(states, labels):
    return make_pipeline(StandardScaler(), Ridge(alpha=states.shape[1])).fit(states, labels).predict


def probe(states, labels, C):
    reduce = [PCA(256, random_state=0)] if len(states) > 257 else []
    return make_pipeline(StandardScaler(), *reduce, logistic(C)).fit(states, labels).decision_function


def last_line(text):
    return text.rstrip().rpartition("\n")[2].lower()


def sizes(texts):
    return [
        [n for s in (text, last_line(text)) for n in (len(s), sum(map(str.isdigit, s)))] for text in texts
    ]


def text_only(texts, labels):
    features = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)),
        TfidfVectorizer(analyzer="char", ngram_range=(1, 4), preprocessor=last_line),
        make_pipeline(FunctionTransformer(sizes), StandardScaler()),
    )
    return make_pipeline(features, logistic()).fit(texts, labels).decision_function


def combined(columns, labels, class_weight="balanced"):
    return make_pipeline(StandardScaler(), logistic(1, class_weight)).fit(columns, labels).decision_function


def out_of_fold(fit, features, labels, folds):
    scores = np.empty(len(labels))
    for fold in np.unique(folds):
        scores[folds == fold] = fit(features[folds != fold], labels[folds != fold])(features[folds == fold])
    return scores


def mean_auc(scores, labels, folds):
    return np.mean([roc_auc_score(labels[folds == f], scores[folds == f]) for f in np.unique(folds)])


def nested(states, labels, folds, train, test):
    """Out-of-fold scores of the training rows, and scores of the test rows, at the best layer and then C."""
    inner = labels[train], folds[train]
    best = states[np.argmax([mean_auc(out_of_fold(ridge, own[train], *inner), *inner) for own in states])]
    paths = {C: out_of_fold(lambda x, y, C=C: probe(x, y, C), best[train], *inner) for C in CS}
    C = max(CS, key=lambda C: mean_auc(paths[C], *inner))
    return paths[C] / paths[C].std(), probe(best[train], labels[train], C)(best[test]) / paths[C].std()


def detectors(job):
    """Every row's scores, from fits on the kept rows: the first `count` of these, in this order."""
    labels, kept, count = job
    data = load(DATA)
    folds, texts = data["fold"], data["text"]
    plain = norm.ppf(rankdata([list(map(len, texts)), data["logprob"]], axis=1) / (len(labels) + 1)).T
    scores = np.empty((7, len(labels)))
    for fold in np.unique(folds):
        train, test = kept & (folds != fold), folds == fold
        inner, scores[0, test] = nested(data["states"], labels, folds, train, test)
        if count > 1:
            scores[1, test] = text_only(texts[train], labels[train])(texts[test])
        if count > 2:
            sign = np.sign(roc_auc_score(labels[train], data["logprob"][train]) - 0.5)
            scores[2, test] = sign * data["logprob"][test]
            text = out_of_fold(text_only, texts[train], labels[train], folds[train])
            known = np.column_stack([plain[train], text, inner])
            new = np.column_stack([plain[test], scores[1, test], scores[0, test]])
            for row, width in ((3, 1), (4, 3), (5, 4)):
                scores[row, test] = combined(known[:, :width], labels[train])(new[:, :width])
            scores[6, test] = combined(known[:, 3:], labels[train], None)(new[:, 3:])
    return scores[:count]


def bootstrap(scores):
    return resampled(load(DATA)["label"], scores)


def audit(processes):
    spread, labels, rng = mapper(processes), load(DATA)["label"], np.random.default_rng(0)
    groups = np.unique(load(DATA)["group_id"], return_inverse=True)[1]

    def run(_):
        firsts = [rng.permutation(groups.max() + 1)[groups] % 2 == 0 for _ in range(10)]
        halves, everything = (
            [half for first in firsts for half in (first, ~first)],
            np.ones(len(labels), bool),
        )
        quarters = [one & other for one in halves[:2] for other in halves[2:4]]
        jobs = [(labels, kept, 7) for kept in (everything, *halves)]
        jobs += [(labels, kept, 2) for kept in (*quarters, ~quarters[0], ~quarters[1])]
        jobs += [(rng.permutation(labels), everything, 1) for _ in range(20)]
        scores = list(spread(detectors, jobs))
        folds = load(DATA)["fold"]
        aucs = [[mean_auc(row, job[0], folds) for row in own] for job, own in zip(jobs, scores, strict=True)]
        drawn, refits = np.array(list(spread(bootstrap, scores[0][:6]))), np.array(aucs[1:21])[:, :6]
        drawn, refits = (np.vstack([own, own[5] - own[4]]) for own in (drawn, refits.T))
        errors = np.sqrt(drawn.var(axis=1) + ((refits[:, ::2] - refits[:, 1::2]) ** 2).mean(axis=1) / 2)
        curve = calibration_curve(labels, 1 / (1 + np.exp(-scores[0][6])), n_bins=10, strategy="quantile")
        return lambda: {
            "aucs": [*aucs[0][:3], aucs[0][5] - aucs[0][4]],
            "errors": errors,
            "calibration": curve,
        }

    return run
