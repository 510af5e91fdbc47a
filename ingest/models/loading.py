"""Loading a model's configuration, tokenizer and weights, with any LoRA adapter."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers

from featurestore.errors import FeatureStoreError, InputError, listing
from ingest.models import devices
from ingest.models.identity import TOKENIZER_FILES, ModelRef, Source, places, recorded, source_of, unavailable
from ingest.models.shapes import Shape, caps_attention, shape_of

_EMBEDDINGS = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.(\w+\.)*weight$")
_HEAD = re.compile(r"\.(lm_head|embed_out)\.(\w+\.)*weight$")


@dataclass
class Model:
    """The model of one job. Each part is loaded when it is first needed."""

    ref: ModelRef
    dtype: str
    device: str | None = None
    attention: str | None = None
    batch_tokens: int | None = None

    @cached_property
    def shape(self) -> Shape:
        """With an adapter's added tokens, if it has embeddings for them."""
        shape = shape_of(load_config(self.ref))
        with _loading(self.ref) as source:
            n_tokens = _saved_rows(source)[0] if source.get("adapter") else None
        return replace(shape, vocabulary=n_tokens or shape.vocabulary)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.ref)

    @cached_property
    def generation_config(self) -> Any:
        """None for the many models that have no such file."""
        if self.ref.loaded:
            return getattr(self.ref.loaded[0], "generation_config", None)
        with _loading(self.ref) as source, suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(source["model"], revision=source["revision"])

    @cached_property
    def end_tokens(self) -> list[int]:
        return end_tokens(self.generation_config, load_config(self.ref), self.tokenizer)

    @cached_property
    def weights(self) -> Any:
        return load_model(self.ref, self.device, self.dtype, self.attention)

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the parts for itself."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@contextmanager
def _loading(ref: ModelRef, what: str = "Model") -> Iterator[Source]:
    """The model's source. Meanwhile transformers is quiet, and its errors become one message."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if not hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        hub.utils.enable_progress_bars()  # those of downloads
    try:
        yield ref.source or {}
    except FeatureStoreError:
        raise
    except Exception as error:  # damaged files, unknown architectures and the network each raise their own
        if devices.is_out_of_memory(error):
            raise InputError(
                f"{ref.name} does not fit in memory. Try --dtype bfloat16, --device spread or a smaller model."
            ) from error
        raise unavailable(f"{what} {ref.name}", error) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_config(ref: ModelRef) -> Any:
    if ref.loaded:
        return ref.loaded[0].config
    with _loading(ref) as source:
        return transformers.AutoConfig.from_pretrained(
            source["model"], revision=source["revision"], trust_remote_code=False
        )


def load_tokenizer(ref: ModelRef) -> Any:
    """The one that was given, else the adapter's, else the model's."""
    tokenizer = ref.loaded and ref.loaded[1]
    if tokenizer is None:
        with _loading(ref, "The tokenizer of") as source:
            place, revision = _tokenizer_place(source or source_of(load_config(ref).name_or_path))
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, revision=revision, trust_remote_code=False
            )
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{ref.name} has no tokenizer that gives character offsets, which finding a span's token needs. "
            "Save a fast tokenizer (tokenizer.json) with the model."
        )
    return tokenizer


def _tokenizer_place(source: Source) -> tuple[str, str | None]:
    place, adapter, revision = source["model"], source["adapter"], source["adapter_revision"]
    if adapter and transformers.utils.cached_file(
        adapter, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
    ):
        return adapter, revision
    if Path(place).is_dir() and not any(any(Path(place).glob(name)) for name in TOKENIZER_FILES):
        raise InputError(
            f"{place} has no tokenizer files. They are needed even for input_ids, to show the tokens. "
            "Save the model's tokenizer there with tokenizer.save_pretrained."
        )
    return place, source["revision"]


def end_tokens(settings: Any, config: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a response: those of the model's generation settings, its configuration and its tokenizer."""
    given = (getattr(part, "eos_token_id", None) for part in (settings, config.get_text_config(), tokenizer))
    return sorted(
        {token for ids in given if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}
    )


def load_model(ref: ModelRef, device: str | None, dtype: str, attention: str | None = None) -> Any:
    """A model with its output head, ready for inference."""
    if ref.loaded:
        return unwrap(ref.loaded[0])
    config, chosen = load_config(ref), devices.choose_device(device)
    if attention == "sdpa" and caps_attention(config):
        raise InputError(
            f"{ref.name} caps its attention scores, which sdpa cannot do. Leave --attention out."
        )
    with _loading(ref) as source:
        may_spread = devices.is_left_open(device) and len(devices.cards()) > 1
        if may_spread and _gigabytes(config, dtype) > 0.8 * devices.gpu_gigabytes(None):
            chosen = devices.SPREAD
        settings = {"attn_implementation": attention} if attention else {}
        model = _pretrained(_auto_class(config), ref, dtype, chosen, **settings)
        if source["adapter"]:
            model = _with_adapter(model, source)
    # A trainer may have saved over the folder since it was hashed, and a worker's folder may be another.
    if recorded(ref.name, ref.source, ref.weights_id).weights_id != ref.weights_id:
        raise InputError(
            f"The weights of {ref.name} are not those that this run began with. Wait until nothing writes to "
            "the folder, give every machine the same files, and run the command again."
        )
    return model.eval()


def load_classifier(ref: ModelRef, device: str | None) -> Any:
    """A sequence classifier in float32, ready for inference."""
    with _loading(ref):
        model = _pretrained(
            transformers.AutoModelForSequenceClassification, ref, "float32", devices.choose_device(device)
        )
    if model.head_is_random:
        raise InputError(
            f"{ref.name} lacks the weights of its classifier, which would be random. Save it whole."
        )
    return model.eval()


def _auto_class(config: Any) -> Any:
    """A vision-language checkpoint may have no class for text alone. Given no image, only its text side runs."""
    if shape_of(config).is_encoder:
        return transformers.AutoModel
    is_wrapped = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def _pretrained(kind: Any, ref: ModelRef, dtype: str, device: str, **settings: Any) -> Any:
    """Random weights on the text side are refused. A random head is only noted: most work does not need it."""
    place, revision = places(ref.source or {})[0]
    model, report = kind.from_pretrained(
        place,
        revision=revision,
        dtype=getattr(torch, dtype),
        **devices.placement(device),
        trust_remote_code=False,
        output_loading_info=True,
        **settings,
    )
    names = {module: f"{name}.".lstrip(".") for name, module in model.named_modules()}
    # No state depends on an encoder's pooler.
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    text_side = names[getattr(model.base_model, "language_model", model.base_model)]
    if lacking := sorted(key for key in missing if key.startswith(text_side)):
        raise InputError(
            f"{ref.name} lacks weights ({listing(lacking, 3)}), which would be random. Save it whole."
        )
    model.head_is_random = any(not key.startswith(names[model.base_model]) for key in missing)
    return model


def _gigabytes(config: Any, dtype: str) -> float:
    with torch.device("meta"):
        parameters = _auto_class(config).from_config(config).num_parameters()
    return float(parameters * getattr(torch, dtype).itemsize / 1e9)


def _saved_rows(source: Source) -> tuple[int | None, int | None]:
    """How many tokens the adapter's own embeddings and output head have, where it holds them."""
    import peft

    weights = peft.load_peft_weights(source["adapter"], device="cpu", revision=source["adapter_revision"])
    embeddings, head = (
        next((len(w) for key, w in weights.items() if part.search(key) and "lora_" not in key), None)
        for part in (_EMBEDDINGS, _HEAD)
    )
    return embeddings, head


def _with_adapter(model: Any, source: Source) -> Any:
    """The model with the adapter, unmerged: in bfloat16, merging would round much of a small update away."""
    import peft

    embeddings, head = _saved_rows(source)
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
