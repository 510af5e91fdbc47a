"""What `erase` names, and how it lies to the target. Nothing here reads a state."""

from collections.abc import Iterator

import numpy as np
from scipy.special import betainc

from analyses.data import columns
from analyses.data.examples import Examples, Slice
from analyses.data.targets import Target
from analyses.utils.arrays import Array, beyond, span
from featurestore.errors import Caution, InputError, WarningCode

_CLOSE = 0.9  # a correlation above which few rows tell the concept from the target
_AS_CLASSES = "Any text is read as classes, such as 'c' || the expression."


def _centred(target: Target) -> Array:
    """A column for each class or number, of length 1 unless it is constant. Unknown values are a class of their own."""
    known, values = target.known, target.values
    if target.kind == "number":
        origin = values[known.argmax()]
        centred = np.column_stack([np.where(known[:, None], values - origin, 0), ~known])
    else:
        centred = (values[:, None] == np.unique(values)).astype(np.float64)
    centred -= centred.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 0, lengths, 1)


class Concept:
    """On one slice, such as the one that its erasers are fitted on. `rows` are those that may be used."""

    def __init__(self, examples: Examples, name: str, source: Slice, with_unlabelled: bool) -> None:
        self._examples, self._name, self._source = examples, name, source
        rows = source.all_rows if with_unlabelled else source.rows
        self._parts: list[Target] = []
        self.cautions: list[Caution] = []
        for expression in examples.expressions(name):
            values = columns.only(examples.values(expression, source.datasets), rows)
            part, cautions = columns.read({expression: values}, "auto", "The concept", _AS_CLASSES)
            self._parts.append(part)
            self.cautions += cautions
        self.rows = rows[np.all([part.known[rows] for part in self._parts], axis=0)]
        self.cautions += columns.left_out(
            f"The concept {name!r}", source.name, len(rows) - len(self.rows), len(rows), " of its eraser"
        )

        classes, within = self.bases(self.rows)
        whole, classes = span(self._columns(self.rows)), classes[:, 1:]
        # |r| of two numbers or binary columns, the correlation ratio of classes and a number, Cramér's V of classes.
        shared = np.square(classes.T @ whole).sum() / max(1, min(classes.shape[1], whole.shape[1]))
        self.correlation = float(np.sqrt(shared)) if classes.shape[1] else None
        self.cautions += self._limits(whole.shape[1], within.shape[1])

    def _columns(self, rows: Array) -> Array:
        return np.column_stack([_centred(part.take(rows)) for part in self._parts])

    def bases(self, rows: Array) -> tuple[Array, Array]:
        """On these rows, orthonormal bases of the target with the constant, and of the concept beyond those."""
        where = f"the {len(rows)} rows of {self._source.name!r} that an eraser is fitted on"
        if len(rows) < 2 or not (concept := self._columns(rows)).any():
            raise InputError(
                f"The concept {self._name!r} does not vary in {where}, so there is nothing to erase. "
                "Set erase_on to a slice where it varies, with groups that are not tested."
            )
        constant = np.full(len(rows), len(rows) ** -0.5)
        classes = np.column_stack([constant, span(_centred(self._examples.target.take(rows)))])
        within = span(beyond(concept, classes), concept.shape[1])
        if not within.shape[1]:
            raise InputError(
                f"The target decides the concept {self._name!r} in {where}, so one cannot be erased without the "
                "other. Set erase_on to a slice where they differ."
            )
        return classes, within

    def _limits(self, n_directions: int, n_erased: int) -> Iterator[Caution]:
        name, source = repr(self._name), self._source.name
        if (self.correlation or 0) > _CLOSE:
            yield Caution(
                WarningCode.CONCEPT_FOLLOWS_TARGET,
                f"The concept {name} follows the target closely in {source} (correlation {self.correlation:.2f}). "
                "Its eraser rests on the little that tells them apart, so some of the concept may be left.",
            )
        if n_erased < n_directions:
            yield Caution(
                WarningCode.ERASURE_INCOMPLETE,
                f"The target decides {n_directions - n_erased} of the {n_directions} directions of the concept "
                f"{name} in {source}, and those are not erased.",
            )
        if unknown := int((~self._examples.target.known[self.rows]).sum()):
            yield Caution(
                WarningCode.CONCEPT_FOLLOWS_TARGET,
                f"{unknown} of the {len(self.rows)} rows of {source} have no target. Among those, the eraser of "
                f"{name} also removes whatever of the target goes with it.",
            )

    def left_in(self, rows: Array, scores: Array) -> float | None:
        """How far the rows' scores follow the concept among rows of the same target, as a correlation.

        It is adjusted for the concept's number of directions, and 0 unless an F-test at 1% tells it from none.
        """
        is_known = np.isin(rows, self.rows)
        classes, within = self.bases(rows[is_known])
        scores = np.exp(scores) if self._examples.target.kind == "classes" else scores
        scores = scores[is_known].reshape(len(classes), -1)
        varying, size = beyond(scores - scores[0], classes), within.shape[1]
        if (free := len(classes) - classes.shape[1] - size) < 1:
            return None
        unexplained = np.square(beyond(varying, within)).sum() / (np.square(varying).sum() or np.inf)
        if not varying.any() or betainc(free / 2, size / 2, min(unexplained, 1)) > 0.01:
            return 0.0
        return float(np.sqrt(1 - unexplained * (free + size) / free))

    def is_new(self, rows: Array, fitted_on: Array) -> Array:
        """Whether each row has a class of the concept that an eraser on other rows never saw."""
        by_part = [
            part.known[rows] & ~np.isin(part.strata[rows], part.strata[fitted_on]) for part in self._parts
        ]
        return np.any(by_part, axis=0)
