"""The extraction script of a competent researcher: batches of 16 by length, no output head, one .npy file."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.pools import mapper

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
_loaded = {}


def load(model, shape=None):
    """The tokenizer of `model`, and its weights; or with `shape`, seeded random Qwen2 weights."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if shape is None:
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), tokenizer
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.Qwen2Config(**shape)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), tokenizer


def _prepare(model, shape):
    _loaded["model"], _loaded["tokenizer"] = load(model, shape)
    _batch([{"prompt": "Warm up the threads.", "reads": [1]}] * 16)


def _batch(rows):
    import torch

    model = _loaded["model"].base_model
    inputs = _loaded["tokenizer"](
        [row["prompt"] for row in rows], padding=True, padding_side="right", return_tensors="pt"
    )
    with torch.inference_mode():
        hidden = model(**inputs.to(model.device), output_hidden_states=True, use_cache=False).hidden_states
    chains = [index for index, row in enumerate(rows) for _ in row["reads"]]
    tokens = [token for row in rows for token in row["reads"]]
    states = torch.stack([layer[chains, tokens] for layer in hidden], dim=1).float().cpu().numpy()
    return np.split(states, np.cumsum([len(row["reads"]) for row in rows])[:-1])


def extract(model, shape=None, processes=1):
    each = mapper(processes, _prepare, model, shape)

    def run(task):
        rows = json.loads(Path(task["prompts"]).read_text())[: task.get("n")]
        order = sorted(range(len(rows)), key=lambda index: rows[index]["reads"][-1])
        batches = [[rows[index] for index in order[start : start + 16]] for start in range(0, len(rows), 16)]
        found = dict(zip(order, (chain for batch in each(_batch, batches) for chain in batch), strict=True))
        states = np.concatenate([found[index] for index in range(len(rows))])
        with tempfile.TemporaryFile() as file:
            np.save(file, states)
        return lambda: {"states": states}

    return run


def matrix_product(processes=1):
    """This machine's float32 rate, on large square matrices, by the better of numpy's BLAS and torch's."""
    each = mapper(processes, _rate, 0)
    return lambda _: (lambda rates: lambda: {"flops": np.sum(rates, axis=0).max()})(
        each(_rate, range(processes))
    )


def _rate(_):
    import time

    import torch

    matrix, rates = torch.rand(3072, 3072), []
    for one, other in ((matrix, matrix + 1), (matrix.numpy(), matrix.numpy() + 1)):
        began = time.perf_counter()
        for _ in range(3):
            one @ other
        rates.append(3 * 2 * 3072**3 / (time.perf_counter() - began))
    return rates
