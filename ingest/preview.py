"""`--dry-run`: the chosen tokens in their context, and the disk needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from featurestore.disk.commits import Record
from ingest.tokens import decode

if TYPE_CHECKING:
    from ingest.plan import Plan

_BEFORE, _AFTER = 14, 4  # tokens of context


def disk_bytes(states: Record) -> int:
    """An estimate, from how well real states compress."""
    per_value = 1.9 if states["dtype"] == "bfloat16" and states["prompt"]["read"] != "mean" else 3.7
    return int(states["n_rows"] * len(states["layers"]) * states["width"] * per_value)


def chosen_tokens(plan: Plan, tokenizer: Any) -> list[dict[str, Any]]:
    """For each row, the tokens that are read between ⟦ and ⟧."""

    def text(ids: Any) -> str:
        return str(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    rows = plan.examples.select(["row", "chain_id", "step", "position", "label", "token_index"]).to_pylist()
    for row, chain, start, end in zip(rows, plan.chain_of, plan.starts, plan.ends, strict=True):
        ids = plan.ids[chain]
        before, after = text(ids[max(0, start - _BEFORE) : start]), text(ids[end + 1 : end + 1 + _AFTER])
        row.update(
            token=decode(tokenizer, int(ids[end])), context=f"{before}⟦{text(ids[start : end + 1])}⟧{after}"
        )
    return list(rows)
