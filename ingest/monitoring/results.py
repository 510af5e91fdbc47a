"""Scores of new text, for programs, terminals and notebooks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import pyarrow as pa

from featurestore.catalog.frames import to_pandas
from featurestore.utils.display import html_table, text_table, visible
from ingest.monitoring import highlighting
from ingest.monitoring.reading import Reading
from ingest.monitoring.records import ScoredChain, ScoredRead

_CHAINS_IN_FULL = 5  # a terminal shows the text of no more chains than this, unless asked
_HEAVIEST = 5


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
    def of(cls, reading: Reading, chains: list[ScoredChain], warnings: list[str]) -> Scored:
        probe = reading.probe
        about = probe.scores_chains, probe.task, probe.names
        return cls(probe.name, reading.threshold, probe.label_means, warnings, chains, *about)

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

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return to_pandas(self.table)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it."""
        return asdict(self)

    def text(self, color: bool = False, tokens: bool = False) -> str:
        """The scores for a terminal.

        Args:
            color: Mark the flags, and paint the text by its scores.
            tokens: List every token of every chain.
        """
        rows = self._rows()
        head, *lines = text_table(rows).split("\n")
        lines = [
            f"\x1b[1;31m{line}\x1b[0m" if color and row.get("flag") else line
            for line, row in zip(lines, rows, strict=True)
        ]
        details = self._details(self.threshold if color else None, tokens)
        return "\n".join([head, *lines, *details, visible(self._summary())])

    def _summary(self) -> str:
        if self.task != "binary":
            return f"Probe {self.probe} predicts {self.label_means}."
        meaning = f"A high score means {self.label_means}."
        if self.threshold is None:
            return f"Probe {self.probe} has no threshold for this reading. {meaning}"
        flags = self.table["flagged"].to_pylist() if any(chain.reads for chain in self.chains) else []
        hint = " To flag what is false, fit the probe with --flip." if self.label_means == "true" else ""
        counts = f"{sum(flags)} of {len(flags)}"
        return f"Probe {self.probe} flags {counts}: a score above {self.threshold:.2f}. {meaning}{hint}"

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
            yield from highlighting.as_lines(chain, threshold)
            if self.task == "binary" and self.scores_chains and (tokens or len(chain.reads) > 1):
                heaviest = sorted(chain.reads, key=lambda read: (read.weight, read.score), reverse=True)
                yield highlighting.token_table(chain.reads if tokens else heaviest[:_HEAVIEST])
        if rest := chains[len(shown) :]:
            partly = sum(bool(_labels(chain, False)) for chain in rest)
            yield f"\n--tokens shows {len(rest)} more chain(s), of which {partly} have text that was not scored."
        if shown:
            yield "" if threshold is None else "\n" + highlighting.legend(self.scores_chains)

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        if self.threshold is None:
            return html_table(self._rows()) + highlighting.paragraphs(self._summary(), *self.warnings)
        page = ""
        for chain in self.chains:
            if self.scores_chains and chain.score is not None:
                verdict = "flagged" if chain.flagged else "not flagged"
                page += highlighting.paragraphs(f"Chain {chain.chain_id}: score {chain.score:.2f}, {verdict}")
            page += highlighting.as_html(chain, self.threshold)
        legend = highlighting.legend(self.scores_chains)
        return page + highlighting.paragraphs(self._summary(), legend, *self.warnings)


def _labels(chain: ScoredChain, scored: bool) -> str:
    return ", ".join(dict.fromkeys(highlighting.label(p) for p in chain.passages if p.scored == scored))


def _line_up_to(prompt: str, end: int) -> str:
    line = prompt[prompt.rfind("\n", 0, end - 1) + 1 : end]
    return line if len(line) <= 70 else "…" + line[-69:]
