"""A classifier that sees only the text up to each read point."""

from __future__ import annotations

from typing import Any

import numpy as np

from analyses.design import Design, Pair
from analyses.lapack import Array
from analyses.scene import Scene

_CONTEXT_CHARACTERS = 2000
_LINE_CHARACTERS = 200


def prefixes(scene: Scene, rows: Array) -> list[str] | None:
    """Each row's prompt up to its read point, or None if the store lacks a text."""
    prompts = {}
    for dataset in scene.datasets:
        chains = scene.snapshot.chains(dataset).select(["chain_id", "prompt"]).to_pylist()
        prompts.update({(dataset.name, chain["chain_id"]): chain["prompt"] for chain in chains})
    meta = scene.meta.select(["dataset", "chain_id", "char_end"]).take(rows).to_pylist()
    found = [(prompts[row["dataset"], row["chain_id"]], row["char_end"]) for row in meta]
    return None if any(prompt is None for prompt, _ in found) else [prompt[:end] for prompt, end in found]


def text_scores(design: Design, pair: Pair) -> Array | None:
    """Logistic regression on the probe's own folds.

    Its features are word n-grams of the text, character n-grams of the text's last line, the length and digit
    count of both, and the step.
    """
    from scipy import sparse
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scene, rows = design.scene, np.union1d(pair.train_rows, pair.rows)
    if (texts := prefixes(scene, rows)) is None:
        return None
    lines = [text.rstrip().rpartition("\n")[2][-_LINE_CHARACTERS:] for text in texts]
    shared: dict[str, Any] = {"n_features": 2**22, "alternate_sign": False, "norm": None}
    words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared)
    characters = HashingVectorizer(analyzer="char", ngram_range=(1, 4), **shared)
    counts = [words.transform(text[-_CONTEXT_CHARACTERS:] for text in texts), characters.transform(lines)]
    sizes = [[len(text), sum(map(str.isdigit, text))] for text in texts + lines]
    numbers = np.column_stack([sizes[: len(rows)], sizes[len(rows) :], scene.integers("step")[rows]])

    scores = np.empty(len(pair.rows))
    for fold, fit in pair.fits.items():
        train, test = np.searchsorted(rows, fit.rows), np.searchsorted(rows, pair.rows[pair.folds == fold])
        seen = [part[:, np.unique(part[train].indices)] for part in counts]
        parts = [TfidfTransformer().fit(part[train]).transform(part) for part in seen if part.shape[1]]
        features = sparse.hstack(
            [*parts, StandardScaler().fit(numbers[train]).transform(numbers)], format="csr"
        )
        model = LogisticRegression(class_weight="balanced", max_iter=2000, tol=1e-6)
        model.fit(features[train], scene.labels[fit.rows], sample_weight=design.weights(fit))
        scores[pair.folds == fold] = model.decision_function(features[test])
    return scores
