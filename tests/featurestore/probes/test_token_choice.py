"""A saved choice of tokens, on new text."""

import json

import pytest

from featurestore import InputError
from featurestore.probes.token_choice import TokenChoice, conjuncts
from featurestore.storage import tables

TURNS = [("user", False), ("assistant", True), ("assistant", False), ("user", False), ("assistant", False)]
COLUMNS = {
    "row": range(5),
    "chain_id": list("aaabb"),
    "token_index": [3, 4, 5, 0, 1],
    "extra": [json.dumps({"role": role, "reasoning": reasoning}) for role, reasoning in TURNS],
}
TOKENS = tables.conform(COLUMNS, tables.EXAMPLES, 5)


@pytest.mark.parametrize(
    ("where", "rows", "is_live"),
    [
        (None, [0, 1, 2, 3, 4], True),
        ("Role = 'assistant' AND NOT reasoning -- the answer", [2, 4], True),
        ("from_end <= 2", [1, 2, 3, 4], False),
        ("token_index = min(token_index) OVER (PARTITION BY chain_id)", [0, 3], False),
    ],
)
def test_the_tokens_that_are_chosen(where, rows, is_live):
    choice = TokenChoice(where)
    assert choice.mask(TOKENS).nonzero()[0].tolist() == rows
    written = [{"role": role, "reasoning": reasoning} for role, reasoning in TURNS]
    if is_live:
        assert [row for row, token in enumerate(written) if choice.keeps(token)] == rows
    else:
        with pytest.raises(InputError, match="only once the text is finished"):
            choice.keeps(written[0])


def test_it_says_what_new_text_lacks():
    with pytest.raises(InputError, match="new text has no topic"):
        TokenChoice("role = 'user' OR topic = 'x'").mask(TOKENS)
    with pytest.raises(InputError, match="this text has no role"):
        TokenChoice("role = 'user'").mask(tables.conform({**COLUMNS, "extra": "{}"}, tables.EXAMPLES, 5))


def test_a_condition_is_cut_only_at_its_top():
    parts = conjuncts("a BETWEEN 1 AND 2 AND (b = 'x AND y' AND (c OR d AND e))")
    assert [TokenChoice(part).columns for part in parts] == [["a"], ["b"], ["c", "d", "e"]]
