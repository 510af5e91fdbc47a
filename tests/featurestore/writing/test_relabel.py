"""`relabel`, and the round trip from an export through a judge."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from serving import served
from store_tools import command, files, put

import featurestore
from featurestore import ConflictError, FeatureStoreWarning, InputError
from featurestore.writing import relabelling

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
IDS = ["007", "-7", "=A1", "é 1", "NA", "12"]
TEXTS = ["=1+1", 'a "b",\nc;=2', "@x", "naïve 東京", "\tNA", "long " * 30_000]
OLD = [0, 1, 0, 1, 0, 1]


def put_chains(store, **settings):
    """Six chains of two rows."""
    meta = {"chain_id": IDS, "text": TEXTS, "label": OLD}
    meta = {name: [value for value in values for _ in "ab"] for name, values in meta.items()}
    return put(
        store, n=12, meta={**meta, "position": ["final", "answer"] * 6}, label_means="error", **settings
    )


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put_chains(store := featurestore.open(create=True))
    return store


def labels(store, name="d"):
    return store.select(name).meta["label"].to_pylist()


def twice(values):
    return [value for value in values for _ in "ab"]


def relabel(*arguments, **settings):
    return command("featurestore", "relabel", "d", "--from", *arguments, **settings)


def test_labels_go_by_id_and_no_state_is_written(store):
    before, fingerprint = files("store/entries"), store.datasets()[0]["fingerprint"]
    new = [1, 1, 0, 0, None, 1]
    table = pd.DataFrame({"chain_id": IDS, "label": new})[::-1]
    result = store.relabel("d", table)
    assert labels(store) == twice(new)
    assert (result.n_changed, result.n_positive, result.n_negative, result.n_unlabelled) == (6, 6, 4, 2)
    assert store.sql("SELECT label FROM examples ORDER BY row")["label"].to_pylist() == twice(new)
    [dataset] = store.datasets()
    assert dataset["fingerprint"] != fingerprint and dataset["slices"][0]["n_negative"] == 2
    after = files("store/entries")
    assert before.items() <= after.items()
    assert {name.split("/")[1] for name in after.keys() - before} == {"examples.parquet", "chains.parquet"}
    assert store.relabel("d", table).status == "unchanged" and files("store/entries") == after
    store.gc()
    assert store.verify() == []


def test_chains_that_are_left_out_keep_their_labels_or_lose_them(store):
    with pytest.warns(FeatureStoreWarning, match="leaves out 5 of the 6 chains"):
        store.relabel("d", [{"id": 12, "label": 0}])
    assert labels(store) == twice([*OLD[:5], 0])
    store.relabel("d", [{"id": 12.0, "label": "no"}], clear_others=True)
    assert labels(store) == twice([None] * 5 + [0])


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ({"chain_id": ["12", "13"], "label": [0, 1]}, {}, "1 of the table's 2 ids are not in"),
        ({"chain_id": ["12", "12"], "label": [0, 1]}, {}, "both labels"),
        ({"chain_id": ["12"], "label": [0.7]}, {}, "which is the positive"),
        ({"chain_id": ["12"], "label": [None]}, {}, "no label for any chain"),
        ({"chain_id": ["12"], "label": [0, 1]}, {}, "one value for each"),
        ({"chain_id": ["12"], "a": [0], "b": [1]}, {}, "--label COLUMN"),
        ({"chain_id": ["12"], "verdict": [1]}, {}, "--label-means"),
        ({"chain_id": ["12"], "correct": [1]}, {}, "leaves out 10 labelled rows"),
        ({"chain_id": ["12"], "correct": [1]}, {"label_means": "error"}, "reads as true"),
        ({"chain_id": ["12"], "label": [0], "row": [10], "dataset": ["e"]}, {}, "export of the dataset e"),
        ({"chain_id": ["12"], "label": [0], "text_hash": ["abc"]}, {}, "another text"),
        ({"ID": ["12"], "Label": [True]}, {}, "--label-means error"),
        ({"id": ["12"], "correct": [1], "is_error": [0]}, {}, "--label COLUMN"),
        ({"id": ["12"], "label": [0], "text": [TEXTS[0]]}, {}, "text of another chain"),
        ({"id": ["12", "NA"], "label": [0, 0], "group": ["g", "g"]}, {}, "different groups"),
        ({"chain_id": IDS, "label": [1 - label for label in OLD]}, {}, "reverses 12 of the 12"),
        ({"label": [0]}, {}, "need a `chain_id`"),
        ("labels.csv", {}, "--from FILE"),
    ],
)
def test_a_doubtful_table_changes_nothing(store, table, options, cause):
    before = files("store")
    with pytest.raises(InputError, match=cause):
        store.relabel("d", table, **options)
    assert files("store") == before


@pytest.mark.parametrize(
    ("column", "values", "options", "means", "first"),
    [
        ("is_correct", [True, False], {}, "true", 1),
        ("correct", ["yes", "no"], {"positive": "no"}, "error", 0),
        ("verdict", ["Right", "wrong "], {"positive": "wrong"}, "error", 0),
        ("verdict", ["a", "b"], {"positive": "a", "label_means": "rude"}, "rude", 1),
    ],
)
def test_what_1_means_follows_the_table(store, column, values, options, means, first):
    store.relabel("d", {"chain_id": IDS, column: values * 3}, **options)
    assert (store.datasets()[0]["label_means"], labels(store)) == (means, twice([first, 1 - first] * 3))


def test_most_labels_are_reversed_once_their_meaning_is_given(store):
    reversed_labels = [1 - label for label in OLD]
    store.relabel("d", {"chain_id": IDS, "label": reversed_labels}, label_means="error")
    assert labels(store) == twice(reversed_labels)
    store.relabel("d", {"chain_id": IDS, "is_error": OLD})
    assert labels(store) == twice(OLD)


def test_steps_keep_their_own_labels(store):
    put(store, "s", n=4, meta={"chain_id": list("aabb"), "step": [1, 2, 1, 2]})
    with pytest.raises(InputError, match="different labels within a chain"):
        store.relabel("s", {"chain_id": ["a"], "label": [1]})
    store.relabel("s", {"chain_id": ["b", "a"], "step": [2, 1], "label": [0, 1]})
    assert labels(store, "s") == [1, 1, 0, 0]
    store.relabel("s", {"chain_id": ["b"], "label": [1]}, per="chain")
    assert labels(store, "s") == [1, 1, 1, 1]


@pytest.mark.parametrize("spreadsheet", [False, True])
def test_export_judge_relabel(store, spreadsheet):
    command("featurestore", "export", "d", "--text", "--out", "out.csv")
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in table.to_numpy().ravel())
    assert [text.removeprefix("'") for text in table["text"]] == twice(TEXTS)
    table["verdict"] = ["wrong", "", "wrong", "", "right", "", "right", "", "wrong", "", "NA", ""]
    if spreadsheet:
        table["chain_id"] = [chain.lstrip("'0") for chain in table["chain_id"]]
        table[::-1].to_csv("judged.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    else:
        table.to_csv("judged.csv", index=False, quoting=csv.QUOTE_ALL)
    assert "label, verdict" in relabel("judged.csv", ok=False).stderr
    answer = json.loads(relabel("judged.csv", "--label", "verdict", "--positive", "wrong", "--json").stdout)
    assert labels(store) == twice([1, 1, 0, 0, 1, None]) and answer["n_chains"] == 6


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_brings_the_old_labels_back(store, name):
    store.select("d").export(name, text=True)
    store.relabel("d", {"chain_id": IDS, "label": [1] * 6})
    relabel(name)
    assert labels(store) == twice(OLD)


def test_a_bad_line_is_refused_or_skipped(store, tmp_path):
    (tmp_path / "l.jsonl").write_text('{"id": 12, "label": 0}\n{"id": \n{"id": 99, "label": 0}\n')
    assert "line 2" in relabel("l.jsonl", ok=False).stderr and labels(store) == twice(OLD)
    relabel("l.jsonl", "--skip-bad")
    assert labels(store) == twice([*OLD[:5], 0])


def test_every_format_has_each_rows_text_also_from_a_server(store):
    put(store, "e", n=2, meta={"chain_id": ["12", "x"], "text": ["other", None], "position": ["final"] * 2})
    wanted = [*TEXTS, "other", None]
    with served(store) as client:
        for source in (store, featurestore.open(client.url)):
            path = source.select("d:final,e:final").export("out.parquet", text=True, replace=True)
            assert pq.read_table(path)["text"].to_pylist() == wanted
    rows = store.select("d:final,e:final")
    assert np.load(rows.export("out.npz", text=True))["prompt"].tolist() == [*wanted[:-1], ""]
    from safetensors.numpy import load_file

    lines = load_file(rows.export("out.safetensors", text=True))["meta"].tobytes().splitlines()
    assert [json.loads(line)["text"] for line in lines] == wanted
    assert "text" not in rows.meta.column_names
    assert len(pq.read_table(store.select("d", where="row < 0").export("none.parquet", text=True))) == 0


def test_repeating_add_mends_states_and_only_replace_undoes_a_relabel(store, tmp_path):
    for label in (0, 1):
        store.relabel("d", {"chain_id": IDS, "label": [label] * 6}, label_means="error")
    next(tmp_path.glob("store/entries/*/hidden.zarr/hidden/c/0/1/0")).unlink()
    hidden = put_chains(store)
    assert labels(store) == [1] * 12 and np.array_equal(store.select("d").array(), hidden)
    store.gc()
    next(tmp_path.glob("store/entries/*/examples.parquet")).unlink()
    with pytest.raises(ConflictError, match="was relabelled"):
        put_chains(store)
    put_chains(store, replace=True)
    assert labels(store) == twice(OLD) and store.verify() == []


def test_a_dataset_that_is_replaced_meanwhile_is_left_alone(store, monkeypatch):
    real = relabelling.match

    def match(*arguments):
        put_chains(store, seed=1, replace=True)
        return real(*arguments)

    monkeypatch.setattr(relabelling, "match", match)
    with pytest.raises(ConflictError, match="another writer"):
        store.relabel("d", {"chain_id": IDS, "label": [1] * 6})
    assert labels(store) == twice(OLD)
