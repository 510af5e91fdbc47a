"""Loading a model's configuration, tokenizer and weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from featurestore.errors import FeatureStoreError, InputError, listing
from ingest.devices import SPREAD, choose_device, gpu_gigabytes, is_out_of_memory
from ingest.identity import ModelRef, recorded, unavailable


@dataclass(frozen=True)
class Shape:
    n_blocks: int
    width: int
    context: int | None
    vocabulary: int


@contextmanager
def _loading(ref: ModelRef) -> Iterator[dict[str, Any]]:
    """The model's source. Meanwhile transformers is quiet, and its errors become one message."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    _keep_download_bars()
    try:
        yield ref.source or {}
    except FeatureStoreError:
        raise
    except Exception as error:  # damaged files, unknown architectures and the network each raise their own
        if is_out_of_memory(error):
            raise InputError(
                f"{ref.name} does not fit in memory. Try --dtype bfloat16, --device {SPREAD} or a smaller model."
            ) from error
        raise unavailable(f"Model {ref.name}", error) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _keep_download_bars() -> None:
    from huggingface_hub import constants, utils

    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        utils.enable_progress_bars()


def load_config(ref: ModelRef) -> Any:
    if ref.loaded:
        return ref.loaded[0].config
    with _loading(ref) as source:
        return transformers.AutoConfig.from_pretrained(
            source["model"], revision=source["revision"], trust_remote_code=False
        )


def shape_of(config: Any) -> Shape:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    text = config.get_text_config()
    is_encoder = config.model_type in MASKED and not getattr(config, "is_decoder", False)
    if getattr(config, "is_encoder_decoder", False) or is_encoder or not hasattr(text, "num_hidden_layers"):
        raise InputError(
            f"This is a {config.model_type} model. Choose a decoder, such as Llama, Qwen or GPT-2."
        )
    context = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return Shape(text.num_hidden_layers, text.hidden_size, context, text.vocab_size)


def load_tokenizer(ref: ModelRef) -> Any:
    if ref.loaded:
        tokenizer = ref.loaded[1]
    else:
        with _loading(ref) as source:
            place, revision = source["model"], source["revision"]
            if source["adapter"] and (Path(source["adapter"]) / "tokenizer_config.json").is_file():
                place, revision = source["adapter"], None
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, revision=revision, trust_remote_code=False
            )
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{ref.name} has no tokenizer that gives character offsets, which finding a span's token needs. "
            "Save a fast tokenizer (tokenizer.json) with the model."
        )
    return tokenizer


def load_model(ref: ModelRef, device: str | None, dtype: str) -> Any:
    """A model with its output head, ready for inference."""
    if ref.loaded:
        return _unwrap(ref.loaded[0])
    config, chosen = load_config(ref), choose_device(device)
    with _loading(ref) as source:
        if (
            device is None
            and torch.cuda.device_count() > 1
            and _gigabytes(config, dtype) > 0.8 * gpu_gigabytes(None)
        ):
            chosen = SPREAD
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source["model"],
            revision=source["revision"],
            dtype=getattr(torch, dtype),
            device_map={"cpu": None, SPREAD: "auto"}.get(chosen, chosen),
            trust_remote_code=False,
            output_loading_info=True,
        )
        missing = sorted(
            key for key in report["missing_keys"] if key.startswith(model.base_model_prefix + ".")
        )
        if missing:
            raise InputError(
                f"{ref.name} lacks weights ({listing(missing, 3)}), which would be random. Save it whole."
            )
        model.head_is_random = bool(report["missing_keys"])
        if source["adapter"]:
            import peft

            # Not merged: in bfloat16, merging would round much of a small update away.
            model = _unwrap(
                peft.PeftModel.from_pretrained(model, source["adapter"], revision=source["adapter_revision"])
            )
    # A trainer may have saved over the folder since it was hashed, and a worker's folder may be another.
    if recorded(ref.name, ref.source).weights_id != ref.weights_id:
        raise InputError(
            f"The weights of {ref.name} are not those that this run began with. Wait until nothing writes to "
            "the folder, give every machine the same files, and run the command again."
        )
    return model.eval()


def require_head(model: Any) -> None:
    if model.get_output_embeddings() is None or getattr(model, "head_is_random", False):
        raise InputError(
            "This needs the model's output head, and it has none. Use the whole causal language model."
        )


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Inference without dropout. A notebook's model gets its training flags back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True


def _unwrap(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This adapter adds virtual tokens, which is not supported. Use a LoRA adapter.")
    return model.get_base_model()  # its layers hold the adapter


def _gigabytes(config: Any, dtype: str) -> float:
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    return float(parameters * getattr(torch, dtype).itemsize / 1e9)
