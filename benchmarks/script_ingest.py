"""The extraction script of a competent researcher: batches of 16 by length, no output head, one .npy file."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.pools import mapper

_loaded = {}


def _load(name):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    _prepare(model, transformers.AutoTokenizer.from_pretrained(name))


def _prepare(model, tokenizer):
    _loaded.update(model=model, tokenizer=tokenizer)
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


def extract(model, processes=1):
    return _extractor(mapper(processes, _load, model))


def with_loaded(model, tokenizer):
    return _extractor(mapper(1, _prepare, model, tokenizer))


def _extractor(each):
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
