"""A chat as its template renders it, and which of its turns are read."""

from collections.abc import Collection
from dataclasses import replace

from ingest.layouts.chains import Chain, Span
from ingest.layouts.messages import CALL_ROLES, MEDIA, Message, usual_role
from ingest.prompts.chats.placement import PlacedTurn, Placement
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.chats.turns import Piece, Turn
from ingest.prompts.settings import Part, Prompt, PromptSettings, Unreadable, trimmed

# By their names in --drop.
_DROPPABLE = {
    "system": "a system turn",
    "tools": "the tools",
    "tool_calls": "tool calls",
    "reasoning": "reasoning",
    "text": "the text of a turn (it may know only the roles system, user, assistant and tool)",
    "media": "an image, a sound or a file",
}
_CALLS_ARE_WRITTEN = (
    "the chat template has no place for tool calls, so those that are read are written into the reply as JSON. "
    "A model that is trained to call tools has a form of its own"
)


class RenderedChat:
    """A prompt, and where each turn lies in it. Turns are numbered as in the chain, whatever is put before them.

    Raises:
        Unreadable: If the template refuses the chat, or drops a part of it that --drop does not name.
    """

    def __init__(
        self,
        chain: Chain,
        messages: list[Message],
        spans: list[Span],
        template: ChatTemplate,
        calls_read: Collection[int] = (),
    ) -> None:
        opening = [{"role": "system", "content": chain.system}] if chain.system else []
        shift, tools = len(opening), [] if template.has_own_tools else chain.tools or []
        for native in (True, False):
            turns = [
                Turn(message, index, template, index - shift in calls_read, native)
                for index, message in enumerate(opening + messages)
            ]
            chat = {"messages": [turn.message for turn in turns], "tools": tools}
            try:
                self.text = template.apply(chat)
                break
            except Unreadable as reason:
                if not native:
                    is_column = opening and "system" in str(reason).lower()
                    remedy = " (--system none leaves the system column out)" if is_column else ""
                    raise Unreadable(f"{reason}{remedy}") from None
        self._turns = turns[shift:]
        names = [
            Piece(("tools", number, "function", "name"), 0, len(tool["function"]["name"]))
            for number, tool in enumerate(tools)
        ]
        pieces = [*names, *map(self._piece_of, spans), *(piece for turn in turns for piece in turn.pieces)]
        self._placement = Placement(template, chat, self.text, pieces)
        placed = [PlacedTurn(turn, self._placement) for turn in turns]
        self.opening, self.turns = placed[:shift], placed[shift:]
        self.remarks = [_CALLS_ARE_WRITTEN for turn in turns if turn.calls_are_written]
        lost = {
            *(what for turn in placed for what in turn.lost),
            *("tools" for name in names if not self._placement.of(name)),
            *("media" for message in messages if message.get(MEDIA)),
        }
        if refused := sorted(lost.difference(template.may_drop)):
            raise Unreadable(
                f"the chat template drops or cuts {' and '.join(_DROPPABLE[what] for what in refused)}. Choose a "
                f"model whose template keeps it all, or pass --drop {','.join(sorted({*lost, *template.may_drop}))} "
                "to go on without"
            )

    def parts(self) -> list[Part]:
        return sorted(
            part for turn in self.opening + self.turns for part in turn.reasoning + turn.text + turn.calls
        )

    def _piece_of(self, span: Span) -> Piece:
        turn = self._turns[span.message or 0]
        return Piece(turn.path, span.start + turn.offset, span.end + turn.offset)

    def bounds(self, span: Span) -> tuple[int, int] | None:
        """Return what is left of a span that was given to the constructor."""
        place = self._placement.of(self._piece_of(span))
        return trimmed(self.text, place.start, place.end) if place else None

    def moved(self, span: Span) -> Span:
        """Return one of those spans in the prompt, which must have it whole."""
        place = self._placement.of(self._piece_of(span))
        if place is None or not place.is_whole:
            raise Unreadable(
                f"the chat template drops or rewrites span {span.start}-{span.end} of message {span.message}"
            )
        return replace(span, start=place.start, end=place.end)


def conversation(
    chain: Chain,
    messages: list[Message],
    settings: PromptSettings,
    template: ChatTemplate,
    is_open: bool = False,
) -> Prompt:
    """Return a chat's prompt, with a span for each turn that is read unless the chain has its own.

    `is_open` says that a reply is still to come, so that there need be nothing to read yet.
    """
    asked = [name.strip().lower() for name in settings.roles or ["assistant"]]
    roles = {usual_role(name) for name in asked if name not in CALL_ROLES}
    texts, calls, last_index = _chosen(chain, messages, roles, any(name in CALL_ROLES for name in asked))
    spans = [
        span
        for span in chain.spans
        if not settings.roles or usual_role(messages[span.message or 0]["role"]) in roles
    ]
    chat = RenderedChat(chain, messages, spans, template, calls)
    with_text = {*texts, *(span.message or 0 for span in spans)}
    read = [(turn, True) for turn in chat.opening if turn.role in roles]
    read += [(chat.turns[index], index in with_text) for index in sorted({*with_text, *calls})]
    regions = sorted(region for turn, has_text in read for region in _regions(turn, has_text))
    last = None if last_index is None else chat.turns[last_index]
    # By default a label is the last reply's. Where spans or only other roles are read, it is the whole chat's.
    label_turns = chain.label_turns or ("all" if chain.spans or "assistant" not in roles else "last")
    label_from = min(_regions(last, True), default=(0, 0))[0] if last and label_turns == "last" else 0
    prompt = Prompt(
        chat.text, [*map(chat.moved, spans)], regions, True, chat.parts(), label_from, chat.remarks
    )
    if chain.spans:
        return prompt
    if last:
        _check_last(last, settings.read)
    if settings.read == "last":
        return replace(prompt, label_from=0)
    bounds = [
        _bounds(turn, has_text, settings.read)
        for turn, has_text in read
        if (turn is last or turn.calls or (has_text and turn.regions)) and _regions(turn, has_text)
    ]
    if not (bounds or is_open):
        raise Unreadable(
            f"it has no {' or '.join(asked)} turn. Name a column that holds the reply with --completion, choose "
            "the turns with --roles, or use --read last"
        )
    later = [] if last_index is None or "assistant" not in roles else chat.turns[last_index + 1 :]
    if chain.label is not None and not chain.label_turns and not all(turn.is_empty for turn in later):
        raise Unreadable(
            "turns follow the last reply, and its label may judge them. Pass --label-turns last if it judges that "
            "reply, or else --read last, or add their role to --roles"
        )
    turn_spans = [
        Span(start, end, step=step, position="final" if step == len(bounds) else "intermediate")
        for step, (start, end) in enumerate(bounds, start=1)
    ]
    return replace(prompt, spans=turn_spans)


def _chosen(
    chain: Chain, messages: list[Message], wanted: set[str], wants_calls: bool
) -> tuple[list[int], list[int], int | None]:
    """The indices of the turns whose text is read, of those whose calls are, and of the last of them all."""
    roles = [usual_role(message["role"]) for message in messages]
    # A reply in the prompt of a completion is not what the label judges.
    judged = [at for at, role in enumerate(roles) if role != "assistant" or at >= (chain.reply_start or 0)]
    texts = [at for at in judged if roles[at] in wanted]
    calls = [
        at
        for at in judged
        if wants_calls and (messages[at].get("tool_calls") or messages[at]["role"] in CALL_ROLES)
    ]
    # An empty reply is still the last one, but an empty turn of another role after it is only padding.
    ends = [
        at
        for at in texts
        if "assistant" not in wanted or roles[at] == "assistant" or messages[at]["content"].strip()
    ]
    last = max(ends + calls, default=None)
    return texts, calls if last is None or chain.spans else [*calls, last], last


def _regions(turn: PlacedTurn, has_text: bool) -> list[tuple[int, int]]:
    calls = [part[:2] for part in turn.calls]
    return [*(part[:2] for part in turn.reasoning), *turn.regions, *calls] if has_text else calls


def _check_last(turn: PlacedTurn, read: str) -> None:
    """The label judges this turn, so no earlier one may take its place."""
    if turn.is_empty and read != "last":
        raise Unreadable(
            f"its last {turn.role} turn is empty, so there is nothing to read. Fill it or remove it"
        )
    if not (turn.is_empty or turn.keeps_end) and (read != "last" or turn.role == "assistant"):
        raise Unreadable(
            f"the chat template drops the end of its last {turn.role} turn, which is where it would be read. "
            "Choose a model whose template has a place for it"
        )


def _bounds(turn: PlacedTurn, has_text: bool, read: str) -> tuple[int, int]:
    """A turn as one span. It always ends where the turn does, and begins where the rule needs it to."""
    starts, ends = zip(*_regions(turn, has_text), strict=True)
    start, end = min(starts), max(ends)
    if read in ("span", "step-end") and has_text and turn.verbatim is not None:
        return min(turn.verbatim, end - 1), end
    if read == "mean" and has_text and not turn.reasoning_is_content:
        return min((part.start for part in turn.text + turn.calls), default=start), end
    return start, end
