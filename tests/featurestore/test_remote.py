"""One suite for a store's folder and for its server, then what only the client has to do."""

import json
import multiprocessing
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pytest
from serving import Gate, served, until
from support import add, planted_store, shell

import analyses
import featurestore
from featurestore import ConflictError, DamageError, InputError, LimitError, NotFoundError
from featurestore.remote import store as selection

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
HIDDEN = np.random.default_rng(0).normal(size=(700, 3, 8)).astype("float32")
LAYERS = [2, 5, 9]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    store = planted_store(tmp_path_factory.mktemp("both"), width=8)
    labels = [None if row % 10 == 0 else row % 2 for row in range(700)]
    meta = {"label": labels, "group_id": list(map(str, range(700))), "tag": [f"é{i % 3}" for i in range(700)]}
    add(store, "known", HIDDEN, model="other", settings={"layers": LAYERS}, **meta)
    return store


@pytest.fixture(scope="module")
def remote(folder):
    with served(folder) as client:
        yield featurestore.open(client.url)


@pytest.fixture(params=["folder", "remote"])
def store(request):
    return request.getfixturevalue(request.param)


def test_arrays_are_the_stored_states(store):
    rows = store.select("known")
    assert (len(rows), rows.layers, rows.width) == (700, LAYERS, 8)
    np.testing.assert_array_equal(rows.array(), HIDDEN, strict=True)
    np.testing.assert_array_equal(rows.array(layer=5), HIDDEN[:, 1], strict=True)
    np.testing.assert_array_equal(rows.array(layers=[9, 2]), HIDDEN[:, [2, 0]], strict=True)
    np.testing.assert_array_equal(store.select("known", layers="9,5").array(), HIDDEN[:, [2, 1]])
    assert rows.array(layer=2).flags.writeable


def test_filters_keep_meta_and_arrays_in_step(store):
    rows = store.select("known", label=1, where="tag = 'é1'")
    wanted = [row for row in range(700) if row % 2 and row % 3 == 1]
    assert rows.meta["row"].to_pylist() == wanted
    np.testing.assert_array_equal(rows.array(), HIDDEN[wanted])


def test_a_random_condition_is_evaluated_once(store):
    rows = store.select("known", where="random() < 0.5")
    np.testing.assert_array_equal(rows.array(), HIDDEN[rows.meta["row"].to_numpy()])


def test_no_rows_is_an_empty_array(store):
    rows = store.select("known", where="false")
    assert rows.array().shape == (0, 3, 8)
    assert rows.meta.schema == store.select("known").meta.schema


def test_batches_items_and_xarray(store):
    rows = store.select("known")
    np.testing.assert_array_equal(np.concatenate([x for x, _ in rows.batches(90, layer=9)]), HIDDEN[:, 2])
    items = rows.__getitems__([699, 0, 301, 0, -2])
    np.testing.assert_array_equal([states for states, _ in items], HIDDEN[[699, 0, 301, 0, 698]])
    assert [label for _, label in items] == [1, -1, 1, -1, 0]
    np.testing.assert_array_equal(rows.to_xarray()[[5, 3], [1, 1]], HIDDEN[[5, 3]][:, [1, 1]])


def test_export(store, tmp_path):
    store.select("known", layers=[5]).export(tmp_path / "rows.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "rows.npz")["hidden"], HIDDEN[:, [1]])


def test_sql_gives_arrow(store):
    table = store.sql("SELECT dataset, count(*) AS n FROM examples GROUP BY 1 ORDER BY 1")
    assert table == pa.table({"dataset": ["chains", "facts", "known"], "n": [600, 150, 700]})


def test_a_probe_finds_the_planted_signal(store):
    found = analyses.auc(store, layer=2, train="intermediate", test="final")
    assert found.auc > 0.9
    assert len(found.scores) == len(found.folds) == 120
    assert analyses.auc(store, layer=0, train="final").auc == 0.5


def test_both_kinds_give_equal_tables(folder, remote):
    assert remote.datasets() == folder.datasets()
    for query in (
        "FROM examples",
        "FROM datasets",
        "FROM chains WHERE false",
        "SELECT sum(label), 1 AS a, 2 AS a, 1.5, [1], {'x': 'y'}, DATE '2020-01-02' FROM examples",
    ):
        assert remote.sql(query).equals(folder.sql(query), check_metadata=True)
    ours, theirs = (store.select("facts,final,step1") for store in (folder, remote))
    assert theirs.meta.equals(ours.meta, check_metadata=True)
    np.testing.assert_array_equal(theirs.array(), ours.array())
    assert repr(theirs) == repr(ours)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        (
            "auc",
            {"layer": 3, "train": "final", "test": "facts", "metrics": True, "balanced": False, "C": 0.1},
        ),
        pytest.param(
            "auc",
            {"layer": "cv", "layers": [1, 2], "train": "final", "train_where": "even", "group_by": "row"},
            marks=pytest.mark.slow,
        ),
        ("sweep", {"train": "final", "test": ["final", "answer"], "layers": "3,1"}),
        pytest.param("matrix", {"train": "final", "stride": 2}, marks=pytest.mark.slow),
        pytest.param(
            "matrix", {"over": "slices", "layer": 2, "train": ["final", "facts"]}, marks=pytest.mark.slow
        ),
        pytest.param("ensemble", {"train": "final", "method": "top", "top": 2}, marks=pytest.mark.slow),
        pytest.param("compare", {"train": "final", "layer": [2, 1]}, marks=pytest.mark.slow),
        pytest.param(
            "controls", {"train": "final", "layer": 2, "shuffles": 3, "directions": 5}, marks=pytest.mark.slow
        ),
    ],
)
def test_both_kinds_give_equal_results(folder, remote, operation, options):
    ours, theirs = (getattr(analyses, operation)(s, bootstrap=50, **options) for s in (folder, remote))
    assert theirs == ours
    assert theirs.table == ours.table


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (NotFoundError, lambda store: store.select("finl")),
        (NotFoundError, lambda store: store.select("final", model="nobody")),
        (NotFoundError, lambda store: store.select("known", layers=[3])),
        (NotFoundError, lambda store: store.select("known").array(layer=3)),
        (InputError, lambda store: store.select()),
        (InputError, lambda store: store.select("final", label=2)),
        (InputError, lambda store: store.select("final", where="stepp > 1")),
        (InputError, lambda store: store.select("known,final")),
        (InputError, lambda store: store.sql("DROP TABLE examples")),
        (InputError, lambda store: store.sql("SELECT nothing FROM examples")),
        (InputError, lambda store: store.sql("SELECT dataset::INT FROM examples")),
        (InputError, lambda store: store.sql("")),
        (NotFoundError, lambda store: analyses.auc(store, layer=7, train="final")),
        (InputError, lambda store: analyses.auc(store, layer=2, train="final", train_where="label = 1")),
    ],
)
def test_both_kinds_raise_the_same_errors(folder, remote, kind, call):
    with pytest.raises(kind) as ours:
        call(folder)
    with pytest.raises(kind) as theirs:
        call(remote)
    assert str(theirs.value) == str(ours.value)


def test_large_reads_are_split_into_requests(remote, monkeypatch):
    monkeypatch.setattr(selection, "BATCH_BYTES", 4 * 8 * 200)
    np.testing.assert_array_equal(remote.select("known").array(), HIDDEN)
    np.testing.assert_array_equal(remote.select("known", where="row < 90").array(), HIDDEN[:90])


def _check_items(rows, start):
    for index in range(start, 700, 35):
        np.testing.assert_array_equal(rows[index][0], HIDDEN[index])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_selection_works_in_a_loaders_workers(remote):
    rows = remote.select("known")
    _check_items(pickle.loads(pickle.dumps(rows)), 0)
    workers = [
        multiprocessing.get_context("fork").Process(target=_check_items, args=(rows, i)) for i in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


@pytest.mark.slow
def test_commands_take_a_servers_address(remote, folder):
    printed = shell(
        "featurestore", "auc", "--layer", 2, "--train", "final", "--json", "--store", remote.location
    )
    assert json.loads(printed.stdout) == analyses.auc(folder, layer=2, train="final").to_dict()


@pytest.mark.parametrize("name", ["add", "remove", "gc", "verify", "copy_to", "probes.add", "probes.remove"])
def test_what_needs_the_files_says_so(remote, name):
    with pytest.raises(InputError, match="needs the store's files"):
        attrgetter(name)(remote)("x")


def test_a_cut_result_is_an_error(folder):
    with served(folder, sql_arrow_rows=100) as client:
        remote = featurestore.open(client.url)
        assert len(remote.sql("FROM examples LIMIT 100")) == 100
        with pytest.raises(LimitError, match="cut after 100 rows"):
            remote.sql("FROM examples LIMIT 101")
        with pytest.raises(LimitError, match="cut after 100 rows"):
            remote.select("known", where="row > 5")


def test_replaced_and_damaged_rows_are_never_served(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    add(store, "mine", HIDDEN, label=[0, 1] * 350)
    with served(store) as client:
        remote = featurestore.open(client.url)
        rows = remote.select("mine")
        add(store, "another", HIDDEN[:4], label=[0, 1] * 2)
        np.testing.assert_array_equal(rows.array(), HIDDEN)
        add(store, "mine", -HIDDEN, label=[0, 1] * 350, settings={"replace": True})
        with pytest.raises(ConflictError, match="Select them again"):
            rows.array()
        np.testing.assert_array_equal(remote.select("mine").array(), -HIDDEN)

        (tmp_path / store.datasets()[1]["zarr_path"] / "hidden/c/2/1/0").write_bytes(b"x" * 99)
        with pytest.raises(DamageError, match="hidden/c/2/1/0"):
            remote.select("mine").array()


def test_the_client_waits_out_overload(folder, monkeypatch):
    gate, slept = Gate().hold(monkeypatch, "auc"), threading.Event()
    with served(folder, workers=1, waiting=0) as client, ThreadPoolExecutor() as pool:
        remote = featurestore.open(client.url)
        monkeypatch.setattr("featurestore.remote.connection.random.uniform", lambda *_: slept.set() or 0.01)
        client.start("auc", layer=1, train="facts", seed=11)
        asked = pool.submit(analyses.auc, remote, layer=2, train="facts", seed=11)
        until(slept.is_set)
        gate.opened.set()
        assert asked.result().auc > 0.9


@pytest.mark.slow
def test_an_interrupt_cancels_the_job(remote, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("featurestore.remote.store._QUIET_SECONDS", 0)
    monkeypatch.setattr("featurestore.remote.store.progress", interrupted)
    with pytest.raises(KeyboardInterrupt):
        analyses.sweep(remote, train="facts", seed=12)
    until(lambda: gate.left == 1)


def test_the_token_comes_from_the_argument_or_the_environment(folder, monkeypatch):
    with served(folder, token="sesame") as client:
        with pytest.raises(InputError, match=r"none was given.*FEATURESTORE_TOKEN"):
            featurestore.open(client.url)
        assert "sesame" not in repr(featurestore.open(client.url, token="sesame"))
        monkeypatch.setenv("FEATURESTORE_TOKEN", "sesame")
        assert len(featurestore.open(client.url + "/").select("facts")) == 150
        with pytest.raises(InputError, match="that is not it"):
            featurestore.open(client.url, token="barley")


def test_a_wrong_address_is_told_at_once(remote):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(NotFoundError, match="No server answers"):
            featurestore.open(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(InputError, match="not an address"):
        featurestore.open("http://localhost:port")
    with pytest.raises(NotFoundError, match="/docs lists the routes"):
        featurestore.open(remote.location + "/elsewhere")
