"""`score` reads new text as its probe was trained, and says what it has read."""

import io
import json
import re
import sys

import pytest
from chain_formulas import plain_score
from monitor_tools import CHAT, LAYER, chat_ids, monitor_of, passages
from serving import served
from store_tools import command
from tiny_models import plain_pass, save_model

import analyses
import featurestore
import ingest
from featurestore import InputError
from ingest.cli.monitors import _show_live

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ROWS = [
    {"messages": [*CHAT[:3], {"role": "user", "content": f"Is {n} + 7 = {n + 7 + n % 2}?"}], "label": n % 2}
    for n in range(20)
]


def by_chain(table):
    return {row["chain_id"]: row["score"] for row in table.to_pylist()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversations")
    model = save_model(folder / "model")
    ingest.run(ROWS, name="d", store=folder / "store", model=model, read="every", roles="user,assistant")
    analyses.fit_probe(folder / "store", "p", train="d", layer=LAYER, pool="mean", bootstrap=0)
    return featurestore.open(folder / "store")


@pytest.mark.parametrize(
    "options",
    [
        {"pool": "max", "train_where": "role = 'user'"},
        pytest.param({"aggregate": "mean", "train_where": "from_end <= 4"}, marks=pytest.mark.slow),
        pytest.param({"probe": "attention"}, marks=pytest.mark.slow),
    ],
)
def test_scores_equal_those_of_the_stored_conversations(store, options):
    probe = analyses.fit_probe(store, "own", train="d", layer=LAYER, replace=True, bootstrap=0, **options)
    expected = analyses.apply_probe(store, "own", test="d").scores
    monitor = ingest.Monitor(probe)
    for data in (ROWS, [chat_ids(monitor.tokenizer, row["messages"]) for row in ROWS]):
        assert by_chain(monitor.score(data).table) == pytest.approx(by_chain(expected), abs=1e-3)


@pytest.mark.slow
def test_a_probe_of_token_ids_reads_each_one_that_it_is_given(store, tmp_path):
    rows = [{"input_ids": [0, 40 + n, 60 + n % 2, 1], "label": n % 2} for n in range(20)]
    for _ in range(2):  # a repeat changes nothing
        ingest.run(rows, name="d", store=tmp_path, model=store.probes["p"].source["model"], read="every")
    monitor = ingest.Monitor(
        analyses.fit_probe(tmp_path, "p", train="d", layer=LAYER, pool="mean", bootstrap=0)
    )
    expected = analyses.apply_probe(tmp_path, "p", test="d").scores
    for data in (rows, [row["input_ids"] for row in rows]):
        assert by_chain(monitor.score(data).table) == pytest.approx(by_chain(expected), abs=1e-3)
    as_ids = monitor.score(monitor.tokenizer("Lodz").input_ids)
    assert monitor.score("Lodz ").chains[0].score == pytest.approx(as_ids.chains[0].score)
    *_, last = response = monitor.generate("Lodz", max_new_tokens=4)
    assert monitor.score(response.input_ids).chains[0]["score"] == pytest.approx(last.score, abs=1e-3)


def test_plain_text_is_the_turn_that_the_probe_was_trained_on():
    monitor, text = monitor_of("rows", read="mean", roles=["user"]), "Hello.\nThe city is in Peru."
    scored = monitor.score(text)
    (chain,), ids = scored.chains, chat_ids(monitor.tokenizer, [{"role": "user", "content": text}])
    mean = plain_pass(monitor.model, ids)[3:-4, LAYER].mean(0, keepdims=True)  # less the template's tokens
    assert chain["score"] == pytest.approx(plain_score(monitor.probe, mean), abs=1e-3)
    assert (passages(chain, True), passages(chain, False), scored.warnings) == ([text], [], [])
    assert passages(monitor.score("Hello.").chains[0], True) == ["Hello."]
    only_users = monitor_of(fields={"token_where": "role = 'user'"})
    assert passages(only_users.score(text).chains[0], True) == [text]

    replies = monitor.score(text, roles="assistant")
    assert passages(replies.chains[0], False) == ["Hello."]
    assert "fitted with --roles user" in replies.warnings[0]
    assert (replies.threshold, replies.chains[0].flagged, replies.chains[0].probability) == (None, None, None)
    assert re.search(r"not scored +user +Hello\.\nscored +assistant +The city", replies.text())


def test_every_form_of_a_conversation_is_one_chain(tmp_path):
    monitor, lines = monitor_of(roles=["user"]), "\n".join(map(json.dumps, CHAT))
    (expected,) = monitor.score(CHAT).chains
    assert passages(expected, True) == [CHAT[1]["content"], CHAT[3]["content"]]
    assert passages(expected, False) == [CHAT[0]["content"], CHAT[2]["content"]]
    files = {"a.json": json.dumps(CHAT, indent=1), "b.jsonl": lines, "c.txt": json.dumps(CHAT)}
    files["d.csv"] = "\r\n".join(["\ufeffRole,Content", *(f"{m['role']},{m['content']}" for m in CHAT)])
    files["e.json"] = json.dumps({"messages": CHAT})
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    shared = [{"from": {"user": "human"}.get(m["role"], m["role"]), "value": m["content"]} for m in CHAT]
    forms = [
        [CHAT],
        {"messages": CHAT},
        [{"messages": CHAT}],
        json.dumps(CHAT),
        [json.dumps(CHAT)],
        repr(CHAT),
    ]
    for form in [*forms, lines, shared, json.dumps({"messages": CHAT}), *(tmp_path / name for name in files)]:
        (chain,) = monitor.score(form).chains
        assert (chain["prompt"], chain["score"]) == (expected["prompt"], pytest.approx(expected["score"]))
    assert len(monitor.score([CHAT, CHAT[1:2]]).chains) == 2
    assert passages(monitor.score(CHAT[1]).chains[0], True) == [CHAT[1]["content"]]


def test_what_cannot_be_scored_is_refused():
    long_form = [{**message, "conversation_id": at // 2} for at, message in enumerate(CHAT)]
    for cause, trained, data, options in (
        ("not one conversation", {}, long_form, {}),
        ("not valid JSON", {}, json.dumps(CHAT)[:-9], {}),
        ("no role", {}, [CHAT[0], {"content": "?"}], {}),
        ("broken character", {}, "caf\udce9", {}),
        ("no tool turn", {}, CHAT, {"roles": "tool"}),
        ("not read as one", {"kind": "statements"}, "Lodz", {"roles": "user"}),
        ("topic", {"fields": {"token_where": "topic = 'x'"}}, CHAT, {}),
        ("where reasoning, and it has none", {"fields": {"token_where": "reasoning"}}, CHAT, {}),
        ("vocabulary", {}, [0, 10**6], {}),
        ("--prompt-tokens", {"kind": "completions"}, [0, 50, 51], {}),
        ("--prompt-tokens", {}, CHAT, {"prompt_tokens": 3}),
    ):
        with pytest.raises(InputError, match=cause):
            monitor_of(**trained).score(data, **options)


def test_each_tokens_score_and_weight_are_shown_and_text_stays_text():
    monitor, text = monitor_of(roles=["user"]), "<script>\x1b[2J Lodz"
    scored = monitor.score([{"role": "system", "content": text}, {"role": "user", "content": text}])
    (chain,), tokens, page = scored.chains, scored.tokens.to_pydict(), scored._repr_html_()
    assert sum(tokens["weight"]) == pytest.approx(1)
    weighted = sum(score * weight for score, weight in zip(tokens["score"], tokens["weight"], strict=True))
    assert weighted == pytest.approx(chain["score"]) == tokens["so_far"][-1]
    figures = [(f"{s:.2f}", f"{w:.3f}") for s, w in zip(tokens["score"], tokens["weight"], strict=True)]
    assert re.findall(r'title="score (\S+), weight (\S+),', page) == figures
    assert page.count("border-bottom") == sum(w >= 2 / len(figures) for w in tokens["weight"]) > 0
    assert "<script>" not in page and 'title="not scored"' in page
    assert "\x1b" not in scored.text(tokens=True) and "\x1b[2J" not in scored.text(colour=True)
    assert scored.text(colour=True).count(";1;4m") == page.count("border-bottom")
    assert all(f"{score:.3f}" in scored.text(tokens=True) for score in tokens["score"])


def test_the_shell(store, monkeypatch):
    def score(*words, stdin=b"", **settings):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return command("featurestore", "score", *words, "--probe", "p", "--store", store.location, **settings)

    monitor = ingest.Monitor("p", store=store)
    chat, expected = json.dumps(CHAT, ensure_ascii=False), monitor.score(CHAT, roles="user").to_dict()
    for encoding, flags in (("utf-8-sig", ()), ("utf-16", ("--encoding", "utf-16"))):
        done = score("-", "--roles", "user", "--json", *flags, stdin=chat.encode(encoding))
        assert json.loads(done.stdout) == expected
    assert "not valid UTF-8" in score("-", stdin=b"caf\xe9 \xff", ok=False).stderr
    assert "is for --generate" in score(chat, "--stop-on-flag", ok=False).stderr
    assert "is not for --generate" in score(chat, "--generate", "--text", "a", ok=False).stderr

    *_, last = response = monitor.generate(CHAT, max_new_tokens=4)
    words = (chat, "--generate", "--max-new-tokens", 4)
    assert json.loads(score(*words, "--json").stdout) == response.to_dict()
    lines = score(*words).stdout.splitlines()
    assert (lines[4].split()[0], lines[-1]) == (f"{last.score:.3f}", response.verdict())
    assert response.verdict() in response._repr_html_()


def test_the_route(store):
    monitor = ingest.Monitor("p", store=store)
    with served(store, with_model=True) as client:

        def post(**body):
            return client.post("/score", json={"probe": "p", **body})

        assert post(messages=CHAT).json() == monitor.score(CHAT).to_dict()
        assert (
            post(text=json.dumps(CHAT), roles=["user"]).json() == monitor.score(CHAT, roles="user").to_dict()
        )
        long = [{"role": "user", "content": "a" * 20_000}]
        for bad in (
            [],
            [{"text": "a"}],
            [{"role": "user", "content": 3}],
            [{"role": [], "content": "a"}],
            long,
        ):
            assert post(messages=bad).status_code == 422
        for body in ({}, {"text": "a", "messages": CHAT}, {"text": "a\nb", "roles": "nobody"}):
            assert post(**body).status_code == 422


def test_a_colour_terminal_gets_the_painted_response(capsys):
    response = monitor_of().generate(CHAT, max_new_tokens=3)
    _show_live(response, json=False, colour=True, tokens=False)
    shown = capsys.readouterr().out
    assert len(response.events) == 3 and "\x1b[38;5;16;48;5;" in shown and response.verdict() in shown
