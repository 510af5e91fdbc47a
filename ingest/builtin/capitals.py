"""`capitals`."""

from __future__ import annotations

import random
from importlib.resources import files

from featurestore.errors import InputError
from ingest.builtin.shapes import statements
from ingest.chains import Source


def capitals(n: int, seed: int) -> Source:
    """Each country once with its capital and once with another's. Each city is also once right, once wrong."""
    lines = files("ingest.builtin").joinpath("capitals.txt").read_text(encoding="utf-8").splitlines()
    pairs = [line.split(" = ") for line in lines if not line.startswith("#")]
    if not 4 <= n <= 2 * len(pairs):
        raise InputError(
            f"capitals has from 4 to {2 * len(pairs)} statements, two for each country. Change --n."
        )
    chosen = random.Random(f"capitals {seed}").sample(pairs, (n + 1) // 2)
    rows = [
        (f"Capital of {country} = {city}", wrong, country, {"country": country, "city": city})
        for index, (country, capital) in enumerate(chosen)
        for wrong, city in enumerate([capital, chosen[index - 1][1]])
    ]
    return statements("capitals", rows)
