"""Which part of a training slice's definition chose tokens, and not chains."""

import numpy as np

from analyses.data.examples import Examples, Slice
from featurestore.catalog import slices
from featurestore.catalog.database import literal
from featurestore.errors import Caution, InputError, WarningCode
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


def token_filter(examples: Examples, part: Slice, options: Fitting) -> tuple[str | None, bool, list[Caution]]:
    """The `token_where` of a probe that is fitted on this slice, and whether unfinished text can be read so."""
    reads_every = any(dataset.states.prompt.get("read") == "every" for dataset in part.datasets)
    if not (options.scores_chains or reads_every):
        return None, True, []
    stored, kept, is_thinned = examples.stored, [], False
    used = np.isin(stored.chains, examples.chains[part.rows])
    conditions = conjuncts(options.train_where) if options.train_where else []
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
