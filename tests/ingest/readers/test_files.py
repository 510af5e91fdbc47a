"""A file gives the same rows however it was saved, or a message that names the cause."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_tools import hints, jsonl, labelled, load, summary

from featurestore.errors import InputError, LimitError, NotFoundError
from ingest.readers import limits

ROWS = [
    {"statement": "Zürich is in France, I think.", "label": 0, "home_city": "Zürich"},
    {"statement": "007", "label": 1, "home_city": "NA"},
    {"statement": 'A  "{b}" 1e3', "label": None, "home_city": "Oslo"},
]
CSV = (
    'statement,label,home_city\n"Zürich is in France, I think.",0,Zürich\n007,1,NA\n"A  ""{b}"" 1e3",,Oslo\n'
)
TSV = (
    "statement\tlabel\thome_city\nZürich is in France, I think.\t0\tZürich\n"
    '007\t1\tNA\nA  "{b}" 1e3\t\tOslo\n'
)
EXPECTED = [
    (str(number), row["statement"], row["label"], {"home_city": row["home_city"]})
    for number, row in enumerate(ROWS, 1)
]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}

SAVED = {
    "clean.csv": CSV,
    "tabs.tsv": TSV,
    "tabs.csv": TSV,
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "padded.csv": 'statement, label, home_city\n"Zürich is in France, I think.", 0, Zürich\n007, 1, NA\n'
    '"A  ""{b}"" 1e3", , Oslo',
    "bom.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r"),
    "blank.csv": CSV.replace("\n", "\n\n,,\n  \n"),
    "title.csv": "Statement,,\nExported,today\n\n" + CSV,
    "header.csv": CSV.replace("statement,label,home_city", " Statement,LABEL ,Home City"),
    "index.csv": "".join(f"{i or ''},{line},\n" for i, line in enumerate(CSV.splitlines())),
    "fence.csv": f"```csv\n{CSV}```\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "printed.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": [1], "data": ROWS}, indent=1),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({key: dict(enumerate(values)) for key, values in COLUMNS.items()}),
    "split.json": json.dumps({"columns": list(COLUMNS), "data": [list(row.values()) for row in ROWS]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_chains(save, name):
    source = load(save(name, SAVED[name]))
    assert summary(source) == EXPECTED
    assert (source.name, source.kind, source.label_means) == (name.split(".")[0], "statements", "unknown")


def test_parquet_and_tables_in_memory(tmp_path):
    pandas = pytest.importorskip("pandas")
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.v2.parquet")
    source = load(str(tmp_path / "rows.v2.parquet"))
    assert (summary(source), source.name, source.chains[1].origin) == (EXPECTED, "rows.v2", "row 2")
    frame = pandas.DataFrame(ROWS)
    for data in (ROWS, iter(ROWS), COLUMNS, pa.table(COLUMNS), frame, frame.set_index("home_city")):
        source = load(data)
        assert (summary(source), source.name) == (EXPECTED, None)


@pytest.mark.slow
def test_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0])
    assert summary(load(dataset)) == EXPECTED
    with pytest.raises(InputError, match="splits train"):
        load(datasets.DatasetDict(train=dataset))


def test_every_bad_row_of_a_csv_has_its_line(save):
    text = 'text,label\n"two\nlines",1\n\n,0\na,b,1\n"open,1\nfine,0\nodd,maybe\nshort\nlast,1\nTotal,\n'
    source = load(save("a.csv", text))
    assert [(chain.id, chain.text) for chain in source.chains] == [
        ("1", "two\nlines"),
        ("5", "fine"),
        ("8", "last"),
    ]
    reasons = {5: "empty", 6: "3 values", 7: "quote", 9: "'maybe'", 10: "only 1", 12: "totals"}
    assert [row.origin for row in source.bad] == [f"a.csv line {line}" for line in reasons]
    assert all(word in row.reason for word, row in zip(reasons.values(), source.bad, strict=True))


def test_every_bad_row_of_json_has_its_line(save):
    deep = '{"text": "a", "x": ' + "[" * 5000 + "]" * 5000 + "}"
    lines = [
        "{oops",
        '{"text": "a\u2028b", "label": 1}',
        "",
        "[1]",
        r'{"text": "\ud83d"}',
        deep,
        '{"text": 1e3}',
    ]
    source = load(save("a.jsonl", "\n".join(lines)))
    assert [chain.text for chain in source.chains] == ["a\u2028b"]
    assert [row.origin for row in source.bad] == [f"a.jsonl line {line}" for line in (1, 4, 5, 6, 7)]
    array = json.dumps([{"text": "a", "label": 1}, {"text": "", "label": 0}], indent=1)
    assert [row.origin for row in load(save("b.json", array)).bad] == ["b.json line 6"]


@pytest.mark.parametrize(
    ("content", "chains"),
    [
        ("Oslo is in Norway.,1\nOslo is in Peru.,0\n", [("Oslo is in Norway.", 1), ("Oslo is in Peru.", 0)]),
        ("true\tsalt\nfalse\tsugar\n", [("salt", 1), ("sugar", 0)]),
        ("Bees?,Honey,1\nBees?,Wax,0\n", [("Bees? Honey", 1), ("Bees? Wax", 0)]),
        ("Red?,Mars,Venus,Io,A\n", [("Red? Mars", 0), ("Red? Venus", 1), ("Red? Io", 1)]),
    ],
)
def test_a_missing_header_is_named_and_the_hint_reads_every_row(save, content, chains):
    path = save("a.csv", content)
    with pytest.raises(InputError, match="no header"):
        load(path)
    assert [(chain.text, chain.label) for chain in load(path, **hints(path)[0]).chains] == chains


def test_columns_must_fit_the_file(save):
    for path in (save("a.csv", "a,1,x\n"), save("a.jsonl", jsonl(ROWS))):
        with pytest.raises(InputError, match="--columns"):
            load(path, columns="text,label")


def test_a_quote_that_swallows_rows_makes_a_bad_row(save):
    source = load(save("a.tsv", 'text\tlabel\n"a\t1\nb"\t0\nc\t1\n'))
    assert [chain.text for chain in source.chains] == ["c"] and "line 3" in source.bad[0].reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "body,label\nx,1\n", "'body', 'label'.*--text"),
        ("a.csv", "text,score\nx,1\n", "'text', 'score'.*--label none"),
        ("a.csv", "statement,claim,label\nx,y,1\n", "statement, claim.*--text"),
        ("a.csv", "text,label,label\nx,1,0\n", "more than one column"),
        ("a.csv", "text,label\na,0\nb,1\nc,2\nd,3\n", r"4 different values.*'3' \(1\)"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "damaged gzip"),
        ("a.json", '[\n{"text": "a"},\n{"text"', "line 3"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "train, test"),
        ("a.parquet", "PAR1 cut short", "Parquet"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
    ],
)
def test_a_problem_with_the_whole_file_names_its_cause(save, name, content, message):
    with pytest.raises(InputError, match=message):
        load(save(name, content))


def test_a_mistyped_path_or_column_gets_a_suggestion(save):
    path = save("cities.csv", CSV)
    with pytest.raises(NotFoundError, match=r"Did you mean 'cities\.csv'"):
        load(path.with_name("citys.csv"))
    with pytest.raises(InputError, match="Did you mean 'home_city'"):
        load(path, group="homecity")


def test_limits(save, monkeypatch):
    source = load([{"text": "x" * (limits.MAX_TEXT + 1), "label": 1}, *labelled(0)])
    assert "limit is 1,000,000" in source.bad[0].reason
    with pytest.raises(LimitError, match="nested"):
        load(save("a.json", "[" * 100_000))
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    for data in (ROWS, save("a.csv", CSV), save("a.jsonl", jsonl(ROWS))):
        with pytest.raises(LimitError, match="more than 2 rows"):
            load(data)
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(LimitError, match="bytes"):
        load(save("a.csv.gz", gzip.compress(b"text\n" + b"x" * 2000)))


def test_one_column_needs_no_quotes(save):
    source = load(save("a.csv", 'text\nyes, it is\n"no, never"\n'), label="none")
    assert [chain.text for chain in source.chains] == ["yes, it is", "no, never"]


def test_the_states_of_an_export_are_not_read(tmp_path):
    columns = {"text": ["a"], "layer_0": [[0.5, 1.5]], "layer_1": ["top"], "label": [1]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert summary(load(tmp_path / "a.parquet")) == [("1", "a", 1, {"layer_1": "top"})]


def test_the_rows_after_many_unclosed_quotes_keep_their_lines(save):
    source = load(save("a.csv", "text,label\n" + '"open,1\nfine,0\n"shut" x,0\n' * 400 + "last,1\n"))
    assert [chain.origin for chain in source.chains] == [
        f"a.csv line {n}" for n in (*range(3, 1201, 3), 1202)
    ]
    with pytest.raises(LimitError, match="unmatched quotes"):
        load(save("a.csv", "text,label\n" + '"shut" x,0\n' * 1001))
