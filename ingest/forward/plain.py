"""What a researcher's own transformers loop does: the reference that `ingest check` holds us to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ingest.models.devices import device_of
from ingest.models.inference import evaluating
from ingest.prompts.token_chains import TokenChain


def plain_states(model: Any, chains: Sequence[TokenChain], batch_size: int) -> Any:
    """(rows, layers, width) at the chains' last read tokens, by `output_hidden_states=True` on padded batches."""
    device = device_of(model.get_input_embeddings())
    by_row: dict[int, Any] = {}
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
            by_row.update(zip((int(row) for chain in some for row in chain.rows), states, strict=True))
    return torch.stack([by_row[row] for row in sorted(by_row)])


def plain_logits(model: Any, ids: list[int], n_last: int) -> Any:
    """(n_last, vocabulary) after the last tokens of a text, from one pass with no cache."""
    inputs = torch.tensor([ids], device=device_of(model.get_input_embeddings()))
    with evaluating(model):
        return model(input_ids=inputs, use_cache=False).logits[0, -n_last:].float()
