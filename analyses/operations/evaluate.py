"""`evaluate`, `auc` and `ensemble`: one train slice and one test slice. `auc` is `evaluate` for a binary target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from analyses.data.cautions import split_cautions
from analyses.data.splits import Fit
from analyses.evaluation import first_error, metrics
from analyses.evaluation.diagnostics import POOLING_GAP, without_interval
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
from analyses.results import AucResult, Roc, Spread
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.query import AucQuery, EnsembleQuery

_FEW_ABOVE = 10
_OF_RAW_SCORES = ("accuracy", "brier")  # the other binary metrics only rank the rows


class Evaluation(NamedTuple):
    result: AucResult
    evaluator: Evaluator
    scores: list[Array]  # of the evaluator's pairs


def _layers(experiment: Experiment) -> Mapping[Fit, Sequence[int]]:
    query = experiment.query
    if query.test_layer is not None:
        experiment.examples.layers([query.test_layer])
    return experiment.best_layers(query.layers, 1) if query.layer == "cv" else experiment.at([query.layer])


def _binary_metrics(
    experiment: Experiment, samples: list[metrics.Sample], cautions: list[Caution]
) -> dict[str, Any]:
    """From a sample for each of the evaluator's pairs."""
    query, test, ranked = experiment.query, samples[0], samples
    if metrics.AUC.weighted(test).value - metrics.AUC.of(test.scores, test.labels) > POOLING_GAP:
        message = (
            "Each fold's probe has its own offset and scale on these rows, so their scores were standardised by "
            "fold for the ROC curve, the average precision and the TPRs."
        )
        cautions.append(Caution(WarningCode.FOLDS_DISAGREE, message))
        ranked = [sample.standardised() for sample in samples]
    n_negatives = ((test.control or test).labels == 0).sum()
    if not n_negatives:
        raise InputError(f"The control slice {query.control!r} has no negatives. Choose one with label 0.")
    if rough := [fpr for fpr in metrics.FALSE_POSITIVE_RATES if fpr * n_negatives < _FEW_ABOVE]:
        message = (
            f"Fewer than {_FEW_ABOVE} of the {n_negatives} negatives of {query.control or experiment.pair.test.name} "
            f"lie above the threshold for a false-positive rate of {max(rough):.0%}, so the TPR there is rough. "
            f"It takes about {_FEW_ABOVE / max(rough):.0f} negatives."
        )
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    estimates: dict[str, Any] = {}
    for metric in metrics.EXTRA["binary"]:
        whole, *halves = samples if metric.name in _OF_RAW_SCORES else ranked
        refits = halves if experiment.evaluator.refits else None
        estimates |= metrics.estimate([metric], whole, query.bootstrap, query.seed, refits)
    return {"metrics": estimates, "roc": Roc.of(ranked[0].scores, test.labels)}


def _spread(snapshot: Snapshot, query: AucQuery, execution: Execution, first: float) -> Spread:
    values = [first]
    for seed in range(query.seed + 1, query.seed + query.repeats):
        experiment = Experiment(snapshot, query.model_copy(update={"seed": seed, "bootstrap": 0}), execution)
        (scores,), _ = experiment.engine.run([experiment.pair], _layers(experiment), query.test_layer)
        values.append(experiment.evaluator.value(scores))
    return Spread(aucs=values, mean=float(np.mean(values)), sd=float(np.std(values, ddof=1)))


def evaluation(
    snapshot: Snapshot, query: AucQuery, execution: Execution, for_differences: bool = False
) -> Evaluation:
    control_keys = [(query.control, query.control_where)] if query.control else []
    experiment = Experiment(snapshot, query, execution, control_keys, for_differences)
    examples, splitter, engine = experiment.examples, experiment.splitter, experiment.engine
    pair, evaluator, kind = experiment.pair, experiment.evaluator, examples.target.kind
    control, pairs, cautions = None, evaluator.pairs, []
    if query.control:
        if kind != "binary":
            raise InputError(f"control sets thresholds on negatives, and the task is {kind}. Leave it out.")
        control = Evaluator(splitter, splitter.control_pair(pair, examples.slices[control_keys[0]]))
        control.halves = evaluator.halves
        pairs, cautions = pairs + control.pairs, list(split_cautions(splitter, [control.pair]))
    layers, n_pairs = _layers(experiment), len(evaluator.pairs)
    scores, probes = engine.run(pairs, layers, query.test_layer)
    controls = [control.sample(one) for one in scores[n_pairs:]] if control else [None] * n_pairs
    scores = scores[:n_pairs]
    samples = [
        replace(evaluator.sample(one), is_logit=engine.family.gives_logits, control=negatives)
        for one, negatives in zip(scores, controls, strict=True)
    ]

    fields: dict[str, Any] = {"metrics": {}, "chosen_C": experiment.chosen_C(probes)}
    if kind != "binary":
        fields |= metrics.all_metrics(evaluator.target, samples, query.bootstrap, query.seed, query.interval)
    elif query.metrics or control:
        fields |= _binary_metrics(experiment, samples, cautions)
    if kind == "binary" and not query.scores_chains and first_error.applies(examples, pair, query.metrics):
        try:
            fields["metrics"] |= first_error.metrics(experiment, scores, layers)
        except InputError as error:
            message = f"First-error accuracy is left out, as its threshold cannot be set. {error}"
            cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, message))
    if query.repeats > 1:
        fields["spread"] = _spread(snapshot, query, execution, evaluator.value(scores[0]))
        if pair.protocol == "held-out" and not np.ptp(fields["spread"].aucs):
            message = "A held-out test has no folds, so the seed does not move its result."
            cautions.append(Caution(WarningCode.OPTION_HAS_NO_EFFECT, message))
    if query.bootstrap and (evaluator.halves or not evaluator.refits):
        cautions += without_interval(fields["metrics"])
    layer = query.layer
    if layer == "cv":
        fields["chosen_layers"] = chosen = [layers[fit] for fit in pair.fits.values()]
        layer = chosen[0][0] if all(one == chosen[0] for one in chosen) else None
    return Evaluation(
        experiment.result(scores, layer, cautions, query.test_layer, **fields), evaluator, scores
    )


def evaluate(snapshot: Snapshot, query: AucQuery, execution: Execution) -> AucResult:
    return evaluation(snapshot, query, execution).result


def ensemble(snapshot: Snapshot, query: EnsembleQuery, execution: Execution) -> AucResult:
    experiment = Experiment(snapshot, query, execution)
    engine, pairs, layers = (
        experiment.engine,
        experiment.pairs,
        sorted(experiment.examples.layers(query.layers)),
    )
    chosen = (
        experiment.best_layers(query.layers, query.top) if query.method == "top" else experiment.at(layers)
    )
    used = [chosen[fit] for fit in experiment.pair.fits.values()]
    if query.method == "mean":
        by_layer = engine.each_layer(
            lambda layer: engine.run(pairs, experiment.at([layer]))[0], layers, pairs
        )
        return experiment.result(list(np.mean(by_layer, axis=0)), None, chosen_layers=used)
    scores, probes = engine.run(pairs, chosen)
    return experiment.result(scores, None, chosen_layers=used, chosen_C=experiment.chosen_C(probes))
