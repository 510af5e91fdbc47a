"""Ingest on Dask's real worker processes gives what one process gives."""

import json
import os
import signal

import numpy as np
import pytest
from answer_tools import confidence_of, rows_of
from distributed import Client, LocalCluster
from store_tools import command, local_s3
from tiny_models import load, relative_error, save_model

import featurestore
import ingest
from featurestore import InputError

pytestmark = pytest.mark.slow
OPTIONS = {"n": 400, "device": "cpu"}  # eight blocks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def assert_as_alone(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("alone")
    ingest.run("cot_chains", store=path, model=model, **OPTIONS)
    alone = featurestore.open(path).select()

    def check(location):
        store = featurestore.open(location)
        assert store.select().meta.equals(alone.meta)
        assert relative_error(store.select().array(), alone.array()) < 1e-4
        assert (store.verify(), store.storage.children("commits")) == ([], ["00000001.json"])

    return check


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "memory_limit": 0}
    with (
        local_s3(),  # first, so that the workers inherit its address
        LocalCluster(n_workers=2, processes=True, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("place", ["folder", "s3://bucket/cluster"])
def test_a_worker_killed_in_mid_block_changes_nothing(client, model, assert_as_alone, tmp_path, place):
    location, marker = str(tmp_path / place) if place == "folder" else place, str(tmp_path / "killed")

    def arm():
        """The first worker to write the second chunk of block 3 dies instead."""
        from featurestore.storage.states import StatesArray
        from ingest.models import loading

        key_of, load_model = StatesArray.chunk_key, loading.load_model

        def counted(*arguments):
            with open(f"{marker}.loads", "a") as file:
                print(os.getpid(), file=file)
            return load_model(*arguments)

        def deadly(self, block, index):
            if (block, index) == (3, 1) and not os.path.exists(marker):
                os.mkdir(marker)
                os.kill(os.getpid(), signal.SIGKILL)
            return key_of(self, block, index)

        StatesArray.chunk_key, loading.load_model = deadly, counted

    client.wait_for_workers(2)
    client.run(arm)
    result = ingest.run(
        "cot_chains", store=location, model=model, scheduler=client.scheduler.address, **OPTIONS
    )
    assert os.path.exists(marker)
    loads = (tmp_path / "killed.loads").read_text().split()
    assert (result.computed_chains, len(loads)) == (400, len(set(loads)))  # no process loaded it twice
    assert_as_alone(location)


@pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
def test_workers_give_the_same_responses(client, model, tmp_path):
    data = [{"question": f"Is {n**3} in Peru?", "answer": "yes"} for n in range(12)]
    options = {
        "model": model,
        "name": "d",
        "temperature": 1,
        "samples": 2,
        "max_new_tokens": 5,
        "device": "cpu",
    }
    ingest.generate(data, store=tmp_path / "a", **options)
    ingest.generate(data, store=tmp_path / "b", scheduler=client.scheduler.address, **options)
    alone, shared = (rows_of(tmp_path / name, "d") for name in "ab")
    assert [row["tokens_hash"] for row in alone] == [row["tokens_hash"] for row in shared]
    np.testing.assert_allclose(confidence_of(shared), confidence_of(alone), atol=1e-4)


def test_a_workers_error_reaches_the_user(client, tmp_path):
    model = save_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"")
    arguments = ["--store", tmp_path / "store", "--model", model, "--scheduler", client.scheduler.address]
    done = command("ingest", "run", "--dataset", "capitals", *arguments, ok=False)
    assert "cannot be downloaded or loaded" in done.stderr
    assert featurestore.open(tmp_path / "store").datasets() == []


def test_workers_starts_a_cluster_of_its_own(model, assert_as_alone, tmp_path):
    arguments = [
        "--store",
        tmp_path,
        "--model",
        model,
        "--n",
        400,
        "--device",
        "cpu",
        "--workers",
        2,
        "--json",
    ]
    assert (
        json.loads(command("ingest", "run", "--dataset", "cot_chains", *arguments).stdout)["status"]
        == "stored"
    )
    assert_as_alone(tmp_path)


def test_a_model_in_memory_cannot_go_to_workers(model, tmp_path):
    with pytest.raises(InputError, match="load by name"):
        ingest.run("capitals", store=tmp_path, model=load(model)[0], workers=2)
