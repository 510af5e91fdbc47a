"""Where in a prompt a state is read. Ingest, scoring and live scoring all find it here."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ingest.grading.answers import reasoning_end
from ingest.layouts.chains import Chain, Span
from ingest.prompts.settings import Part, Prompt, ResponseStart, Unreadable, trimmed
from ingest.prompts.tokens import Tokens


class ReadPoint(NamedTuple):
    """One example's place. Its state is the mean over the tokens from `token_start` to `token_index`."""

    token_start: int
    token_index: int
    char_start: int
    char_end: int
    step: int | None
    position: str | None
    role: str | None
    reasoning: bool
    span: Span  # which has its label, if it has one of its own


class Located(NamedTuple):
    """A chain as the model sees it, with its read points."""

    chain: Chain
    prompt: Prompt
    tokens: Tokens
    points: list[ReadPoint]


_Place = tuple[int, int, int, int, Span]  # a read point's tokens, characters and span
_NO_SPAN, _NO_PART = Span(0, 0), Part(0, 0, None, False)


def find_read_points(prompt: Prompt, tokens: Tokens, rule: str, skip: int = 0) -> list[ReadPoint]:
    """A prompt's read points, in order.

    Args:
        prompt: The text, with its spans and regions.
        tokens: Those of that text.
        rule: A value of `--read`.
        skip: How many of the first to leave out, so that a growing text costs only its new read points.

    Raises:
        Unreadable: If a span ends on no token.
    """
    if prompt.response:
        places = _in_response(prompt.text, prompt.response, tokens, rule, skip)
    elif rule == "every":
        places = _every_token(prompt, tokens, skip)
    elif rule == "last":
        # A trailing space has an empty range in some tokenizers, but unlike an added token not at 0.
        last: list[int] = (
            np.flatnonzero(tokens.ends > 0)[-1:].tolist() if prompt.is_chat or prompt.text.strip() else []
        )
        places = (_token(tokens, index, Span(0, 0, position="last")) for index in last[skip:])
    else:
        places = (_at_end(prompt, tokens, rule, *run) for run in list(_runs(prompt, rule))[skip:])
    points = []
    for token_start, token_index, start, end, span in places:
        part = prompt.part_at(end) or _NO_PART
        turn = part.role, part.is_reasoning
        points.append(ReadPoint(token_start, token_index, start, end, span.step, span.position, *turn, span))
    return points


def scored_tokens(prompt: Prompt, tokens: Tokens, point: ReadPoint, rule: str) -> tuple[int, int]:
    """The tokens `[first, stop)` whose log-probabilities are a row's confidence. Nothing predicts a text's first.

    In a response it is that of the response so far, and at `prompt` that of the likeliest first token.
    """
    first = last = point.token_index
    if prompt.response:
        return prompt.response.first_token, last + 1
    if rule != "every":
        # The last token may be a template's, and then the chain's own text before it is what a label judges.
        region = prompt.regions[-1] if prompt.regions else (0, len(prompt.text))
        held = tokens.over(*(region if rule == "last" else (point.char_start, point.char_end)))
        first, last = (int(held[0]), min(int(held[-1]), last)) if len(held) else (first, last)
    return (max(first, 1), last + 1) if last else (0, 0)


def _token(tokens: Tokens, index: int, span: Span) -> _Place:
    return index, index, int(tokens.starts[index]), int(tokens.ends[index]), span


def _every_token(prompt: Prompt, tokens: Tokens, skip: int) -> Iterator[_Place]:
    spans, owners = [_NO_SPAN, *prompt.spans], np.zeros(len(tokens.ids), dtype=np.intp)
    is_read = np.zeros(len(tokens.ids), dtype=bool)
    for number, span in enumerate(prompt.spans, start=1):
        owners[tokens.over(span.start, span.end)] = number
    for region in prompt.regions:
        is_read[tokens.over(*region)] = True
    return (_token(tokens, index, spans[owners[index]]) for index in np.flatnonzero(is_read)[skip:].tolist())


def _in_response(
    text: str, response: ResponseStart, tokens: Tokens, rule: str, skip: int
) -> Iterator[_Place]:
    (first, positions), last = response, len(tokens.ids) - 1
    passed = max(0, skip - len(positions))  # at least this many of those skipped are in the middle
    places = [("prompt", first - 1)]
    if last >= first:
        middle = range(first + 1 + passed, last) if rule == "every" else ()
        places.append(("response_start", first))
        start = int(tokens.starts[first])
        if end := reasoning_end(text[start:]):
            places.append(("reasoning_end", int(tokens.over(start, start + end)[-1])))
        places += [*(("response_middle", at) for at in middle), ("response", last)]
        places.sort(key=lambda place: place[1])
    wanted = [place for place in places if place[0] in positions]
    return (
        _token(tokens, index, Span(0, 0, position=position)) for position, index in wanted[skip - passed :]
    )


def _runs(prompt: Prompt, rule: str) -> Iterator[tuple[int, int, Span]]:
    """The runs of characters that are each read at their end."""
    if rule.startswith("regex:"):
        pattern = re.compile(rule.removeprefix("regex:"))
        for offset, limit in prompt.regions:
            for match in pattern.finditer(prompt.text[offset:limit]):
                start, end = (offset + at for at in match.span(1 if pattern.groups else 0))
                if end > start:
                    inside = [span for span in prompt.spans if span.start < end <= span.end]
                    yield start, end, inside[-1] if inside else _NO_SPAN
        return
    for span in prompt.spans:
        end = span.end
        if rule == "step-end":
            limit = next((stop for start, stop in prompt.regions if start < end <= stop), end)
            line_end = prompt.text.find("\n", end - 1, limit)
            end = trimmed(prompt.text, span.start, limit if line_end < 0 else line_end)[1]
        yield span.start, end, span


def _at_end(prompt: Prompt, tokens: Tokens, rule: str, start: int, end: int, span: Span) -> _Place:
    # A tokenizer that composes a letter and its accents gives all of them the letter's place.
    text, letter = prompt.text, end - 1
    while letter and (unicodedata.category(text[letter])[0] == "M" or "\u1160" <= text[letter] <= "\u11ff"):
        letter -= 1
    # A character that is split over tokens is only complete at the last of them.
    holders = tokens.over(letter, end)
    if not len(holders):
        raise Unreadable(
            f"the last character of the span {text[start:end][-20:]!r} is on no token. End it on a visible character"
        )
    last = int(holders[-1])
    return int(tokens.over(start, end)[0]) if rule == "mean" else last, last, start, end, span
