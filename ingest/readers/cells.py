"""One cell's value as the type that a reader needs, or the reason why its row is bad."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from featurestore.storage.tables import plain
from featurestore.utils.labels import spelling
from ingest.readers import limits, printed_lists

_SURROGATE = re.compile("[\ud800-\udfff]")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
# An object with one of these sets of keys is a message, a tool call or a tool.
_CHAT_KEYS = [
    {"role", "content"},
    {"from", "value"},
    {"type", "function"},
    {"name", "arguments"},
    {"name", "parameters"},
]
_MESSAGE_AS_JSON = re.compile(r'\{"(role|from|content)":.*\}', re.DOTALL)


class RowError(Exception):
    """Why one row cannot be used. The readers record it and go on."""


def too_deep() -> RowError:
    return RowError(f"lists and objects are nested more than {limits.MAX_DEPTH} deep")


def clean(value: Any, depth: int = 0) -> Any:
    """A value that JSON and UTF-8 can hold."""
    if type(value) is str:
        if not value.isascii() and (broken := _SURROGATE.search(value)):
            raise RowError(f"it has a broken character ({broken[0]!a}), such as half of an emoji")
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
    """A list, which a CSV cell holds as JSON, or as Python or NumPy prints it. An empty cell has no items."""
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
        return _printed(value)


def nested_or_text(value: Any) -> Any:
    """The same, to see what a column holds. A list that is damaged stays text, until its row is read."""
    try:
        return parse_nested(value)
    except RowError:
        return value


def _printed(text: str) -> Any:
    """What pandas and `datasets` write to CSV for a list."""
    try:
        value, by_numpy = printed_lists.parse(text)
    except printed_lists.ElidedError:
        raise RowError(
            "a list was saved with '...' in place of most of its items, as NumPy prints a long one; "
            "save the data again as JSON Lines or Parquet"
        ) from None
    except ValueError:
        return text
    value = clean(without_filled_nulls(value) if by_numpy else value)
    if isinstance(value, list) and all(isinstance(v, str) and _MESSAGE_AS_JSON.fullmatch(v) for v in value):
        return [parse_nested(item) for item in value]  # `datasets` holds messages of unlike shapes as JSON
    return value


def without_filled_nulls(value: Any, in_chat: bool = False) -> Any:
    """Messages, tool calls and tools that have been through Arrow, without the keys that it added.

    Arrow gives each object the keys of all the others in its column, as nulls, and a chat template would print
    them. Other objects are left alone: they never reach a prompt, and their nulls may be meant.
    """
    if type(value).__name__ == "ndarray":
        value = value.tolist()
    if isinstance(value, list):
        return [without_filled_nulls(item, in_chat) for item in value]
    if not isinstance(value, dict):
        return value
    in_chat = in_chat or any(keys <= value.keys() for keys in _CHAT_KEYS)
    return {
        key: without_filled_nulls(item, in_chat)
        for key, item in value.items()
        if item is not None or not in_chat
    }
