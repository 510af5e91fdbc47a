"""The Python API: opening, `add`, SQL, slices and selections."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from store_tools import files, put

import featurestore
from featurestore import ConflictError, InputError, NotFoundError
from featurestore.storage.states import StatesArray


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path / "store", create=True)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two datasets of one model, and their states. Tests must not change it."""
    store = featurestore.open(tmp_path_factory.mktemp("mixed"), create=True)
    steps = np.arange(600) % 3 + 1
    meta = {
        "step": steps,
        "position": np.where(steps == 3, "final", "intermediate"),
        "format": ["sums"] * 600,
        "text": [f"text {row}" for row in range(600)],
        "size": np.arange(600),
    }
    second = {"position": ["final", "last"] * 150, "label": [None, 1, 0] * 100}
    return store, put(store, "a", meta=meta), put(store, "b", 300, seed=1, meta=second)


def test_only_a_store_or_an_empty_place_opens(tmp_path):
    with pytest.raises(NotFoundError, match="no store"):
        featurestore.open(tmp_path / "absent")
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match=r"not a feature store.*thesis\.tex"):
        featurestore.open(tmp_path, create=True)
    with pytest.raises(InputError, match="is a file"):
        featurestore.open(tmp_path / "thesis.tex", create=True)
    with pytest.raises(InputError, match="not a kind of store"):
        featurestore.open("unknown:///store")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_newer_format_is_refused_even_by_an_open_store(store, tmp_path):
    (tmp_path / "store/store.json").write_text('{"format_version": 2}')
    for attempt in (store.datasets, lambda: put(store), lambda: featurestore.open(store.location)):
        with pytest.raises(InputError, match=r"version 2.*Upgrade"):
            attempt()


def test_an_open_store_sees_what_another_commits(store):
    assert store.sql("SELECT count(*) AS n FROM examples").to_pylist() == [{"n": 0}]
    hidden = put(featurestore.open(store.location))
    assert store.sql("SELECT count(*) AS n FROM examples").to_pylist() == [{"n": 600}]
    np.testing.assert_array_equal(store.select().array(), hidden)


COLUMNS = {"label": [1, None, 0], "chain_id": [7, 7, 8], "step": [1, 2, None], "topic": ["x", None, "é"]}


@pytest.mark.parametrize(
    "meta",
    [
        COLUMNS,
        pd.DataFrame(COLUMNS, index=[5, 3, 1]),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pa.table(COLUMNS),
        pa.table(COLUMNS).to_pylist(),
        dict(zip(COLUMNS, pa.table(COLUMNS).columns, strict=True)),
        {**COLUMNS, "label": [" TRUE", "", "no"], "chain_id": np.array([7.0, 7.0, 8.0])},
    ],
)
def test_add_takes_any_kind_of_table(store, meta):
    store.add("d", np.eye(3), meta, model="m")
    found = store.select().meta.to_pydict()
    assert (found["label"], found["group_id"], found["step"]) == ([1, None, 0], ["7", "7", "8"], [1, 2, None])
    assert [json.loads(extra)["topic"] for extra in found["extra"]] == ["x", None, "é"]
    np.testing.assert_array_equal(store.select().array(layer=0), np.eye(3))


def test_add_takes_tensors_and_numbered_layers(store):
    import torch

    hidden = torch.randn(4, 2, 5, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    store.add(
        "d", hidden, {"label": torch.tensor([0, 1, 0, 1]), "group_id": range(4)}, model="m", layers=[8, 27]
    )
    np.testing.assert_array_equal(store.select().array(layer=27), hidden[:, 1].detach().float().numpy())
    assert store.sql("SELECT dtype, layers FROM datasets").to_pylist() == [
        {"dtype": "bfloat16", "layers": [8, 27]}
    ]


def test_without_groups_add_says_so_and_keeps_equal_vectors_together(store, capsys):
    store.add("d", [[1, 2], [3, 4], [1, 2]], {"label": [0, 1, 1]}, model="m")
    assert "no group" in capsys.readouterr().err
    first, second, third = store.select().meta["group_id"].to_pylist()
    assert first == third != second


def test_a_selection_can_be_added_again(store, mixed):
    rows = mixed[0].select("a:final")
    store.add("again", rows.array(), rows.meta, model="toy")
    own = ["dataset", "row"]
    assert store.select().meta.drop_columns(own).equals(rows.meta.drop_columns(own))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "a:b"}, "cannot hold"),
        ({"name": "final"}, "position"),
        ({"name": "step2"}, "step"),
        ({"name": ""}, "1 to 200"),
        ({"model": None}, "model="),
        ({"label_means": True}, "label_means="),
        ({"hidden": np.ones(300)}, "shape"),
        ({"hidden": np.ones((0, 4))}, "shape"),
        ({"hidden": np.ones((300, 4)) * 1j}, "real numbers"),
        ({"hidden": [["x"]] * 300}, "real numbers"),
        ({"hidden": np.r_[np.ones((299, 4)), [[1, np.nan, 1, 1]]]}, "Row 299 has NaN"),
        ({"hidden": np.full((300, 4), 1e300)}, "infinite"),
        ({"layers": [1, 2]}, "one for each layer"),
        ({"layers": [1.5]}, "not a layer"),
        ({"meta": {"group_id": range(300)}}, "label"),
        ({"meta": {"label": [0, 1]}}, "300 rows"),
        ({"meta": {"label": [2] * 300, "group_id": range(300)}}, "holds '2'"),
        ({"meta": {"label": [1] * 300, "group_id": [None] * 300}}, "empty in row 0"),
        ({"meta": {"label": [1] * 300, "group_id": range(300), "step": [1.5] * 300}}, "whole numbers"),
        ({"meta": {"label": [1] * 300, "group_id": range(300), "step": ["one"] * 300}}, "whole numbers"),
    ],
)
def test_bad_input_to_add_changes_nothing(store, change, message):
    before = files(store.location)
    good = {"name": "d", "hidden": np.ones((300, 4)), "meta": {"label": [1] * 300, "group_id": range(300)}}
    with pytest.raises(InputError, match=message):
        store.add(**{**good, "model": "m", **change})
    assert files(store.location) == before


def test_a_name_is_replaced_only_when_asked(store):
    put(store)
    before = files(store.location)
    put(store)
    with pytest.raises(ConflictError, match="--replace"):
        put(store, seed=1)
    assert files(store.location) == before
    hidden = put(store, seed=1, replace=True)
    np.testing.assert_array_equal(store.select("d").array(), hidden)


def test_new_labels_rewrite_no_states(store):
    put(store)
    path = store.datasets()[0]["zarr_path"]
    put(store, meta={"label": [1] * 600}, replace=True)
    assert (store.datasets()[0]["zarr_path"], store.datasets()[0]["n_positive"]) == (path, 600)


@pytest.mark.parametrize(
    ("name", "narrowing", "in_a", "in_b"),
    [
        (["a:final", "last"], {"dataset": ("a", "b")}, range(2, 600, 3), range(1, 300, 2)),
        (None, {}, range(600), range(300)),
        ("b", {}, [], range(300)),
        ("last", {}, [], range(1, 300, 2)),
        ("step2", {}, range(1, 600, 3), []),
        ("sums", {}, range(600), []),
        ("a:final", {}, range(2, 600, 3), []),
        ("final", {"dataset": "b"}, [], range(0, 300, 2)),
        ("a:final, step3,last", {}, range(2, 600, 3), range(1, 300, 2)),
        ("b", {"label": 0}, [], range(2, 300, 3)),
        ("b", {"where": "label IS NULL"}, [], range(0, 300, 3)),
        ("a", {"where": "size > 99 AND size < 1e3 -- a comment", "label": 1}, range(101, 600, 2), []),
        ("a", {"where": "text LIKE '% 59_'"}, range(590, 600), []),
        ("a", {"where": "extra->>'size' = '7'"}, [7], []),
        ("a", {"where": "false"}, [], []),
    ],
)
def test_slices_give_their_rows_in_order(mixed, name, narrowing, in_a, in_b):
    store, a, b = mixed
    rows = store.select(name, **narrowing)
    assert rows.meta["row"].to_pylist() == [*in_a, *in_b]
    np.testing.assert_array_equal(rows.array(), np.concatenate([a[list(in_a)], b[list(in_b)]]))


@pytest.mark.parametrize(
    ("name", "narrowing", "message"),
    [
        ("final", {}, "a:final, b:final"),
        ("finale", {}, "Did you mean 'final'.*Datasets: a, b"),
        ("c:final", {}, "No dataset is named 'c'"),
        ("a", {"model": "other"}, "has: toy"),
        ("a", {"label": 2}, "0 or 1"),
        ("a", {"layers": "2-3"}, "holds layers 0-2, not layer 3"),
        ("a", {"where": "colour = 1"}, "colour"),
        ("a", {"where": "unnest([true, true])"}, "one value for each row"),
    ],
)
def test_unclear_slices_are_refused(mixed, name, narrowing, message):
    with pytest.raises((InputError, NotFoundError), match=message):
        mixed[0].select(name, **narrowing)


def test_models_and_spaces_are_never_mixed(store):
    put(store, model="org/one")
    other = put(store, model="org/two", seed=1)
    put(store, "mlp", model="org/two", site="mlp")
    put(store, "tuned", model="org/two", weights_id="later")
    np.testing.assert_array_equal(store.select("d", model="two").array(), other)
    for name, model, message in [
        ("d", None, "several models"),
        ("d,mlp", "two", "site"),
        ("d,tuned", "two", "weights_id"),
    ]:
        with pytest.raises(InputError, match=message):
            store.select(name, model=model)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("DROP TABLE examples", "read-only"),
        ("CREATE TABLE pivoted AS SELECT 1", "read-only"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("SELEC 1", "syntax error"),
        (" -- nothing", "empty"),
        ("FROM nothing", "does not exist"),
        ("EXPLAIN SELECT 1", "not EXPLAIN"),
        ("PIVOT examples ON label", "needs its columns listed"),
    ],
)
def test_sql_takes_one_valid_select(mixed, query, cause):
    with pytest.raises(InputError, match=cause):
        mixed[0].sql(query)
    assert mixed[0].sql("SELECT count(*) FROM examples")[0][0].as_py() == 900


def test_arrays_keep_the_order_of_the_layers_asked_for(mixed):
    store, a, _ = mixed
    rows = store.select("a")
    np.testing.assert_array_equal(rows.array(layers=[2, 0]), a[:, [2, 0]])
    np.testing.assert_array_equal(rows.array(layer=1), a[:, 1])
    assert rows.array(layer=1).dtype == np.float32
    for layer in (3, -1):
        with pytest.raises(NotFoundError, match="layers 0-2"):
            rows.array(layer=layer)


@pytest.mark.parametrize("size", [1, 100, 256, 1000])
def test_batches_add_up_to_the_whole(mixed, size):
    store, a, b = mixed
    states, metas = zip(*store.select().batches(size, layer=2), strict=True)
    assert {len(batch) for batch in states[:-1]} <= {size}
    np.testing.assert_array_equal(np.concatenate(states), np.concatenate([a, b])[:, 2])
    assert pa.concat_tables(metas).equals(store.select().meta)


def test_xarray_is_labelled_and_reads_only_what_is_asked(mixed, monkeypatch):
    store, a, b = mixed
    seen, read = [], StatesArray.read
    monkeypatch.setattr(
        StatesArray,
        "read",
        lambda self, rows, layer, out: (seen.append((len(rows), layer)), read(self, rows, layer, out)),
    )
    array = store.select(layers=[2, 1]).to_xarray()
    assert (array.dims, array.shape, seen) == (("example", "layer", "width"), (900, 2, 6), [])
    np.testing.assert_array_equal(array.sel(layer=1)[array.position == "last"], b[1::2, 1])
    assert seen == [(150, 1)]
    np.testing.assert_array_equal(array[[700, 3], :, 4], np.stack([b[100], a[3]])[:, [2, 1], 4])
    np.testing.assert_array_equal(array[5, 0], a[5, 2])


def test_a_data_loader_gives_every_row_with_its_label(mixed):
    import torch

    store, a, b = mixed
    order = np.random.default_rng(0).permutation(900)
    loader = torch.utils.data.DataLoader(store.select(), batch_size=128, sampler=order)
    states, labels = (torch.cat(parts).numpy() for parts in zip(*loader, strict=True))
    np.testing.assert_array_equal(states, np.concatenate([a, b])[order])
    np.testing.assert_array_equal(labels, np.array([0, 1] * 300 + [-1, 1, 0] * 100)[order])
