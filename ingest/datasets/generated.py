"""`cot_generated`: the sums are ours, and each result is the model's own."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.utils.progress import progress
from ingest.datasets.builtin import GENERATED, HEADER, OPERATIONS, Step, step_chain
from ingest.layouts.chains import Source

_MOST_RESULT_TOKENS = 8

# Yields the tokens that the model is to take next, is sent the logits after them, and returns the steps, or None.
Writer = Generator[Sequence[int], Any, list[Step] | None]
# Runs the writers, and yields each one's place and result.
Decode = Callable[[list[Writer]], Iterable[tuple[int, list[Step] | None]]]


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


def _write(tokenizer: Any, seed: str, temperature: float) -> Writer:
    rng, text_of = random.Random(seed), partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text, fed, steps = HEADER, list[int](), list[Step]()
    lhs = rng.randint(10, 99)
    for _ in range(4):
        sign, rhs = _next_sum(lhs, rng)
        lead = f"{lhs} {sign} {rhs} ="
        text += f"\n{lead}"
        ids = _up_to_result(tokenizer, text)
        if ids[: len(fed)] != fed:  # the model spelt its number with tokens that the text would not get
            return None
        logprobs = _normalised((yield ids[len(fed) :]))
        fed, written, confidence = ids, list[int](), 0.0
        while len(written) < _MOST_RESULT_TOKENS:
            token = _draw(logprobs, temperature, rng)
            if not re.fullmatch(r" ?-?\d*", text_of([*written, token])):
                break
            written.append(token)
            confidence += float(logprobs[token])
            logprobs = _normalised((yield [token]))
        else:
            return None
        stated = text_of(written).strip()
        # "1,200" and "50 + 9" begin with a number, but that number is not the model's result.
        after = text_of([token])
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


def _normalised(logits: Any) -> Any:
    return logits.log_softmax(-1).cpu().numpy()


def cot_generated(decode: Decode, tokenizer: Any, n: int | None, seed: int, temperature: float) -> Source:
    """Return up to `n` chains, by default 400. One is left out if any of its results is not a plain number."""
    n = n or 400
    written: list[list[Step] | None] = [None] * n
    writers = [_write(tokenizer, f"{GENERATED} {seed} {number}", temperature) for number in range(n)]
    with progress("Generating", n, "chains") as advance:
        for number, steps in decode(writers):
            written[number] = steps
            advance(1)
    chains = [step_chain(GENERATED, number, HEADER, steps) for number, steps in enumerate(written) if steps]
    labels = [step.label for steps in written for step in steps or ()]
    note = (
        f"The model got {labels.count(1)} of {len(labels)} steps wrong. {n - len(chains)} of {n} chains were "
        "left out because one of its results was not a plain number that ends a line or a sentence."
    )
    if not chains:
        raise InputError(f"{note} None is left: choose a more capable model.")
    return Source(GENERATED, "spans", chains, "error", preamble=HEADER, measured=["logprob"], notes=[note])
