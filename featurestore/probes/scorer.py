"""The one scorer of probes, fitted or saved, in NumPy: on rows, on a whole chain, or a token at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.aggregates import AGGREGATES, Doubles


class Layer(NamedTuple):
    weight: Doubles  # (outputs, inputs)
    bias: Doubles


@dataclass(frozen=True, eq=False)
class Trace:
    """One chain under a probe, with a value for each of its tokens."""

    so_far: Doubles
    """(tokens,): the chain's score, had it ended at this token."""
    token_scores: Doubles
    """(tokens,): the score of a chain of this token alone."""
    weights: Doubles
    """(tokens,): the token's share in the finished chain's score. They add up to 1."""

    @property
    def score(self) -> float:
        """Of the finished chain."""
        return float(self.so_far[-1])


@dataclass(frozen=True, eq=False)
class Scorer:
    """States are pooled by `pool`, go through `layers` with a ReLU between them, and are combined by `aggregate`.

    With neither, the probe is of single rows, and a chain's score is that of its highest row, or for classes and
    numbers of its last.
    """

    layers: tuple[Layer, ...]
    pool: str = "none"
    aggregate: str = "none"
    task: str = "binary"  # for any other, a score is a vector: log-probabilities of classes, or numbers

    @property
    def width(self) -> int:
        return self.layers[0].weight.shape[-1]

    def checked(self, states: Any) -> Doubles:
        array = np.asarray(states, dtype=np.float64)
        if array.shape[-1:] != (self.width,):
            raise InputError(
                f"The probe is {self.width} wide, and these states have the shape {array.shape}. "
                f"Give (rows, {self.width}), from its model and layer."
            )
        return array

    def chain(self, states: Any) -> Doubles:
        """`checked`, for one chain's."""
        states = self.checked(states)
        if states.ndim != 2 or not len(states):
            raise InputError(
                f"A chain's states are (tokens, {self.width}), with at least one token, not {states.shape}."
            )
        return states

    def outputs(self, states: Doubles) -> Doubles:
        """From (…, width) to (…, outputs). For classes they are log-probabilities."""
        for index, (weight, bias) in enumerate(self.layers):
            states = (np.maximum(states, 0) if index else states) @ weight.T + bias
        if self.task == "classes":
            states = states - states.max(axis=-1, keepdims=True)
            return states - np.log(np.exp(states).sum(axis=-1, keepdims=True))
        return states

    def rows(self, states: Doubles) -> Doubles:
        """Each row's own score, by a product of its own, so that equal rows get exactly equal scores."""
        return self._alone(self.outputs(states[..., None, :])[..., 0, :])

    def _alone(self, outputs: Doubles) -> Doubles:
        if self.task != "binary":
            return outputs
        return outputs.sum(axis=-1) if self.aggregate == "multimax" else outputs[..., 0]

    def trace(self, states: Any) -> Trace:
        """Of one chain's (tokens, width) states."""
        if self.task != "binary":
            raise InputError(
                f"Only a binary probe has a trace, and this one's task is {self.task}. Use score."
            )
        states = self.chain(states)
        running, outputs = RunningScore(self), self.outputs(states)
        values = outputs if self.pool == "none" else states
        return Trace(running.advance(values), self._alone(outputs), running.aggregate.weights(values))


class RunningScore:
    """One chain's score as its tokens arrive. A token costs the same, however many came before it.

    A `copy.copy` of it goes on by itself.
    """

    def __init__(self, scorer: Scorer) -> None:
        name = scorer.aggregate if scorer.pool == "none" else scorer.pool
        of_rows = "max" if scorer.task == "binary" else "last"
        self._scorer, self.aggregate = scorer, AGGREGATES[of_rows if name == "none" else name]
        self._kept: tuple[Any, ...] = ()

    def push(self, states: Any) -> Doubles:
        """From the next token's (width,) state, or several tokens' (n, width): the chain's score after each."""
        scorer = self._scorer
        states = scorer.checked(states).reshape(-1, scorer.width)
        if not len(states):
            return np.empty(0)
        return self.advance(scorer.outputs(states) if scorer.pool == "none" else states)

    def advance(self, values: Doubles) -> Doubles:
        """`push`, from what is combined: the tokens' outputs or, with `pool`, their states."""
        scorer = self._scorer
        combined, self._kept = self.aggregate.push(values, *self._kept)
        outputs = combined if scorer.pool == "none" else scorer.outputs(combined)
        return outputs.sum(axis=1) if scorer.task == "binary" else outputs
