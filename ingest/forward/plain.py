"""What a researcher's own transformers loop does: the reference that `ingest check` holds us to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ingest.forward import packing
from ingest.models.devices import device_of
from ingest.models.inference import evaluating
from ingest.prompts.token_chains import TokenChain


def plain_states(model: Any, chains: Sequence[TokenChain], batch_size: int) -> Any:
    """(rows, layers, width) at the chains' last read tokens, by `output_hidden_states=True` on padded batches."""
    device = device_of(model.get_input_embeddings())
    found: dict[int, Any] = {}
    chains = sorted(chains, key=lambda chain: len(chain.ids))
    with evaluating(model):
        for start in range(0, len(chains), batch_size):
            some = chains[start : start + batch_size]
            ids = np.stack([np.pad(chain.ids, (0, len(some[-1].ids) - len(chain.ids))) for chain in some])
            inputs = torch.from_numpy(ids).long().to(device)
            hidden = model.base_model(
                input_ids=inputs, output_hidden_states=True, use_cache=False
            ).hidden_states
            owners = [index for index, chain in enumerate(some) for _ in chain.ends]
            tokens = [int(token) for chain in some for token in chain.ends]
            states = torch.stack([layer[owners, tokens].to(device) for layer in hidden], dim=1).float().cpu()
            found.update(zip((int(row) for chain in some for row in chain.rows), states, strict=True))
    return torch.stack([found[row] for row in sorted(found)])


def distinct_tokens(chains: Sequence[TokenChain]) -> int:
    """How many have to be computed, if each prefix is computed once."""
    return sum(tree.ids.size for tree in packing.trees(chains, sum(len(chain.ids) for chain in chains)))
