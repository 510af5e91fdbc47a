"""The thresholds of an audit's probes, set just as `probe fit` sets one."""

import numpy as np

from analyses.data.cautions import control_cautions
from analyses.data.examples import Examples
from analyses.data.token_filter import token_filter
from analyses.evaluation.audit.nested import Chosen
from analyses.evaluation.control import (
    as_saved,
    control_examples,
    seen_outside,
    threshold_rows,
    thresholds_on,
)
from analyses.evaluation.experiment import Experiment
from analyses.operations.fitting import held_out
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.query import FitQuery


class Flagging:
    """It reads the train slice and the control alone, so no test slice moves a threshold.

    Its masks have a value for each labelled row of the train slice. No probe may be fitted on those that are `held`.
    """

    def __init__(self, snapshot: Snapshot, query: FitQuery, execution: Execution) -> None:
        experiment = Experiment(snapshot, query.cross_fit(), execution)
        self._query, self._execution, self._examples = query, execution, experiment.examples
        self._train, self.cautions = experiment.pair.train, list[Caution]()
        self.held, control = np.zeros(len(self._train.rows), dtype=bool), None
        if query.control:
            token_where = token_filter(self._examples, self._train, query)[0]
            control = control_examples(self._examples, query, token_where, execution)
            self.cautions += control_cautions(self._examples, control)
        else:
            self.held = held_out(experiment.splitter, experiment.evaluator, query.fpr)[self._train.rows]
        self._source, self._rows = threshold_rows(self._examples, control, query)
        self._is_tied, self._control_hashes = dict[int, Array](), dict[int, Array]()

    @property
    def control(self) -> list[dict[str, object]]:
        """The provenance of the control's datasets."""
        return self._source.provenance() if self._query.control else []

    def require_layers(self, layers: list[int]) -> None:
        self._source.layers(layers)

    def _of_control(self, layer: int) -> tuple[Array, Array]:
        if layer not in self._is_tied:
            seen = np.unique(self._examples.hashes(self._train.rows, layer))
            self._is_tied[layer] = self._source.is_among(seen, self._rows, layer)
        return self._rows, self._is_tied[layer]

    def is_in_control(self, examples: Examples, rows: Array, layer: int) -> Array:
        """Whether each row shares a group, text, states or question with a control row that sets the threshold."""
        if not self._query.control:
            return np.zeros(len(rows), dtype=bool)
        if layer not in self._control_hashes:
            used = self._rows[~self._of_control(layer)[1] & (self._source.target.values[self._rows] != 1)]
            self._control_hashes[layer] = np.unique(self._source.hashes(used, layer))
        return examples.is_among(self._control_hashes[layer], rows, layer)

    def _of_training(self, is_known: Array) -> tuple[Array, Array]:
        examples, source, unknown = self._examples, self._source, self._train.rows[~is_known]
        is_unknown = (
            np.isin(self._rows, unknown)
            if source is examples
            else np.isin(source.chains[self._rows], examples.chains[unknown])
        )
        rows = self._rows[~is_unknown]
        return rows, seen_outside(source, rows, examples.groups[self._train.rows[self.held]])

    def threshold(self, chosen: Chosen, is_known: Array) -> float | None:
        """For a probe that may know only these training rows. None if they are too few, or it is no probe of ours."""
        query, scorer = self._query, chosen.fitted.scorer
        if scorer is None:
            return None
        scorer = as_saved(scorer, query)
        rows, is_seen = self._of_control(chosen.layer) if query.control else self._of_training(is_known)
        try:
            thresholds = thresholds_on(
                self._source, rows, is_seen, query, scorer, chosen.layer, self._execution
            )
        except InputError as error:
            if query.control:
                raise
            self.cautions.append(Caution(WarningCode.METRIC_LEFT_OUT, f"Some rates are left out. {error}"))
            return None
        # One of each kind, since they differ only in their numbers.
        self.cautions += [one for one in thresholds.cautions if one.code not in dict(self.cautions)]
        return thresholds.value
