"""`auc` and `evaluate`: one train slice, one test slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from analyses.data.splits import Fit, Pair
from analyses.data.targets import Target
from analyses.evaluation import first_error, metrics, refit
from analyses.evaluation.diagnostics import few_groups
from analyses.evaluation.engine import fits_of
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.measures.classes import confusion
from analyses.evaluation.metrics import Sample
from analyses.results import AucResult, Estimate, Roc, Spread
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.query import AucQuery


def _layers(
    experiment: Experiment, question: AucQuery, pairs: Sequence[Pair] = ()
) -> Mapping[Fit, Sequence[int]]:
    if question.test_layer is not None:
        experiment.examples.layers([question.test_layer])
    if question.layer != "cv":
        return experiment.at([question.layer], pairs)
    ranked = experiment.engine.ranked_layers(
        experiment.evaluator.pairs, experiment.examples.candidate_layers(question.layers)
    )
    return {fit: layers[:1] for fit, layers in ranked.items()}


class Answer(NamedTuple):
    result: AucResult
    sample: Sample  # what its figure was computed from
    refits: Array  # the figure on each of the halves


def auc(snapshot: Snapshot, question: AucQuery, execution: Execution) -> AucResult:
    return answer(snapshot, question, execution).result


def answer(snapshot: Snapshot, question: AucQuery, execution: Execution) -> Answer:
    control_key = [(question.control, question.control_where)] if question.control else []
    experiment = Experiment(snapshot, question, execution, control_key)
    examples, engine, pair, evaluator = (
        experiment.examples,
        experiment.engine,
        experiment.pair,
        experiment.evaluator,
    )
    is_binary = examples.target.kind == "binary"
    if question.control and not is_binary:
        raise InputError(
            f"control sets thresholds on negatives, and the task is {examples.target.kind}. Leave it out."
        )
    controls = [experiment.splitter.control_pair(pair, examples.slices[key]) for key in control_key]
    controls += [experiment.splitter.restricted(own, half) for own in controls for half in evaluator.halves]
    layers, pairs = _layers(experiment, question, controls), evaluator.pairs
    scores, probes = engine.run([*pairs, *controls], layers, question.test_layer)
    scores, control_scores = scores[: len(pairs)], scores[len(pairs) :]

    more: dict[str, Any] = {"metrics": {}, "chosen_C": experiment.chosen_C(probes)}
    cautions, is_logit = engine.cautions(controls[:1]), engine.family.gives_logits
    samples = [Sample(evaluator.pooled(own), evaluator.labels, evaluator.units, is_logit) for own in scores]
    if controls:
        other = Evaluator(experiment.splitter, controls[0], must_vary=False)
        samples = [
            replace(sample, control=Sample(other.pooled(own), other.labels, other.units))
            for sample, own in zip(samples, control_scores, strict=True)
        ]
        if question.bootstrap:
            clean = other.labels == 0
            cautions += few_groups(
                other.pair.test.name, other.labels[clean], examples.groups[other.rows[clean]]
            )
    test, resamples = samples[0], [question.bootstrap] + [0] * len(evaluator.halves)
    if not is_binary:
        more |= all_metrics(evaluator.target, samples, question.bootstrap, question.seed, question.interval)
    elif question.metrics or controls:
        reference = test.control or test
        if not len(negatives := reference.scores[reference.labels == 0]):
            raise InputError(
                f"The control slice {question.control!r} has no negatives. Choose one with label 0."
            )
        extra = metrics.EXTRA[examples.target.kind]
        each = [metrics.estimate(extra, *own, question.seed) for own in zip(samples, resamples, strict=True)]
        more["metrics"] = _as_asked(each, question.interval)
        more["roc"] = Roc.of(test.scores, test.labels)
        for fpr in metrics.FALSE_POSITIVE_RATES:
            cautions += metrics.few_above(negatives, fpr, question.control or pair.test.name)
    if is_binary and not question.scores_chains and first_error.applies(examples, pair, question.metrics):
        try:
            thresholds = [_step_thresholds(experiment, own, layers, question.test_layer) for own in pairs]
            each = [
                first_error.first_error_metrics(evaluator, *own)
                for own in zip(scores, thresholds, resamples, strict=True)
            ]
            more["metrics"].update(_as_asked(each, question.interval))
            cautions += first_error.cautions(evaluator)
        except InputError as error:
            message = f"First-error accuracy is left out, as its threshold cannot be set. {error}"
            cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, message))
    if question.repeats > 1:
        more["spread"] = _spread(snapshot, question, execution, evaluator.metric.of(test.scores, test.labels))
        if (
            pair.protocol == "held-out"
            and not (question.max_train or engine.family.uses_seed)
            and "cv" not in (question.layer, experiment.question.C)
        ):
            message = "A held-out question has no folds, so the seed cannot move its figure."
            cautions.append(Caution(WarningCode.OPTION_HAS_NO_EFFECT, message))
    layer = question.layer
    if layer == "cv":
        more["chosen_layers"] = chosen = [list(layers[fit]) for fit in pair.fits.values()]
        layer = chosen[0][0] if all(own == chosen[0] for own in chosen) else None
    result = experiment.result(scores, layer, cautions, question.test_layer, **more)
    return Answer(result, test, evaluator.values(scores[1:]))


def all_metrics(
    target: Target, samples: Sequence[Sample], bootstrap: int, seed: int, interval: str = "test"
) -> dict[str, Any]:
    """The fields of `Predictions`, from the test rows' sample and then one for each of any halves."""
    test, which = samples[0], metrics.all_of(target)
    each = [metrics.estimate(which, own, bootstrap * (own is test), seed) for own in samples]
    return {
        "names": list(target.names),
        "metrics": _as_asked(each, interval, {metric.name: metric.bounds for metric in which}),
        "chance_levels": {metric.name: metric.chance_for(test.labels) for metric in which},
        "confusion": confusion(test.scores, test.labels).tolist() if target.kind == "classes" else None,
    }


def _as_asked(
    each: Sequence[dict[str, Estimate]],
    interval: str,
    bounds: Mapping[str, tuple[float, float]] | None = None,
) -> dict[str, Estimate]:
    """Metrics with the question's interval, from those of each of the evaluator's pairs."""
    whole, *halves = each
    if interval == "test":
        return whole
    return {
        name: refit.widened(
            own,
            [half[name].value if name in half else np.nan for half in halves],
            *(bounds[name] if bounds else ()),
        )
        for name, own in whole.items()
    }


def _step_thresholds(
    experiment: Experiment, whole: Pair, layers: Mapping[Fit, Sequence[int]], test_layer: int | None
) -> dict[int, float]:
    """For each fold, from out-of-fold scores of its probe's own training rows."""
    outer = whole.fits
    inner = {fold: experiment.splitter.inner_pair(fit) for fold, fit in outer.items()}
    thresholds = {}
    for chosen in dict.fromkeys(tuple(layers[fit]) for fit in outer.values()):
        folds = [fold for fold, fit in outer.items() if tuple(layers[fit]) == chosen]
        pairs = [inner[fold] for fold in folds]
        scores, _ = experiment.engine.run(pairs, dict.fromkeys(fits_of(pairs), chosen), test_layer)
        for fold, pair, own in zip(folds, pairs, scores, strict=True):
            if (best := first_error.best_threshold(experiment.examples, pair.rows, own)) is None:
                raise InputError("The training rows do not hold both wrong and clean chains.")
            thresholds[fold] = best
    return thresholds


def _spread(snapshot: Snapshot, question: AucQuery, execution: Execution, first: float) -> Spread:
    aucs = [first]
    for seed in range(question.seed + 1, question.seed + question.repeats):
        experiment = Experiment(
            snapshot, question.model_copy(update={"seed": seed, "interval": "test"}), execution
        )
        (scores,), _ = experiment.engine.run(
            [experiment.pair], _layers(experiment, question), question.test_layer
        )
        aucs.append(float(experiment.evaluator.values([scores])[0]))
    return Spread(aucs=aucs, mean=float(np.mean(aucs)), sd=float(np.std(aucs, ddof=1)))
