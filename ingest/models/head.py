"""From the last layer's states to logits, through the model's own top, so that any scale or soft cap applies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingest.models.anatomy import Anatomy
from ingest.models.devices import device_of
from ingest.models.inference import require_head

Head = Callable[[Any], Any]  # (tokens, width) to (tokens, vocabulary)


def output_head(anatomy: Anatomy) -> Head:
    model = anatomy.model
    require_head(model)
    head = model.get_output_embeddings()
    device = device_of(head)
    one_token = torch.zeros((1, 1), dtype=torch.long, device=anatomy.device)

    def whole_top(states: Any) -> Any:
        with anatomy.listening([anatomy.last_layer], "residual", lambda *_: states):
            return model(input_ids=one_token, use_cache=False).logits

    # Where the top is no more than the head, the pass through the decoder layers is saved.
    width = getattr(head, "in_features", head.weight.shape[1])
    trial = torch.linspace(-50, 50, width).to(device, model.dtype)[None, None]
    top = head if torch.equal(head(trial).float().cpu(), whole_top(trial).float().cpu()) else whole_top
    return lambda states: top(states.to(device, model.dtype)[None])[0]
