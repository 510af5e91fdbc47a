"""Why some of a slice's rows have no label."""

import json
from collections import Counter

import numpy as np

from analyses.data.examples import Examples, Slice
from analyses.results.audit import NO_REASON, REASONS
from analyses.utils.arrays import Array


def _responses_outside(examples: Examples, part: Slice, where: str | None) -> Array:
    """One example of each ungraded response that lacks the slice's position, as an empty one lacks `response`."""
    graded = [d for d in part.datasets if {"grade_note", "cut_off"} & set(d.metadata.extra_types)]
    rows = examples.rows_of(graded)
    if where:
        rows = rows[np.array(examples.values(where, graded), dtype=bool)[rows]]
    accounted_for = np.append(np.flatnonzero(examples.target.known), part.unlabelled)
    rows = rows[~np.isin(examples.chains[rows], examples.chains[accounted_for])]
    return rows[np.unique(examples.chains[rows], return_index=True)[1]]


def _reason(extra: str | None) -> str:
    fields = json.loads(extra or "{}")
    if fields.get("grade_note") in list(REASONS):
        return str(fields["grade_note"])
    return "cut_off" if fields.get("cut_off") is True else NO_REASON


def count_by_reason(examples: Examples, part: Slice, where: str | None) -> dict[str, int]:
    """The slice's examples without a label, by the grader's reason, commonest first."""
    if examples.target_name != "label":  # the grader's notes say nothing of another target
        return {NO_REASON: len(part.unlabelled)} if len(part.unlabelled) else {}
    rows = np.append(part.unlabelled, _responses_outside(examples, part, where))
    return dict(Counter(map(_reason, examples.meta["extra"].take(rows).to_pylist())).most_common())
