"""What holds for any text, any way of saving it, and any bytes at all."""

import csv
import io
import json

import pytest
from hypothesis import given, settings, strategies as st
from source_tools import seeded, texts

from featurestore.errors import FeatureStoreError
from ingest.layouts.registry import read
from ingest.options import ReadOptions

statements = st.lists(st.tuples(texts, st.sampled_from([0, 1, None]), texts), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read_bytes(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return read(folder / name, ReadOptions(**options))


def assert_reads_back(source, rows):
    assert source.bad == []
    assert [(chain.text, chain.label, chain.extra["note"]) for chain in source.chains] == rows


@seeded
@given(
    statements,
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["", "My data\r\n\r\n"]),
)
def test_csv_keeps_text_exactly(folder, rows, separator, quoting, encoding, title):
    out = io.StringIO(newline="")
    csv.writer(out, delimiter=separator, quoting=quoting).writerows([("Text", "Label", "Note"), *rows])
    assert_reads_back(
        read_bytes(
            folder, "a.csv", (title + out.getvalue()).encode(encoding), encoding=encoding, ignore="note"
        ),
        rows,
    )


@seeded
@given(statements, st.booleans(), st.booleans())
def test_json_keeps_text_exactly_and_knows_its_lines(folder, rows, by_line, escaped):
    records = [{"text": text, "label": label, "note": note} for text, label, note in rows]
    if by_line:
        content = "\n\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
        lines = [1 + 2 * index for index in range(len(rows))]
    else:
        content = json.dumps(records, indent=2, ensure_ascii=escaped)
        lines = [2 + 5 * index for index in range(len(rows))]
    source = read_bytes(folder, "a.json", content.encode(), ignore="note")
    assert_reads_back(source, rows)
    assert [chain.origin for chain in source.chains] == [f"a.json line {line}" for line in lines]


@settings(seeded, max_examples=200)
@given(
    st.sampled_from(["a.csv", "a.json", "a.jsonl", "a.parquet"]),
    st.sampled_from([b"", b"text,label\n", b'{"text": ', b"[", b"\xff\xfe", b"\x1f\x8b"]),
    st.binary(max_size=30) | texts.map(str.encode),
)
def test_any_bytes_are_read_or_refused_with_a_message(folder, name, head, tail):
    try:
        source = read_bytes(folder, name, head + tail)
    except FeatureStoreError as error:
        assert name in str(error) or "column" in str(error)
    else:
        assert source.chains or source.bad
