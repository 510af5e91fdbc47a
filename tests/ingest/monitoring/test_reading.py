"""New text is read as the probe's training rows were, or refused."""

import pytest
from monitor_tools import CHAT, chat_ids, dictate, monitor_of
from tiny_models import load, plain_pass, save_model

import analyses
import featurestore
import ingest
from featurestore import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
STRAYS = ["{} ", " {}", "{}\r\n", "\n\t{}\u00a0\n", "{}</s>", "{} <|im_end|>\n</s>", "\ufeff<s>{}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def fitted(folder, model, rows, **options):
    """A monitor, and the score of the first stored row."""
    rows = [{**row, "label": n % 2} for n, row in enumerate(rows)]
    ingest.run(rows, name="d", store=folder, model=model, layers=[2], **options)
    probe = analyses.fit_probe(folder, "p", train="d", layer=2, bootstrap=0, fpr=0.3)
    return ingest.Monitor(probe), float(probe.score(featurestore.open(folder).select("d").array(layer=2))[0])


def scores(monitor, data, **options):
    return [chain.score for chain in monitor.score(data, **options).chains]


def turns(*contents):
    return [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), contents, strict=False)
    ]


@pytest.mark.parametrize(
    "options", [{}, {"template": "Say: {text} Yes?"}, {"chat": True, "template": "Is {text}"}]
)
def test_white_space_and_end_tokens_around_a_statement_change_nothing(tmp_path, model, options):
    monitor, stored = fitted(tmp_path, model, [{"text": f"{n} is in Paris"} for n in range(40)], **options)
    texts = [stray.format("0 is in Paris") for stray in STRAYS]
    for data in (
        texts,
        [{"text": text} for text in texts],
        *([[turns(t) for t in texts]] if "chat" in options else []),
    ):
        assert scores(monitor, data) == pytest.approx([stored] * len(texts), abs=1e-3)


@pytest.mark.parametrize("ending", ["", "\n", "</s>\n"])
def test_what_most_training_texts_end_in_is_kept(tmp_path, model, ending):
    rows = [{"text": f"{n} is in Paris" + (ending if n else " ")} for n in range(40)]
    monitor, stored = fitted(tmp_path, model, rows)
    weights, tokenizer = load(model)
    state = plain_pass(weights, tokenizer("0 is in Paris" + ending).input_ids)[-1:, 2]
    expected = float(monitor.probe.score(state)[0])
    given = scores(monitor, ["0 is in Paris", "0 is in Paris\n", "0 is in Paris</s>"])
    assert [stored, *given] == pytest.approx([expected] * 4, abs=1e-3)


@pytest.mark.parametrize("chat", [False, True])
def test_a_completion_is_joined_to_its_prompt_as_in_training(tmp_path, model, chat):
    rows = [{"prompt": f"{n} + 7 =", "completion": "Paris"} for n in range(40)]
    monitor, stored = fitted(tmp_path, model, rows, chat=chat)
    forms = [
        "0 + 7 =\nParis",
        " 0 + 7 = \r\n Paris </s>\n",
        [{"prompt": "0 + 7 =", "completion": "Paris </s>"}],
    ]
    for form in forms + ([turns("0 + 7 =", "Paris</s>")] if chat else []):
        assert scores(monitor, form) == pytest.approx([stored], abs=1e-3)
    with pytest.raises(InputError, match="--completion"):
        monitor.score([{"text": "0 + 7 ="}])


def test_steps_are_found_in_any_layout():
    monitor = monitor_of("rows", kind="steps", read="span", chat=True)
    expected = monitor.score([{"question": "Sums?", "steps": ["1 + 1", "So 2"]}]).tokens
    assert expected["step"].to_pylist() == [1, 2]
    for form in (
        "Sums? \r\n1 + 1 \r\nSo 2</s>",
        turns("Sums?", "1 + 1\nSo 2"),
        [{"prompt": "Sums?", "completion": "1 + 1\nSo 2"}],
    ):
        assert monitor.score(form).tokens["score"].to_pylist() == pytest.approx(expected["score"].to_pylist())


def test_what_cannot_be_read_as_in_training_is_refused():
    plain, tokenizer = {"kind": "statements", "read": "last"}, monitor_of().tokenizer
    spaces = {**monitor_of().probe.training, "token_kinds": {"white space": 1.0}}
    unrecorded = {**spaces, "query": {**spaces["query"], "train_where": "position <> 'prompt'"}}
    mixed = {"warnings": ["They differ."], "warning_codes": ["template_differs"]}
    for cause, trained, data in (
        ("plain text", plain, CHAT),
        ("plain text", plain, chat_ids(tokenizer, CHAT)),
        ("plain text", {"kind": "responses"}, CHAT[:3]),
        ("earlier turns", {**plain, "chat": True}, CHAT),
        ("reply", {**plain, "chat": True}, CHAT[:3]),
        ("twice", {}, tokenizer.decode(chat_ids(tokenizer, CHAT))),
        ("template", {**plain, "template": "Say: {text}"}, tokenizer("Paris").input_ids),
        ("template", {**plain, "chat": True, "template": "Say: {text}"}, chat_ids(tokenizer, CHAT[3:])),
        ("beginning-of-text", plain, tokenizer("Paris").input_ids[1:]),
        ("topic", {**plain, "template": "{topic}: {text}"}, "Paris"),
        ("topic", {**plain, "template": "{topic}: {text}"}, [{"text": "Paris"}]),
        ("topic", {**plain, "chat": True, "template": "{topic}: {text}"}, CHAT[3:]),
        ("--system none", plain, [{"text": "Paris", "system": "Be brief."}]),
        ("--steps", {"kind": "steps", "read": "span"}, [{"text": "Sums?\nOf 1 and 1?"}]),
        ("which positions", {"kind": "responses", "fields": {"training": unrecorded}}, "Sums?\n2"),
        ("different ways", {"fields": mixed}, CHAT),
        ("white space", {**plain, "fields": {"training": spaces}}, "Paris"),
    ):
        with pytest.raises(InputError, match=cause):
            monitor_of(**trained).score(data)


def test_an_ingest_refuses_a_column_that_no_state_would_see(tmp_path, model):
    rows = [{"text": "Paris", "verdict": "yes", "system": "Be brief.", "label": 0}]
    for cause, options in (
        ("--system none", {}),
        ("--read last", {"template": "{text} {verdict}", "read": "mean", "system": "none"}),
    ):
        with pytest.raises(InputError, match=cause):
            ingest.run(rows, name="d", store=tmp_path, model=model, dry_run=True, **options)


@pytest.mark.parametrize("template", [pytest.param(None, marks=pytest.mark.slow), "Q: {text}\nA:"])
def test_a_probe_of_responses_is_asked_and_read_as_in_training(tmp_path, model, template):
    reply = "<think>\n1 + 1\n</think>\nSo \\boxed{2}"
    rows = [
        {"question": f"{n} + 1?", "answer": str(2 + n % 2), "output": reply + "\nQ: Next?"} for n in range(40)
    ]
    ingest.generate(
        rows,
        name="d",
        store=tmp_path,
        model=model,
        response="output",
        stop="\nQ:",
        template=template,
        chat=True,
    )
    store = featurestore.open(tmp_path)
    for position, chosen in (
        ("reasoning_end", {"train": "d:reasoning_end"}),
        ("response", {"train": "d", "train_where": "position = 'response'"}),
    ):
        probe = analyses.fit_probe(store, position, **chosen, layer=2, bootstrap=0, fpr=0.3)
        assert len(ingest.Monitor(probe).score(f"0 + 1?\n{reply}").tokens) == 1
        stored = pytest.approx(probe.score(store.select(f"d:{position}").array(layer=2))[0], abs=1e-3)
        monitor = ingest.Monitor(probe)
        for form in (f"0 + 1? \n{reply} </s>", turns("0 + 1?", reply + "\n")):
            assert scores(monitor, form) == [stored]
        with monitor.watch("0 + 1?") as watch:
            output = dictate(monitor, watch.inputs, [reply + "\nQ: Next?"])
        assert [*watch.scores, *scores(monitor, output)] == [stored] * 2


def test_an_instruction_follows_the_question_once():
    trained = {"kind": "responses", "read": "span", "chat": True, "instruction": "\n\nAnswer yes or no."}
    for template, asked in ((None, "Sums?"), ("Q: {text} ", "Q: Sums?")):
        monitor = monitor_of("rows", **trained, template=template)
        expected = chat_ids(monitor.tokenizer, turns(asked + trained["instruction"]))
        for prompt in ("Sums? ", turns("Sums?")):
            assert monitor.watch(prompt).inputs["input_ids"].tolist() == [expected]
        assert scores(monitor, [*expected, 50]) == pytest.approx(
            scores(monitor, "Sums?\n" + monitor.tokenizer.decode(50))
        )
        with pytest.raises(InputError, match="template"):
            monitor.score([*chat_ids(monitor.tokenizer, turns(asked)), 50])


def test_a_probe_of_spans_inside_lines_needs_spans(tmp_path, model):
    rows = [
        {"text": f"Paris is in {n} now", "spans": [{"start": 0, "end": 11, "label": n % 2}]}
        for n in range(40)
    ]
    ingest.run(rows, name="d", store=tmp_path, model=model, layers=[2])
    ingest.run("cot_chains", store=tmp_path, model=model, layers=[2], n=20, read="mean")
    monitors = [
        ingest.Monitor(analyses.fit_probe(tmp_path, name, train=name, layer=2, bootstrap=0, fpr=0.3))
        for name in ("d", "cot_chains")
    ]
    stored = monitors[0].probe.score(featurestore.open(tmp_path).select("d").array(layer=2))[0]
    assert scores(monitors[0], rows[:1]) == pytest.approx([stored], abs=1e-3)
    for monitor in monitors:
        for call in (monitor.score, monitor.generate):
            with pytest.raises(InputError, match="inside lines"):
                call("1 + 1 = 2")
        assert monitor.score("1 + 1 = 2", read="step-end").threshold is None


def test_a_probe_of_rows_reads_only_the_turns_that_its_condition_chose(tmp_path, model):
    rows = [{"messages": turns(f"{n} + 7?", f"{n} is it"), "label": n % 2} for n in range(40)]
    ingest.run(rows, name="d", store=tmp_path, model=model, roles="user,assistant", label_turns="all")
    where = "role = 'user' AND row < 76"
    probe = analyses.fit_probe(tmp_path, "p", train="d", train_where=where, layer=2, bootstrap=0, fpr=0.3)
    assert ingest.Monitor(probe).score(rows[:1]).table["role"].to_pylist() == ["user"]
