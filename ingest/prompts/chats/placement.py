"""Where a chat's pieces land in its prompt.

Searching the prompt for a piece could hit a repeat of it. So the chat is rendered a second time with a numbered
mark at the end of each piece, and the marks are looked for.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from ingest.prompts.chats.template import Chat, ChatTemplate
from ingest.prompts.chats.turns import Path, Piece
from ingest.prompts.settings import Unreadable

# Private-use characters: as they are, as JSON may escape them, and as Python prints them.
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"
_MARK = re.compile(
    rf"(?:{_OPEN}|\\udb80\\udc01|\\U000f0001)([0-9]{{1,9}})(?:{_CLOSE}|\\udb80\\udc02|\\U000f0002)"
)
_CLOSING = re.compile(r'["}\]]*')

Point = tuple[Path, int]


class Place(NamedTuple):
    """`[start, end)` of the prompt has a piece, or its end. From `verbatim` on, it has it just as it was written."""

    start: int
    end: int
    verbatim: int
    is_whole: bool  # apart from white space and JSON's escapes


class Placement:
    def __init__(self, template: ChatTemplate, chat: Chat, text: str, pieces: Iterable[Piece]) -> None:
        self._template, self._chat, self._text = template, chat, text
        self._confusing: set[Point] = set()  # where a mark changes what the template does
        points = list(dict.fromkeys(map(self._end_of, pieces)))
        self._ends = self._find(points) if points else {}

    def string(self, path: Path) -> Any:
        value: Any = self._chat
        for key in path:
            value = value[key]
        return value

    def _end_of(self, piece: Piece) -> Point:
        """Before any space at the end of the string, which a template may trim."""
        return piece.path, min(piece.end, len(self.string(piece.path).rstrip()))

    def _find(self, points: list[Point]) -> dict[Point, int]:
        by_path = defaultdict(list)
        for number, (path, at) in enumerate(points):
            by_path[path].append((at, number))
        marked = self._chat
        for path, marks in by_path.items():
            string, done, parts = self.string(path), 0, []
            for at, number in sorted(marks):
                parts.append(f"{string[done:at]}{_OPEN}{number}{_CLOSE}")
                done = at
            marked = _replaced(marked, path, "".join(parts) + string[done:])
        parts = _MARK.split(self._render(marked))
        if "".join(parts[::2]) != self._text:
            if len(points) == 1:
                self._confusing.update(points)
                return {}
            return self._find(points[: len(points) // 2]) | self._find(points[len(points) // 2 :])
        ends: dict[Point, int] = {}
        at = 0
        for part, number_text in zip(parts[::2], parts[1::2], strict=False):
            at, point = at + len(part), points[int(number_text)]
            # A tool's result may repeat the name of the call.
            if point[0][-1] != "name" or point not in ends:
                ends[point] = at
        return ends

    def _render(self, chat: Chat) -> str:
        try:
            return self._template.apply(chat)
        except Unreadable:
            return ""

    def of(self, piece: Piece) -> Place | None:
        """None where the template drops the piece, or at least its end."""
        text, point = self._text, self._end_of(piece)
        wanted = self.string(piece.path)[piece.start : piece.end]
        if point in self._confusing and text.count(wanted) == 1:
            start = text.index(wanted)
            return Place(start, start + len(wanted), start, True)
        if point not in self._ends:
            return None
        end = self._ends[point] + piece.end - point[1]
        if text.endswith(wanted, 0, end):
            return Place(end - len(wanted), end, end - len(wanted), True)
        verbatim = end - _shared_end(text[:end], wanted)
        if wanted[0].isspace() or wanted[-1].isspace():  # the template has trimmed what a span asks for
            return Place(verbatim, end, verbatim, False) if verbatim < end else None
        for escaped in (json.dumps(wanted, ensure_ascii=False)[1:-1], json.dumps(wanted)[1:-1]):
            if text.endswith(escaped, 0, end):
                return Place(end - len(escaped), end, verbatim, True)
        if (first := _start_without_spaces(text, end, wanted)) is not None:
            return Place(first, end, verbatim, True)
        return Place(verbatim, end, verbatim, False) if verbatim < end else None

    def of_call(self, name: Piece) -> Place | None:
        """From a call's name to the end of its arguments.

        Each template writes arguments in its own way, so their end is where the prompt last differs from one in
        which they are others.
        """
        if (place := self.of(name)) is None or name.path[-1] != "name":
            return place
        path, other = (*name.path[:-1], "arguments"), {_OPEN: _OPEN}
        is_text = isinstance(self.string(path), str)
        changed = self._render(_replaced(self._chat, path, json.dumps(other) if is_text else other))
        if changed in ("", self._text):
            return None
        end = max(place.end, len(self._text) - _shared_end(self._text, changed))
        closing = _CLOSING.match(self._text, end)
        return place._replace(end=closing.end() if closing else end)


def _replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy with `new` at the path. It shares all that does not lie on the path."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


def _shared_end(first: str, second: str) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))


def _start_without_spaces(text: str, end: int, wanted: str) -> int | None:
    """Where `wanted` begins, if the text has it before `end` with nothing changed but white space."""
    for word in reversed(wanted.split()):
        while end and text[end - 1].isspace():
            end -= 1
        if not text.endswith(word, 0, end):
            return None
        end -= len(word)
    return end
