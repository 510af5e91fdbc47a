"""Users' files and tables become the right chains, or a message that names the cause."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.errors import InputError, LimitError, NotFoundError
from featurestore.util import text_hash
from ingest.chains import Span
from ingest.options import ReadOptions
from ingest.readers import limits, read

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
CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is 5."}]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def load(data, labels_required=True, **options):
    return read(data, ReadOptions(**options), labels_required=labels_required)


def summary(source):
    assert source.bad == []
    return [(chain.id, chain.text, chain.label, chain.extra) for chain in source.chains]


def labels(source):
    return [chain.label for chain in source.chains]


def step_labels(source):
    return [[span.label for span in chain.spans] for chain in source.chains]


def labelled(*values):
    return [{"text": f"t{number}", "label": value} for number, value in enumerate(values)]


def reasoning(*lists, column="labels"):
    return [{"question": "q", "steps": ["a", "b", "c"], column: each} for each in lists]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


SAVED = {
    "clean.csv": CSV,
    "tabs.tsv": TSV,
    "tabs.csv": TSV,
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "padded.csv": 'statement, label, home_city\n"Zürich is in France, I think.", 0, Zürich\n007, 1, NA\n'
    '"A  ""{b}"" 1e3", , Oslo',
    "bom.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r"),
    "wide.csv": TSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.encode("cp1252"),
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


def test_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0])
    assert summary(load(dataset)) == EXPECTED
    with pytest.raises(InputError, match="splits train"):
        load(datasets.DatasetDict(train=dataset))


def test_readers_import_no_heavy_library():
    code = (
        "import sys, ingest.readers; print({'torch', 'transformers', 'pandas', 'datasets'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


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


def test_one_damaged_line_does_not_change_the_encoding(save):
    source = load(save("a.csv", "text,label\nnée à Århus,1\n".encode() + b"caf\xe9,0\n"))
    assert [chain.text for chain in source.chains] == ["née à Århus"]
    assert [row.origin for row in source.bad] == ["a.csv line 3"]


def test_other_encodings_are_asked_for(save):
    path = save("a.csv", "text,label\nМосква,1\n".encode("cp1251"))
    with pytest.raises(InputError, match="--encoding"):
        load(path)
    assert load(path, encoding="cp1251").chains[0].text == "Москва"
    with pytest.raises(InputError, match="not known"):
        load(path, encoding="klingon")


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
        load(save("a.csv.gz", gzip.compress(b"x" * 2000)))


def test_labels_as_people_spell_them():
    ones = [1, 1.0, True, "TRUE", " yes ", "1.0", "1,0", "1.000000e+00"]
    source = load(labelled(*ones, 0, "False", "no", "", None, float("nan"), "NA"))
    assert labels(source) == [1] * 8 + [0] * 3 + [None] * 4
    assert "'na'" in source.warnings[0]


def test_other_pairs_need_positive():
    rows = labelled("Correct", "wrong ", "correct")
    with pytest.raises(InputError, match="--positive"):
        load(rows)
    with pytest.raises(InputError, match="not among"):
        load(rows, positive="bad")
    wrong, correct = load(rows, positive="WRONG"), load(rows, positive="correct")
    assert (labels(wrong), wrong.label_means) == ([0, 1, 0], "error")
    assert (labels(correct), correct.label_means) == ([1, 0, 1], "true")
    assert any("'wrong' is 1" in note for note in wrong.notes)
    assert load(rows, positive="wrong", label_means="a lie").label_means == "a lie"
    assert labels(load(labelled("EU", "NA"), positive="EU")) == [1, 0]


def test_labels_can_be_left_out():
    rows = labelled("a", "b", "c")
    for source in (load(rows, labels_required=False), load(rows, label="none")):
        assert summary(source)[0] == ("1", "t0", None, {"label": "a"})
    with pytest.raises(InputError, match="3 different"):
        load(rows, labels_required=False, label="label")
    assert labels(load(labelled(1, 0), labels_required=False)) == [1, 0]
    assert summary(load(["new"], labels_required=False)) == [("1", "new", None, None)]


def test_one_column_needs_no_quotes(save):
    source = load(save("a.csv", 'text\nyes, it is\n"no, never"\n'), label="none")
    assert [chain.text for chain in source.chains] == ["yes, it is", "no, never"]


def test_conflicting_duplicates_draw_a_warning():
    rows = [{"text": text, "label": label} for text, label in zip("abab", (1, 0, 0, 0), strict=True)]
    source = load(rows)
    assert len(source.chains) == 4
    assert "1 row(s)" in source.warnings[0] and "row 3 against row 1" in source.warnings[0]


def test_groups_ids_and_formats():
    rows = [
        {"id": "x", "text": "a", "label": 1, "city": 7.0, "format": "prose"},
        {"id": "y", "text": "b", "label": 0, "city": " 7", "format": None},
    ]
    first, second = load(rows, group="City").chains
    assert (first.id, first.group, first.format, first.extra) == ("x", "7", "prose", {"city": 7.0})
    assert (second.group, second.format) == ("7", None)
    assert load(rows).chains[0].group == text_hash("a")
    rows[1].update(id="x", city="")
    assert [(chain.id, chain.extra["id"]) for chain in load(rows).chains] == [("1", "x"), ("2", "x")]
    assert "group" in load(rows, group="city").bad[0].reason


def test_dotted_paths_and_templates():
    rows = [{"item": {"Claim": "c", "votes": [1, 0]}, "a.b": 3, "topic": "{text}"}]
    (chain,) = load(rows, text="item.claim", label="item.votes.0", template="{a.b} {Topic}: {text}").chains
    assert (chain.text, chain.label, chain.fields) == ("c", 1, {"a.b": "3", "Topic": "{text}"})
    (chain,) = load(rows, label="none", template="{item.Claim} is about {topic}").chains
    assert chain.text == "c is about {text}"
    with pytest.raises(InputError, match=r"--template names 'item\.nope'"):
        load(rows, label="none", template="{item.nope}")


def test_chain_file():
    spans = [{"start": 9, "end": 11, "step": 1, "position": "Final", "label": 1, "op": "+"}]
    rows = [
        {"id": "2", "group": "g", "text": "12 + 7 = 20", "spans": spans},
        {"text": "whole", "label": "no"},
        {"id": "2", "text": "again"},
        {"input_ids": [5, 6], "spans": [{"start": 1, "end": 2}]},
    ]
    source = load(rows)
    first, whole, tokens = source.chains
    assert (source.kind, first.group, first.extra) == ("spans", "g", None)
    assert first.spans == [Span(9, 11, 1, 1, "final", None, {"op": "+"})]
    assert (whole.id, whole.spans, whole.label, whole.group) == ("row-2", (), 0, text_hash("whole"))
    assert (tokens.text, tokens.input_ids, tokens.spans) == ("", [5, 6], [Span(1, 2)])
    assert [(row.origin, "already" in row.reason) for row in source.bad] == [("row 3", True)]
    assert load([{"input_ids": [1, 2], "label": 1}]).kind == "statements"


@pytest.mark.parametrize(
    ("span", "reason"),
    [
        ({"start": 0, "end": 4}, "outside the 3"),
        ({"start": -1, "end": 2}, "outside"),
        ({"start": 2, "end": 2}, "empty"),
        ({"start": 0.5, "end": 2}, "whole number"),
        ({"start": True, "end": 2}, "whole number"),
        ({"start": 0}, "missing"),
        ({"start": 0, "end": 1, "step": 0}, "from 1"),
        ({"start": 0, "end": 1, "message": 0}, "no messages"),
        ([0, 1], "not an object"),
    ],
)
def test_bad_spans(span, reason):
    source = load([{"text": "abc", "spans": [span]}])
    assert source.chains == [] and reason in source.bad[0].reason


def test_big_bench_mistake():
    rows = [
        {"input": "Q?", "steps": [" one\n", "two", "three"], "target": "7", "mistake_index": index}
        for index in (1, None, 3)
    ]
    source = load(rows)
    chain = source.chains[0]
    assert (source.kind, source.label_means) == ("steps", "error")
    assert (chain.text, chain.reply_start, chain.label) == ("Q?\n one\n\ntwo\nthree", 3, None)
    assert (chain.group, chain.extra) == (text_hash("Q?"), {"target": "7"})
    assert chain.spans == [
        Span(4, 7, 0, 1, "intermediate"),
        Span(9, 12, 1, 2, "intermediate"),
        Span(13, 18, None, 3, "final"),
    ]
    assert step_labels(source)[1] == [0, 0, 0]
    assert "0 to 2" in source.bad[0].reason


def test_processbench():
    rows = [{"problem": "p", "steps": ["a", "b"], "label": index} for index in (0, -1, 1, None)]
    assert step_labels(load(rows)) == [[1, None], [0, 0], [0, 1], [None, None]]


def test_a_binary_label_beside_steps_is_an_index_only_when_named():
    rows = reasoning(0, 1, column="label")
    with pytest.raises(InputError, match="whole chains"):
        load(rows)
    assert step_labels(load(rows, label="label")) == [[1, None, None], [0, 1, None]]


@pytest.mark.parametrize(
    ("right", "wrong", "options"),
    [
        (0, 1, {}),
        (1, 0, {"label_means": "true"}),
        (1, 0, {"positive": "0"}),
        (True, False, {"positive": "false"}),
        (False, True, {"label_means": "error"}),
        ("correct", "wrong", {"positive": "correct"}),
        ("correct", "wrong", {"positive": "wrong"}),
        ("+", "-", {"positive": "-"}),
    ],
)
def test_one_means_error_for_steps(right, wrong, options):
    source = load(reasoning([right, wrong, wrong], [right] * 3, [right]), **options)
    assert (step_labels(source), source.label_means) == ([[0, 1, None], [0, 0, 0]], "error")
    assert source.bad[0].reason == "it has 3 steps and 1 labels"


@pytest.mark.parametrize(
    ("marks", "options"),
    [
        ([1, 1, 0], {}),
        ([1, 1, 1], {}),
        ([False, True, True], {}),
        ([True, True, False], {"positive": "true"}),
    ],
)
def test_doubtful_step_labels_are_refused(marks, options):
    with pytest.raises(InputError, match="--label-means"):
        load(reasoning(marks), **options)


def test_steps_in_csv_cells_and_in_objects(save):
    text = 'ask,work,bad\nq,"[""a"", ""b""]",1\nq,"[\'a\', \'b\']",\nq,[\'a\' \'b\'],0\n'
    source = load(save("a.csv", text), text="ask", steps="work", label="bad")
    assert step_labels(source) == [[0, 1], [0, 0]]
    assert [row.origin for row in source.bad] == ["a.csv line 4"]
    rows = [{"question": "q", "steps": [{"text": "a", "error": False}, {"text": "b", "error": True}]}]
    assert step_labels(load(rows, steps="steps.text", label="steps.error")) == [[0, 1]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": None},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "It is 5."}]},
        {"messages": [{**CHAT[0], "content": [{"type": "text", "text": "2+"}, "2?"], "name": None}, CHAT[1]]},
    ],
)
def test_chats(row):
    source = load([{**row, "label": 1}])
    (chain,) = source.chains
    assert (source.kind, chain.messages, chain.label) == ("chats", CHAT, 1)
    assert chain.text == "user: 2+2?\nassistant: It is 5."


def test_spans_in_chats():
    chat = [CHAT[0], {**CHAT[1], "name": "bot"}]
    rows = [
        {"messages": chat, "spans": [{"message": m, "start": 6, "end": 7, "label": 1}]} for m in (1, 0, 2)
    ]
    source = load([*rows, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}])
    assert [(chain.messages, chain.spans) for chain in source.chains] == [(chat, [Span(6, 7, 1, message=1)])]
    for words, row in zip(("4 characters of message 0", "0 to 1", "not text"), source.bad, strict=True):
        assert words in row.reason
