"""Where a probe's probabilities are wrong: on average, and in the worst rows."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from analyses.data.examples import Examples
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
            "predicted": float(probabilities[own].mean()),
            "observed": float(labels[own].mean()),
            "n": int(own.sum()),
        }
        for own in (bins == number for number in np.unique(bins))
    ]


def worst(
    examples: Examples, rows: Array, labels: Array, scores: Array, probabilities: Array
) -> list[dict[str, Any]]:
    """The positives with the lowest scores and the negatives with the highest, with the end of the text read."""
    order = np.argsort(scores, kind="stable")
    places = np.append(order[labels[order] == 1][:_WORST], order[labels[order] == 0][::-1][:_WORST])
    found = []
    for place, facts in zip(places, examples.meta.take(rows[places]).to_pylist(), strict=True):
        chains = examples.snapshot.chains(examples.datasets[examples.dataset_index[rows[place]]])
        prompt = chains["prompt"][chains["chain_id"].index(facts["chain_id"]).as_py()].as_py()
        text, extra = prompt and prompt[: facts["char_end"]], json.loads(facts["extra"] or "{}")
        if text and len(text) > _SHOWN_CHARACTERS:
            text = "…" + text[-_SHOWN_CHARACTERS:]
        found.append(
            {
                "dataset": facts["dataset"],
                "row": facts["row"],
                "label": int(labels[place]),
                "probability": float(probabilities[place]),
                "text": text,
                **{
                    key: None if extra.get(key) is None else str(extra[key])
                    for key in ("response_text", "reference")
                },
            }
        )
    return found
