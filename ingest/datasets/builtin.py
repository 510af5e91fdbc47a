"""The built-in datasets. All are seeded, and in all of them label 1 is an error."""

import operator
import random
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import InputError
from featurestore.utils.hashing import text_hash
from featurestore.utils.progress import progress
from ingest.layouts.chains import Chain, Source, Span

HEADER = "Solve step by step."
OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
_OPERANDS = range(2, 16)
_MOST_RESULT_TOKENS = 8
_MOST_STATEMENTS = 20_000  # of the 25,553 distinct sums
_PEOPLE = ("Ann", "Ben", "Carl", "Dan", "Eve", "Fred", "Jane", "Kate", "Mary", "Tom")
_THINGS = ("ball", "book", "cup", "hat", "key", "map", "pen", "ring", "coin", "lamp")


class Step(NamedTuple):
    lead: str  # the line up to the stated result
    result: str
    label: int | None
    extra: dict[str, Any]


def _statements(name: str, rows: Sequence[tuple[str, int, str | None, dict[str, Any]]]) -> Source:
    """From text, label, group and other fields."""
    chains = [
        Chain(
            str(i),
            group or text_hash(text),
            text,
            label=label,
            format=name,
            extra=extra,
            origin=f"{name} {i}",
        )
        for i, (text, label, group, extra) in enumerate(rows)
    ]
    return Source(
        name, "statements", chains, "error", template="Finish the statement by writing only a period.\n{text}"
    )


def step_chain(name: str, number: int, question: str, steps: Sequence[Step]) -> Chain:
    """One line a step, then an `Answer:` line that repeats the last result and its label."""
    answer = steps[-1]._replace(lead="Answer: ", extra={})
    positions = ["intermediate"] * (len(steps) - 1) + ["final", "answer"]
    text, spans = question, []
    for index, (step, position) in enumerate(zip([*steps, answer], positions, strict=True), start=1):
        text += f"\n{step.lead}{step.result}"
        spans.append(
            Span(len(text) - len(step.result), len(text), step.label, index, position, extra=step.extra)
        )
    return Chain(
        str(number),
        text_hash(text),
        text,
        spans,
        format=name,
        reply_start=len(question) + 1,
        origin=f"{name} {number}",
    )


def _signs(lhs: int) -> list[str]:
    """The operations that stay within two digits whichever operand is applied."""
    return [sign for sign in "+-" if 10 <= OPERATIONS[sign](lhs, max(_OPERANDS)) <= 99]


def _openings(rng: random.Random) -> Iterator[tuple[int, str, int]]:
    """First sums, none twice until all are used: two equal first lines would have equal states."""
    sums = [(lhs, sign, rhs) for lhs in range(10, 100) for sign in _signs(lhs) for rhs in _OPERANDS]
    while True:
        yield from rng.sample(sums, len(sums))


def cot_chains(n: int, seed: int) -> Source:
    """A wrong step applies another operand from the same range, so a wrong result looks like a right one."""
    rng = random.Random(f"cot_chains {seed}")
    chains = []
    for number, (lhs, sign, rhs) in zip(range(n), _openings(rng), strict=False):
        steps = []
        for _ in range(4):
            wrong = rng.random() < 0.5
            applied = rng.choice([other for other in _OPERANDS if other != rhs]) if wrong else rhs
            result = OPERATIONS[sign](lhs, applied)
            fields = {"lhs": lhs, "op": sign, "rhs": rhs, "result": result}
            steps.append(Step(f"{lhs} {sign} {rhs} = ", str(result), int(wrong), fields))
            lhs, sign, rhs = result, rng.choice(_signs(result)), rng.choice(_OPERANDS)
        chains.append(step_chain("cot_chains", number, HEADER, steps))
    return Source("cot_chains", "spans", chains, "error", preamble=HEADER)


def arithmetic(n: int, seed: int) -> Source:
    """Distinct sums, differences and products of 0 to 100. A wrong result is off by 1 to 20, never negative."""
    if n > _MOST_STATEMENTS:
        raise InputError(f"arithmetic has at most {_MOST_STATEMENTS} distinct statements. Lower --n.")
    rng = random.Random(f"arithmetic {seed}")
    sums: dict[tuple[int, str, int], None] = {}
    while len(sums) < n:
        lhs, sign, rhs = rng.randint(0, 100), rng.choice(list(OPERATIONS)), rng.randint(0, 100)
        sums[(max(lhs, rhs), sign, min(lhs, rhs)) if sign == "-" else (lhs, sign, rhs)] = None
    rows = []
    for index, (lhs, sign, rhs) in enumerate(sums):
        result, wrong = OPERATIONS[sign](lhs, rhs), index % 2
        if wrong:
            result += rng.choice([offset for offset in range(-20, 21) if offset and result + offset >= 0])
        fields = {"lhs": lhs, "op": sign, "rhs": rhs, "result": result}
        rows.append((f"{lhs} {sign} {rhs} = {result}", wrong, None, fields))
    return _statements("arithmetic", rows)


def capitals(n: int, seed: int) -> Source:
    """Each country once with its capital and once with another's, so an odd `n` is rounded up.

    Two countries swap capitals and form one group. A city is then right and wrong within one fold, and a probe
    that only recognises it scores at chance. With an odd number of countries, the last group has three.
    """
    lines = files("ingest.datasets").joinpath("capitals.txt").read_text(encoding="utf-8").splitlines()
    pairs = [line.split(" = ") for line in lines if not line.startswith("#")]
    if not 4 <= n <= 2 * len(pairs):
        raise InputError(
            f"capitals has from 4 to {2 * len(pairs)} statements, two for each country. Change --n."
        )
    chosen = random.Random(f"capitals {seed}").sample(pairs, (n + 1) // 2)
    *starts, last = range(0, len(chosen) - 1, 2)
    rows = []
    for group in [*(chosen[start : start + 2] for start in starts), chosen[last:]]:
        name = " / ".join(sorted(country for country, _ in group))
        for index, (country, capital) in enumerate(group):
            rows += [
                (f"Capital of {country} = {city}", wrong, name, {"country": country, "city": city})
                for wrong, city in enumerate([capital, group[index - 1][1]])
            ]
    return _statements("capitals", rows)


def logic_chains(n: int, seed: int) -> Source:
    """One person swaps with four others in turn, and each step states what the swap brings.

    The premises name two people for each step, and a step meets one of its two and states the thing of
    either. So labels are independent, no person or thing comes up twice in the steps, and only the binding of
    person to thing tells a right step from a wrong one.
    """
    rng = random.Random(f"logic_chains {seed}")
    chains = []
    for number in range(n):
        actor, *others = rng.sample(_PEOPLE, 9)
        held = dict(zip(others, rng.sample(_THINGS, len(others)), strict=True))
        question = " ".join(f"{person} has the {held[person]}." for person in rng.sample(others, len(others)))
        steps = []
        for partner, bystander in zip(others[::2], others[1::2], strict=True):
            wrong = rng.random() < 0.5
            stated = held[bystander if wrong else partner]
            steps.append(Step(f"{actor} swaps with {partner} and gets the ", stated, int(wrong), {}))
        chains.append(step_chain("logic_chains", number, question, steps))
    return Source("logic_chains", "spans", chains, "error")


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
    """Up to `n` chains, by default 400, whose sums are ours and whose results are the model's own.

    One is left out if any of its results is not a plain number.
    """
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


# Each takes the number of chains, whose default is beside it, and a seed.
GENERATORS = {
    "cot_chains": (cot_chains, 400),
    "arithmetic": (arithmetic, 600),
    "capitals": (capitals, 360),
    "logic_chains": (logic_chains, 400),
}
GENERATED = "cot_generated"  # which the model writes
NAMES = (*GENERATORS, GENERATED)
