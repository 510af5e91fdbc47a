"""The fast forward pass against a plain `output_hidden_states=True` pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import SMOL
from tiny_models import ARCHITECTURES, load, make_model, plain_pass, relative_error

from featurestore import InputError
from ingest import packing
from ingest.builtin import GENERATORS
from ingest.forward import TOLERANCE, Extractor
from ingest.packing import Item

LAYERS = [0, 1, 2, 3]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def items_of(chains, reads):
    """`reads(length)` gives a chain's (first token, last token) pairs."""
    items, row = [], 0
    for ids in chains:
        starts, ends = np.array(reads(len(ids))).T
        items.append(Item(np.array(ids, dtype="int32"), starts, ends, np.arange(row, row + len(ends))))
        row += len(ends)
    return items


def branching(n=14, seed=0):
    """Chains of many lengths that share prefixes, repeat, and contain one another."""
    rng = np.random.default_rng(seed)
    chains = [rng.integers(2, 400, 30).tolist(), [7]]
    while len(chains) < n:
        stem = chains[rng.integers(len(chains))]
        chains.append(
            stem[: rng.integers(1, len(stem) + 1)] + rng.integers(2, 400, rng.integers(12)).tolist()
        )

    def reads(length):
        ends = rng.integers(length, size=3)
        return [(ends[0], ends[0]), (ends[1], ends[1]), (rng.integers(ends[2] + 1), ends[2])]

    return items_of([*chains, chains[0]], reads)


def expected(model, items, one_pass=plain_pass):
    rows = []
    for item in items:
        states = one_pass(model, item.ids)
        rows += [states[start : end + 1].mean(0) for start, end in zip(item.starts, item.ends, strict=True)]
    return np.stack(rows)


def extract(model, items, layers=LAYERS, site="residual", budget=None):
    """The states, and what the extractor said."""
    said = []
    out = np.full(
        (sum(len(item.rows) for item in items), len(layers), model.config.hidden_size), np.nan, "f4"
    )
    Extractor(model, layers, site, budget, said.append).run(items, out)
    return out, " ".join(said)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_batch_size_and_order_gives_the_plain_states(architecture, device):
    model, items = make_model(architecture).to(device), branching()
    wanted = expected(model, items)
    for seed, budget in enumerate([1, 40, 4096]):
        shuffled = [items[index] for index in np.random.default_rng(seed).permutation(len(items))]
        found, said = extract(model, shuffled, budget=budget)
        assert relative_error(found, wanted) < 1e-4
    # Falling back would also give the right states, so it must not happen without need.
    assert ("Falling back" in said) == (architecture in ("sliding", "gemma2", "bloom", "mamba"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("layers", [[0], [2], [3], [1, 3]])
def test_only_the_last_layer_has_the_final_norm(architecture, layers):
    model, items = make_model(architecture), branching(5)
    found, said = extract(model, items, layers)
    assert relative_error(found, expected(model, items)[:, layers]) < 1e-4
    assert not said


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_real_models(name):
    model, tokenizer = load(name)
    texts = [chain.text for kind in ("cot_chains", "capitals") for chain in GENERATORS[kind][0](4, 0).chains]
    items = items_of(tokenizer(texts[2:]).input_ids, lambda n: [(at, at) for at in range(n)])
    wanted = expected(model, items)
    found, said = extract(model, items, range(wanted.shape[1]))
    assert relative_error(found, wanted) < 1e-4
    assert not said


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_passes_stay_within_their_bound(dtype, device):
    model, items = make_model().to(device, dtype), branching()
    found, said = extract(model, items)
    assert relative_error(found, expected(model, items)) < TOLERANCE[dtype]
    assert not said


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("ignored", ["attention_mask", "position_ids"])
def test_a_model_that_silently_ignores_the_tree_is_caught(ignored, dtype):
    model = make_model("gpt2").to(dtype)
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, ignored: None}), with_kwargs=True
    )
    # The first batch is one long path, which needs no mask and so proves nothing.
    long = items_of([[3] * 90, [3] * 89], lambda n: [(n - 1, n - 1)])
    items = long + [replace(item, rows=item.rows + 2) for item in branching()]
    found, said = extract(model, items, budget=40)
    assert "differ from a plain pass" in said
    assert relative_error(found, expected(model, items)) < TOLERANCE[dtype]


def test_no_work_is_wasted():
    model, seen = make_model(), []
    items = items_of([[5, 6, 7, 8, 9, 9], [5, 6, 7, 3, 9], [5, 6, 4, 9]], lambda n: [(n - 2, n - 2)])
    extractor, out = Extractor(model, [1], "residual", None, print), np.empty((3, 1, 32), "f4")
    extractor.run(items, out)  # the first run also makes its comparisons
    for name, module in [*enumerate(model.model.layers), ("head", model.lm_head)]:
        module.register_forward_pre_hook(lambda _, args, name=name: seen.append((name, args[0].shape[:2])))
    extractor.run(items, out)
    assert seen == [(0, (1, 7))]  # 5 6 7 8 9, 3 and 4, through the first block alone


def test_chains_that_each_fill_a_batch_are_not_all_run_twice():
    model, passes = make_model(), []
    model.base_model.register_forward_pre_hook(lambda *_: passes.append(1))
    extract(model, items_of([[first] * 20 for first in range(2, 12)], lambda n: [(n - 1, n - 1)]), budget=8)
    assert len(passes) == 11


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "gpt_neox", "sliding", "opt"])
def test_attention_and_mlp_outputs_add_up_to_the_residual_stream(architecture):
    model, items = make_model(architecture), branching(6)
    attention, mlp = (extract(model, items, [1, 2], site)[0] for site in ("attention", "mlp"))
    residual = expected(model, items)
    assert relative_error(residual[:, :2] + attention + mlp, residual[:, 1:3]) < 1e-4


def test_the_mlp_site_is_not_the_attention_site():
    model, items = make_model(), branching(4)
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    assert not extract(model, items, [1], "mlp")[0].any()
    assert extract(model, items, [1], "attention")[0].all()


@pytest.mark.parametrize(
    ("architecture", "message"), [("bloom", "adds the residual"), ("mamba", "not found")]
)
def test_a_site_that_cannot_be_read_alone_is_refused(architecture, message):
    with pytest.raises(InputError, match=message):
        extract(make_model(architecture), branching(3), [1], "attention")


def with_room_for(tokens):
    def allocate(_, args):
        if args[0].shape[:2].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model = make_model()
    model.model.layers[1].register_forward_pre_hook(allocate)
    return model


def test_running_out_of_memory_halves_the_batch():
    items = branching(30)
    found, said = extract(with_room_for(70), items, budget=256)
    assert "Going on with 128 tokens" in said and "Falling back" not in said
    assert relative_error(found, expected(make_model(), items)) < 1e-4
    with pytest.raises(InputError, match="single chain"):
        extract(with_room_for(10), items)


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_holds_each_prefix_once(seed):
    items = branching(25, seed)
    (tree,) = packing.trees(items, 10_000)
    prefixes = {tuple(item.needed[:length]) for item in items for length in range(1, len(item.needed) + 1)}
    assert tree.ids.size == len(prefixes)
    for item, places in zip(tree.items, tree.places, strict=True):
        assert tree.ids[0, places].tolist() == item.needed.tolist()
        visible = [at for at in range(places[-1] + 1) if tree.subtree_ends[at] > places[-1]]
        assert visible == places.tolist()


@pytest.mark.parametrize("query_heads", [2, 4])
def test_attention_by_tiles_equals_attention_under_the_whole_mask(query_heads):
    from ingest import packing, tree_attention

    rng, zero = np.random.default_rng(0), np.zeros(1, dtype=np.int64)
    chains = [rng.integers(0, 3, rng.integers(2, 14)).astype(np.int32) for _ in range(90)]
    (batch,) = packing.trees([packing.Item(ids, zero, zero + len(ids) - 1, zero) for ids in chains], 10**6)
    mask = tree_attention.tree_mask(batch.subtree_ends, torch.float32, "cpu")
    parts = [
        torch.tensor(rng.normal(size=(1, heads, batch.ids.size, 8))).float() for heads in (query_heads, 2, 2)
    ]
    attend = torch.nn.functional.scaled_dot_product_attention
    with tree_attention.tiled(mask, batch.subtree_ends) as mode:
        found = attend(*parts, attn_mask=mask, enable_gqa=True)
    assert mode is not None
    torch.testing.assert_close(found, attend(*parts, attn_mask=mask, enable_gqa=True))
