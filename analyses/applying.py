"""A saved probe on stored rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data import differences
from analyses.data.columns import untrained
from analyses.data.examples import Examples
from analyses.data.features import HiddenStates, TokenStates
from analyses.data.seen import row_hashes
from analyses.data.splits import HELD_OUT
from analyses.data.targets import Classes, Number, Target
from analyses.evaluation.bootstrap import Resamples, estimates, mean
from analyses.evaluation.diagnostics import small_sample
from analyses.evaluation.evaluator import score_table
from analyses.evaluation.flagging import ScoredChains
from analyses.evaluation.metrics import AUC, Sample
from analyses.operations.auc import all_metrics
from analyses.operations.recording import answered, probe_read
from analyses.probe_fitting import calibrated_brier, rate_names
from analyses.probes.fitted import NEVER, LinearProbe, NetworkProbe, score
from analyses.results import ApplyResult, Estimate
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode, emit, warning_fields
from featurestore.opening import StoreLike, open_repository
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.probes.checks import check_space, model_in, unfamiliar_tokens
from featurestore.probes.collection import read_probe
from featurestore.probes.saved import flagging
from featurestore.query import ApplyQuery, described


def _examples(
    snapshot: Snapshot, probe: SavedProbe, asked: ApplyQuery, execution: Execution
) -> tuple[Examples, list[Caution]]:
    """With the probe's own tokens, and its target and groups where these rows have the columns for them."""
    conditions = [own for own in (asked.test_where, probe.token_where) if own is not None]
    where = " AND ".join(f"(\n{own}\n)" for own in conditions) if probe.token_where else asked.test_where
    build = partial(
        Examples,
        snapshot,
        [(asked.test, where)],
        execution,
        model=asked.model or model_in(probe, snapshot.datasets),
        dataset=asked.dataset,
        flip=asked.flip,
        target="label",
        group_by=None,
    )
    try:
        examples, cautions = build(), []
    except InputError as error:
        if probe.token_where is None:
            raise
        raise InputError(
            f"Probe {probe.name!r} reads only the tokens where {probe.token_where}. {error}"
        ) from None
    for name, otherwise, loss in (
        ("group_by", None, "rows related to its training rows may count as unseen"),
        ("target", "NULL", "there are scores but no metrics"),
    ):
        task = probe.task if name == "target" else "binary"
        if ((own := probe.training["query"][name]), task) != (build.keywords[name], "binary"):
            try:
                build.keywords.update({name: own, "task": task})
                examples = build()
            except InputError:
                build.keywords.update({name: otherwise, "task": "binary"})
                examples = build()
                message = f"The probe's {name}, {own}, has no value for these rows, so {loss}."
                cautions.append(Caution(WarningCode.PROBE_COLUMN_MISSING, message))
    return examples.by_chain() if probe.scores_chains else examples, cautions


def _check(examples: Examples, probe: SavedProbe, rows: Array) -> list[Caution]:
    """Refuses what makes the scores meaningless, and warns of what may move them."""
    found = []
    for dataset in examples.datasets:
        check_space(probe, dataset.model, dataset.space)
        if {means := examples.meaning(dataset), probe.label_means} == {"error", "true"}:
            raise InputError(
                f"Label 1 means {probe.label_means} to the probe and {means} in {dataset.name}. "
                f"Invert the labels: --flip {dataset.name} (flip= in Python)."
            )
        found += differences.from_probe(examples, dataset, probe)
    tokens = examples.stored.meta["token"].take(examples.stored_rows(rows))
    unfamiliar = unfamiliar_tokens(probe, tokens.drop_null().to_pylist())
    return found + [Caution(WarningCode.TOKEN_KIND_DIFFERS, message) for message in unfamiliar]


def _scores(
    examples: Examples, probe: SavedProbe, rows: Array, execution: Execution
) -> tuple[Array, ScoredChains | None]:
    arguments = examples, examples.layers([probe.layer]), rows, "none", execution
    if probe.scores_chains and probe.task != "binary":
        return np.array([probe.score(own) for own in TokenStates(*arguments).chains(rows)]), None
    if probe.scores_chains:
        chains = ScoredChains.of_sequences(
            examples, TokenStates(*arguments), rows, [probe.scorer] * len(rows)
        )
        return chains.scores, chains
    own: LinearProbe | NetworkProbe = NetworkProbe(probe.scorer)
    if probe.direction is not None and probe.task == "binary":
        own = LinearProbe(probe.direction, probe.bias)
    return score(HiddenStates(*arguments), rows, [own], execution.tuning)[:, 0], None


def _unfamiliar_lengths(probe: SavedProbe, lengths: Array) -> list[Caution]:
    shortest, longest = probe.by_length[0]["shortest"], probe.by_length[-1]["longest"]
    outside = int(((lengths < shortest) | (lengths > longest)).sum())
    message = (
        f"The threshold was set on chains of {shortest} to {longest} rows, and {outside} of these {len(lengths)} "
        "are shorter or longer, so its false-positive rate may not hold. Fit the probe on chains of their length."
    )
    return [Caution(WarningCode.FPR_VARIES_WITH_LENGTH, message)] * (
        outside > flagging(probe).fpr * len(lengths)
    )


@takes(ApplyQuery)
def apply_probe(store: StoreLike, probe: str | SavedProbe, **options: Any) -> ApplyResult:
    """Score a stored slice with a saved probe. Metrics use the labelled rows that the probe has not seen."""
    asked, snapshot = ApplyQuery.of(options), open_repository(store).snapshot()
    saved = probe if isinstance(probe, SavedProbe) else read_probe(snapshot, probe)
    with Execution() as execution:
        examples, cautions = _examples(snapshot, saved, asked, execution)
        (part,) = examples.slices.values()
        rows = np.union1d(part.rows, part.unlabelled)
        cautions += _check(examples, saved, rows)
        scores, chains = _scores(examples, saved, rows, execution)
    seen = np.asarray(np.isin(row_hashes(examples, rows), saved.seen).any(axis=0))
    unit = "chain" if saved.scores_chains else "row"
    if seen.any():
        message = (
            f"{seen.sum()} of the {len(rows)} {unit}s share a group or a text with the probe's training rows, and are "
            "left out of the metrics. `featurestore auc` cross-fits such rows."
        )
        cautions.append(Caution(WarningCode.TRAINED_ROWS_LEFT_OUT, message))
    if saved.task == "binary":
        found = _flags(saved, asked, examples, rows, scores, chains, seen, cautions)
    else:
        found = _predictions(saved, asked, examples, rows, scores, seen, cautions)
    found["scores"] = found["scores"].drop_columns("fold").append_column("seen", pa.array(seen))
    result = ApplyResult(
        query=described(asked),
        datasets=examples.provenance(),
        **warning_fields(cautions),
        probe=saved.name,
        test=asked.test,
        n_scored=len(rows),
        n_seen=int(seen.sum()),
        scored=unit,
        level="chain" if saved.per == "chain" else "row",
        **found,
    )
    emit(result.warnings)
    return answered("apply", ApplyQuery, snapshot, result, probe_read(snapshot, probe, saved))


def _in_probe_terms(probe: SavedProbe, target: Target) -> Target:
    """Classes in the probe's order, and then those that it does not know."""
    if target.kind != probe.task:  # the rows have no such column
        if probe.task == "number":
            return Number(np.full((len(target.values), len(probe.names)), np.nan), tuple(probe.names))
        return Classes(target.values, tuple(probe.names))
    if probe.task == "number":
        return Number(target.values, tuple(probe.names))
    places = {name: place for place, name in enumerate(dict.fromkeys([*probe.names, *target.names]))}
    return Classes(np.array([*map(places.get, target.names), -1])[target.values], tuple(places))


def _predictions(
    probe: SavedProbe,
    asked: ApplyQuery,
    examples: Examples,
    rows: Array,
    scores: Array,
    seen: Array,
    cautions: list[Caution],
) -> dict[str, Any]:
    """The result's fields for classes and numbers."""
    target = _in_probe_terms(probe, examples.target.take(rows))
    scores = np.pad(scores, [(0, 0), (0, len(target.names) - len(probe.names))], constant_values=NEVER)
    table = score_table(examples, rows, target, scores, np.full(len(rows), HELD_OUT))
    found = {"names": list(target.names), "metrics": {}, "n_flagged": 0, "scores": table}
    cautions += examples.cautions
    if not len(fair := np.flatnonzero(target.known & ~seen)):
        return found
    target, groups = target.take(fair), examples.groups[rows[fair]]
    cautions += small_sample(asked.test, target, groups, asked.bootstrap > 0)
    cautions += untrained(target, target.strata >= len(probe.names), asked.test)
    sample = Sample(scores[fair], target.values, groups if asked.resample == "groups" else rows[fair])
    return found | all_metrics(target, [sample], asked.bootstrap, asked.seed)


def _flags(
    probe: SavedProbe,
    asked: ApplyQuery,
    examples: Examples,
    rows: Array,
    scores: Array,
    chains: ScoredChains | None,
    seen: Array,
    cautions: list[Caution],
) -> dict[str, Any]:
    """The result's fields for a binary probe."""
    target, threshold = examples.target.take(rows), flagging(probe).threshold
    table = score_table(examples, rows, target, scores, np.full(len(rows), HELD_OUT))
    for name, column in {"probability": probe.probability(scores), "flagged": scores > threshold}.items():
        table = table.append_column(name, pa.array(column))
    figures, by_length = {}, []
    if (fair := target.known & ~seen).any():
        judged = (
            chains.only(fair) if chains else ScoredChains.of_rows(examples, rows[fair], scores[fair], "none")
        )
        figures = _metrics(probe, asked, examples, rows[fair], scores[fair], judged, cautions)
        if probe.per == "chain":
            by_length = judged.by_length(threshold, probe.live_threshold)
    if probe.by_length:
        lengths = chains.lengths if chains else examples.in_order(rows)[1].sizes
        cautions += _unfamiliar_lengths(probe, lengths)
    return {
        "n_flagged": int((scores > threshold).sum()),
        "metrics": figures,
        "by_length": by_length,
        "scores": table,
    }


def _metrics(
    probe: SavedProbe,
    asked: ApplyQuery,
    examples: Examples,
    rows: Array,
    scores: Array,
    chains: ScoredChains,
    cautions: list[Caution],
) -> dict[str, Estimate]:
    labels, (threshold, fpr, calibration) = examples.target.values[rows], flagging(probe)
    cautions += small_sample(
        asked.test, examples.target.take(rows), examples.groups[rows], asked.bootstrap > 0
    )
    units = examples.groups[rows] if asked.resample == "groups" else rows
    resamples = Resamples([units], asked.bootstrap, asked.seed)
    units = resamples.units[0]
    sample = Sample(scores, labels, units)
    statistics = {
        "auc": AUC.weighted(sample),
        "brier_calibrated": calibrated_brier(calibration).weighted(sample),
    }
    chain_units = units[np.searchsorted(rows, chains.rows)]
    if probe.per == "chain":  # the figures are of what the threshold was set on
        scores, labels, units = chains.scores, chains.labels, chain_units
        statistics |= {} if probe.scores_chains else {"step_auc": statistics["auc"]}
        statistics["auc"] = AUC.weighted(Sample(scores, labels, units))
        cautions += chains.length_cautions(threshold)
    if 0 < (negatives := int((labels == 0).sum())) < 3 / fpr:
        message = (
            f"The false-positive rate rests on {negatives} negative {probe.per}s, too few to tell it from "
            f"{100 * fpr:g}%, whatever its interval says."
        )
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    for name, label in rate_names(probe.per):
        statistics[name] = mean(scores > threshold, units, labels == label)
    statistics |= chains.live_rates(chain_units, probe.live_threshold, threshold)
    return estimates(statistics, resamples)
