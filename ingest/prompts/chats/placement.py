"""Where a chat's pieces land in its prompt.

Searching the prompt for a piece could hit a repeat of it. So the chat is rendered a second time with a numbered
mark at the end of each piece, and the marks are looked for.
"""

import json
import re
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple, cast

from ingest.prompts.chats.template import Chat, ChatTemplate
from ingest.prompts.chats.turns import Path, Piece, Turn
from ingest.prompts.settings import Part, segments, trimmed

# Private-use characters: as they are, as JSON may escape them, and as Python prints them.
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"
_MARK = re.compile(
    rf"(?:{_OPEN}|\\udb80\\udc01|\\U000f0001)([0-9]{{1,9}})(?:{_CLOSE}|\\udb80\\udc02|\\U000f0002)"
)

Point = tuple[Path, int]


class Place(NamedTuple):
    """`[start, end)` of the prompt has a piece, or its end. From `verbatim` on, it has it just as it was written."""

    start: int
    end: int
    verbatim: int
    is_whole: bool  # apart from white space and JSON's escapes


class Placement:
    def __init__(self, template: ChatTemplate, chat: Chat, text: str, pieces: Iterable[Piece]) -> None:
        self._template, self._chat, self.text = template, chat, text
        self._confusing: set[Point] = set()  # where a mark changes what the template does
        points = list(dict.fromkeys(map(self._end_of, pieces)))
        self._ends = self._find(points) if points else {}

    def _string(self, path: Path) -> Any:
        return reduce(lambda value, key: value[key], path, cast(Any, self._chat))

    def _end_of(self, piece: Piece) -> Point:
        """Before any space at the end of the string, which a template may trim."""
        return piece.path, min(piece.end, len(self._string(piece.path).rstrip()))

    def _find(self, points: list[Point]) -> dict[Point, int]:
        strings = {path: self._string(path) for path, _ in points}
        for number, (path, at) in sorted(enumerate(points), key=lambda numbered: -numbered[1][1]):
            strings[path] = f"{strings[path][:at]}{_OPEN}{number}{_CLOSE}{strings[path][at:]}"
        marked = self._chat
        for path, string in strings.items():
            marked = _replaced(marked, path, string)
        parts = _MARK.split(self._template.attempt(marked))
        if "".join(parts[::2]) != self.text:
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

    def of(self, piece: Piece) -> Place | None:
        """None where the template drops the piece, or at least its end."""
        text, point = self.text, self._end_of(piece)
        wanted = self._string(piece.path)[piece.start : piece.end]
        if point in self._confusing and text.count(wanted) == 1:
            start = text.index(wanted)
            return Place(start, start + len(wanted), start, True)
        if point not in self._ends:
            return None
        end = self._ends[point] + piece.end - point[1]
        if text.endswith(wanted, 0, end):
            return Place(end - len(wanted), end, end - len(wanted), True)
        verbatim = end - _shared_end(text[:end], wanted)
        # Where a span asks for outer white space, the template has trimmed it.
        if wanted == wanted.strip() and (first := _rewritten_start(text, end, wanted)) is not None:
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
        is_text = isinstance(self._string(path), str)
        changed = self._template.attempt(_replaced(self._chat, path, json.dumps(other) if is_text else other))
        if changed in ("", self.text):
            return None
        end = max(place.end, len(self.text) - _shared_end(self.text, changed))
        return place._replace(end=len(self.text) - len(self.text[end:].lstrip('"}]')))


class PlacedTurn:
    """One turn in characters of the prompt."""

    def __init__(self, turn: Turn, placement: Placement) -> None:
        self.role, self.reasoning_is_content, prompt = turn.role, turn.reasoning_is_content, placement.text
        whole = placement.of(turn.text) if turn.runs else None
        reasoning = [placement.of(piece) for piece in turn.reasoning]
        calls = [placement.of_call(call) if turn.reads_calls else placement.of(call) for call in turn.calls]
        # `text` is its content, parted into reasoning and the rest, and `regions` the same in as few ranges as the
        # template leaves of it.
        if whole and whole.end - whole.verbatim == turn.text.end - turn.text.start:
            runs: list[tuple[Place | None, bool]] = [(whole, False)]
            self.text, self.regions = segments(prompt, whole.start, whole.end, turn.role), [whole[:2]]
        else:
            runs = [(placement.of(piece), is_reasoning) for piece, is_reasoning in turn.runs]
            self.text = [Part(*trimmed(prompt, *at[:2]), turn.role, kind) for at, kind in runs if at]
            self.regions = [part[:2] for part in self.text]
        self.reasoning = [Part(*at[:2], turn.role, True) for at in reasoning if at]  # from a key of its own
        self.calls = [Part(*at[:2], turn.role, False) for at in calls if at and turn.reads_calls]
        # Where the end of the content that the template left unchanged begins.
        self.verbatim = (
            trimmed(prompt, whole.verbatim, whole.end)[0] if whole and whole.verbatim < whole.end else None
        )
        in_order = [
            *(("reasoning", at) for at in reasoning),
            *(("reasoning" if is_reasoning else "text", at) for at, is_reasoning in runs),
            *(("tool_calls", at) for at in calls),
        ]
        self.is_empty, self.keeps_end = not in_order, bool(in_order and in_order[-1][1])
        # What the template drops or cuts, by the names in --drop.
        self.lost = {
            "system" if turn.role == "system" else what for what, at in in_order if not (at and at.is_whole)
        }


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


def _rewritten_start(text: str, end: int, wanted: str) -> int | None:
    """Where `wanted` begins, if the text has it before `end` with nothing changed but escapes or white space."""
    for escaped in (json.dumps(wanted, ensure_ascii=False)[1:-1], json.dumps(wanted)[1:-1]):
        if text.endswith(escaped, 0, end):
            return end - len(escaped)
    for word in reversed(wanted.split()):
        while end and text[end - 1].isspace():
            end -= 1
        if not text.endswith(word, 0, end):
            return None
        end -= len(word)
    return end
