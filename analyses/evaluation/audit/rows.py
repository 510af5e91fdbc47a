"""What an audit says of its rows: where the probe's probabilities are wrong, and why some rows have no label."""

from collections import Counter
from typing import Any

import numpy as np

from analyses.data.examples import Examples, Slice
from analyses.results.audit import NO_REASON, REASONS
from analyses.utils.arrays import Array
from featurestore.utils.display import ending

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
    shown = rows[places]
    described = examples.meta.take(shown).to_pylist(), examples.texts_read(shown), examples.extras(shown)
    return [
        {
            "dataset": meta["dataset"],
            "row": meta["row"],
            "label": int(labels[place]),
            "probability": float(probabilities[place]),
            "text": ending(text, _SHOWN_CHARACTERS),
            **{
                key: None if extra.get(key) is None else str(extra[key])
                for key in ("response_text", "reference")
            },
        }
        for place, meta, text, extra in zip(places, *described, strict=True)
    ]


def _responses_outside(examples: Examples, part: Slice, where: str | None) -> Array:
    """One example of each ungraded response that lacks the slice's position, as an empty one lacks `response`."""
    graded = [d for d in part.datasets if {"grade_note", "cut_off"} & set(d.metadata.extra_types)]
    rows = examples.rows_of(graded)
    if where:
        rows = rows[np.array(examples.values(where, graded), dtype=bool)[rows]]
    accounted_for = np.append(np.flatnonzero(examples.target.known), part.unlabelled)
    rows = rows[~np.isin(examples.chains[rows], examples.chains[accounted_for])]
    return rows[np.unique(examples.chains[rows], return_index=True)[1]]


def _reason(fields: dict[str, Any]) -> str:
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
    return dict(Counter(map(_reason, examples.extras(rows))).most_common())


def sources(examples: Examples) -> dict[str, Any]:
    """A result's phrases for each dataset whose labels a judge gave, and each from another model's log."""
    return {
        "model_labelled": [
            f"{item.name} is {item.metadata.model_labelled}"
            for item in examples.datasets
            if item.metadata.judges and examples.target_name == "label"
        ],
        "other_writers": [
            f"{item.name} was written by {item.metadata.written_by}, so one model is reading another's text"
            for item in examples.datasets
            if item.metadata.written_by
        ],
    }
