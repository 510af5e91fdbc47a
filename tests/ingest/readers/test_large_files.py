"""A large file gives the sample that it would give if read whole, and the limits count what is really held."""

import csv
import gzip
import json
import tracemalloc
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from source_tools import jsonl, load, seeded, summary

from featurestore.errors import InputError, LimitError
from featurestore.utils.hashing import text_hash
from ingest.datasets.sources import load_source
from ingest.layouts.chains import Chain
from ingest.layouts.groups import sample
from ingest.layouts.registry import read
from ingest.options import ReadOptions, RunOptions
from ingest.readers import limits


def traces(n_rows, length):
    """One row repeats an id and one has -1, which change how all the others are read. One is bad."""
    rows = [
        {
            "ID": f"c{i}",
            "Question": f"q{i % 37}",
            "steps": [f"{i} " + "x" * length, "b"],
            "mistake_index": None,
        }
        for i in range(n_rows)
    ]
    rows[-1].update(ID="c0", mistake_index=-1)
    rows[-2].update(mistake_index=9)
    rows[-3].update(mistake_index=0)
    return rows


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [rows[0], *({**r, "steps": json.dumps(r["steps"])}.values() for r in rows)]
            )
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(jsonl(rows).encode()))
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else jsonl(rows))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet"])
def test_a_file_too_large_for_memory_gives_the_same_sample(tmp_path, monkeypatch, name):
    path = write(tmp_path / name, traces(200, 5000))
    whole = load(path)
    monkeypatch.setattr(limits, "SPILL_BYTES", 20_000)
    monkeypatch.setattr(limits, "MAX_BYTES", 500_000)
    with pytest.raises(LimitError, match="--n"):
        load(path)
    for seed in range(3):
        source = load_source(path, RunOptions(n=10, seed=seed))
        assert source.chains == sample(whole.chains, 10, seed)
        assert (source.bad, source.warnings) == (whole.bad, whole.warnings)
    assert len(whole.bad) == 1
    with pytest.raises(LimitError, match="Lower --n"):
        load_source(path, RunOptions(n=150))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_sampling_holds_a_fraction_of_the_file(tmp_path, monkeypatch, name):
    path = write(tmp_path / name, traces(1000, 20_000))
    monkeypatch.setattr(limits, "SPILL_BYTES", 100_000)
    monkeypatch.setattr(limits, "MAX_RECORD", 100_000)
    tracemalloc.start()
    try:
        read(path, ReadOptions(), n=10)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_parquet_is_measured_by_what_it_holds(tmp_path, monkeypatch):
    pq.write_table(
        pa.table({"text": ["x" * 10_000] * 200, "label": [1] * 200}), path := tmp_path / "a.parquet"
    )
    monkeypatch.setattr(limits, "MAX_BYTES", 1_000_000)
    assert pq.read_metadata(path).row_group(0).total_byte_size < 100_000
    with pytest.raises(LimitError, match=r"memory.*--n"):
        load(path)


def test_the_limits_of_a_sampled_file(tmp_path, monkeypatch):
    rows = traces(50, 5000)
    monkeypatch.setattr(limits, "SPILL_BYTES", 1)
    monkeypatch.setattr(limits, "MAX_SAMPLED_BYTES", 100_000)
    for name in ("a.jsonl", "a.jsonl.gz", "a.parquet"):
        with pytest.raises(LimitError, match=r"100,000 bytes\. Split"):
            load_source(write(tmp_path / name, rows), RunOptions(n=1))


def test_one_record_has_a_limit(save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD", 1000)
    rows = traces(50, 100)
    assert len(load(save("a.json", json.dumps(rows))).chains) == 49
    for content in (json.dumps({"data": rows}), json.dumps({"data": rows}, indent=1)):
        with pytest.raises(LimitError, match=r"line 1\. Save it as JSON Lines"):
            load(save("a.json", content))


def test_an_array_that_is_too_long_to_parse_at_once_gives_the_same_rows(save, monkeypatch):
    row = r'{"text": "a\"b\ud83d\ude00é", "label": true, "x": [-1.5e3, null, 7]}'
    path, broken = save("a.json", f"[{','.join([row] * 9)}]"), save("b.json", f"[{','.join([row] * 9)}")
    whole = summary(load(path))
    assert [text for _, text, *_ in whole] == ['a"b😀é'] * 9
    monkeypatch.setattr(limits, "MAX_RECORD", 200)
    assert summary(load(path)) == whole
    for damaged in (broken, save("c.json", path.read_text().replace(r"\ude00", ""))):
        with pytest.raises(InputError, match="not valid JSON"):
            load(damaged)


@seeded
@given(st.lists(st.integers(0, 15), max_size=60), st.integers(1, 50), st.integers(0, 9))
def test_a_streamed_sample_is_the_first_groups_by_hash(groups, n, seed):
    sizes, chosen = Counter(groups), []
    for group in sorted(sizes, key=lambda group: text_hash(f"sample {seed} {group}")):
        if sum(sizes[each] for each in chosen) < n:
            chosen.append(group)
    chains = [Chain(str(index), str(group)) for index, group in enumerate(groups)]
    assert sample(iter(chains), n, seed) == [chain for chain in chains if int(chain.group) in chosen]
