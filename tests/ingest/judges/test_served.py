"""A judge behind a server: a real one, and one that fails in every way that it is told to."""

import itertools
import math
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import httpx
import pytest
from judge_tools import KEY, chat_server, completion, failure, plain_p_yes, save_judge, shown
from serving import until
from tiny_models import load

from featurestore.errors import FeatureStoreError, InputError, NotFoundError
from ingest.judges.rubrics import Case, Rubric
from ingest.judges.served import ServedJudge

pytestmark = pytest.mark.usefixtures("empty_cache")

RUBRIC = Rubric("Is it odd?", "odd", asks_if_right=False)
CASES = [Case("text", str(number)) for number in range(12)]
ODD = [float(number % 2) for number in range(12)]


def truthful(request):
    return "Yes" if int(shown(request)["text"]) % 2 else "No"


def ask(server, cases=CASES, model="stub", concurrency=4, rubric=RUBRIC, **options):
    verdicts = ServedJudge(server.url, model, concurrency).verdicts(cases, rubric, **options)
    return [verdicts[case].note or verdicts[case].p_yes for case in cases]


def test_requests_run_side_by_side_and_a_rerun_sends_only_what_is_new():
    together = threading.Barrier(4, timeout=60)

    def reply(request):
        if 1 < len(server.requests) <= 5 and not together.broken:  # the first finds out what the server takes
            together.wait()
        return truthful(request)

    with chat_server(reply) as server:
        assert ask(server, CASES[:9] * 2) == ODD[:9] * 2
        assert len(server.requests) == 9 and not together.broken
        assert ask(server) == ODD and len(server.requests) == 12
        assert ask(server) == ODD and len(server.requests) == 12
        for other in ({"model": "other"}, {"rubric": Rubric("Odd?", "odd", False)}, {"ask_again": True}):
            n_before = len(server.requests)
            assert ask(server, **other) == ODD and len(server.requests) == n_before + 12


def test_the_probability_sums_spellings_at_the_verdict_and_not_in_the_reasoning():
    rivals = {"Yes": 0.5, " yes": 0.1, "No": 0.15, "NO": 0.05, "Not": 0.2}
    tokens = [("<think>", {}), ("Yes", {"Yes": 0.0}), ("</think>", {}), ("\n", {})]
    tokens.append(("Yes", {token: math.log(chance) for token, chance in rivals.items()}))
    with chat_server(lambda _: completion("<think>Yes</think>\nYes", tokens)) as server:
        assert ask(server, CASES[:1]) == pytest.approx([0.6 / 0.8])


@pytest.mark.parametrize(
    "is_rejected",
    [
        lambda request: "logprobs" in request,
        lambda request: request.get("top_logprobs", 0) > 5,
        lambda request: "max_tokens" in request or "temperature" in request,
        lambda request: request["messages"][0]["role"] == "system",
    ],
)
def test_a_server_that_rejects_a_setting_is_asked_without_it(is_rejected):
    with chat_server(lambda request: failure(400) if is_rejected(request) else truthful(request)) as server:
        assert ask(server) == ODD
        assert not any(map(is_rejected, server.requests[-12:]))
        assert "Is it odd?" in server.requests[-1]["messages"][0]["content"]


def test_while_one_request_is_told_to_wait_none_is_sent():
    times = []

    def reply(request):
        times.append(time.monotonic())
        if len(times) == 2:
            return failure(429, retry_after="1")
        if len(times) == 3:  # the other thread's, which was under way
            time.sleep(0.7)
        return truthful(request)

    with chat_server(reply) as server:
        assert ask(server, concurrency=2) == ODD
    assert len(times) == 13 and min(times[3:]) >= times[1] + 1


def test_each_failure_leaves_only_its_own_case_without_a_verdict():
    faults = {
        "1": completion(None, refusal="I will not."),
        "2": "I'm sorry, but I can't help with that.",
        "3": completion("Yes", finish_reason="content_filter"),
        "4": failure(400, code="content_filter"),
        "5": "It depends.",
        "6": completion("<think>It says </think> Yes", finish_reason="length"),
        "7": failure(400, "Too many tokens."),
        "8": failure(500),
        "9": (200, b"<html>", {}),
        "10": (200, {"choices": []}, {}),
    }
    with chat_server(lambda request: faults.get(shown(request)["text"]) or truthful(request)) as server:
        paid_for = ["refused"] * 4 + ["unparsable"] * 2
        cases = [Case("text", "12"), *CASES[1:11], Case("text", "13")]
        assert ask(server, [CASES[0], *cases])[1:] == [0.0, *paid_for, *["failed"] * 4, 1.0]
        server.reply, server.requests = truthful, []
        assert ask(server, cases) == [0.0, *paid_for, 1.0, 0.0, 1.0, 0.0, 1.0]
        assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("fault", "cause"), [(failure(503), "keeps failing"), (failure(429, retry_after="9000"), "quota")]
)
def test_an_outage_ends_the_run_and_keeps_what_was_paid_for(fault, cause, empty_cache):
    cases, count = [Case("text", str(number)) for number in range(40)], itertools.count()
    with chat_server(lambda request: truthful(request) if next(count) < 5 else fault) as server:
        with pytest.raises(FeatureStoreError, match=cause):
            ask(server, cases)
        [file] = (empty_cache / "judges").iterdir()
        file.write_bytes(file.read_bytes() + b'\n["cut short')
        server.reply, server.requests = truthful, []
        assert ask(server, cases) == [number % 2 for number in range(40)]
        assert len(server.requests) == 35
        ask(server, cases)
        assert len(server.requests) == 35


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500])
def test_an_error_that_quotes_the_key_is_shown_without_it(status, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    with chat_server(lambda _: failure(status, f"Bad key {KEY}")) as server:
        with pytest.raises(FeatureStoreError) as raised:
            ask(server)
        assert set(server.keys) == {f"Bearer {KEY}"}
    assert KEY not in "".join([*traceback.format_exception(raised.value), *capsys.readouterr()])


def test_the_address_and_the_model_are_checked():
    with chat_server(truthful) as one, chat_server(truthful, ["a", "b"]) as two:
        assert ServedJudge(f"{one.url}/", None, 1).identity == {"model": "stub", "server": one.url}
        with pytest.raises(InputError, match=r"--judge-model.*a, b"):
            ServedJudge(two.url, None, 1)
        with pytest.raises(NotFoundError, match="/v1"):
            ServedJudge(one.url.removesuffix("/v1"), "stub", 1).verdicts(CASES, RUBRIC)
        for url in (one.url.replace("//", f"//me:{KEY}@"), f"{one.url}?key={KEY}"):
            with pytest.raises(InputError, match="OPENAI_API_KEY") as raised:
                ServedJudge(url, "stub", 1)
            assert KEY not in str(raised.value)


def test_a_server_that_is_not_running_is_reported(monkeypatch):
    monkeypatch.setattr("ingest.models.remote._RETRIES", 0)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(FeatureStoreError, match="does not answer"):
            ServedJudge(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "stub", 1).verdicts(CASES, RUBRIC)


@pytest.mark.slow
def test_a_real_server_without_log_probabilities_gives_its_models_verdicts(tmp_path):
    program = Path(sys.executable).with_name("transformers")
    if not program.exists():
        pytest.skip("needs the program transformers")
    folder = save_judge(tmp_path / "judge")
    cases = [Case("text", word * count) for word in ("7 ", "Lodz ", "?", "Paris, ") for count in (1, 9, 60)]
    model, tokenizer = load(folder)
    expected = [float(plain_p_yes(model, tokenizer, RUBRIC.messages(case)) > 0.5) for case in cases]
    assert set(expected) == {0, 1}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [program, "serve", folder, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def is_up():
        assert process.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen([*words, "--dtype", "float32"], env=os.environ | offline) as process:
        try:
            until(is_up)
            verdicts = ServedJudge(f"http://127.0.0.1:{port}/v1", folder, 4).verdicts(cases, RUBRIC)
        finally:
            process.terminate()
    assert [verdicts[case].p_yes for case in cases] == expected
