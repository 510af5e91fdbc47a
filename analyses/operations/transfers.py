"""`audit` with `test` or `hold_out`: does a probe hold on other data?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mode

import numpy as np

from analyses.data.cautions import split_cautions
from analyses.data.examples import Examples, Slice
from analyses.data.features import Features
from analyses.data.splits import HELD_OUT, Fit, Pair
from analyses.data.token_filter import token_filter
from analyses.evaluation import baselines
from analyses.evaluation.audit.held_values import TransferSplitter, part_of
from analyses.evaluation.audit.nested import KINDS, Chosen, NestedProbes, candidates
from analyses.evaluation.audit.rows import sources
from analyses.evaluation.bootstrap import Resamples, difference
from analyses.evaluation.diagnostics import REVERSAL, is_reversed
from analyses.evaluation.engine import Engine, Probes, fits_of
from analyses.evaluation.evaluator import Evaluator
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.flagging import Flagging, as_saved
from analyses.results.base import Estimate, Row
from analyses.results.transfers import Choice, TransferResult, status_of
from analyses.utils.arrays import Array, grouped
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, listing, warning_fields
from featurestore.query import AuditQuery, described

Scores = Mapping[Evaluator, Sequence[Array]]  # of each of its pairs


@dataclass(frozen=True)
class _Test:
    """A row of the table. There is no `ceiling` where its rows cannot be cross-fitted."""

    is_known: Array  # whether each example may take part in training
    transfer: Evaluator
    ceiling: Evaluator | None
    cautions: list[Caution]


def _test(splitter: TransferSplitter, part: Slice, is_known: Array, is_fitted: Array) -> _Test:
    ceiling, cautions = None, []
    if not len(part.rows):
        raise InputError(
            f"{part.name!r} has no labelled rows to test on. Without labels, it can be a control."
        )
    try:
        pair = splitter.nestable(splitter.transfer(part, is_known, is_fitted))
    except InputError as error:
        raise InputError(f"For the test on {part.name!r}: {error}") from error
    transfer = Evaluator(splitter, pair)
    if n_shared := len(part.rows) - len(pair.rows) - pair.n_dropped:
        message = (
            f"{n_shared} rows of {part.name} were dropped because they share a group, text, states or question "
            "with the training rows."
        )
        cautions.append(Caution(WarningCode.TRAINED_ROWS_LEFT_OUT, message))
    if not transfer.has_auc:
        cause = "no fold has both labels" if np.ptp(transfer.labels) else "it has only one label"
        message = f"{part.name} has no AUC, because {cause}."
        return _Test(is_known, transfer, None, [*cautions, Caution(WarningCode.METRIC_LEFT_OUT, message)])
    try:
        scored = replace(part, rows=pair.rows)
        itself = Evaluator(splitter, splitter.nestable(splitter.pair(scored, scored)))
        itself.require_variation()
        ceiling = itself
    except InputError as error:
        cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, f"{part.name} has no ceiling. {error}"))
    cautions += [caution for one in (transfer, ceiling) if one for caution in one.cautions()]
    return _Test(is_known, transfer, ceiling, cautions)


def _scores(engine: Engine, evaluators: Sequence[Evaluator], chosen: Mapping[Fit, Chosen]) -> Scores:
    """Each half is fitted with the layer, kind and C of its whole. So an interval is that of the probe in its row."""
    target, pairs = engine.examples.target, [pair for one in evaluators for pair in one.pairs]
    choices = {
        fit: chosen[one.pair.fits[fold]]
        for one in evaluators
        for pair in one.pairs
        for fold, fit in pair.fits.items()
    }

    def fitted(features: Features, parts: Sequence[Pair]) -> Probes:
        probes = {fit: chosen[fit].fitted for fit in fits_of(parts) if fit in chosen}
        engine.execution.advance(len(probes))
        missing = (fit for fit in fits_of(parts) if fit not in chosen)
        for kind, halves in grouped(missing, lambda fit: choices[fit].probe).items():
            jobs = {(fit, target): [choices[fit].C or 1.0] for fit in halves}
            trained = engine.with_probe(kind).train(features, jobs, {})
            probes |= {fit: probe for (fit, _), (probe,) in trained.items()}
        return probes

    scores = iter(engine.run(pairs, {fit: [one.layer] for fit, one in choices.items()}, fit=fitted)[0])
    return {one: [next(scores) for _ in one.pairs] for one in evaluators}


def _threshold(flagging: Flagging, chosen: Chosen, is_known: Array) -> float | None:
    """For a probe that may know only these training rows. None if they are too few, or it is no probe of ours."""
    if (scorer := chosen.fitted.scorer) is None:
        return None
    try:
        return flagging.thresholds(as_saved(scorer, flagging.query), chosen.layer, is_known).value
    except InputError as error:
        if flagging.control:
            raise
        flagging.cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, f"Some rates are left out. {error}"))
        return None


def _baselines(
    experiment: Experiment, columns: Sequence[str], test: _Test
) -> tuple[dict[str, float], list[Caution]]:
    """The AUC of each that the test has, fitted on the probe's training rows."""
    if not (evaluator := test.transfer).has_auc:
        return {}, []
    # The notes name the baselines that were tried, so no row repeats that the data has no text or confidence.
    available, cautions = baselines.available(experiment.narrowed(evaluator), columns, baselines.BASELINES)
    return {
        name: evaluator.value(evaluator.pair.gathered(one.scores)) for name, one in available.items()
    }, cautions


def _aucs(test: _Test, scores: Scores) -> Row:
    """The AUC, the ceiling, their gap, and the status that follows."""
    transfer, ceiling, gap = test.transfer, None, None
    auc = transfer.estimate(scores[transfer]) if transfer.has_auc else None
    if test.ceiling:
        sides, options = (test.ceiling, transfer), transfer.options
        resamples = Resamples([side.units for side in sides], options.bootstrap, options.seed)
        first, second = (
            side.statistic(scores[side], units) for side, units in zip(sides, resamples.units, strict=True)
        )
        ceiling, gap = test.ceiling.estimate(scores[test.ceiling]), difference(first, second, resamples)

    def columns(name: str, prefix: str, estimate: Estimate | None) -> Row:
        bounds = {
            f"{prefix}_low": estimate and estimate.ci_low,
            f"{prefix}_high": estimate and estimate.ci_high,
        }
        return {name: estimate and estimate.value, **bounds}

    return {
        "status": status_of(auc, ceiling, gap),
        **columns("auc", "ci", auc),
        **columns("ceiling", "ceiling", ceiling),
        **columns("gap", "gap", gap),
    }


def _probes(
    examples: Examples, evaluator: Evaluator, scores: Array, choices: Mapping[int, Choice], flagging: Flagging
) -> Row:
    """The columns about a row's probes, of which each fold has one, and about what they flag.

    Negatives that set the threshold are flagged at its rate by construction, so the FPR leaves them out.
    """
    pair, labels = evaluator.pair, evaluator.labels
    thresholds = np.array([choices[fold].threshold for fold in evaluator.folds.tolist()], dtype=np.float64)
    is_flagged, is_rated = evaluator.pooled(scores) > thresholds, not np.isnan(thresholds).any()
    layer, probe = mode((choice.layer, choice.probe) for choice in choices.values())
    is_in_control = (labels == 0) & flagging.is_in_control(examples, evaluator.rows, layer)
    return {
        **{
            name: float(is_flagged[is_counted].mean())
            for name, is_counted in (("fpr", (labels == 0) & ~is_in_control), ("tpr", labels == 1))
            if is_rated and is_counted.any()
        },
        "protocol": pair.protocol,
        "probe": probe,
        "layer": layer,
        "n_test": len(labels),
        "n_positive": int(labels.sum()),
        "n_dropped": len(np.setdiff1d(pair.test.rows, pair.rows)),
        "n_unlabelled": len(pair.test.unlabelled),
        "n_in_control": int(is_in_control.sum()),
    }


def _row_cautions(rows: Sequence[Row]) -> Iterator[Caution]:
    for row in rows:
        if row["n_in_control"]:
            yield Caution(
                WarningCode.CONTROL_OVERLAPS,
                f"{row['n_in_control']} of the {row['n_test'] - row['n_positive']} negatives of {row['test']} share a "
                "group, text, states or question with the control, so its FPR leaves them out.",
            )
        if row["ceiling"] is not None and is_reversed(row["ceiling"], row["ceiling_high"]):
            message = (
                f"The ceiling of {row['test']} is far below 0.5, so it is no measure of the probe. {REVERSAL}"
            )
            yield Caution(WarningCode.REVERSED, message)


def _screen_flops(splitter: TransferSplitter, pairs: Sequence[Pair]) -> float:
    """At one layer. Tall fits share their Gram matrices, so their rows hardly count."""
    width, inner = splitter.examples.selection.width, map(splitter.inner_pair, fits_of(pairs))
    return sum(width * min(len(fit.rows), width) ** 2 / 2 for fit in fits_of(inner))


def transfers(snapshot: Snapshot, query: AuditQuery, execution: Execution) -> TransferResult:
    # Any layer will do. The train slice is read alone first, so that no test slice moves its groups or a threshold.
    fitting = query.fitting(layer=0, probe="logistic" if query.probe == "cv" else query.probe)
    alone = Experiment(snapshot, fitting.cross_fit(), execution)
    token_where = token_filter(alone.examples, alone.pair.train, fitting)[0] if query.control else None
    flagging, keys = (
        Flagging(alone, fitting, token_where),
        [(name, query.test_where) for name in query.test or ()],
    )
    options = fitting.cross_fit().model_copy(update={"auc_method": query.auc_method})
    experiment = Experiment(snapshot, options, execution, keys)
    examples, train, target = experiment.examples, experiment.pair.train, experiment.examples.target
    splitter = TransferSplitter(examples, options, train, query.hold_out)
    everything = np.ones(len(examples), dtype=bool)
    is_fitted = ~np.isin(np.arange(len(examples)), train.rows[flagging.held[alone.pair.train.rows]])
    tests = [
        _test(splitter, part_of(examples, train, name, has_value), ~has_value, is_fitted)
        for name, has_value in splitter.values.items()
    ]
    for part in map(examples.slices.__getitem__, dict.fromkeys(keys)):
        name = f"{part.name} (test)" if part.name in splitter.values else part.name
        tests.append(_test(splitter, replace(part, name=name), everything, is_fitted))

    whole = splitter.fit(train, subset=splitter.subset(is_fitted))
    evaluators = [one for test in tests for one in (test.transfer, test.ceiling) if one]
    pairs = [Pair.unscored(whole), *(one.pair for one in evaluators)]
    layers, Cs, is_thinned = candidates(experiment, query.layers, _screen_flops(splitter, pairs))
    flagging.source[0].layers(layers)  # which the control must have too
    of_baselines = execution.map(partial(_baselines, experiment, query.baseline or ()), tests, most=4)
    engine, kinds = Engine(splitter, execution), KINDS if query.probe == "cv" else ()
    nested = NestedProbes(engine, [(pair, target) for pair in pairs], layers, Cs, kinds)
    chosen = {fit: one for (fit, _), one in nested.items()}

    def choice(fit: Fit, is_known: Array) -> Choice:
        one, is_known = chosen[fit], is_known[train.rows]
        if fit.without:
            is_known &= ~np.isin(splitter.folds(train)[train.rows], list(fit.without))
        threshold = _threshold(flagging, one, is_known)
        return Choice(
            layer=one.layer, probe=str(one.probe), C=one.C, n_train=len(fit.rows), threshold=threshold
        )

    of_whole, scores = choice(whole, everything), _scores(engine, evaluators, chosen)
    rows, choices, cautions = [], list[Row](), list(engine.cautions())
    for test, (aucs, remarks) in zip(tests, of_baselines, strict=True):
        pair, name = test.transfer.pair, test.transfer.pair.test.name
        of_folds = {fold: choice(fit, test.is_known) for fold, fit in pair.fits.items()}
        probes = _probes(examples, test.transfer, scores[test.transfer][0], of_folds, flagging)
        best, best_auc = max(aucs.items(), key=lambda item: item[1], default=(None, None))
        rows.append(
            {"test": name, **_aucs(test, scores), "baseline": best, "baseline_auc": best_auc, **probes}
        )
        choices += [
            {"test": name, "fold": None if f == HELD_OUT else f, **dict(one)} for f, one in of_folds.items()
        ]
        cautions += test.cautions + remarks
    cautions += [*split_cautions(splitter, [test.transfer.pair for test in tests]), *_row_cautions(rows)]
    if unlabelled := splitter.unlabelled_values:
        message = (
            f"These values of {query.hold_out} have no labels, so they are neither trained nor tested on"
        )
        cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, f"{message}: {listing(unlabelled, 6)}."))
    return TransferResult(
        query=described(query),
        datasets=examples.provenance()
        + [item for item in flagging.source[0].provenance() if item not in examples.provenance()],
        **warning_fields(cautions + flagging.cautions),
        transfers=rows,
        baselines={row["test"]: aucs for row, (aucs, _) in zip(rows, of_baselines, strict=True)},
        chosen=of_whole,
        choices=choices,
        layers=layers,
        is_thinned=is_thinned,
        label_means=examples.meaning(train.datasets[0]),
        level="chain" if options.scores_chains else "row",
        **sources(examples),
    )
