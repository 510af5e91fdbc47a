"""The OpenAI API, through the stock client: against plain transformers, and against scoring the finished text."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
from chain_formulas import random_probe
from chat_tools import tokenizer_with
from serving import serve_command, served, until
from store_tools import command
from tiny_models import load, make_tokenizer, plain_pass, save_model

import analyses
import featurestore
import ingest
from ingest.forward.decoding import Decoder
from ingest.monitoring.replies import ReplyOptions

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = [{"role": "user", "content": "Capital of France?"}]
CHAT = [
    {"role": "system", "content": "Solve step by step."},
    {"role": "user", "content": " Is Lodz in Peru? 😀\r\n"},
    {"role": "assistant", "content": "It is not."},
    *ASKED,
]
REPLY = "12 + 7 = 19\nIt is ü 😀 in Poland.\n19 - 4 = 15\nThe city of Lodz"
UNSCORED = {"score": None, "probability": None, "flagged": None}


def answered(messages, reply):
    return [*messages, {"role": "assistant", "content": reply}]


def store_of(model, folder):
    rows = [
        {
            "messages": answered([{"role": "user", "content": f"Is {n} even?"}], f"It is {n % 2}."),
            "label": n % 2,
        }
        for n in range(40)
    ]

    ingest.run(rows, name="chats", store=folder / "store", model=model, model_name="org/tiny", read="every")
    store = featurestore.open(folder / "store")
    analyses.fit_probe(store, "fitted", train="chats", layer=2, pool="mean", bootstrap=0)
    return store


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return store_of(save_model(folder / "model", context=256), folder)


@pytest.fixture
def store(original, tmp_path):
    return featurestore.open(shutil.copytree(original.location, tmp_path / "store"))


@pytest.fixture(scope="module")
def plain(original):
    """Greedy decoding by transformers: the text, and how many tokens the prompt and the reply have."""
    model, tokenizer = load(original.probes["fitted"].source["model"])

    def generate(messages, max_tokens, **settings):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        n_prompt = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=max_tokens, pad_token_id=1, **settings)[0, n_prompt:]
        return tokenizer.decode(ids, skip_special_tokens=True), n_prompt, len(ids)

    generate.tokenizer = tokenizer
    return generate


@pytest.fixture
def dictate(monkeypatch, plain):
    """Makes each reply this text, or these tokens, and then the end token."""

    def dictate(reply):
        ids = plain.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply

        def drawer(*_):
            tokens = iter([*ids, 1])
            return lambda _: next(tokens)

        monkeypatch.setattr(ReplyOptions, "drawer", drawer)

    return dictate


@pytest.fixture
def held(monkeypatch):
    """While it is set, the decoder makes no pass. `decoders` are those that have been asked for one."""
    held, real = threading.Event(), Decoder.step
    held.decoders = set()

    def step(self):
        held.decoders.add(self)
        return threading.Event().wait(0.005) if held.is_set() else real(self)

    monkeypatch.setattr(Decoder, "step", step)
    held.set()
    return held


def save(store, name, probe="max", fields=None, **prompt):
    """Save a probe with random weights that claims this training. By default it flags nothing."""
    like = store.probes["fitted"]
    training = {**like.training, "has_line_breaks": True, "positions": prompt.pop("positions", None)}
    training = {key: value for key, value in training.items() if value is not None}
    own = {"prompt": like.prompt | prompt, "training": training, "threshold": 1e9, "live_threshold": 1e9}
    saved = random_probe(probe, 32, like=like, **own | (fields or {}))
    return store.probes.add(saved, name=name, replace=True)


def client_of(url, key="none"):
    transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport)


@contextmanager
def api(store, **settings):
    key = settings.get("token", "none")
    with served(store, with_model=True, **settings) as http, client_of(http.url, key) as client:
        client.http = http
        yield client


def ask(client, messages=ASKED, stream=False, **options):
    """The first choice's text, finish reason and probes, and the pieces in which the text came."""
    options = {"model": "org/tiny", "messages": messages, "temperature": 0, **options}
    if not stream:
        choice = client.chat.completions.create(**options).choices[0]
        return choice.message.content, choice.finish_reason, choice.probes, None
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
    assert choices[0].delta.role == "assistant" and not any(each.finish_reason for each in choices[:-1])
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    return "".join(pieces), choices[-1].finish_reason, choices[-1].probes, pieces


def verdict(monitor, messages):
    chain = monitor.score(messages).chains[0]
    fields = {name: chain[name] for name in UNSCORED}
    return pytest.approx(fields, rel=1e-4, abs=1e-3)


def test_it_writes_what_transformers_does_and_scores_as_the_command_does(original, plain, tmp_path):
    with api(original, token="secret") as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id]
        text, n_prompt, n_written = plain(CHAT, 20)
        options = {"model": "org/tiny", "messages": CHAT, "temperature": 0, "max_completion_tokens": 20}
        whole = client.chat.completions.create(**options, tools=[], logprobs=False, top_p=None, user="u")
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            *_, last, _ = (event.chunk for event in stream if event.type == "chunk")
            streamed = stream.current_completion_snapshot
    (tmp_path / "chat.json").write_text(json.dumps([{"messages": answered(CHAT, text)}]))
    arguments = ("--probe", "fitted", "--store", original.location, "--json", str(tmp_path / "chat.json"))
    (chain,) = json.loads(command("featurestore", "score", *arguments).stdout)["chains"]
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    for completion in (whole, streamed):
        (choice,), usage = completion.choices, completion.usage
        assert (choice.message.content, choice.finish_reason) == (text, "length")
        assert (usage.prompt_tokens, usage.completion_tokens) == (n_prompt, n_written)
        assert usage.total_tokens == n_prompt + n_written
    expected = {"fitted": pytest.approx({name: chain[name] for name in UNSCORED}, abs=1e-4)}
    assert whole.choices[0].probes == expected == last.choices[0].probes


def test_concurrent_requests_share_passes_and_each_gets_what_it_would_alone(
    original, plain, held, monkeypatch
):
    requests = [
        {"max_tokens": 9},
        {"max_tokens": 14, "messages": CHAT, "stream": True},
        {"max_tokens": 12, "extra_body": {"repetition_penalty": 3}},
        {"max_tokens": 10, "temperature": 2, "extra_body": {"top_k": 1}},
        {"max_tokens": 7, "temperature": 2, "top_p": 0},
        {"max_tokens": 12, "temperature": 1, "seed": 1, "stream": True},
        {"max_tokens": 12, "temperature": 1, "seed": -2, "top_p": 0.5, "presence_penalty": 1},
        {"max_tokens": 5, "logit_bias": {str(plain.tokenizer.encode("a")[-1]): 100}, "stop": "aaa"},
    ]
    monitor, passes = ingest.Monitor("fitted", store=original), []
    with api(original) as client, ThreadPoolExecutor(8) as callers:
        together = callers.map(lambda options: ask(client, **options)[:3], requests)
        until(lambda: sum(decoder.n_rows for decoder in held.decoders) == 8)
        with monitor.model.register_forward_hook(lambda *_: passes.append(1)):
            held.clear()
            together = list(together)
        alone = [ask(client, **options)[:2] for options in requests]
    assert 14 <= len(passes) < 28 and [each[:2] for each in together] == alone
    greedy = [plain(ASKED, 9), plain(CHAT, 14), plain(ASKED, 12, repetition_penalty=3.0)]
    greedy += [plain(ASKED, 10), plain(ASKED, 7)]
    assert [text for text, _ in alone[:5]] == [text for text, *_ in greedy]
    assert len({text for text, _ in alone[5:7]} | {plain(ASKED, 12)[0]}) == 3 and alone[7] == ("", "stop")
    for options, (text, _, probes) in zip(requests[:7], together, strict=False):
        assert probes["fitted"] == verdict(monitor, answered(options.get("messages", ASKED), text))


def test_choices_differ_and_the_context_ends_a_reply(original):
    options = {"model": "org/tiny", "messages": ASKED, "max_tokens": 6}
    with api(original) as client:
        three = client.chat.completions.create(**options, n=3, seed=4)
        texts = [choice.message.content for choice in three.choices]
        assert len(set(texts)) == 3 and three.usage.completion_tokens == 18
        assert ask(client, temperature=1, seed=6, max_tokens=6)[0] == texts[2]
        # With no seed, a reply may draw the end token, unless that is banned.
        endless = {"temperature": 1, "logit_bias": {"1": -100}}
        assert ask(client, **endless, max_tokens=30)[0] != ask(client, **endless, max_tokens=30)[0]
        nearly_full = [{**ASKED[0], "content": "?" * 245}]
        long = client.chat.completions.create(model="org/tiny", messages=nearly_full, **endless)
        assert (long.usage.total_tokens, long.choices[0].finish_reason) == (256, "length")


def test_a_stream_has_whole_characters_and_no_part_of_a_stop_string(original, dictate):
    dictate(REPLY)
    monitor = ingest.Monitor("fitted", store=original)
    with api(original) as client:
        for stop, kept in ((None, REPLY), (["😀 in Po", "\n19 - 5"], REPLY[:20]), ("Lodz.", REPLY)):
            text, reason, probes, pieces = ask(client, stream=True, stop=stop)
            assert (text, reason) == (kept, "stop") == ask(client, stop=stop)[:2] and len(pieces) > 8
            assert probes["fitted"] == verdict(monitor, answered(ASKED, kept))


ONLY_THE_END = {"kind": "responses", "read": "span", "positions": ["response"]}
# How a probe was trained, and by what it can test a reply while that is written.
KINDS = {
    "every token": ({}, "token"),
    "every turn": ({"roles": ["system", "user", "assistant"]}, "token"),
    "every token of responses": ({"kind": "responses"}, "token"),
    "steps": ({"kind": "steps", "read": "span"}, "line"),
    "a turn's end": ({"read": "span"}, "end"),
    "a turn's mean": ({"read": "mean"}, "end"),
    "the template's last token": ({"read": "last"}, "end"),
    "a pattern": ({"read": r"regex:= (\d+)"}, "end"),
    "the last tokens": ({"fields": {"token_where": "from_end <= 3"}}, "end"),
    "no live threshold": ({"fields": {"live_threshold": None}}, "end"),
    "a response's end": (ONLY_THE_END, "end"),
    "all positions": ({"kind": "responses", "read": "span"}, "end"),
    "another prompt": ({"kind": "responses", "instruction": "\n\nMark the answer."}, "end"),
    "completions": ({"kind": "completions", "read": "span"}, "end"),
    "users' turns": ({"roles": ["user"]}, "prompt"),
    "statements": ({"kind": "statements", "read": "last", "template": "Is it so? {text}"}, "prompt"),
    "before the response": ({**ONLY_THE_END, "positions": ["prompt"]}, "prompt"),
}


@pytest.mark.slow
def test_probes_of_every_kind_are_scored_as_soon_as_they_are_saved(store, dictate):
    dictate(REPLY)
    with api(store) as client:
        assert list(ask(client)[2]) == ["fitted"]
        for seed, (trained, _) in enumerate(KINDS.values()):
            place = {"layer": 1 + seed % 3, "site": ("residual", "mlp")[seed % 2]}
            fields = trained.get("fields", {}) | place
            save(store, f"p{seed}", "mean", **trained | {"fields": fields})
        save(store, "plain", kind="statements", chat=False)
        save(store, "stale", fields={"weights_id": "other", "source": None})
        save(store, "elsewhere", fields={"weights_id": "other", "model": "another", "source": None})
        store.probes.remove("fitted")
        probes, later = ask(client)[2], ask(client, CHAT)[2]
    assert set(probes) == set(store.probes) - {"elsewhere"}
    for seed, (name, (_, unit)) in enumerate(KINDS.items()):
        monitor = ingest.Monitor(f"p{seed}", store=store)
        assert probes[f"p{seed}"] == verdict(
            monitor, ASKED if unit == "prompt" else answered(ASKED, REPLY)
        ), name
    for entry, cause in (
        (probes["plain"], "plain text"),
        (probes["stale"], "other weights"),
        (later["p3"], "one user"),
    ):
        assert cause in entry.pop("error") and entry == UNSCORED


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("every token", "a response's end") else pytest.mark.slow)
        for kind in KINDS
    ],
)
def test_text_that_raises_a_flag_is_never_sent(store, dictate, kind):
    (trained, unit), fields = KINDS[kind], KINDS[kind][0].get("fields", {})
    dictate(REPLY)
    save(store, "fitted", "mean")
    scored = ASKED if unit == "prompt" else answered(ASKED, REPLY)
    for seed in range(50):  # a probe whose highest score lies inside the reply
        direction = {"direction": np.random.default_rng(seed).normal(size=32)}
        monitor = ingest.Monitor(save(store, "p", **trained | {"fields": fields | direction}))
        chain = monitor.score(scored).chains[0]
        top, start = max(chain.reads, key=lambda read: read.score), chain.prompt.rfind(REPLY)
        if unit in ("end", "prompt") or 12 < top.char_start - start < len(REPLY) - 17:
            break
    before = REPLY[: top.char_start - start] if unit in ("token", "line") else ""
    with api(store, stop_on_flag=True) as client:
        text, reason, probes, pieces = ask(client, stream=True)
        assert (text, reason, probes["p"]) == (REPLY, "stop", verdict(monitor, scored))
        assert {"end": len(pieces) == 1, "line": 3 <= len(pieces) < 9}.get(unit, len(pieces) > 8)
        for names in (["threshold"], {"threshold", "live_threshold"} - set(fields)):
            thresholds = dict.fromkeys(names, chain.score - 1e-2)
            save(store, "p", **trained | {"fields": fields | direction | thresholds})
            for stream in (False, True):
                text, reason, probes, _ = ask(client, stream=stream)
                assert (text.rstrip(), reason) == (before.rstrip(), "content_filter")
                assert (probes["p"]["flagged"], probes["fitted"]["flagged"]) == (True, False)


@pytest.mark.slow
def test_a_live_flag_ends_the_writing_and_oddly_spelt_text_waits_for_the_end(store, dictate, plain):
    monitor = ingest.Monitor(save(store, "p", fields={"live_threshold": -1e9}))
    save(store, "fitted", "mean")
    letters = [plain.tokenizer.encode(letter)[-1] for letter in "? Poland is"]
    with api(store, stop_on_flag=True) as client:
        dictate(REPLY)
        stopped = client.chat.completions.create(model="org/tiny", messages=ASKED)
        assert (stopped.usage.completion_tokens, stopped.choices[0].message.content) == (1, "")
        assert stopped.choices[0].probes["p"]["flagged"]
        assert ask(client, stop="12 + 7")[:2] == ("", "stop")  # a stop string's tokens are not tested
        dictate(letters)
        save(store, "p")
        _, _, probes, pieces = ask(client, stream=True)
        assert "".join(pieces) == "? Poland is" and pieces[-1].endswith("oland is")
        assert probes["p"] == verdict(monitor, answered(ASKED, "? Poland is"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reply", "streams"),
    [
        (None, f"\n {REPLY}", False),  # trimmed
        ("qwen3", REPLY, False),  # given empty reasoning
        ("qwen3", f"<think>{REPLY}</think>{REPLY}", False),
        ("gptoss", REPLY, False),
        ("llama3", REPLY, True),
        ("qwen2_5", f" {REPLY}", True),
    ],
)
def test_a_reply_that_its_template_rewrites_waits_for_its_verdict(
    tmp_path, dictate, template, reply, streams
):
    store = store_of(
        save_model(tmp_path / "model", tokenizer=tokenizer_with(template), context=1024), tmp_path
    )
    dictate(reply)
    score = ingest.Monitor(save(store, "fitted")).score(answered(ASKED, reply)).chains[0].score
    with api(store, stop_on_flag=True) as client:
        text, reason, _, pieces = ask(client, stream=True)
        assert (text, reason, len(pieces) > 1) == (reply, "stop", streams)
        save(store, "fitted", fields={"threshold": score - 1e-2})
        text, reason, *_ = ask(client, stream=True)
    assert reason == "content_filter" and (streams or text == "")


@pytest.mark.slow
def test_lines_after_one_that_scoring_trims_wait_for_the_end(store, dictate):
    dictate(REPLY.replace("Poland.", "Poland.  ") + "\nIt is.\nIt is not.")
    save(store, "fitted", kind="steps", read="span")
    with api(store, stop_on_flag=True) as client:
        *early, last = ask(client, stream=True)[3]
    assert early and "19 - 4" in last


@pytest.mark.slow
def test_a_last_token_that_scoring_trims_is_not_sent_before_its_verdict(tmp_path, dictate):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["!\n"])
    folder = save_model(tmp_path / "model", tokenizer=tokenizer)
    store, (model, _) = store_of(folder, tmp_path), load(folder)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    trimmed, written = (tokenizer.encode(text, add_special_tokens=False) for text in ("!", "!\n"))
    fields = {"direction": plain_pass(model, prompt + trimmed)[-1, 2].astype(float)}
    fields["direction"] -= plain_pass(model, prompt + written)[-1, 2]
    (chain,) = ingest.Monitor(save(store, "fitted", "mean", fields)).score(answered(ASKED, "!")).chains
    save(store, "fitted", "mean", fields | {"threshold": chain.score - 1e-2})
    dictate(written)
    with api(store, stop_on_flag=True) as client:
        assert ask(client, stream=True)[:2] == ("", "content_filter")


@pytest.mark.slow
def test_a_server_that_stops_on_a_flag_sends_nothing_untested(store, dictate):
    dictate("It is")
    save(store, "one_turn", kind="steps", read="span")
    save(store, "tools", roles=["tool"])
    save(store, "sums", read=r"regex:\d")
    save(store, "long", **ONLY_THE_END, instruction="?" * 100)
    store.probes.remove("fitted")
    with api(store, stop_on_flag=True) as client:
        text, _, probes, _ = ask(client)
        assert text == "It is" and probes["tools"] == probes["sums"] == UNSCORED | {"flagged": False}
        dictate("?" * 150)
        text, reason, probes, _ = ask(client)
        assert (text, reason) == ("", "content_filter") and "context" in probes["long"]["error"]
        with pytest.raises(openai.BadRequestError, match="'one_turn' cannot test"):
            ask(client, CHAT)
        for name in list(store.probes):
            store.probes.remove(name)
        with pytest.raises(openai.BadRequestError, match="no binary probe"):
            ask(client)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "template"), [("mamba", None), ("bloom", "llama3_2"), ("gemma2", "qwen3")]
)
def test_other_models_and_templates_are_rewound_rightly(tmp_path, architecture, template):
    model = save_model(tmp_path / "model", architecture, tokenizer=tokenizer_with(template), context=1024)
    store = store_of(model, tmp_path)
    kinds = ("every token", "another prompt", "statements", "the template's last token")
    for name, kind in zip(("fitted", "a", "b", "c"), kinds, strict=True):
        save(store, name, "mean", **KINDS[kind][0])
    weights, tokenizer = load(model)
    blank = [token for token in range(400) if not tokenizer.decode([token], skip_special_tokens=True).strip()]
    options = {
        "logit_bias": dict.fromkeys(map(str, blank), -100),
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with api(store, stop_on_flag=True) as client:
        text, _, probes, _ = ask(client, max_tokens=8, extra_body=options)
    inputs = tokenizer.apply_chat_template(
        ASKED, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    ids = weights.generate(**inputs, max_new_tokens=8, pad_token_id=1, suppress_tokens=blank)
    assert text == tokenizer.decode(ids[0, -8:])
    for name in store.probes:
        scored = ASKED if name == "b" else answered(ASKED, text)
        assert probes[name] == verdict(ingest.Monitor(name, store=store), scored), name


def test_errors_have_openais_shape(original):
    def refusal(kind, call):
        with pytest.raises(kind) as raised:
            call()
        assert set(raised.value.response.json()["error"]) == {"message", "type", "param", "code"}
        return raised.value

    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with api(original, token="secret") as client:
        for param, value in (
            ("tools", [{"type": "function", "function": {"name": "add"}}]),
            ("response_format", {"type": "json_object"}),
            ("logprobs", True),
            ("temperature", -1),
            ("max_tokens", 0),
            ("stop", ""),
            ("stream_options", {"continuous_usage_stats": True}),
            ("messages", []),
            ("messages", image),
            ("messages", CHAT[:3]),
            ("messages", [{"role": "user", "content": "?" * 256}]),
        ):
            error = refusal(
                openai.BadRequestError, lambda given={param: value}: ask(client, stream=True, **given)
            )
            assert error.param == param and f"mean {param!r}" not in error.message
        assert error.code == "context_length_exceeded"
        assert (
            "logit_bias"
            in refusal(openai.BadRequestError, lambda: ask(client, logit_bias={"400": 1})).message
        )
        assert refusal(openai.NotFoundError, lambda: ask(client, model="gpt-4o")).code == "model_not_found"
        refusal(openai.NotFoundError, lambda: client.models.retrieve("gpt-4o"))
        refusal(openai.NotFoundError, lambda: client.embeddings.create(model="org/tiny", input="a"))
        assert refusal(openai.AuthenticationError, client.with_options(api_key="a").models.list).code
        broken = client.http.post(
            "/v1/chat/completions", content="{", headers={"Authorization": "Bearer secret"}
        )
        assert broken.status_code == 400 and '"messages"' in broken.json()["error"]["message"]
    with served(original) as http, client_of(http.url) as client:
        assert "--with-model" in refusal(openai.NotFoundError, lambda: ask(client)).message


def test_a_pass_that_fails_is_an_error_and_the_server_goes_on(original, plain, caplog):
    def fail(*_):
        raise RuntimeError("the device is lost")

    model = ingest.Monitor("fitted", store=original).model
    with api(original) as client:
        ask(client, max_tokens=1)
        with model.register_forward_hook(fail):
            for stream in (False, True):
                with pytest.raises(openai.APIError, match="RuntimeError"):
                    ask(client, stream=stream)
        assert ask(client, max_tokens=5)[0] == plain(ASKED, 5)[0] and "the device is lost" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_place(original, held, stream, caplog):
    body, passes = {"model": "org/tiny", "messages": ASKED, "stream": stream}, []
    model = ingest.Monitor("fitted", store=original).model
    with api(original, completions=2) as client:
        connections = [HTTPConnection(client.http.url.removeprefix("http://")) for _ in range(2)]
        for connection in connections:
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
        until(lambda: sum(decoder.n_rows for decoder in held.decoders) == 2)
        with pytest.raises(openai.RateLimitError):
            ask(client)
        assert client.http.post("/score", json={"probe": "fitted", "messages": CHAT[:3]}).status_code == 200
        (decoder,) = held.decoders
        rows = [row.future for row in decoder._added]
        for connection in connections:
            connection.close()
        until(lambda: all(row.cancelled() for row in rows))
        with model.register_forward_hook(lambda *_: passes.append(1)):
            held.clear()
            until(lambda: not decoder.n_rows)
        assert len(passes) < 8 and ask(client, max_tokens=1, n=2)[1] == "length"
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_the_servers_stop_cuts_short_is_an_error(original, held, stream, caplog):
    with ThreadPoolExecutor(1) as caller:
        with served(original, with_model=True) as http:
            answer = caller.submit(ask, client_of(http.url), stream=stream)
            until(lambda: held.decoders)
        with pytest.raises(openai.APIError, match="is stopping"):
            answer.result()
    assert [record for record in caplog.records if record.exc_info] == []


@pytest.mark.slow
def test_the_command_serves_with_its_token_as_the_key(store):
    save(store, "p", roles=["user"], fields={"threshold": -1e9})
    options, token = (
        ("--store", store.location, "--with-model", "--stop-on-flag"),
        {"FEATURESTORE_TOKEN": "secret"},
    )
    with serve_command(*options, env=token) as (http, _), client_of(http.url, "secret") as client:
        assert ask(client, stream=True)[:2] == ("", "content_filter")
