"""The result cache, the pools and jobs. A gate holds work back, so nothing here depends on timing."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import Gate, served, until
from support import add

import featurestore
from featurestore.storage.records import LensRecord
from featurestore.writing.small_entries import write_derived
from server.answers.cache import Cache

LABELS = np.arange(80) % 2
AUC = "/auc?layer=0&train=one&test=two&bootstrap=20"


def put(store, name, sign=1, labels=LABELS):
    hidden = np.random.default_rng(list(name.encode())).normal(size=(80, 4)) + 9 * sign * LABELS[:, None]
    groups = [f"{name}{row}" for row in range(80)]
    position = ["final" if name != "two" else "answer"] * 80
    add(
        store,
        name,
        hidden,
        label=labels,
        group_id=groups,
        text=groups,
        position=position,
        settings={"replace": True},
    )


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "answers"


@pytest.fixture
def store(tmp_path):
    store = featurestore.open(tmp_path / "store", create=True)
    put(store, "one")
    put(store, "two")
    return store


def asked(client, url=AUC):
    response = client.ok(url)
    return response.headers["X-Cache"], response.json()["auc"]


@pytest.mark.slow
def test_an_answer_outlasts_a_restart_but_not_the_code(store, monkeypatch):
    with served(store) as client:
        assert asked(client) == ("miss", 1)
        assert asked(client, "/auc?bootstrap=20&C=1&test=two&train=one&layer=0") == ("hit", 1)
        assert asked(client, AUC + "&seed=1") == ("miss", 1)
    with served(store) as client:
        assert asked(client) == ("hit", 1)
        monkeypatch.setattr("server.answers.cache.code_version", lambda: "newer")
        assert asked(client) == ("miss", 1)


def test_an_answer_follows_the_data_that_it_read(store):
    with served(store) as client:
        assert asked(client) == asked(client, AUC.replace("one", "final")) == ("miss", 1)
        put(store, "three")
        assert asked(client) == ("hit", 1)
        assert "several datasets" in client.refused(422, AUC.replace("one", "final"))
        put(store, "two", sign=-1)
        assert asked(client) == ("miss", 0)
        put(store, "one", labels=1 - LABELS)
        assert asked(client) == ("miss", 1)
        write_derived(
            store.storage,
            "a lens",
            LensRecord(
                kind="lens",
                of=store.snapshot().datasets[0].states_id,
                created="",
                top=1,
                vocabulary=1,
            ),
            {},
        )
        assert asked(client) == ("miss", 1)
        store.remove("two")
        client.refused(404, AUC)


@pytest.mark.parametrize(
    "url",
    [AUC + "&test_where={}", "/compare?layer=0&train=one&test=two&bootstrap=20&versus=test_where={}"],
)
@pytest.mark.slow
def test_sql_in_a_query_can_depend_on_any_dataset(store, url):
    url = url.format("row < 10 * (SELECT count(*) FROM datasets)")
    with served(store) as client:
        before = client.ok(url).json()
        put(store, "three")
        after = client.ok(url).json()
    assert [found.get("second", found)["n_test"] for found in (before, after)] == [20, 30]


@pytest.mark.slow
def test_a_damaged_or_unusable_cache_changes_no_answer(store, cache, monkeypatch):
    with served(store) as client:
        asked(client)
        [file] = cache.iterdir()
        file.write_bytes(file.read_bytes().replace(b'"auc":1.0', b'"auc":0.7'))
        assert asked(client) == ("miss", 1)
        file.unlink()
        cache.rmdir()
        cache.write_text("not a folder")
        assert [asked(client), asked(client)] == [("miss", 1), ("hit", 1)]
    with served(store) as client:
        assert [asked(client), asked(client)] == [("miss", 1), ("hit", 1)]


def test_the_cache_stays_within_its_size(tmp_path):
    cache = Cache(tmp_path / "small", 10_000)
    for number in range(50):
        cache.put(f"key{number}", b"x" * 1000)
    assert sum(file.stat().st_size for file in (tmp_path / "small").iterdir()) <= 10_000
    assert (cache.get("key0"), cache.get("key49")) == (None, b"x" * 1000)
    cache.put("huge", b"x" * 20_000)
    assert cache.get("huge") and not (tmp_path / "small/huge").exists()


def test_equal_requests_compute_once(store, monkeypatch):
    gate = Gate().hold(monkeypatch, "auc")
    with served(store, workers=1, waiting=0) as client, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(asked, client) for _ in range(8)]
        until(lambda: len(client.ok("/jobs").json()) == 8)
        gate.opened.set()
        assert sorted(answer.result() for answer in answers) == [("miss", 1)] + [("shared", 1)] * 7
    assert gate.entered == 1


@pytest.mark.slow
def test_a_full_pool_refuses_more_and_delays_nothing_else(store, monkeypatch):
    with served(store, workers=1, waiting=1) as client:
        cached = client.ok("/matrix?train=two").json()
        gate = Gate().hold(monkeypatch, "matrix")
        jobs = [client.start("matrix", train="one", seed=seed).json() for seed in (1, 2)]
        for refused in (client.get("/matrix?train=one&seed=3"), client.start("sweep", train="one")):
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert client.ok("/health").json()["status"] == "ok"
        assert client.ok("/matrix?train=two").json() == cached
        assert asked(client) == ("miss", 1)

        assert client.delete(f"/jobs/{jobs[1]['id']}").json()["state"] == "cancelled"
        last = client.start("matrix", train="one", seed=3)
        assert (last.status_code, last.json()["state"]) == (202, "queued")
        gate.opened.set()
        assert client.finish(last.json())["state"] == "done"
    assert gate.entered == 2


@pytest.mark.slow
def test_a_job_shows_progress_and_answers_from_the_data_it_began_on(store, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")
    with served(store) as client:
        started = client.start("sweep", train="one", test="two")
        assert started.status_code == 202
        url = started.headers["Location"]
        until(lambda: client.ok(url).json()["done"])
        assert client.ok(url).json().items() >= {"state": "running", "done": 1, "total": 2}.items()
        assert "running" in client.refused(409, f"{url}/chart")
        put(store, "two", sign=-1)
        gate.opened.set()
        job = client.finish(started.json())
        assert (job["state"], job["done"], job["result"]["cells"][0]["auc"]) == ("done", job["total"], 1)
        assert client.ok("/sweep?train=one&test=two").json()["cells"][0]["auc"] == 0
        assert client.delete(url).json()["state"] == "done"


@pytest.mark.slow
def test_work_stops_only_when_nobody_wants_it(store, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")
    with served(store) as client:
        first, second = (client.start("sweep", train="one").json() for _ in range(2))
        until(lambda: gate.entered)
        for _ in range(2):
            client.delete(f"/jobs/{first['id']}")
        assert client.ok(f"/jobs/{second['id']}", wait=0.1).json()["state"] == "running"
        assert gate.left == 0
        client.delete(f"/jobs/{second['id']}")
        until(lambda: gate.left)
        assert client.finish(second).items() >= {"state": "cancelled", "result": None}.items()
        gate.opened.set()
        assert client.ok("/sweep?train=one").headers["X-Cache"] == "miss"


@pytest.mark.slow
def test_hanging_up_cancels_a_request(store, monkeypatch):
    gate = Gate().hold(monkeypatch, "auc")
    with served(store) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            caller.sendall(f"GET {AUC} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            until(lambda: gate.entered)
        until(lambda: gate.left)
        assert client.ok("/jobs").json() == []


@pytest.mark.slow
def test_a_request_that_takes_too_long_becomes_a_job(store, monkeypatch):
    gate = Gate().hold(monkeypatch, "auc")
    with served(store, request_seconds=0.01) as client:
        response = client.get(AUC)
        assert (response.status_code, response.headers["Location"]) == (202, f"jobs/{response.json()['id']}")
        gate.opened.set()
        assert client.finish(response.json())["result"] == client.ok(AUC).json()


@pytest.mark.slow
def test_a_failed_job_carries_the_error_of_the_get(store):
    with served(store, slice_rows=79) as client:
        job = client.finish(client.start("auc", layer=0, train="one").json())
        assert (job["state"], job["problem"]) == ("failed", client.get("/auc?layer=0&train=one").json())
        assert job["problem"]["error"] == "LimitError"
        assert "80 rows, and the limit here is 79" in job["problem"]["detail"]
