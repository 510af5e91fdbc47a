"""Whether a layout gives a model's true states: what rules it out beforehand, and a comparison as it runs."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from ingest.forward import packing
from ingest.forward.confidence import BatchConfidence
from ingest.forward.packing import Batch
from ingest.forward.passes import Passes
from ingest.models.shapes import expert_share, rescaled_past, why_not_packed
from ingest.prompts.tokens import Ints, TokenChain

# The `difference` past which a layout is rejected. For bfloat16 it is three times what rounding gave a correct pass,
# and under half of what wrong positions gave. docs/forward.md has the measurements.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_COMPARED_ROWS = 32  # of each chain
_OPENING_TOKENS = 128


class Layout(IntEnum):
    """How chains share a forward pass, fastest first."""

    PREFIX_TREES = 0
    PADDED_BATCHES = 1
    ONE_CHAIN_AT_A_TIME = 2

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def known_limit(passes: Passes, longest_chain: int, largest_tree: int) -> tuple[Layout, str]:
    """The fastest layout that is not known to be wrong, and why. 16-bit rounding could hide these faults."""
    config = passes.anatomy.config
    if longest_chain > (rescaled_past(config) or longest_chain):
        return Layout.ONE_CHAIN_AT_A_TIME, "its rotary scale depends on a chain's whole length"
    if reason := why_not_packed(config, largest_tree):
        return Layout.PADDED_BATCHES, reason
    if not passes.may_tile:
        return Layout.PADDED_BATCHES, "it has no sdpa or eager attention that takes a tree's mask"
    return Layout.PREFIX_TREES, ""


def tolerance(model: Any) -> float:
    return TOLERANCE.get(model.dtype, TOLERANCE[torch.float32])


def errors(states: Any, expected: Any) -> Any:
    """For each of (rows, layers, width) states, the relative error at its worst layer."""
    states, expected = states.float(), expected.float().to(states.device)
    return ((states - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).amax(dim=1)


def difference(model: Any, states: Any, expected: Any) -> float:
    """The relative error by which (rows, layers, width) states are judged. In float32 it is the worst row's.

    16-bit rounding moves a few tokens several times as far as the rest, while a wrong layout moves nearly all. So
    there it is the error within which three quarters of the rows lie, or a fifth of the worst if that is more. In a
    mixture of experts the worst does not count, since rounding sends some tokens to other experts.
    """
    by_row = errors(states, expected)
    if model.dtype.itemsize > 2 or not by_row.isfinite().all():
        return float(by_row.max())
    usual = float(by_row.quantile(0.75, interpolation="lower"))
    return usual if expert_share(model.config) else max(usual, float(by_row.max()) / 5)


def compared(passes: Passes, batch: Batch, confidence: BatchConfidence | None) -> tuple[Any, float]:
    """The batch's states, and the largest difference between tokens of a few of its chains and those run alone.

    The last chain lies farthest from its prefix and after the most strangers, so a fault shows there. The longest is
    added if the two are together no longer than the batch. A decoder's opening is always compared: that is short
    enough for the model's own attention, and shows that no token depends on a later one.
    """
    lengths = [len(chain.needed) for chain in batch.chains]
    last, longest = len(lengths) - 1, int(np.argmax(lengths))
    is_encoder = passes.anatomy.shape.is_encoder
    chosen = [] if is_encoder else [(longest, min(lengths[longest] // 2 + 1, _OPENING_TOKENS))]
    if batch.kind != "single" or is_encoder:
        chosen.append((last, lengths[last]))
        if longest != last and lengths[longest] + lengths[last] <= batch.ids.size:
            chosen.append((longest, lengths[longest]))
    samples = [_sample(batch.chains[index], batch.places[index][:length]) for index, length in chosen]
    places = [*batch.places, *(batch.places[index] for index, _ in chosen)]
    states = passes.run(replace(batch, chains=[*batch.chains, *samples], places=places), confidence)
    sizes = [len(sample.rows) for sample in samples]
    wanted, *sampled = states.split([len(states) - sum(sizes), *sizes])
    differences = [0.0]
    for sample, in_batch in zip(samples, sampled, strict=True):
        alone = passes.run(packing.alone(sample))
        if alone.isfinite().all():  # or else the writer reports it
            differences.append(difference(passes.anatomy.model, in_batch, alone))
    return wanted, float(np.max(differences))


def _sample(chain: TokenChain, places: Ints) -> TokenChain:
    """The chain up to the last of `places`, read at tokens that the layout has moved, if there are any."""
    moved = np.flatnonzero(places != np.arange(len(places)))
    tokens = np.unique(
        np.linspace(moved[0] if len(moved) else 0, len(places) - 1, _COMPARED_ROWS).astype(np.int64)
    )
    return TokenChain(chain.ids[: len(places)], tokens, tokens, np.arange(len(tokens)))
