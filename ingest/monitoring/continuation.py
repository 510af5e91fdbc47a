"""A text that grows by a token at a time. It is read where an ingest would read it, had it ended there."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ingest.layouts.chains import Chain, Span
from ingest.monitoring.openings import Opening
from ingest.monitoring.reading import Reading
from ingest.monitoring.shaping import line_spans, numbered
from ingest.prompts.read_points import Located, ReadPoint, find_read_points
from ingest.prompts.responses import ResponseText
from ingest.prompts.settings import ResponseStart, segments, trimmed
from ingest.prompts.tokens import Tokens, decode

Piece = tuple[int, str]  # a token, and the text that it adds

_OPENED = re.compile(r"<think(ing)?>\s*\Z")


class Holdback:
    """Gives out a response's tokens once they are known to be part of it, as they would be in training.

    An end token or padding counts only if more text follows it, and the beginning of a stop string only if the
    rest does not.
    """

    def __init__(self, opening: Opening, reading: Reading, padding: Collection[int] = ()) -> None:
        self._tokenizer, self._stops = reading.tokenizer, reading.settings.stop or ()
        self._text = ResponseText(reading.tokenizer, opening.tokens.ids.tolist(), self._stops)
        self._ends, self._held, self._n_given = {*reading.end_tokens, *padding}, list[int](), 0
        self.is_stopped = False

    def add(self, token: int) -> list[Piece]:
        self._held.append(token)
        is_blank = len(self._held) > 1 and decode(self._tokenizer, token).isspace()
        if self.is_stopped or token in self._ends or is_blank:
            return []
        text = self._text
        while self._held:
            if stopped := text.add(self._held.pop(0)):
                self.is_stopped = True
                return self._give(len(stopped.ids or ()))
        begun = (n for stop in self._stops for n in range(1, len(stop)) if text.text.endswith(stop[:n]))
        doubtful, count = max(begun, default=0), len(text.ids)
        while self._stops and count > self._n_given and (doubtful > 0 or not text.pieces[count - 1]):
            count -= 1
            doubtful -= len(text.pieces[count])
        return self._give(count)

    def rest(self) -> list[Piece]:
        """What was still in doubt, now that the response has ended."""
        return [] if self.is_stopped else self._give(len(self._text.ids))

    def _give(self, count: int) -> list[Piece]:
        start, self._n_given = self._n_given, max(count, self._n_given)
        return list(zip(self._text.ids[start:count], self._text.pieces[start:count], strict=True))


class Continuation:
    def __init__(self, opening: Opening, reading: Reading, chain: Chain) -> None:
        self._opening, self._reading, self._chain = opening, reading, chain
        self._waits_for_tags = any("reasoning" in name for name in reading.probe.token_choice.columns)
        self.text, self.tokens = opening.prompt.text, opening.tokens
        opened = _OPENED.search(self.text)  # by the template
        self._reply_from = opened.start() if opened else len(self.text)

    def append(self, token: int, piece: str) -> None:
        spelling = decode(self._reading.tokenizer, token)
        piece = piece if piece or spelling else "\ufffd"  # the tokenizer lacks it
        start, self.text = len(self.text), self.text + piece
        # A token that ends inside a character has no text yet, and is read with that character.
        end = len(self.text) + (not piece.strip() and spelling.endswith("\ufffd"))
        ids, starts, ends = self.tokens.ids, self.tokens.starts, self.tokens.ends
        self.tokens = Tokens(np.append(ids, np.int32(token)), np.append(starts, start), np.append(ends, end))

    def located(self, skip: int = 0) -> Located:
        """The chain as it stands, without its first `skip` read points."""
        opening, unit, prompt = self._opening, self._opening.unit, self._opening.prompt
        text = self.text + ("\ufffd" if self.tokens.ends[-1] > len(self.text) else "")
        bounds = (opening.open_from, len(text))
        if unit in ("whole", "line"):
            bounds = trimmed(text, *bounds)
        regions = [bounds] if unit != "none" and bounds[0] < bounds[1] else []
        if unit == "line":
            spans = line_spans(text, opening.open_from)
        elif prompt.parts:
            spans = numbered([*((span.start, span.end) for span in prompt.spans), *regions])
        else:
            spans = [Span(*region) for region in regions]
        reply = segments(text, self._reply_from, len(text), "assistant") if prompt.parts else []
        response = (
            ResponseStart(len(opening.tokens.ids), self._reading.positions) if unit == "response" else None
        )
        prompt = replace(
            prompt,
            text=text,
            spans=prompt.spans if unit == "none" else spans,
            regions=[*prompt.regions, *regions],
            parts=[*prompt.parts, *reply],
            response=response,
        )
        # The last token that counts: the prompt's if the reply is not read, and never white space after a text.
        count = len(opening.tokens.ids) if unit == "none" else None
        if self._reading.rule == "last" and unit == "whole":
            count = int(self.tokens.over(*bounds)[-1]) + 1 if regions else 0
        tokens = Tokens(self.tokens.ids[:count], self.tokens.starts[:count], self.tokens.ends[:count])
        return Located(
            self._chain, prompt, self.tokens, find_read_points(prompt, tokens, self._reading.rule, skip)
        )

    def is_settled(self, point: ReadPoint) -> bool:
        """Whether no further text can move a read point, or change whether the probe reads it."""
        opening, rule = self._opening, self._reading.rule
        if opening.unit == "response":
            stays = rule == "every" and "response_middle" in self._reading.positions
            return point.position != "response" or (stays and point.token_index > len(opening.tokens.ids))
        if opening.unit == "none" or point.char_end <= opening.open_from:
            return True
        if rule != "every":
            return opening.unit == "line" and self.text.find("\n", point.char_end - 1) >= 0
        tag = self.text.rfind("<", -len("<thinking"))
        may_open = tag >= 0 and "<thinking".startswith(self.text[tag:])
        return not (self._waits_for_tags and may_open and point.char_end > tag)
