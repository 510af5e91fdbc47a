"""The rows that set a probe's thresholds: a control slice, or held-out groups of the training slice."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from analyses.data.examples import Examples
from analyses.data.token_filter import read_places, with_tokens
from analyses.evaluation.monitoring import Scored
from analyses.evaluation.thresholds import design_effect, fit_threshold
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.probes.scorer import Scorer
from featurestore.query import FitQuery

_LEAST_GROUPS = 10  # fewer do not show how alike a group's rows are


class Thresholds(NamedTuple):
    value: float
    live: float | None
    fpr_bound: float  # of both
    scored: Scored  # every row that the probe had not seen
    negatives: Scored  # the rows or chains that set `value`
    chains: Scored  # those that set `live`
    cautions: list[Caution]


def control_examples(
    trained: Examples, query: FitQuery, token_where: str | None, execution: Execution
) -> Examples:
    """The control slice as the probe will read it. It has the probe's target and groups if it has their columns."""
    key = str(query.control), with_tokens(query.control_where, token_where)
    build = partial(
        Examples,
        trained.snapshot,
        [key],
        execution,
        model=trained.model,
        dataset=query.dataset,
        flip=query.flip,
    )
    bare = build(target="NULL", group_by=None)
    has_labels = bare.can_evaluate(query.target) and any(v is not None for v in bare.values(query.target))
    probe_means = trained.meaning(trained.datasets[0])
    control = build(
        target=query.target if has_labels else "NULL",
        group_by=query.group_by if query.group_by and bare.can_evaluate(query.group_by) else None,
        probe_means=probe_means,
    )
    _require_not_negated(control, control.slices[key].rows, probe_means)
    if any(dataset.space != trained.datasets[0].space for dataset in control.datasets):
        raise InputError(
            f"The control {query.control!r} has other weights, or another site or width, than {query.train!r}. "
            "Ingest it with the same settings."
        )
    control = control.by_chain() if query.scores_chains else control
    rows = control.slices[key].all_rows
    read = read_places(trained, trained.slices[query.train, query.train_where], token_where).get("positions")
    positions = control.meta["position"].take(rows).unique().to_pylist()
    if read and control.datasets[0].states.prompt.get("kind") == "responses" and set(positions) - set(read):
        raise InputError(
            f"The probe reads responses at {listing(read)}, and the control has rows at {listing(positions)}. "
            f"Name the position, as in {control.datasets[0].name}:{read[0]}."
        )
    rows = rows[control.target.values[rows] != 1]
    if query.unit == "chain":
        rows = rows[np.unique(control.chains[rows], return_index=True)[1]]
    _require_enough(query, np.zeros(len(rows)), control.groups[rows], "")  # before any probe is fitted
    return control


def threshold_rows(trained: Examples, control: Examples | None, query: FitQuery) -> tuple[Examples, Array]:
    """The examples and rows that `thresholds_on` takes: the control's, or else the training slice's."""
    if control:
        (part,) = control.slices.values()
        return control, part.all_rows
    source = trained if query.aggregate == "none" else trained.by_chain()
    return source, source.slices[query.train, query.train_where].all_rows


def seen_outside(examples: Examples, rows: Array, held_groups: Array) -> Array:
    """Whether each of a training slice's rows lies outside the held-out groups, or repeats a row that does."""
    is_seen = ~np.isin(examples.groups[rows], held_groups)
    return is_seen | examples.repeats(rows, rows[is_seen])


def as_saved(scorer: Scorer, query: FitQuery) -> Scorer:
    """A fitted probe's scorer as it reads new text, with the query's pooling."""
    aggregate = scorer.aggregate if query.aggregate == "none" else query.aggregate
    return replace(scorer, pool=query.pool, aggregate=aggregate)


def _require_not_negated(control: Examples, rows: Array, probe_means: str) -> None:
    """Or the threshold would be set on just the rows that the probe should flag. `rows` are the labelled ones."""
    for dataset in map(control.datasets.__getitem__, np.unique(control.dataset_index[rows])):
        means = control.meaning(dataset)
        if means == f"not {probe_means}" or probe_means == f"not {means}":
            raise InputError(
                f"Label 1 means {probe_means} to the probe and {means} in the control {dataset.name}, so the threshold "
                "would be set on the rows to flag. Name both datasets in --flip, or neither."
            )


def _require_enough(query: FitQuery, scores: Array, groups: Array, left_out: str) -> None:
    """The highest of n independent scores is exceeded by 1 / (n + 1) of new ones, and no lower rate can be shown."""
    independent, n_groups = math.ceil(1 / query.fpr - 1 - 1e-9), len(np.unique(groups))
    needed = math.ceil(independent * design_effect(scores, groups) - 1e-9) if len(scores) else independent
    least_groups, unit = (
        max(min(independent, _LEAST_GROUPS), 2),
        "chains" if query.unit == "chain" else "rows",
    )
    if len(scores) < needed or n_groups < least_groups:
        raise InputError(
            f"A false-positive rate of {100 * query.fpr:g}% needs at least {needed} control {unit} without label 1, "
            f"in {least_groups} or more groups, and {query.control!r} has {len(scores)} in {n_groups} groups. "
            f"{left_out}Add {unit}, or raise fpr."
        )


def thresholds_on(
    examples: Examples,
    rows: Array,
    is_seen: Array,
    query: FitQuery,
    scorer: Scorer,
    layer: int,
    execution: Execution,
    is_live: bool = False,
) -> Thresholds:
    """A probe's thresholds, from its scores on the negatives that it has not seen.

    Args:
        examples: They are sequences if the scorer takes chains.
        rows: Of the query's control, whose unlabelled rows count as negatives, or else of its training slice.
        is_seen: Whether each is tied to the probe's training rows, and so is left out.
        is_live: Also set a threshold for chains that are tested at every token.

    Raises:
        InputError: If the negatives are too few.
    """
    scored = (
        Scored.of(examples, rows[~is_seen], scorer, layer, execution) if not is_seen.all() else Scored.none()
    )
    steps, chains = scored.negatives(examples.chains[rows[is_seen]], with_unlabelled=bool(query.control))
    negatives = chains if query.unit == "chain" else steps
    if query.control:
        tied = f"{is_seen.sum()} more share a group, text, states or question with the training rows. "
        _require_enough(query, negatives.scores, negatives.groups, tied if is_seen.any() else "")
    elif len(steps.scores) < 2:
        raise InputError(
            f"{query.train!r} has too few groups with label 0 to hold out two negatives for a threshold. "
            "Add rows, choose finer groups, or give a control."
        )
    elif len(negatives.scores) < 2:
        raise InputError(
            f"{query.train!r} has too few chains without label 1 to set a threshold. Use per=step."
        )
    thresholds = [fit_threshold(negatives.scores, negatives.groups, query.fpr)]
    if is_live and len(chains.scores) > 1 and scored.by_chain().lengths.max() > 1:
        thresholds.append(fit_threshold(chains.peaks, chains.groups, query.fpr))
    value, live = thresholds[0].value, thresholds[1].value if thresholds[1:] else None
    bound, cautions = max(each.fpr_bound for each in thresholds), []
    if any(each.is_extrapolated for each in thresholds):
        needed = (
            f"{1 / query.fpr - 1:.0f} independent chains" if query.control else f"{2 / query.fpr:.0f} groups"
        )
        message = (
            f"A false-positive rate of {100 * query.fpr:g}% takes {needed} without label 1, and "
            f"{query.control or query.train} has fewer. The {'live ' if query.control else ''}threshold is set high, "
            f"and its rate is only known to be below {bound:.1%}."
        )
        cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
    cautions += chains.length_cautions(value) if query.unit == "chain" else []
    return Thresholds(value, live, bound, scored, negatives, chains, cautions)
