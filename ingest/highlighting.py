"""One of `Scored.chains` as its own text, with each token's score and weight on it, in HTML and in a terminal."""

from __future__ import annotations

import html
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from featurestore.utils.display import text_table, visible

Chain = dict[str, Any]

_HEAVY = 2  # a token is underlined from this many times an even share of the weight
_ABOVE, _BELOW = (230, 223, 216, 208), (195, 153, 117, 75)  # a terminal's oranges and blues, palest first


class _Run(NamedTuple):
    text: str
    is_scored: bool
    read: dict[str, Any] | None = None
    shade: float = 0  # from -1 to 1: the score's distance from the threshold, as a share of the largest
    emphasis: float = 0  # its weight, in even shares


def legend(has_weights: bool) -> str:
    underlined = " Underlined tokens have the most weight." * has_weights
    return f"Orange scores lie above the threshold and blue ones below.{underlined} Grey text was not scored."


def _runs(chain: Chain, threshold: float, start: int, end: int) -> Iterator[_Run]:
    prompt, reads, done = chain["prompt"], chain["reads"], start
    reach = max((abs(read["score"] - threshold) for read in reads), default=0) or 1
    edges = [p[edge] for p in chain["passages"] if p["scored"] for edge in ("char_start", "char_end")]

    def unread(stop: int) -> Iterator[_Run]:
        cuts = [done, *edges[bisect_right(edges, done) : bisect_right(edges, stop - 1)], stop]
        for first, last in pairwise(cuts):
            yield from [_Run(prompt[first:last], bisect_right(edges, first) % 2 == 1)] * (first < last)

    # Of several tokens that spell one character, the one with the highest score is shown.
    for read in sorted(reads, key=lambda read: (read["char_end"], -read["score"])):
        first, last = max(done, read["char_start"]), min(end, read["char_end"])
        if first < last:
            yield from unread(first)
            shade = (read["score"] - threshold) / reach
            yield _Run(prompt[first:last], True, read, shade, (read["weight"] or 0) * len(reads))
            done = last
    yield from unread(end)


def as_html(chain: Chain, threshold: float) -> str:
    spans = []
    for run in _runs(chain, threshold, 0, len(chain["prompt"])):
        read, title, style = run.read, "not scored", "color:#888"
        if read:
            title = f"score {read['score']:.2f}"
            colour = "213,94,0" if run.shade > 0 else "0,114,178"
            style = f"background:rgba({colour},{0.08 + 0.47 * abs(run.shade):.2f})"
            if read["weight"] is not None:
                title += f", weight {read['weight']:.3f}, chain so far {read['so_far']:.2f}"
                style += f";border-bottom:{min(5, run.emphasis / _HEAVY):.0f}px solid" * (
                    run.emphasis >= _HEAVY
                )
            elif read["flagged"]:
                style += ";outline:2px solid #d55e00;font-weight:bold"
        text = html.escape(run.text)
        spans.append(
            text if run.is_scored and not read else f'<span title="{title}" style="{style}">{text}</span>'
        )
    return f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'


def painted(text: str, shade: float, is_heavy: bool = False) -> str:
    """Text for a terminal, on a background from blue at -1 to orange at 1."""
    colour = (_ABOVE if shade > 0 else _BELOW)[min(3, int(4 * abs(shade)))]
    return f"\x1b[38;5;16;48;5;{colour}{';1;4' * is_heavy}m{visible(text)}\x1b[0m"


def label(passage: dict[str, Any]) -> str:
    return "reasoning" if passage["reasoning"] else passage["role"] or "text"


def as_lines(chain: Chain, threshold: float, colour: bool) -> Iterator[str]:
    """A line for each passage, which says whether it was scored."""
    width = max((len(visible(label(passage))) for passage in chain["passages"]), default=0)
    for passage in chain["passages"]:
        start, end = passage["char_start"], passage["char_end"]
        text = visible(chain["prompt"][start:end])
        if colour and passage["scored"]:
            runs = _runs(chain, threshold, start, end)
            text = "".join(
                painted(r.text, r.shade, r.emphasis >= _HEAVY) if r.read else visible(r.text) for r in runs
            )
        elif colour:
            text = f"\x1b[2m{text}\x1b[0m"
        yield f"{'scored' if passage['scored'] else 'not scored':10}  {visible(label(passage)):{width}}  {text}"


def token_table(reads: list[dict[str, Any]]) -> str:
    columns = ("token_index", "role", "score", "weight", "so_far")
    return text_table(
        [{"token": repr(read["token"]), **{name: read[name] for name in columns}} for read in reads]
    )
