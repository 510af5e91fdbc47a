"""`store.add` stores the same numbers from any container, or says what is wrong with it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from packaging.version import Version

import featurestore

N = 300  # more than one block
LAYERS = np.random.default_rng(0).normal(size=(N, 2, 3)).astype("float32")
ONE = LAYERS[:, 0]
META = {"label": np.arange(N) % 2, "group_id": range(N)}
COLUMNS = dict(zip("abc", ONE.T, strict=True))
VECTORS = {f"layer_{i}": list(LAYERS[:, i]) for i in range(2)}
ONE_LAYER = {
    "frame": pd.DataFrame(ONE, index=range(N, 0, -1)),
    "nullable frame": pd.DataFrame(ONE).astype("Float64"),
    "object frame": pd.DataFrame(ONE).astype(object),
    "frame of one name": pd.DataFrame(ONE, columns=["x"] * 3),
    "frame of vectors": pd.DataFrame({"state": list(ONE)}),
    "series of vectors": pd.Series(list(ONE), index=range(N, 0, -1)),
    "series of lists": pd.Series(ONE.tolist()),
    "table": pa.table(COLUMNS),
    "record batch": pa.record_batch(COLUMNS),
    "arrow lists": pa.chunked_array([ONE[:9].tolist(), ONE[9:].tolist()]),
    "arrow fixed lists": pa.FixedSizeListArray.from_arrays(ONE.ravel(), 3),
    "csr": scipy.sparse.csr_matrix(ONE),
    "coo": scipy.sparse.coo_array(ONE),
    "sparse tensor": torch.tensor(ONE).to_sparse(),
    "nothing masked": np.ma.masked_invalid(ONE),
    "objects": ONE.astype(object),
    "object vectors": pd.Series(list(ONE)).to_numpy(),
    "list of tensors": list(torch.tensor(ONE, requires_grad=True)),
}
TWO_LAYERS = {
    "frame of layers": pd.DataFrame(VECTORS),
    "table of layers": pa.table(VECTORS),
    "series of matrices": pd.Series(list(LAYERS)),
    "nested arrow lists": pa.array(LAYERS.tolist()),
    "arrow tensors": pa.table({"hidden": pa.FixedShapeTensorArray.from_numpy_ndarray(LAYERS)}),
    **(
        {"coo of layers": scipy.sparse.coo_array(LAYERS)}
        if Version(scipy.__version__) >= Version("1.15")
        else {}
    ),
}
REFUSED = {
    "series of numbers": (pd.Series(ONE[:, 0]), r"shape \(300,\)"),
    "empty frame": (pd.DataFrame(), "no columns"),
    "text column": (pd.DataFrame({**COLUMNS, "city": "Lodz"}), "Column 'city'.*real numbers"),
    "date column": (pd.DataFrame({**COLUMNS, "day": pd.Timestamp(0)}), "Column 'day'.*real numbers"),
    "label column": (pd.DataFrame({**COLUMNS, "label": META["label"]}), "a probe would read"),
    "id column": (pd.DataFrame({**COLUMNS, "group_id": 1}), "`group_id`, which a probe would read"),
    "flag column": (pd.DataFrame({**COLUMNS, "is_error": 1}), "`is_error`, which a probe would read"),
    "numbers and vectors": (pa.table({**COLUMNS, **VECTORS}), "columns of hidden differ"),
    "ragged": (pd.Series([*ONE[1:], ONE[0, :2]]), r"rows of hidden differ in shape: \(3,\) and \(2,\)"),
    "null vector": (pa.array([*ONE[1:].tolist(), None]), "rows of hidden differ"),
    "null number": (pa.table({"a": [1.0] * 299 + [None]}), "Row 299 has NaN"),
    "missing number": (pd.DataFrame({"a": [1.5] * 299 + [None]}).convert_dtypes(), "Row 299 has NaN"),
    "masked": (np.ma.masked_equal(ONE, ONE[-1, 0]), "masked"),
    "list of masked": (list(np.ma.masked_equal(ONE, ONE[-1, 0])), "masked"),
    "complex tensor": (torch.tensor(ONE) * 1j, "real numbers"),
    "dict": (VECTORS, "real numbers"),
    "none": (None, "shape"),
}


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path, create=True)


@pytest.mark.parametrize("kind", ONE_LAYER | TWO_LAYERS)
def test_any_container_gives_the_same_states(store, kind):
    store.add("d", (ONE_LAYER | TWO_LAYERS)[kind], META, model="m")
    np.testing.assert_array_equal(store.select().array(), LAYERS[:, :1] if kind in ONE_LAYER else LAYERS)


@pytest.mark.parametrize("kind", REFUSED)
def test_what_holds_no_states_is_refused(store, kind):
    hidden, message = REFUSED[kind]
    with pytest.raises(featurestore.InputError, match=message):
        store.add("d", hidden, META, model="m")
    assert store.datasets() == []


def test_a_repeated_column_of_meta_is_refused(store):
    names, columns = ["label", "group_id", "label"], [META["label"], np.arange(N), 1 - META["label"]]
    for meta in (pa.table(columns, names=names), pd.DataFrame(np.transpose(columns), columns=names)):
        with pytest.raises(featurestore.InputError, match="two columns named 'label'"):
            store.add("d", ONE, meta, model="m")


def test_pandas_objects_in_different_orders_are_refused(store):
    meta = pd.DataFrame(META)
    for hidden, columns in [
        (pd.DataFrame(ONE), meta[::-1]),
        (ONE, {"label": meta.label, "group": meta.group_id[::-1]}),
    ]:
        with pytest.raises(featurestore.InputError, match="reset_index"):
            store.add("d", hidden, columns, model="m")
