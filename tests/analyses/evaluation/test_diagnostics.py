"""Intervals that rest on few groups say so."""

import numpy as np
import pytest
from support import add

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

ROWS = np.arange(120)


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize(
    ("groups", "words"),
    [
        (ROWS % 3, "in only 3 groups"),
        (np.where(ROWS < 12, ROWS, ROWS % 2), "mostly in 2 of its 12"),
        (ROWS % 12, None),
    ],
)
def test_each_class_needs_groups_of_its_own(tmp_path, label, groups, words):
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path, create=True),
        np.arange(240) // 120,
    )
    add(store, "seen", rng.normal(size=(240, 4)) + labels[:, None], label=labels, group_id=range(1000, 1240))
    ids = np.concatenate([ROWS + 100, groups] if label else [groups, ROWS + 100])
    add(store, "new", rng.normal(size=(240, 4)) + labels[:, None], label=labels, group_id=ids)
    analyses.fit_probe(store, "p", train="seen", layer=0)
    results = [
        analyses.auc(store, layer=0, train="seen", test="new"),
        analyses.sweep(store, train="seen", test="new"),
        analyses.compare(store, layer=0, train="seen", test="new", versus="C=0.1"),
        analyses.apply_probe(store, "p", test="new"),
    ]
    if label == 0:
        results.append(
            analyses.auc(store, layer=0, train="seen", test="new", test_where="row >= 100", control="new")
        )
    for result in results:
        found = [message for code, message in result.cautions if code == "few_groups"]
        assert (
            any(f"Label {label} of new lies {words}" in message for message in found) if words else not found
        )
    assert analyses.auc(store, layer=0, train="seen", test="new", bootstrap=0).warnings == []


def test_first_error_accuracy_needs_clean_chains(tmp_path):
    rng, store, chains = np.random.default_rng(0), featurestore.open(tmp_path, create=True), ROWS // 3
    labels = (chains % 3 == ROWS % 3) & (chains >= 8)
    add(
        store,
        "d",
        rng.normal(size=(120, 4)) + labels[:, None],
        label=labels,
        chain_id=chains,
        step=ROWS % 3 + 1,
    )
    assert (
        "first-error accuracy, lies in only 8"
        in analyses.auc(store, layer=0, train="d", metrics=True).warnings[-1]
    )
