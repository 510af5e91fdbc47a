"""`fit`: a probe to keep, with its metrics, thresholds and probabilities."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from analyses.data.examples import Examples
from analyses.data.features import HiddenStates
from analyses.data.splits import HELD_OUT, Fit, Pair
from analyses.data.token_filter import read_places, token_filter
from analyses.evaluation import shift
from analyses.evaluation.audit.nested import KINDS, NestedProbes, candidates
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.flagging import Flagging, Thresholds, as_saved
from analyses.evaluation.metrics import AUC, all_metrics
from analyses.evaluation.monitoring import Scored, flag_metrics
from analyses.evaluation.thresholds import fit_calibration
from analyses.operations.recording import marked
from analyses.probes.families import family_of
from analyses.probes.probe import Probe, score
from analyses.results import AucResult, FitResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, warning_fields
from featurestore.probes import SavedProbe
from featurestore.probes.saved_probe import weight_fields
from featurestore.probes.scorer import Scorer
from featurestore.query import AucQuery, FitQuery, described
from featurestore.utils.version import versions

_SCALE_ROWS = 500  # of a control, on which the folds' probes are brought to the saved one's scale


class _Probes(NamedTuple):
    """The probe to save, and those that cross-fit its slice."""

    of_fits: dict[Fit, tuple[int, Probe]]  # each with its layer
    scores: list[Array]  # of the evaluator's pairs
    query: FitQuery  # with what was chosen in the place of cv
    choice: dict[str, Any] | None = None

    def scorer(self, fit: Fit) -> tuple[Scorer, int]:
        """As it reads new text, and its layer."""
        layer, probe = self.of_fits[fit]
        return as_saved(cast(Scorer, probe.scorer), self.query), layer


def fit(snapshot: Snapshot, query: FitQuery, execution: Execution, name: str) -> tuple[SavedProbe, AucResult]:
    """It neither saves the probe nor records the result."""
    experiment = Experiment(snapshot, query.cross_fit(), execution)
    examples, splitter, train = experiment.examples, experiment.splitter, experiment.pair.train
    if query.chooses and not query.sets_C and experiment.engine.family.takes_C:
        query = query.model_copy(update={"C": "cv"})
    query = query.settled(examples.target.kind)
    is_binary = query.task == "binary"
    if not is_binary and (
        query.control or query.per != "step" or query.fpr != FitQuery.model_fields["fpr"].default
    ):
        raise InputError(
            f"fpr, per and control set a threshold, and the task is {query.task}. Leave them out."
        )
    token_where, is_live, cautions = token_filter(examples, train, query)
    flagging = Flagging(experiment, query, token_where)
    final, control = flagging.fit, flagging.control
    probes = _probes(experiment, query, final, control)
    scorer, layer = probes.scorer(final)
    result, fields = _cross_fitted(experiment, query, probes, cautions)
    training = {
        "query": described(probes.query) | {"target": examples.target_name},
        "C": probes.of_fits[final][1].C,
        **({"choice": probes.choice} if probes.choice else {}),
        **({"concept_correlation": concept.correlation} if (concept := splitter.concept(train)) else {}),
        "n_train": len(final.rows),
        "n_held_out": int(flagging.held[train.rows].sum()),
        **_read_from(experiment, token_where),
    }
    if is_binary:
        thresholds = flagging.thresholds(scorer, layer, is_live=is_live)
        scored = _out_of_fold(experiment, probes, flagging, thresholds) if control else thresholds.scored
        fields |= _binary_fields(query, thresholds, scored, fields["metrics"], execution)
        fields["reference"] = shift.sample_of(flagging.source[0], thresholds.negatives, layer, execution)
        if control:
            training["control"] = {
                "datasets": control.provenance(),
                "n_used": len(thresholds.negatives.scores),
                "n_groups": len(np.unique(thresholds.negatives.groups)),
                "n_positive": int((thresholds.scored.labels == 1).sum()),
                "n_seen": thresholds.n_seen,
            }
    saved = SavedProbe(
        name=name,
        **weight_fields(scorer),
        token_where=token_where,
        layer=layer,
        model=examples.model,
        **examples.datasets[0].states.model_dump(include={"weights_id", "site", "dtype", "source", "prompt"}),
        label_means=examples.meaning(examples.datasets[0]),
        training=training,
        **fields,
        spread=_spread(experiment, final, scorer, layer),
        seen=flagging.seen(layer),
        **warning_fields(cautions + flagging.cautions),
    )
    if control or query.chooses:
        return saved, marked("fit", FitQuery, FitResult.of(result, described(query), saved), [])
    return saved, marked("auc" if is_binary else "evaluate", type(experiment.query), result, [])


def _probes(experiment: Experiment, query: FitQuery, final: Fit, control: Examples | None) -> _Probes:
    """Each fit chooses on its own rows. So the choice sees none that set the threshold, or that it is scored on."""
    engine, target = experiment.engine, experiment.examples.target
    pairs = [Pair.unscored(final), *experiment.pairs]
    layers, Cs, _ = candidates(experiment, query.layers if query.layer == "cv" else [query.layer])
    if control:
        control.layers(layers)
    if not query.chooses:
        (_, *scores), fitted = engine.run(pairs, dict.fromkeys(fits_of(pairs), layers))
        return _Probes({fit: (query.layer, probe) for fit, probe in fitted.items()}, scores, query)
    kinds = [kind for kind in KINDS if query.probe == "cv" and target.kind in family_of(kind).tasks]
    if query.C != "cv" or target.kind == "number":
        Cs = (experiment.query.C,) if engine.family.takes_C else ()
    nested = NestedProbes(engine, [(each, target) for each in pairs], layers, Cs, kinds)
    chosen = nested[final, target]
    options = {"layer": chosen.layer, "probe": chosen.probe, "C": chosen.C or 1.0, "layers": None}
    return _Probes(
        {fit: (one.layer, one.fitted) for (fit, _), one in nested.items()},
        experiment.evaluator.scores(lambda fit, rows: nested[fit, target].at(rows)),
        query.model_copy(update=options),
        {"layers": layers, "probes": kinds or [chosen.probe], "Cs": list(Cs)},
    )


def _read_from(experiment: Experiment, token_where: str | None) -> dict[str, Any]:
    """The fields of `Training` that say which data was read, and how."""
    examples, train = experiment.examples, experiment.pair.train
    texts = set(examples.chain_texts(np.arange(len(examples)), "text"))
    return {
        "datasets": examples.provenance(),
        "token_kinds": examples.token_kinds(train),
        "has_line_breaks": any("\n" in (text or "").strip() for text in texts),
        **read_places(examples, train, token_where),
        "versions": versions(),
    }


def _cross_fitted(
    experiment: Experiment, query: FitQuery, probes: _Probes, cautions: list[Caution]
) -> tuple[AucResult, dict[str, Any]]:
    """What `auc` or `evaluate` gives for the slice, and the probe's fields that come from it."""
    evaluator, pair, is_binary = experiment.evaluator, experiment.pair, query.task == "binary"
    samples = [evaluator.sample(each, evaluator.units) for each in probes.scores]
    estimated = all_metrics(evaluator.target, samples, query.bootstrap, query.seed, experiment.query.interval)
    metrics = {name: value.model_dump() for name, value in estimated["metrics"].items()}
    if is_binary:
        experiment.query = AucQuery.of(experiment.query.model_dump(exclude={"task"}))
    else:
        metrics = {
            name: value | {"chance": estimated["chance_levels"][name]} for name, value in metrics.items()
        }
    if query.per == "chain" and not query.scores_chains:
        steps, scores = experiment.examples.target.take(pair.rows), probes.scores[0]
        metrics["step_auc"] = {
            "value": AUC.of(scores[steps.known], steps.values[steps.known], pair.folds[steps.known])
        }
    result = experiment.result(
        probes.scores,
        None if query.layer == "cv" else query.layer,
        chosen_layers=[[probes.of_fits[fit][0]] for fit in pair.fits.values()]
        if query.layer == "cv"
        else None,
        chosen_C=experiment.chosen_C({fit: probe for fit, (_, probe) in probes.of_fits.items()}),
        **({} if is_binary else estimated),
    )
    cautions += result.cautions
    if (result.value if result.ci_low is None else result.ci_low) <= result.chance:
        message = f"The probe is not above chance out of fold ({result.metric} {result.value:.3f}), so it tells little."
        cautions.append(Caution(WarningCode.NOT_ABOVE_CHANCE, message))
    return result, {
        "names": estimated["names"],
        "metrics": metrics,
        "level": result.level,
        "per": "chain" if result.level == "chain" else "step",
        **dict.fromkeys(["calibration", "threshold", "fpr"]),
    }


def _out_of_fold(
    experiment: Experiment, probes: _Probes, flagging: Flagging, thresholds: Thresholds
) -> Scored:
    """The training rows under the folds' probes, for a saved probe that has seen them all.

    Each fold's probe has a scale of its own. Its scores are brought to the saved probe's by the ratio of their
    spreads on the control, which neither has seen.
    """
    examples, rows = flagging.training
    control, execution, parts = flagging.source[0], experiment.execution, []
    folds = np.full(examples.groups.max() + 1, HELD_OUT)
    folds[experiment.examples.groups] = experiment.splitter.folds(experiment.pair.train)
    rows = rows[np.isin(examples.chains[rows], experiment.examples.chains[experiment.pair.rows])]
    shared = thresholds.scored.only(slice(None, None, -(-len(thresholds.scored.rows) // _SCALE_ROWS)))
    for fold, fit in experiment.pair.fits.items():
        scorer, layer = probes.scorer(fit)
        spread = Scored.of(control, shared.rows, scorer, layer, execution).scores.std()
        scale = shared.scores.std() / spread if spread else 1
        scored = Scored.of(examples, rows[folds[examples.groups[rows]] == fold], scorer, layer, execution)
        parts.append(replace(scored, scores=scale * scored.scores, peaks=scale * scored.peaks))
    return Scored(*map(np.concatenate, zip(*(vars(one).values() for one in parts), strict=True)))


def _binary_fields(
    query: FitQuery, thresholds: Thresholds, scored: Scored, metrics: dict[str, Any], execution: Execution
) -> dict[str, Any]:
    """The fields of a binary probe. `scored` are rows of the training slice, under probes that had not seen them."""
    labelled, chains = scored.only(scored.labels >= 0), scored.by_chain()
    calibration = fit_calibration(labelled.scores, labelled.labels, execution)
    values = thresholds.value, thresholds.live
    rates = flag_metrics(scored, query.unit, *values, calibration, bootstrap=0)
    if query.control:  # the false-positive rates are the control's
        chains = thresholds.chains
        of_control = flag_metrics(thresholds.negatives, query.unit, *values, calibration, bootstrap=0)
        if thresholds.live is not None:  # which was set on whole chains
            of_chains = flag_metrics(chains, "chain", *values, calibration, bootstrap=0)
            of_control |= {name: rate for name, rate in of_chains.items() if name.startswith("live")}
        rates = {name: rate for name, rate in rates.items() if "fpr" not in name}
        rates |= {name: rate for name, rate in of_control.items() if "fpr" in name}
    return {
        "metrics": metrics | {name: {"value": rate.value} for name, rate in rates.items()},
        "calibration": calibration,
        "threshold": thresholds.value,
        "live_threshold": thresholds.live,
        "fpr": query.fpr,
        "fpr_bound": thresholds.fpr_bound,
        "by_length": chains.only(chains.labels >= 0).by_length(*values) if query.unit == "chain" else [],
    }


def _spread(experiment: Experiment, fit: Fit, scorer: Scorer, layer: int) -> float:
    """Of the states that it was fitted on, along its direction if it has one."""
    (first, *others), rows = scorer.layers, fit.rows
    if others or not (norm := np.linalg.norm(first.weight[0])):
        return 0.0
    examples, execution = experiment.examples, experiment.execution
    if scorer.pool == "none":
        examples, rows = examples.stored, np.unique(examples.stored_rows(rows))
    features = HiddenStates(examples, [layer], rows, "none", execution, scorer.pool)
    return float(score(features, rows, [Probe.linear(first.weight[0], 0.0)], execution.tuning).std() / norm)
