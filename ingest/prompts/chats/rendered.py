"""A chat as its template renders it: where each turn's text, reasoning and calls are, and what is left out."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ingest.layouts.chains import Chain, Span
from ingest.layouts.messages import MEDIA, Message, without_tags
from ingest.prompts.chats.placement import Place, Placement
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.chats.turns import Piece, Turn, adapt
from ingest.prompts.settings import Part, Unreadable, segments, trimmed

# By their names in --drop.
_DROPPABLE = {
    "system": "a system turn",
    "tools": "the tools",
    "tool_calls": "tool calls",
    "reasoning": "reasoning",
    "text": "the text of a turn (it may know only the roles system, user, assistant and tool)",
    "media": "an image, a sound or a file",
}


@dataclass(slots=True)
class PlacedTurn:
    """One turn in characters of the prompt."""

    role: str
    is_empty: bool
    text: list[Part]  # its content, parted into reasoning and the rest
    regions: list[tuple[int, int]]  # the same in as few ranges as the template leaves of it
    verbatim: int | None  # where the end of the content that the template left unchanged begins
    reasoning: list[Part]  # from a key of its own
    reasoning_is_content: bool
    calls: list[Part]  # only of the turns whose calls are read
    keeps_end: bool  # whether the last thing in the turn reaches the prompt


class RenderedChat:
    """Messages are numbered as in the chain, whatever system turn is put before them."""

    def __init__(
        self,
        chain: Chain,
        messages: list[Message],
        spans: list[Span],
        template: ChatTemplate,
        calls_read: Collection[int] = (),
    ) -> None:
        opening = [{"role": "system", "content": chain.system}] if chain.system else []
        self._shift, self._template = len(opening), template
        self._tools = [] if template.has_own_tools else chain.tools or []
        with_calls = {index + self._shift for index in calls_read}
        try:
            self._render(opening + messages, with_calls)
        except Unreadable as reason:
            if opening and "system" in str(reason).lower():
                raise Unreadable(f"{reason} (--system none leaves the system column out)") from None
            raise
        contents = [_content_pieces(turn) for turn in self._turns]
        tools = [
            Piece(("tools", number, "function", "name"), 0, len(tool["function"]["name"]))
            for number, tool in enumerate(self._tools)
        ]
        pieces = [*tools, *map(self._piece_of, spans)]
        for turn, content in zip(self._turns, contents, strict=True):
            pieces += [*(piece for piece, _ in content), *turn.calls, *filter(None, [turn.reasoning])]
            pieces += [_whole(turn)] if content else []
        self._placement = Placement(template, self._chat, self.text, pieces)
        self.remarks: list[str] = []
        self._dropped = {"tools"} if not all(map(self._placement.of, tools)) else set()
        if any(message.get(MEDIA) for message in messages):
            self._dropped.add("media")
        placed = [
            self._place(turn, content, index in with_calls)
            for index, (turn, content) in enumerate(zip(self._turns, contents, strict=True))
        ]
        self.opening, self.turns = placed[: self._shift], placed[self._shift :]
        if lost := sorted(self._dropped.difference(template.may_drop)):
            raise Unreadable(
                f"the chat template drops or cuts {' and '.join(_DROPPABLE[what] for what in lost)}. Choose a model "
                f"whose template keeps it all, or pass --drop {','.join(sorted({*lost, *template.may_drop}))} to go "
                "on without"
            )

    def _render(self, messages: list[Message], with_calls: set[int]) -> None:
        for native in (True, False):
            self._turns = [
                adapt(message, index, self._template, needs_calls=index in with_calls, native=native)
                for index, message in enumerate(messages)
            ]
            self._chat = {"messages": [turn.message for turn in self._turns], "tools": self._tools}
            try:
                self.text = self._template.apply(self._chat)
                return
            except Unreadable:
                if not native:
                    raise

    def parts(self) -> Iterator[Part]:
        for turn in self.opening + self.turns:
            yield from (*turn.reasoning, *turn.text, *turn.calls)

    def _piece_of(self, span: Span) -> Piece:
        turn = self._turns[(span.message or 0) + self._shift]
        return Piece(turn.text.path, span.start + turn.offset, span.end + turn.offset)

    def bounds(self, span: Span) -> tuple[int, int] | None:
        """What is left of a span that was given to the constructor."""
        place = self._placement.of(self._piece_of(span))
        return trimmed(self.text, place.start, place.end) if place else None

    def moved(self, span: Span) -> Span:
        """One of those spans, which must be in the prompt whole."""
        place = self._placement.of(self._piece_of(span))
        if place is None or not place.is_whole:
            raise Unreadable(
                f"the chat template drops or rewrites span {span.start}-{span.end} of message {span.message}"
            )
        return replace(span, start=place.start, end=place.end)

    def _place(self, turn: Turn, content: list[tuple[Piece, bool]], reads_calls: bool) -> PlacedTurn:
        placement, role = self._placement, turn.role
        whole = placement.of(_whole(turn)) if content else None
        # For each piece in the order of the turn: what it is, and where it is.
        pieces: list[tuple[str, Place | None]] = []
        reasoning = []
        if turn.reasoning:
            pieces.append(("reasoning", place := placement.of(turn.reasoning)))
            reasoning = [Part(place.start, place.end, role, True)] if place else []
        if whole and whole.end - whole.verbatim == _whole(turn).end - _whole(turn).start:
            text = segments(self.text, whole.start, whole.end, role)
            regions = [(whole.start, whole.end)]
            pieces.append(("text", whole))
        else:
            places = [(placement.of(piece), is_reasoning) for piece, is_reasoning in content]
            text = [Part(*trimmed(self.text, at.start, at.end), role, kind) for at, kind in places if at]
            regions = [(part.start, part.end) for part in text]
            pieces += [("reasoning" if is_reasoning else "text", at) for at, is_reasoning in places]
        call_places = [placement.of_call(call) if reads_calls else placement.of(call) for call in turn.calls]
        pieces += [("tool_calls", place) for place in call_places]
        lost = {what for what, place in pieces if not (place and place.is_whole)}
        self._dropped |= {"system"} if lost and role == "system" else lost
        if turn.calls_are_written:
            self.remarks.append(
                "the chat template has no place for tool calls, so those that are read are written into the "
                "reply as JSON. A model that is trained to call tools has a form of its own"
            )
        return PlacedTurn(
            role=role,
            is_empty=not pieces,
            text=text,
            regions=regions,
            verbatim=trimmed(self.text, whole.verbatim, whole.end)[0]
            if whole and whole.verbatim < whole.end
            else None,
            reasoning=reasoning,
            reasoning_is_content=turn.reasoning_is_content,
            calls=[Part(at.start, at.end, role, False) for at in call_places if at and reads_calls],
            keeps_end=bool(pieces and pieces[-1][1]),
        )


def _whole(turn: Turn) -> Piece:
    return Piece(turn.text.path, *trimmed(turn.message["content"], turn.text.start, turn.text.end))


def _content_pieces(turn: Turn) -> list[tuple[Piece, bool]]:
    """The runs of a turn's content, and whether each is reasoning. Templates rewrite the tags between them."""
    content, pieces = turn.message["content"], []
    for part in segments(content, turn.text.start, turn.text.end, turn.role):
        bounds = without_tags(content, part.start, part.end) if part.is_reasoning else part[:2]
        start, end = trimmed(content, *bounds)
        if start < end:
            pieces.append((Piece(turn.text.path, start, end), part.is_reasoning))
    return pieces
