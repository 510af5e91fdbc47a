"""The options that a refusal suggests, pasted into the command that was refused, read the file rightly."""

import json
import re
import shlex

import pytest
from source_tools import jsonl, saver
from store_tools import command, put
from tiny_models import save_model

import featurestore


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def as_hinted(*words):
    """Run a command that is refused, and then again with the first reading that it suggests."""
    refusal = command(*words, ok=False).stderr
    flags = re.findall(r"[Pp]ass (--.*)\.$", refusal, re.MULTILINE)[-1].split(", or ")[0]
    return command(*words, *shlex.split(flags))


@pytest.mark.parametrize(
    ("verb", "name", "content", "shown"),
    [
        ("run", "a.csv", "Oslo is in Peru.,0\nLima is in Peru.,1\n", "Oslo is in Peru."),
        (
            "run",
            "a.csv",
            "Evidence,Body,Verdict\nAda is 9.,She is ten.,wrong\nBo is 4.,He is four.,right\n",
            "Ada is 9.\nShe is ten.",
        ),
        (
            "generate",
            "a.csv",
            "Red?,Mars,Venus,Io,A\nGas?,Oak,Neon,Tin,B\n",
            "Red?\nA. Mars\nB. Venus\nC. Io",
        ),
        ("generate", "a.csv", "How old is Ada?,9\nHow old is Bo?,4\n", "How old is Ada?"),
        (
            "generate",
            "a.jsonl",
            jsonl([{"question": "Who?", "evidence": "Bo did.", "choices": ["Ada", "Bo", "Cy"], "answer": 2}]),
            "Bo did.\n\nWho?\nA. Ada\nB. Bo\nC. Cy",
        ),
    ],
)
def test_the_model_sees_the_first_row_whole(model, tmp_path, verb, name, content, shown):
    where = ["--dataset", saver(tmp_path)(name, content), "--model", model, "--store", tmp_path / "store"]
    result = as_hinted("ingest", verb, *where, "--dry-run", "--show-prompt", "first", "--json")
    assert json.dumps(shown)[1:-1] in re.sub(
        r"\\u27e[67]", "", json.dumps(json.loads(result.stdout)["prompts"])
    )


def test_a_file_of_labels_without_a_header(tmp_path):
    store = featurestore.open(tmp_path / "store", create=True)
    put(store, n=3, meta={"chain_id": ["a", "b", "c"], "label": [0, 0, 0]})
    labels = saver(tmp_path)("labels.csv", "a,1\nb,0\nc,1\n")
    as_hinted("featurestore", "relabel", "d", "--from", labels, "--store", tmp_path / "store")
    assert store.select("d").meta["label"].to_pylist() == [1, 0, 1]
