"""`fit`: a probe to keep, with its metrics, thresholds and probabilities."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from analyses.data.cautions import control_cautions
from analyses.data.examples import Examples
from analyses.data.features import HiddenStates
from analyses.data.splits import HELD_OUT, Fit, Splitter, Subset
from analyses.data.token_filter import read_places, token_filter
from analyses.evaluation import shift
from analyses.evaluation.audit.nested import KINDS, NestedProbes, candidates
from analyses.evaluation.control import (
    Thresholds,
    as_saved,
    control_examples,
    seen_outside,
    threshold_rows,
    thresholds_on,
)
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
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
from featurestore.errors import Caution, InputError, WarningCode, listing, warning_fields
from featurestore.probes import SavedProbe
from featurestore.probes.saved_probe import weight_fields
from featurestore.probes.scorer import Scorer
from featurestore.query import PROBES, AucQuery, FitQuery, described
from featurestore.utils.version import versions

_HELD_OUT_SHARES = (0.25, 0.5)  # of the groups, the least and the most that set a threshold
_WANTED_ABOVE = 2  # held-out groups with a negative above the threshold, where those shares allow
_SCALE_ROWS = 500  # of a control, on which the folds' probes are brought to the saved one's scale


class Fitted(NamedTuple):
    probe: SavedProbe
    result: AucResult  # for the history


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


def fit(snapshot: Snapshot, query: FitQuery, execution: Execution, name: str = "") -> Fitted:
    """It neither saves the probe nor records the result."""
    if not isinstance(query.probe, str):
        raise InputError(f"A scikit-learn classifier cannot be saved. Choose one of {listing(PROBES)}.")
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
    control = control_examples(examples, query, token_where, execution) if query.control else None
    is_held = np.zeros(len(examples), dtype=bool)
    if is_binary and control is None:
        is_held = held_out(splitter, experiment.evaluator, query.fpr)
    final = splitter.fit(train, subset=Subset(~is_held))
    probes = _probes(experiment, query, final, control)
    scorer, layer = probes.scorer(final)
    seen = np.unique(examples.hashes(np.union1d(train.rows, splitter.eraser_rows(final)), layer))
    result, fields = _cross_fitted(experiment, query, probes, cautions)
    training = {
        "query": described(probes.query) | {"target": examples.target_name},
        "C": probes.of_fits[final][1].C,
        **({"choice": probes.choice} if probes.choice else {}),
        **({"concept_correlation": concept.correlation} if (concept := splitter.concept(train)) else {}),
        "n_train": len(final.rows),
        "n_held_out": int(is_held[train.rows].sum()),
        **_read_from(experiment, token_where),
    }
    if is_binary:
        source, rows = threshold_rows(examples, control, query)
        if control:
            is_seen = control.is_among(seen, rows, layer)
        else:
            is_seen = seen_outside(source, rows, examples.groups[is_held])
        thresholds = thresholds_on(source, rows, is_seen, query, scorer, layer, execution, is_live)
        scored = _out_of_fold(experiment, probes, control, thresholds) if control else thresholds.scored
        flagging = _flagging(query, thresholds, scored, execution)
        fields |= flagging | {"metrics": fields["metrics"] | flagging["metrics"]}
        fields["reference"] = shift.sample_of(source, thresholds.negatives, layer, execution)
        cautions += thresholds.cautions
        if control:
            training["control"] = {
                "datasets": control.provenance(),
                "n_used": len(thresholds.negatives.scores),
                "n_groups": len(np.unique(thresholds.negatives.groups)),
                "n_positive": int((thresholds.scored.labels == 1).sum()),
                "n_seen": int(is_seen.sum()),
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
        seen=seen,
    )
    cautions += control_cautions(examples, control) if control else []
    saved = saved.model_copy(update=warning_fields(cautions))
    if control or query.chooses:
        return Fitted(saved, marked("fit", FitQuery, FitResult.of(result, described(query), saved), []))
    return Fitted(saved, marked("auc" if is_binary else "evaluate", type(experiment.query), result, []))


def held_out(splitter: Splitter, evaluator: Evaluator, fpr: float) -> Array:
    """Whether each example lies in a group that sets the threshold, and that the saved probe is not fitted on.

    The `evaluator` is that of the training slice on itself.
    """
    groups = splitter.examples.groups[evaluator.rows]
    share = np.clip(_WANTED_ABOVE / fpr / len(np.unique(groups[evaluator.labels == 0])), *_HELD_OUT_SHARES)
    return np.isin(
        splitter.examples.groups, groups[splitter.held_out(evaluator.rows, evaluator.labels, share)]
    )


def _probes(experiment: Experiment, query: FitQuery, final: Fit, control: Examples | None) -> _Probes:
    """Each fit chooses on its own rows. So the choice sees none that set the threshold, or that it is scored on."""
    engine, pair, target = experiment.engine, experiment.pair, experiment.examples.target
    unscored = replace(pair, rows=pair.rows[:1], folds=np.array([HELD_OUT]), fits={HELD_OUT: final})
    pairs = [unscored, *experiment.pairs]
    layers, Cs, _ = candidates(experiment, query.layers if query.layer == "cv" else [query.layer])
    if control:
        control.layers(layers)
    if not query.chooses:
        features = engine.features(layers, pairs)
        fitted = engine.fit(features, pairs)
        scores = [engine.scores(features, each, fitted)[0] for each in experiment.pairs]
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
    texts = (
        text for item in examples.datasets for text in examples.snapshot.chains(item)["text"].to_pylist()
    )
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
    experiment: Experiment, probes: _Probes, control: Examples, thresholds: Thresholds
) -> Scored:
    """The training rows under the folds' probes, for a saved probe that has seen them all.

    Each fold's probe has a scale of its own. Its scores are brought to the saved probe's by the ratio of their
    spreads on the control, which neither has seen.
    """
    query, execution, parts = probes.query, experiment.execution, []
    examples, rows = threshold_rows(experiment.examples, None, query)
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


def _flagging(
    query: FitQuery, thresholds: Thresholds, scored: Scored, execution: Execution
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
        "metrics": {name: {"value": rate.value} for name, rate in rates.items()},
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
