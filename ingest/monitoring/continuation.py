"""Where a probe reads a text that grows by a token at a time: at the places where an ingest would, had it ended."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ingest.layouts.messages import THINK_TAG
from ingest.monitoring.openings import Opening
from ingest.monitoring.places import Place, Placed
from ingest.monitoring.reading import Reading
from ingest.prompts.responses import ResponseText
from ingest.prompts.settings import segments
from ingest.prompts.tokens import decode

_OPENING_TAGS = ("<think>", "<thinking>")
_RECENT = 16  # characters, which hold any tag


class Continuation:
    """`places` are settled. `last` is where the unfinished line or reply would be read, if it ended here.

    An end token, padding and white space count only once more text follows them, since a finished text has none.
    """

    def __init__(self, opening: Opening, reading: Reading, padding: Collection[int] = ()) -> None:
        self._opening, self._reading, self._rule = opening, reading, reading.rule
        self._positions, self._ends = reading.positions, {*reading.end_tokens, *padding}
        self._waits_for_tags = any("reasoning" in name for name in reading.probe.token_choice.columns)
        self.ids: list[int] = opening.tokens.ids.tolist()
        self.response = ResponseText(reading.tokenizer, self.ids)
        self.places = list(opening.places)
        self.last: Place | None = None
        self._held: list[int] = []  # end tokens and what is blank after them
        self._waiting: list[Place] = []  # white space, or what may become a tag
        self._has_begun, self._in_question = False, opening.in_question
        self._step = 1 + max((place.step or 0 for place in self.places), default=0)
        text, tokens = opening.prompt.text, opening.tokens
        self._in_tags = bool(opening.role) and text.rstrip().endswith(_OPENING_TAGS)
        self._is_reasoning, self._recent = self._in_tags, ""
        for index, (start, end) in enumerate(zip(tokens.starts.tolist(), tokens.ends.tolist(), strict=True)):
            if end > opening.open_from or opening.unit == "given":
                self._take(index, max(start, opening.open_from), text[max(start, opening.open_from) : end])
        if opening.unit == "response" and "prompt" in self._positions:
            place = self._place(len(self.ids) - 1, int(tokens.starts[-1]), int(tokens.ends[-1]))
            self.places.append(place._replace(position="prompt"))

    def add(self, token: int) -> None:
        if token in self._ends or (self._held and decode(self._reading.tokenizer, token).isspace()):
            self._held.append(token)
            return
        for own in (*self._held, token):
            start = len(self._opening.prompt.text) + len(self.response.text)
            self.ids.append(own)
            self.response.add(own)
            self._take(len(self.ids) - 1, start, self.response.pieces[-1])
        self._held = []

    def end(self) -> None:
        while self._waiting and not self._waiting[-1].token.strip():
            self._waiting.pop()
        self.places += self._waiting
        self._waiting = []
        self._settle()

    def placed(self, chain_id: str, origin: str) -> Placed:
        """The chain as it stands."""
        opening, places = self._opening, [*self.places, *filter(None, [self.last])]
        prompt = opening.prompt
        bounds = len(prompt.text), len(prompt.text) + len(self.response.text)
        text = prompt.text + self.response.text
        parts = [*prompt.parts, *segments(text, *bounds, "assistant")] if prompt.parts else []
        steps = max((place.step or 0 for place in places), default=0)
        places = [
            place._replace(position="final" if place.step == steps else "intermediate")
            if place.step
            else place
            for place in places
        ]
        if opening.unit == "response" and places and places[-1].position == "response_middle":
            places[-1] = places[-1]._replace(position="response")
        return Placed(
            chain_id, origin, replace(prompt, text=text, parts=parts, regions=[bounds]), self.ids, places
        )

    def _place(self, index: int, start: int, end: int) -> Place:
        opening = self._opening
        has_steps = opening.unit == "line" or (opening.unit == "whole" and opening.role)
        step, token = self._step if has_steps else None, decode(self._reading.tokenizer, self.ids[index])
        return Place(token, index, index, start, end, step, None, opening.role, self._is_reasoning)

    def _take(self, index: int, start: int, piece: str) -> None:
        unit = self._opening.unit
        if unit == "none":
            return
        if self._opening.role and piece:
            self._follow_tags(start, piece)
        place = self._place(index, start, start + len(piece))
        # A token that ends inside a character, or that the tokenizer lacks, has no text, and is read all the same.
        is_partial = "\ufffd" in place.token or not (place.token or piece)
        if unit == "response":
            self._take_response(place)
        elif self._rule == "every":
            self._take_token(place, unit == "given" or is_partial or bool(piece.strip()))
        else:
            lines = piece.split("\n") if unit == "line" else [piece]
            for number, line in enumerate(lines, start=1):
                if number > 1:
                    self._settle()
                    self._in_question = False
                text = line.strip("\n") if self._rule == "last" else line.strip()
                is_visible = text or unit == "given" or (is_partial and number == len(lines))
                if is_visible and not self._in_question:
                    first = start + len(line) - len(line.lstrip())
                    self._extend(place._replace(char_start=first, char_end=first + len(line.strip())))
                start += len(line) + 1

    def _take_token(self, place: Place, is_visible: bool) -> None:
        self._has_begun |= is_visible
        self._waiting += [place] * self._has_begun
        tail = self._recent[self._recent.rfind("<") :]
        may_open = self._waits_for_tags and tail and any(tag[:-1].startswith(tail) for tag in _OPENING_TAGS)
        if is_visible and not may_open:
            self.places += self._waiting
            self._waiting = []

    def _take_response(self, place: Place) -> None:
        """The first token is also the last, until there is another."""
        is_first, self._has_begun, self.last = not self._has_begun, True, None
        position = "response_start" if is_first else "response_middle"
        is_read = position in self._positions and (is_first or self._rule == "every")
        self.places += [place._replace(position=position)] * is_read
        if "response" in self._positions and (is_first or not is_read):
            self.last = place._replace(position="response")

    def _extend(self, place: Place) -> None:
        first = self.last or place
        start = first.token_start if self._rule == "mean" else place.token_index
        self.last = place._replace(
            token_start=start, char_start=first.char_start, step=place.step and self._step
        )

    def _settle(self) -> None:
        if self.last:
            self.places.append(self.last)
            self.last, self._step = None, self._step + 1

    def _follow_tags(self, start: int, piece: str) -> None:
        """Reasoning runs from an opening tag to a closing one. White space belongs to what it follows."""
        text, closed_at = self._recent + piece, None
        for tag in THINK_TAG.finditer(text):
            if tag.end() > len(self._recent):
                self._in_tags, closed_at = not tag[1], tag.end() if tag[1] else None
                begins = start - len(self._recent) + tag.start()
                self._waiting = [
                    p._replace(reasoning=True) if p.char_end > begins else p for p in self._waiting
                ]
        if piece.strip():
            self._is_reasoning = self._in_tags or closed_at == len(text.rstrip())
        self._recent = text[-_RECENT:]
