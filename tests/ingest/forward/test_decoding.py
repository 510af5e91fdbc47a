"""The decoder against plain passes over each whole text."""

import numpy as np
import pytest
import torch
from forward_tools import quick_only
from tiny_models import ARCHITECTURES, make_model, plain_logprobs, plain_pass

from featurestore import InputError
from featurestore.utils import progress
from ingest.forward.batching.cache import Cache
from ingest.forward.decoding import Decoder, Hook, Rewind, Tap

IN_LOCKSTEP = {"llama4", "bloom", "mamba"}


def greedy(prompt, n):
    """Returns the whole text, and the log-probabilities from which each new token was chosen."""
    ids, logprobs = list(prompt), []
    logits = yield prompt
    while True:
        logprobs.append(logits.log_softmax(-1).cpu().numpy())
        if len(logprobs) == n:
            return ids, np.stack(logprobs)
        ids.append(int(logits.argmax()))
        logits = yield ids[-1:]


def prompts(lengths=(1, 2, 2, 5, 20, 50)):
    """Longer than the sliding windows, of uneven lengths, with a shared opening and a repeat."""
    rng = np.random.default_rng(0)
    opening = rng.integers(2, 400, 11).tolist()
    texts = [opening + rng.integers(2, 400, length).tolist() for length in lengths]
    return [*texts, texts[1], [7]]


def results_of(decoder, work):
    results = dict(decoder.run(work))
    return [results[at] for at in range(len(work))]


def assert_plain(decoder, texts=None, n_tokens=lambda at: 2 + at):
    work = [greedy(prompt, n_tokens(at)) for at, prompt in enumerate(texts or prompts())]
    for at, (ids, logprobs) in enumerate(results_of(decoder, work)):
        np.testing.assert_allclose(logprobs, plain_logprobs(decoder.model, ids)[-n_tokens(at) :], atol=2e-4)


def passes_of(decoder):
    """The shapes of the model's inputs from now on, after the decoder's own trial."""
    results_of(decoder, [greedy([2], 1)])
    shapes = []
    decoder.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(args[0].shape)
    )
    return shapes


@pytest.mark.parametrize("architecture", quick_only(ARCHITECTURES, "llama", "sliding", "bloom"))
def test_each_step_equals_a_plain_pass(architecture):
    decoder = Decoder(make_model(architecture), 16, print)
    shapes = passes_of(decoder)
    assert_plain(decoder)
    assert any(shape[0] > 1 for shape in shapes) == (architecture in IN_LOCKSTEP)


def test_a_rotary_scale_that_changes_with_the_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 14}
    model = make_model(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    work = [greedy(prompt, 6) for prompt in prompts()]
    for ids, logprobs in results_of(Decoder(model, None, print), work):
        expected = [plain_logprobs(model, ids[:stop])[-1] for stop in range(len(ids) - 5, len(ids) + 1)]
        np.testing.assert_allclose(logprobs, expected, atol=2e-4)


@pytest.mark.parametrize("architecture", ["llama", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_rows_come_and_go_and_outgrow_their_room(architecture):
    lengths = np.random.default_rng(1).integers(1, 130, 30)
    assert_plain(Decoder(make_model(architecture), 12, print), prompts(lengths), lambda at: 1 + at * 7 % 45)


@pytest.mark.slow
def test_memory_stays_in_its_budget_when_every_row_is_long(monkeypatch):
    held, release = [], Cache.release

    def measuring(cache, row):
        held.append(sum(tensor.nbytes for page in set(cache.page_of.values()) for tensor in page.tensors))
        release(cache, row)

    monkeypatch.setattr(Cache, "release", measuring)
    budget = 700 * 3 * 2 * 16 * 4  # tokens, layers, keys and values, their width, bytes
    assert_plain(Decoder(make_model(), None, print, budget), n_tokens=lambda _: 100)
    assert budget / 2 < max(held) <= budget


def test_a_prefix_and_the_samples_of_a_prompt_are_computed_once():
    decoder = Decoder(make_model(), None, print)
    shapes, opening = passes_of(decoder), list(range(2, 30))
    assert_plain(decoder, [[*opening, 40], *[[*opening, *range(50, 70)]] * 3], lambda at: 1 + at)
    assert [shape[1] for shape in shapes[:-4]] == [29, 20, 3, 2, 2, 1]  # the rest are the plain passes


@pytest.mark.parametrize("architecture", quick_only(["llama", "sliding", "gpt2", "gpt_oss"], "llama"))
def test_a_text_that_repeats_itself_takes_few_passes(architecture):
    """It fills the context, and departs from the guess now and then: by another token, two at once, or going back."""
    text = ([*range(10, 21)] * 8 + [*range(30, 35)] * 14)[:150]
    logprobs, states = {}, {}

    def writer():
        at, logits = 3, (yield text[:3])
        while at < len(text):
            logprobs[at - 1], count = logits.log_softmax(-1).numpy(), 1 + (at == 50)
            step = Rewind(at - 2, text[at - 2 : at + 1]) if at == 70 else text[at : at + count]
            logits, at = (yield step), at + count

    decoder = Decoder(make_model(architecture, context=len(text)), None, print)
    shapes = passes_of(decoder)
    tap = Tap((0, 2, 3), "residual", lambda at, heard: states.update({at: heard.numpy().copy()}))
    list(decoder.run([writer(), greedy([7, 8], 20)], [tap]))
    assert len(shapes) < len(text) / 2
    assert len(logprobs) == len(text) - 4
    expected = plain_logprobs(decoder.model, text)[list(logprobs)]
    np.testing.assert_allclose(list(logprobs.values()), expected, atol=2e-4)
    expected = plain_pass(decoder.model, text)[list(states)][:, [0, 2, 3]]
    np.testing.assert_allclose(list(states.values()), expected, atol=2e-4)


def test_a_finished_row_makes_way_at_once():
    decoder = Decoder(make_model(), 2, print)
    shapes = passes_of(decoder)
    assert_plain(decoder, [[2], [3], [4], [5]], lambda at: 2 if at else 6)
    assert [shape[1] for shape in shapes[:-4]] == [2] * 6


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_hooks_read_and_change_their_own_row(architecture):
    model, heard = make_model(architecture), {}

    def read(position, states):
        heard.update(enumerate(states.numpy(), position))

    decoder, prompt = Decoder(model, 8, print), prompts()[4]
    hooks = [[], [Hook(1, "residual", lambda _, states: states + 1)], [Hook(2, "residual", read, True)], []]
    futures = [decoder.add(greedy(prompt, 4), row_hooks) for row_hooks in hooks]
    while decoder.n_rows:
        decoder.step()
    for at in (0, 2, 3):
        ids, logprobs = futures[at].result()
        np.testing.assert_allclose(logprobs, plain_logprobs(model, ids)[-4:], atol=2e-4)
    np.testing.assert_allclose([heard[at] for at in range(len(ids))], plain_pass(model, ids)[:, 2], atol=2e-4)
    layer = model.model.layers[0] if architecture == "llama" else model.backbone.layers[1]
    ids, logprobs = futures[1].result()
    with layer.register_forward_hook(lambda _module, _args, output: output + 1):
        np.testing.assert_allclose(logprobs, plain_logprobs(model, ids)[-4:], atol=2e-4)


@pytest.mark.parametrize("architecture", ["sliding", "mamba"])
def test_a_writer_goes_on_from_an_earlier_token(architecture):
    def writer(prompt, n_kept):
        yield prompt
        yield [5, 6, 7]
        return (yield Rewind(n_kept, [8, 9])).log_softmax(-1).numpy()

    model, cases = make_model(architecture), list(zip(prompts(), [12, 14, 3, 19], strict=False))
    work = [writer(*case) for case in cases]
    for (prompt, n_kept), logprobs in zip(cases, results_of(Decoder(model, None, print), work), strict=True):
        ids = [*[*prompt, 5, 6, 7][:n_kept], 8, 9]
        np.testing.assert_allclose(logprobs, plain_logprobs(model, ids)[-1], atol=2e-4)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_rows_are_added_and_cancelled_and_fail_alone(architecture):
    def failing():
        yield [2, 3]
        raise KeyError("its own")

    decoder, texts = Decoder(make_model(architecture), None, print), prompts()
    endless, failed, first = map(decoder.add, (greedy(texts[0], 400), failing(), greedy(texts[1], 9)))
    badly_hooked = decoder.add(greedy(texts[1], 400), [Hook(1, "residual", lambda *_: 1 / 0)])
    for _ in range(3):
        decoder.step()
    late = decoder.add(greedy(texts[4], 3))
    assert endless.cancel()
    for _ in range(30):
        decoder.step()
    assert decoder.n_rows == 0
    assert isinstance(failed.exception(), KeyError)
    assert isinstance(badly_hooked.exception(), ZeroDivisionError)
    for ids, logprobs in (first.result(), late.result()):
        np.testing.assert_allclose(logprobs, plain_logprobs(decoder.model, ids)[-len(logprobs) :], atol=2e-4)


def test_a_waiting_row_that_is_cancelled_leaves_at_once():
    decoder = Decoder(make_model(), 1, print)
    futures = [decoder.add(greedy([token], 9)) for token in range(2, 6)]
    decoder.step()
    futures[2].cancel()
    decoder.step()
    assert decoder.n_rows == 3


def test_a_prompt_that_alone_runs_out_of_memory_fails_alone():
    decoder = Decoder(make_model(), 16, print)
    passes_of(decoder)

    def limited(_, args):
        if (args[0] == 399).any():
            raise torch.OutOfMemoryError("out of memory")

    futures = [decoder.add(greedy(prompt, 3)) for prompt in ([2, 3], [4, 399], [5, 6])]
    with decoder.model.get_input_embeddings().register_forward_pre_hook(limited):
        while decoder.n_rows:
            decoder.step()
    assert [type(future.exception()) for future in futures] == [type(None), InputError, type(None)]
    assert (decoder.limits.rows, decoder.limits.prompt_tokens) == (16, 16)


def test_progress_counts_tokens_before_any_row_ends(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_EVERY_SECONDS", 0)
    with progress.progress("Generating", 1, "responses"):
        results_of(Decoder(make_model(), None, print), [greedy([2, 3, 4], 5)])
    assert "0/1 responses, 4 tokens" in capsys.readouterr().err


def test_cudnn_attention_is_off_while_decoding():
    model, enabled = make_model(), []
    model.model.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    results_of(Decoder(model, None, print), [greedy([2, 3], 2)])
    assert set(enabled) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("room", [8, 0])
def test_passes_are_halved_until_they_fit(room):
    said = []
    decoder = Decoder(make_model(), 64, said.append)
    passes_of(decoder)

    def limited(_, args):
        if args[0].shape[1] > room:
            raise torch.OutOfMemoryError("out of memory")

    work = [greedy(prompt, 3) for prompt in prompts((1, 2))]
    with decoder.model.model.layers[1].register_forward_pre_hook(limited):
        if not room:
            with pytest.raises(InputError, match="single prompt"):
                results_of(decoder, work)
            return
        results = results_of(decoder, work)
    assert "Out of memory" in said[0]
    for ids, logprobs in results:
        np.testing.assert_allclose(logprobs, plain_logprobs(decoder.model, ids)[-3:], atol=2e-4)
