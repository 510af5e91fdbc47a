"""One cell's value as the type that a layout needs, or the reason why its row is bad."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from featurestore.storage.tables import plain
from featurestore.utils.labels import identifier, spelling
from ingest.readers.limits import MAX_DEPTH

TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"
# An object with one of these sets of keys is a message, a tool call or a tool.
_CHAT_KEYS = [
    {"role", "content"},
    {"from", "value"},
    {"type", "function"},
    {"name", "arguments"},
    {"name", "parameters"},
]
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
# NumPy's spellings and their literals, in a text whose strings are each replaced by $.
_AS_LITERAL = {
    r",\s*(dtype=\w+|shape=\([\d, ]*\))": "",
    r",\s*dtype=\$": "#$\n",  # a comment, so that the strings keep their order
    r"\b(array|list|np\.(u?int|float)\d*|np\.str_)\(": "(",
    r"\b(np\.)?nan\b": "None",
    r"\bnp\.(True|False)_": r"\1",
    r"(?<=[\w$.\])}])\s+(?=[\w$.\[({-])": ";",  # between items that have no comma
}
_INNERMOST = re.compile(r"[\[({][^\[\](){}]*[\])}]")
_MESSAGE_AS_JSON = re.compile(r'\{"(role|from|content)":.*\}', re.DOTALL)


class RowError(Exception):
    """Why one row cannot be used. The readers record it and go on."""


def clean(value: Any, depth: int = 0) -> Any:
    """Return a value as JSON and UTF-8 can hold it."""
    if type(value) is str:
        if not value.isascii() and (broken := re.search("[\ud800-\udfff]", value)):
            raise RowError(f"it has a broken character ({broken[0]!a}), such as half of an emoji")
        return value
    if value is None or type(value) is int:
        return value
    if depth > MAX_DEPTH:
        raise RowError(TOO_DEEP)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [clean(item, depth + 1) for item in value]
    if isinstance(value, (dict, Mapping)):  # the first is quicker to check
        return {clean(str(key)): clean(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes):  # some writers of Parquet store text so
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return clean(str.__str__(value)) if isinstance(value, str) else plain(value)


def brief(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 50 else shown[:47] + "..."


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def keyword(word: str) -> str:
    """Return a word from a fixed set, such as a role, however it was typed."""
    return unicodedata.normalize("NFKC", word).strip().removesuffix(".").lower()


def looks_nested(value: Any) -> bool:
    """Whether a cell is a list, or may be one written as text."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def as_text(value: Any, what: str) -> str:
    """Return text exactly as written. A whole number has one spelling, so it counts; 1e3 in JSON does not."""
    if is_empty(value):
        raise RowError(f"{what} is empty")
    if type(value) not in (str, int):
        raise RowError(f"{what} is {brief(value)}, which is not text")
    return str(value)


def as_integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    text = spelling(value) or ""
    if not re.fullmatch("-?[0-9]{1,18}", text):
        raise RowError(f"{what} is {brief(value)}, not a whole number" if text else f"{what} is missing")
    if re.search(r"[.,]000\s*$", str(value)):
        raise RowError(f"{what} is {brief(value)}, which may be {text} or {text}000; write it without a mark")
    return int(text)


def as_single(value: Any, what: str) -> Any:
    """Return a value that is neither a list nor an object."""
    if isinstance(value, list | dict):
        raise RowError(f"{what} is {brief(value)}, not a single value")
    return value


def as_name(value: Any, what: str) -> str | None:
    """Return a single value as the name of something, such as a group. None if it is empty."""
    return identifier(as_single(value, what))


def as_list(value: Any, what: str) -> list[Any]:
    """Return the items of a list, which may be written as text. An empty cell has none."""
    parsed = [] if is_empty(value) else parse_nested(value)
    if not isinstance(parsed, list):
        raise RowError(f"{what} is {brief(value)}, not a list")
    return parsed


def parse_nested(value: Any) -> Any:
    """Return the list or object that a text spells out, as JSON or as Python or NumPy prints it, else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return clean(json.loads(value))
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError:
        return _parse_printed(value)


def nested_or_text(value: Any) -> Any:
    """The same, to see what a column holds. A list that is damaged stays text, until its row is read."""
    try:
        return parse_nested(value)
    except RowError:
        return value


def _parse_printed(text: str) -> Any:
    """What pandas and `datasets` write to CSV for a list. Nothing is run, and other text comes back as it is."""
    outline = printed = _STRING.sub("$", text.strip())
    for pattern, literal in _AS_LITERAL.items():
        outline = re.sub(pattern, literal, outline)
    if re.search("[$;#]", _STRING.sub("", text)) or _lacks_some_commas(outline):
        return text
    strings = iter(_STRING.findall(text))
    try:
        value = ast.literal_eval(re.sub(r"\$", lambda _: next(strings), outline.replace(";", ",")))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    if "..." in outline:
        raise RowError(
            "a list was saved with '...' in place of most of its items, as NumPy prints a long one; "
            "save the data again as JSON Lines or Parquet"
        )
    value = clean(without_filled_nulls(value) if ";" in outline or "array(" in printed else value)
    if isinstance(value, list) and all(isinstance(v, str) and _MESSAGE_AS_JSON.fullmatch(v) for v in value):
        return [parse_nested(item) for item in value]  # `datasets` holds messages of unlike shapes as JSON
    return value


def _lacks_some_commas(outline: str) -> bool:
    """Python would join neighbouring strings, so in such a list they may be one item or two."""
    while ";" in outline and (brackets := _INNERMOST.findall(outline)):
        if any(";" in inner and ("," in inner or inner[0] != "[") for inner in brackets):
            return True
        outline = _INNERMOST.sub("$", outline)
    return False


def without_filled_nulls(value: Any, in_chat: bool = False) -> Any:
    """Return messages, tool calls and tools that have been through Arrow without the keys that it added.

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
