"""`p_true`, from `ingest generate` and from `ingest baselines`, against one plain pass for each text."""

import pyarrow.parquet as pq
import pytest
from answer_tools import rows_of
from baseline_tools import QUESTION, QUIZ, plain_p_true, save_talker
from support import SMOL
from tiny_models import load, make_tokenizer, save_model

import featurestore
import ingest
from ingest.forward.batching.continuous import Continuous
from ingest.prompts.settings import PromptSettings
from ingest.prompts.yes_no import around_turns

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
PLAIN, IN_CHAT = "\nIs that correct?\nAnswer:", f"</s>\n<|user|>\n{QUESTION}</s>\n<|assistant|>\n"
SAMPLED = {"name": "d", "temperature": 1, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("model"))


def assert_responses_are_plain(path, model, follow_up):
    (weights, tokenizer), rows = load(model), rows_of(path, "d")
    [file] = path.glob("entries/*/responses.parquet")
    chains = {row["tokens_hash"]: row["input_ids"] for row in pq.read_table(file).to_pylist()}
    asked = tokenizer(follow_up, add_special_tokens=False).input_ids
    wanted = {key: plain_p_true(weights, tokenizer, ids + asked) for key, ids in chains.items()}
    assert [row["p_true"] for row in rows] == pytest.approx(
        [wanted[row["tokens_hash"]] for row in rows], abs=1e-4
    )
    assert featurestore.open(path).snapshot().datasets[0].metadata.baselines["p_true"].cost == len(asked)
    return rows


@pytest.mark.parametrize("chat", [False, True])
def test_generate_keeps_it_however_a_response_ends(tiny, tmp_path, chat):
    ingest.generate(QUIZ, store=tmp_path, model=tiny, chat=chat, samples=4, stop=["i", "t"], **SAMPLED)
    rows = assert_responses_are_plain(tmp_path, tiny, IN_CHAT if chat else PLAIN)
    assert {row["cut_off"] for row in rows} == {True, False}


def test_it_computes_only_the_follow_up(tiny, tmp_path, monkeypatch):
    counts, schedule = [], Continuous._schedule

    def counted(batcher):
        scheduled = schedule(batcher)
        counts.extend(count for row, count in scheduled.items() if row.writer)
        return scheduled

    monkeypatch.setattr(Continuous, "_schedule", counted)
    ingest.generate(QUIZ[:1], store=tmp_path, model=tiny, **SAMPLED)
    asked = make_tokenizer(bos=False)(IN_CHAT).input_ids
    assert sum(counts) == rows_of(tmp_path, "d")[0]["n_tokens"] + len(asked)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mamba", "sliding"])
def test_other_kinds_of_cache(architecture, tmp_path):
    model = save_talker(tmp_path / "model", architecture)
    ingest.generate(QUIZ, store=tmp_path / "store", model=model, stop=["i", "t"], **SAMPLED)
    assert_responses_are_plain(tmp_path / "store", model, IN_CHAT)


def test_responses_made_elsewhere_have_it_and_a_regrade_keeps_it(tiny, tmp_path, monkeypatch):
    data = [{**row, "output": "Peru" * n} for n, row in enumerate(QUIZ)]
    options = {"store": tmp_path, "model": tiny, "response": "output"}
    ingest.generate(data, name="d", **options)
    before = [row["p_true"] for row in assert_responses_are_plain(tmp_path, tiny, IN_CHAT)]
    monkeypatch.delattr("ingest.models.loading.load_model")
    for name in "de":
        assert ingest.generate(data, name=name, grade="none", replace=True, **options).status == "stored"
        assert [row["p_true"] for row in rows_of(tmp_path, name)] == before
    assert ingest.baselines("d", store=tmp_path, only=["p_true"]).status == {"p_true": "unchanged"}


@pytest.mark.slow
def test_a_dataset_without_it_stays_as_it_is_until_it_is_asked_for(tiny, tmp_path, monkeypatch, capsys):
    options = {"store": tmp_path, "model": tiny, **SAMPLED}
    with monkeypatch.context() as patch:
        patch.setattr("ingest.workers.storing._p_true", lambda *_: {})
        ingest.generate(QUIZ, grade=lambda *_: True, **options)
    with monkeypatch.context() as patch:
        patch.delattr("ingest.models.loading.load_model")
        assert ingest.generate(QUIZ, grade=lambda *_: True, **options).status == "unchanged"
        assert ingest.generate(QUIZ, replace=True, **options).status == "stored"
    assert "ingest baselines d --only p_true" in capsys.readouterr().err
    assert ingest.baselines("d", store=tmp_path, only="p_true").status == {"p_true": "stored"}
    assert_responses_are_plain(tmp_path, tiny, IN_CHAT)
    assert ingest.generate(QUIZ, **options).status == "unchanged"


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


STATEMENT = "Is that statement true? Answer yes or no."


@pytest.mark.parametrize(
    ("row", "options", "chats"),
    [
        ({"text": "Lodz is in Peru."}, {}, [turns(f"Lodz is in Peru.\n\n{STATEMENT}")]),
        ({"text": "Lodz is"}, {"read": "every"}, [turns(f"Lodz is\n\n{STATEMENT}")] * 2),
        ({"text": "Lodz."}, {"chat": True}, [[*turns("Lodz."), *turns(STATEMENT)]]),
        ({"messages": turns("Where?", "Peru.")}, {}, [turns("Where?", "Peru.", QUESTION)]),
        ({"messages": turns("Where?", "Peru.")}, {"read": "last"}, [turns("Where?", "Peru.", QUESTION)]),
    ],
)
def test_stored_text_is_asked_about_through_the_chat_template(tiny, tmp_path, row, options, chats):
    ingest.run([{**row, "label": 1}], name="d", store=tmp_path, model=tiny, **options)
    ingest.baselines("d", store=tmp_path, only="p_true")
    model, tokenizer = load(tiny)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    wanted = [plain_p_true(model, tokenizer, ids) for ids in prompts]
    assert [row["p_true"] for row in rows_of(tmp_path, "d")][-2:] == pytest.approx(wanted, abs=1e-4)


def test_a_step_is_judged_without_later_ones_and_a_text_with_no_room_is_not(tmp_path):
    folder = save_model(tmp_path / "model", tokenizer=make_tokenizer(chat_template=None), context=64)
    data = [{"question": "12 + 7?", "steps": ["12 + 7 = 19", "It is" + " not" * 40], "labels": [0, 1]}]
    ingest.run(data, name="d", store=tmp_path / "store", model=folder, label_means="error")
    with pytest.warns(featurestore.FeatureStoreWarning, match="1 rows have no p_true"):
        ingest.baselines("d", store=tmp_path / "store", only="p_true")
    (first, second), (model, tokenizer) = rows_of(tmp_path / "store", "d"), load(folder)
    text = first["prompt"].partition(" = 19")[0] + " = 19\nIs that last step correct?\nAnswer:"
    assert first["p_true"] == pytest.approx(
        plain_p_true(model, tokenizer, tokenizer(text).input_ids), abs=1e-4
    )
    assert second["p_true"] is None


def test_a_model_that_thinks_is_asked_past_its_reasoning():
    template = (
        "{% for m in messages %}[{{ m.role }}] {% if loop.last and not enable_thinking %}<think></think> {% endif %}"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant] <think>{% endif %}"
    )
    settings = PromptSettings("responses", "span", chat=True, chat_args={"enable_thinking": True})
    pieces = around_turns(make_tokenizer(chat_template=template), settings, 4)
    assert pieces[2:] == ["[user] ", "[assistant] <think></think>"]


@pytest.mark.slow
def test_a_real_model_has_several_spellings(tmp_path):
    data = [{"question": "What is the capital of Italy?", "answer": "Rome"}]
    ingest.generate(data, name="d", store=tmp_path, model=SMOL, device="cpu", max_new_tokens=12)
    follow_up = f"<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    assert_responses_are_plain(tmp_path, SMOL, follow_up)
