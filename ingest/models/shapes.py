"""What a model's configuration says of its size, and of how it may be run."""

from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError

_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Their positions count on from the padding token's id.
_POSITIONS_FROM_PADDING = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text"),
    *("esm", "ibert", "longformer", "luke", "mpnet", "xmod"),
}


@dataclass(frozen=True)
class Shape:
    last_layer: int  # also the number of decoder layers
    width: int
    context: int | None
    vocabulary: int
    is_encoder: bool = False  # each token sees the whole text


def shape_of(config: Any) -> Shape:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    text = config.get_text_config()
    is_encoder = config.model_type in MASKED and not getattr(config, "is_decoder", False)
    if getattr(config, "is_encoder_decoder", False) or not hasattr(text, "num_hidden_layers"):
        raise InputError(
            f"This is a {config.model_type} model. Choose a decoder, such as Llama, or an encoder, such as BERT."
        )
    context = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if context and config.model_type in _POSITIONS_FROM_PADDING:
        context -= config.pad_token_id + 1
    return Shape(text.num_hidden_layers, text.hidden_size, context, text.vocab_size, is_encoder)


def require_decoder(config: Any, need: str = "This") -> None:
    if shape_of(config).is_encoder:
        raise InputError(
            f"{need} needs a model that predicts the next token, and {config.model_type} is an encoder. "
            "Choose a decoder, such as Llama, Qwen or GPT-2."
        )


def expert_share(config: Any) -> float | None:
    """The share of its experts that a mixture-of-experts model uses for one token; None for a dense model."""

    def setting(*names: str) -> int:
        values = (getattr(config.get_text_config(), name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), 1)

    experts = setting("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    used = setting("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return used / experts if experts > 1 else None


def rescaled_past(config: Any) -> int | None:
    """The length past which the rotary scale of all tokens changes, as in Phi-3, so that no cache holds."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def caps_attention(config: Any) -> bool:
    """Whether attention scores are soft-capped, as in Gemma 2. SDPA would silently leave the cap out."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def why_not_packed(config: Any, n_tokens: float) -> str | None:
    """Why several texts cannot be given to this model as one sequence of `n_tokens`, with a mask to part them."""
    if any(getattr(part, "alibi", False) for part in (config, getattr(config, "attn_config", None))):
        return "its attention is biased by distance (ALiBi)"
    if set(getattr(config, "layer_types", None) or ()) - _MASKED_LAYERS:
        return "some of its layers are not attention, and ignore a mask"
    if getattr(config, "attn_temperature_tuning", False) and n_tokens >= config.floor_scale:  # Llama 4
        return "it scales queries by their place in the batch"
    return None
