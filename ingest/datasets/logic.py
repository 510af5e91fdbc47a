"""`logic_chains`: deductions with no numbers in them."""

from __future__ import annotations

import random

from ingest.datasets.shapes import Step, step_chain
from ingest.layouts.chains import Source

_PEOPLE = ("Ann", "Ben", "Carl", "Dan", "Eve", "Fred", "Jane", "Kate", "Mary", "Tom")
_THINGS = ("ball", "book", "cup", "hat", "key", "map", "pen", "ring", "coin", "lamp")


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
