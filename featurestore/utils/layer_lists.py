"""Lists of layers as people write them: `0-8,27`."""

import re
from collections.abc import Iterable
from typing import Any

from featurestore.errors import InputError

MAX_LAYER = 10_000

Layers = str | Iterable[int] | None


def parse_layers(spec: str | int | Iterable[Any]) -> list[int]:
    """Layers from `0-8,27`, a number, or a list of either. Order is kept and repeats are dropped."""
    items = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    layers: list[int] = []
    for piece in (piece for item in items for piece in str(item).split(",")):
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", piece)
        if not match or int(match[2] or match[1]) < int(match[1]) or len(layers) > MAX_LAYER:
            raise InputError(f"{piece!r} is not a layer or a rising range of layers. Write them like 0-8,27.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not layers:
        raise InputError("The list of layers is empty. Write them like 0-8,27.")
    return list(dict.fromkeys(layers))


def format_layers(layers: Iterable[int]) -> str:
    """The inverse of `parse_layers`."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and layer == runs[-1][1] + 1:
            runs[-1][1] = layer
        else:
            runs.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
