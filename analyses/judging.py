"""From a pair's scores to its figures."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from analyses import statistics
from analyses.design import HELD_OUT, Design, Pair, require_both_classes
from analyses.lapack import Array
from analyses.results import SCORES, Cell
from analyses.scene import Scene
from featurestore.query import Question
from featurestore.util import format_layers

_FEW = 10
_POOLING_GAP = 0.02
REVERSAL = (
    "That happens when something, such as a city, recurs in another fold with the opposite label. It pulls AUCs "
    "down; group_by can keep it in one fold."
)


def score_table(scene: Scene, rows: Array, labels: Array, scores: Array, folds: Array) -> pa.Table:
    columns = [
        *(scene.meta[name].take(rows) for name in ("dataset", "row", "chain_id")),
        scene.group_names.take(scene.groups[rows]),
        pa.array(labels, pa.int32(), mask=labels < 0),
        scores,
        pa.array(folds, pa.int32(), mask=folds == HELD_OUT),
    ]
    return pa.table(columns, schema=SCORES)


class Judge:
    """`rows`, `labels` and `folds` are of what is judged: test rows, or with `aggregate` each chain's last."""

    def __init__(self, design: Design, pair: Pair, both_classes: bool = True) -> None:
        self.scene, self.options, self.pair = design.scene, design.options, pair
        self.rows, self.folds = pair.rows, pair.folds
        if self.options.aggregate != "none":
            keys = [self.scene.integers(name)[pair.rows] for name in ("step", "token_index")]
            chains = self.scene.chains[pair.rows]
            self._order = np.lexsort([*keys, chains])
            self._starts = np.flatnonzero(np.diff(chains[self._order], prepend=-1))
            self._last = self._order[np.append(self._starts[1:], len(chains)) - 1]
            self.rows, self.folds = pair.rows[self._last], pair.folds[self._last]
        self.labels = self.pooled_labels(self.scene.labels)
        if both_classes:
            require_both_classes(
                self.labels,
                f"Pooled by chain, {pair.test.name!r}",
                "A chain is positive if any of its rows is. Leave aggregate out, or test on other chains.",
            )

    def pooled_labels(self, labels: Array) -> Array:
        """From a label for each scene row."""
        own = labels[self.pair.rows]
        return (
            own if self.options.aggregate == "none" else np.maximum.reduceat(own[self._order], self._starts)
        )

    def pooled(self, scores: Array) -> Array:
        """From a score for each of the pair's rows."""
        how = self.options.aggregate
        if how == "last":
            scores = scores[self._last]
        elif how == "max":
            scores = np.maximum.reduceat(scores[self._order], self._starts)
        elif how == "mean":
            scores = np.add.reduceat(scores[self._order], self._starts) / np.diff(
                self._starts, append=len(scores)
            )
        return statistics.with_exact_ties(scores)

    @property
    def units(self) -> Array:
        return self.scene.groups[self.rows] if self.options.resample == "groups" else self.rows

    @cached_property
    def resamples(self) -> statistics.Resamples:
        return statistics.Resamples([self.units], self.options.bootstrap, self.options.seed)

    def resampled(self, pooled: Array) -> Array:
        return self.resamples.apply(statistics.weighted_auc(pooled, self.labels, self.resamples.units[0]))

    @cached_property
    def _facts(self) -> dict[str, Any]:
        pair = self.pair
        trained, tested = int(self.scene.labels[pair.train_rows].sum()), int(self.labels.sum())
        return {
            "train": pair.train.name,
            "test": pair.test.name,
            "protocol": pair.protocol,
            "model": self.scene.model,
            "n_train": len(pair.train_rows),
            "n_train_positive": trained,
            "n_train_negative": len(pair.train_rows) - trained,
            "n_per_fit": max(len(fit.rows) for fit in pair.fits.values()),
            "n_test": len(self.labels),
            "n_test_positive": tested,
            "n_test_negative": len(self.labels) - tested,
            "n_train_unlabelled": len(pair.train.unlabelled),
            "n_test_unlabelled": len(pair.test.unlabelled),
            "n_dropped": pair.n_dropped,
        }

    def cell(self, pooled: Array, layer: int | None, test_layer: int | None = None) -> Cell:
        low, high = (
            statistics.percentile_interval(self.resampled(pooled)) if self.options.bootstrap else (None, None)
        )
        last = self.scene.last_layer
        return Cell(
            layer=layer,
            test_layer=layer if test_layer is None else test_layer,
            depth=layer / last if last and layer is not None else None,
            auc=statistics.auc(pooled, self.labels),
            ci_low=low,
            ci_high=high,
            auc_within_folds=statistics.auc_within_folds(pooled, self.labels, self.folds),
            **self._facts,
        )

    def table(self, pooled: Array) -> pa.Table:
        return score_table(self.scene, self.rows, self.labels, pooled, self.folds)

    def warnings(self) -> list[str]:
        name, found = self.pair.test.name, []
        options: Question = self.options
        if (fewest := min(self.labels.sum(), (1 - self.labels).sum())) < _FEW:
            found.append(f"{name} has only {fewest} of its rarer class, so its AUC and interval are rough.")
        elif options.bootstrap and (count := len(np.unique(self.units))) < _FEW:
            found.append(
                f"{name} has only {count} groups to resample, so its interval is too narrow to trust."
            )
        chains = self.scene.chains if options.aggregate != "none" else None
        if chains is not None and np.isin(chains[self.pair.test.unlabelled], chains[self.rows]).any():
            found.append(
                f"Unlabelled rows of {name} are left out of their chains' scores. Where labels stop at the "
                "first error, that tells the pooling where the error is."
            )
        return found


def is_reversed(auc: float, ci_high: float | None) -> bool:
    return auc < 0.4 and ci_high is not None and ci_high < 0.5


def cell_warnings(cells: Sequence[Cell]) -> list[str]:
    reversed_at: dict[str, list[int | None]] = {}
    for cell in cells:
        if cell.train == cell.test and cell.layer == cell.test_layer and is_reversed(cell.auc, cell.ci_high):
            reversed_at.setdefault(cell.train, []).append(cell.layer)
    return _pooling_warnings(cells) + [
        f"{name} scores far below 0.5 on its own held-out rows"
        + ("" if None in layers else f" at layers {format_layers(layer or 0 for layer in layers)}")
        + f". {REVERSAL}"
        for name, layers in reversed_at.items()
    ]


def _pooling_warnings(cells: Sequence[Cell]) -> list[str]:
    """Where the pooled AUC and the mean over folds disagree."""
    apart: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.auc_within_folds is not None and abs(cell.auc - cell.auc_within_folds) > _POOLING_GAP:
            apart.setdefault(f"{cell.train} → {cell.test}", []).append(cell)
    found = []
    for name, own in apart.items():
        worst = max(own, key=lambda cell: abs(cell.auc - (cell.auc_within_folds or 0)))
        where = "" if worst.layer is None else f" at layer {worst.layer}"
        where += f" → {worst.test_layer}" if worst.test_layer != worst.layer else ""
        layers = format_layers(sorted({cell.layer or 0 for cell in own}))
        found.append(
            f"For {name}{where}, the pooled AUC is {worst.auc:.3f} but the mean within folds is "
            f"{worst.auc_within_folds:.3f}: each fold's probe has its own offset and scale on these rows."
            + (
                f" They differ by over {_POOLING_GAP} in {len(own)} cells, at layers {layers}."
                if own[1:]
                else ""
            )
        )
    return found
