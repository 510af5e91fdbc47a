"""`audit`: does a probe know anything that the text, its length and the model's confidence do not?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from analyses.data.splits import Fit, Pair, Subset
from analyses.data.targets import Target
from analyses.evaluation import refit
from analyses.evaluation.auditing import mistakes, unlabelled
from analyses.evaluation.auditing.kinds import Kinds
from analyses.evaluation.auditing.nested import NestedProbes
from analyses.evaluation.baselines.confidence import Confidence
from analyses.evaluation.baselines.length import lengths
from analyses.evaluation.baselines.stacking import Column, cross_fitted, measured, stacked
from analyses.evaluation.baselines.text import NO_TEXT, TextBaseline
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.results import AuditResult, Detector, Estimate, verdict_of
from analyses.results.audit import BASELINES, COMBINED, WITH_PROBE
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, warning_fields
from featurestore.query import AuditQuery, described

_SHUFFLES = 20  # the fewest that can give a p-value below 0.05
_CS, _THINNED_CS = (1e-3, 1e-2, 1e-1, 1.0), (1e-3, 1e-1)
_FLOPS = 2.6e12  # what the Gram matrices of the choice of layer may take
_LEAST_LAYERS = 5


def _candidates(experiment: Experiment, asked: Sequence[int] | None) -> tuple[list[int], bool]:
    """The layers, and whether the data is so large that they are thinned: evenly, down from the last."""
    layers, width = experiment.examples.layers(asked), experiment.examples.selection.width
    rows = 0.3 * len(experiment.pair.train.rows)  # in an inner fit of a half, of which a layer has 200
    most = max(_LEAST_LAYERS, int(_FLOPS / (200 * rows * width * min(rows, width))))
    most = _LEAST_LAYERS if experiment.engine.family.network else most
    if asked is not None or len(layers) <= most:
        return layers, False
    return layers[::-1][:: -(-len(layers) // most)][::-1], True


def _shares(experiment: Experiment) -> dict[float, list[Pair]]:
    """The pair with other shares of its training groups than a half, made by crossing two of the splits."""
    splitter, pair, halves = experiment.splitter, experiment.pair, experiment.evaluator.halves
    quarters = [one.is_kept & other.is_kept for one in halves[:2] for other in halves[2:4]]
    subsets = {0.25: map(Subset, quarters), 0.75: (Subset(~quarter) for quarter in quarters[:2])}
    return {
        share: [splitter.restricted(pair, own) for own in each if refit.can_fit(splitter, pair, own, 1)]
        for share, each in subsets.items()
    }


def _detector(found: Estimate | None) -> Detector | None:
    return Detector(auc=found.value, ci_low=found.ci_low, ci_high=found.ci_high) if found else None


def _baselines(
    experiment: Experiment, text: TextBaseline | None, confidence: Confidence
) -> tuple[dict[str, list[Array]], list[Column]]:
    """Each baseline's scores on the evaluator's pairs, and the columns that combine them."""
    engine, pairs, rows = experiment.engine, experiment.evaluator.pairs, experiment.pair.train.rows
    scores, columns = {}, [measured(engine, own, rows) for own in lengths(experiment.examples, rows)]
    if columns:
        scores["length"] = [stacked(engine, pair, columns) for pair in pairs]
    if text:
        scores["text"] = [pair.gathered(text.scores) for pair in pairs]
        columns.append(cross_fitted(engine, text.scores))
    for field in confidence.fields:
        name = "confidence" if field == confidence.field else f"confidence: {field}"
        scores[name] = [confidence.scores(pair, field) for pair in pairs]
        columns.append(measured(engine, confidence.doubt(field), rows))
    return scores, columns


def _shuffled_labels(experiment: Experiment) -> tuple[list[Target], list[Caution]]:
    try:
        return shuffles(experiment, _SHUFFLES)
    except InputError as error:
        return [], [Caution(WarningCode.SHUFFLES_LEFT_OUT, str(error))]


def audit(snapshot: Snapshot, question: AuditQuery, execution: Execution) -> AuditResult:
    experiment = Experiment(snapshot, question.question(), execution)
    examples, engine, evaluator = experiment.examples, experiment.engine, experiment.evaluator
    pair, pairs, labels, truth = experiment.pair, evaluator.pairs, evaluator.labels, examples.target
    kinds = Kinds(experiment, question.by) if question.by else None
    shares, (shuffled, cautions) = _shares(experiment), _shuffled_labels(experiment)
    layers, is_thinned = _candidates(experiment, question.layers)
    Cs = () if not engine.family.takes_C else _THINNED_CS if is_thinned else _CS
    every = [*pairs, *shares[0.25], *shares[0.75], *(kinds.pairs if kinds else ())]
    chosen = NestedProbes(engine, layers, Cs).run(
        [(own, truth) for own in every] + [(pair, y) for y in shuffled]
    )

    def probe_scores(own: Pair, target: Target = truth) -> Array:
        return own.gathered(lambda fit, _: chosen[fit, target].scores)

    def probe(fit: Fit, _: Array) -> tuple[Array, Array]:
        return chosen[fit, truth].inner, chosen[fit, truth].scores

    text, confidence = TextBaseline.of(engine, pair), Confidence(examples, pair)
    baselines, columns = _baselines(experiment, text, confidence)
    scores = {"probe": list(map(probe_scores, pairs)), **baselines}
    scores[COMBINED] = [stacked(engine, own, columns) for own in pairs]
    scores[WITH_PROBE] = [stacked(engine, own, [*columns, probe]) for own in pairs]
    found: dict[str, Any] = {name: _detector(evaluator.estimate(own)) for name, own in scores.items()}
    gain = evaluator.difference(scores[WITH_PROBE], scores[COMBINED])
    detectors = {"probe": found.pop("probe"), "text": found.pop("text", Detector())}
    detectors |= {"confidence": found.pop("confidence")} if confidence.field else {}

    curve = [
        {
            "share": share,
            "n_train": round(np.mean([len(fit.rows) for fit in fits_of(own)])),
            "probe": float(np.mean(evaluator.values([probe_scores(one) for one in own]))),
            "text": text and float(np.mean(evaluator.values([one.gathered(text.scores) for one in own]))),
        }
        for share, own in sorted({**shares, 0.5: pairs[1:], 1.0: [pair]}.items())
        if own
    ]
    chance = [
        AUC.of(evaluator.pooled(probe_scores(pair, target)), evaluator.pooled_labels(target.values))
        for target in shuffled
    ]
    probabilities = expit(evaluator.pooled(stacked(engine, pair, [probe], balanced=False)))
    held_out = list(map(probe_scores, kinds.pairs)) if kinds else []
    cautions += experiment.cautions() + confidence.cautions() + (kinds.cautions() if kinds else [])
    cautions += [] if text else [NO_TEXT]
    reasons = unlabelled.count_by_reason(examples, pair.train, question.train_where)
    n_unlabelled = sum(reasons.values())
    return AuditResult(
        query=described(question),
        datasets=examples.provenance(),
        **warning_fields(cautions),
        verdict=verdict_of(detectors["probe"], gain),
        missing_baselines=[name for name in BASELINES if name not in scores],
        detectors=detectors,
        others=found,
        gain=gain,
        shuffled=against_chance("shuffled labels", chance, detectors["probe"].auc) if chance else None,
        confidence_field=confidence.field,
        label_means=examples.meaning(pair.train.datasets[0]),
        level="chain" if experiment.question.scores_chains else "row",
        n_rows=len(labels),
        n_positive=int(labels.sum()),
        n_groups=len(np.unique(examples.groups[pair.rows])),
        n_unlabelled=n_unlabelled,
        unlabelled_share=n_unlabelled / (n_unlabelled + len(pair.train.rows)),
        unlabelled=reasons,
        layers=layers,
        Cs=list(Cs),
        is_thinned=is_thinned,
        choices=[
            {"fold": fold, "layer": chosen[fit, truth].layer, "C": chosen[fit, truth].C}
            for fold, fit in pair.fits.items()
        ],
        learning_curve=curve,
        calibration=mistakes.calibration(probabilities, labels),
        brier=float(np.mean((probabilities - labels) ** 2)),
        worst=mistakes.worst(
            examples, evaluator.rows, labels, evaluator.pooled(scores["probe"][0]), probabilities
        ),
        kinds=kinds.table(scores, held_out) if kinds else [],
        within_kinds=_detector(kinds.within(scores["probe"])) if kinds else None,
        kinds_held_out=_detector(kinds.overall(held_out)) if kinds else None,
    )
