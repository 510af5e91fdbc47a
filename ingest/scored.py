"""Scores of new text, for programs, terminals and notebooks."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from featurestore.display import text_table, visible

if TYPE_CHECKING:
    from featurestore.probes import Doubles, SavedProbe
    from ingest.plan import Plan


@dataclass(frozen=True)
class Scored:
    """Each of `chains` has `chain_id`, `prompt`, `flagged`, its highest `score`, and its `reads`."""

    probe: str
    threshold: float
    label_means: str
    warnings: list[str]
    chains: list[dict[str, Any]]

    @classmethod
    def of(cls, probe: SavedProbe, plan: Plan, scores: Doubles, warnings: list[str]) -> Scored:
        chains = [{**chain, "reads": []} for chain in plan.chains.select(["chain_id", "prompt"]).to_pylist()]
        places = plan.examples.select(["step", "token", "char_start", "char_end"]).to_pylist()
        figures = zip(scores.tolist(), probe.probability(scores).tolist(), strict=True)
        for chain, place, (score, chance) in zip(plan.chain_of, places, figures, strict=True):
            read = {**place, "score": score, "probability": chance, "flagged": score > probe.threshold}
            chains[chain]["reads"].append(read)
        for own in chains:
            highest = max(read["score"] for read in own["reads"])
            own.update(score=highest, flagged=highest > probe.threshold)
        return cls(probe.name, probe.threshold, probe.label_means, warnings, chains)

    @property
    def table(self) -> pa.Table:
        """One row for each read point."""
        return pa.Table.from_pylist(
            [{"chain_id": c["chain_id"], **read} for c in self.chains for read in c["reads"]]
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _summary(self) -> str:
        flags = [read["flagged"] for chain in self.chains for read in chain["reads"]]
        return (
            f"Probe {self.probe} flags {sum(flags)} of {len(flags)}: a score above {self.threshold:.2f}. "
            f"A high score means {self.label_means}."
            + (" To flag what is false, fit the probe with --flip." if self.label_means == "true" else "")
        )

    def text(self, colour: bool = False) -> str:
        rows = [
            {
                "chain": chain["chain_id"],
                "step": read["step"],
                "score": read["score"],
                "probability": read["probability"],
                "flag": "FLAG" if read["flagged"] else "",
                "token": repr(read["token"]),
                "text": _line_up_to(chain["prompt"], read["char_end"]),
            }
            for chain in self.chains
            for read in chain["reads"]
        ]
        head, *lines = text_table(rows).split("\n")
        lines = [
            f"\x1b[1;31m{x}\x1b[0m" if colour and row["flag"] else x
            for x, row in zip(lines, rows, strict=True)
        ]
        return "\n".join([head, *lines, visible(self._summary())])

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        prompts = (
            f'<pre style="white-space:pre-wrap">{"".join(_marked(chain))}</pre>' for chain in self.chains
        )
        notes = (f"<p>{html.escape(line)}</p>" for line in [self._summary(), *self.warnings])
        return "".join([*prompts, *notes])


def _line_up_to(prompt: str, end: int) -> str:
    line = prompt[prompt.rfind("\n", 0, end - 1) + 1 : end]
    return line if len(line) <= 70 else "…" + line[-69:]


def _marked(chain: dict[str, Any]) -> Iterator[str]:
    prompt, done = chain["prompt"], 0
    for read in sorted(chain["reads"], key=lambda read: read["char_end"]):
        start, end = max(done, read["char_start"]), read["char_end"]
        style = f"background:rgba(213,94,0,{0.5 * read['probability']:.2f})"
        style += ";outline:2px solid #d55e00;font-weight:bold" if read["flagged"] else ""
        yield html.escape(prompt[done:start])
        yield f'<span title="score {read["score"]:.2f}" style="{style}">{html.escape(prompt[start:end])}</span>'
        done = end
    yield html.escape(prompt[done:])
