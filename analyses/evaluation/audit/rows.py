"""What an audit says of its rows: where the probe's probabilities are wrong, and why some rows have no label."""

import json
from collections import Counter
from typing import Any

import numpy as np

from analyses.data.examples import Examples, Slice
from analyses.evaluation.texts import ending, texts_read
from analyses.results.audit import NO_REASON, REASONS
from analyses.utils.arrays import Array

_MOST_BINS = 10
_LEAST_IN_BIN = 20
_WORST = 5  # of each label
_SHOWN_CHARACTERS = 300


def calibration(probabilities: Array, labels: Array) -> list[dict[str, Any]]:
    """Bins of equal size, but that equal probabilities share one."""
    count = int(np.clip(len(labels) // _LEAST_IN_BIN, 2, _MOST_BINS))
    bins = np.searchsorted(np.quantile(probabilities, np.arange(1, count) / count), probabilities)
    return [
        {
            "predicted": float(probabilities[in_bin].mean()),
            "observed": float(labels[in_bin].mean()),
            "n": int(in_bin.sum()),
        }
        for in_bin in (bins == number for number in np.unique(bins))
    ]


def worst(
    examples: Examples, rows: Array, labels: Array, scores: Array, probabilities: Array
) -> list[dict[str, Any]]:
    """The positives with the lowest scores and the negatives with the highest, with the end of the text read."""
    order = np.argsort(scores, kind="stable")
    places = np.append(order[labels[order] == 1][:_WORST], order[labels[order] == 0][::-1][:_WORST])
    metas, texts = examples.meta.take(rows[places]).to_pylist(), texts_read(examples, rows[places])
    return [
        {
            "dataset": meta["dataset"],
            "row": meta["row"],
            "label": int(labels[place]),
            "probability": float(probabilities[place]),
            "text": ending(text, _SHOWN_CHARACTERS),
            **{key: _field(meta, key) for key in ("response_text", "reference")},
        }
        for place, meta, text in zip(places, metas, texts, strict=True)
    ]


def _field(meta: dict[str, Any], key: str) -> str | None:
    value = json.loads(meta["extra"] or "{}").get(key)
    return None if value is None else str(value)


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
    if fields.get("judge_note"):
        return "no_verdict"
    if fields.get("grade_note") in list(REASONS):
        return str(fields["grade_note"])
    return "cut_off" if fields.get("cut_off") is True else NO_REASON


def count_by_reason(examples: Examples, part: Slice, where: str | None) -> dict[str, int]:
    """The slice's examples without a label, by the grader's reason, commonest first."""
    if examples.target_name != "label":  # the grader's notes say nothing of another target
        return {NO_REASON: len(part.unlabelled)} if len(part.unlabelled) else {}
    rows = np.append(part.unlabelled, _responses_outside(examples, part, where))
    return dict(Counter(map(_reason, examples.meta["extra"].take(rows).to_pylist())).most_common())


def model_labelled(examples: Examples) -> list[str]:
    """A phrase for each dataset whose labels, which the query reads, a judge gave."""
    return [
        f"{item.name} is {item.metadata.model_labelled}"
        for item in examples.datasets
        if item.metadata.judges and examples.target_name == "label"
    ]


def other_writers(examples: Examples) -> list[str]:
    """A phrase for each dataset from the log of another model than the one whose states it has."""
    return [
        f"{item.name} was written by {item.metadata.written_by}, so one model is reading another's text"
        for item in examples.datasets
        if item.metadata.written_by
    ]
