"""The decoder against a loop that runs the whole text again for each token."""

from functools import partial

import numpy as np
import pytest
import torch
from tiny_models import ARCHITECTURES, make_model, plain_logprobs

from featurestore import InputError
from ingest.forward.decoding import Decoder
from ingest.forward.sampling import drawing


def greedy(prompt, n):
    logits, found = (yield prompt), []
    for _ in range(n):
        found.append(logits.log_softmax(-1).cpu().numpy())
        logits = yield [int(logits.argmax())]
    return found


def prompts():
    """Longer than the sliding windows, of uneven lengths, with a shared opening and a repeat."""
    rng = np.random.default_rng(0)
    opening = rng.integers(2, 400, 11).tolist()
    found = [opening + rng.integers(2, 400, length).tolist() for length in (1, 2, 2, 5, 20)]
    return [*found, found[1]]


def assert_plain(model, decoder):
    work = [partial(greedy, prompt, 2 + at) for at, prompt in enumerate(prompts())]
    found = {at: steps for batch in decoder.run(work, 8) for at, steps in batch.items()}
    for at, prompt in enumerate(prompts()):
        assert len(found[at]) == 2 + at
        for logprobs in found[at]:
            expected = plain_logprobs(model, prompt)[-1]
            np.testing.assert_allclose(logprobs, expected, atol=2e-4)
            prompt = [*prompt, expected.argmax()]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_step_equals_a_plain_pass(architecture):
    model = make_model(architecture)
    assert_plain(model, Decoder(model, None, print))


def test_a_rotary_scale_that_changes_with_the_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 14}
    model = make_model(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    assert_plain(model, Decoder(model, None, print))


def test_the_opening_is_run_once_and_finished_rows_are_dropped():
    model, shapes = make_model(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    work = [partial(greedy, [*range(2, 30), last], n) for last, n in ((40, 1), (41, 3), (41, 2))]
    list(Decoder(model, None, print).run(work, 8))
    assert shapes == [(1, 28), (2, 1), (3, 1), (2, 1), (1, 1)]


@pytest.mark.parametrize("room", [2, 0])
def test_a_batch_is_halved_until_it_fits(room):
    model, said = make_model(), []

    def limited(_, args):
        if len(args[0]) > room:
            raise torch.OutOfMemoryError("out of memory")

    model.model.embed_tokens.register_forward_pre_hook(limited)
    if room:
        assert_plain(model, Decoder(model, None, said.append))
        assert "Out of memory" in said[0]
    else:
        with pytest.raises(InputError, match="single prompt"):
            assert_plain(model, Decoder(model, None, said.append))


def test_draws_follow_the_tempered_distribution():
    logits, draw = torch.tensor([0.0, 1.0, -1.0, -torch.inf]), drawing(2.0, 0, "cpu")
    shares = np.bincount([draw(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, (logits / 2).softmax(0), atol=0.025)
