"""Where a class has too few groups there is no interval, and the result says so."""

import numpy as np
import pytest
from support import add

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

ROWS = np.arange(120)


@pytest.mark.parametrize("label", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("groups", "is_few"), [(ROWS % 3, True), (np.where(ROWS < 12, ROWS, ROWS % 2), True), (ROWS % 12, False)]
)
def test_each_class_needs_groups_of_its_own(tmp_path, label, groups, is_few):
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path, create=True),
        np.arange(240) // 120,
    )
    add(store, "seen", rng.normal(size=(240, 4)) + labels[:, None], label=labels, group_id=range(1000, 1240))
    ids = np.concatenate([ROWS + 100, groups] if label else [groups, ROWS + 100])
    add(store, "new", rng.normal(size=(240, 4)) + labels[:, None], label=labels, group_id=ids)
    analyses.fit_probe(store, "p", train="seen", layer=0, probe="ridge", bootstrap=0)
    asked = {"train": "seen", "test": "new", "bootstrap": 100, "probe": "ridge"}
    swept, applied = analyses.sweep(store, **asked), analyses.apply_probe(store, "p", test="new")
    results = [
        analyses.auc(store, layer=0, **asked),
        analyses.compare(store, layer=0, versus="C=0.1", **asked),
    ]
    pairs = [*zip(results, results, strict=True), (swept, swept.cells[0]), (applied, applied.metrics["auc"])]
    if label == 0:
        controlled = analyses.auc(store, layer=0, test_where="row >= 100", control="new", **asked)
        pairs.append((controlled, controlled.metrics["tpr_at_5pct_fpr"]))
    for result, estimate in pairs:
        assert (estimate.ci_low is None) == ("few_groups" in result.warning_codes) == is_few
    assert analyses.auc(store, layer=0, train="seen", test="new", bootstrap=0).warnings == []


def test_first_error_accuracy_needs_clean_chains(tmp_path):
    rng, store, chains = np.random.default_rng(0), featurestore.open(tmp_path, create=True), ROWS // 3
    labels = (chains % 3 == ROWS % 3) & (chains >= 4)
    add(
        store,
        "d",
        rng.normal(size=(120, 4)) + labels[:, None],
        label=labels,
        chain_id=chains,
        step=ROWS % 3 + 1,
    )
    result = analyses.auc(store, layer=0, train="d", metrics=True, interval="test")
    assert result.metrics["first_error_accuracy_clean"].ci_low is None
    assert result.metrics["first_error_accuracy_wrong"].ci_low is not None
    assert "first_error_accuracy_clean" in dict(result.cautions)["few_groups"]
