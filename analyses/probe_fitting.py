"""Fitting a probe to keep."""

import dataclasses
from typing import Any, cast

import numpy as np

from analyses.data.features import Features, TokenStates
from analyses.data.splits import HELD_OUT, Fit, Subset
from analyses.data.token_filter import read_places, token_filter
from analyses.evaluation.engine import Probes
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC, all_metrics
from analyses.evaluation.monitoring import Scored, flag_metrics
from analyses.evaluation.thresholds import fit_calibration, fit_threshold
from analyses.operations.recording import answered
from analyses.probes.probe import Probe, score
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import Caution, InputError, WarningCode, emit, listing, warning_fields
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.probes.saved_probe import weight_fields
from featurestore.probes.scorer import Scorer
from featurestore.query import PROBES, AucQuery, EvaluateQuery, FitQuery, described
from featurestore.storage.commits import latest
from featurestore.utils.version import versions
from featurestore.writing.small_entries import free_probe_name

_HELD_OUT_SHARES = (0.25, 0.5)  # of the groups, the least and the most that set a threshold
_WANTED_ABOVE = 2  # held-out groups with a negative above the threshold, where those shares allow


@takes(FitQuery)
def fit_probe(store: StoreLike, name: str, *, replace: bool = False, **options: Any) -> SavedProbe:
    """Fit a probe on a slice and save it in the store.

    A binary probe is fitted without a quarter to a half of the slice's groups. Its own scores on those set its
    thresholds and probabilities, and give its rates. Its other metrics are cross-fitted on the whole slice.

    Args:
        store: A local store, or its location.
        name: What to call the probe.
        replace: Replace a probe of that name, and drop its steering measurement.

    Returns:
        The probe as it was saved.

    Raises:
        InputError: If the slice has too few groups or negatives, or the probe is of a kind that cannot be saved.
        ConflictError: If the name is taken.
    """
    query, opened = FitQuery.of(options), open_local(store)
    if not isinstance(query.probe, str):
        raise InputError(f"A scikit-learn classifier cannot be saved. Choose one of {listing(PROBES)}.")
    free_probe_name(latest(opened.storage), name, replace)  # refuse before the work is done
    cross_fit = query.model_dump(exclude={"fpr", "per"}, exclude_unset=True) | {
        "test_where": query.train_where
    }
    if query.per == "chain" and not query.scores_chains:
        cross_fit["aggregate"] = "max"
    with Execution() as execution:
        experiment = Experiment(opened.snapshot(), EvaluateQuery.of(cross_fit), execution)
        examples, engine, train = experiment.examples, experiment.engine, experiment.pair.train
        query = query.settled(examples.target.kind)
        token_where, is_live, cautions = token_filter(examples, train, query)
        is_held = held_out(experiment, query)
        final = experiment.splitter.fit(train, subset=Subset(~is_held))
        pairs = [dataclasses.replace(experiment.pair, fits={HELD_OUT: final}), *experiment.evaluator.pairs]
        features = engine.features(examples.layers([query.layer]), pairs)
        probes = engine.fit(features, pairs)
        scorer = cast(Scorer, probes[final].scorer)
        aggregate = scorer.aggregate if query.aggregate == "none" else query.aggregate
        scorer = dataclasses.replace(scorer, pool=query.pool, aggregate=aggregate)
        fields = _cross_fitted(experiment, query, features, probes, cautions)
        if query.task == "binary":
            flagging = _flagging(experiment, query, scorer, is_held, is_live, cautions)
            fields |= flagging | {"metrics": fields["metrics"] | flagging["metrics"]}
        spread = _spread(experiment, features, final, scorer)
    texts = (
        text for item in examples.datasets for text in examples.snapshot.chains(item)["text"].to_pylist()
    )
    concept = experiment.splitter.concept(train)
    saved = SavedProbe(
        name=name,
        **weight_fields(scorer),
        token_where=token_where,
        layer=query.layer,
        model=examples.model,
        **examples.datasets[0].states.model_dump(include={"weights_id", "site", "dtype", "source", "prompt"}),
        label_means=examples.meaning(examples.datasets[0]),
        training={
            "query": described(query) | {"target": examples.target_name},
            "C": probes[final].C,
            **({"concept_correlation": concept.correlation} if concept else {}),
            "n_train": len(final.rows),
            "n_held_out": int(is_held[train.rows].sum()),
            "datasets": examples.provenance(),
            "token_kinds": examples.token_kinds(train),
            "has_line_breaks": any("\n" in (text or "").strip() for text in texts),
            **read_places(examples, train, token_where),
            "versions": versions(),
        },
        **fields,
        spread=spread,
        seen=np.unique(
            examples.hashes(np.union1d(train.rows, experiment.splitter.eraser_rows(final)), query.layer)
        ),
        **warning_fields(cautions),
    )
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)


def held_out(experiment: Experiment, query: FitQuery) -> Array:
    """Whether each example lies in a group that sets the threshold, and that the saved probe is not fitted on."""
    examples, evaluator = experiment.examples, experiment.evaluator
    if examples.target.kind != "binary":
        if any(getattr(query, name) != FitQuery.model_fields[name].default for name in ("fpr", "per")):
            raise InputError(f"fpr and per set a threshold, and the task is {query.task}. Leave them out.")
        return np.zeros(len(examples), dtype=bool)
    groups = examples.groups[evaluator.rows]
    share = np.clip(
        _WANTED_ABOVE / query.fpr / len(np.unique(groups[evaluator.labels == 0])), *_HELD_OUT_SHARES
    )
    return np.isin(
        examples.groups, groups[experiment.splitter.held_out(evaluator.rows, evaluator.labels, share)]
    )


def _cross_fitted(
    experiment: Experiment, query: FitQuery, features: Features, probes: Probes, cautions: list[Caution]
) -> dict[str, Any]:
    """The fields that `auc` or `evaluate` gives for the slice. It is one more look at that, so it is recorded."""
    evaluator, pair, is_binary = experiment.evaluator, experiment.pair, query.task == "binary"
    scores = [experiment.engine.scores(features, each, probes)[0] for each in evaluator.pairs]
    samples = [evaluator.sample(each, evaluator.units) for each in scores]
    estimated = all_metrics(evaluator.target, samples, query.bootstrap, query.seed, experiment.query.interval)
    metrics = {name: value.model_dump() for name, value in estimated["metrics"].items()}
    if is_binary:
        experiment.query = AucQuery.of(experiment.query.model_dump(exclude={"task"}))
    else:
        metrics = {
            name: value | {"chance": estimated["chance_levels"][name]} for name, value in metrics.items()
        }
    if query.per == "chain" and not query.scores_chains:
        steps = experiment.examples.target.take(pair.rows)
        metrics["step_auc"] = {
            "value": AUC.of(scores[0][steps.known], steps.values[steps.known], pair.folds[steps.known])
        }
    result = experiment.result(
        scores, query.layer, chosen_C=experiment.chosen_C(probes), **({} if is_binary else estimated)
    )
    answered("auc" if is_binary else "evaluate", type(experiment.query), experiment.examples.snapshot, result)
    cautions += result.cautions
    if (result.value if result.ci_low is None else result.ci_low) <= result.chance:
        message = f"The probe is not above chance out of fold ({result.metric} {result.value:.3f}), so it tells little."
        cautions.append(Caution(WarningCode.NOT_ABOVE_CHANCE, message))
    return {
        "names": estimated["names"],
        "metrics": metrics,
        "level": result.level,
        "per": "chain" if result.level == "chain" else "step",
        **dict.fromkeys(["calibration", "threshold", "fpr"]),
    }


def _flagging(
    experiment: Experiment,
    query: FitQuery,
    scorer: Scorer,
    is_held: Array,
    is_live: bool,
    cautions: list[Caution],
) -> dict[str, Any]:
    """The fields that come from the saved probe's scores on the held-out groups, which it reads as it will new text."""
    examples, execution = experiment.examples, experiment.engine.execution
    held_groups = examples.groups[is_held]
    examples = examples if query.aggregate == "none" else examples.by_chain()
    part = examples.slices[query.train, query.train_where]
    rows = np.union1d(part.rows, part.unlabelled)
    is_held = np.isin(examples.groups[rows], held_groups)
    per = "chain" if query.scores_chains else query.per
    is_held &= ~examples.repeats(rows, rows[~is_held])
    if (examples.target.values[rows[is_held]] == 0).sum() < 2:
        raise InputError(
            f"{query.train!r} has too few groups with label 0 to hold out two negatives for a threshold. "
            "Add rows, or choose finer groups."
        )
    scored = Scored.of(examples, rows[is_held], scorer, query.layer, execution)
    labelled, chains = scored.only(scored.labels >= 0), scored.by_chain()
    is_whole = ~np.isin(chains.chains, examples.chains[rows[~is_held]])
    clean = chains.only((chains.labels == 0) & is_whole)
    negatives = clean if per == "chain" else scored.only(scored.labels == 0)
    if len(negatives.scores) < 2:
        raise InputError(
            f"{query.train!r} has too few chains without label 1 to set a threshold. Use per=step."
        )
    thresholds = [fit_threshold(negatives.scores, negatives.groups, query.fpr)]
    if is_live and len(clean.scores) > 1 and chains.lengths.max() > 1:
        thresholds.append(fit_threshold(clean.peaks, clean.groups, query.fpr))
    threshold, live = thresholds[0].value, thresholds[1].value if thresholds[1:] else None
    bound = max(each.fpr_bound for each in thresholds)
    if any(each.is_extrapolated for each in thresholds):
        message = (
            f"A false-positive rate of {100 * query.fpr:g}% takes {2 / query.fpr:.0f} groups with label 0, and "
            f"{query.train} has fewer. The threshold is set high, and its rate is only known to be below {bound:.1%}."
        )
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    cautions += chains.length_cautions(threshold) if per == "chain" else []
    calibration = fit_calibration(labelled.scores, labelled.labels, execution)
    rates = flag_metrics(scored, per, threshold, live, calibration, bootstrap=0)
    return {
        "metrics": {name: {"value": rate.value} for name, rate in rates.items()},
        "calibration": calibration,
        "threshold": threshold,
        "live_threshold": live,
        "fpr": query.fpr,
        "fpr_bound": bound,
        "by_length": chains.only(chains.labels >= 0).by_length(threshold, live) if per == "chain" else [],
    }


def _spread(experiment: Experiment, features: Features, fit: Fit, scorer: Scorer) -> float:
    """Of the states that it was fitted on, along its direction if it has one."""
    (first, *others), rows = scorer.layers, fit.rows
    if others or not (norm := np.linalg.norm(first.weight[0])):
        return 0.0
    if isinstance(features, TokenStates):
        features, rows = features.stored, experiment.examples.stored_rows(rows)
    along = Probe.linear(first.weight[0], 0.0)
    return float(score(features, rows, [along], experiment.engine.execution.tuning).std() / norm)
