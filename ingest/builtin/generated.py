"""`cot_generated`: the sums are ours, and each result is the model's own."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch

from ingest.builtin import GENERATED
from ingest.builtin.arithmetic import HEADER, OPERATIONS
from ingest.builtin.shapes import Step, step_chain
from ingest.chains import Source

_MOST_RESULT_TOKENS = 8
_BATCH = 100

# Is fed the model's log-probabilities after each token that it yields, and returns the steps, or None.
Writer = Generator[int, Any, list[Step] | None]


def _next_sum(lhs: int, rng: random.Random) -> tuple[str, int]:
    """Larger operands than in `cot_chains`, and some products, or a capable model would make no mistakes."""
    if 2 <= lhs <= 99 and rng.random() < 0.5:
        return "x", rng.randint(3, 19)
    if lhs > 150:
        return "-", rng.randint(max(lhs - 400, lhs // 2), lhs - 10)
    return "+", rng.randint(11, 499)


def _up_to_result(tokenizer: Any, text: str) -> list[int]:
    """The tokens before the result. They include the space, unless the tokenizer joins that to the number."""
    ids = tokenizer(f"{text} 0")["input_ids"]
    return list(ids[:-2] if ids[-1] == tokenizer.eos_token_id else ids[:-1])


def _write(tokenizer: Any, rng: random.Random, temperature: float) -> Writer:
    text, fed, steps = HEADER, list[int](), list[Step]()
    lhs = rng.randint(10, 99)
    for _ in range(4):
        sign, rhs = _next_sum(lhs, rng)
        lead = f"{lhs} {sign} {rhs} ="
        text += f"\n{lead}"
        ids = _up_to_result(tokenizer, text)
        if ids[: len(fed)] != fed:  # the model spelt its number with tokens that the text would not get
            return None
        for token in ids[len(fed) :]:
            logprobs = yield token
        fed, written, confidence = ids, list[int](), 0.0
        while len(written) < _MOST_RESULT_TOKENS:
            token = _draw(logprobs, temperature, rng)
            if not re.fullmatch(r" ?-?\d*", tokenizer.decode([*written, token])):
                break
            written.append(token)
            confidence += float(logprobs[token])
            logprobs = yield token
        else:
            return None
        stated = tokenizer.decode(written).strip()
        # "1,200" and "50 + 9" begin with a number, but that number is not the model's result.
        after = tokenizer.decode([token])
        ends = "\n" in after or after == "." or token == tokenizer.eos_token_id
        if not re.fullmatch(r"0|-?[1-9]\d*", stated) or not ends:
            return None
        fed += written
        text += f" {stated}"
        fields = {"lhs": lhs, "op": sign, "rhs": rhs, "result": int(stated), "logprob": round(confidence, 6)}
        steps.append(Step(f"{lead} ", stated, int(int(stated) != OPERATIONS[sign](lhs, rhs)), fields))
        lhs = int(stated)
    return steps


def _draw(logprobs: Any, temperature: float, rng: random.Random) -> int:
    if not temperature:
        return int(logprobs.argmax())
    cumulative = np.cumsum(np.exp((logprobs.astype(np.float64) - logprobs.max()) / temperature))
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


@torch.inference_mode()
def _drive(model: Any, writers: list[Writer]) -> list[list[Step] | None]:
    """Advance every chain one token a pass, whether that token is ours or the model's. So none is padded."""
    tokens = [next(writer) for writer in writers]
    results: dict[int, list[Step] | None] = {}
    cache = None
    while len(results) < len(writers):
        output = model(
            input_ids=torch.tensor(tokens, device=model.device)[:, None], cache=cache, use_cache=True
        )
        cache = output.cache
        logprobs = output.logits[:, -1].float().log_softmax(-1).cpu().numpy()
        for index, writer in enumerate(writers):
            if index not in results:
                try:
                    tokens[index] = writer.send(logprobs[index])
                except StopIteration as stop:
                    results[index] = stop.value
    return [results[index] for index in range(len(writers))]


def cot_generated(
    model: Any, tokenizer: Any, n: int, seed: int, temperature: float, advance: Callable[[int], None]
) -> Source:
    written: list[list[Step] | None] = []
    for start in range(0, n, _BATCH):
        rngs = [
            random.Random(f"{GENERATED} {seed} {number}") for number in range(start, min(start + _BATCH, n))
        ]
        written += _drive(model, [_write(tokenizer, rng, temperature) for rng in rngs])
        advance(len(rngs))
    chains = [step_chain(GENERATED, number, HEADER, steps) for number, steps in enumerate(written) if steps]
    labels = [step.label for steps in written for step in steps or ()]
    note = (
        f"The model got {labels.count(1)} of {len(labels)} steps wrong. {n - len(chains)} of {n} chains were "
        "left out because one of its results was not a plain number that ends a line or a sentence."
    )
    return Source(GENERATED, "spans", chains, "error", preamble=HEADER, notes=[note])
