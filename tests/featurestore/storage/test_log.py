"""The log stays linear in size, and the catalog that is carried from commit to commit stays right."""

import json
import shutil

import duckdb
import pytest
from store_tools import files, put

import featurestore
from featurestore import DamageError
from featurestore.storage import commits
from featurestore.storage.objects import Folder, connect
from featurestore.storage.records import Record


def grow(storage, first, last):
    for number in range(first, last):
        record = {f"e{number}": Record(type="other", text="x" * 500)}
        commits.append(storage, "test", lambda commit, record=record: commit.entries.update(record))


@pytest.fixture
def storage(tmp_path):
    return connect(featurestore.open(tmp_path, create=True).location)


def test_twice_the_commits_take_twice_the_room(storage):
    sizes = []
    for first, last in ((0, 30), (30, 60)):
        grow(storage, first, last)
        sizes.append(sum(storage.sizes("commits").values()))
    assert sizes[1] / sizes[0] == pytest.approx(2, abs=0.15)
    store = featurestore.open(storage.url)
    assert (len(commits.latest(storage).entries), store.verify(), store.gc()) == (60, [], [])


@pytest.mark.parametrize("call", ["get", "create"])
def test_a_slow_writer_whose_commit_was_abridged_meanwhile_lands_on_the_newest(storage, monkeypatch, call):
    grow(storage, 0, 3)
    method = getattr(Folder, call)

    def overtaken(self, key, *data):
        if key.startswith("commits/"):
            monkeypatch.setattr(Folder, call, method)
            grow(storage, 4, 20)
            assert json.loads(storage.get(key))["entries"] is None
        return method(self, key, *data)

    monkeypatch.setattr(Folder, call, overtaken)
    grow(storage, 3, 4)
    assert set(commits.latest(storage).entries) == {f"e{number}" for number in range(20)}


def test_gc_abridges_a_log_of_whole_commits(storage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(commits, "KEPT", 1000)
        grow(storage, 0, 30)
    store, before = featurestore.open(storage.url), commits.latest(storage)
    assert [item.path for item in store.gc()] == ["commits"]
    assert sum(size > 1024 for size in storage.sizes("commits").values()) == commits.KEPT
    assert (commits.latest(storage), store.verify(), store.gc()) == (before, [], [])


def test_an_abridged_commit_is_checked_but_never_taken_for_the_store(storage, tmp_path):
    grow(storage, 0, 12)
    store = featurestore.open(tmp_path)
    storage.put(key := commits.commit_key(4), storage.get(commits.commit_key(5)))
    assert [item.file for item in store.verify()] == [key]
    assert store.verify(repair=True) == store.verify() == []
    for key in (commits.HEAD, *map(commits.commit_key, range(7, 13))):
        storage.delete(key)
    before = files(tmp_path)
    for attempt in (store.datasets, store.gc, lambda: store.verify(repair=True)):
        with pytest.raises(DamageError):
            attempt()
    assert files(tmp_path) == before


def test_a_catalog_that_reuses_rows_equals_one_from_the_files(tmp_path):
    store = featurestore.open(root := tmp_path / "store", create=True)
    for name, n_rows in (("c", 6), ("a", 2), ("e", 8), ("b", 4), ("d", 10)):
        put(
            store,
            name,
            n_rows,
            meta={"chain_id": [row // 2 for row in range(n_rows)], "kind": [name] * n_rows},
        )
        if name == "a":  # an edit must not be handed on
            with duckdb.connect(str(root / "catalog.duckdb")) as connection:
                connection.execute("UPDATE examples SET label = 1")
    store.remove("b")
    put(store, "c", 3, seed=1, replace=True)
    fresh = shutil.copytree(root, tmp_path / "fresh", ignore=shutil.ignore_patterns("*.duckdb"))
    for table in ("examples", "chains", "datasets"):
        query = f"FROM {table} ORDER BY ALL"
        assert store.sql(query).equals(featurestore.open(fresh).sql(query))
    for path in root.glob("entries/*/*.parquet"):
        path.unlink()
    store.remove("d")  # which needs no dataset's files
    assert store.sql("SELECT count(*) FROM examples")[0][0].as_py() == 13
