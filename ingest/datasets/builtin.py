"""The built-in datasets that need no model. All are seeded, and in all of them label 1 is an error."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from featurestore.errors import InputError
from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import Chain, Source, Span

HEADER = "Solve step by step."
OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
_OPERANDS = range(2, 16)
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


# Each takes the number of chains, whose default is beside it, and a seed.
GENERATORS = {
    "cot_chains": (cot_chains, 400),
    "arithmetic": (arithmetic, 600),
    "capitals": (capitals, 360),
    "logic_chains": (logic_chains, 400),
}
GENERATED = "cot_generated"  # which the model writes
NAMES = (*GENERATORS, GENERATED)
