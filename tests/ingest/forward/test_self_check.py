"""What the comparison with a plain pass costs, and what it catches."""

import numpy as np
import pytest
import torch
from forward_tools import branching, bushy, expected, extract, items_of
from tiny_models import make_model, relative_error

from ingest.forward import self_check


def test_it_runs_no_deeper_and_no_further_than_the_job():
    model, seen = make_model(), []
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda _, args, index=index: seen.append((index, args[0].shape[1])))
    extract(model, items_of([[5] * 10 + [n] * 400 for n in (6, 7)], lambda n: [(19, 19)]), [1])
    assert len(seen) > 1 and {index for index, _ in seen} == {0}
    assert seen[0][1] == 30 and max(length for _, length in seen[1:]) == 20


def test_rounding_in_a_few_rows_does_not_reject_a_layout_but_a_fault_does():
    def is_rejected(model, rows, error):
        states = torch.ones(40, 3, 8)
        states[rows, 1] *= 1 + error
        return not self_check.difference(model, states, torch.ones(40, 3, 8)) <= self_check.tolerance(model)

    experts, dense, few, most = (
        make_model("mixtral").bfloat16(),
        make_model().bfloat16(),
        [3, 17],
        slice(15, 40),
    )
    assert [is_rejected(model, few, 0.1) for model in (experts, dense, make_model())] == [False, False, True]
    assert [is_rejected(model, few, 0.35) for model in (experts, dense)] == [False, True]
    assert all(is_rejected(model, most, 0.11) for model in (experts, dense))
    assert is_rejected(experts, few, torch.nan)


@pytest.mark.parametrize("ignores_positions", [False, True])
def test_a_bfloat16_mixture_of_many_experts_keeps_its_trees_unless_they_are_wrong(ignores_positions):
    model = make_model("mixtral", num_local_experts=64, intermediate_size=32).bfloat16()
    if ignores_positions:
        model.model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {**kwargs, "position_ids": None}), with_kwargs=True
        )
    said = extract(model, bushy(), budget=200)[1]
    assert ("differ from a plain pass" in said) == ignores_positions


def test_a_tree_past_llama_4s_scaling_threshold_is_not_used():
    model, items = make_model("llama4", floor_scale=48, attn_scale=0.02).bfloat16(), branching(20)
    assert max(len(item.ids) for item in items) < 48
    assert "place in the batch" in extract(model, items)[1]


def test_a_rotary_scale_that_follows_the_length_sees_the_whole_chain():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 20}
    model = make_model(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    items = branching()
    found, said = extract(model, items)
    assert relative_error(found, expected(model, items)) < 1e-4
    assert "one chain at a time" in said


@pytest.mark.parametrize("chains", [1, 6])
def test_a_model_whose_tokens_see_later_ones_is_run_uncut(chains):
    model = make_model("gemma3", use_bidirectional_attention=True)
    ids = np.random.default_rng(0).integers(2, 400, (chains, 24)).tolist()
    items = items_of(ids, lambda n: [(n - 8, n - 8)])
    found, said = extract(model, items)
    assert relative_error(found, expected(model, items)) < 1e-4
    assert "one chain at a time" in said
