"""One cell's value as the type that a reader needs, or the reason why its row is bad."""

from __future__ import annotations

import ast
import io
import itertools
import json
import re
import tokenize
import unicodedata
from collections.abc import Mapping
from typing import Any

from featurestore.disk.tables import plain
from featurestore.labels import spelling
from ingest.readers import limits

_SURROGATE = re.compile("[\ud800-\udfff]")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class RowError(Exception):
    """Why one row cannot be used. The readers record it and go on."""


def too_deep() -> RowError:
    return RowError(f"lists and objects are nested more than {limits.MAX_DEPTH} deep")


def clean(value: Any, depth: int = 0) -> Any:
    """A value that JSON and UTF-8 can hold."""
    if type(value) is str:
        if not value.isascii() and (found := _SURROGATE.search(value)):
            raise RowError(
                f"it has a broken character ({found[0]!a}): half of an emoji, or a byte in another encoding"
            )
        return value
    if value is None or type(value) is int:
        return value
    if depth > limits.MAX_DEPTH:
        raise too_deep()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [clean(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {clean(str(key)): clean(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes):  # some writers of Parquet store text so
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    value = plain(value)
    return clean(str.__str__(value)) if isinstance(value, str) else value


def brief(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 50 else shown[:47] + "..."


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def keyword(word: str) -> str:
    """A word from a fixed set, such as a role, however it was typed."""
    return unicodedata.normalize("NFKC", word).strip().removesuffix(".").lower()


def looks_nested(value: Any) -> bool:
    """Whether a cell is a list, or may be one written as text."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def as_text(value: Any, what: str) -> str:
    """Text exactly as written. A whole number has one spelling, so it counts; 1e3 in JSON does not."""
    if is_empty(value):
        raise RowError(f"{what} is empty")
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"{what} is {brief(value)}, which is not text")
    return value


def as_integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, str | float) or not _INTEGER.fullmatch(text := spelling(value) or ""):
        raise RowError(
            f"{what} is missing" if is_empty(value) else f"{what} is {brief(value)}, not a whole number"
        )
    if re.search(r"[.,]000\s*$", str(value)):
        raise RowError(f"{what} is {brief(value)}, which may be {text} or {text}000; write it without a mark")
    return int(text)


def as_name(value: Any, what: str) -> Any:
    """A value that can name something: not a list or an object."""
    if isinstance(value, list | dict):
        raise RowError(f"{what} is {brief(value)}, not a single value")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a CSV cell holds as JSON, or as Python prints it. An empty cell is an empty list."""
    if is_empty(value):
        return []
    parsed = parse_nested(value)
    if not isinstance(parsed, list):
        raise RowError(f"{what} is {brief(value)}, not a list")
    return parsed


def parse_nested(value: Any) -> Any:
    """The list or object that a text cell spells out. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return clean(json.loads(value))
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        return _python_literal(value)


def _python_literal(text: str) -> Any:
    """What `DataFrame.to_csv` writes for a list."""
    try:
        # NumPy prints no commas, and Python would silently join its strings into one.
        kinds = [token.type for token in tokenize.generate_tokens(io.StringIO(text.strip()).readline)]
        kinds = [kind for kind in kinds if kind != tokenize.NL]
        if (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds):
            return text
        return clean(ast.literal_eval(text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        return text
