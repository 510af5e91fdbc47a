"""`cot_chains` and `arithmetic`."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator

from featurestore.errors import InputError
from ingest.datasets.shapes import Step, statements, step_chain
from ingest.layouts.chains import Source

HEADER = "Solve step by step."
OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
_OPERANDS = range(2, 16)
_MOST_STATEMENTS = 20_000  # of the 25,553 distinct sums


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
    return statements("arithmetic", rows)
