"""The `judge` baseline, against a plain pass and against a server whose probabilities are known."""

import math
import shutil

import pytest
from answer_tools import rows_of
from judge_tools import chat_server, completion, failure, plain_p_yes, save_judge, shown
from tiny_models import load, save_model

import analyses
import featurestore
import ingest
from featurestore.errors import FeatureStoreWarning, InputError
from ingest.judges.rubrics import Case, Rubric

pytestmark = [
    pytest.mark.usefixtures("empty_cache"),
    pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning"),
]

QUIZ = [
    {"question": f"Where is {n}?", "answer": "Poland", "output": ("Poland", "Peru")[n % 2]} for n in range(40)
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    ingest.generate(
        QUIZ, name="d", response="output", store=folder / "store", model=save_model(folder / "model")
    )
    return folder / "store"


@pytest.fixture
def store(made, tmp_path):
    return featurestore.open(shutil.copytree(made, tmp_path / "store"))


def scores(store):
    return [row.get("judge_score") for row in rows_of(store.location, "d") if row["position"] == "response"]


def knowing(request):
    right = 0.8 if shown(request)["response"] == "Poland" else 0.3
    word = "Yes" if right > 0.5 else "No"
    return completion(word, [(word, {"Yes": math.log(right), "No": math.log(1 - right)})])


def test_a_local_judge_equals_a_plain_pass_without_the_reference(store, tmp_path):
    folder, rubric = save_judge(tmp_path / "judge"), Rubric(None, "error", asks_if_right=True)
    ingest.baselines("d", store=store, only=["judge"], judge=folder)
    model, tokenizer = load(folder)
    asked = [rubric.messages(Case("response", row["output"], row["question"])) for row in QUIZ[:6]]
    assert scores(store)[:6] == pytest.approx(
        [1 - plain_p_yes(model, tokenizer, turns) for turns in asked], abs=1e-4
    )


def test_a_servers_scores_are_those_of_label_1_and_go_when_its_meaning_changes(store):
    with chat_server(knowing) as server:
        result = ingest.baselines("d", store=store, only=["judge"], judge=server.url)
        assert scores(store) == pytest.approx([0.2, 0.7] * 20) and result.cost == {"judge": 50}
        assert {key for request in server.requests for key in shown(request)} == {"question", "response"}
        ingest.judge("d", store=store, judge=server.url, judge_model="other", rubric="Is it Poland?")
        assert scores(store) == [None] * 40 and "judge" not in store.snapshot().datasets[0].metadata.baselines
        ingest.baselines("d", store=store, only=["judge"], judge=server.url)
        assert "The rubric:\nIs it Poland?" in server.requests[-1]["messages"][0]["content"]
        assert scores(store) == pytest.approx([0.8, 0.3] * 20) and store.verify() == []


def test_scores_turn_with_the_labels_and_go_with_their_question(store):
    with chat_server(knowing) as server:
        ingest.baselines("d", store=store, only=["judge"], judge=server.url)
        labeller = {"store": store, "judge": server.url, "judge_model": "other"}
        ingest.judge("d", label_means="true", **labeller)
        assert scores(store) == pytest.approx([0.8, 0.3] * 20)
        with pytest.warns(FeatureStoreWarning, match="dropped: judge"):
            ingest.judge("d", rubric="Is it a land?", label_means="flagged", **labeller)
        ingest.baselines("d", store=store, only=["judge"], judge=server.url)
        assert ingest.judge("d", **labeller).status == "unchanged"  # it asks the rubric that made the labels
        with pytest.warns(FeatureStoreWarning, match="dropped: judge"):
            ingest.judge("d", rubric="Is it a river?", label_means="flagged", **labeller)
        assert scores(store) == [None] * 40


def test_other_rows_say_which_baselines_they_drop(store):
    with chat_server(knowing) as server:
        ingest.baselines("d", store=store, only=["judge"], judge=server.url)
    with pytest.warns(FeatureStoreWarning, match="`ingest baselines d --only judge`"):
        ingest.generate(QUIZ[:4], name="d", response="output", store=store, replace=True)


def test_failed_requests_alone_are_sent_again(store):
    with chat_server(lambda request: failure(400) if "is 39" in str(request) else knowing(request)) as server:
        options = {"store": store, "only": ["judge"], "judge": server.url}
        ingest.baselines("d", **options)
        assert scores(store)[-2:] == [pytest.approx(0.2), None]
        server.reply, server.requests = knowing, []
        ingest.baselines("d", **options)
        assert scores(store)[-1] == pytest.approx(0.7) and len(server.requests) == 1


@pytest.mark.slow
def test_the_model_that_made_the_labels_is_no_baseline_whichever_came_first(store, one_thread):
    def detectors():
        return analyses.audit(
            store, train="d:response", layers=1, probe="mass-mean", bootstrap=100
        ).to_dict()["detectors"]

    with chat_server(knowing) as server:
        ingest.baselines("d", store=store, only=["judge"], judge=server.url, judge_model="maker/Big")
        assert detectors()["judge"]["auc"] == 1
        ingest.judge("d", store=store, judge=server.url, judge_model="big")
        assert "judge" not in detectors()
        with pytest.raises(InputError, match="cannot be a baseline"):
            ingest.baselines(
                "d", store=store, only=["judge"], judge=server.url, judge_model="big", replace=True
            )
