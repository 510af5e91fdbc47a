"""LoRA adapters, which may bring their own tokenizer and embeddings for added tokens."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, listing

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
    name, revision = source["adapter"], source["adapter_revision"]
    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    adapted = peft.PeftModel(model, config)
    model = unwrap(adapted)
    with warnings.catch_warnings(action="ignore"):  # of what is refused below
        report = adapted.load_adapter(name, adapted.active_adapter, revision=revision)
    if report.missing_keys or report.unexpected_keys:
        raise InputError(
            f"The adapter {name} does not fit this model: {len(report.unexpected_keys)} of its weights match no "
            f"module, and {len(report.missing_keys)} are missing "
            f"({listing([*report.unexpected_keys[:1], *report.missing_keys[:1]])}). Give the --model that it was "
            "trained on, or save it again from that model."
        )
    return model


def unwrap(model: Any) -> Any:
    """The transformers model inside a PEFT one. Its own layers hold the adapter."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This adapter adds virtual tokens, which is not supported. Use a LoRA adapter.")
    return model.get_base_model()
