"""Why a result has no interval, and warnings about results that are right but surprising."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from analyses.data.targets import Target, score_shape
from analyses.evaluation.bootstrap import LEAST_GROUPS
from analyses.evaluation.metrics import HEADLINE, Sample
from analyses.results import Cell, Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution, WarningCode, listing
from featurestore.utils.layer_lists import format_layers

POOLING_GAP = 0.02
_FEW_ROWS = 10
_EVEN_SHARES = 40  # of the squared error. A normal error is that large once in billions of rows.
_SLIGHT = 0.1  # a correlation
_REMEDY = (
    f"An interval takes {LEAST_GROUPS} groups of like size, and more where a few hold most of the rows. "
    "Add groups, or choose finer ones."
)
REVERSAL = (
    "That happens when something, such as a city, recurs in another fold with the opposite label. It pulls AUCs "
    "down; group_by can keep it in one fold."
)


def small_sample(
    name: str, target: Target, units: Array, has_interval: bool, folds: Array | None = None
) -> list[Caution]:
    """About the test rows of the slice `name`. A class is known only as well as the number of its groups allows."""
    sample = Sample(np.zeros((len(units), *score_shape(target))), target.values, units, folds=folds)
    n_groups, cautions = HEADLINE[target.kind].weighted(sample).n_groups, []
    if has_interval and n_groups < LEAST_GROUPS:
        what = f"The rarer label of {name}" if target.kind == "binary" else f"The target of {name}"
        message = f"{what} counts as only {n_groups:.2g} groups, so there is no interval. {_REMEDY}"
        if target.kind == "binary" and not np.ptp(target.values):
            message = f"{name} has only one label, so there is no AUC."
        cautions.append(Caution(WarningCode.FEW_GROUPS, message))
    sizes = np.unique(target.strata, return_counts=True)[1]
    if target.kind != "number" and sizes.min() < _FEW_ROWS:
        message = (
            f"{(sizes < _FEW_ROWS).sum()} of the {len(sizes)} classes of {name} have fewer than {_FEW_ROWS} test "
            "rows, so little is known of them."
        )
        cautions.append(Caution(WarningCode.FEW_OF_A_CLASS, message))
    return cautions


def without_interval(metrics: Mapping[str, Estimate]) -> list[Caution]:
    """For metrics that rest on fewer groups than the headline does, such as those of clean chains."""
    names = [name for name, estimate in metrics.items() if estimate.ci_low is None]
    message = f"There are too few groups for an interval of {listing(names)}. {_REMEDY}"
    return [Caution(WarningCode.FEW_GROUPS, message)] if names else []


def is_reversed(auc: float, ci_high: float | None) -> bool:
    return auc < 0.4 and ci_high is not None and ci_high < 0.5


def reversed_baseline(name: str, alone: Estimate) -> list[Caution]:
    """Of a baseline's own AUC."""
    if not is_reversed(alone.value, alone.ci_high):
        return []
    message = f"The {name} baseline is far below 0.5, so the lead over it is inflated. {REVERSAL}"
    return [Caution(WarningCode.BASELINE_REVERSED, message)]


def _dominant_miss(cell: Cell) -> float:
    share = cell.largest_miss or 0
    return share if share > max(0.1, min(0.5, _EVEN_SHARES / cell.n_test)) else 0


def _reversal(cell: Cell) -> float:
    is_itself = cell.task == "binary" and cell.train == cell.test and cell.layer == cell.test_layer
    return 0.5 - cell.value if is_itself and is_reversed(cell.value, cell.ci_high) else 0


# A code, how badly a cell shows it and the most that is harmless, and the message about the worst cell.
_CHECKS: list[tuple[WarningCode, Callable[[Cell], float], float, str]] = [
    (
        WarningCode.ERASURE_INCOMPLETE,
        lambda cell: cell.concept_left or 0,
        _SLIGHT,
        "After the erasure, the scores of {cell.test} still follow the concept among rows of the same target "
        "(correlation up to {cell.concept_left:.2f}{layers}), so part of the result may come from it. An eraser "
        "needs more rows than the states are wide: add rows, or set erase_on to a larger slice.",
    ),
    (
        WarningCode.ONE_ROW_DOMINATES,
        _dominant_miss,
        0,
        "One of the {cell.n_test} test rows of {cell.test} makes up to {cell.largest_miss:.0%} of the squared "
        "error{layers}, so R² says much of that row. Find it in the scores of evaluate, and see Spearman's "
        "correlation there.",
    ),
    (
        WarningCode.FOLDS_DISAGREE,
        lambda cell: abs(cell.value - (cell.auc_within_folds or cell.value)),
        POOLING_GAP,
        "For {cell.train} → {cell.test}, the pooled AUC is {cell.value:.3f} but the mean within folds is "
        "{cell.auc_within_folds:.3f}{layers}: each fold's probe has its own offset and scale on these rows. "
        "auc_method=within_folds is not affected.",
    ),
    (
        WarningCode.REVERSED,
        _reversal,
        0,
        "{cell.train} scores far below 0.5 on its own held-out rows{layers}. " + REVERSAL,
    ),
]


def cell_cautions(cells: Sequence[Cell]) -> list[Caution]:
    """About the cells of one pair of slices."""
    cautions = []
    for code, severity, harmless, message in _CHECKS:
        if affected := [cell for cell in cells if severity(cell) > harmless]:
            layers = format_layers(sorted({cell.layer for cell in affected if cell.layer is not None}))
            where = f", at layers {layers}" if layers and len(cells) > 1 else ""
            cautions.append(Caution(code, message.format(cell=max(affected, key=severity), layers=where)))
    return cautions
