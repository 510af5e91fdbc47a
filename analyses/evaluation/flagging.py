"""The rows that set a probe's thresholds: a control slice, or held-out groups of the training slice."""

import math
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from analyses.data.cautions import control_cautions
from analyses.data.examples import Examples
from analyses.data.splits import Subset
from analyses.data.token_filter import read_places, with_tokens
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.monitoring import Scored
from analyses.evaluation.thresholds import design_effect, fit_threshold
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.probes.scorer import Scorer
from featurestore.query import FitQuery

_HELD_OUT_SHARES = (0.25, 0.5)  # of the groups, the least and the most that set a threshold
_WANTED_ABOVE = 2  # held-out groups with a negative above the threshold, where those shares allow
_LEAST_GROUPS = 10  # fewer do not show how alike a group's rows are


class Thresholds(NamedTuple):
    value: float
    live: float | None
    fpr_bound: float  # of both
    scored: Scored  # every row that the probe had not seen
    negatives: Scored  # the rows or chains that set `value`
    chains: Scored  # those that set `live`
    n_seen: int  # rows that were left out, as tied to the probe's training rows


class Flagging:
    """Sets the thresholds of an experiment's probes. It reads only the train slice and the control.

    Attributes:
        control: The control slice as a probe will read it, if the query has one.
        held: Whether each example lies in a group that sets the threshold in its place.
        fit: The rows of a probe that may be kept, which are the others.
        seen: For a layer, the hashes of all that such a probe has learnt from.
    """

    def __init__(self, experiment: Experiment, query: FitQuery, token_where: str | None) -> None:
        trained, train, splitter = experiment.examples, experiment.pair.train, experiment.splitter
        self.query, self._execution, self._trained, self._train = query, experiment.execution, trained, train
        self.cautions: list[Caution] = []
        self.control = self._read_control(token_where) if query.control else None
        self.held = np.zeros(len(trained), dtype=bool)
        if trained.target.kind == "binary" and not query.control:
            rows, labels = experiment.evaluator.rows, experiment.evaluator.labels
            share = _WANTED_ABOVE / query.fpr / len(np.unique(trained.groups[rows[labels == 0]]))
            is_held = splitter.held_out(rows, labels, np.clip(share, *_HELD_OUT_SHARES))
            self.held = np.isin(trained.groups, trained.groups[rows[is_held]])
        self.fit = splitter.fit(train, subset=Subset(~self.held))
        learnt = np.union1d(train.rows, splitter.eraser_rows(self.fit))
        self.seen = cache(lambda layer: np.unique(trained.hashes(learnt, layer)))
        self._is_tied = cache(lambda layer: self.source[0].is_among(self.seen(layer), self.source[1], layer))
        self._hashes_used = cache(self._control_hashes)

    def _read_control(self, token_where: str | None) -> Examples:
        """It has the probe's target and groups if it has their columns."""
        query, trained = self.query, self._trained
        key = str(query.control), with_tokens(query.control_where, token_where)
        build = partial(
            Examples,
            trained.snapshot,
            [key],
            self._execution,
            model=trained.model,
            dataset=query.dataset,
            flip=query.flip,
        )
        bare = build(target="NULL", group_by=None)
        has_labels = bare.can_evaluate(query.target) and any(v is not None for v in bare.values(query.target))
        control = build(
            target=query.target if has_labels else "NULL",
            group_by=query.group_by if query.group_by and bare.can_evaluate(query.group_by) else None,
            probe_means=trained.meaning(trained.datasets[0]),
        )
        self.cautions += control_cautions(trained, control, control.slices[key].rows)
        if any(dataset.space != trained.datasets[0].space for dataset in control.datasets):
            raise InputError(
                f"The control {query.control!r} has other weights, or another site or width, than {query.train!r}. "
                "Ingest it with the same settings."
            )
        control = control.by_chain() if query.scores_chains else control
        rows, read = (
            control.slices[key].all_rows,
            read_places(trained, self._train, token_where).get("positions"),
        )
        positions = control.meta["position"].take(rows).unique().to_pylist()
        if (
            read
            and control.datasets[0].states.prompt.get("kind") == "responses"
            and set(positions) - set(read)
        ):
            raise InputError(
                f"The probe reads responses at {listing(read)}, and the control has rows at {listing(positions)}. "
                f"Name the position, as in {control.datasets[0].name}:{read[0]}."
            )
        rows = rows[control.target.values[rows] != 1]
        if query.unit == "chain":
            rows = rows[np.unique(control.chains[rows], return_index=True)[1]]
        _require_enough(query, np.zeros(len(rows)), control.groups[rows], "")  # before any probe is fitted
        return control

    @cached_property
    def training(self) -> tuple[Examples, Array]:
        """The train slice as a saved probe reads it, with its unlabelled rows."""
        examples = self._trained if self.query.aggregate == "none" else self._trained.by_chain()
        return examples, examples.slices[self.query.train, self.query.train_where].all_rows

    @cached_property
    def source(self) -> tuple[Examples, Array]:
        """The same of the control, if there is one."""
        return (
            (self.control, next(iter(self.control.slices.values())).all_rows)
            if self.control
            else self.training
        )

    def _control_hashes(self, layer: int) -> Array:
        control, rows = self.source
        return np.unique(
            control.hashes(rows[~self._is_tied(layer) & (control.target.values[rows] != 1)], layer)
        )

    def is_in_control(self, examples: Examples, rows: Array, layer: int) -> Array | bool:
        """Whether each row shares a group, text, states or question with a control row that sets the threshold."""
        return bool(self.control) and examples.is_among(self._hashes_used(layer), rows, layer)

    def _candidates(self, layer: int, is_known: Array | None) -> tuple[Array, Array]:
        """Rows of `source`, and whether each is tied to the probe's training rows, and so is left out."""
        (examples, rows), trained = self.source, self._trained
        if self.control:
            return rows, self._is_tied(layer)
        unknown = rows[:0] if is_known is None else self._train.rows[~is_known]
        if examples is trained:
            rows = rows[~np.isin(rows, unknown)]
        else:
            rows = rows[~np.isin(examples.chains[rows], trained.chains[unknown])]
        is_seen = ~np.isin(examples.groups[rows], trained.groups[self.held])
        return rows, is_seen | examples.repeats(rows, rows[is_seen])

    def thresholds(
        self, scorer: Scorer, layer: int, is_known: Array | None = None, is_live: bool = False
    ) -> Thresholds:
        """A probe's thresholds, from its scores on the negatives that it has not seen.

        Args:
            scorer: As it reads new text.
            is_known: Which of the train slice's labelled rows may take part. By default all.
            is_live: Also set a threshold for chains that are tested at every token.

        Raises:
            InputError: If the negatives are too few.
        """
        query, examples, (rows, is_seen) = self.query, self.source[0], self._candidates(layer, is_known)
        scored = (
            Scored.none()
            if is_seen.all()
            else Scored.of(examples, rows[~is_seen], scorer, layer, self._execution)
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
                f"{1 / query.fpr - 1:.0f} independent chains"
                if query.control
                else f"{2 / query.fpr:.0f} groups"
            )
            message = (
                f"A false-positive rate of {100 * query.fpr:g}% takes {needed} without label 1, and "
                f"{query.control or query.train} has fewer. The {'live ' if query.control else ''}threshold is set "
                f"high, and its rate is only known to be below {bound:.1%}."
            )
            cautions.append(Caution(WarningCode.FEW_NEGATIVES, message))
        cautions += chains.length_cautions(value) if query.unit == "chain" else []
        # One of each kind, since those of several probes differ only in their numbers.
        self.cautions += [one for one in cautions if one.code not in dict(self.cautions)]
        return Thresholds(value, live, bound, scored, negatives, chains, int(is_seen.sum()))


def as_saved(scorer: Scorer, query: FitQuery) -> Scorer:
    """A fitted probe's scorer as it reads new text, with the query's pooling."""
    aggregate = scorer.aggregate if query.aggregate == "none" else query.aggregate
    return replace(scorer, pool=query.pool, aggregate=aggregate)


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
