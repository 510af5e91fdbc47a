"""Which rows a split keeps together."""

import numpy as np
import pytest

import analyses
import featurestore


def test_other_groups_that_part_the_stored_ones_are_called_a_leak(tmp_path):
    store, rng = featurestore.open(tmp_path, create=True), np.random.default_rng(0)
    meta = {
        "label": np.arange(60) // 3 % 2,
        "query": [f"q{row // 3}" for row in range(60)],
        "topic": range(60),
    }
    store.add("rows", rng.normal(size=(60, 1, 4)), meta, model="m")
    asked = {"layer": 0, "train": "rows", "bootstrap": 0}
    assert len(analyses.auc(store, **asked).folds) == 20
    with pytest.warns(featurestore.FeatureStoreWarning, match="share a group"):
        analyses.auc(store, group_by="topic", **asked)
