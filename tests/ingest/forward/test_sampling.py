"""Draws against the distribution that transformers' own logits processors leave."""

import numpy as np
import pytest
import torch
import transformers

from ingest.forward.sampling import Sampling

LOGITS = torch.tensor([0.0, 1.0, -1.0, -torch.inf, 2.0, 0.5, -0.3, 1.4])


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.7}, {"top_k": 3}, {"min_p": 0.4}, {"top_k": 4, "top_p": 0.8}, {"top_p": 0.01}]
)
def test_draws_follow_transformers(filters):
    warpers = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    scores = LOGITS[None] / 2
    for name, value in filters.items():
        scores = getattr(transformers, warpers[name])(value)(None, scores)
    wanted, draw = scores[0].softmax(0).numpy(), Sampling(2.0, **filters).drawer(0, [])
    shares = np.bincount([draw(LOGITS) for _ in range(3000)], minlength=8) / 3000
    np.testing.assert_allclose(shares, wanted, atol=0.025)
    np.testing.assert_array_equal(shares > 0, wanted > 0)


def test_the_repetition_penalty_counts_the_prompt_and_the_response():
    ids, draw = [4], Sampling(repetition_penalty=5.0).drawer(0, [4])
    penalty = transformers.RepetitionPenaltyLogitsProcessor(5.0)
    for _ in range(5):
        ids.append(int(penalty(torch.tensor([ids]), LOGITS[None].clone()).argmax()))
        assert draw(LOGITS) == ids[-1]
    assert len(set(ids)) > 3


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (None, Sampling()),
        ({"do_sample": True}, Sampling(1.0)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.95}, Sampling(0.6, 0.95)),
        ({"repetition_penalty": 1.1}, Sampling(repetition_penalty=1.1)),
    ],
)
def test_a_models_own_settings(config, wanted):
    assert Sampling.of(config and transformers.GenerationConfig(**config)) == wanted


def test_a_top_p_of_zero_leaves_the_likeliest():
    assert {Sampling(5.0, top_p=0).drawer(seed, [])(LOGITS) for seed in range(20)} == {4}


def test_logits_that_overflowed_do_not_hang_a_draw():
    assert Sampling(1.0, top_p=0.9).drawer(0, [])(LOGITS * torch.nan) in range(len(LOGITS))
