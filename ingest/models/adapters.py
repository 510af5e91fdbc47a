"""LoRA adapters, which may bring their own tokenizer and embeddings for added tokens."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from featurestore.errors import InputError

_EMBEDDINGS = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.(\w+\.)*weight$")
_HEAD = re.compile(r"\.(lm_head|embed_out)\.(\w+\.)*weight$")


def has_tokenizer(source: dict[str, Any]) -> bool:
    from transformers.utils import cached_file

    adapter, name = source["adapter"], "tokenizer_config.json"
    if not adapter or Path(adapter).is_dir():
        return bool(adapter) and (Path(adapter) / name).is_file()
    revision = source["adapter_revision"]
    return bool(cached_file(adapter, name, revision=revision, _raise_exceptions_for_missing_entries=False))


def saved_rows(source: dict[str, Any]) -> tuple[int | None, int | None]:
    """How many tokens the adapter's own embeddings and output head have, where it holds them."""
    import peft

    weights = peft.load_peft_weights(source["adapter"], device="cpu", revision=source["adapter_revision"])
    embeddings, head = (
        next((len(w) for key, w in weights.items() if part.search(key) and "lora_" not in key), None)
        for part in (_EMBEDDINGS, _HEAD)
    )
    return embeddings, head


def apply(model: Any, source: dict[str, Any]) -> Any:
    """The model with the adapter, unmerged: in bfloat16, merging would round much of a small update away."""
    import peft

    embeddings, head = saved_rows(source)
    before = model.get_input_embeddings().num_embeddings
    if embeddings not in (None, before):
        model.resize_token_embeddings(embeddings, mean_resizing=False)  # the adapter fills every row
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.head_is_random |= embeddings > before and not (head or is_tied)
    return unwrap(
        peft.PeftModel.from_pretrained(model, source["adapter"], revision=source["adapter_revision"])
    )


def unwrap(model: Any) -> Any:
    """The transformers model inside a PEFT one. Its own layers hold the adapter."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This adapter adds virtual tokens, which is not supported. Use a LoRA adapter.")
    return model.get_base_model()
