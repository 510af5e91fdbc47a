"""Exports, read back by each format's own library."""

import csv
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from store_tools import put

import featurestore
from featurestore import ConflictError, DamageError, InputError, Selection

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "＝1"]
HARMLESS = ["a;=1+1", 'say "é"\n=2', "1-1", None]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    store = featurestore.open(tmp_path_factory.mktemp("store"), create=True)
    hidden = put(store, meta={"token": (FORMULAS + HARMLESS) * 50, "label": [0, 1, None] * 200})
    return store.select(where="row >= 12", layers=[2, 0]), hidden[12:, [2, 0]]


class Ones(Selection):
    """A selection with no store behind it, whose read can fail."""

    def __init__(self, n, fails_at=None):
        self.meta, self.layers, self.width = pa.table({"row": pa.array(range(n), pa.int64())}), [0, 1], 512
        self.fails_at = fails_at

    texts = None

    def read_layers(self, places, layers):
        if self.fails_at in places.tolist():
            raise DamageError("a chunk is missing")
        return np.ones((len(places), len(layers), self.width), dtype="float32")


def test_npz(made, tmp_path):
    rows, hidden = made
    with np.load(rows.export(tmp_path / "x.npz"), allow_pickle=False) as found:
        np.testing.assert_array_equal(found["hidden"], hidden)
        assert set(found) == {"hidden", "layers", *rows.meta.column_names}
        assert found["layers"].tolist() == [2, 0]
        assert found["label"].tolist() == [0, 1, -1] * 196
        assert found["token"].tolist() == [text or "" for text in FORMULAS + HARMLESS] * 49


def test_safetensors(made, tmp_path):
    rows, hidden = made
    found = safetensors.numpy.load_file(rows.export(tmp_path / "x.safetensors"))
    np.testing.assert_array_equal(found["hidden"], hidden)
    assert (found["layers"].tolist(), found["label"].tolist()) == ([2, 0], [0, 1, -1] * 196)
    assert [json.loads(line) for line in found["meta"].tobytes().splitlines()] == rows.meta.to_pylist()


def test_parquet(made, tmp_path):
    rows, hidden = made
    found = pq.read_table(rows.export(tmp_path / "x.parquet"))
    assert found.drop_columns(["layer_2", "layer_0"]).equals(rows.meta)
    np.testing.assert_array_equal(
        np.stack([found["layer_2"].to_pylist(), found["layer_0"].to_pylist()], 1), hidden
    )


def test_no_csv_cell_is_a_formula(made, tmp_path):
    path = made[0].export(tmp_path / "x.csv")
    with path.open(newline="", encoding="utf-8") as file:
        found = list(csv.DictReader(file))
    assert [row["token"] for row in found] == (
        [f"'{text}" for text in FORMULAS] + [t or "" for t in HARMLESS]
    ) * 49
    assert [row["label"] for row in found] == ["0", "1", ""] * 196
    assert b'"a;=1+1"' in path.read_bytes()


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "parquet"])
def test_memory_is_bounded_and_a_failure_leaves_the_old_file(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    Ones(0).export(path)
    tracemalloc.start()
    Ones(8000).export(path, replace=True)  # 33 MB of states
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
    before = path.read_bytes()
    with pytest.raises(DamageError):
        Ones(600, fails_at=599).export(path, replace=True)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_path_that_will_not_do_is_refused(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(ConflictError, match="--replace"):
        Ones(1).export(tmp_path / "mine.csv")
    for name, message in [("x.pkl", ".npz"), ("absent/x.npz", "does not exist")]:
        with pytest.raises(InputError, match=message):
            Ones(1).export(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
