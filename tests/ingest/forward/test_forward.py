"""The fast forward pass against a plain `output_hidden_states=True` pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from forward_tools import LAYERS, branching, expected, extract, items_of, quick_only
from support import SMOL
from tiny_models import ARCHITECTURES, load, make_model, plain_states, relative_error, save_model

import featurestore
import ingest
from featurestore import InputError
from ingest.datasets.builtin import GENERATORS
from ingest.forward.extractor import Extractor
from ingest.forward.self_check import TOLERANCE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", quick_only(ARCHITECTURES, "llama", "sliding", "bloom"))
def test_any_batch_size_and_order_gives_the_plain_states(architecture, device):
    model, items = make_model(architecture).to(device), branching()
    wanted = expected(model, items)
    for seed, budget in enumerate([1, 40, 4096]):
        shuffled = [items[index] for index in np.random.default_rng(seed).permutation(len(items))]
        found, said = extract(model, shuffled, budget=budget)
        assert relative_error(found, wanted) < 1e-4
    # Falling back would also give the right states, so it must not happen without need.
    assert ("Falling back" in said) == (architecture in ("bloom", "mamba"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("layers", [[0], [2], [3], [1, 3]])
def test_only_the_last_layer_has_the_final_norm(architecture, layers):
    model, items = make_model(architecture), branching(5)
    found, said = extract(model, items, layers)
    assert relative_error(found, expected(model, items)[:, layers]) < 1e-4
    assert not said


@pytest.mark.slow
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


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "bloom"])
def test_fixed_lengths_are_few_and_change_no_state(architecture):
    model, lengths = make_model(architecture, context=150), set()
    rng = np.random.default_rng(0)
    items = items_of([[5, *rng.integers(2, 400, n)] for n in range(10, 150, 3)], lambda n: [(n // 2, n - 1)])
    wanted = expected(model, items)
    extractor, found = (
        Extractor(model, LAYERS, "residual", 256, print, fixed_lengths=True),
        np.empty_like(wanted),
    )
    extractor.run(items, found)  # with its comparisons, which are not padded
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    extractor.run(items, found)
    assert relative_error(found, wanted) < 1e-4
    assert lengths <= {64, 128, 150, 192, 256}
    assert bool(extractor.fallbacks) == (architecture == "bloom")


def test_a_chain_that_does_not_fit_fails_at_once_and_leaves_the_batch_size():
    items, said = items_of([[3] * 60, [3] * 59 + [4], [5] * 4], lambda n: [(n - 1, n - 1)]), []
    extractor = Extractor(with_room_for(40), LAYERS, "residual", 256, said.append)
    with pytest.raises(InputError, match="single chain of 60 tokens"):
        extractor.run(items, np.empty((3, 4, 32), "f4"))
    assert (extractor.budget, said) == (256, [])


@pytest.mark.cuda
def test_on_cuda_an_ingest_is_in_bfloat16(tmp_path):
    folder = save_model(tmp_path / "model")
    ingest.run("cot_chains", store=tmp_path / "store", model=folder, n=120, device="cuda")
    store, (model, tokenizer) = featurestore.open(tmp_path / "store"), load(folder, dtype="bfloat16")
    assert store.datasets()[0]["dtype"] == "bfloat16"
    wanted = plain_states(store, "cot_chains", model.cuda(), tokenizer)
    assert relative_error(store.select().array(), wanted) < TOLERANCE[torch.bfloat16]
