"""The command that `show` prints makes the same dataset again."""

import hashlib
import shlex
from pathlib import Path

import pytest
from store_tools import command, files, write_lines
from tiny_models import save_model

import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ROWS = [
    {"q": f"{i} + {i} is", "a": str(2 * i), "bad": "no" if i % 2 else "yes", "x": i, "y": 0}
    for i in range(12)
]
TEMPLATE = 'It\'s \\\\neq "$HOME"\n{text}'


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize(
    ("verb", "data", "options"),
    [
        ("run", "cot_chains", {"n": 3, "seed": 4, "layers": [0, 1], "model_name": "my model"}),
        (
            "run",
            "a b.jsonl",
            {"text": "q", "label": "bad", "group": ["x", "y"], "n": 6, "template": TEMPLATE},
        ),
        (
            "generate",
            "a b.jsonl",
            {"question": "q", "answer": "a", "stop": ["\n", "-x"], "max_new_tokens": 2},
        ),
    ],
)
def test_the_command_makes_the_dataset_again(tiny, tmp_path, monkeypatch, verb, data, options):
    monkeypatch.chdir(tmp_path)
    file = write_lines(Path("a b.jsonl"), ROWS)
    name = getattr(ingest, verb)(data, model=tiny, device="cpu", **options).dataset
    shown = featurestore.open().show(name)
    said, sha256 = shown["origin"]["command"], hashlib.sha256(file.read_bytes()).hexdigest()
    assert f"--seed {options.get('seed', 0)}" in said
    assert shown["origin"]["files"] == [{"path": data, "sha256": sha256}] * (data == file.name)
    printed = command("featurestore", "show", name).stdout
    assert said in printed and (sha256 in printed) == (data == file.name)

    command(*shlex.split(said), "--store", "again", "--device", "cpu")
    assert featurestore.open("again").show(name)["fingerprint"] == shown["fingerprint"]
    before = files("store")
    assert "unchanged" in command(*shlex.split(said), "--device", "cpu").stdout
    assert files("store") == before
