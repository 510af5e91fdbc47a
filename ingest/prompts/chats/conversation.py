"""Which turns of a chat are read, and where."""

from __future__ import annotations

from ingest.layouts.chains import Chain, Span
from ingest.layouts.messages import CALL_ROLES, Message, usual_role
from ingest.prompts.chats.rendered import PlacedTurn, RenderedChat
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import Prompt, PromptSettings, Unreadable


class _Choice:
    """The turns that --roles chooses, by their index."""

    def __init__(self, chain: Chain, messages: list[Message], asked: list[str] | None) -> None:
        names = [name.strip().lower() for name in asked or ["assistant"]]
        self.roles = {usual_role(name) for name in names if name not in CALL_ROLES}
        self.wanted = " or ".join(names)
        roles = [usual_role(message["role"]) for message in messages]
        # A reply in the prompt of a completion is not what the label judges.
        open_turns = [
            at for at, role in enumerate(roles) if role != "assistant" or at >= (chain.reply_start or 0)
        ]
        self.texts = [at for at in open_turns if roles[at] in self.roles]
        self.calls = []
        if any(name in CALL_ROLES for name in names):
            self.calls = [
                at
                for at in open_turns
                if messages[at].get("tool_calls") or messages[at]["role"] in CALL_ROLES
            ]
        # An empty reply is still the last one, but an empty turn of another role after it is only padding.
        padding = "assistant" in self.roles
        ends = [
            at
            for at in self.texts
            if not padding or roles[at] == "assistant" or messages[at]["content"].strip()
        ]
        self.last = max([*ends, *self.calls], default=None)
        if self.last is not None and not chain.spans:
            self.calls.append(self.last)


def conversation(
    chain: Chain,
    messages: list[Message],
    settings: PromptSettings,
    template: ChatTemplate,
    is_open: bool = False,
) -> Prompt:
    """`is_open` says that a reply is still to come, so that there need be nothing to read yet."""
    choice = _Choice(chain, messages, settings.roles)
    spans = [
        span
        for span in chain.spans
        if not settings.roles or usual_role(messages[span.message or 0]["role"]) in choice.roles
    ]
    chat = RenderedChat(chain, messages, spans, template, choice.calls)
    with_text = {*choice.texts, *(span.message or 0 for span in spans)}
    read = [(chat.turns[index], index in with_text) for index in sorted({*with_text, *choice.calls})]
    read = [(turn, True) for turn in chat.opening if turn.role in choice.roles] + read
    regions = sorted(region for turn, has_text in read for region in _regions(turn, has_text))
    last = None if choice.last is None else chat.turns[choice.last]
    # By default a label is the last reply's. Where spans or only other roles are read, it is the whole chat's.
    labels_last = (
        chain.label_turns or ("all" if chain.spans or "assistant" not in choice.roles else "last")
    ) == "last"
    label_from = min(_regions(last, True), default=(0, 0))[0] if last and labels_last else 0
    if chain.spans:
        return _prompt(chat, [chat.moved(span) for span in spans], regions, label_from)

    if last:
        _check_last(last, settings.read)
    turn_bounds = [
        bounds
        for turn, has_text in read
        if (turn is last or turn.calls or (has_text and turn.regions))
        and (bounds := _bounds(turn, has_text, settings.read))
    ]
    if settings.read == "last":
        return _prompt(chat, [], regions)
    if not (turn_bounds or is_open):
        raise Unreadable(
            f"it has no {choice.wanted} turn. Name a column that holds the reply with --completion, choose the "
            "turns with --roles, or use --read last"
        )
    turn_spans = [
        Span(start, end, step=step, position="final" if step == len(turn_bounds) else "intermediate")
        for step, (start, end) in enumerate(turn_bounds, start=1)
    ]
    later = [] if choice.last is None or "assistant" not in choice.roles else chat.turns[choice.last + 1 :]
    if chain.label is not None and not chain.label_turns and not all(turn.is_empty for turn in later):
        raise Unreadable(
            "turns follow the last reply, and its label may judge them. Pass --label-turns last if it judges that "
            "reply, or else --read last, or add their role to --roles"
        )
    return _prompt(chat, turn_spans, regions, label_from)


def _prompt(
    chat: RenderedChat, spans: list[Span], regions: list[tuple[int, int]], label_from: int = 0
) -> Prompt:
    return Prompt(chat.text, spans, regions, True, sorted(chat.parts()), label_from, chat.remarks)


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


def _bounds(turn: PlacedTurn, has_text: bool, read: str) -> tuple[int, int] | None:
    """A turn as one span. It always ends where the turn does, and begins where the rule needs it to."""
    regions = _regions(turn, has_text)
    if not regions:
        return None
    start, end = min(start for start, _ in regions), max(end for _, end in regions)
    if read in ("span", "step-end") and has_text and turn.verbatim is not None:
        return min(turn.verbatim, end - 1), end
    if read == "mean" and has_text and not turn.reasoning_is_content:
        return min((part.start for part in turn.text + turn.calls), default=start), end
    return start, end
