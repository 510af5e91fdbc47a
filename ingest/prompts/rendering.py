"""From a chain to the prompt that the model sees, with its spans moved along."""

from __future__ import annotations

from dataclasses import replace

from ingest.layouts.chains import Chain, Span
from ingest.prompts.chats.conversation import conversation
from ingest.prompts.chats.rendered import RenderedChat
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import Part, Prompt, PromptSettings, Unreadable, segments, trimmed
from ingest.readers import templates


def render(chain: Chain, settings: PromptSettings, chat_template: ChatTemplate) -> Prompt:
    if chain.messages is not None:
        return conversation(chain, chain.messages, settings, chat_template)
    text, offset, remarks = chain.text, 0, []
    if settings.template and "text" in templates.field_names(settings.template):
        text, found = templates.fill(settings.template, chain.text, chain.fields)
        offset = found or 0
        if settings.read != "last" and (later := templates.fields_after_text(settings.template)):
            remarks.append(
                f"the template has {{{later[0]}}} after the text, so no state has seen it. If the label judges it, "
                "use --read last, or name its column with --completion"
            )
    spans = [_moved(span, offset) for span in chain.spans]
    # Of a prompt and its completion, only the completion is the chain's own text.
    is_completion = chain.reply_start is not None and (settings.kind == "completions" or not chain.spans)
    split = offset + (chain.reply_start or 0)
    own = trimmed(text, split if is_completion else offset, offset + len(chain.text))
    if own[0] == own[1]:
        raise Unreadable("the text is empty")
    if settings.chat:
        is_reply = chain.reply_start is not None and all(span.start >= split for span in spans)
        prompt = _as_chat(chain, text, spans, own, split if is_reply else None, settings, chat_template)
        return replace(prompt, remarks=[*remarks, *prompt.remarks]) if remarks else prompt
    remarks += [
        f"the {name} column is not in the prompt. Add --chat to use it, or pass --{name} none"
        for name, value in (("system", chain.system), ("tools", chain.tools))
        if value
    ]
    if not is_completion:
        return Prompt(text, spans or [Span(*own)], [own], remarks=remarks)
    parts = [Part(0, split, "user", False), *segments(text, *own, "assistant")]
    return Prompt(text, spans or [Span(*own, step=1, position="final")], [own], parts=parts, remarks=remarks)


def _as_chat(
    chain: Chain,
    text: str,
    spans: list[Span],
    own: tuple[int, int],
    split: int | None,
    settings: PromptSettings,
    template: ChatTemplate,
) -> Prompt:
    """Plain text as the user's turn, and as the assistant's from `split` on."""
    if split is None:
        messages, region = [{"role": "user", "content": text}], Span(*own, message=0)
        spans = [replace(span, message=0) for span in spans] or [region]
    else:
        messages = [
            {"role": "user", "content": text[:split].rstrip()},
            {"role": "assistant", "content": text[split:]},
        ]
        if not spans:
            return conversation(replace(chain, reply_start=1), messages, settings, template)
        spans = [replace(_moved(span, -split), message=1) for span in spans]
        region = Span(*trimmed(text[split:], 0, own[1] - split), message=1)
    chat = RenderedChat(chain, messages, [*spans, region], template)
    regions = [bounds] if (bounds := chat.bounds(region)) else []
    if split is not None and len(chat.turns[1].regions) > 1:  # the template has rewritten the think tags
        regions = (
            [(start, min(end, regions[0][1])) for start, end in chat.turns[1].regions] if regions else []
        )
    return Prompt(
        chat.text, [*map(chat.moved, spans)], regions, True, sorted(chat.parts()), remarks=chat.remarks
    )


def _moved(span: Span, by: int) -> Span:
    return replace(span, start=span.start + by, end=span.end + by) if by else span
