"""Damage, full disks, racing writers, removal, `gc` and copies."""

import errno
import itertools
import os
import shutil
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pytest
from store_tools import files, put

import featurestore
from featurestore import ConflictError, DamageError, InputError, NotFoundError
from featurestore.catalog import database as catalog
from featurestore.storage import commits
from featurestore.storage.objects import Folder
from featurestore.storage.records import Record
from featurestore.writing.dataset_writer import BlockWriter, DatasetWriter


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    path.write_bytes(data)


HARMS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": flip,
}


def in_plain_catalog(root):
    with duckdb.connect(str(root / "catalog.duckdb"), read_only=True) as connection:
        return [name for (name,) in connection.sql("SELECT dataset FROM datasets ORDER BY 1").fetchall()]


def interrupted(store, monkeypatch, owner, method, calls, **settings):
    """A `put` that stops after so many calls of a method."""
    original, count = getattr(owner, method), itertools.count()

    def stopping(*arguments, **named):
        if next(count) == calls:
            raise KeyboardInterrupt
        return original(*arguments, **named)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, stopping)
        put(store, **settings)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", ["hidden.zarr/hidden/c/1/2/0", "examples.parquet", "chains.parquet"])
@pytest.mark.slow
def test_a_damaged_file_is_named_and_can_be_written_again(store, root, file, harm):
    hidden = put(store, "precious")
    (path,) = root.glob(f"entries/*/{file}")
    HARMS[harm](path)
    (root / "catalog.duckdb").unlink()
    key = path.relative_to(root).as_posix()
    with pytest.raises(DamageError, match=f"precious.*{key}"):
        featurestore.open(root).select(where="true").array()
    assert [(item.owner, item.file) for item in store.verify()] == [("precious (toy)", key)]
    put(store, "precious")
    assert store.verify() == []
    np.testing.assert_array_equal(featurestore.open(root).select(where="true").array(), hidden)


def test_no_flipped_bit_in_any_file_goes_unnoticed(store, root):
    put(store, n=4)
    rng = np.random.default_rng(0)
    for key, data in files(root).items():
        if key not in ("catalog.duckdb", "store.json"):
            for at in {0, len(data) - 1, *rng.integers(len(data), size=6)}:
                flip(root / key, at)
                assert [item.file for item in store.verify()] == [key]
                (root / key).write_bytes(data)


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_commit_never_looks_like_an_older_store(store, root, harm):
    put(store, "first")
    hidden = put(store, "second", seed=1)
    HARMS[harm](root / "commits/00000002.json")
    for attempt in (store.datasets, store.gc, lambda: put(store, "third")):
        with pytest.raises(DamageError, match=r"commits/00000002.json.*first, second"):
            attempt()
    assert [item.file for item in store.verify()] == ["commits/00000002.json"]
    assert store.verify(repair=True) == []
    np.testing.assert_array_equal(store.select("second").array(), hidden)


def test_a_commit_that_cannot_be_restored_is_reported_as_lost(store, root):
    put(store, "first")
    put(store, "second", seed=1)
    flip(root / "commits/00000002.json")
    flip(root / "head.json")
    assert [item.problem[:4] for item in store.verify(repair=True)] == ["lost"]
    assert [item["dataset"] for item in store.datasets()] == ["first"]


def test_gc_spares_a_store_that_lost_its_whole_log(store, root):
    put(store)
    shutil.rmtree(root / "commits")
    (root / "head.json").unlink()
    before = files(root)
    with pytest.raises(DamageError, match="no commits"):
        store.gc()
    assert files(root) == before


@pytest.mark.parametrize("harm", [*HARMS, "stale", "scrambled"])
@pytest.mark.slow
def test_the_catalog_is_rebuilt_on_its_own(store, root, harm):
    put(store, "a")
    path = root / "catalog.duckdb"
    old = path.read_bytes()
    put(store, "b")
    if harm == "stale":
        path.write_bytes(old)
    elif harm == "scrambled":
        data = np.fromfile(path, dtype="uint8")
        data[20_000::4096] ^= 1
        data.tofile(path)
    else:
        HARMS[harm](path)
    found = featurestore.open(root).sql(
        "SELECT dataset, sum(row)::INT AS total FROM examples GROUP BY 1 ORDER BY 1"
    )
    assert found.to_pydict() == {"dataset": ["a", "b"], "total": [179_700] * 2}
    assert in_plain_catalog(root) == ["a", "b"]


def test_verify_also_rebuilds_a_lost_catalog(store, root):
    put(store)
    (root / "catalog.duckdb").unlink()
    assert (store.verify(), in_plain_catalog(root)) == ([], ["d"])


def test_a_slow_writer_leaves_no_stale_catalog_or_head(store, root, monkeypatch):
    def overtaken(owner, method, when, name):
        original = getattr(owner, method)

        def slow(*arguments):
            if when(*arguments):
                monkeypatch.setattr(owner, method, original)
                put(featurestore.open(root), name, n=4)
            original(*arguments)

        monkeypatch.setattr(owner, method, slow)

    overtaken(catalog, "_write", lambda *_: True, "b")
    put(store, "a", n=4)
    assert in_plain_catalog(root) == ["a", "b"]
    overtaken(Folder, "put", lambda _, key, data: key == commits.HEAD, "d")
    put(store, "c", n=4)
    assert (root / "head.json").read_bytes() == (root / "commits/00000004.json").read_bytes()


def test_everything_is_flushed_before_the_commit_that_names_it(store, root, monkeypatch):
    flushed, unflushed, fsync, link = {}, [], os.fsync, os.link

    def noting(descriptor):
        """Threads flush one folder side by side, so each adds the names that it saw before its own flush."""
        names = os.listdir(descriptor) if os.path.isdir(descriptor) else []
        fsync(descriptor)
        flushed.setdefault(os.fstat(descriptor).st_ino, set()).update(names)

    def checking(source, target):
        if target.parent.name == "commits":
            paths = [root / "entries", *(root / "entries").rglob("*")]
            unflushed.append(
                [
                    p
                    for p in paths
                    if p.stat().st_ino not in flushed or p.name not in flushed[p.parent.stat().st_ino]
                ]
            )
        link(source, target)

    monkeypatch.setattr(os, "fsync", noting)
    monkeypatch.setattr(os, "link", checking)
    put(store)
    assert unflushed == [[]]


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(store, root, tmp_path, monkeypatch):
    old, fsync, outcomes = put(store, n=4), os.fsync, set()
    for room in itertools.count(0, 2):  # a file and its folder are flushed in turn
        count, copy = itertools.count(), featurestore.open(shutil.copytree(root, tmp_path / str(room)))

        def filling(descriptor, count=count, room=room):
            if next(count) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(os, "fsync", filling)
            try:
                put(copy, n=5, seed=1, replace=True)
            except OSError as error:
                assert error.errno == errno.ENOSPC
        assert copy.verify() == []
        found = copy.select().array()
        new = put(copy, n=5, seed=1, replace=True)
        outcomes.add(len(found))
        np.testing.assert_array_equal(found, old if len(found) == 4 else new)
        np.testing.assert_array_equal(copy.select().array(), new)
        if next(count) <= room:
            break
    assert outcomes == {4, 5}


@pytest.mark.slow
def test_racing_writers_of_different_datasets_all_land(root):
    with ThreadPoolExecutor(6) as pool:
        states = list(
            pool.map(lambda i: put(featurestore.open(root, create=True), f"d{i}", 20, seed=i // 2), range(6))
        )
    store = featurestore.open(root)
    np.testing.assert_array_equal(store.select().array(), np.concatenate(states))
    assert in_plain_catalog(root) == [f"d{i}" for i in range(6)]
    assert store.verify() == []


def test_of_racing_writers_of_one_name_one_lands(store):
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(put, store, seed=seed) for seed in range(4)]
    (winner,) = [attempt for attempt in attempts if not isinstance(attempt.exception(), ConflictError)]
    np.testing.assert_array_equal(store.select().array(), winner.result())


@pytest.mark.parametrize(
    "change", [lambda store: store.remove("d"), lambda store: put(store, seed=1, replace=True)]
)
@pytest.mark.slow
def test_a_reader_outlives_removal_until_gc(store, root, change):
    hidden = put(store)
    rows, snapshot = store.select("d"), store.snapshot()
    change(featurestore.open(root))
    np.testing.assert_array_equal(rows.array(), hidden)
    assert snapshot.sql("SELECT count(*) FROM examples")[0][0].as_py() == 600
    assert {item.reason for item in store.gc()} == {"removed or replaced"}
    with pytest.raises(NotFoundError, match="removed or replaced"):
        rows.array()
    assert store.verify() == store.gc() == []


def test_gc_keeps_states_that_another_dataset_shares(store):
    hidden = put(store, "a")
    put(store, "b")
    store.remove("a")
    assert len(store.gc()) == 1
    np.testing.assert_array_equal(store.select("b").array(), hidden)


def test_gc_spares_an_unfinished_write_unless_told(store, root, monkeypatch):
    interrupted(store, monkeypatch, BlockWriter, "write", 2)
    before = files(root)
    assert store.datasets() == store.gc() == []
    assert "unfinished dataset 'd' of toy" in {
        item.reason for item in store.gc(unfinished=True, dry_run=True)
    }
    assert files(root) == before
    store.gc(unfinished=True)
    assert files(root / "entries") == files(root / "staging") == {}


def test_gc_frees_what_no_run_can_resume_once_it_is_old(store, root, monkeypatch):
    interrupted(store, monkeypatch, commits, "append", 0)
    (root / "staging/dead.tmp").write_text("x")
    put(store)
    assert store.gc() == []
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    store.gc()
    assert (len(os.listdir(root / "entries")), os.listdir(root / "staging"), store.verify()) == (2, [], [])


def test_a_write_whose_blocks_gc_took_does_not_commit(store, monkeypatch):
    commit = DatasetWriter.commit
    monkeypatch.setattr(DatasetWriter, "commit", lambda self: store.gc(unfinished=True) and commit(self))
    with pytest.raises(ConflictError, match="again"):
        put(store)
    assert store.datasets() == []


@pytest.mark.parametrize("name", ["../outside", "..", "/", "a/../../outside", "*", "it's"])
def test_nothing_outside_the_store_is_touched(store, root, tmp_path, name):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine").write_text("mine")
    put(store, name, 4, model="../outside")
    assert len(store.select(name, where="label = 1")) == 2
    (root / "entries/link").symlink_to(outside)
    store.remove(name)
    store.gc(unfinished=True)
    assert (files(outside), os.listdir(root / "entries")) == ({"mine": b"mine"}, [])
    (root / "entries").rmdir()
    (root / "entries").symlink_to(outside)
    with pytest.raises(InputError, match="outside the store"):
        store.gc()
    assert files(outside) == {"mine": b"mine"}


def test_entries_of_an_unknown_type_are_kept(store, root):
    put(store)
    store.storage.put("entries/future/data", b"x")
    commits.append(store.storage, "test", lambda commit: commit.entries.update(future=Record(type="sae")))
    store.remove("d")
    store.gc(unfinished=True)
    assert files(root / "entries") == {"future/data": b"x"}


def test_copy_refuses_conflicts_and_damage(store, root, tmp_path):
    hidden, target = put(store), featurestore.open(tmp_path / "target", create=True)
    theirs = put(target, seed=1)
    with pytest.raises(ConflictError, match="--replace"):
        store.copy_to(target.location)
    (chunk,) = root.glob("entries/*/hidden.zarr/hidden/c/2/2/0")
    flip(chunk)
    with pytest.raises(DamageError, match="c/2/2/0"):
        store.copy_to(target.location, replace=True)
    np.testing.assert_array_equal(target.select().array(), theirs)
    flip(chunk)
    assert store.copy_to(target.location, replace=True) == ["d"]
    np.testing.assert_array_equal(target.select().array(), hidden)


def test_a_copy_whose_files_gc_took_does_not_commit(store, tmp_path, monkeypatch):
    put(store)
    target, append = featurestore.open(tmp_path / "target", create=True), commits.append

    def robbed(storage, action, change, **options):
        if action != "gc":
            target.gc(unfinished=True)
        return append(storage, action, change, **options)

    monkeypatch.setattr(commits, "append", robbed)
    with pytest.raises(ConflictError, match="again"):
        store.copy_to(target.location)
    assert target.datasets() == []
