"""Small helpers that need only the standard library."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from featurestore.errors import InputError

MAX_LAYER = 10_000


def digest(*parts: Any) -> str:
    """A stable 128-bit hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


def token_kind(token: str) -> str:
    last = token.strip()[-1:]
    return (
        "digits"
        if last.isdigit()
        else "words"
        if last.isalpha()
        else "punctuation"
        if last
        else "white space"
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def cache_dir(purpose: str) -> Path:
    """A folder outside any store for things that can be made again."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "featurestore"
    folder = Path(os.environ.get("FEATURESTORE_CACHE") or base) / purpose
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The cache folder cannot be made ({error.strerror}). Set FEATURESTORE_CACHE to a writable one."
        ) from error
    return folder


def cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def versions(*packages: str) -> dict[str, str]:
    from importlib.metadata import version

    from featurestore import __version__

    return {"featurestore": __version__, **{name: version(name) for name in packages}}


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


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
