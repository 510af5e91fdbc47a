"""A chain as the forward pass takes it: token ids, and the places to read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class TokenChain:
    """A chain's tokens and its read points: output row `rows[i]` is the mean of tokens `starts[i]..ends[i]`."""

    ids: NDArray[np.int32]
    starts: Ints
    ends: Ints
    rows: Ints
    # For each row, the tokens `[first, stop)` whose log-probabilities make its confidence, if that is wanted. They
    # end at or before `ends[i]`. An empty range that begins after it stands for the likeliest next token.
    scored: Ints | None = None

    def at(self, wanted: NDArray[np.bool_]) -> TokenChain:
        """With only some of its read points."""
        scored = None if self.scored is None else self.scored[wanted]
        return TokenChain(self.ids, self.starts[wanted], self.ends[wanted], self.rows[wanted], scored)

    @property
    def needed(self) -> NDArray[np.int32]:
        return self.ids[: self.ends.max() + 1]
