"""Ridge and multinomial sweeps in scikit-learn: at its usual settings or, to check ours by, with `tight` ones."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.pools import mapper
from benchmarks.script_probes import load


def _predicted(task, job):
    (layer, fold), data, is_tight = job, load("scratch/targets"), task.get("tight")
    states, inside = data["states"][layer].astype("float64" if is_tight else "float32"), data["fold"] == fold
    solver = {"tol": 1e-7, "max_iter": 20_000} if is_tight else {"max_iter": 1000}
    model = make_pipeline(
        StandardScaler(),
        PCA(256, svd_solver="full" if is_tight else "auto", random_state=0),
        RidgeCV(np.logspace(-2, 7, 10))
        if task["task"] == "number"
        else LogisticRegression(class_weight="balanced", **solver),
    )
    return model.fit(states[~inside], data[task["task"]][~inside]).predict(states[inside])


def sweep(processes=1):
    each = mapper(processes, load, "scratch/targets")

    def run(task):
        data, jobs = load("scratch/targets"), [(layer, fold) for layer in task["layers"] for fold in range(5)]
        true = data[task["task"]][np.argsort(data["fold"], kind="stable")]
        predicted = np.concatenate(each(partial(_predicted, task), jobs)).reshape(-1, len(true))
        values = [(r2_score if task["task"] == "number" else accuracy_score)(true, own) for own in predicted]
        return lambda: {"values": values}

    return run
