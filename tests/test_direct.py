"""Blocks computed straight from their weights, against transformers' own pass."""

import numpy as np
import pytest
import torch
from test_forward import expected, extract, items_of
from tiny_models import make_model, relative_error

from ingest import direct, packing

MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with wide heads": ("llama", {"head_dim": 12, "num_key_value_heads": 4}),
    "scaled rotary": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    "mistral": ("sliding", {"sliding_window": 64}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
}


def bushy(n=120):
    """Short chains with many shared prefixes, each read at its end, its start, and as a mean."""
    rng = np.random.default_rng(0)
    chains = [[5, *rng.integers(2, 6, rng.integers(1, 12))] for _ in range(n)]
    return items_of(chains, lambda length: [(length - 1, length - 1), (0, 0), (length // 2, length - 1)])


def disturbed(architecture="llama", **settings):
    """Biases start at 0 and norms at 1, where leaving them out would not show."""
    model, generator = make_model(architecture, **settings), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.fixture
def calls(monkeypatch):
    seen, real = [], direct.layer_states
    monkeypatch.setattr(direct, "layer_states", lambda *given: seen.append(given) or real(*given))
    return seen


@pytest.mark.parametrize("layers", [[0, 1, 2, 3], [0], [2], [1, 3]])
@pytest.mark.parametrize("name", MODELS)
def test_direct_blocks_give_the_plain_states(name, layers, calls):
    model, items = disturbed(MODELS[name][0], **MODELS[name][1]), bushy()
    wanted = expected(model, items)[:, layers]  # this leaves transformers' hooks on the model
    found, said = extract(model, items, layers, budget=200)
    assert relative_error(found, wanted) < 1e-5
    assert len(calls) > 1 and not said


def hooked(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output + 1e-5)


def patched(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda states, forward=mlp.forward: forward(states) * 2


def adapted(model):
    import peft

    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


def with_gelu(model):
    model.model.layers[2].mlp.act_fn = torch.nn.GELU()


@pytest.mark.parametrize("change", [hooked, patched, adapted, with_gelu, torch.nn.Module.double])
def test_a_changed_model_runs_its_own_code(change, calls):
    model, items = disturbed(), bushy(60)
    change(model)
    found, said = extract(model, items)
    assert relative_error(found, expected(model, items)) < 1e-5
    assert not calls and not said


def test_a_change_that_cannot_be_seen_is_caught_by_the_comparison(calls, monkeypatch):
    model, items = disturbed(), bushy()
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, rows: self.down_proj(self.up_proj(rows)))
    found, said = extract(model, items)
    assert relative_error(found, expected(model, items)) < 1e-5
    assert calls and "the model's own code" in said and "padded" not in said


@pytest.mark.parametrize("lanes", [2, 3, 4])
def test_each_lane_gets_as_many_trees_of_like_size(lanes):
    items = bushy(300)
    trees = list(packing.trees(items, 230, lanes))
    sizes = [tree.ids.size for tree in trees]
    assert len(trees) % lanes == 0 and min(sizes) > 0.7 * max(sizes) and max(sizes) <= 230 + 12
    assert sorted(id(item) for tree in trees for item in tree.items) == sorted(map(id, items))
