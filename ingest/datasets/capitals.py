"""`capitals`."""

from __future__ import annotations

import random
from importlib.resources import files

from featurestore.errors import InputError
from ingest.datasets.shapes import statements
from ingest.layouts.chains import Source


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
    return statements("capitals", rows)
