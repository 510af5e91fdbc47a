"""What holds for every command of both programs: repeated flags, and output in any encoding."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from store_tools import command, files, put
from tiny_models import save_model

import featurestore
from featurestore.cli.common import parameter_groups
from tools import interface

COMMANDS = {path: found for path, found in interface.commands().items() if not interface.is_group(found)}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return featurestore.open(create=True)


@pytest.mark.parametrize("path", COMMANDS)
def test_a_flag_that_takes_one_value_refuses_two(path):
    for option in interface.options(COMMANDS[path]):
        flag = option.opts[0]
        if option.secondary_opts:
            said = command(*path.split(), flag, option.secondary_opts[0], ok=False).stderr
            assert f"{flag} and {option.secondary_opts[0]} are both given" in said
        elif not (option.is_flag or option.multiple):
            assert f"{flag} is given 2 times" in command(*path.split(), flag, 1, f"{flag}=2", ok=False).stderr


def test_help_shows_the_common_few_first():
    said = command("featurestore", "--help").stdout
    assert (
        said.index("Common commands:")
        < said.index("\n  audit")
        < said.index("Maintenance:")
        < said.index("\n  gc")
    )
    for path, found in COMMANDS.items():
        groups = parameter_groups(found.params)
        assert len(groups.get("Common options", ())) <= 12, path
    said = command("featurestore", "auc", "--help").stdout
    assert (
        said.index("Common options:") < said.index("--train ") < said.index("--json") < said.index("--folds")
    )


def test_a_flag_that_takes_a_list_keeps_every_value(store):
    hidden = put(store, n=40)
    command("featurestore", "export", "--out", "x.npz", "--layers", 0, "--layers", "2")
    np.testing.assert_array_equal(np.load("x.npz")["hidden"], hidden[:, [0, 2]])
    swept = command("featurestore", "sweep", "--train", "d", "--layers", "0-1", "--layers", 2, "--json")
    assert [cell["layer"] for cell in json.loads(swept.stdout)["cells"]] == [0, 1, 2]


def test_only_different_values_of_one_flag_are_a_repeat(store):
    assert (
        command("featurestore", "ls", "--store", "store", "--json", "--store=store", "--json").stdout
        == "[]\n"
    )
    put(store, n=4, model="--model")
    assert command("featurestore", "rm", "d", "--model", "--model").stdout.startswith("Removed d")


_IN_TURN = """
import json, sys
from featurestore.cli.root import main as featurestore
from ingest.cli import main as ingest

for sys.argv in json.loads(sys.argv[1]):
    try:
        globals()[sys.argv[0]]()
    except SystemExit as ended:
        assert not ended.code, ended.code
"""
WRITING = [
    "featurestore export --out out/rows.csv",
    "featurestore probe export p --out out/probe.json",
    "featurestore sweep --train Łódź --plot out/sweep.svg",
]
PRINTING = [
    "featurestore ls",
    "featurestore show Łódź",
    "featurestore probe show p",
    "featurestore matrix --train Łódź",
    "ingest run --dataset capitals --n 4 --model model --dry-run",
    *(f"{path} --help" for path in interface.commands()),
]


@pytest.mark.slow
def test_no_command_or_file_depends_on_the_locale(store, tmp_path):
    put(store, "Łódź", n=40, meta={"token": ["東京"] * 40})
    command("featurestore", "probe", "fit", "p", "--train", "Łódź", "--layer", 1)
    save_model("model")
    (tmp_path / "out").mkdir()
    lines = json.dumps([line.split() for line in WRITING + PRINTING])
    ascii_files = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-c", _IN_TURN, lines], capture_output=True, env=os.environ | ascii_files
    )
    assert done.returncode == 0, done.stderr.decode("cp1252")
    assert "\\u0141ód\\u017a" in done.stdout.decode("cp1252")
    written = {name: content.decode("utf-8") for name, content in files("out").items()}
    assert len(written) == 3
    assert all("Łódź" in text or json.dumps("Łódź") in text for text in written.values())
    assert "東京" in written["rows.csv"]
