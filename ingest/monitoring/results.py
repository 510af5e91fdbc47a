"""Scores of new text, for programs, terminals and notebooks."""

import html
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, Literal, Self

import pyarrow as pa

from featurestore.catalog.export import export
from featurestore.catalog.frames import to_pandas
from featurestore.utils.display import html_table, text_table, visible
from ingest.monitoring.reader import ProbeReader
from ingest.monitoring.records import Passage, ScoredChain, ScoredRead

_CHAINS_IN_FULL = 5  # a terminal shows the text of no more chains than this, unless asked
_ABOVE, _BELOW = (230, 223, 216, 208), (195, 153, 117, 75)  # a terminal's oranges and blues, palest first


@dataclass(frozen=True)
class Scored:
    """The scores of some texts, one of `chains` for each.

    With `scores_chains`, the probe gives a whole chain one score. Otherwise each read point is flagged alone,
    and a chain's score is its highest.

    With other `read` or `roles` than in training, `threshold`, `flagged` and `probability` are None. A probe of
    classes or numbers flags nothing either: it gives `predicted`, and each `score` is a list that goes by `names`.
    """

    probe: str
    threshold: float | None
    label_means: str
    warnings: list[str]
    chains: list[ScoredChain]
    scores_chains: bool
    task: Literal["binary", "classes", "number"]
    names: list[str]

    @classmethod
    def of(cls, reader: ProbeReader, chains: list[ScoredChain], warnings: list[str]) -> Self:
        probe = reader.probe
        about = probe.scores_chains, probe.task, probe.names
        return cls(probe.name, reader.threshold, probe.label_means, warnings, chains, *about)

    @property
    def table(self) -> pa.Table:
        """One row for each thing that the probe flags: a read point, or a chain if it `scores_chains`."""
        if not self.scores_chains:
            return self.tokens
        names = ("chain_id", "score", "probability", "flagged" if self.task == "binary" else "predicted")
        return pa.Table.from_pylist([{name: chain[name] for name in names} for chain in self.chains])

    @property
    def tokens(self) -> pa.Table:
        """One row for each read point, with its own `score`, its `weight`, and the chain's score `so_far`."""
        rows = [{"chain_id": chain.chain_id, **vars(read)} for chain in self.chains for read in chain.reads]
        table = pa.Table.from_pylist(rows)
        return table.drop_columns("predicted") if rows and self.task == "binary" else table

    def save(self, path: str | os.PathLike[str], replace: bool = False) -> None:
        """Write one row for each chain, in order: `id`, `score`, `probability`, and `flagged` or `predicted`.

        Args:
            path: It ends in `.jsonl`, `.csv` or `.parquet`.
            replace: Write over a file of that name.
        """
        score, predicted = pa.float64(), ("flagged", pa.bool_())
        if self.task != "binary":
            numbers = pa.list_(pa.float64()) if len(self.names) > 1 else pa.float64()
            score, predicted = (
                pa.list_(score),
                ("predicted", pa.string() if self.task == "classes" else numbers),
            )
        schema = pa.schema([("id", pa.string()), ("score", score), ("probability", pa.float64()), predicted])
        rows = [{"id": chain.chain_id, **vars(chain)} for chain in self.chains]
        export(pa.Table.from_pylist(rows, schema), path, replace)

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return to_pandas(self.table)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it."""
        return asdict(self)

    def text(self, colour: bool = False, tokens: bool = False) -> str:
        """The scores for a terminal.

        Args:
            colour: Mark the flags, and paint the text by its scores.
            tokens: List every token of every chain.
        """
        rows = self._rows()
        head, *lines = text_table(rows).split("\n")
        lines = [
            f"\x1b[1;31m{line}\x1b[0m" if colour and row.get("flag") else line
            for line, row in zip(lines, rows, strict=True)
        ]
        details = self._details(self.threshold if colour else None, tokens)
        return "\n".join([head, *lines, *details, visible(self.summary())])

    def summary(self) -> str:
        """How many are flagged, and what a high score means."""
        if self.task != "binary":
            return f"Probe {self.probe} predicts {self.label_means}."
        meaning = f"A high score means {'label 1' if self.label_means == 'unknown' else self.label_means}."
        if self.threshold is None:
            return f"Probe {self.probe} has no threshold for this reading. {meaning}"
        items = (item for chain in self.chains for item in ([chain] if self.scores_chains else chain.reads))
        flags = [item["flagged"] for item in items if item["score"] is not None]
        hint = " To flag what is false, fit the probe with --flip." if self.label_means == "true" else ""
        counts = f"{sum(flags)} of {len(flags)}"
        return f"Probe {self.probe} flags {counts}: a score above {self.threshold:.2f}. {meaning}{hint}"

    def _legend(self) -> str:
        underlined = " Underlined tokens have the most weight." if self.scores_chains else ""
        return f"Orange scores lie above the threshold and blue ones below.{underlined} Grey text was not scored."

    def _cells(self, item: ScoredChain | ScoredRead) -> dict[str, Any]:
        if self.task == "classes":
            return {"predicted": item.predicted, "probability": item.probability}
        if self.task == "number":
            return {f"predicted {name}": value for name, value in zip(self.names, item["score"], strict=True)}
        verdict = {"probability": item.probability, "flag": "FLAG" if item.flagged else ""}
        return {"score": item.score, **({} if self.threshold is None else verdict)}

    def _rows(self) -> list[dict[str, Any]]:
        if self.scores_chains:
            return [
                {
                    "chain": chain.chain_id,
                    **self._cells(chain),
                    "reads": len(chain.reads),
                    "scored": _labels(chain, True),
                    "not scored": _labels(chain, False),
                }
                for chain in self.chains
                if chain.reads or self.task == "binary"
            ]
        return [
            {
                "chain": chain.chain_id,
                "step": read.step,
                **self._cells(read),
                "token": repr(read.token),
                "text": _line_up_to(chain.prompt, read.char_end),
            }
            for chain in self.chains
            for read in chain.reads
        ]

    def _details(self, threshold: float | None, tokens: bool) -> Iterator[str]:
        """The text itself, where the table does not already show all of it."""
        chains = [c for c in self.chains if self.scores_chains or _labels(c, False) or len(c.reads) > 9]
        shown = chains if tokens else chains[:_CHAINS_IN_FULL]
        for chain in shown:
            yield f"\nChain {visible(chain.chain_id)}:" if len(self.chains) > 1 else ""
            yield from passage_lines(chain, threshold)
            if self.task == "binary" and self.scores_chains and (tokens or len(chain.reads) > 1):
                heaviest = sorted(chain.reads, key=lambda read: (read.weight, read.score), reverse=True)
                yield token_table(chain.reads if tokens else heaviest[:5])
        if rest := chains[len(shown) :]:
            partly = sum(bool(_labels(chain, False)) for chain in rest)
            yield f"\n--tokens shows {len(rest)} more chain(s), of which {partly} have text that was not scored."
        if shown:
            yield "" if threshold is None else "\n" + self._legend()

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        if self.threshold is None:
            return html_table(self._rows()) + paragraphs(self.summary(), *self.warnings)
        page = ""
        for chain in self.chains:
            if self.scores_chains and chain.score is not None:
                verdict = "flagged" if chain.flagged else "not flagged"
                page += paragraphs(f"Chain {chain.chain_id}: score {chain.score:.2f}, {verdict}")
            page += _Painter(chain, self.threshold).html()
        return page + paragraphs(self.summary(), self._legend(), *self.warnings)


class _Painter:
    """A chain's own text, with each token's score and weight on it."""

    def __init__(self, chain: ScoredChain, threshold: float) -> None:
        self._chain, self._threshold = chain, threshold
        self._reach = max((abs(read["score"] - threshold) for read in chain.reads), default=0) or 1
        # For each character its read point, or else whether one stands for it.
        self._marks: list[ScoredRead | bool] = [False] * len(chain.prompt)
        # Of several tokens that spell one character, the one with the highest score is shown.
        reads = sorted(chain.reads, key=lambda read: (-read.char_end, read.score))
        for place in list[Passage | ScoredRead]([*chain.passages, *reads]):
            mark = place.scored if isinstance(place, Passage) else place
            self._marks[place.char_start : place.char_end] = [mark] * (place.char_end - place.char_start)

    def _runs(self, start: int, end: int) -> Iterator[tuple[str, ScoredRead | bool]]:
        for mark, places in groupby(range(start, end), self._marks.__getitem__):
            yield "".join(self._chain.prompt[at] for at in places), mark

    def _look(self, read: ScoredRead) -> tuple[float, float]:
        """Its distance from the threshold as a share of the largest, and its weight in twice even shares."""
        return (read["score"] - self._threshold) / self._reach, (read.weight or 0) * len(
            self._chain.reads
        ) / 2

    def terminal(self, passage: Passage) -> str:
        text = "".join(
            painted(run, *self._look(read)) if isinstance(read, ScoredRead) else visible(run)
            for run, read in self._runs(passage.char_start, passage.char_end)
        )
        return text if passage.scored else f"\x1b[2m{text}\x1b[0m"

    def html(self) -> str:
        spans = []
        for run, read in self._runs(0, len(self._chain.prompt)):
            title, style = "not scored", "color:#888"
            if isinstance(read, ScoredRead):
                shade, emphasis = self._look(read)
                rgb = "213,94,0" if shade > 0 else "0,114,178"
                title, style = (
                    f"score {read.score:.2f}",
                    f"background:rgba({rgb},{0.08 + 0.47 * abs(shade):.2f})",
                )
                if read.weight is not None:
                    title += f", weight {read.weight:.3f}, chain so far {read.so_far:.2f}"
                    style += f";border-bottom:{min(5, emphasis):.0f}px solid" if emphasis >= 1 else ""
                elif read.flagged:
                    style += ";outline:2px solid #d55e00;font-weight:bold"
            text = html.escape(run)
            spans.append(text if read is True else f'<span title="{title}" style="{style}">{text}</span>')
        return f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'


def painted(text: str, shade: float, emphasis: float = 0) -> str:
    """Text for a terminal, on a background from blue at -1 to orange at 1."""
    colour = (_ABOVE if shade > 0 else _BELOW)[min(3, int(4 * abs(shade)))]
    return f"\x1b[38;5;16;48;5;{colour}{';1;4' if emphasis >= 1 else ''}m{visible(text)}\x1b[0m"


def passage_lines(chain: ScoredChain, threshold: float | None) -> Iterator[str]:
    """A line for each passage, which says whether it was scored. With a threshold, they are in colour."""
    width = max((len(_label(passage)) for passage in chain.passages), default=0)
    painter = None if threshold is None else _Painter(chain, threshold)
    for passage in chain.passages:
        text = (
            painter.terminal(passage)
            if painter
            else visible(chain.prompt[passage.char_start : passage.char_end])
        )
        yield f"{'scored' if passage.scored else 'not scored':10}  {_label(passage):{width}}  {text}"


def token_table(reads: list[ScoredRead]) -> str:
    columns = ("token_index", "role", "score", "weight", "so_far")
    return text_table(
        [{"token": repr(read.token), **{name: read[name] for name in columns}} for read in reads]
    )


def paragraphs(*lines: str) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def _label(passage: Passage) -> str:
    return "reasoning" if passage.reasoning else visible(passage.role or "text")


def _labels(chain: ScoredChain, scored: bool) -> str:
    return ", ".join(dict.fromkeys(_label(p) for p in chain.passages if p.scored == scored))


def _line_up_to(prompt: str, end: int) -> str:
    line = prompt[prompt.rfind("\n", 0, end - 1) + 1 : end]
    return line if len(line) <= 70 else "…" + line[-69:]
