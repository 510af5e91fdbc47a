"""`apply`: a saved probe on stored rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data.cautions import probe_cautions, untrained_classes
from analyses.data.examples import Examples
from analyses.data.splits import HELD_OUT
from analyses.data.targets import Classes, Number, Target
from analyses.data.token_filter import with_tokens
from analyses.evaluation.diagnostics import small_sample
from analyses.evaluation.evaluator import score_table
from analyses.evaluation.metrics import AUC, Sample, all_metrics
from analyses.evaluation.monitoring import Scored, flag_metrics
from analyses.evaluation.shift import count_repeated, sample_of, shift_between
from analyses.probes.probe import NEVER
from analyses.results import ApplyResult, Shift
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, warning_fields
from featurestore.probes import SavedProbe
from featurestore.probes.checks import check_space, model_in, unfamiliar_tokens
from featurestore.probes.collection import read_probe
from featurestore.probes.saved_probe import flagging
from featurestore.query import ApplyQuery, NamedApplyQuery, described

_MOST_REPEATED = 0.1  # of the compared groups, since any traffic repeats some texts


def apply_named(snapshot: Snapshot, query: NamedApplyQuery, execution: Execution) -> ApplyResult:
    return apply(snapshot, read_probe(snapshot, query.probe), query, execution)


def apply(snapshot: Snapshot, saved: SavedProbe, query: ApplyQuery, execution: Execution) -> ApplyResult:
    examples = _examples(snapshot, saved, query, execution)
    (part,) = examples.slices.values()
    for dataset in examples.datasets:
        check_space(saved, dataset.model, dataset.space)
    rows = part.all_rows
    scored = Scored.of(examples, rows, saved.scorer, saved.layer, execution)
    is_seen = examples.seen_by(saved, rows)
    cautions = list(_cautions(saved, examples, rows, scored, is_seen))
    target, scores = _in_probe_terms(saved, examples.target.take(rows), scored.scores)
    table = score_table(examples, rows, target, scores, np.full(len(rows), HELD_OUT)).drop_columns("fold")
    fields: dict[str, Any] = {"metrics": {}, "n_flagged": 0, "names": list(target.names)}
    if saved.task == "binary":
        is_flagged = saved.prediction_of(scores)
        table = table.append_column("probability", pa.array(saved.probability(scores)))
        table = table.append_column("flagged", pa.array(is_flagged))
        fields["n_flagged"] = int(is_flagged.sum())
        fields["shift"] = shift = _shift(saved, examples, scored, is_seen, execution, cautions)
        if shift.status == "none_found":
            fields |= {"fpr": saved.fpr, "fpr_bound": saved.fpr_bound}
    if (is_counted := target.known & ~is_seen).any():
        counted, units = (
            target.take(is_counted),
            (scored.groups if query.resample == "groups" else rows)[is_counted],
        )
        cautions += small_sample(query.test, counted, units, query.bootstrap > 0)
        if saved.task == "binary":
            fields |= _flag_fields(saved, query, scored.only(~is_seen), cautions)
        else:
            cautions += untrained_classes(counted, counted.strata >= len(saved.names), query.test)
            sample = Sample(scores[is_counted], counted.values, units)
            fields |= all_metrics(counted, [sample], query.bootstrap, query.seed)
    return ApplyResult(
        query=described(query),
        datasets=examples.provenance(),
        **warning_fields(cautions),
        probe=saved.name,
        test=query.test,
        n_scored=len(rows),
        n_seen=int(is_seen.sum()),
        scored="chain" if saved.scores_chains else "row",
        level="chain" if saved.per == "chain" else "row",
        scores=table.append_column("seen", pa.array(is_seen)),
        **fields,
    )


def _examples(snapshot: Snapshot, probe: SavedProbe, query: ApplyQuery, execution: Execution) -> Examples:
    """With the probe's own tokens, target and groups. Rows without its target are scored, and get no metrics."""
    target, group_by = (
        probe.training["query"]["target"],
        query.group_by or probe.training["query"]["group_by"],
    )
    build = partial(
        Examples,
        snapshot,
        [(query.test, with_tokens(query.test_where, probe.token_where))],
        execution,
        model=query.model or model_in(probe, snapshot.datasets),
        dataset=query.dataset,
        flip=query.flip,
    )
    try:
        examples = build(target="NULL", group_by=None)
    except InputError as error:
        if probe.token_where is None:
            raise
        raise InputError(
            f"Probe {probe.name!r} reads only the tokens where {probe.token_where}. {error}"
        ) from None
    if target != "label" and not all(map(examples.can_evaluate, examples.expressions(target))):
        message = (
            f"The probe's target, {target}, has no value for these rows, so there are scores but no metrics."
        )
        examples.cautions.append(Caution(WarningCode.PROBE_COLUMN_MISSING, message))
    elif group_by and not query.group_by and not examples.can_evaluate(group_by):
        raise InputError(
            f"These rows lack the groups of probe {probe.name!r}, {group_by}, so it is not known which of them it has "
            "seen. If they are unrelated to its training rows, pass --group-by group_id."
        )
    else:
        if target == "label" and probe.task == "binary" and all(v is None for v in examples.values(target)):
            target = "NULL"  # so what a label would mean there does not matter
        examples = build(target=target, task=probe.task, group_by=group_by, probe_means=probe.label_means)
    return examples.by_chain() if probe.scores_chains else examples


def _cautions(
    probe: SavedProbe, examples: Examples, rows: Array, scored: Scored, is_seen: Array
) -> Iterator[Caution]:
    """How these rows differ from the probe's training rows, or repeat them."""
    yield from [*probe_cautions(examples, probe), *examples.cautions, *probe.threshold_cautions()]
    tokens = examples.stored.meta["token"].take(examples.stored_rows(rows)).drop_null().to_pylist()
    yield from (Caution(WarningCode.TOKEN_KIND_DIFFERS, text) for text in unfamiliar_tokens(probe, tokens))
    if is_seen.any():
        yield Caution(
            WarningCode.TRAINED_ROWS_LEFT_OUT,
            f"{is_seen.sum()} of the {len(rows)} {'chains' if probe.scores_chains else 'rows'} share a group, text, "
            "states or question with the probe's training rows, and are left out of the metrics. "
            "`featurestore auc` cross-fits such rows.",
        )
    if probe.by_length:
        shortest, longest = probe.by_length[0]["shortest"], probe.by_length[-1]["longest"]
        lengths = scored.by_chain().lengths
        if (is_outside := (lengths < shortest) | (lengths > longest)).mean() > (probe.fpr_bound or 0):
            yield Caution(
                WarningCode.FPR_VARIES_WITH_LENGTH,
                f"The threshold was set on chains of {shortest} to {longest} rows, and {is_outside.sum()} of these "
                f"{len(lengths)} are shorter or longer, so its false-positive rate may not hold. Fit the probe on "
                "chains of their length.",
            )


def _shift(
    probe: SavedProbe,
    examples: Examples,
    scored: Scored,
    is_seen: Array,
    execution: Execution,
    cautions: list[Caution],
) -> Shift:
    """Whether the rows that may be negatives differ from those that set the threshold."""
    unseen, partial_chains = scored.only(~is_seen), scored.chains[is_seen]
    known, assumed = (
        unseen.negatives(partial_chains, with_unlabelled)[probe.per == "chain"]
        for with_unlabelled in (False, True)
    )
    if probe.reference is None or not len(assumed.rows):
        return Shift(status="untested", n_groups=0)
    has_unlabelled = len(assumed.rows) > len(known.rows)
    sample = sample_of(examples, assumed, probe.layer, execution)
    shift = shift_between(probe.reference, sample, flagging(probe).threshold, has_unlabelled)
    if (n_repeated := count_repeated(probe.reference, sample)) > _MOST_REPEATED * len(sample):
        message = (
            f"At least {n_repeated} of the {len(sample)} compared groups set this probe's threshold, so their "
            "share of flags is no check of it. Try rows that are not in the control."
        )
        cautions.append(Caution(WarningCode.CONTROL_OVERLAPS, message))
    remedy = "Fit the probe again with --control on ordinary rows of this source."
    if shift.status == "outside":
        missed = " Many positives among the unlabelled rows can do that too." if has_unlabelled else ""
        message = (
            f"These rows lie outside what the threshold was set on (p = {shift.p_value:.1g}), so its false-positive "
            f"rate and the probabilities do not carry over.{missed} {remedy}"
        )
        cautions.append(Caution(WarningCode.DATA_SHIFTED, message))
    elif shift.status == "higher_scores":
        message = (
            f"These rows score higher than those that set the threshold (p = {shift.p_value:.1g}). Either they hold "
            "more positives, and the flags are real, or the threshold does not hold for them. Without labels the two "
            f"look alike, so read some flagged rows. If they are false alarms: {remedy[0].lower()}{remedy[1:]}"
        )
        cautions.append(Caution(WarningCode.SCORES_HIGHER, message))
    return shift


def _in_probe_terms(probe: SavedProbe, target: Target, scores: Array) -> tuple[Target, Array]:
    """With classes in the probe's order, and then those that it does not know."""
    if probe.task == "binary":
        return target, scores
    if probe.task == "number":
        values = target.values if target.kind == "number" else np.full(scores.shape, np.nan)
        return Number(values, tuple(probe.names)), scores
    places = {name: place for place, name in enumerate(dict.fromkeys([*probe.names, *target.names]))}
    scores = np.pad(scores, [(0, 0), (0, len(places) - len(probe.names))], constant_values=NEVER)
    return Classes(np.array([*map(places.get, target.names), -1])[target.values], tuple(places)), scores


def _flag_fields(
    probe: SavedProbe, query: ApplyQuery, unseen: Scored, cautions: list[Caution]
) -> dict[str, Any]:
    """The metrics of a binary probe. Its AUC and rates are of what its threshold was set on: rows, or chains."""
    (threshold, fpr, calibration), resampling = flagging(probe), (query.bootstrap, query.seed, query.resample)
    rows, chains = (part.only(part.labels >= 0) for part in (unseen, unseen.by_chain()))
    flagged = chains if probe.per == "chain" else rows
    metrics = flagged.estimates([AUC], *resampling)
    if probe.per == "chain" and not probe.scores_chains:
        metrics |= rows.estimates([replace(AUC, name="step_auc")], *resampling)
    metrics |= flag_metrics(unseen, probe.per, threshold, probe.live_threshold, calibration, *resampling)
    if 0 < (n_negative := int((flagged.labels == 0).sum())) < 3 / fpr:
        message = f"{n_negative} negative {probe.per}s are too few to tell their rate from {100 * fpr:g}%."
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    if probe.per != "chain":
        return {"metrics": metrics}
    cautions += chains.length_cautions(threshold)
    return {"metrics": metrics, "by_length": chains.by_length(threshold, probe.live_threshold)}
