"""Scores of new text, for programs, terminals and notebooks."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from featurestore.catalog.frames import to_pandas
from featurestore.utils.display import html_table, text_table, visible
from ingest import highlighting

if TYPE_CHECKING:
    from featurestore.probes import SavedProbe

_CHAINS_IN_FULL = 5  # a terminal shows the text of no more chains than this, unless asked
_HEAVIEST = 5


@dataclass(frozen=True)
class Scored:
    """Each of `chains` has `chain_id`, `prompt`, `score`, `probability`, `flagged`, its `reads` and its `passages`.

    With `scores_chains`, the probe gives a whole chain one score. Otherwise each read point is flagged alone,
    and a chain's score is its highest. The passages say which text was scored and which was not.

    A probe of classes or numbers has no `threshold` and flags nothing. Its chains and reads have `predicted`, and
    each `score` is a list with a value for each of `names`.
    """

    probe: str
    threshold: float | None
    label_means: str
    warnings: list[str]
    chains: list[dict[str, Any]]
    scores_chains: bool = False
    task: str = "binary"
    names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, probe: SavedProbe, chains: list[dict[str, Any]], warnings: list[str]) -> Scored:
        return cls(
            probe.name,
            probe.threshold,
            probe.label_means,
            warnings,
            chains,
            probe.scores_chains,
            probe.task,
            probe.names,
        )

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
        return pa.Table.from_pylist(
            [{"chain_id": c["chain_id"], **read} for c in self.chains for read in c["reads"]]
        )

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return to_pandas(self.table)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it."""
        return asdict(self)

    def _summary(self) -> str:
        if self.threshold is None:
            return f"Probe {self.probe} predicts {self.label_means}."
        judged = self.chains if self.scores_chains else [r for c in self.chains for r in c["reads"]]
        return (
            f"Probe {self.probe} flags {sum(item['flagged'] for item in judged)} of {len(judged)}: a score above "
            f"{self.threshold:.2f}. A high score means {self.label_means}."
            + (" To flag what is false, fit the probe with --flip." if self.label_means == "true" else "")
        )

    def text(self, colour: bool = False, tokens: bool = False) -> str:
        """For a terminal. `colour` marks flags and paints the text, and `tokens` lists every token of every chain."""
        rows = [row for chain in self.chains for row in self._rows(chain)]
        head, *lines = text_table(rows).split("\n")
        lines = [
            f"\x1b[1;31m{x}\x1b[0m" if colour and row.get("flag") else x
            for x, row in zip(lines, rows, strict=True)
        ]
        return "\n".join([head, *lines, *self._details(colour, tokens), visible(self._summary())])

    def _rows(self, chain: dict[str, Any]) -> Iterator[dict[str, Any]]:
        def figures(item: dict[str, Any]) -> dict[str, Any]:
            if self.task == "classes":
                return {"predicted": item["predicted"], "probability": item["probability"]}
            if self.task == "number":
                values = item["score"] or [None] * len(self.names)
                return {f"predicted {name}": value for name, value in zip(self.names, values, strict=True)}
            return {
                "score": item["score"],
                "probability": item["probability"],
                "flag": "FLAG" * item["flagged"],
            }

        if self.scores_chains:
            said = {"scored": _labels(chain, True), "not scored": _labels(chain, False)}
            yield {"chain": chain["chain_id"], **figures(chain), "reads": len(chain["reads"]), **said}
            return
        for read in chain["reads"]:
            shown = {"token": repr(read["token"]), "text": _line_up_to(chain["prompt"], read["char_end"])}
            yield {"chain": chain["chain_id"], "step": read["step"], **figures(read), **shown}

    def _details(self, colour: bool, tokens: bool) -> Iterator[str]:
        """The text itself, where the table does not already show all of it."""
        chains = [c for c in self.chains if self.scores_chains or _labels(c, False) or len(c["reads"]) > 9]
        shown = chains if tokens else chains[:_CHAINS_IN_FULL]
        colour, threshold = colour and self.threshold is not None, self.threshold or 0.0
        for chain in shown:
            yield f"\nChain {visible(chain['chain_id'])}:" if len(self.chains) > 1 else ""
            yield from highlighting.as_lines(chain, threshold, colour)
            if self.task == "binary" and self.scores_chains and (tokens or len(chain["reads"]) > 1):
                heaviest = sorted(chain["reads"], key=lambda read: (-read["weight"], -read["score"]))
                yield highlighting.token_table(chain["reads"] if tokens else heaviest[:_HEAVIEST])
        if rest := chains[len(shown) :]:
            partly = sum(bool(_labels(chain, False)) for chain in rest)
            yield f"\n--tokens shows {len(rest)} more chain(s), of which {partly} have text that was not scored."
        if shown:
            yield "\n" + highlighting.legend(self.scores_chains) if colour else ""

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        if self.threshold is None:
            notes = "".join(f"<p>{html.escape(line)}</p>" for line in [self._summary(), *self.warnings])
            return html_table([row for chain in self.chains for row in self._rows(chain)]) + notes
        parts = []
        for chain in self.chains:
            if self.scores_chains and chain["score"] is not None:
                name, verdict = (
                    html.escape(chain["chain_id"]),
                    "<b>flagged</b>" if chain["flagged"] else "not flagged",
                )
                parts.append(f"<p>Chain {name}: score {chain['score']:.2f}, {verdict}</p>")
            parts.append(highlighting.as_html(chain, self.threshold))
        lines = [self._summary(), highlighting.legend(self.scores_chains), *self.warnings]
        return "".join([*parts, *(f"<p>{html.escape(line)}</p>" for line in lines)])


def _labels(chain: dict[str, Any], scored: bool) -> str:
    return ", ".join(dict.fromkeys(highlighting.label(p) for p in chain["passages"] if p["scored"] == scored))


def _line_up_to(prompt: str, end: int) -> str:
    line = prompt[prompt.rfind("\n", 0, end - 1) + 1 : end]
    return line if len(line) <= 70 else "…" + line[-69:]
