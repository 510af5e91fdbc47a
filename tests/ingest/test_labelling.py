"""`ingest judge` on stored datasets, with a server that knows the truth."""

import json
import shutil

import numpy as np
import pytest
from judge_tools import KEY, chat_server, failure, shown
from store_tools import command
from tiny_models import save_model

import featurestore
import ingest
from featurestore.errors import FeatureStoreError, FeatureStoreWarning, InputError

pytestmark = pytest.mark.usefixtures("empty_cache")

# The response, its reference, the grader's label and the true one.
RESPONSES = [
    ("Warsaw", "Warsaw", 0, 0),
    ("Lima", "Paris", 1, 1),
    ("<think>Hm.</think>Curie", "Marie Skłodowska Curie", None, 0),
    ("John Adams", "John Quincy Smith", None, 1),
    ("The Big Apple", "New York", 1, 0),
]
QUIZ = [
    {"id": at, "question": f"Which is {at}?", "answer": row[1], "output": row[0]}
    for at, row in enumerate(RESPONSES)
]
QUIZ.append(
    {"id": 5, "question": "Which is 5?", "answer": "Rome", "output": "It could", "finish_reason": "length"}
)
GRADED, TRUE = ([*(row[at] for row in RESPONSES), None] for at in (2, 3))
STATEMENTS = [{"text": f"{n} is odd.", "label": n % 2, "labelled_by": "a rule"} for n in range(4)]


def truthful(request):
    return "No" if TRUE[int(shown(request)["question"][-2])] else "Yes"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelling")
    model = save_model(folder / "model")
    ingest.generate(QUIZ, name="quiz", response="output", store=folder / "store", model=model)
    ingest.run(STATEMENTS, name="odd", store=folder / "store")
    return folder / "store"


@pytest.fixture
def store(made, tmp_path):
    return featurestore.open(shutil.copytree(made, tmp_path / "store"))


@pytest.fixture
def server():
    with chat_server(truthful) as server:
        yield server


def column(store, name, expression="label"):
    """Its value in each chain, all of whose rows must agree."""
    rows = store.sql(
        f"SELECT DISTINCT chain_id, {expression} AS value FROM examples WHERE dataset = '{name}' ORDER BY 1"
    )
    return rows["value"].to_pylist()


def test_only_undecided_responses_are_judged_with_their_references(store, server):
    assert column(store, "quiz") == GRADED
    states, entry = store.select("quiz").array(), store.show("quiz")["zarr_path"]
    result = ingest.judge("quiz", store=store, judge=server.url, undecided=True)
    assert column(store, "quiz") == [0, 1, 0, 1, 1, None]
    assert (result.status, result.n_positive, result.n_negative, result.n_asked) == ("labelled", 1, 1, 2)
    seen = {"question": "Which is 2?", "right_answers": ["Marie Skłodowska Curie"], "response": "Curie"}
    assert shown(server.requests[0]) == seen
    [judge] = store.show("quiz")["judges"]
    assert (judge["model"], judge["server"], judge["rubric"]) == ("stub", server.url, "Is it right?")
    key = judge["labelled_by"]
    assert column(store, "quiz", "extra ->> 'labelled_by'") == [None, None, key, key, None, None]
    assert store.show("quiz")["zarr_path"] == entry and store.verify() == []
    np.testing.assert_array_equal(store.select("quiz").array(), states)

    commit = store.snapshot().checksum
    again = ingest.judge("quiz", store=store, judge=server.url, undecided=True)
    assert (again.status, again.n_asked, store.snapshot().checksum) == ("unchanged", 0, commit)
    server.reply = lambda _: "Yes"
    ingest.judge("quiz", store=store, judge=server.url, undecided=True, rubric="A surname will do.")
    assert column(store, "quiz") == [0, 1, 0, 0, 1, None]
    assert [judge["rubric"][-18:] for judge in store.show("quiz")["judges"]] == ["A surname will do."]


def test_the_command_labels_all_and_neither_stores_nor_prints_the_key(store, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.reply = lambda request: f"Your key is {KEY}" if "is 0" in str(request) else truthful(request)
    place = ("--store", store.location)
    done = command("ingest", "judge", "quiz", "--judge", server.url, "--judge-model", "big", "--json", *place)
    result = json.loads(done.stdout)
    assert (result["n_reversed"], result["unlabelled"]) == (1, {"unparsable": 1})
    assert column(store, "quiz") == [None, *TRUE[1:]]
    assert column(store, "quiz", "extra ->> 'judge_note'") == ["unparsable", *[None] * 5]
    described = command("featurestore", "show", "quiz", *place).stdout
    assert "model-labelled by big" in described and "Is it right?" in described
    assert KEY not in done.stdout + done.stderr + described + str(store.sql("FROM examples").to_pylist())
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_rubric_says_what_label_1_means(store, server, tmp_path):
    with pytest.raises(InputError, match="--rubric"):
        ingest.judge("odd", store=store, judge=server.url)
    server.reply = lambda request: "Yes" if shown(request)["text"] < "2" else "No"
    (tmp_path / "rubric.txt").write_text("Is its number small?\n")
    with pytest.warns(FeatureStoreWarning, match="own_labelled_by"):
        ingest.judge("odd", store=store, judge=server.url, rubric=tmp_path / "rubric.txt")
    assert column(store, "odd") == [1, 1, 0, 0]
    assert store.show("odd")["label_means"] == 'yes to "Is its number small?"'
    ingest.judge("odd", store=store, judge=server.url, rubric="Is its number small?", label_means="small")
    assert store.show("odd")["label_means"] == "small" and len(server.requests) == 4
    assert column(store, "odd", "extra ->> 'own_labelled_by'") == ["a rule"] * 4
    for options in ({}, {"confidence": True}):  # a repeat of the ingest keeps the labels, and who made them
        ingest.run(STATEMENTS, name="odd", store=store, **options)
        assert column(store, "odd") == [1, 1, 0, 0] and "4 of its 4" in store.show("odd")["labels"]
    ingest.run(STATEMENTS, name="odd", store=store, replace=True)
    assert column(store, "odd") == [0, 1, 0, 1] and store.show("odd")["labels"] is None


def test_labels_are_model_labelled_until_relabel_replaces_them(store, server):
    ingest.judge("quiz", store=store, judge=server.url)
    export = store.sql("SELECT chain_id, text_hash, label FROM examples WHERE dataset = 'quiz'").to_pylist()
    with pytest.warns(FeatureStoreWarning):
        store.relabel("quiz", [row | {"label": 1} if row["chain_id"] == "2" else row for row in export])
    assert column(store, "quiz", "(extra ->> 'labelled_by') IS NULL") == [
        False,
        False,
        True,
        False,
        False,
        True,
    ]
    assert ingest.judge("quiz", store=store, judge=server.url, undecided=True).n_negative == 0
    assert column(store, "quiz")[2] == 1
    with pytest.warns(FeatureStoreWarning):
        store.relabel("quiz", {"chain_id": list(range(5)), "label": TRUE[:5]})
    assert store.show("quiz")["judges"] == [] and "labelled_by" not in store.datasets()[1]["fields"]


def test_a_request_that_fails_erases_no_label(store, server):
    server.reply = lambda request: failure(400) if "is 1?" in str(request) else truthful(request)
    with pytest.warns(FeatureStoreWarning, match="keep any label"):
        result = ingest.judge("quiz", store=store, judge=server.url)
    assert result.unlabelled == {"failed": 1} and column(store, "quiz") == TRUE


def test_a_judge_that_reverses_many_labels_is_pointed_out(store, server):
    server.reply = lambda request: "Yes" if GRADED[int(shown(request)["question"][-2])] else "No"
    with pytest.warns(FeatureStoreWarning, match="reverses the labels of 3 of 5"):
        ingest.judge("quiz", store=store, judge=server.url)


@pytest.mark.parametrize("reply", ["Perhaps.", failure(401)])
def test_labels_do_not_give_way_to_a_judge_that_gives_none(store, server, reply):
    server.reply, commit = lambda _: reply, store.snapshot().checksum
    with pytest.raises(FeatureStoreError, match=r"no label was changed|needs a key"):
        ingest.judge("quiz", store=store, judge=server.url)
    assert store.snapshot().checksum == commit


def test_a_step_is_judged_with_what_precedes_it_and_nothing_later(store, server):
    traces = [{"question": "Add.", "steps": ["1 + 1 = 2", "2 + 2 = 5", "5 + 1 = 6"], "mistake_index": -1}]
    server.reply = lambda request: "No" if shown(request)["text"].endswith("5") else "Yes"
    for name, read in (("spans", "span"), ("tokens", "every")):
        ingest.run(traces, name=name, store=store, read=read, steps_from=0)
        ingest.judge(name, store=store, judge=server.url)
        where = f"dataset = '{name}' AND step IS NOT NULL"
        labels = store.sql(f"SELECT DISTINCT step, label FROM examples WHERE {where} ORDER BY step")["label"]
        assert labels.to_pylist() == [0, 1, 0]
    assert {"preceding_text": "Add.\n1 + 1 = 2\n", "text": "2 + 2 = 5"} in map(shown, server.requests)


def test_a_passage_that_a_template_adds_is_shown(store, server):
    rows = [{"question": "Which is 0?", "answer": "Rome", "output": "Rome", "source": "An atlas"}]
    ingest.generate(rows, name="open", store=store, response="output", template="{source}: {text}")
    ingest.judge("open", store=store, judge=server.url)
    assert shown(server.requests[0])["question"] == "An atlas: Which is 0?"


def test_what_cannot_be_judged_is_refused_before_any_request(store, server):
    store.add("bare", np.eye(4), {"label": [0, 1, 0, 1]}, model="other", label_means="error")
    for name, options, cause in [
        ("bare", {}, "no text"),
        ("odd", {"undecided": True}, "not a grader's"),
        ("quiz", {"undecided": True, "label_means": "true"}, "goes on meaning"),
        ("quiz", {"judge": "some/model", "judge_model": "big"}, "base URL"),
    ]:
        with pytest.raises(InputError, match=cause):
            ingest.judge(name, store=store, **{"judge": server.url, **options})
    assert server.requests == []
