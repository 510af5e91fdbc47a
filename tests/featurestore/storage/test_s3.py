"""A store on S3, against moto."""

import json
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from serving import serve_command
from store_tools import command, files, local_s3, put
from tiny_models import load, plain_states, relative_error, save_model

import analyses
import featurestore
import ingest
from featurestore import DamageError, FeatureStoreError, InputError, NotFoundError
from featurestore.storage.objects import connect, s3_settings
from featurestore.storage.states import StatesArray


@pytest.fixture(scope="module")
def s3():
    with local_s3() as state:
        yield state


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}/store"


@pytest.mark.slow
def test_ingest_resume_repair_and_queries(url, tmp_path, monkeypatch):
    model, write = save_model(tmp_path / "model"), StatesArray.write_chunk
    options = {"store": url, "model": model, "n": 60, "device": "cpu"}

    def first_block_only(self, block, *arguments):
        if block:
            raise KeyboardInterrupt
        write(self, block, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StatesArray, "write_chunk", first_block_only)
        ingest.run("cot_chains", **options)
    store = featurestore.open(url)
    assert store.datasets() == store.gc() == []
    assert ingest.run("cot_chains", **options).computed_chains == 9  # rows 256 to 299
    assert ingest.run("cot_chains", **options).status == "unchanged"

    connect(url).delete(f"{store.datasets()[0]['zarr_path']}/hidden/c/1/2/0")
    with pytest.raises(DamageError, match=r"cot_chains.*c/1/2/0 is missing"):
        store.select().array()
    assert ingest.run("cot_chains", **options, repair=True).computed_chains == 9
    assert relative_error(store.select().array(), plain_states(store, "cot_chains", *load(model))) < 1e-4
    found = command("featurestore", "sql", "SELECT count(*) AS n FROM examples", "--store", url, "--json")
    assert json.loads(found.stdout) == [{"n": 300}]


@pytest.mark.parametrize("marker", ["/", "_$folder$"])
def test_a_prefix_with_only_a_folder_marker_is_empty(s3, url, marker):
    httpx.put(f"{s3.endpoint}/{url.removeprefix('s3://')}{marker}", trust_env=False).raise_for_status()
    with pytest.raises(NotFoundError, match="no store"):
        featurestore.open(url)
    hidden = put(store := featurestore.open(url, create=True), n=10)
    for folder in ("entries", "staging", "commits", "results"):
        httpx.put(f"{s3.endpoint}/{url.removeprefix('s3://')}/{folder}/", trust_env=False).raise_for_status()
    assert store.gc() == store.verify() == []
    np.testing.assert_array_equal(store.select().array(), hidden)


@pytest.mark.slow
def test_the_catalog_is_cached_until_the_next_commit(url, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_CACHE", str(tmp_path))
    put(featurestore.open(url, create=True), n=10)

    def count():
        return featurestore.open(url).sql("SELECT count(*) FROM examples")[0][0].as_py()

    assert count() == 10
    (cached,) = tmp_path.rglob("*.duckdb")
    inode = cached.stat().st_ino
    assert (count(), cached.stat().st_ino) == (10, inode)
    put(featurestore.open(url), "more", n=4)
    assert count() == 14


def test_copy_there_and_back(url, tmp_path):
    put(featurestore.open(tmp_path / "here", create=True))
    command("featurestore", "copy", tmp_path / "here", url)
    command("featurestore", "copy", url, tmp_path / "back")
    assert files(tmp_path / "back/entries") == files(tmp_path / "here/entries")
    assert featurestore.open(tmp_path / "back").datasets() == featurestore.open(tmp_path / "here").datasets()


@pytest.mark.slow
def test_a_server_answers_as_from_a_folder_and_sees_new_datasets(url, planted):
    planted.copy_to(url)
    question = {"layer": 2, "train": "final", "test": "intermediate"}
    with serve_command("--store", url) as (client, _):
        assert client.ok("/auc", **question).json()["auc"] == pytest.approx(
            analyses.auc(planted, **question).auc
        )
        hidden = put(featurestore.open(url), "later", n=4)
        remote = featurestore.open(client.url)
        assert remote.sql("SELECT count(*) FROM datasets")[0][0].as_py() == 3
        np.testing.assert_array_equal(remote.select("later").array(), hidden)


@pytest.mark.slow
def test_racing_writers_all_land(url):
    with ThreadPoolExecutor(4) as pool:
        states = list(
            pool.map(lambda i: put(featurestore.open(url, create=True), f"d{i}", 4, seed=i), range(4))
        )
    np.testing.assert_array_equal(featurestore.open(url).select().array(), np.concatenate(states))


def test_a_busy_server_is_asked_again(url, s3):
    storage = connect(url)
    s3.failures = 2
    assert storage.create("key", b"first") and not storage.create("key", b"second")
    s3.failures = 2
    assert (storage.get("key"), s3.failures) == (b"first", 0)


def test_gc_frees_its_own_prefix_only(url):
    store, neighbour = (featurestore.open(place, create=True) for place in (url, f"{url}2"))
    put(store, n=4)
    hidden = put(neighbour, n=4)
    store.remove("d")
    assert len(store.gc()) == 2
    assert connect(url).sizes("entries") == {}
    np.testing.assert_array_equal(neighbour.select().array(), hidden)


def test_places_that_are_not_stores(url):
    with pytest.raises(NotFoundError, match="no store"):
        featurestore.open(url)
    connect(url).put("thesis.tex", b"mine")
    with pytest.raises(InputError, match="not a feature store"):
        featurestore.open(url, create=True)
    with pytest.raises(FeatureStoreError, match="bucket exists"):
        featurestore.open("s3://absent/store", create=True)


@pytest.mark.slow
def test_a_conflict_is_not_taken_for_a_finished_write(url, s3, monkeypatch):
    refused = set()
    monkeypatch.setattr(s3, "conflicts", lambda path: path not in refused and not refused.add(path))
    hidden = put(store := featurestore.open(url, create=True), n=4)
    assert {path.split("/")[4] for path in refused} >= {"store.json", "staging", "entries", "commits"}
    np.testing.assert_array_equal(store.select().array(), hidden)
    monkeypatch.setattr(s3, "conflicts", lambda path: True)
    monkeypatch.setattr("featurestore.storage.objects._RETRIES", 1)
    with pytest.raises(FeatureStoreError, match="was not written"):
        connect(url).create("key", b"data")


@pytest.fixture
def profiles(s3, tmp_path, monkeypatch):
    """A home with ~/.aws. The endpoint stays in the environment, so that no mistake here can reach AWS."""
    (folder := tmp_path / ".aws").mkdir()
    keys = {"Version": 1, "AccessKeyId": "HELPER", "SecretAccessKey": "b"}
    (folder / "keys.json").write_text(json.dumps(keys))
    (folder / "credentials").write_text(
        "".join(
            f"[{n}]\naws_access_key_id = {n.upper()}\naws_secret_access_key = b\n" for n in ("default", "lab")
        )
    )
    (folder / "config").write_text(
        "[default]\nregion = us-east-2\n[profile keyless]\nregion = us-east-2\n"
        f"[profile lab]\nregion = eu-west-1\nendpoint_url = {s3.endpoint}\n"
        f"[profile helper]\nregion = us-west-1\ncredential_process = cat {folder}/keys.json\n"
        "[profile broken]\ncredential_process = false\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CONFIG_FILE", "SHARED_CREDENTIALS_FILE", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")

    def with_credentials():
        """Without any, obstore would go looking for a machine's role."""
        settings = s3_settings()
        assert settings["endpoint"] == s3.endpoint
        assert "credential_provider" in settings or "AWS_SECRET_ACCESS_KEY" in os.environ
        return settings

    monkeypatch.setattr("featurestore.storage.objects.s3_settings", with_credentials)


@pytest.mark.parametrize(
    ("variables", "key", "region"),
    [
        ({}, "DEFAULT", "us-east-2"),
        ({"PROFILE": "lab"}, "LAB", "eu-west-1"),
        ({"PROFILE": "helper"}, "HELPER", "us-west-1"),
        ({"PROFILE": "lab", "REGION": "us-west-2"}, "LAB", "us-west-2"),
        ({"PROFILE": "lab", "ACCESS_KEY_ID": "OWN", "SECRET_ACCESS_KEY": "b"}, "OWN", "eu-west-1"),
    ],
)
def test_requests_are_signed_as_the_profile_says(url, s3, profiles, monkeypatch, variables, key, region):
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert connect(url).create("key", b"data")
    assert re.search(rf"Credential={key}/\d+/{region}/s3/", s3.signature)


def test_a_profile_gives_the_endpoint(s3, profiles, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert s3_settings()["endpoint"] == s3.endpoint


@pytest.mark.parametrize("name", ["absent", "keyless", "broken"])
def test_a_profile_that_cannot_be_used_is_named(url, profiles, monkeypatch, name):
    monkeypatch.setenv("AWS_PROFILE", name)
    with pytest.raises(InputError, match=f"profile '{name}'.*AWS_PROFILE"):
        connect(url)
