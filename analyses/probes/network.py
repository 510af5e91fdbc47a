"""Small networks of one shape, with their gradients and Adam's steps, computed side by side in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import expit

from analyses.data.sequences import Runs
from analyses.utils.arrays import Array
from featurestore.probes.scorer import Layer, Scorer

_MOMENTUM, _SQUARES, _AVERAGE = 0.9, 0.99, 0.8  # what each running mean keeps at a step

# From (networks, outputs, tokens): the (networks, chains) scores, and each one's derivative by its chain's outputs.
Pooling = Callable[[Array, Runs], tuple[Array, Array]]


@dataclass(frozen=True)
class Architecture:
    """`aggregate` is the name by which a `Scorer` computes what `pooling` does."""

    aggregate: str
    pooling: Pooling
    units: tuple[int, ...]  # of each layer, with a ReLU between them
    # A network is trained at each of these, and the one with the least held-out loss is kept. Each has one rate or,
    # for a single layer, one for each output.
    rates: tuple[tuple[float, ...], ...]


class Networks:
    """Each sees states through its own `mean` and `inverse_scale`, which are folded into its first layer.

    `parameters` are each layer's (networks, outputs, inputs) weights and then its (networks, outputs, 1) biases.
    `averaged` is their running mean, which has less of the batches' noise, and is what is judged and kept.
    """

    def __init__(self, architecture: Architecture, mean: Array, inverse_scale: Array, seed: int) -> None:
        self._architecture, (count, width) = architecture, mean.shape
        rates = np.resize(architecture.rates, (count, len(architecture.rates[0])))  # in turn
        self._mean, self._inverse = (array[:, None].astype(np.float32) for array in (mean, inverse_scale))
        rng, shapes = np.random.default_rng([seed, 5]), list(pairwise([width, *architecture.units]))
        self.parameters: list[Array] = []
        self._rates: list[Array] = []
        for inputs, outputs in shapes:
            spread = 0.5 / np.sqrt(inputs) if len(shapes) > 1 else 0  # a linear probe starts as the mean's
            weights = np.tile(rng.normal(size=(outputs, inputs)) * spread, (count, 1, 1))
            self.parameters += [weights.astype(np.float32), np.zeros((count, outputs, 1), np.float32)]
            self._rates += [
                (rates[:, :, None] / np.sqrt(size)).astype(np.float32)
                for size in (inputs, 1 if len(shapes) == 1 else inputs)
            ]
        self.averaged = [array.copy() for array in self.parameters]
        self._moments = [np.zeros((2, *array.shape), np.float32) for array in self.parameters]
        self._steps = 0

    def on_raw_states(self, parameters: Sequence[Array]) -> list[Array]:
        weights = parameters[0] * self._inverse
        return [weights, parameters[1] - weights @ self._mean.swapaxes(1, 2), *parameters[2:]]

    def _activations(self, raw: Sequence[Array], states: Array) -> list[Array]:
        """Each layer's, as (networks, units, tokens)."""
        count, units, width = raw[0].shape
        layers = [(raw[0].reshape(-1, width) @ states.T).reshape(count, units, -1)]
        layers[0] += raw[1]
        for weights, biases in zip(raw[2::2], raw[3::2], strict=True):
            layers.append(weights @ np.maximum(layers[-1], 0, out=layers[-1]))
            layers[-1] += biases
        return layers

    def losses(self, raw: Sequence[Array], states: Array, runs: Runs, labels: Array, weights: Array) -> Array:
        """Each network's logistic loss. `labels` and `weights` are (networks, chains)."""
        scores, _ = self._architecture.pooling(self._activations(raw, states)[-1], runs)
        return (weights * np.logaddexp(0, (1 - 2 * labels) * scores.astype(np.float64))).sum(axis=1)

    def gradients(
        self, raw: Sequence[Array], states: Array, runs: Runs, labels: Array, weights: Array
    ) -> list[Array]:
        """Of `losses`, by the parameters on raw states."""
        *hidden, outputs = self._activations(raw, states)
        scores, slopes = self._architecture.pooling(outputs, runs)
        slopes *= runs.spread((weights * (expit(scores) - labels)).astype(np.float32))[:, None]
        slopes[np.abs(slopes) < 1e-20] = 0  # products of subnormal numbers are very slow
        if 2 * len(used := np.flatnonzero(slopes.any(axis=(0, 1)))) < len(states):  # as under a maximum
            states, slopes, hidden = states[used], slopes[..., used], [units[..., used] for units in hidden]
        later: list[Array] = []
        for inputs, layer in zip(hidden[::-1], raw[-2:0:-2], strict=True):
            later = [slopes @ inputs.swapaxes(1, 2), slopes.sum(axis=2, keepdims=True), *later]
            slopes = (layer.swapaxes(1, 2) @ slopes) * (inputs > 0)
        first = slopes.reshape(slopes.shape[0] * slopes.shape[1], -1) @ states
        return [first.reshape(raw[0].shape), slopes.sum(axis=2, keepdims=True), *later]

    def step(self, gradients: Sequence[Array]) -> None:
        """Adam's, on standardised states. `gradients` is empty if the batch has none of the networks' rows."""
        gradients = gradients or [np.zeros_like(parameter) for parameter in self.parameters]
        gradients = [(gradients[0] - gradients[1] * self._mean) * self._inverse, *gradients[1:]]
        self._steps += 1
        # The moments are kept as decaying sums, and these are the sums of their weights.
        sums = [(1 - kept**self._steps) / (1 - kept) for kept in (_MOMENTUM, _SQUARES)]
        correction = sums[1] ** 0.5 / sums[0]
        for parameter, mean, gradient, (first, second), rate in zip(
            self.parameters, self.averaged, gradients, self._moments, self._rates, strict=True
        ):
            # In place, since for short chains this is most of the work. The small terms keep out subnormal numbers.
            work = gradient + np.float32(1e-20)
            first *= _MOMENTUM
            first += work
            second *= _SQUARES
            second += np.square(np.add(np.abs(work, out=work), 1e-10, out=work), out=work)
            np.divide(first, np.add(np.sqrt(second, out=work), 1e-6, out=work), out=work)
            parameter -= np.multiply(work, rate * correction, out=work)
            mean += np.multiply(np.subtract(parameter, mean, out=work), 1 - _AVERAGE, out=work)

    def scorer(self, index: int) -> Scorer:
        """One network's `averaged` parameters, on raw states."""
        first, bias, *rest = (arrays[index].astype(np.float64) for arrays in self.averaged)
        first *= self._inverse[index]
        arrays = [first, bias - first @ self._mean[index].T, *rest]
        layers = (Layer(weight, bias[:, 0]) for weight, bias in zip(arrays[::2], arrays[1::2], strict=True))
        return Scorer(tuple(layers), aggregate=self._architecture.aggregate)
