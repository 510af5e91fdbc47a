"""The forward pass over many chains. It takes the fastest layout that is seen to give the right states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featurestore.errors import FeatureStoreError, InputError
from featurestore.storage.states import Floats
from ingest.forward import packing, self_check
from ingest.forward.confidence import BatchConfidence
from ingest.forward.packing import Batch
from ingest.forward.passes import Passes
from ingest.forward.self_check import Layout
from ingest.models.anatomy import Anatomy
from ingest.models.devices import is_out_of_memory
from ingest.models.shapes import shape_of
from ingest.prompts.token_chains import TokenChain


class Fallback(NamedTuple):
    """Why a layout was given up."""

    reason: str
    difference: float | None = None  # from a plain pass, if that was the reason


class Extractor:
    """`fixed_lengths` pads batches to a few lengths. It is the default on CUDA, whose kernels are planned for each.

    With `confidence`, it can also give that of the chains that have `scored` tokens.
    """

    def __init__(
        self,
        model: Any,
        layers: Sequence[int],
        site: str,
        batch_tokens: int | None,
        say: Callable[[str], None],
        fixed_lengths: bool | None = None,
        confidence: bool = False,
    ) -> None:
        self.anatomy, self.say = Anatomy(model), say
        self.device = self.anatomy.device
        self.budget = batch_tokens or (768 if self.device.type == "cpu" else 2048)
        self.layout = Layout.PREFIX_TREES
        self.fallbacks: list[Fallback] = []
        self._fixed_lengths = self.device.type == "cuda" if fixed_lengths is None else fixed_lengths
        self._passes = Passes(self.anatomy, layers, site, self._fixed_lengths, confidence)
        self._context = shape_of(model.config).context
        self._too_large: list[Batch] = []
        # The longest chain and largest batch found right, for each kind of batch.
        self._checked: dict[str, tuple[int, int]] = {}

    def run(
        self,
        chains: Sequence[TokenChain],
        out: Floats,
        advance: Callable[[int], None] = lambda _: None,
        confidence: NDArray[np.float64] | None = None,
    ) -> None:
        """Write each chain's (layers, width) states to its rows of `out`, calling `advance` with row counts."""
        waiting, budget = {id(chain): chain for chain in chains}, self.budget

        def keep(batch: Batch, measured: BatchConfidence | None, states: Any, copied: Any) -> None:
            if copied is not None:
                copied.synchronize()
            rows = np.concatenate([chain.rows for chain in batch.chains])
            _scatter(states[:, : len(self._passes.layers)], rows, out)
            if measured and confidence is not None:
                measured.write(confidence)
            for chain in batch.chains:
                del waiting[id(chain)]
            advance(len(states))

        try:
            while waiting:
                earlier = None
                with self._passes.ready():
                    for batch in self._batches(list(waiting.values())):
                        measured = None if confidence is None else BatchConfidence(batch)
                        if (states := self._states(batch, measured)) is None:
                            break
                        on_its_way = (batch, measured, *_to_host(states))
                        if earlier:  # on a GPU, this batch is running meanwhile
                            keep(*earlier)
                        earlier = on_its_way
                    if earlier:
                        keep(*earlier)
                if self._too_large:
                    self._make_room(self._too_large.pop())
        except InputError:
            self.budget = budget
            raise

    def try_alone(self, chain: TokenChain) -> None:
        """Run a chain and keep nothing, so that one that does not fit fails before the others are computed."""
        end = chain.ends.max()[None]
        out = np.empty((1, len(self._passes.layers), self.anatomy.config.hidden_size), np.float32)
        self.run([TokenChain(chain.ids, end, end, np.zeros(1, dtype=np.int64))], out)

    def _batches(self, chains: list[TokenChain]) -> list[Batch]:
        """The longest chain first, then by size, so that the first batches are the only ones to check."""
        batches = []
        if self.layout == Layout.PREFIX_TREES:
            trees = packing.trees(chains, self.budget)
            batches = [packing.lengthened(tree, self._rounded(tree.ids.size)) for tree in trees]
        largest = max((batch.ids.size for batch in batches if _kind(batch) == "tree"), default=0)
        limit, reason = self_check.known_limit(self._passes, max(len(chain.ids) for chain in chains), largest)
        self._fall_back(limit, Fallback(reason))
        if self.layout == Layout.PADDED_BATCHES:
            batches = list(packing.padded(chains, self.budget, self._rounded))
        elif self.layout == Layout.ONE_CHAIN_AT_A_TIME:
            batches = [packing.alone(chain, uncut=True) for chain in chains]
        longest = max(len(chain.needed) for chain in chains)
        return sorted(batches, key=lambda batch: (len(batch.longest.needed) < longest, -batch.ids.size))

    def _rounded(self, length: int) -> int:
        """Never from within the model's context to past it, where it may have no positions."""
        fixed = packing.fixed_length(length) if self._fixed_lengths else length
        return self._context if self._context and length <= self._context < fixed else fixed

    def _states(self, batch: Batch, confidence: BatchConfidence | None) -> Any:
        """None if the batch has to be laid out again.

        One that is larger, or has a longer chain, than any of its kind so far is compared with a plain pass.
        """
        kind, length = _kind(batch), len(batch.longest.needed)
        longest, largest = self._checked.get(kind, (0, 0))
        is_new = (length > longest or batch.ids.size > largest) and self.layout != Layout.ONE_CHAIN_AT_A_TIME
        try:
            if not is_new:
                return self._passes.run(batch, confidence)
            states, difference = self_check.compared(self._passes, batch, confidence)
            if difference <= self_check.tolerance(self.anatomy.model):
                self._checked[kind] = max(longest, length), max(largest, int(1.1 * batch.ids.size))
                return states
            why = Fallback(f"their states differ from a plain pass by {difference:.1e}", difference)
        except Exception as error:  # each architecture refuses a tree in its own way
            if is_out_of_memory(error):
                self._too_large.append(batch)
                return None
            if isinstance(error, FeatureStoreError) or not is_new:
                raise
            why = Fallback(f"the model does not accept them ({type(error).__name__})")
        if kind == "single":  # it shares its pass with nothing, so no layout is at fault
            self._passes.may_tile = False
            self._fall_back(Layout.ONE_CHAIN_AT_A_TIME, why)
        else:
            self._fall_back(Layout(self.layout + 1), why)
        return None

    def _fall_back(self, layout: Layout, why: Fallback) -> None:
        if layout > self.layout:
            self.say(f"Falling back from {self.layout!s} to {layout!s} for this model: {why.reason}.")
            self.layout = layout
            self.fallbacks.append(why)

    def _make_room(self, batch: Batch) -> None:
        """Halve the batch size, unless the batch's longest chain does not fit even alone."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        if _kind(batch) == "single" or self.budget == 1:
            raise InputError(
                f"The device runs out of memory on a single chain of {len(batch.longest.needed)} tokens. Try --dtype "
                "bfloat16, --device spread, fewer --layers or shorter texts. Finished blocks are kept."
            )
        self.try_alone(batch.longest)
        self.budget //= 2
        self.say(f"Out of memory. Going on with {self.budget} tokens a batch.")


def _kind(batch: Batch) -> str:
    """That one kind is right says nothing about the others."""
    return "tree" if batch.subtree_ends is not None else "single" if len(batch.ids) == 1 else "padded"


def _to_host(states: Any) -> tuple[Any, Any]:
    """The states in main memory, and for CUDA the event at which their copy is complete."""
    if states.device.type != "cuda":
        return states.cpu(), None
    host = torch.empty(states.shape, dtype=states.dtype, pin_memory=True).copy_(states, non_blocking=True)
    return host, torch.cuda.current_stream(states.device).record_event()


def _scatter(states: Any, rows: Any, out: Floats) -> None:
    """`out[rows] = states`. Each run of rows is converted straight into place, with no float32 copy between."""
    target, starts = torch.from_numpy(out), np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(rows)], strict=True):
        target[rows[start] : rows[start] + stop - start].copy_(states[start:stop])
