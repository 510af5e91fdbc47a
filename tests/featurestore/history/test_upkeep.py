"""The history in `copy`, `gc` and `verify`, and handing a colleague what lies behind a result."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from serving import served
from store_tools import command
from support import planted_store
from tiny_models import save_model

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUICK = {"bootstrap": 50, "folds": 2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return planted_store(tmp_path_factory.mktemp("upkeep"), n_chains=60, width=6)


@pytest.fixture
def store(original, tmp_path):
    return featurestore.open(shutil.copytree(original.location, tmp_path / "store"))


@pytest.fixture
def theirs(tmp_path):
    return featurestore.open(tmp_path / "theirs", create=True)


def layers_in(store):
    return {row["dataset"]: row["layers"] for row in store.datasets()}


def ids(store):
    return store.history()["id"].to_pylist()


@pytest.mark.slow
def test_a_figure_replays_in_a_colleagues_copy(store, theirs, tmp_path):
    analyses.auc(store, train="facts", layer=1, **QUICK)
    analyses.sweep(store, train="final", test="answer", layers="2,4", **QUICK).plot().save(
        png := tmp_path / "f.png"
    )
    command("featurestore", "copy", store.location, theirs.location, "--result", png)
    assert (layers_in(theirs), ids(theirs), theirs.verify()) == ({"chains": [2, 4]}, ids(store)[:1], [])
    for source in (png, ids(theirs)[0]):
        said = command("featurestore", "replay", source, "--store", theirs.location).stdout
        assert "exactly" in said and "same data" in said
    plain = zarr.open_group(Path(theirs.location, theirs.datasets()[0]["zarr_path"]), mode="r")
    np.testing.assert_array_equal(plain["hidden"][:], store.select("chains", layers=[2, 4]).array())
    assert plain["layer"][:].tolist() == [2, 4]
    assert store.copy_to(theirs.location, result=png) == []


def test_an_excerpt_grows_and_never_shrinks_a_dataset(store, theirs):
    results = [analyses.auc(store, train="facts", layer=layer, **QUICK) for layer in (3, 1)]
    for result in results:
        store.copy_to(theirs.location, result=result)
    assert layers_in(theirs) == {"facts": [1, 3]}
    assert all(analyses.replay(theirs, result) for result in results)
    assert theirs.copy_to(store.location, replace=True) == []
    assert layers_in(store)["facts"] == [0, 1, 2, 3, 4]
    store.copy_to(theirs.location, result=analyses.sweep(store, train="facts", **QUICK))
    assert theirs.show("facts") == store.show("facts")


@pytest.mark.parametrize("relabelled", ["theirs", "store"])
def test_no_relabelling_lets_an_excerpt_replace_its_dataset(store, theirs, relabelled):
    store.copy_to(theirs.location, result=analyses.auc(store, train="final", layer=2, **QUICK))
    {"theirs": theirs, "store": store}[relabelled].relabel(
        "chains", {"chain_id": ["0", "1"], "label": [None, 1]}, per="chain"
    )
    with pytest.raises(ConflictError, match="lacks its layers 0-1,3-4"):
        theirs.copy_to(store.location, replace=True)
    assert layers_in(store)["chains"] == [0, 1, 2, 3, 4]


def test_a_result_from_a_server_takes_its_record_along(store, theirs):
    with served(store) as client:
        result = analyses.auc(client.url, train="facts", layer=2, **QUICK)
    store.copy_to(theirs.location, result=result)
    assert ids(theirs) == ids(store) != []


def test_an_excerpt_does_not_pass_for_what_it_is_not(store, theirs):
    one, every = (
        analyses.auc(store, train="final", layer=2, **QUICK),
        analyses.sweep(store, train="final", **QUICK),
    )
    store.copy_to(theirs.location, result=one)
    found = analyses.replay(theirs, every)
    assert (found.matches, found.changes) == (False, ["Dataset 'chains' of toy has changed."])
    assert theirs.history()["changed"].to_pylist() == [False]
    theirs.relabel("chains", {"chain_id": ["0", "1"], "label": [None, 1]}, per="chain")
    assert theirs.history()["changed"].to_pylist() == [True]
    with pytest.raises(ConflictError, match="no longer holds"):
        theirs.copy_to(store.location, result=one)
    with pytest.raises(ConflictError, match="--replace"):
        store.copy_to(theirs.location, result=one)
    with pytest.raises(InputError, match="own datasets"):
        store.copy_to(theirs.location, result=one, dataset="facts")


def test_a_saved_probe_goes_with_its_result(store, theirs):
    for name in "pq":
        analyses.fit_probe(store, name, train="final", layer=2, **QUICK)
    result = analyses.apply_probe(store, "q", test="facts", bootstrap=50)
    assert store.copy_to(theirs.location, result=ids(store)[0]) == ["facts", "probe q"]
    found = analyses.replay(theirs, result)
    assert (layers_in(theirs), found.matches, found.changes) == ({"facts": [2]}, True, [])


@pytest.mark.slow
def test_a_lens_goes_with_its_result_and_an_ingest_knows_an_excerpt(theirs, tmp_path):
    options = {"model": save_model(tmp_path / "model"), "n": 24, "device": "cpu"}
    ingest.run("arithmetic", store=(mine := tmp_path / "mine"), **options)
    ingest.lens("arithmetic", store=mine, device="cpu")
    result = analyses.auc(mine, train="arithmetic", layer=1, features="tokens", **QUICK)
    featurestore.open(mine).copy_to(theirs.location, result=result)
    found = analyses.replay(theirs, result)
    assert (found.matches, found.changes) == (True, [])
    assert [path.name for path in Path(theirs.location).glob("entries/*/layer-*")] == ["layer-1.parquet"]
    with pytest.raises(ConflictError, match=r"\(layers\)"):
        ingest.run("arithmetic", store=theirs.location, **options)


def test_copy_gc_and_verify_know_the_history(store, theirs):
    for train in ("facts", "final"):
        analyses.auc(store, train=train, layer=2, **QUICK)
    store.copy_to(theirs.location, dataset="facts")
    assert ids(theirs) == ids(store)[1:]
    store.copy_to(theirs.location)
    assert theirs.history().equals(store.history())

    older, newer = sorted(Path(store.location, "results").iterdir())
    newer.write_bytes(newer.read_bytes()[:-5])
    key = f"results/{newer.name}"
    assert [item.file for item in store.verify()] == [item.path for item in store.gc(dry_run=True)] == [key]
    theirs.copy_to(store.location)
    assert store.verify() == store.gc() == []

    store.remove("facts")
    day = datetime.date.fromisoformat(older.name[:8])
    store.gc(history_before=day)
    assert len(ids(store)) == 2
    later = day + datetime.timedelta(2)
    assert (
        "results (2)"
        in command("featurestore", "gc", "--history-before", later, "--store", store.location).stdout
    )
    assert ids(store) == []
    with pytest.raises(InputError, match="a day such as"):
        store.gc(history_before="last week")
