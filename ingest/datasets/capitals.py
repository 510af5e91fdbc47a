"""`capitals`."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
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
        rows += _rows(group, " / ".join(sorted(country for country, _ in group)))
    return statements("capitals", rows)


def stored_edition(source: Source, stored_groups: Sequence[str]) -> Source:
    """`source`, or its first edition if that is what is stored with these groups.

    Release 0.1.0 gave each country the capital of the one before it, and made each country a group.
    """
    facts = [chain.extra or {} for chain in source.chains]
    if list(stored_groups) != [fact["country"] for fact in facts]:
        return source
    rows = _rows([(fact["country"], fact["city"]) for fact in facts[::2]], None)
    chains = [
        replace(
            chain,
            text=text,
            group=group,
            extra=extra,
            fields=chain.fields and {k: extra[k] for k in chain.fields},
        )
        for chain, (text, _, group, extra) in zip(source.chains, rows, strict=True)
    ]
    return replace(source, chains=chains)


def _rows(pairs: Sequence[Sequence[str]], group: str | None) -> list[tuple[str, int, str, dict[str, str]]]:
    """Each country with its own capital, then with that of the country before it."""
    return [
        (f"Capital of {country} = {city}", wrong, group or country, {"country": country, "city": city})
        for index, (country, capital) in enumerate(pairs)
        for wrong, city in enumerate([capital, pairs[index - 1][1]])
    ]
