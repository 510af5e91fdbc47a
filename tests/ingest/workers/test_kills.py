"""Real `ingest` processes that are killed, run out of space, or race. KILLS=100 sets the number of kills."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGTERM
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
from answer_tools import confidence_of, rows_of
from fork_server import ForkServer
from store_tools import put
from tiny_models import relative_error, save_model

import featurestore
import ingest

pytestmark = pytest.mark.slow
CHAINS, BLOCKS, LAYERS = 220, 5, 4  # 1,100 rows
# The file whose writing starts the clock, how many such files there are, and the longest wait in seconds.
MOMENTS = [
    ("hidden/c/", BLOCKS * LAYERS, 0.002),
    ("commits/", 1, 0),
    ("head.json", 1, 0.04),  # the catalog is built next
    ("hidden/c/", BLOCKS * LAYERS, 0.02),
    (".parquet", 2, 0.002),
    ("commits/", 1, 0.002),
    ("catalog.duckdb", 1, 0),
    ("staging/", 2, 0.01),
    ("zarr.json", 3, 0.002),
]


@pytest.fixture(scope="module")
def forks():
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def clean(tmp_path_factory, forks):
    """The model, an undisturbed run, and a store with another dataset and an older `cot_chains`."""
    base = tmp_path_factory.mktemp("clean")
    model = save_model(base / "model")
    ingest.run("cot_chains", store=base / "run", model=model, n=CHAINS, device="cpu")
    ingest.run("cot_chains", store=base / "old", model=model, n=3, seed=1, device="cpu")
    kept = put(featurestore.open(base / "old"), "kept", 10)
    rows, old = (featurestore.open(base / name).select("cot_chains") for name in ("run", "old"))
    return SimpleNamespace(model=model, rows=rows, old=old, kept=kept, used=base / "old")


def job(clean, root, *more, log="log", **settings):
    arguments = ["run", "--dataset", "cot_chains", "--model", clean.model, "--n", CHAINS, "--device", "cpu"]
    return {"arguments": [*arguments, "--store", root, *more], "log": root.parent / log, **settings}


def assert_same(found, wanted, without="dataset"):
    assert found.meta.drop_columns(without).equals(wanted.meta.drop_columns(without))
    assert relative_error(found.array(), wanted.array()) < 1e-4


def assert_whole_then_resume(clean, root, was_used, batch_tokens):
    # Looking would rebuild the catalog, which the resumed run has to do by itself.
    store = featurestore.open(shutil.copytree(root, root.parent / "as left"))
    assert store.verify() == []
    counts = dict(
        zip(*store.sql("SELECT dataset, count(*) FROM examples GROUP BY 1").to_pydict().values(), strict=True)
    )
    landed = counts.get("cot_chains") == len(clean.rows)
    if landed or was_used:
        assert_same(store.select("cot_chains"), clean.rows if landed else clean.old)
    else:
        assert counts == {}
    if was_used:
        np.testing.assert_array_equal(store.select("kept").array(), clean.kept)

    chunks = {path: path.stat().st_ino for path in root.glob("entries/*/hidden.zarr/hidden/c/*/*/0")}
    old_entries = set(os.listdir(clean.used / "entries"))
    blocks = [path.parts[-3] for path in chunks if path.parts[-7] not in old_entries]
    unfinished = BLOCKS - sum(blocks.count(block) == LAYERS for block in set(blocks))
    store = featurestore.open(root)
    store.gc()  # it must spare what can be resumed
    chunks = {path: inode for path, inode in chunks.items() if path.parts[-7] not in old_entries}
    result = ingest.run(
        "cot_chains",
        store=root,
        model=clean.model,
        n=CHAINS,
        device="cpu",
        replace=was_used,
        batch_tokens=batch_tokens,
    )
    assert result.status == ("unchanged" if landed else "stored")
    assert result.computed_chains <= 53 * unfinished  # a block of 256 rows touches at most 53 chains
    assert {path: path.stat().st_ino for path in chunks} == chunks
    with duckdb.connect(str(root / "catalog.duckdb"), read_only=True) as plain:
        assert plain.sql("SELECT count(*) FROM examples WHERE dataset = 'cot_chains'").fetchall() == [(1100,)]
    store.gc(unfinished=True)
    assert_same(store.select("cot_chains"), clean.rows)
    assert (store.verify(), len(os.listdir(root / "entries"))) == ([], 4 if was_used else 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", len(MOMENTS)))))
def test_a_kill_at_any_moment_loses_nothing(clean, forks, tmp_path, seed):
    rng, (pattern, count, longest) = random.Random(seed), MOMENTS[seed % len(MOMENTS)]
    number = (SIGKILL, SIGKILL, SIGKILL, SIGINT, SIGTERM)[seed % 5]
    n, delay, was_used = rng.randint(1, count), rng.uniform(0, longest), rng.random() < 0.5
    root = tmp_path / "store"
    while True:
        if was_used:
            shutil.copytree(clean.used, root)
        ((code, output),) = forks.run(
            job(clean, root, *["--replace"] * was_used, kill=(pattern, n, delay, number))
        )
        if code or not delay:
            break
        shutil.rmtree(root)  # it finished first, which is no kill
        delay = delay / 2 if delay > 1e-3 else 0
    assert code == (130 if number == SIGINT else -number), output
    assert "Traceback" not in output
    assert_whole_then_resume(clean, root, was_used, batch_tokens=rng.choice([200, 1000]))


def test_a_kill_while_the_store_is_made_leaves_a_folder_that_can_still_become_one(clean, forks, tmp_path):
    root = tmp_path / "store"
    assert forks.run(job(clean, root, kill=("store.json", 1, 0, SIGKILL)))[0][0] == -SIGKILL
    assert forks.run(job(clean, root))[0][0] == 0
    assert_same(featurestore.open(root).select(), clean.rows)


@pytest.mark.parametrize(("file_bytes", "message"), [(9_000, "free space"), (100_000, "catalog is stale")])
def test_a_write_that_finds_no_room_loses_nothing(clean, forks, tmp_path, file_bytes, message):
    root = shutil.copytree(clean.used, tmp_path / "store")
    ((code, output),) = forks.run(job(clean, root, "--replace", file_bytes=file_bytes))
    assert message in output and "Traceback" not in output
    assert (code == 0) == (message == "catalog is stale")  # by then the dataset is committed
    assert_whole_then_resume(clean, root, True, 1000)


def test_ingests_at_once_all_land_and_of_equal_ones_the_later_says_so(clean, forks, tmp_path):
    root = tmp_path / "store"
    variants = [
        ["--name", "a"],
        ["--name", "a"],
        ["--name", "b"],
        ["--name", "c", "--layers", 1],
        ["--name", "c", "--layers", 2],
    ]
    done = forks.run(*(job(clean, root, *more, log=f"log{i}") for i, more in enumerate(variants)))
    assert [code for code, _ in done[:3]] == [0, 0, 0], done
    assert sorted("already stored" in output for _, output in done[:2]) == [False, True]
    (_, _), (code, refusal) = sorted(done[3:])
    assert code == 1 and "already stored with other content" in refusal
    store = featurestore.open(root)
    assert_same(store.select("a"), clean.rows)
    assert_same(store.select("b"), clean.rows)
    layers = store.select("c").layers
    assert relative_error(store.select("c").array(), clean.rows.array(layers=layers)) < 1e-4
    assert store.verify() == []


def test_a_reader_keeps_answering_during_an_ingest_and_then_sees_it(clean, forks, tmp_path):
    store, seen = featurestore.open(shutil.copytree(clean.used, tmp_path / "store")), []
    with ThreadPoolExecutor(1) as pool:
        running, is_last = pool.submit(forks.run, job(clean, tmp_path / "store", "--replace")), False
        while not is_last:
            is_last = running.done()
            rows = store.select("cot_chains", where="step >= 1")
            assert_same(rows, clean.old if len(rows) == 15 else clean.rows)
            seen.append(len(rows))
    assert (seen[0], seen[-1], seen == sorted(seen)) == (15, 1100, True)


@pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
@pytest.mark.parametrize(("pattern", "n", "n_left"), [("entries/", 4, 5), ("hidden/c/", 2, 0)])
def test_a_killed_generate_keeps_its_responses(clean, forks, tmp_path, pattern, n, n_left):
    """With one response a batch. The kill comes just before the nth file is in place."""
    quiz = tmp_path / "quiz.json"
    quiz.write_text(json.dumps([{"question": f"Is {n**3} in Peru?", "answer": "yes"} for n in range(8)]))
    options = {"model": clean.model, "device": "cpu", "temperature": 1, "max_new_tokens": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["generate", "--dataset", quiz, "--store", tmp_path / "a", "--batch-tokens=1", *flags]
    [(code, log)] = forks.run(
        {"arguments": arguments, "log": tmp_path / "log", "kill": (pattern, n, 0, SIGKILL)}
    )
    assert code == -SIGKILL, log
    assert ingest.generate(quiz, store=tmp_path / "a", **options).generated == n_left
    ingest.generate(quiz, store=tmp_path / "b", **options)
    assert_same(*(featurestore.open(tmp_path / name).select() for name in "ab"), without="extra")
    np.testing.assert_allclose(*(confidence_of(rows_of(tmp_path / name, "quiz")) for name in "ab"), atol=1e-4)
    assert featurestore.open(tmp_path / "a").verify() == []
