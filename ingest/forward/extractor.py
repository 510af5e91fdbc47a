"""The forward pass over many chains. It takes the fastest layout that is seen to give the right states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from featurestore.errors import FeatureStoreError, InputError
from featurestore.storage.states import Floats
from ingest.forward import packing, self_check
from ingest.forward.confidence import BatchConfidence, Confidence
from ingest.forward.passes import Passes
from ingest.forward.self_check import Layout
from ingest.models.anatomy import Anatomy, evaluating
from ingest.models.devices import is_out_of_memory
from ingest.prompts.tokens import TokenChain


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
        device = self.anatomy.device.type
        self.budget = batch_tokens or (768 if device == "cpu" else 2048)
        self._is_encoder = self.anatomy.shape.is_encoder  # whose chains have no prefix in common
        self.layout = Layout.PADDED_BATCHES if self._is_encoder else Layout.PREFIX_TREES
        self.fallbacks: list[
            tuple[str, float | None]
        ] = []  # each reason, with any difference from a plain pass
        fixed_lengths = device == "cuda" if fixed_lengths is None else fixed_lengths
        self._passes = Passes(self.anatomy, layers, site, fixed_lengths, confidence)
        self._too_large: list[packing.Batch] = []
        # The longest chain and largest batch found right, for each kind of batch.
        self._checked: dict[tuple[str, bool], tuple[int, int]] = {}

    def run(
        self,
        chains: Sequence[TokenChain],
        out: Floats,
        advance: Callable[[int], None] = lambda _: None,
        confidence: Confidence | None = None,
    ) -> None:
        """Write each chain's (layers, width) states to its rows of `out`, calling `advance` with row counts."""
        if self._is_encoder:
            chains = [replace(chain, is_whole=True) for chain in chains]
        waiting, budget = {id(chain): chain for chain in chains}, self.budget

        def keep(batch: packing.Batch, measured: BatchConfidence | None, states: Any, copied: Any) -> None:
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
                with evaluating(self.anatomy.model):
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

    def _batches(self, chains: list[TokenChain]) -> list[packing.Batch]:
        """The longest chain first, then by size, so that the first batches are the only ones to check."""
        batches = []
        if self.layout == Layout.PREFIX_TREES:
            trees = packing.trees(chains, self.budget)
            batches = [packing.lengthened(tree, self._rounded(tree.ids.size)) for tree in trees]
        largest = max((batch.ids.size for batch in batches if batch.kind == "tree"), default=0)
        self._fall_back(
            *self_check.known_limit(self._passes, max(len(chain.ids) for chain in chains), largest)
        )
        if self.layout == Layout.PADDED_BATCHES:
            batches = list(packing.padded(chains, self.budget, self._rounded))
        elif self.layout == Layout.ONE_CHAIN_AT_A_TIME:
            batches = [packing.alone(chain, uncut=True) for chain in chains]
        longest = max(len(chain.needed) for chain in chains)
        return sorted(batches, key=lambda batch: (len(batch.longest.needed) < longest, -batch.ids.size))

    def _rounded(self, length: int) -> int:
        """Never from within the model's context to past it, where it may have no positions."""
        fixed = packing.fixed_length(length) if self._passes.fixed_lengths else length
        context = self.anatomy.shape.context
        return context if context and length <= context < fixed else fixed

    def _states(self, batch: packing.Batch, confidence: BatchConfidence | None) -> Any:
        """None if the batch has to be laid out again.

        One that is larger, or has a longer chain, than any of its kind so far is compared with a plain pass.
        """
        kind, length = batch.kind, len(batch.longest.needed)
        # An encoder sees past a chain's end, so a batch without padding says nothing about one with some.
        key = kind, self._is_encoder and any(len(chain.ids) < batch.ids.shape[1] for chain in batch.chains)
        longest, largest = self._checked.get(key, (0, 0))
        is_new = (length > longest or batch.ids.size > largest) and self.layout != Layout.ONE_CHAIN_AT_A_TIME
        difference: float | None
        try:
            if not is_new:
                return self._passes.run(batch, confidence)
            states, difference = self_check.compared(self._passes, batch, confidence)
            if difference <= self_check.tolerance(self.anatomy.model):
                self._checked[key] = max(longest, length), max(largest, int(1.1 * batch.ids.size))
                return states
            reason = f"their states differ from a plain pass by {difference:.1e}"
        except Exception as error:  # each architecture refuses a tree in its own way
            if is_out_of_memory(error):
                self._too_large.append(batch)
                return None
            if isinstance(error, FeatureStoreError) or not is_new:
                raise
            reason, difference = f"the model does not accept them ({type(error).__name__})", None
        if kind == "single":  # it shares its pass with nothing, so no layout is at fault
            self._passes.may_tile = False
        slower = Layout.ONE_CHAIN_AT_A_TIME if kind == "single" else Layout(self.layout + 1)
        self._fall_back(slower, reason, difference)
        return None

    def _fall_back(self, layout: Layout, reason: str, difference: float | None = None) -> None:
        if layout > self.layout:
            self.say(f"Falling back from {self.layout!s} to {layout!s} for this model: {reason}.")
            self.layout = layout
            self.fallbacks.append((reason, difference))

    def _make_room(self, batch: packing.Batch) -> None:
        """Halve the batch size, unless the batch's longest chain does not fit even alone."""
        torch.cuda.empty_cache()
        if batch.kind == "single" or self.budget == 1:
            raise InputError(
                f"The device runs out of memory on a single chain of {len(batch.longest.needed)} tokens. Try --dtype "
                "bfloat16, --device spread, fewer --layers or shorter texts. Finished blocks are kept."
            )
        self.try_alone(batch.longest)
        self.budget //= 2
        self.say(f"Out of memory. Going on with {self.budget} tokens a batch.")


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
