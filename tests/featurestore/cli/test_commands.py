"""`ls`, `show`, `sql`, `export`, `verify`, `rm`, `gc` and `copy`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from store_tools import command, files, put

import featurestore


@pytest.fixture
def hidden(tmp_path, monkeypatch):
    """The states of dataset `d` in ./store."""
    monkeypatch.chdir(tmp_path)
    meta = {"position": ["final", "answer", "answer"] * 200, "token": ["\x1b[2J"] * 600}
    return put(featurestore.open(create=True), meta=meta, label_means="error")


def answer(*arguments, ok=True):
    return json.loads(command("featurestore", *arguments, "--json", ok=ok).stdout)


def test_ls_and_show(hidden):
    line = command("featurestore", "ls").stdout.splitlines()[1]
    assert line.split() == ["d", "toy", "600", "300", "error", "0-2", "6", "final,", "answer"]
    assert [(item["dataset"], item["n_examples"]) for item in answer("ls")] == [("d", 600)]
    assert [(s["slice"], s["n_examples"]) for s in answer("show", "d")["slices"]] == [
        ("final", 200),
        ("answer", 400),
    ]
    assert "\\x1b[2J" in command("featurestore", "show", "d").stdout


def test_sql(hidden):
    query = "SELECT position, count(*) AS n, avg(label) AS mean FROM examples GROUP BY 1 ORDER BY 1"
    assert answer("sql", query) == [
        {"position": "answer", "n": 400, "mean": 0.5},
        {"position": "final", "n": 200, "mean": 0.5},
    ]
    assert command("featurestore", "sql", query).stdout.splitlines()[2].split() == [
        "final",
        "200",
        "0.500000",
    ]
    assert answer("sql", "SELECT 'nan'::DOUBLE AS a, 2 AS a") == [{"a": None, "a_1": 2}]


def test_export(hidden):
    assert answer("export", "final", "--out", "x.npz", "--layers", 1, "--label", 1)["n_examples"] == 100
    np.testing.assert_array_equal(np.load("x.npz")["hidden"], hidden[3::6, [1]])


def test_verify_lists_all_damage_and_fails(hidden):
    assert answer("verify") == []
    chunks = sorted(Path("store").glob("entries/*/hidden.zarr/hidden/c/*/0/0"))
    for chunk in chunks:
        chunk.unlink()
    found = answer("verify", ok=False)
    assert found == [
        {"owner": "d (toy)", "file": str(c.relative_to("store")), "problem": "missing"} for c in chunks
    ]
    assert len(found) == 3


def test_copy_rm_and_gc(hidden, monkeypatch):
    assert answer("copy", "store", "other") == {"copied": ["d"]}
    assert answer("copy", "store", "other") == {"copied": []}
    command("featurestore", "rm", "d")
    size = sum(map(len, files("store/entries").values()))
    assert sum(item["bytes"] for item in answer("gc", "--dry-run")) == size > 0
    assert "Freed" in command("featurestore", "gc").stdout
    assert (answer("ls"), files("store/entries")) == ([], {})
    monkeypatch.setenv("FEATURESTORE", "other")
    np.testing.assert_array_equal(featurestore.open().select("d").array(), hidden)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "--store", "absent"], "There is no store"),
        (["ls", "--store", "."], "not a feature store"),
        (["show", "e"], "There are: d"),
        (["rm", "e"], "There are: d"),
        (["sql", "DELETE FROM examples"], "read-only"),
        (["sql", "SELECT colour FROM examples"], "colour"),
        (["export", "--out", "x.npz", "--layers", "9"], "layers 0-2"),
        (["export", "--out", "x.pt"], ".safetensors"),
        (["copy", "store", "."], "not a feature store"),
        (["copy", "store", "other", "--dataset", "e"], "There are: d"),
        (["verfy"], "Did you mean 'verify'"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(hidden, arguments, message):
    before = files(".")
    done = command("featurestore", *arguments, ok=False)
    assert message in done.stderr
    assert (done.stdout, files(".")) == ("", before)


_CTRL_C = """
import os, signal, threading, featurestore
store = featurestore.open()
store.sql("SELECT 1")
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    store.sql("SELECT sum(hash(range)) FROM range(1000000000000)")
except KeyboardInterrupt:
    print(store.sql("SELECT count(*) FROM examples")[0][0])
"""


@pytest.mark.slow
def test_ctrl_c_in_a_query_is_a_keyboard_interrupt(hidden):
    done = subprocess.run([sys.executable, "-c", _CTRL_C], capture_output=True, text=True, timeout=120)
    assert done.stdout == "600\n", done.stderr


_LIGHT = """
import sys, typer
from featurestore.cli.root import app
from ingest.cli.root import app as ingest_app

def every_help(command, path, root):
    assert not root.main([*path, "--help"], standalone_mode=False)
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        every_help(command.get_command(None, name), [*path, name], root)

for root in map(typer.main.get_command, (app, ingest_app)):
    every_help(root, [], root)
app(["ls"], standalone_mode=False)
app(["sql", "SELECT count(*) + 1 FROM examples"], standalone_mode=False)
print(sorted({"torch", "transformers", "sklearn"} & set(sys.modules)))
"""


def test_ls_sql_and_every_help_import_no_torch_or_sklearn(hidden):
    done = subprocess.run([sys.executable, "-c", _LIGHT], capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["601", "[]"], done.stderr
    assert "--batch-tokens" in done.stdout
