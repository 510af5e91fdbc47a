"""A model and a tokenizer that need no download, for measuring a machine."""

from typing import Any

import torch
import transformers

from ingest.datasets.builtin import cot_chains
from ingest.models.devices import SPREAD, choose_device, gpu_gigabytes
from ingest.models.resolver import LARGE_MODEL_GB

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
SMOL_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}


def fitting_shape(device: str | None, dtype: str) -> tuple[str, dict[str, int]]:
    """Its description, and the shape: Qwen2.5-7B's on a GPU, with fewer layers if memory is short."""
    if not (memory := gpu_gigabytes("cuda" if device == SPREAD else device)):
        return "SmolLM2-135M's shape", SMOL_135M
    needed = LARGE_MODEL_GB * getattr(torch, dtype).itemsize / 2
    if memory >= needed:
        return "Qwen2.5-7B's shape", QWEN_7B
    depth = max(1, int(0.8 * QWEN_7B["num_hidden_layers"] * memory / needed))
    return f"Qwen2.5-7B's shape, cut to {depth} layers", {
        **QWEN_7B,
        "num_hidden_layers": depth,
        "vocab_size": 512,
    }


def random_model(shape: dict[str, int], device: str | None, dtype: str, attention: str | None = None) -> Any:
    """Seeded Qwen2 weights, made on the device."""
    with torch.random.fork_rng(), torch.device(choose_device("cuda" if device == SPREAD else device)):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen2Config(**shape), dtype=getattr(torch, dtype), attn_implementation=attention
        ).eval()


def small_tokenizer() -> Any:
    """It cuts `cot_chains` as Qwen's and SmolLM2's do, into words and single digits. It has under 512 tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    pieces = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(pieces), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([chain.text for chain in cot_chains(8, 0).chains], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
