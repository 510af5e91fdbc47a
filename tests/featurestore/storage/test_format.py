"""A committed store of format 1, which every later release must open. Never write it again.

`expected.npz` has its states and labels. `aucs.json` has what scikit-learn's StandardScaler and
LogisticRegression(class_weight="balanced", tol=1e-8) give for three held-out questions. `derived` is a
second store, with a logit lens, a saved probe and its steering.
"""

import json
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
import xarray
import zarr
from store_tools import put

import analyses
import featurestore

FIXTURE = Path(__file__).parents[2] / "fixtures/format1"
EXPECTED = dict(np.load(FIXTURE / "expected.npz"))


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(FIXTURE / "store", tmp_path / "store")


@pytest.mark.parametrize("name", ["planted", "capitals"])
def test_the_fixture_opens_with_its_states(root, name):
    store = featurestore.open(root)
    rows = store.select(name, where="true")
    np.testing.assert_array_equal(rows.array(), EXPECTED[name])
    np.testing.assert_array_equal(rows.meta["label"], EXPECTED[f"{name}_labels"])
    assert store.verify() == store.gc() == []


@pytest.mark.filterwarnings("ignore:.*rarer class")
@pytest.mark.parametrize("case", json.loads((FIXTURE / "aucs.json").read_text()))
def test_the_fixture_gives_its_aucs(root, case):
    assert analyses.auc(featurestore.open(root), **case["question"]).auc == pytest.approx(
        case["auc"], abs=0.002
    )


@pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
def test_the_fixture_with_a_lens_a_probe_and_its_steering(tmp_path):
    store = featurestore.open(shutil.copytree(FIXTURE / "derived", tmp_path / "store"))
    expected = json.loads((FIXTURE / "derived.json").read_text())
    applied = analyses.apply_probe(store, "p", test="capitals")
    assert applied.scores["score"].to_pylist() == pytest.approx(expected["scores"], abs=1e-3)
    assert applied.n_seen == 20
    assert analyses.steering(store, "p").doses[1].effect == pytest.approx(expected["effect"])
    on_tokens = analyses.auc(store, layer=2, train="capitals", features="tokens", auc_method="pooled")
    assert on_tokens.auc == pytest.approx(expected["tokens_auc"], abs=0.002)
    assert store.verify() == store.gc() == []


def test_plain_libraries_read_old_and_new_datasets_of_a_moved_store(root, tmp_path):
    wanted = {**EXPECTED, "new": put(featurestore.open(root), "new")}
    moved = root.rename(tmp_path / "it's moved")
    with duckdb.connect(str(moved / "catalog.duckdb"), read_only=True) as catalog:
        datasets = catalog.sql("SELECT dataset, zarr_path, layers FROM datasets").fetchall()
        topics = catalog.sql("SELECT count(*) FROM examples WHERE extra->>'topic' = 'é'").fetchall()
    assert (len(datasets), topics) == (3, [(150,)])
    for name, path, layers in datasets:
        group = zarr.open_group(moved / path, mode="r")
        np.testing.assert_array_equal(group["hidden"][:], wanted[name])
        labelled = xarray.open_zarr(moved / path, consolidated=False, chunks=None)["hidden"]
        assert (labelled.dims, labelled.layer.values.tolist()) == (("example", "layer", "width"), layers)
        np.testing.assert_array_equal(labelled.sel(layer=layers[-1]), wanted[name][:, -1])
        np.testing.assert_array_equal(featurestore.open(moved).select(name).array(), wanted[name])


def test_plain_zarr_never_reads_damage_as_plausible_numbers(root):
    (first, second) = sorted(root.glob("entries/*/hidden.zarr/hidden/c/*/1/0"))
    array = zarr.open_array(first.parents[3], mode="r")
    second.unlink()
    assert np.isnan(array[256:, 1]).all()
    first.write_bytes(first.read_bytes()[:99] + b"?" + first.read_bytes()[100:])
    with pytest.raises(ValueError, match="checksum"):
        array[:256, 1]


def test_the_format_pages_code_runs(root, monkeypatch):
    featurestore.open(root).sql("SELECT 1")  # the fixture has no catalog
    monkeypatch.chdir(root.parent)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (FIXTURE.parents[2] / "docs/format.md").read_text(), re.S):
        exec(code, names)
    np.testing.assert_array_equal(names["states"], EXPECTED["capitals"][1::2, 0])
    np.testing.assert_array_equal(names["layer"], EXPECTED["capitals"][:, 0])
    assert names["live"] == ["planted", "capitals"]
