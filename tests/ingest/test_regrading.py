"""Grading again what release 0.2.0 generated. That release wrote the fixture's store: never write it again.

The model, a tiny Llama that was `fixture/twelve` on a faked hub, replies "The answer is 12." to anything. The sums'
references are worked solutions, so that release labelled every response wrong.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from answer_tools import rows_of
from store_tools import command

import featurestore

FIXTURE, COMMIT = Path(__file__).parents[1] / "fixtures/generated-0.2.0", "5" * 40
ONLY_THE_THIRD = [1, 1, 0, 1, 1, 1]  # 5 + 7


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "work"))
    repository = tmp_path / "hub/models--fixture--twelve"
    shutil.copytree("model", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FEATURESTORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ingest.models.loading.load_model", lambda *_: pytest.fail("weights were loaded"))
    return featurestore.open("store")


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("plain", ONLY_THE_THIRD),
        ("few_shot", ONLY_THE_THIRD),
        ("sampled", np.repeat(ONLY_THE_THIRD, 2).tolist()),
        ("served", [1, 0, 1, 0, 1, 0]),
    ],
)
def test_the_printed_command_with_replace_grades_again_and_loads_no_weights(store, name, labels):
    before, states = rows_of("store", name), store.select(name).array()
    assert {row["label"] for row in before} == {1}
    words = shlex.split(re.sub(r"--grade \S+", "", store.show(name)["origin"]["command"]))
    assert "--replace" in command(*words, ok=False).stderr
    assert "Grader: math" in command(*words, "--replace").stderr
    after = rows_of("store", name)
    assert [row["label"] for row in after if row["position"] == "response"] == labels
    for kept in ("tokens_hash", "token_index", "response_text", "logprob"):
        assert [row[kept] for row in after] == [row[kept] for row in before]
    np.testing.assert_array_equal(store.select(name).array(), states)
    assert "Nothing to do" in command(*words).stderr
    assert store.verify() == []


def test_the_model_need_not_be_named(store):
    command("ingest", "generate", "--dataset", "sums.jsonl", "--name", "plain", "--layers", 2, "--replace")
    assert store.select("plain:response").meta["label"].to_pylist() == ONLY_THE_THIRD
