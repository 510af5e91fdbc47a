"""Lists as Python and NumPy print them, which is how pandas and `datasets` write them to CSV."""

from __future__ import annotations

import ast
import re
from typing import Any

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


class ElidedError(ValueError):
    """The list has `...` in place of some of its items."""


def parse(text: str) -> tuple[Any, bool]:
    """Return the value, and whether NumPy printed any of it. Nothing is run. Other text is a ValueError."""
    outline = printed = _STRING.sub("$", text.strip())
    if re.search("[$;#]", _STRING.sub("", text)):
        raise ValueError("it has a sign that no list has")
    for pattern, literal in _AS_LITERAL.items():
        outline = re.sub(pattern, literal, outline)
    strings = iter(_STRING.findall(text))
    try:
        value = ast.literal_eval(re.sub(r"\$", lambda _: next(strings), outline.replace(";", ",")))
    except (TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None
    if "..." in outline:
        raise ElidedError
    # Python would join neighbouring strings, so where only some commas are missing it may mean either.
    rest = outline
    while ";" in rest and (brackets := _INNERMOST.findall(rest)):
        if any(";" in inner and ("," in inner or inner[0] != "[") for inner in brackets):
            raise ValueError("it has only some of its commas")
        rest = _INNERMOST.sub("$", rest)
    return value, ";" in outline or "array(" in printed
