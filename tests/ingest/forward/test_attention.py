"""Long chains and trees: the plain pass's states, with no tensor of tokens × tokens."""

import numpy as np
import pytest
import torch
from forward_tools import expected, extract, items_of, quick_only
from tiny_models import make_model, relative_error
from torch.utils._python_dispatch import TorchDispatchMode

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def long_chains(length, endings):
    rng = np.random.default_rng(0)
    prefix = rng.integers(2, 400, length).tolist()
    chains = [prefix + rng.integers(2, 400, 20).tolist() for _ in range(endings)]
    chains += [prefix[: length // 3] + [5] * 9] * (endings > 1)  # leaves the path far up
    return items_of(chains, lambda n: [(n // 2, n // 2), (n - 5, n - 1)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("endings", [1, 3])
@pytest.mark.parametrize("architecture", quick_only(["llama", "sliding", "gemma2", "gpt_oss"], "sliding"))
def test_long_chains_give_the_plain_states(architecture, endings, device):
    model, items = make_model(architecture, context=4096).to(device), long_chains(2100, endings)
    found, said = extract(model, items, [1, 3], budget=4096, fixed_lengths=device == "cuda" or endings > 1)
    assert relative_error(found, expected(model, items)[:, [1, 3]]) < 1e-4
    assert not said


class Largest(TorchDispatchMode):
    """The most values of any tensor that an operation makes."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        self.size = max(self.size, made.numel() if isinstance(made, torch.Tensor) else 0)
        return made


@pytest.mark.slow
@pytest.mark.parametrize("endings", [1, 2])
@pytest.mark.parametrize("architecture", ["llama", "sliding", "gpt_oss"])
def test_no_tensor_grows_with_the_square_of_the_length(architecture, endings):
    model = make_model(architecture, context=8192, decoder_layers=2, num_attention_heads=2)
    with Largest() as largest:
        extract(model, long_chains(6000, endings), [2], budget=8192)
    assert 6000 * 32 <= largest.size < 6000**2 / 4


def test_soft_capping_is_kept_whichever_kernel_the_model_was_loaded_with():
    """Some versions of transformers load Gemma 2 with SDPA, which leaves the cap out."""
    model, items = (
        make_model("gemma2", attn_logit_softcapping=0.05),
        long_chains(30, 2),
    )
    wanted = expected(model, items)
    uncapped = make_model("gemma2", attn_logit_softcapping=None)
    assert relative_error(expected(uncapped, items), wanted) > 0.01
    model.config._attn_implementation = "sdpa"
    assert relative_error(extract(model, items)[0], wanted) < 1e-4
    assert model.config._attn_implementation == "sdpa"
