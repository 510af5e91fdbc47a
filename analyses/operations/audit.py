"""`audit`: does a probe know anything that the baselines do not?"""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import mode
from typing import Any

import numpy as np
from scipy.special import expit

from analyses.data.splits import Pair, Subset
from analyses.evaluation import baselines
from analyses.evaluation.audit.detectors import Detectors
from analyses.evaluation.audit.kinds import Kinds
from analyses.evaluation.audit.nested import NestedProbes, candidates
from analyses.evaluation.audit.rows import (
    calibration,
    count_by_reason,
    sources,
    worst,
)
from analyses.evaluation.baselines.base import Scorer
from analyses.evaluation.diagnostics import reversed_baseline
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.operations.transfers import transfers
from analyses.results.audit import COMBINED, WITH_PROBE, AuditResult, Detector, verdict_of
from analyses.results.transfers import TransferResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.query import AuditQuery, described

_SHUFFLES = 20  # the fewest that can give a p-value below 0.05


def _shares(experiment: Experiment) -> dict[float, list[Pair]]:
    """The pair on shares of its training groups. Quarters are made by crossing two of the splits into halves."""
    splitter, pair, halves = experiment.splitter, experiment.pair, experiment.evaluator.halves
    quarters = [one.is_kept & other.is_kept for one in halves[:2] for other in halves[2:4]]

    def on(subsets: Sequence[Array]) -> list[Pair]:
        return [splitter.restricted(pair, one) for one in map(Subset, subsets) if splitter.can_fit(pair, one)]

    return {
        0.25: on(quarters),
        0.5: experiment.evaluator.pairs[1:],
        0.75: on([~quarter for quarter in quarters[:2]]),
        1.0: [pair],
    }


def _learning_curve(
    experiment: Experiment, shares: Mapping[float, Sequence[Pair]], scorers: Mapping[str, Scorer]
) -> list[dict[str, Any]]:
    def mean_auc(name: str, pairs: Sequence[Pair]) -> float:
        return float(np.mean([experiment.evaluator.value(pair.gathered(scorers[name])) for pair in pairs]))

    return [
        {
            "share": share,
            "n_train": round(np.mean([len(fit.rows) for fit in fits_of(pairs)])),
            **{name: mean_auc(name, pairs) if name in scorers else None for name in ("probe", "text")},
        }
        for share, pairs in shares.items()
        if pairs
    ]


def _not_run(experiment: Experiment, detectors: Detectors) -> dict[str, Any]:
    """The strong baselines that the data could have, or has in part, and the commands that add those which it can."""
    examples, datasets = experiment.examples, experiment.pair.train.datasets
    has_text = "text" in detectors.baselines
    can_add = {
        "p_true": all(item.states.source for item in datasets),
        "consistency": all(item.states.responses for item in datasets),
        "embedding": has_text,
        "judge": has_text and examples.target_name == "label",
    }
    held = {name for item in datasets for name in (*item.metadata.baselines, *item.metadata.extra_types)}
    names = [
        kind.name
        for kind in baselines.STRONG
        if kind.name not in detectors.baselines
        and (can_add.get(kind.name) or held & {kind.name, *list(getattr(kind, "fields", ()))[-1:]})
    ]
    has_models, commands = len({item.model for item in examples.snapshot.datasets}) > 1, []
    for item in datasets:
        if lacking := [name for name in names if can_add.get(name) and name not in item.metadata.baselines]:
            words = ["ingest", "baselines", item.name, "--only", ",".join(lacking)]
            words += ["--judge", "MODEL"] if "judge" in lacking else []
            commands.append(shlex.join(words + (["--model", item.model] if has_models else [])))
    return {"not_run": names, "commands": commands}


def audit(snapshot: Snapshot, query: AuditQuery, execution: Execution) -> AuditResult | TransferResult:
    if query.is_transfer:
        return transfers(snapshot, query, execution)
    experiment = Experiment(snapshot, query.cross_fit(), execution, for_differences=True)
    examples, evaluator, pair = experiment.examples, experiment.evaluator, experiment.pair
    kinds, shares = Kinds(experiment, query.by) if query.by else None, _shares(experiment)
    try:
        shuffled, cautions = shuffles(experiment, _SHUFFLES)
    except InputError as error:
        shuffled, cautions = [], [Caution(WarningCode.SHUFFLES_LEFT_OUT, str(error))]
    layers, Cs, is_thinned = candidates(experiment, query.layers)
    pairs = [*experiment.pairs, *shares[0.25], *shares[0.75], *(kinds.pairs if kinds else ())]
    trials = [(one, examples.target) for one in pairs] + [(pair, target) for target in shuffled]
    probes = NestedProbes(experiment.engine, trials, layers, Cs)

    detectors = Detectors(experiment, probes, query.baseline or ())
    if text := detectors.baselines.get("text"):
        text.prepare(fits_of([*shares[0.25], *shares[0.75]]))
    scores = {name: evaluator.scores(scorer) for name, scorer in detectors.scorers.items()}
    estimates = {name: evaluator.estimate(of_pairs) for name, of_pairs in scores.items()}
    aucs = {name: Detector.of(estimate) for name, estimate in estimates.items()}
    cautions += [
        caution for name in detectors.baselines for caution in reversed_baseline(name, estimates[name])
    ]
    leading = dict.fromkeys(["probe", "text", *(name for name in detectors.baselines if name != "length")])
    gain = evaluator.difference(
        scores[WITH_PROBE], scores[COMBINED], detectors.unscored(*detectors.baselines)
    )
    observed = scores["probe"][0]
    chance = [evaluator.value(pair.gathered(partial(detectors.probe, shuffled=y)), y) for y in shuffled]
    probabilities = expit(evaluator.pooled(pair.gathered(detectors.log_odds)))
    by_kind: dict[str, Any] = {}
    if kinds:
        by_kind = kinds.result_fields(scores, [one.gathered(detectors.probe) for one in kinds.pairs])
        cautions += kinds.cautions()
    reasons, labels = count_by_reason(examples, pair.train, query.train_where), evaluator.labels
    n_unlabelled = sum(reasons.values())
    choices = {fold: probes[fit, examples.target] for fold, fit in pair.fits.items()}
    return AuditResult(
        **experiment.result_fields([], cautions + detectors.cautions) | {"query": described(query)},
        verdict=verdict_of(aucs["probe"], gain),
        missing_baselines=[kind.name for kind in baselines.BASELINES if kind.name not in detectors.baselines],
        detectors={name: aucs.get(name, Detector()) for name in leading},
        others={name: auc for name, auc in aucs.items() if name not in leading},
        gain=gain,
        leads={
            name: evaluator.difference(scores["probe"], scores[name], one.unscored)
            for name, one in detectors.baselines.items()
        },
        unscored={
            name: share
            for name in detectors.baselines
            if (share := float(np.isin(pair.rows, detectors.unscored(name)).mean()))
        },
        **_not_run(experiment, detectors),
        cascade=detectors.cascade(aucs),
        **sources(examples),
        cost={"probe": 0} | {name: baseline.cost for name, baseline in detectors.baselines.items()},
        shuffled=against_chance("shuffled labels", chance, evaluator.value(observed)) if chance else None,
        confidence_field=mode(getattr(detectors.baselines.get("confidence"), "chosen", [None])),
        label_means=examples.meaning(pair.train.datasets[0]),
        level="chain" if experiment.query.scores_chains else "row",
        n_rows=len(labels),
        n_positive=int(labels.sum()),
        n_groups=len(np.unique(examples.groups[pair.rows])),
        n_unlabelled=n_unlabelled,
        unlabelled_share=n_unlabelled / (n_unlabelled + len(pair.train.rows)),
        unlabelled=reasons,
        layers=layers,
        Cs=list(Cs),
        is_thinned=is_thinned,
        choices=[{"fold": fold, "layer": chosen.layer, "C": chosen.C} for fold, chosen in choices.items()],
        learning_curve=_learning_curve(experiment, shares, detectors.scorers),
        calibration=calibration(probabilities, labels),
        brier=float(np.mean((probabilities - labels) ** 2)),
        worst=worst(examples, evaluator.rows, labels, evaluator.pooled(observed), probabilities),
        **by_kind,
    )
