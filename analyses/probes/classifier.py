"""Any scikit-learn classifier or regressor, on standardised principal components."""

import hashlib

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.utils.validation import has_fit_parameter

from analyses.data.targets import Target
from analyses.probes.probe import NEVER, Probe
from analyses.probes.training import Family, TrainingSet
from analyses.solvers.reduction import Reduction
from analyses.utils.arrays import Array
from featurestore.errors import InputError


def _decisions(classifier: BaseEstimator, target: Target, reduced: Array) -> Array:
    """The scores of a classifier that was fitted to this target."""
    if target.kind == "number":
        return np.asarray(classifier.predict(reduced), dtype=np.float64).reshape(len(reduced), -1)
    if hasattr(classifier, "decision_function") and (
        target.kind == "binary" or not hasattr(classifier, "predict_proba")
    ):
        logs = np.asarray(classifier.decision_function(reduced), dtype=np.float64)
        logs = np.column_stack([np.zeros(len(logs)), logs]) if logs.ndim == 1 else logs
    else:
        logs = np.log(np.maximum(classifier.predict_proba(reduced).astype(np.float64), 1e-300))
    if target.kind == "binary":
        return logs[:, 1] - logs[:, 0]
    every = np.full((len(logs), len(target.names)), NEVER)
    every[:, np.unique(target.values)] = logs
    return log_softmax(every, axis=1)


def _probe(classifier: BaseEstimator, target: Target, mean: Array, scale: Array, axes: Array | None) -> Probe:
    first_scores: dict[bytes, object] = {}

    def score(raw: Array) -> Array:
        scaled = (raw - mean) / scale
        scores = _decisions(classifier, target, scaled if axes is None else scaled @ axes)
        # A classifier may round a row by where it lies in the batch, so equal rows take the first one's score.
        keys = (hashlib.sha256(row + 0.0).digest() for row in raw)  # adding 0 drops the sign of a zero
        return np.array(list(map(first_scores.setdefault, keys, scores.tolist())))

    return Probe(score)


def _seeded(prototype: BaseEstimator, seed: int) -> BaseEstimator:
    """A clone in which the seed fills every `random_state` that was left unset, in nested parts too."""
    classifier = clone(prototype)
    for name, value in classifier.get_params().items():
        if name.rpartition("__")[2] == "random_state" and value is None:
            classifier.set_params(**{name: seed})
        elif hasattr(value, "get_n_splits") and getattr(value, "random_state", seed) is None:
            value.random_state = seed  # a splitter, which get_params does not look into
    return classifier


def family(prototype: BaseEstimator) -> Family:
    """Each fit is of a clone of `prototype`."""
    tells_its_kind = hasattr(prototype, "__sklearn_tags__") or isinstance(prototype, BaseEstimator)
    tasks = ("number",) if tells_its_kind and is_regressor(prototype) else ("binary", "classes")
    if "number" not in tasks and not any(
        hasattr(prototype, name) for name in ("decision_function", "predict_proba")
    ):
        raise InputError(
            f"{prototype!r:.80} gives no scores. Use one with decision_function or predict_proba."
        )

    def fit(data: TrainingSet, target: Target, C: float) -> Probe:
        if data.row_weights is not None and not has_fit_parameter(prototype, "sample_weight"):
            raise InputError(
                f"{prototype!r:.80} takes no sample_weight, so chains cannot weigh equally. Use another."
            )
        extra = {} if data.row_weights is None else {"sample_weight": data.row_weights}

        def on(reduction: Reduction) -> Probe:
            values = target.values[:, 0] if target.values.shape[1:] == (1,) else target.values
            fitted = _seeded(prototype, data.options.seed).fit(reduction.matrix.whole(), values, **extra)
            return _probe(fitted, target, reduction.scaled.mean, reduction.scaled.scale, reduction.axes)

        return data.reduced(on)

    return Family(fit, uses_seed=True, gives_logits=hasattr(prototype, "predict_proba"), tasks=tasks)
