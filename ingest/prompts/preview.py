"""`--dry-run`: the chosen tokens in their context."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from featurestore.errors import NotFoundError, listing
from ingest.prompts.plan import Plan
from ingest.prompts.tokens import decode

_BEFORE, _AFTER = 14, 4  # tokens of context


def whole_prompts(plan: Plan, wanted: str) -> list[dict[str, Any]]:
    """The prompts of the chains that `wanted` names, each also with what is read between ⟦ and ⟧."""
    ids = plan.chains["chain_id"].to_pylist()
    if wanted in ids:
        chosen: Iterable[int] = [ids.index(wanted)]
    elif wanted in ("first", "all"):
        chosen = range(1 if wanted == "first" else len(ids))
    else:
        raise NotFoundError(
            f"No chain has the id {wanted!r}. Give --show-prompt first, all or one of: {listing(ids, 8)}."
        )
    shown = []
    for index in chosen:
        prompt, (first, stop) = (
            plan.chains["prompt"][index].as_py(),
            plan.chain_of.searchsorted([index, index + 1]),
        )
        rows = plan.examples.slice(first, stop - first)
        bounds = zip(rows["char_start"].to_pylist(), rows["char_end"].to_pylist(), strict=True)
        shown.append({"chain_id": ids[index], "prompt": prompt, "marked": _marked(prompt, bounds)})
    return shown


def _marked(prompt: str, bounds: Iterable[tuple[int, int]]) -> str:
    """Ranges that touch are joined, so that a run of tokens stays readable."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(bounds):
        if pieces and start <= done:
            pieces[-1] = prompt[done:end]
        else:
            pieces += [prompt[done:start], "⟦", prompt[start:end]]
        pieces.append("⟧")
        done = max(done, end)
    return "".join(pieces) + prompt[done:]


def chosen_tokens(plan: Plan, tokenizer: Any) -> list[dict[str, Any]]:
    """For each row, the tokens that are read between ⟦ and ⟧."""

    rows = plan.examples.select(["row", "chain_id", "step", "position", "label", "token_index"]).to_pylist()
    for row, chain, start, end in zip(rows, plan.chain_of, plan.starts, plan.ends, strict=True):
        ids, edges = plan.ids[chain], (max(0, start - _BEFORE), start, end + 1, end + 1 + _AFTER)
        before, read, after = (decode(tokenizer, *ids[first:stop]) for first, stop in pairwise(edges))
        row.update(token=decode(tokenizer, ids[end]), context=f"{before}⟦{read}⟧{after}")
    return list(rows)
