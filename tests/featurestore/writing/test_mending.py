"""Misplaced chunks, mending from a backup, and freeing space on a full disk."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from store_tools import command, files, put

import featurestore
from featurestore import ConflictError, DamageError
from featurestore.storage import objects as storage
from featurestore.writing import maintenance

FORMAT1 = Path(__file__).parents[2] / "fixtures" / "format1"


def chunk(store, name, place):
    return Path(store.location, store.show(name)["zarr_path"], f"hidden/c/{place}/0")


def swap(one, other):
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)


@pytest.mark.parametrize(
    "other", [("d", "1/0"), ("d", "0/2"), ("e", "0/0")], ids=["block", "layer", "dataset"]
)
def test_swapped_chunks_are_refused_and_written_again(store, other):
    hidden = put(store)
    put(store, "e", seed=1)
    swap(chunk(store, "d", "0/0"), chunk(store, *other))
    with pytest.raises(DamageError, match="c/0/0/0 is a chunk that belongs in another place"):
        store.select("d").array()
    assert len(store.verify()) == 2
    put(store)
    put(store, "e", seed=1)
    assert store.verify() == []
    np.testing.assert_array_equal(store.select("d").array(), hidden)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (33, 1), (255, 7), (300, 64), (256, 1100)])
def test_plain_zarr_reads_chunks_that_are_tied_to_their_place(store, root, shape):
    """Blosc frames differ: tiny ones and noise are stored as they are, and large ones have several blocks."""
    rng = np.random.default_rng(0)
    bits = (rng.integers(2**32, size=shape, dtype="uint32") & 0xFF7FFFFF).view("float32")
    hidden = np.stack([bits, np.zeros_like(bits), rng.normal(size=shape).astype("float32")], axis=1)
    store.add("d", hidden, {"label": [0] * len(bits), "group_id": range(len(bits))}, model="toy")
    plain = zarr.open_group(root / store.show("d")["zarr_path"], mode="r")["hidden"]
    assert plain[:].tobytes() == store.select().array().tobytes() == hidden.tobytes()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_backup_mends_every_file(root, tmp_path, harm, is_released):
    if is_released:
        shutil.copytree(next(FORMAT1.rglob("store.json")).parent, root)
    else:
        put(featurestore.open(root, create=True))
    command("featurestore", "copy", root, backup := tmp_path / "backup")
    before = files(root / "entries")
    assert "already has all" in command("featurestore", "copy", backup, root).stdout
    for key in files(backup / "entries"):
        harm(root / "entries" / key)
    assert "Copied" in command("featurestore", "copy", backup, root).stdout
    assert (files(root / "entries"), featurestore.open(root).verify()) == (before, [])


def test_mending_keeps_labels_that_are_newer_than_the_backup(store, tmp_path):
    hidden = put(store, n=4, meta={"chain_id": list("abcd")})
    store.copy_to(tmp_path / "backup")
    store.relabel("d", {"chain_id": list("abcd"), "label": [1, 1, 0, 0]})
    chunk(store, "d", "0/1").unlink()
    with pytest.raises(ConflictError, match=r"Mended d.*--replace"):
        featurestore.open(tmp_path / "backup").copy_to(store.location)
    assert store.select().meta["label"].to_pylist() == [1, 1, 0, 0]
    np.testing.assert_array_equal(store.select().array(), hidden)


def test_a_repeated_add_mends_its_own_copy_of_shared_states(store, tmp_path):
    put(store, "a")
    hidden = put(other := featurestore.open(tmp_path / "other", create=True), "b")
    other.copy_to(store.location)
    chunk(store, "b", "1/1").unlink()
    put(store, "b")
    assert store.verify() == []
    np.testing.assert_array_equal(store.select("b").array(), hidden)


def test_a_restore_survives_a_gc_that_had_listed_its_files(store, tmp_path):
    hidden, disk = put(store), storage.connect(store.location)
    store.copy_to(tmp_path / "backup")
    backup = featurestore.open(tmp_path / "backup")
    for is_deleted_first in (False, True, True):
        store.remove("d")
        listed = maintenance.find_garbage(disk, False)
        if is_deleted_first:
            maintenance.collect(disk, listed)
        assert backup.copy_to(store.location) == ["d"]
        maintenance.collect(disk, listed)
        np.testing.assert_array_equal(store.select().array(), hidden)
        assert store.copy_to(backup.location) == []  # which knows them under their new ids too


@pytest.mark.filterwarnings("ignore:Committed, but the catalog is stale")
@pytest.mark.parametrize("has_catalog", [True, False])
@pytest.mark.slow
def test_rm_and_gc_free_a_full_disk(store, root, monkeypatch, has_catalog):
    put(store, "large", n=3000)
    hidden, fsync = put(store, "small", n=4), os.fsync
    if not has_catalog:
        (root / "catalog.duckdb").unlink()

    def used():
        sizes = {path.stat().st_ino: path.stat().st_size for path in root.rglob("*") if path.is_file()}
        return sum(-(-size // 4096) for size in sizes.values())

    def limited(descriptor):
        if used() > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    room = used()
    monkeypatch.setattr(os, "fsync", limited)
    with pytest.raises(OSError, match="No space"):
        put(store, "more", n=4, seed=1)
    store.remove("large")
    room = used()  # another program has taken what was left
    store.gc()
    put(store, "more", n=4, seed=1)
    assert store.verify() == []
    np.testing.assert_array_equal(store.select("small").array(), hidden)


def test_gc_and_a_writer_get_out_of_each_others_way(root, monkeypatch):
    disk, link, rmdir = storage.connect(root), os.link, os.rmdir

    def robbed(*paths):
        monkeypatch.setattr(os, "link", link)
        disk.delete("entries/a")
        disk.delete("staging")
        link(*paths)

    def refilled(*arguments, **options):
        monkeypatch.setattr(os, "rmdir", rmdir)
        disk.put("entries/a/late", b"y")
        rmdir(*arguments, **options)

    monkeypatch.setattr(os, "link", robbed)
    assert disk.create("entries/a/file", b"x") and disk.get("entries/a/file") == b"x"
    monkeypatch.setattr(os, "rmdir", refilled)
    disk.delete("entries/a")
    assert disk.children("entries") == []


def test_damage_to_one_dataset_stops_no_work_on_another(store, root):
    put(store, "broken", n=4)
    next(root.glob("entries/*/chains.parquet")).unlink()
    (root / "catalog.duckdb").unlink()
    with pytest.warns(featurestore.FeatureStoreWarning, match="Committed.*'broken'"):
        put(store, "sound", n=4)
    store.remove("broken")
    assert store.sql("SELECT DISTINCT dataset FROM examples").to_pylist() == [{"dataset": "sound"}]
