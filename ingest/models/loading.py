"""Loading a model's configuration, tokenizer and weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from featurestore.errors import FeatureStoreError, InputError, listing
from ingest.models import adapters
from ingest.models.devices import (
    SPREAD,
    cards,
    choose_device,
    gpu_gigabytes,
    is_left_open,
    is_out_of_memory,
    placement,
)
from ingest.models.identity import TOKENIZER_FILES, ModelRef, recorded
from ingest.models.inference import caps_attention
from ingest.models.load_errors import unavailable
from ingest.models.shapes import Shape, shape_of


@contextmanager
def _loading(ref: ModelRef, what: str = "Model") -> Iterator[dict[str, Any]]:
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
        raise unavailable(f"{what} {ref.name}", error) from error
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


def load_shape(ref: ModelRef) -> Shape:
    """With an adapter's added tokens, if it has embeddings for them."""
    shape = shape_of(load_config(ref))
    if not (ref.source and ref.source["adapter"]):
        return shape
    with _loading(ref) as source:
        return replace(shape, vocabulary=adapters.saved_rows(source)[0] or shape.vocabulary)


def load_tokenizer(ref: ModelRef) -> Any:
    if ref.loaded and ref.loaded[1] is None:
        origin = ref.loaded[0].config.name_or_path
        return load_tokenizer(ModelRef(origin, "", {"model": origin, "revision": None, "adapter": None}))
    if ref.loaded:
        tokenizer = ref.loaded[1]
    else:
        with _loading(ref, "The tokenizer of") as source:
            place, revision = source["model"], source["revision"]
            if adapters.has_tokenizer(source):
                place, revision = source["adapter"], source["adapter_revision"]
            elif Path(place).is_dir() and not any(any(Path(place).glob(name)) for name in TOKENIZER_FILES):
                raise InputError(
                    f"{place} has no tokenizer files. They are needed even for input_ids, to show the tokens. "
                    "Save the model's tokenizer there with tokenizer.save_pretrained."
                )
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, revision=revision, trust_remote_code=False
            )
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{ref.name} has no tokenizer that gives character offsets, which finding a span's token needs. "
            "Save a fast tokenizer (tokenizer.json) with the model."
        )
    return tokenizer


def load_generation_config(ref: ModelRef) -> Any:
    """None for the many models that have no such file."""
    if ref.loaded:
        return getattr(ref.loaded[0], "generation_config", None)
    with _loading(ref) as source, suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(source["model"], revision=source["revision"])


def end_tokens(settings: Any, config: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a response: those of the model's generation settings, its configuration and its tokenizer."""
    given = (getattr(part, "eos_token_id", None) for part in (settings, config.get_text_config(), tokenizer))
    return sorted(
        {token for ids in given if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}
    )


def load_model(ref: ModelRef, device: str | None, dtype: str, attention: str | None = None) -> Any:
    """A model with its output head, ready for inference."""
    if ref.loaded:
        return adapters.unwrap(ref.loaded[0])
    config, chosen = load_config(ref), choose_device(device)
    if attention == "sdpa" and caps_attention(config):
        raise InputError(
            f"{ref.name} caps its attention scores, which sdpa cannot do. Leave --attention out."
        )
    with _loading(ref) as source:
        may_spread = is_left_open(device) and len(cards()) > 1
        if may_spread and _gigabytes(config, dtype) > 0.8 * gpu_gigabytes(None):
            chosen = SPREAD
        model, report = _auto_class(config).from_pretrained(
            source["model"],
            revision=source["revision"],
            dtype=getattr(torch, dtype),
            **placement(chosen),
            trust_remote_code=False,
            output_loading_info=True,
            **({"attn_implementation": attention} if attention else {}),
        )
        _check_weights(ref, model, report["missing_keys"])
        if source["adapter"]:
            model = adapters.apply(model, source)
    # A trainer may have saved over the folder since it was hashed, and a worker's folder may be another.
    if recorded(ref.name, ref.source, ref.weights_id).weights_id != ref.weights_id:
        raise InputError(
            f"The weights of {ref.name} are not those that this run began with. Wait until nothing writes to "
            "the folder, give every machine the same files, and run the command again."
        )
    return model.eval()


def _auto_class(config: Any) -> Any:
    """A vision-language checkpoint may have no class for text alone. Given no image, only its text side runs."""
    is_wrapped = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def _check_weights(ref: ModelRef, model: Any, missing: Collection[str]) -> None:
    """Refuse random weights on the text side. A random output head is only noted: most work does not need it."""
    names = {module: f"{name}." for name, module in model.named_modules()}
    text_side = names[getattr(model.base_model, "language_model", model.base_model)]
    if lacking := sorted(key for key in missing if key.startswith(text_side)):
        raise InputError(
            f"{ref.name} lacks weights ({listing(lacking, 3)}), which would be random. Save it whole."
        )
    model.head_is_random = any(not key.startswith(names[model.base_model]) for key in missing)


def _gigabytes(config: Any, dtype: str) -> float:
    with torch.device("meta"):
        parameters = _auto_class(config).from_config(config).num_parameters()
    return float(parameters * getattr(torch, dtype).itemsize / 1e9)
