"""Fitting a probe to keep."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import numpy as np
from scipy.special import expit

from analyses.data.features import Features, TokenStates
from analyses.data.kept_tokens import kept_tokens
from analyses.data.seen import row_hashes
from analyses.data.splits import HELD_OUT, Fit
from analyses.data.targets import Binary
from analyses.evaluation import metrics
from analyses.evaluation.bootstrap import mean
from analyses.evaluation.engine import Probes
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.flagging import ScoredChains, fpr_bound
from analyses.evaluation.metrics import AUC, Sample
from analyses.operations.auc import all_metrics
from analyses.operations.recording import answered
from analyses.probes.family import family_of
from analyses.probes.fitted import LinearProbe, MatrixProbe, NetworkProbe, Probe, score
from analyses.probes.training import TrainingSet
from analyses.results import AucResult, EvaluateResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import Caution, InputError, WarningCode, emit, listing, warning_fields
from featurestore.opening import StoreLike, open_local, open_repository
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.probes.saved import weight_fields
from featurestore.probes.scorer import Scorer
from featurestore.probes.token_choice import TokenChoice
from featurestore.query import PROBES, AucQuery, EvaluateQuery, FitQuery, Fitting, described
from featurestore.storage.commits import latest
from featurestore.utils.version import versions
from featurestore.writing.small_entries import free_probe_name

_STEP_AUC = dataclasses.replace(AUC, name="step_auc")  # of a probe of rows that flags chains


@takes(FitQuery)
def fit_probe(store: StoreLike, name: str, *, replace: bool = False, **options: Any) -> SavedProbe:
    """Fit a probe on a whole slice and save it. Its metrics, calibration and threshold are out of fold."""
    asked, opened = FitQuery.of(options), open_local(store)
    if not family_of(asked).can_be_saved:
        raise InputError(f"A scikit-learn classifier cannot be saved. Choose one of {listing(PROBES)}.")
    free_probe_name(latest(open_repository(opened).storage), name, replace)  # refuse before the work is done
    question = EvaluateQuery.of(
        {**asked.model_dump(exclude={"fpr", "per"}, exclude_unset=True), "test_where": asked.train_where}
    )
    with Execution() as execution:
        experiment = Experiment(open_repository(opened).snapshot(), question, execution)
        examples, engine, pair = experiment.examples, experiment.engine, experiment.pair
        asked = asked.settled(examples.target.kind)
        token_where, cautions = kept_tokens(examples, pair.train, asked)
        whole = experiment.splitter.fit(pair.train)
        is_deep = bool(engine.family.network and len(engine.family.network.units) > 1)
        everything = pair if is_deep else dataclasses.replace(pair, fits={HELD_OUT: whole, **pair.fits})
        features = engine.features(examples.layers([asked.layer]), [everything])
        probes = engine.fit(features, [everything])
        probe = (
            NetworkProbe.mean_of(cast(list[NetworkProbe], list(probes.values())))
            if is_deep
            else probes[whole]
        )
        scores = engine.scores(features, pair, probes)[0]
        scorer, spread = _scorer(probe, asked), _spread(experiment, features, whole.rows, probe)
        result = _out_of_fold(experiment, asked, scores, probes)
        if examples.target.kind == "binary":
            chains = _scored_chains(experiment, asked, features, probes, scores)
            is_live = chains.lengths.max() > 1 and not TokenChoice(token_where).why_not(live=True)
            figures = _figures(experiment, asked, scores, chains, is_live, cautions)
            if engine.family.network and not is_deep:
                figures |= _carried_over(figures, *_own_scale(experiment, features, whole, probe, scores))
        else:
            figures = _prediction_figures(cast(EvaluateResult, result), asked)
        cautions += result.cautions
    metric = experiment.evaluator.metric
    own, chance = figures["metrics"][metric.name], metric.chance_for(experiment.evaluator.labels)
    if (own["value"] if own["ci_low"] is None else own["ci_low"]) <= chance:
        title, what = ("AUC", "flags") if metric is AUC else (metric.name, "predictions")
        message = (
            f"Probe {name!r} is not above chance out of fold ({title} {own['value']:.3f}), "
            f"so its {what} mean little."
        )
        cautions.append(Caution(WarningCode.NOT_ABOVE_CHANCE, message))
    texts = [
        text for item in examples.datasets for text in examples.snapshot.chains(item)["text"].to_pylist()
    ]
    made_by = examples.datasets[0].states
    saved = SavedProbe(
        name=name,
        **weight_fields(scorer),
        token_where=token_where,
        layer=asked.layer,
        model=examples.model,
        **made_by.model_dump(include={"weights_id", "site", "dtype", "source", "prompt"}),
        label_means=examples.meaning(examples.datasets[0]),
        training={
            "query": described(asked) | {"target": examples.target_name},
            "C": probe.C,
            **(
                {"concept_correlation": concept.correlation}
                if (concept := experiment.splitter.concept(pair.train))
                else {}
            ),
            "n_train": len(whole.rows),
            "datasets": examples.provenance(),
            "token_kinds": examples.token_kinds(pair.train),
            "has_line_breaks": any("\n" in (text or "").strip() for text in texts),
            "versions": versions(),
        },
        **figures,
        spread=spread,
        seen=np.unique(row_hashes(examples, np.union1d(whole.rows, experiment.splitter.eraser_rows(whole)))),
        **warning_fields(cautions),
    )
    # Its out-of-fold figure is one more look at the slice.
    answered(
        "auc" if asked.task == "binary" else "evaluate", type(experiment.question), examples.snapshot, result
    )
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)


def _scorer(probe: Probe, asked: FitQuery) -> Scorer:
    own = cast(LinearProbe | MatrixProbe | NetworkProbe, probe).scorer
    aggregate = own.aggregate if asked.aggregate == "none" else asked.aggregate
    return dataclasses.replace(own, pool=asked.pool, aggregate=aggregate)


def _scored_chains(
    experiment: Experiment, asked: FitQuery, features: Features, probes: Probes, scores: Array
) -> ScoredChains:
    examples, pair = experiment.examples, experiment.pair
    if not examples.sequences:
        return ScoredChains.of_rows(examples, pair.rows, scores, asked.aggregate)
    if not isinstance(features, TokenStates):
        features = TokenStates(examples, [asked.layer], pair.rows, "none", experiment.engine.execution)
    scorers = {fold: _scorer(probes[fit], asked) for fold, fit in pair.fits.items()}
    return ScoredChains.of_sequences(examples, features, pair.rows, (scorers[k] for k in pair.folds))


def _out_of_fold(experiment: Experiment, asked: FitQuery, scores: Array, probes: Probes) -> AucResult:
    """What `auc`, or for classes and numbers `evaluate`, answers about the training slice."""
    evaluator = experiment.evaluator
    more: dict[str, Any] = {"chosen_C": experiment.chosen_C(probes)}
    if asked.task == "binary":
        experiment.question = AucQuery.of(experiment.question.model_dump(exclude={"task"}))
    else:
        sample = Sample(evaluator.pooled(scores), evaluator.labels, evaluator.units)
        more |= all_metrics(evaluator.target, [sample], asked.bootstrap, asked.seed)
    return experiment.result([scores], asked.layer, **more)


def _prediction_figures(result: EvaluateResult, asked: FitQuery) -> dict[str, Any]:
    """`_figures` for classes and numbers, which flag nothing."""
    if any(getattr(asked, name) != FitQuery.model_fields[name].default for name in ("fpr", "per")):
        raise InputError(f"fpr and per set a threshold, and the task is {asked.task}. Leave them out.")
    chances = result.chance_levels
    return {
        "names": result.names,
        "metrics": {
            name: own.model_dump() | {"chance": chances[name]} for name, own in result.metrics.items()
        },
        "level": result.level,
        "per": "chain" if asked.scores_chains else "step",
        **dict.fromkeys(["calibration", "threshold", "fpr"]),
    }


def _spread(experiment: Experiment, features: Features, rows: Array, probe: Probe) -> float:
    """Of the states that it was fitted on, along its direction if it has one."""
    first, *others = cast(LinearProbe | MatrixProbe | NetworkProbe, probe).scorer.layers
    if others or not (norm := np.linalg.norm(first.weight[0])):
        return 0.0
    if isinstance(features, TokenStates):
        features, rows = features.stored, experiment.examples.stored_rows(rows)
    along = LinearProbe(first.weight[0], 0.0)
    return float(score(features, rows, [along], experiment.engine.execution.tuning).std() / norm)


def _own_scale(
    experiment: Experiment, features: Features, whole: Fit, probe: Probe, scores: Array
) -> tuple[float, float]:
    """The slope and intercept that take the folds' `scores` to those of the network that is saved.

    Networks that stop at different epochs rank alike, but differ in offset and scale. So the two are matched on
    the groups that only told the saved network when to stop, which neither was trained on.
    """
    labels, evaluator, pair = experiment.examples.target.values, experiment.evaluator, experiment.pair
    stopping = whole.rows[experiment.splitter.stopping_rows(whole.rows, labels[whole.rows])]
    saved = score(features, pair.rows, [probe], experiment.engine.execution.tuning)[:, 0]
    is_held = np.isin(evaluator.rows, stopping)
    theirs, ours = (evaluator.pooled(own)[is_held] for own in (scores, saved))
    is_clean = evaluator.labels[is_held] == 0
    if not (is_clean.any() and theirs.std() and ours.std()):
        return 1.0, 0.0
    slope = float(ours.std() / theirs.std())
    return slope, float(ours[is_clean].mean() - slope * theirs[is_clean].mean())


def _carried_over(figures: dict[str, Any], slope: float, intercept: float) -> dict[str, Any]:
    rise, base = figures["calibration"]
    moved = {
        key: slope * figures[key] + intercept
        for key in ("threshold", "live_threshold")
        if figures[key] is not None
    }
    return moved | {"calibration": (rise / slope, base - rise * intercept / slope)}


def _figures(
    experiment: Experiment,
    asked: FitQuery,
    scores: Array,
    chains: ScoredChains,
    is_live: bool,
    cautions: list[Caution],
) -> dict[str, Any]:
    """The fields of a saved probe that come from out-of-fold scores. Its warnings are added to `cautions`."""
    evaluator, groups = experiment.evaluator, experiment.examples.groups
    per = "chain" if asked.scores_chains else asked.per
    chain_units = groups[chains.rows] if asked.resample == "groups" else chains.rows
    scored = Sample(evaluator.pooled(scores), evaluator.labels, evaluator.units)
    flagged = Sample(chains.scores, chains.labels, chain_units) if per == "chain" else scored
    if (flagged.labels == 1).all():
        raise InputError(
            f"Every chain of {asked.train} has a positive step, so none can set a threshold. Use per=step."
        )
    negatives, clean = flagged.scores[flagged.labels == 0], chains.peaks[chains.labels == 0]
    threshold = metrics.threshold(negatives, asked.fpr)
    live = metrics.threshold(clean, asked.fpr) if is_live and len(clean) else None
    calibration = _platt(scored.scores, scored.labels, experiment.engine.execution)

    def estimated(which: list[metrics.Metric], sample: Sample) -> dict[str, Any]:
        found = metrics.estimate(which, sample, asked.bootstrap, asked.seed)
        return {name: figure.model_dump() for name, figure in found.items()}

    figures = estimated([AUC, *metrics.EXTRA[experiment.examples.target.kind]], flagged)
    figures |= estimated(
        [calibrated_brier(calibration), *[_STEP_AUC] * (per != "step" and not asked.scores_chains)], scored
    )
    for name, label in rate_names(per):
        figures[name] = {"value": float((flagged.scores[flagged.labels == label] > threshold).mean())}
    rates = chains.live_rates(np.zeros(len(chains.rows), dtype=np.intp), live, threshold)
    figures |= {name: {"value": float(rate(np.ones((1, 1)))[0])} for name, rate in rates.items()}
    cautions += metrics.few_above(
        negatives, asked.fpr, asked.train + ", counted by chain," * (per == "chain")
    )
    cautions += chains.length_cautions(threshold) if per == "chain" else []
    rows = chains.rows if per == "chain" else evaluator.rows
    return {
        "metrics": figures,
        "level": "chain" if per == "chain" else "row",
        "calibration": calibration,
        "threshold": threshold,
        "live_threshold": live,
        "fpr": asked.fpr,
        "fpr_bound": fpr_bound(groups[rows[flagged.labels == 0]], asked.fpr),
        "by_length": chains.by_length(threshold, live) if per == "chain" else [],
        "per": per,
    }


def _platt(scores: Array, labels: Array, execution: Execution) -> tuple[float, float]:
    """The slope and intercept of Platt scaling."""
    data = TrainingSet(Features(scores[:, None]), np.arange(len(scores)), Fitting(balanced=False), execution)
    # The slight penalty keeps the slope finite where the classes are separable.
    line = data.fit_penalised(Binary(labels), 100.0, squared=False)
    if line.weights[0] > 0:
        return float(line.weights[0]), line.bias
    # A falling line would call the flagged rows the safest. With no signal, every row gets the base rate.
    return 0.0, float(np.log(labels.sum() / (1 - labels).sum()))


def calibrated_brier(calibration: tuple[float, float]) -> metrics.Metric:
    slope, intercept = calibration
    return metrics.Metric(
        "brier_calibrated", lambda s: mean((expit(slope * s.scores + intercept) - s.labels) ** 2, s.units)
    )


def rate_names(per: str) -> list[tuple[str, int]]:
    """The rates at a probe's threshold, each with the label that it is about."""
    prefix = "chain_" if per == "chain" else ""
    return [(f"{prefix}tpr_at_threshold", 1), (f"{prefix}fpr_at_threshold", 0)]
