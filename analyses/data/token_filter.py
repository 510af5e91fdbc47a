"""Which tokens a training slice chose, so that a saved probe reads the same ones of new text."""

import re
from typing import Any

import numpy as np

from analyses.data.examples import Examples, Slice
from featurestore.catalog import slices
from featurestore.catalog.database import literal
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.probes.token_choice import OF_TURNS, TokenChoice, conjuncts
from featurestore.query import Fitting

# A condition on these alone is about tokens, even where every stored token meets it.
_OF_TOKENS = {*OF_TURNS, "from_end", "token", "token_index"}
_WORD_FOLLOWS = re.compile(r"[^\w\n<\[]*\w+\b(?!:)")  # and not a template's <|end|>, [/INST] or USER:


def _named_parts(part: Slice) -> list[str]:
    """The condition that a name such as `chats:final` stands for."""
    terms = slices.resolve(part.datasets, part.name)
    if any(term.column is None for term in terms):
        return []
    return [" OR ".join(dict.fromkeys(f"{term.column} = {literal(str(term.value))}" for term in terms))]


def token_filter(examples: Examples, part: Slice, options: Fitting) -> tuple[str | None, bool, list[Caution]]:
    """The `token_where` of a probe that is fitted on this slice, and whether unfinished text can be read so."""
    reads_every = any(dataset.states.prompt.get("read") == "every" for dataset in part.datasets)
    conditions = conjuncts(options.train_where) if options.train_where else []
    if not (options.scores_chains or reads_every):  # whose other conditions choose examples
        has_turns = part.datasets[0].states.prompt.get("kind") == "chats"
        conditions = [c for c in conditions if has_turns and set() < set(TokenChoice(c).columns) <= OF_TURNS]
    stored, kept, is_thinned = examples.stored, [], False
    used = np.isin(stored.chains, examples.chains[part.rows])
    for condition in conditions + (_named_parts(part) if options.scores_chains else []):
        choice = TokenChoice(condition)
        if not (choice.columns and set(choice.columns) <= _OF_TOKENS):
            meets = np.array(stored.values(f"(\n{condition}\n)::BOOLEAN IS TRUE"))
            if meets[used].all():  # it leaves out whole chains or nothing
                continue
        if "row" not in choice.columns:
            kept.append(f"(\n{condition}\n)" if "--" in condition else f"({condition})")
        elif options.scores_chains or dict(options).get("per") == "chain":
            raise InputError(
                f"{condition} leaves out some tokens of a chain, and new text cannot be read in the same way. "
                "Choose whole chains by chain_id, or tokens by role, reasoning or from_end."
            )
        else:
            is_thinned = True
    where = kept[0][1:-1].strip() if len(kept) == 1 else " AND ".join(kept)
    choice = TokenChoice(where)
    reason = choice.why_not(live=reads_every)
    cautions = [Caution(WarningCode.TOKEN_CHOICE_LIMITED, reason)] if reason else []
    return where or None, not (is_thinned or choice.why_not(live=True)), cautions


def with_tokens(where: str | None, token_where: str | None) -> str | None:
    """A condition on rows, narrowed to the tokens that a probe reads."""
    return " AND ".join(f"(\n{part}\n)" for part in (where, token_where) if part) if token_where else where


def read_places(examples: Examples, part: Slice, token_where: str | None) -> dict[str, Any]:
    """Where in their texts the rows were read, as far as the prompt settings do not say: fields of `Training`."""
    prompt, stored, rows = part.datasets[0].states.prompt, examples.stored, examples.stored_rows(part.rows)
    if prompt.get("kind") == "responses" and not token_where:
        return {"positions": sorted(stored.meta["position"].take(rows).unique().to_pylist())}
    if prompt.get("kind") not in ("spans", "chats") or prompt["read"] not in ("span", "mean"):
        return {}
    sample = stored.meta.select(["char_start", "char_end"]).take(rows[:2000]).to_pylist()
    needs_start, n_inside = prompt["kind"] == "spans" and prompt["read"] == "mean", 0
    for row, text in zip(sample, stored.chain_texts(rows[:2000]), strict=True):
        before = text[: row["char_start"]].rpartition("\n")[2].strip()
        n_inside += bool((needs_start and before) or _WORD_FOLLOWS.match(text, row["char_end"]))
    return {"reads_inside_lines": n_inside > len(sample) / 2}
