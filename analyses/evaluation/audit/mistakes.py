"""Where a probe's probabilities are wrong: on average, and in the worst rows."""

import json
from typing import Any

import numpy as np

from analyses.data.examples import Examples
from analyses.evaluation.texts import ending, texts_read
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
