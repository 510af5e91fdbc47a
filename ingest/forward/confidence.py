"""The model's log-probabilities of a batch's own tokens, summed up for each row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from featurestore.errors import NotFiniteError
from ingest.forward.packing import Batch

FIELDS = ("logprob", "logprob_mean", "logprob_min", "logprob_first", "entropy")
Confidence = NDArray[np.float64]  # (rows, fields), with NaN where a row scores no token

_PANEL_TOKENS = 256  # whose logits are held at once
_CACHED_VALUES = 2**18  # on a CPU, this many logits stay in its cache while they are normalised
_LIKELIEST = -1  # in place of a token's id


class BatchConfidence:
    """A token is predicted by the one before it. Chains of a tree may share that, and its logits are made once."""

    def __init__(self, batch: Batch) -> None:
        self._chains = []
        predictors, targets = [], []
        for chain, places in zip(batch.chains, batch.places, strict=True):
            assert chain.scored is not None
            is_scored = np.zeros(len(chain.needed) + 1, dtype=bool)
            for first, stop in chain.scored:
                is_scored[first:stop] = True
            tokens = np.flatnonzero(is_scored)
            ahead = chain.ends[chain.scored[:, 0] > chain.ends]
            self._chains.append((chain, chain.scored, tokens, len(ahead)))
            predictors += [places[tokens - 1], places[ahead]]
            targets += [chain.ids[tokens], np.full(len(ahead), _LIKELIEST)]
        self.places, self._predictor_of = np.unique(np.concatenate(predictors), return_inverse=True)
        self._targets = np.concatenate(targets).astype(np.int64)
        self._panels: list[tuple[Any, Any]] = []

    def measure(self, head: Any, states: Any) -> None:
        """`states` are those of the last layer at `places`."""
        for start in range(0, len(states), _PANEL_TOKENS):
            logits = head(states[start : start + _PANEL_TOKENS]).float()
            which = np.flatnonzero(self._predictor_of // _PANEL_TOKENS == start // _PANEL_TOKENS)
            rows = torch.from_numpy(self._predictor_of[which] - start).to(logits.device)
            targets = torch.from_numpy(self._targets[which]).to(logits.device)
            chosen = logits[rows, targets]
            step = max(1, _CACHED_VALUES // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
            top, log_total, entropy = torch.cat([normalise(part) for part in logits.split(step)])[rows].T
            logprobs = torch.where(targets == _LIKELIEST, 0, chosen - top) - log_total
            self._panels.append((which, torch.stack([logprobs, entropy], dim=1)))

    def write(self, out: Confidence) -> None:
        values = np.empty((len(self._targets), 2))
        for which, panel in self._panels:
            values[which] = panel.cpu().numpy()
        if not np.isfinite(values).all():
            raise NotFiniteError(
                "The model's log-probabilities are NaN or infinite, so nothing was stored. float16 overflows in "
                "many models: use bfloat16 or float32, and check the weights."
            )
        offset = 0
        for chain, scored, tokens, n_ahead in self._chains:
            ahead = iter(range(offset + len(tokens), offset + len(tokens) + n_ahead))
            bounds = offset + np.searchsorted(tokens, scored)
            for row, is_ahead, (first, stop) in zip(
                chain.rows, scored[:, 0] > chain.ends, bounds, strict=True
            ):
                out[row] = summarise(values[[next(ahead)]] if is_ahead else values[first:stop])
            offset += len(tokens) + n_ahead


def summarise(scores: NDArray[np.float64]) -> tuple[float, ...]:
    """`FIELDS`, from a log-probability and an entropy for each of a row's tokens. NaN if it has none."""
    logprobs, entropies = scores.T
    if not len(scores):
        return (np.nan,) * len(FIELDS)
    return logprobs.sum(), logprobs.mean(), logprobs.min(), logprobs[0], entropies.mean()


def normalise(logits: Any) -> Any:
    """For each token: the top logit, the log of the sum of exponentials below it, and the entropy. Spoils `logits`."""
    top = logits.amax(dim=1)
    weights = logits.sub_(top[:, None]).clamp_(min=-80).exp()  # smaller ones are slow, and add nothing
    total = weights.sum(dim=1)
    return torch.stack([top, total.log(), total.log() - weights.mul_(logits).sum(dim=1) / total], dim=1)
