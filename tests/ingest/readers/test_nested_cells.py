"""Lists and messages are the same after a trip through CSV, Arrow, pandas or `datasets`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from source_tools import jsonl, load, seeded, texts

from ingest.readers.cells import RowError, as_list


def chat(**arguments):
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return [
        {"role": "user", "content": 'Where\'s "it"?\n[1 2] ...'},
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "content": "Oslo"},
        {"role": "assistant", "content": "In Oslo."},
    ]


CHATS = [
    {"messages": chat(city="Oslo", near={"river": "Aker"}), "label": 1},
    {"messages": chat(words=["a", "b"], near={"lake": "Sogn"}), "label": 0},
]


def messages(data):
    source = load(data)
    assert source.bad == []
    return [chain.messages for chain in source.chains]


@seeded
@given(st.lists(texts, max_size=30) | st.lists(st.integers(-500, 500), max_size=60) | st.lists(st.booleans()))
def test_a_list_comes_back_as_python_or_numpy_printed_it(items):
    array = np.array(items, dtype=object)
    for printed in (str(items), str(array), repr(array).join("[]")):
        assert as_list(printed, "it") == ([items] if printed.startswith("[array") else items)


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[ 1 -1  0]", [1, -1, 0]),
        ("[ 1.  nan -0.5 1.e-03]", [1.0, None, -0.5, 0.001]),
        ("[[0 3]\n [4 7]]", [[0, 3], [4, 7]]),
        ("[array([0, 3], dtype=int32) array(['a'], dtype='<U1')]", [[0, 3], ["a"]]),
        ("[list(['a', 'b']) list([])]", [["a", "b"], []]),
        ("[(0, 3) (4, 7)]", [[0, 3], [4, 7]]),
        ("[np.int64(1), np.True_, np.str_('a'), np.float64(nan)]", [1, True, "a", None]),
        ("['...' 'nan']", ["...", "nan"]),
    ],
)
def test_numpy_forms(printed, value):
    assert as_list(printed, "it") == value


@pytest.mark.parametrize(
    ("printed", "reason"),
    [
        (str(np.arange(2000)), "in place of most"),
        (str([{"ids": np.arange(2000)}]), "in place of most"),
        ("['a', ...]", "in place of most"),
        ("['a', 'b' 'c']", "not a list"),
        ("[{'content': 'a' 'b'}]", "not a list"),
        ("[('a'\n 'b')]", "not a list"),
        ("[array(['a', 'b' 'c'])]", "not a list"),
        ("[print('a')]", "not a list"),
        ("[a b]", "not a list"),
    ],
)
def test_a_list_that_is_cut_or_unclear_is_refused(printed, reason):
    with pytest.raises(RowError, match=reason):
        as_list(printed, "it")


def test_arrow_adds_no_keys_to_messages(tmp_path):
    table = pa.Table.from_pylist(CHATS)
    pq.write_table(table, tmp_path / "a.parquet")
    table.to_pandas().to_csv(tmp_path / "a.csv")
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for data in (table, columns, table.to_pandas(), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert messages(data) == messages(CHATS)
    assert "None" not in str(messages(table))


@pytest.mark.slow
def test_datasets_adds_no_keys_to_messages(tmp_path, save):
    datasets = pytest.importorskip("datasets")
    as_json = datasets.Dataset.from_json(str(save("a.jsonl", jsonl(CHATS))), cache_dir=str(tmp_path))
    for dataset in (datasets.Dataset.from_list(CHATS), as_json):
        dataset.to_csv(tmp_path / "a.csv")
        dataset.to_parquet(tmp_path / "a.parquet")
        for data in (dataset, dataset.to_iterable_dataset(), tmp_path / "a.csv", tmp_path / "a.parquet"):
            assert messages(data) == messages(CHATS)


def test_nulls_stay_where_they_may_be_meant(save):
    path = save("a.jsonl", jsonl([{"messages": chat(city=None), "label": 1}]))
    assert messages(path)[0][1]["tool_calls"][0]["function"]["arguments"] == {"city": None}
    rows = [{"text": "a", "label": 1, "meta": {"judge": None, "round": 2}}]
    assert load(pa.Table.from_pylist(rows)).chains[0].extra == {"meta": {"judge": None, "round": 2}}
