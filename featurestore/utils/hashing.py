"""Stable hashes of values and of texts."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """A stable 128-bit hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]
