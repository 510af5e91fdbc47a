"""Warnings about figures that may mislead: from too little data, or from how the folds fall."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from analyses.data.targets import Target
from analyses.evaluation.metrics import AUC
from analyses.results import Cell
from analyses.utils.arrays import Array
from featurestore.errors import Caution, WarningCode
from featurestore.utils.layer_lists import format_layers

_FEW = 10
_POOLING_GAP = 0.02
_EVEN_SHARES = 40  # of the squared error. A normal error is that large once in billions of rows.
_SLIGHT = 0.1  # a correlation
REVERSAL = (
    "That happens when something, such as a city, recurs in another fold with the opposite label. It pulls AUCs "
    "down; group_by can keep it in one fold."
)


def few_groups(name: str, labels: Array, groups: Array, what: str = "") -> list[Caution]:
    """A class is known only as well as the number of its own groups allows, however many rows it has."""
    for label in np.unique(labels):
        sizes = np.unique(groups[labels == label], return_counts=True)[1]
        # Kish's effective number, which is small where a few groups hold most of the rows.
        effective = sizes.sum() ** 2 / (sizes**2).sum()
        if len(sizes) < _FEW or effective < _FEW / 2:
            where = (
                f"in only {len(sizes)}"
                if len(sizes) < _FEW
                else f"mostly in {effective:.0f} of its {len(sizes)}"
            )
            what = what or f"Label {label}"
            message = f"{what} of {name} lies {where} groups, so its interval is too narrow to trust."
            return [Caution(WarningCode.FEW_GROUPS, message)]
    return []


def small_sample(name: str, target: Target, groups: Array, has_interval: bool) -> list[Caution]:
    labels = target.strata
    if target.kind != "binary":
        sizes = np.unique(labels, return_counts=True)[1]
        message = (
            f"{(sizes < _FEW).sum()} of the {len(sizes)} classes of {name} have fewer than {_FEW} test rows, so "
            "their own figures are rough, and the intervals of the averages over classes may be too narrow."
        )
        found = [Caution(WarningCode.FEW_OF_A_CLASS, message)] * bool(
            target.kind == "classes" and sizes.min() < _FEW
        )
        return found + (few_groups(name, np.zeros_like(labels), groups, "The target") if has_interval else [])
    if 0 < (fewest := min(labels.sum(), (1 - labels).sum())) < _FEW:
        message = f"{name} has only {fewest} of its rarer class, so its AUC and interval are rough."
        return [Caution(WarningCode.FEW_OF_A_CLASS, message)]
    return few_groups(name, labels, groups) if has_interval else []


def is_reversed(auc: float, ci_high: float | None) -> bool:
    return auc < 0.4 and ci_high is not None and ci_high < AUC.chance


def cell_cautions(cells: Sequence[Cell]) -> list[Caution]:
    found = _concept_left(cells) + _one_row_dominates(cells)
    cells = [cell for cell in cells if cell.task == "binary"]
    reversed_at: dict[str, list[int | None]] = {}
    for cell in cells:
        if (
            cell.train == cell.test
            and cell.layer == cell.test_layer
            and is_reversed(cell.value, cell.ci_high)
        ):
            reversed_at.setdefault(cell.train, []).append(cell.layer)
    found += _folds_disagree(cells)
    for name, layers in reversed_at.items():
        where = "" if None in layers else f" at layers {format_layers(layer or 0 for layer in layers)}"
        message = f"{name} scores far below 0.5 on its own held-out rows{where}. {REVERSAL}"
        found.append(Caution(WarningCode.REVERSED, message))
    return found


def _at_layers(cells: Sequence[Cell]) -> str:
    layers = format_layers(sorted({cell.layer for cell in cells if cell.layer is not None}))
    return f", at layers {layers}" if layers and len(cells) > 1 else ""


def _one_row_dominates(cells: Sequence[Cell]) -> list[Caution]:
    ruled = [
        cell for cell in cells if (cell.largest_miss or 0) > max(0.1, min(0.5, _EVEN_SHARES / cell.n_test))
    ]
    if not ruled:
        return []
    worst = max(ruled, key=lambda cell: cell.largest_miss or 0)
    message = (
        f"One of the {worst.n_test} test rows of {worst.test} makes {'up to ' * (len(ruled) > 1)}"
        f"{worst.largest_miss:.0%} of the squared error{_at_layers(ruled)}, so R² says much of that row. Find it in "
        "the scores of evaluate, and see Spearman's correlation there."
    )
    return [Caution(WarningCode.ONE_ROW_DOMINATES, message)]


def _concept_left(cells: Sequence[Cell]) -> list[Caution]:
    if not (leaking := [cell for cell in cells if (cell.concept_left or 0) > _SLIGHT]):
        return []
    worst, where = max(leaking, key=lambda cell: cell.concept_left or 0), _at_layers(leaking)
    message = (
        f"After the erasure, the scores of {worst.test} still follow the concept among rows of the same target "
        f"(correlation {'up to ' * (len(leaking) > 1)}{worst.concept_left:.2f}{where}), "
        "so part of the figure may come from it. An eraser needs more rows than the states are wide: add rows, "
        "or set erase_on to a larger slice."
    )
    return [Caution(WarningCode.ERASURE_INCOMPLETE, message)]


def _folds_disagree(cells: Sequence[Cell]) -> list[Caution]:
    """Where the pooled AUC and the mean over folds disagree."""
    apart: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.auc_within_folds is not None and abs(cell.value - cell.auc_within_folds) > _POOLING_GAP:
            apart.setdefault(f"{cell.train} → {cell.test}", []).append(cell)
    found = []
    for name, own in apart.items():
        worst = max(own, key=lambda cell: abs(cell.value - (cell.auc_within_folds or 0)))
        where = "" if worst.layer is None else f" at layer {worst.layer}"
        where += f" → {worst.test_layer}" if worst.test_layer != worst.layer else ""
        layers = format_layers(sorted({cell.layer or 0 for cell in own}))
        message = (
            f"For {name}{where}, the pooled AUC is {worst.auc:.3f} but the mean within folds is "
            f"{worst.auc_within_folds:.3f}: each fold's probe has its own offset and scale on these rows."
        )
        if len(own) > 1:
            message += f" They differ by over {_POOLING_GAP} in {len(own)} cells, at layers {layers}."
        found.append(Caution(WarningCode.FOLDS_DISAGREE, message))
    return found
