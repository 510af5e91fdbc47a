"""`evaluate`, `auc` and `ensemble`: one train slice and one test slice. `auc` is `evaluate` for a binary target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from analyses.data.splits import Fit, Pair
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


def _layers(experiment: Experiment, pairs: Sequence[Pair] = ()) -> Mapping[Fit, Sequence[int]]:
    query, examples = experiment.query, experiment.examples
    if query.test_layer is not None:
        examples.layers([query.test_layer])
    if query.layer != "cv":
        return experiment.at([query.layer], pairs)
    ranked = experiment.engine.ranked_layers(
        experiment.evaluator.pairs, examples.candidate_layers(query.layers)
    )
    return {fit: layers[:1] for fit, layers in ranked.items()}


def _standardised(sample: metrics.Sample) -> metrics.Sample:
    """With each probe's scores at mean 0 and SD 1 on its test rows, and the control's moved alike."""

    def moved(rows: metrics.Sample) -> metrics.Sample:
        scores = rows.scores.copy()
        for fold in np.unique(np.asarray(sample.folds)):
            tested, is_its = sample.scores[sample.folds == fold], rows.folds == fold
            scores[is_its] = (scores[is_its] - tested.mean()) / (tested.std() or 1)
        return replace(rows, scores=scores)

    return replace(moved(sample), control=sample.control and moved(sample.control))


def _binary_metrics(
    experiment: Experiment, samples: list[metrics.Sample], cautions: list[Caution]
) -> dict[str, Any]:
    """From a sample for each of the evaluator's pairs."""
    query, test, ranked = experiment.query, samples[0], samples
    gap = metrics.AUC.weighted(test).value - metrics.AUC.of(test.scores, test.labels)
    if gap > POOLING_GAP:
        message = (
            "Each fold's probe has its own offset and scale on these rows, so their scores were standardised by "
            "fold for the ROC curve, the average precision and the TPRs."
        )
        cautions.append(Caution(WarningCode.FOLDS_DISAGREE, message))
        ranked = list(map(_standardised, samples))
    reference = ranked[0].control or ranked[0]
    if not (n_negatives := (reference.labels == 0).sum()):
        raise InputError(f"The control slice {query.control!r} has no negatives. Choose one with label 0.")
    if rough := [fpr for fpr in metrics.FALSE_POSITIVE_RATES if fpr * n_negatives < _FEW_ABOVE]:
        message = (
            f"Fewer than {_FEW_ABOVE} of the {n_negatives} negatives of {query.control or experiment.pair.test.name} "
            f"lie above the threshold for a false-positive rate of {max(rough):.0%}, so the TPR there is rough. "
            f"It takes about {_FEW_ABOVE / max(rough):.0f} negatives."
        )
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    estimates = {}
    for metric in metrics.EXTRA["binary"]:
        whole, *halves = samples if metric.name in _OF_RAW_SCORES else ranked
        refits = halves if experiment.evaluator.refits else None
        estimates |= metrics.estimate([metric], whole, query.bootstrap, query.seed, refits)
    return {"metrics": estimates, "roc": Roc.of(ranked[0].scores, test.labels)}


def _spread(snapshot: Snapshot, query: AucQuery, execution: Execution, first: float) -> Spread:
    values = [first]
    for seed in range(query.seed + 1, query.seed + query.repeats):
        experiment = Experiment(snapshot, query.model_copy(update={"seed": seed, "bootstrap": 0}), execution)
        scores, _ = experiment.engine.run([experiment.pair], _layers(experiment), query.test_layer)
        values += experiment.evaluator.values(scores).tolist()
    return Spread(aucs=values, mean=float(np.mean(values)), sd=float(np.std(values, ddof=1)))


def evaluation(snapshot: Snapshot, query: AucQuery, execution: Execution) -> Evaluation:
    control_keys = [(query.control, query.control_where)] if query.control else []
    experiment = Experiment(snapshot, query, execution, control_keys)
    examples, splitter, engine = experiment.examples, experiment.splitter, experiment.engine
    pair, evaluator, kind = experiment.pair, experiment.evaluator, examples.target.kind
    if query.control and kind != "binary":
        raise InputError(f"control sets thresholds on negatives, and the task is {kind}. Leave it out.")
    other = None
    if query.control:
        other = Evaluator(
            splitter, splitter.control_pair(pair, examples.slices[control_keys[0]]), must_vary=False
        )
    controls = (
        [other.pair, *(splitter.restricted(other.pair, half) for half in evaluator.halves)] if other else []
    )
    layers, n_pairs = _layers(experiment, controls), len(evaluator.pairs)
    scores, probes = engine.run([*evaluator.pairs, *controls], layers, query.test_layer)
    scores, control_scores = scores[:n_pairs], scores[n_pairs:]

    fields: dict[str, Any] = {"metrics": {}, "chosen_C": experiment.chosen_C(probes)}
    cautions = engine.cautions(controls[:1])
    samples = [
        replace(evaluator.sample(one, evaluator.units), is_logit=engine.family.gives_logits) for one in scores
    ]
    if other:
        samples = [
            replace(sample, control=other.sample(one, other.units))
            for sample, one in zip(samples, control_scores, strict=True)
        ]
    if kind != "binary":
        fields |= metrics.all_metrics(evaluator.target, samples, query.bootstrap, query.seed, query.interval)
    elif query.metrics or controls:
        fields |= _binary_metrics(experiment, samples, cautions)
    if kind == "binary" and not query.scores_chains and first_error.applies(examples, pair, query.metrics):
        try:
            fields["metrics"] |= first_error.metrics(experiment, scores, layers)
        except InputError as error:
            message = f"First-error accuracy is left out, as its threshold cannot be set. {error}"
            cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, message))
    if query.repeats > 1:
        fields["spread"] = _spread(snapshot, query, execution, evaluator.values(scores[:1])[0])
        if pair.protocol == "held-out" and not np.ptp(fields["spread"].aucs):
            message = "A held-out test has no folds, so the seed does not move its result."
            cautions.append(Caution(WarningCode.OPTION_HAS_NO_EFFECT, message))
    if query.bootstrap and (evaluator.halves or not evaluator.refits):
        cautions += without_interval(fields["metrics"])
    layer = query.layer
    if layer == "cv":
        fields["chosen_layers"] = chosen = [list(layers[fit]) for fit in pair.fits.values()]
        layer = chosen[0][0] if all(one == chosen[0] for one in chosen) else None
    return Evaluation(
        experiment.result(scores, layer, cautions, query.test_layer, **fields), evaluator, scores
    )


def evaluate(snapshot: Snapshot, query: AucQuery, execution: Execution) -> AucResult:
    return evaluation(snapshot, query, execution).result


def ensemble(snapshot: Snapshot, query: EnsembleQuery, execution: Execution) -> AucResult:
    experiment = Experiment(snapshot, query, execution)
    examples, engine, pairs = experiment.examples, experiment.engine, experiment.evaluator.pairs
    layers = sorted(
        examples.candidate_layers(query.layers) if query.method == "top" else examples.layers(query.layers)
    )
    chosen, chosen_C = experiment.at(layers), None
    if query.method == "top":
        chosen = {fit: sorted(best[: query.top]) for fit, best in engine.ranked_layers(pairs, layers).items()}
    if query.method == "mean":
        by_layer = engine.each_layer(
            lambda layer: engine.run(pairs, experiment.at([layer]))[0], layers, pairs
        )
        scores = list(np.mean(by_layer, axis=0))
    else:
        scores, probes = engine.run(pairs, chosen)
        chosen_C = experiment.chosen_C(probes)
    used = [chosen[fit] for fit in experiment.pair.fits.values()]
    return experiment.result(scores, None, chosen_layers=used, chosen_C=chosen_C)
