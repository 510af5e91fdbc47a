"""A reply's text as it grows, and its tokens, against decoding the whole and OpenAI's formula."""

import numpy as np
import pytest
import torch
from tiny_models import make_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from featurestore import InputError
from ingest.forward.sampling import Sampling
from ingest.monitoring.replies import Reply, ReplyOptions


def with_byte_fallback():
    """As Llama 2's and Gemma's: a rare character is spelt in bytes, which are decoded as one run."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", " "]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(259), strict=True)), [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make", [make_tokenizer, with_byte_fallback])
def test_certain_text_is_never_taken_back_and_ends_at_the_first_stop(make):
    tokenizer, rng, stops = make(), np.random.default_rng(0), ["aab", "語😀", " is b"]
    texts = ["".join(rng.choice(["a", "b", "語", "😀", " is", " ", "ü"], 14)) for _ in range(60)]
    for text in [*texts, "語" * 20, "b語", "b is "]:
        expected = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        reply = Reply(tokenizer, stops)
        for token in tokenizer.encode(text, add_special_tokens=False):
            reply.add(token)
            assert expected.startswith(reply.text[: reply.n_certain])
            assert len(reply.text) - reply.n_certain < len(" is b")
            if reply.is_stopped:
                break
        reply.end()
        assert (reply.text[: reply.n_certain], reply.is_stopped) == (expected, expected != text)


def test_special_tokens_are_left_out_and_a_cut_character_is_replaced():
    tokenizer = make_tokenizer()
    reply = Reply(tokenizer, [])
    for token in tokenizer.encode("a<|user|>b😀")[:-1]:
        reply.add(token)
    assert reply.text == "ab"
    reply.end()
    assert reply.text == "ab\ufffd"


def test_penalties_and_biases_follow_openais_formula():
    options = ReplyOptions(Sampling(), 0, 99, (), 0.3, 0.7, {2: 1.5, 4: -100})
    draw, counts, rng = options.drawer([1, 1, 3]), np.zeros(6), np.random.default_rng(0)
    for logits in rng.normal(size=(40, 6)):
        expected = np.argmax(logits + np.array([0, 0, 1.5, 0, -100, 0]) - 0.3 * counts - 0.7 * (counts > 0))
        assert draw(torch.tensor(logits, dtype=torch.float32)) == expected
        counts[expected] += 1
    with pytest.raises(InputError, match="NaN"):
        draw(torch.full((6,), torch.nan))
