"""`audit`: does a probe know anything that the text, its length and the model's confidence do not?"""

from collections.abc import Sequence
from functools import partial
from statistics import mode
from typing import Any

import numpy as np
from scipy.special import expit

from analyses.data.splits import Fit, Pair, Subset
from analyses.data.targets import Target
from analyses.evaluation import baselines, refit
from analyses.evaluation.audit import mistakes, unlabelled
from analyses.evaluation.audit.kinds import Kinds
from analyses.evaluation.audit.nested import NestedProbes
from analyses.evaluation.baselines.base import Scorer
from analyses.evaluation.baselines.stacking import stacked
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.results import AuditResult, Detector
from analyses.results.audit import COMBINED, WITH_PROBE, verdict_of
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode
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
        share: [
            splitter.restricted(pair, subset) for subset in each if refit.can_fit(splitter, pair, subset, 1)
        ]
        for share, each in subsets.items()
    }


def _shuffled_labels(experiment: Experiment) -> tuple[list[Target], list[Caution]]:
    try:
        return shuffles(experiment, _SHUFFLES)
    except InputError as error:
        return [], [Caution(WarningCode.SHUFFLES_LEFT_OUT, str(error))]


def audit(snapshot: Snapshot, query: AuditQuery, execution: Execution) -> AuditResult:
    experiment = Experiment(snapshot, query.cross_fit(), execution)
    examples, engine, evaluator = experiment.examples, experiment.engine, experiment.evaluator
    pair, pairs, labels, truth = experiment.pair, evaluator.pairs, evaluator.labels, examples.target
    kinds = Kinds(experiment, query.by) if query.by else None
    shares, (shuffled, cautions) = _shares(experiment), _shuffled_labels(experiment)
    layers, is_thinned = _candidates(experiment, query.layers)
    Cs = () if not engine.family.takes_C else _THINNED_CS if is_thinned else _CS
    every = [*pairs, *shares[0.25], *shares[0.75], *(kinds.pairs if kinds else ())]
    chosen = NestedProbes(engine, layers, Cs).run(
        [(one, truth) for one in every] + [(pair, y) for y in shuffled]
    )

    def probe(fit: Fit, _: Array, target: Target = truth) -> Array:
        return chosen[fit, target].scores

    def combination(columns: Sequence[Scorer], with_probe: bool, balanced: bool = True) -> Scorer:
        """Each fit learns it on out-of-fold values of its subset rows."""

        def scores(fit: Fit, rows: Array) -> Array:
            inner = experiment.splitter.inner_pair(fit)
            values = [(inner.gathered(column), column(fit, rows)) for column in columns]
            if with_probe:
                values.append((chosen[fit, truth].inner, probe(fit, rows)))
            return stacked(engine, inner.rows, rows, values, balanced)

        return scores

    available, about_baselines = baselines.available(experiment)
    columns = [column for baseline in available.values() for column in baseline.columns()]
    scorers: dict[str, Scorer] = {"probe": probe}
    for name, baseline in available.items():
        scorers[name] = baseline.scores
        scorers |= {f"{name}: {variant}": scorer for variant, scorer in baseline.variants().items()}
    scorers |= {COMBINED: combination(columns, False), WITH_PROBE: combination(columns, True)}
    scores = {name: [one.gathered(scorer) for one in pairs] for name, scorer in scorers.items()}
    others = {name: Detector.of(evaluator.estimate(of_pairs)) for name, of_pairs in scores.items()}
    detectors = {"probe": others.pop("probe"), "text": Detector()}
    detectors |= {name: others.pop(name) for name in available if name != "length"}
    gain = evaluator.difference(scores[WITH_PROBE], scores[COMBINED])

    def mean_auc(name: str, of_share: Sequence[Pair]) -> float | None:
        return (
            evaluator.values([one.gathered(scorers[name]) for one in of_share]).mean().item()
            if name in scorers
            else None
        )

    curve = [
        {
            "share": share,
            "n_train": round(np.mean([len(fit.rows) for fit in fits_of(of_share)])),
            **{name: mean_auc(name, of_share) for name in ("probe", "text")},
        }
        for share, of_share in sorted({**shares, 0.5: pairs[1:], 1.0: [pair]}.items())
        if of_share
    ]
    chance = [evaluator.shuffled_value(pair.gathered(partial(probe, target=y)), y) for y in shuffled]
    probabilities = expit(evaluator.pooled(pair.gathered(combination([], True, balanced=False))))
    by_kind: dict[str, Any] = {"kinds": [], "within_kinds": None, "kinds_held_out": None}
    if kinds:
        by_kind = kinds.result_fields(scores, [one.gathered(probe) for one in kinds.pairs])
        cautions += kinds.cautions()
    reasons = unlabelled.count_by_reason(examples, pair.train, query.train_where)
    n_unlabelled = sum(reasons.values())
    return AuditResult(
        **experiment.result_fields([], cautions + about_baselines) | {"query": described(query)},
        verdict=verdict_of(detectors["probe"], gain),
        missing_baselines=[kind.name for kind in baselines.BASELINES if kind.name not in available],
        detectors=detectors,
        others=others,
        gain=gain,
        cost={"probe": 0} | {name: baseline.cost for name, baseline in available.items()},
        shuffled=against_chance("shuffled labels", chance, evaluator.values(scores["probe"][:1])[0])
        if chance
        else None,
        confidence_field=mode(getattr(available.get("confidence"), "chosen", [None])),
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
        **by_kind,
    )
