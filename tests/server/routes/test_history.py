"""History, figures, `show`, saved probes and steering, through a server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from serving import served
from store_tools import command
from support import planted_store

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUESTION = {"layer": 2, "train": "final", "bootstrap": 50, "folds": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return planted_store(tmp_path_factory.mktemp("history") / "store", n_chains=30, width=6)


@pytest.fixture(scope="module")
def client(store):
    with served(store) as client:
        yield client


@pytest.mark.slow
def test_a_server_records_each_question_once(client, store, tmp_path):
    before = len(store.history())
    answers = [client.ok("/auc", **QUESTION, seed=7) for _ in range(3)]
    rows = client.ok("/history").json()
    assert len(rows) == before + 1
    assert rows == json.loads(command("featurestore", "history", "--json", "--store", store.location).stdout)
    assert answers[0].json().items() <= client.ok(f"/history/{rows[0]['id']}").json()["result"].items()
    remote = featurestore.open(client.url)
    assert remote.history(operation="auc", since="2020-01-01") == store.history(operation="auc")
    assert remote.answer(rows[0]["id"]) == store.answer(rows[0]["id"])
    assert analyses.replay(remote, rows[0]["id"]).matches
    replayed = client.ok("/replay", id=rows[0]["id"]).json()
    assert replayed == analyses.replay(store, rows[0]["id"]).to_dict()

    # A copy's server shares the cache, and still records in its own store.
    copy = featurestore.open(shutil.copytree(store.location, tmp_path / "c", ignore=lambda *_: ["results"]))
    with served(copy) as other:
        assert other.ok("/auc", **QUESTION, seed=7).headers["x-cache"] == "hit"
    assert copy.history()["headline"].to_pylist() == [rows[0]["headline"]]


def test_a_path_is_not_an_id(client, store):
    assert "nor an id" in client.refused(404, "/replay", id=f"{store.location}/store.json")
    assert "no result" in client.refused(404, "/history/000000000000")
    assert "limit" in client.refused(422, "/history", limit=0)


@pytest.mark.slow
def test_downloaded_figures_are_named_captioned_and_replay(client, store, tmp_path):
    names = set()
    for options in ({}, {"probe": "lda"}):
        job = client.finish(client.start("auc", **QUESTION, **options, scores=True).json())
        png = client.ok(f"/jobs/{job['id']}/chart", format="png")
        names.add(png.headers["content-disposition"])
    assert len(names) == 2 and all('"auc-final-final-layer-2-' in name for name in names)
    (figure := tmp_path / "f.png").write_bytes(png.content)
    assert analyses.replay(store, figure).matches
    id = client.ok("/history", limit=1).json()[0]["id"]
    svg = client.ok(f"/history/{id}/chart", format="svg").text
    assert all(words in svg for words in ("toy · chains", "final → final · layer 2", "probe=lda"))


def test_show_and_saved_probes(client, store):
    remote = featurestore.open(client.url)
    assert remote.show("facts") == store.show("facts")
    saved = analyses.fit_probe(store, "p", **QUESTION)
    assert (list(remote.probes), len(remote.probes)) == (["p"], 1)
    assert np.array_equal(remote.probes["p"].direction, saved.direction)
    assert client.ok("/probe", name="p").json()["direction"] == saved.direction.tolist()
    for words in (["show", "facts"], ["probe", "ls", "--json"], ["probe", "show", "p"], ["probe", "cosine"]):
        here, there = (command("featurestore", *words, "--store", at) for at in (store.location, client.url))
        assert here.stdout == there.stdout
    with pytest.raises(featurestore.NotFoundError, match="Did you mean 'p'"):
        remote.probes["pp"]
    with pytest.raises(featurestore.InputError, match="is a server"):
        remote.probes.remove("p")
    assert "not been steered" in client.refused(404, "/steering", probe="p")
    analyses.apply_probe(store, "p", test="facts")
    id = client.ok("/history", operation="apply").json()[0]["id"]
    assert "does not keep" in client.refused(409, f"/history/{id}/chart")
    assert client.ok("/replay", id=id).json()["matches"]
    assert client.ok(f"/history/{id}").json()["probe"] == "p"


def test_steering(tmp_path):
    store = featurestore.open(
        shutil.copytree(Path(__file__).parents[2] / "fixtures/format1/derived", tmp_path / "s")
    )
    with served(store) as client:
        [name] = [item["name"] for item in client.ok("/probes").json() if item["steered"]]
        local = analyses.steering(store, name)
        assert analyses.steering(client.url, name) == local
        (figure := tmp_path / "f.png").write_bytes(
            client.ok("/steering/chart", probe=name, format="png").content
        )
    assert analyses.replay(store, figure).matches
    assert local.plot().title.subtitle[1].endswith(f"layer {store.probes[name].layer}")
