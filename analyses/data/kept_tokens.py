"""Which part of a training slice's definition chose tokens, and not chains."""

from __future__ import annotations

import numpy as np

from analyses.data.examples import Examples, Slice
from featurestore.catalog import slices
from featurestore.catalog.catalog_file import literal
from featurestore.errors import Caution, WarningCode
from featurestore.probes.token_choice import TokenChoice, conjuncts
from featurestore.query import Fitting

# A condition on these alone is about tokens, even where every stored token meets it.
_OF_TOKENS = {"role", "reasoning", "turn_role", "turn_reasoning", "from_end", "token", "token_index"}


def _named_parts(part: Slice) -> list[str]:
    """The condition that a name such as `chats:final` stands for."""
    terms = slices.resolve(part.datasets, part.name)
    if any(term.column is None for term in terms):
        return []
    return [" OR ".join(dict.fromkeys(f"{term.column} = {literal(str(term.value))}" for term in terms))]


def kept_tokens(examples: Examples, part: Slice, options: Fitting) -> tuple[str | None, list[Caution]]:
    """The `token_where` of a probe that is fitted on this slice."""
    reads_every = any(dataset.states.prompt.get("read") == "every" for dataset in part.datasets)
    if not (options.scores_chains or reads_every):
        return None, []
    stored, kept, cautions = examples.stored, [], []
    used = np.isin(stored.chains, examples.chains[part.rows])
    conditions = conjuncts(options.train_where) if options.train_where else []
    for condition in conditions + (_named_parts(part) if options.scores_chains else []):
        choice = TokenChoice(condition)
        if not (choice.columns and set(choice.columns) <= _OF_TOKENS):
            meets = np.array(stored.values(f"(\n{condition}\n)::BOOLEAN IS TRUE"))
            if meets[used].all():  # it leaves out whole chains or nothing
                continue
        if "row" in choice.columns or (choice.why_not() and not options.scores_chains):
            message = (
                f"{condition} chose among the tokens that the probe was trained on, but means nothing for new text, "
                "so it will not be applied there. Choose tokens by role, reasoning or from_end."
            )
            cautions.append(Caution(WarningCode.TOKEN_CHOICE_LIMITED, message))
        else:
            kept.append(condition)
    where = (
        kept[0]
        if len(kept) == 1
        else " AND ".join(f"(\n{own}\n)" if "--" in own else f"({own})" for own in kept)
    )
    if reason := TokenChoice(where).why_not(live=reads_every):
        cautions.append(Caution(WarningCode.TOKEN_CHOICE_LIMITED, reason))
    return where or None, cautions
