"""Every question is recorded, the record is true, and recording never fails a question."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from store_tools import command, files
from support import add, planted_store

import analyses
import featurestore
from featurestore.storage.objects import Folder

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUICK = {"bootstrap": 50, "folds": 2}


@pytest.fixture
def store(tmp_path):
    return planted_store(tmp_path / "store", n_chains=30, width=6)


def replace_facts(store):
    rows = store.select("facts")
    labels = 1 - rows.meta["label"].to_numpy()
    add(store, "facts", rows.array(), settings={"replace": True}, label=labels)


def column(store, name, **filters):
    return store.history(**filters)[name].to_pylist()


def test_a_question_is_recorded_with_what_it_read(store):
    assert store.history().column_names[:5] == ["id", "time", "operation", "query", "headline"]
    before = files(Path(store.location) / "commits")
    result = analyses.auc(store, layer=2, train="final", test="facts", **QUICK)
    [row] = store.history().to_pylist()
    assert (row["operation"], json.loads(row["query"])) == ("auc", result.query)
    assert json.loads(row["options"]) == {"layer": 2, "train": "final", "test": "facts", **QUICK}
    assert row["headline"] == f"AUC {result.auc:.3f} ({result.ci_low:.3f} to {result.ci_high:.3f})"
    past = store.answer(row["id"][:6])
    assert [d["fingerprint"] for d in past["datasets"]] == [d["fingerprint"] for d in store.datasets()]
    assert result.to_dict().items() <= past["result"].items()
    assert {"featurestore", "numpy", "scikit-learn"} <= set(past["result"]["versions"])
    assert past["result"]["summaries"]["scores"]["score"]["mean"] == result.scores["score"].to_numpy().mean()
    [file] = Path(store.location, "results").iterdir()
    assert json.loads(file.read_text())["result"] == past["result"]
    assert files(Path(store.location) / "commits") == before


def test_filters_and_changed_data(store):
    analyses.auc(store, layer=2, train="final", **QUICK)
    analyses.sweep(store, train="final", test="facts", layers="2-3", **QUICK)
    analyses.fit_probe(store, "p", train="intermediate", layer=2, **QUICK)
    analyses.apply_probe(store, "p", test="answer")
    assert column(store, "operation") == ["apply", "auc", "sweep", "auc"]
    assert not any(column(store, "changed"))
    for filters, operations in [
        ({"operation": "auc"}, ["auc", "auc"]),
        ({"dataset": "facts"}, ["sweep"]),
        ({"test": "answer"}, ["apply"]),
        ({"test": "chains:final"}, ["auc"]),
        ({"test": "chains"}, ["apply", "auc", "auc"]),
        ({"model": "toy", "limit": 2, "offset": 1}, ["auc", "sweep"]),
        ({"model": "other"}, []),
        ({"since": column(store, "time")[-1][:10], "limit": 1}, ["apply"]),
        ({"since": "2999-01-01"}, []),
        ({"offset": 10**30, "limit": 10**30}, []),
    ]:
        assert column(store, "operation", **filters) == operations, filters
    replace_facts(store)
    assert column(store, "changes", changed=True) == [["Dataset 'facts' of toy has changed."]]
    analyses.fit_probe(store, "p", train="final", layer=2, replace=True, **QUICK)
    store.remove("facts")
    assert column(store, "changes", changed=True) == [
        ["Probe 'p' has changed."],
        ["Dataset 'facts' of toy is not in the store."],
    ]


def test_different_questions_of_a_test_slice_are_counted(store):
    for options in [
        {"layer": 2, "train": "final"},
        {"layer": 2, "train": "final", "model": "toy", "scores": True},  # the same question
        {"layer": 3, "train": "facts", "test": "chains:final"},
        {"layer": 3, "train": "final", "test": "answer"},
        {"layer": 3, "train": "facts"},
        {"layer": 2, "train": "facts:last"},
    ]:
        analyses.auc(store, **options, **QUICK)
    assert column(store, "n_on_test")[::-1] == [2, 2, 2, 1, 2, 2]
    listed = command("featurestore", "history", "--store", store.location, "--test", "final").stdout
    assert "2 different queries have been tested on chains:final" in listed


def test_the_command_prints_a_query_that_can_be_run_again(store):
    where = "chain_id <> 'a b' -- \x1b[31m"
    first = analyses.auc(store, layer=2, train="final", train_where=where, balanced=False, **QUICK)
    [row] = json.loads(command("featurestore", "history", "--json", "--store", store.location).stdout)
    assert row["query"] == first.query
    shown = command("featurestore", "history", row["id"], "--store", store.location).stdout
    assert "--no-balanced" in shown and "--layer 2" in shown and "\x1b" not in shown
    for words, cause in [(["zzzz"], "nor an id"), (["0" * 12], "no result"), (["--since", "May"], "since")]:
        assert cause in command("featurestore", "history", *words, "--store", store.location, ok=False).stderr


def test_it_can_be_turned_off(store, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_HISTORY", "off")
    before = files(store.location)
    analyses.auc(store, layer=2, train="final", **QUICK)
    assert files(store.location) == before


@pytest.mark.parametrize(("code", "is_told"), [(errno.ENOSPC, True), (errno.EROFS, False)])
def test_a_store_that_cannot_be_written_answers(store, monkeypatch, capsys, code, is_told):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Folder, "create", refuse)
    monkeypatch.setattr(os, "access", lambda *_: is_told)
    for _ in range(2):
        assert analyses.auc(store, layer=2, train="facts", **QUICK).auc > 0.9
    assert capsys.readouterr().err.count("not in the store's history") == is_told


def test_questions_side_by_side_are_all_recorded(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: analyses.auc(store, layer=2, train="facts", **QUICK), range(8)))
    assert len(set(column(store, "id"))) == 8


def test_a_damaged_answer_is_never_shown(store):
    for layer in (2, 3):
        analyses.auc(store, layer=layer, train="facts", **QUICK)
    whole, spoilt = column(store, "id")
    [file] = Path(store.location, "results").glob(f"*{spoilt}.json")
    file.write_text(file.read_text().replace('"n_test":150', '"n_test":151'))
    with pytest.raises(featurestore.DamageError, match="checksum"):
        store.answer(spoilt)
    with pytest.warns(featurestore.FeatureStoreWarning, match="1 damaged"):
        assert column(featurestore.open(store.location), "id") == [whole]
