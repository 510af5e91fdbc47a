"""Lists as Python and NumPy print them, which is how pandas and `datasets` write them to CSV."""

from __future__ import annotations

import ast
import io
import tokenize
from typing import Any

_LAYOUT = {tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}
_ATOMS = {tokenize.STRING, tokenize.NUMBER, tokenize.NAME}
_WORDS = {"nan": None, "np.nan": None, "np.True_": True, "np.False_": False}
_SCALARS = ("np.int", "np.uint", "np.float", "np.str_")


class ElidedError(ValueError):
    """The list has `...` in place of some of its items."""


def parse(text: str) -> tuple[Any, bool]:
    """The value, and whether NumPy printed any of it. Nothing is run. Other text is a ValueError."""
    try:
        source, lacked_commas = _with_commas(text.strip())
        unwrapper = _Unwrapper()
        value = ast.literal_eval(unwrapper.visit(ast.parse(source, mode="eval")))
    except (TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError(str(error)) from None
    if unwrapper.is_elided:
        raise ElidedError
    return value, lacked_commas or unwrapper.has_array


def _with_commas(text: str) -> tuple[str, bool]:
    """The text with a comma between a list's items, and whether any was missing.

    Python would join neighbouring strings into one, and subtract in `[1 -1]`. A list that has only some of its
    commas may mean either, and is refused.
    """
    words: list[str] = []
    brackets: list[set[str]] = []  # for each that is open: itself, and what has parted its items
    lacked_commas = after_item = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type in _LAYOUT:
            continue
        word, is_atom = token.string, token.type in _ATOMS or token.string == "..."
        if after_item and (is_atom or word in ("[", "{", "-") or (word == "(" and words[-1] == ")")):
            if not brackets or "[" not in brackets[-1]:
                raise ValueError("two values outside a list have no comma between them")
            brackets[-1].add(" ")
            words.append(",")
            lacked_commas = True
        if word in ("[", "{", "("):
            brackets.append({word})
        elif word == "," and brackets:
            brackets[-1].add(",")
        elif word in ("]", "}", ")") and brackets and brackets.pop() >= {",", " "}:
            raise ValueError("a list has only some of its commas")
        words.append(word)
        after_item = is_atom or word in ("]", "}", ")")
    return " ".join(words), lacked_commas


class _Unwrapper(ast.NodeTransformer):
    """Leaves only the literal of `array([1], dtype=int32)`, `list([1])` or `np.int64(1)`."""

    has_array = is_elided = False

    def visit_Call(self, node: ast.Call) -> Any:
        name = ast.unparse(node.func)
        if len(node.args) != 1 or not (name in ("array", "list") or name.startswith(_SCALARS)):
            return node
        self.has_array |= name == "array"
        return self.visit(node.args[0])

    def visit_Name(self, node: ast.Name | ast.Attribute) -> Any:
        return ast.Constant(_WORDS[word]) if (word := ast.unparse(node)) in _WORDS else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.visit_Name(node)

    def visit_Constant(self, node: ast.Constant) -> Any:
        self.is_elided |= node.value is ...
        return node
