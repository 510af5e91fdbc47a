"""Scores while the model writes: against a plain pass, the published formulas, and the finished text."""

import numpy as np
import pytest
import torch
from chain_formulas import KINDS, plain_score
from chat_tools import tokenizer_with
from monitor_tools import CHAT, LAYER, batch, chat_ids, dictate, monitor_of
from tiny_models import plain_pass

from featurestore import FeatureStoreWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
PROMPT = "The city of Lodz is in"


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-3)


def score_of(monitor, data, **options):
    return monitor.score(data, **options).chains[0]["score"]


def expected_scores(monitor, ids, n_prompt):
    """Of a plain text at each token of the response. Its first token and its trailing white space are not text."""
    states, found = plain_pass(monitor.model, ids)[:, LAYER], []
    for stop in range(n_prompt + 1, len(ids) + 1):
        while monitor.tokenizer.decode(ids[stop - 1 : stop]).isspace():
            stop -= 1
        found.append(plain_score(monitor.probe, states[1:stop]))
    return found


def passes_of(model):
    """The number of tokens in each pass from now on, and the hook that counts them."""
    counts = []
    return counts, model.get_input_embeddings().register_forward_hook(
        lambda _, a, __: counts.append(a[0].shape[1])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_event_has_the_formulas_score_of_the_text_so_far(kind):
    monitor = monitor_of(kind, kind="statements")
    list(monitor.generate(PROMPT, max_new_tokens=1))  # the decoder checks itself first
    counts, hook = passes_of(monitor.model)
    with hook:
        response = monitor.generate(PROMPT, max_new_tokens=45 if kind == "rolling" else 8)
        events = list(response)
    ids, n_prompt = response.input_ids, len(monitor.tokenizer(PROMPT).input_ids)
    assert counts == [n_prompt] + [1] * len(events)
    assert [event.score for event in events] == close(expected_scores(monitor, ids, n_prompt))
    assert score_of(monitor, ids) == close(events[-1].score) == response.scored.chains[0]["score"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "bloom", "mamba"])
def test_generate_and_a_padded_watch_write_and_score_the_same(architecture):
    monitor, prompts = monitor_of(architecture=architecture, kind="statements"), [PROMPT, "12 + 7 ="]
    inputs = batch([monitor.tokenizer(prompt).input_ids for prompt in prompts])
    counts, hook = passes_of(monitor.model)
    with monitor.watch() as watch, hook:
        output = monitor.model.generate(**inputs, max_new_tokens=6, do_sample=False)
    assert [count for count in counts if count != 2] == [inputs["input_ids"].shape[1]] + [1] * 6
    assert "generate" not in vars(monitor.model) and not output.is_inference()
    for prompt, chain, row in zip(prompts, watch.chains, output, strict=True):
        events = list(monitor.generate(prompt, max_new_tokens=6))
        assert [e.token_id for e in events] == [e.token_id for e in chain.events] == row[-6:].tolist()
        expected = expected_scores(monitor, chain.input_ids, chain.prompt_tokens)
        assert [e.score for e in events] == close(expected) == [e.score for e in chain.events]
    assert [chain["score"] for chain in monitor.score(output).chains] == close(watch.scores)


REPLY = "12 + 7 = 19\n\n19 - 4 = 15 ü \n"
TRAININGS = [
    ({}, CHAT),
    ({"roles": None}, CHAT),
    ({"roles": ["user"], "read": "mean"}, CHAT),
    ({"read": "mean"}, CHAT),
    ({"read": "span", "roles": None}, CHAT),
    ({"fields": {"token_where": "role <> 'system'"}}, CHAT),
    ({"kind": "statements", "read": "last", "template": "Say: {text}"}, "Sums:"),
    ({"kind": "statements", "read": "mean"}, "Sums:"),
    ({"kind": "steps", "read": "span"}, "Sums?"),
    ({"kind": "steps", "read": "every"}, "Sums?"),
    ({"kind": "steps", "read": "mean", "chat": True}, "Sums?"),
    ({"kind": "spans", "read": "span", "preamble": "Solve step by step."}, "Solve step by step."),
    ({"kind": "completions"}, "Sums?\n"),
    ({"kind": "completions", "chat": True}, "Sums?"),
    ({"kind": "responses", "chat": True}, "Sums?"),
    ({"kind": "responses", "read": "span", "chat": True, "template": "Q: {text}\nA:"}, "Sums?"),
]


@pytest.mark.parametrize(("trained", "prompt"), TRAININGS)
def test_a_live_score_is_that_of_the_same_text_when_finished(trained, prompt):
    """The finished text goes through an ingest's planning, which shares nothing with reading a token at a time."""
    monitor = monitor_of("softmax", **trained)
    with monitor.watch([prompt]) as told:
        inputs = told.inputs
        dictate(monitor, inputs, [REPLY])
    with monitor.watch() as untold:
        output = dictate(monitor, inputs, [REPLY])
    (chain,), text = told.chains, ""
    assert chain.text == REPLY and untold.chains[0].events == chain.events
    for event in chain.events:
        text += event.token
        is_kept = trained.get("kind") != "responses" or text == text.rstrip()  # there, ids keep white space
        if event.token and is_kept:
            if prompt is CHAT:
                finished = [*CHAT, {"role": "assistant", "content": text}]
            else:
                finished = prompt + "\n" * (prompt[-1] in "?.") + text
            assert event.score == close(score_of(monitor, finished)), text
    assert score_of(monitor, output, prompt_tokens=inputs["input_ids"].shape[1]) == close(chain.score)


def test_a_probe_of_a_users_plain_text_reads_only_that_and_says_so():
    monitor = monitor_of(kind="statements", chat=True, template="Is it so? {text} Say.")
    with pytest.warns(FeatureStoreWarning, match="reads only the prompt"):
        response = monitor.generate(PROMPT, max_new_tokens=3)
    assert [event.score for event in response] == close([score_of(monitor, PROMPT)] * 3)
    assert score_of(monitor, response.input_ids) == close(response.score)


@pytest.mark.parametrize("where", ["reasoning", "NOT reasoning"])
def test_reasoning_is_told_from_the_answer_as_it_is_written(where):
    monitor, reply = (
        monitor_of(roles=None, fields={"token_where": where}),
        "<think>\n1 < 2\n</think>\n\nYes <",
    )
    with monitor.watch([CHAT[:2]]) as watch:
        dictate(monitor, watch.inputs, [reply])
    finished = monitor.score([*CHAT[:2], {"role": "assistant", "content": reply}])
    assert watch.scores == close([finished.chains[0]["score"]])
    assert watch.chains[0].scored.tokens["token"] == finished.tokens["token"]
    tested = monitor_of("max", roles=None, fields={"token_where": where, "live_threshold": -1e9})
    with tested.watch([CHAT[:2]]) as watch:
        dictate(tested, watch.inputs, [reply])
    events = watch.chains[0].events[: watch.chains[0].flagged_at + 1]
    assert "".join(event.token for event in events) == ("<think>" if where == "reasoning" else reply[:-4])


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_2", "gemma3"])
def test_turns_are_recovered_from_the_ids_of_real_templates(template):
    monitor = monitor_of(tokenizer=tokenizer_with(template))
    chats = [CHAT[1:], CHAT[1:2]] + [CHAT] * (template != "gemma3")  # which joins system and user
    with monitor.watch() as untold:
        dictate(monitor, batch([chat_ids(monitor.tokenizer, chat) for chat in chats]), ["Paris"] * 3)
    for chat, chain in zip(chats, untold.chains, strict=True):
        read = "".join(chain.scored.tokens["token"].to_pylist())
        assert read.replace("\ufffd", "") == "".join(m["content"] for m in chat).replace("😀", "") + "Paris"


def test_ids_that_are_no_conversation_are_refused_and_so_is_a_second_bos():
    monitor = monitor_of()
    tokenizer, with_tool = monitor.tokenizer, [*CHAT[:3], {"role": "system", "content": "4"}, CHAT[3]]
    for ids in (tokenizer(PROMPT).input_ids, chat_ids(tokenizer, with_tool)):
        with pytest.raises(InputError, match=r"watch\.inputs"), monitor.watch():
            monitor.model.generate(**batch([ids]), max_new_tokens=2)
    with monitor.watch(with_tool) as watch:
        dictate(monitor, watch.inputs, ["Yes"])
    assert watch.scores == close([score_of(monitor, [*with_tool, {"role": "assistant", "content": "Yes"}])])
    with pytest.raises(InputError, match="2 beginning-of-text"):
        monitor.score([0, *chat_ids(tokenizer, CHAT)])


def test_it_stops_at_the_first_score_above_the_live_threshold():
    chats, free = [CHAT[1:2], CHAT[3:]], monitor_of("max", roles=None)
    scores = [[event.score for event in free.generate(chat, max_new_tokens=12)] for chat in chats]
    high = int(scores[1][-1] > scores[0][-1])
    threshold = (scores[0][-1] + scores[1][-1]) / 2
    at = int(np.argmax(np.array(scores[high]) > threshold))
    assert at < 10
    monitor = monitor_of("max", roles=None, fields={"live_threshold": threshold, "threshold": -1e9})
    response = monitor.generate(chats[high], max_new_tokens=12, stop_on_flag=True)
    assert [event.flagged for event in response] == [False] * at + [True]
    assert (response.flagged_at, response.prompt_flagged) == (at, False)
    assert len(list(monitor.generate(chats[high], max_new_tokens=12))) == 12

    with monitor.watch(chats) as watch:
        output = monitor.model.generate(
            **watch.inputs, max_new_tokens=12, stopping_criteria=[watch.stop_on_flag]
        )
    assert watch.flagged == [high == 0, high == 1] and watch.chains[high].flagged_at == at
    assert (len(watch.chains[high].events), len(watch.chains[1 - high].events)) == (at + 2, 12)
    assert [chain["score"] for chain in monitor.score(output).chains] == close(watch.scores)


def test_a_flag_inside_the_prompt_stays_up_even_if_nothing_is_written():
    so_far = monitor_of("last").score(CHAT).tokens["so_far"].to_numpy()
    monitor = monitor_of("last", fields={"live_threshold": so_far.max() - 0.01})
    (event,) = response = monitor.generate(CHAT, stop_on_flag=True)
    assert event.flagged and event.score < response.threshold and response.prompt_flagged

    def only_the_end(_module, _args, logits):
        logits[..., 1] = 1e9

    with monitor.model.lm_head.register_forward_hook(only_the_end):
        (event,) = monitor.generate(CHAT)
    assert (event.token, event.flagged, event.score) == ("", True, close(so_far[-1]))


def test_an_unfinished_line_is_not_flagged():
    monitor = monitor_of("rows", kind="steps", read="span", fields={"live_threshold": -1e9})
    with monitor.watch("Sums?") as watch:
        dictate(monitor, watch.inputs, [REPLY])
    events = watch.chains[0].events
    assert (
        watch.chains[0].flagged_at == next(at for at, event in enumerate(events) if "\n" in event.token) > 1
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 7},
        {"return_dict_in_generate": True},
    ],
)
def test_two_monitors_follow_other_ways_of_generating(settings):
    one, other = monitor_of(), monitor_of("pool=mean")
    torch.manual_seed(0)
    with one.watch([CHAT, CHAT[:2]]) as first, other.watch() as second:
        output = one.model.generate(**first.inputs, max_new_tokens=4, **settings)
    ids = getattr(output, "sequences", output)
    for monitor, watch in ((one, first), (other, second)):
        assert [chain["score"] for chain in monitor.score(ids).chains] == close(watch.scores)
    if ids is not output:
        (cache,) = (value for value in output.values() if hasattr(value, "reorder_cache"))
        assert cache.get_seq_length() == ids.shape[1] - 1


def test_sampling_is_seeded_the_context_ends_it_and_the_model_is_free_between_tokens():
    monitor = monitor_of(kind="statements")
    one, again, other = (
        list(monitor.generate(PROMPT, max_new_tokens=5, temperature=1, seed=s)) for s in (1, 1, 2)
    )
    assert one == again != other
    for event, expected in zip(monitor.generate(PROMPT, temperature=1, seed=1), one, strict=False):
        assert event == expected and not torch.is_inference_mode_enabled()
        monitor.score("Lodz")
    paused = monitor.generate(PROMPT, max_new_tokens=5, temperature=1, seed=1)
    assert next(paused) == one[0]
    response = monitor.generate("?" * 508)
    assert len(list(response)) == 3 and len(response.input_ids) == 512
    assert paused.events == one[:1] and list(paused) == one[1:]


def test_what_cannot_be_followed_is_refused():
    monitor = monitor_of(kind="statements")
    inputs = batch([[0, 50, 51, 50, 51, 50], [0, 52]])
    right = {name: value.flip(1) for name, value in inputs.items()}
    for cause, given in (("beam search", {**inputs, "num_beams": 2}), ("on the right", right)):
        with pytest.raises(InputError, match=cause), monitor.watch():
            monitor.model.generate(**given, max_new_tokens=3)
    with pytest.raises(InputError, match="assisted"), monitor.watch():
        monitor.model.generate(inputs["input_ids"][:1], prompt_lookup_num_tokens=2, max_new_tokens=6)
    with pytest.warns(FeatureStoreWarning, match="Nothing was watched"), monitor.watch() as watch:
        pass
    with pytest.raises(InputError, match="inside `with"):
        monitor.model.generate(**inputs, max_new_tokens=2, stopping_criteria=[watch.stop_on_flag])
    for cause, trained, prompt in (
        ("only once the text is finished", {"fields": {"token_where": "from_end <= 3"}}, CHAT),
        ("only after the response", {"read": "last"}, CHAT),
        ("regex", {"read": "regex:a"}, CHAT),
        ("nothing to respond to", {}, CHAT[:3]),
        ("use Monitor.watch", {}, [CHAT, CHAT]),
        ("is empty", {}, " "),
        ("no room", {}, "?" * 600),
    ):
        with pytest.raises(InputError, match=cause):
            monitor_of(**trained).generate(prompt)


def test_no_threshold_is_used_for_another_reading():
    without = {"live_threshold": None, "threshold": 0.25}
    for trained, prompt in (
        ({}, CHAT),
        ({"kind": "steps", "read": "span"}, "Sums?"),
        ({"read": "span", "roles": None}, CHAT),  # its earlier reply is tested too
    ):
        with pytest.raises(InputError, match="live threshold"):
            monitor_of("rows", fields=without, **trained).generate(prompt)
    assert monitor_of("rows", fields=without, read="span", roles=None).generate(CHAT[:2]).threshold == 0.25

    monitor = monitor_of(roles=["user"], fields={"live_threshold": -1e9})
    *_, last = response = monitor.generate(CHAT, roles="user,assistant", max_new_tokens=3)
    assert (response.threshold, response.flagged, last.flagged) == (None, None, None)
    assert last.score == close(score_of(monitor, response.input_ids, roles="user,assistant"))
    with pytest.raises(InputError, match="--roles"):
        monitor.generate(CHAT, roles="user,assistant", stop_on_flag=True)


def dictated(monitor, reply):
    """A hook under which the decoder writes this text, and then the end token."""
    wanted = iter([*monitor.tokenizer(reply, add_special_tokens=False).input_ids, 1, 1])

    def force(_module, _args, logits):
        logits[..., next(wanted)] = 1e9

    list(monitor.generate("?", max_new_tokens=1))  # the decoder checks itself first
    return monitor.model.lm_head.register_forward_hook(force)


@pytest.mark.parametrize("read", ["span", "every"])
@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        (" Paris\nQü: 12", " Paris"),
        (" Paris\nQ 12\nQü:", " Paris\nQ 12"),
        (" Paris\nQ", " Paris\nQ"),
        (" is\nQü:", " is"),
    ],
)
def test_the_tokens_of_a_stop_string_are_never_scored(read, reply, kept):
    training = {**monitor_of().probe.training}
    training["query"] = {**training["query"], "train": "d" if read == "every" else "d:response"}
    trained = {"kind": "responses", "read": read, "stop": ["\nQü:"]}
    fields = {"training": training, "live_threshold": -1e9, "threshold": -1e9}
    monitor = monitor_of("mean", fields=fields, **trained)
    with dictated(monitor, reply):
        events = list(response := monitor.generate("Sums?"))
    assert events == response.events and response.text == kept and events[-1].flagged

    ids, first = monitor.tokenizer("Sums?" + kept).input_ids, response.prompt_tokens
    rows = [first - 1, first, *range(first + 1, len(ids) - 1), len(ids) - 1] if read == "every" else [-1]
    expected = plain_score(monitor.probe, plain_pass(monitor.model, ids)[rows, LAYER])
    with monitor.watch("Sums?") as watch:
        output = dictate(monitor, watch.inputs, [reply])
    offline = [score_of(monitor, output, prompt_tokens=first), score_of(monitor, "Sums?\n" + reply)]
    assert [events[-1].score, *watch.scores, *offline] == close([expected] * 4)
    assert (response.input_ids, watch.chains[0].text) == (ids, kept)
    told = any("stop string" in note for note in monitor.score("Sums?\n" + reply).warnings)
    assert told == (reply != kept)


@pytest.mark.parametrize(("trained", "prompt"), TRAININGS)
def test_every_event_has_the_score_of_its_token_ids_from_the_first_on(trained, prompt):
    monitor = monitor_of("mean", **trained)
    with monitor.watch([prompt]) as watch:
        dictate(monitor, watch.inputs, ["ü 1"])
    (chain,) = watch.chains
    for count, event in enumerate(chain.events, start=chain.prompt_tokens + 1):
        offline = score_of(monitor, chain.input_ids[:count], prompt_tokens=chain.prompt_tokens)
        assert event.score == close(offline)


def test_it_tells_of_a_chain_that_is_too_long_or_flagged_only_once_finished():
    band = {"shortest": 1, "longest": 5, "n_positive": 9, "n_negative": 9, "auc": 0.9, "fpr": 0.05}
    monitor = monitor_of(fields={"per": "chain", "by_length": [band], "threshold": -1e9})
    response = monitor.generate(CHAT, max_new_tokens=2)
    with pytest.warns(FeatureStoreWarning, match="at most 5 read points"):
        assert not any(event.flagged for event in response)
    assert "As a finished text it is flagged" in response.verdict()
    assert monitor.score(CHAT).warnings == response.warnings != monitor.score("a").warnings


@pytest.mark.parametrize(
    "trained", [{"fields": {"token_where": "NOT reasoning"}}, {"kind": "responses", "chat": True}]
)
def test_a_late_closing_tag_changes_the_live_score_as_it_does_the_finished_one(trained):
    monitor, reply = monitor_of("mean", **trained), "12 </think> is </think> 7"
    with monitor.watch([CHAT[1:2]]) as watch:
        dictate(monitor, watch.inputs, [reply])
    assert watch.scores == close([score_of(monitor, [CHAT[1], {"role": "assistant", "content": reply}])])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "prompt"), [*TRAININGS, ({"fields": {"token_where": "NOT reasoning"}}, CHAT)]
)
def test_live_and_offline_scores_agree_on_awkward_replies(trained, prompt):
    pieces = ["\n", " ", "ü", "😀", "Q", ":", "\nQ:", " is", "12", "<think>", "</think>", "<", "</s>"]
    stop = {"stop": ["\nQ:"]} if trained.get("kind") == "responses" else {}
    monitor, rng = monitor_of("softmax", **trained, **stop), np.random.default_rng(0)
    replies = ["a" + "".join(rng.choice(pieces, rng.integers(1, 8))) for _ in range(24)]
    with monitor.watch([prompt] * len(replies)) as watch:
        output = dictate(monitor, watch.inputs, replies)
    offline = monitor.score(output, prompt_tokens=watch.chains[0].prompt_tokens).chains
    for reply, live, finished in zip(replies, watch.chains, offline, strict=True):
        assert live.score == close(finished.score), reply
        assert live.scored.chains[0].passages == finished.passages, reply
        if "</s>" not in reply and (reply == reply.rstrip() or trained.get("kind") != "responses"):
            if prompt is CHAT:
                text = [*CHAT, {"role": "assistant", "content": reply}]
            else:
                text = prompt + "\n" * (prompt[-1] in "?.") + reply
            scored = monitor.score(text)
            if scored.tokens["token"] == live.scored.tokens["token"]:  # text may tokenise otherwise
                assert live.score == close(scored.chains[0].score), reply
