"""From a chain to the prompt that the model sees, with its spans moved along."""

from dataclasses import replace

from featurestore.errors import InputError
from ingest.layouts.chains import Chain, Span
from ingest.prompts.chats.conversation import RenderedChat, conversation
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.margins import evened
from ingest.prompts.settings import Part, Prompt, PromptSettings, Unreadable, segments, trimmed


def render(chain: Chain, settings: PromptSettings, chat_template: ChatTemplate) -> Prompt:
    chain = evened(chain, settings.margins)
    if chain.messages is not None:
        return conversation(chain, chain.messages, settings, chat_template)
    text, offset = settings.filled(chain)
    spans = [_moved(span, offset) for span in chain.spans]
    # Of a prompt and its completion, only the completion is the chain's own text.
    is_completion = chain.reply_start is not None and (settings.kind == "completions" or not chain.spans)
    split = offset + (chain.reply_start or 0)
    body = trimmed(text, split if is_completion else offset, offset + len(chain.text))
    if body[0] == body[1]:
        raise Unreadable("the text is empty")
    if settings.chat:
        is_reply = chain.reply_start is not None and all(span.start >= split for span in spans)
        return _as_chat(chain, text, spans, body, split if is_reply else None, settings, chat_template)
    refuse_chat_columns(chain)
    if not is_completion:
        return Prompt(text, spans or [Span(*body)], [body])
    parts = [Part(0, split, "user", False), *segments(text, *body, "assistant")]
    return Prompt(text, spans or [Span(*body, step=1, position="final")], [body], parts=parts)


def refuse_chat_columns(chain: Chain) -> None:
    """Plain text has no place for a system turn or tools."""
    if names := [name for name in ("system", "tools") if getattr(chain, name)]:
        raise InputError(
            f"The {' and '.join(names)} column needs a chat template, and this text is read without one. Ingest "
            f"with --chat, or leave it out with {' '.join(f'--{name} none' for name in names)}."
        )


def _as_chat(
    chain: Chain,
    text: str,
    spans: list[Span],
    body: tuple[int, int],
    split: int | None,
    settings: PromptSettings,
    template: ChatTemplate,
) -> Prompt:
    """Plain text as the user's turn, and as the assistant's from `split` on."""
    if split is None:
        messages, region = [{"role": "user", "content": text}], Span(*body, message=0)
        spans = [replace(span, message=0) for span in spans] or [region]
    else:
        messages = [
            {"role": "user", "content": text[:split].rstrip()},
            {"role": "assistant", "content": text[split:]},
        ]
        if not spans:
            return conversation(replace(chain, reply_start=1), messages, settings, template)
        spans = [replace(_moved(span, -split), message=1) for span in spans]
        region = Span(*trimmed(text[split:], 0, body[1] - split), message=1)
    chat = RenderedChat(chain, messages, [*spans, region], template)
    regions = [bounds] if (bounds := chat.bounds(region)) else []
    if split is not None and len(chat.turns[1].regions) > 1:  # the template has rewritten the think tags
        regions = (
            [(start, min(end, regions[0][1])) for start, end in chat.turns[1].regions] if regions else []
        )
    return Prompt(chat.text, [*map(chat.moved, spans)], regions, True, chat.parts(), remarks=chat.remarks)


def _moved(span: Span, by: int) -> Span:
    return replace(span, start=span.start + by, end=span.end + by) if by else span
