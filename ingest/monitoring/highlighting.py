"""A scored chain as its own text, with each token's score and weight on it, in HTML and in a terminal."""

from __future__ import annotations

import html
from collections.abc import Iterator
from itertools import groupby

from featurestore.utils.display import text_table, visible
from ingest.monitoring.records import Passage, ScoredChain, ScoredRead

_HEAVY = 2  # a token is underlined from this many times an even share of the weight
_ABOVE, _BELOW = (230, 223, 216, 208), (195, 153, 117, 75)  # a terminal's oranges and blues, palest first


def legend(has_weights: bool) -> str:
    underlined = " Underlined tokens have the most weight." if has_weights else ""
    return f"Orange scores lie above the threshold and blue ones below.{underlined} Grey text was not scored."


class _Marks:
    """For each character its read point, or else whether one stands for it."""

    def __init__(self, chain: ScoredChain, threshold: float) -> None:
        self._chain, self._threshold = chain, threshold
        self._reach = max((abs(read.score - threshold) for read in chain.reads), default=0) or 1  # type: ignore[operator]
        self._marks: list[ScoredRead | bool] = [False] * len(chain.prompt)
        for passage in chain.passages:
            self._mark(passage, passage.scored)
        # Of several tokens that spell one character, the one with the highest score is shown.
        for read in sorted(chain.reads, key=lambda read: (-read.char_end, read.score)):
            self._mark(read, read)

    def _mark(self, place: Passage | ScoredRead, mark: ScoredRead | bool) -> None:
        self._marks[place.char_start : place.char_end] = [mark] * (place.char_end - place.char_start)

    def runs(self, start: int, end: int) -> Iterator[tuple[str, ScoredRead | bool]]:
        for mark, places in groupby(range(start, end), self._marks.__getitem__):
            yield "".join(self._chain.prompt[at] for at in places), mark

    def look(self, read: ScoredRead) -> tuple[float, float]:
        """Its distance from the threshold as a share of the largest, and its weight in heavy shares."""
        shade = (read.score - self._threshold) / self._reach  # type: ignore[operator]
        return shade, (read.weight or 0) * len(self._chain.reads) / _HEAVY


def as_html(chain: ScoredChain, threshold: float) -> str:
    marks, spans = _Marks(chain, threshold), []
    for text, read in marks.runs(0, len(chain.prompt)):
        title, style = "not scored", "color:#888"
        if isinstance(read, ScoredRead):
            shade, emphasis = marks.look(read)
            title = f"score {read.score:.2f}"
            style = (
                f"background:rgba({'213,94,0' if shade > 0 else '0,114,178'},{0.08 + 0.47 * abs(shade):.2f})"
            )
            if read.weight is not None:
                title += f", weight {read.weight:.3f}, chain so far {read.so_far:.2f}"
                style += f";border-bottom:{min(5, emphasis):.0f}px solid" if emphasis >= 1 else ""
            elif read.flagged:
                style += ";outline:2px solid #d55e00;font-weight:bold"
        text = html.escape(text)
        spans.append(text if read is True else f'<span title="{title}" style="{style}">{text}</span>')
    return f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'


def paragraphs(*lines: str) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def painted(text: str, shade: float, emphasis: float = 0) -> str:
    """Text for a terminal, on a background from blue at -1 to orange at 1."""
    color = (_ABOVE if shade > 0 else _BELOW)[min(3, int(4 * abs(shade)))]
    return f"\x1b[38;5;16;48;5;{color}{';1;4' if emphasis >= 1 else ''}m{visible(text)}\x1b[0m"


def label(passage: Passage) -> str:
    return "reasoning" if passage.reasoning else visible(passage.role or "text")


def as_lines(chain: ScoredChain, threshold: float | None) -> Iterator[str]:
    """A line for each passage, which says whether it was scored. With a threshold, they are in color."""
    width = max((len(label(passage)) for passage in chain.passages), default=0)
    marks = None if threshold is None else _Marks(chain, threshold)
    for passage in chain.passages:
        text = visible(chain.prompt[passage.char_start : passage.char_end])
        if marks and passage.scored:
            text = "".join(
                painted(run, *marks.look(read)) if isinstance(read, ScoredRead) else visible(run)
                for run, read in marks.runs(passage.char_start, passage.char_end)
            )
        elif marks:
            text = f"\x1b[2m{text}\x1b[0m"
        yield f"{'scored' if passage.scored else 'not scored':10}  {label(passage):{width}}  {text}"


def token_table(reads: list[ScoredRead]) -> str:
    columns = ("token_index", "role", "score", "weight", "so_far")
    return text_table(
        [{"token": repr(read.token), **{name: read[name] for name in columns}} for read in reads]
    )
