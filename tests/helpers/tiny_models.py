"""Tiny random-weight models with a real tokenizer, and the plain forward pass that is their oracle.

`save_model(folder)` writes a three-layer Llama of width 32 that `ingest` loads like any other folder.
"""

from functools import cache
from pathlib import Path

import numpy as np

BOS, EOS = "<s>", "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_CORPUS = [
    "Solve step by step.\n12 + 7 = 19\n19 - 4 = 15\nAnswer: 15",
    "Finish the statement by writing only a period.\nCapital of France = Paris",
    "The city of Lodz is in Poland. It is not in Peru. Is this step right? Answer yes or no.",
]
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA4 = {
    "num_local_experts": 2,
    "intermediate_size_mlp": 48,
    "head_dim": 8,
    "attention_chunk_size": 8,
    "no_rope_layers": [1, 0, 1],
}
# For each name, transformers' model type and the settings that make it small.
ARCHITECTURES = {
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 8}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "sliding": ("mistral", {**_LLAMA, "sliding_window": 8}),
    "gemma2": ("gemma2", {**_LLAMA, "head_dim": 8, "sliding_window": 8, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", {**_LLAMA, "head_dim": 8, "sliding_window": 8}),
    "gpt_oss": ("gpt_oss", {**_LLAMA, **_EXPERTS, "head_dim": 8, "sliding_window": 8}),  # attention sinks
    "mixtral": ("mixtral", {**_LLAMA, **_EXPERTS}),
    "llama4": ("llama4_text", {**_LLAMA, **_LLAMA4}),
    "opt": ("opt", {"ffn_dim": 48}),
    "bloom": ("bloom", {}),  # ALiBi
    "mamba": ("mamba", {"state_size": 4}),  # recurrent
}


@cache
def _trained():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=[BOS, EOS, "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer.to_str()


def make_tokenizer(*, bos=True, eos=False, trim_offsets=False, nfc=False, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE with no pad token. `bos` and `eos` say which special tokens it adds to a text."""
    from tokenizers import Tokenizer, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer.from_str(_trained())
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    single = " ".join([BOS] * bos + ["$A"] + [EOS] * eos)
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=trim_offsets, add_prefix_space=False),
            processors.TemplateProcessing(single=single, special_tokens=[(BOS, 0), (EOS, 1)]),
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, chat_template=chat_template
    )


def make_model(architecture="llama", *, seed=0, decoder_layers=3, width=32, context=512, **settings):
    """A causal language model in eval mode. Its weights are large enough for context and position to matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, small = ARCHITECTURES[architecture]
    common = {
        "vocab_size": 400,
        "hidden_size": width,
        "num_hidden_layers": decoder_layers,
        "num_attention_heads": 4,
        "max_position_embeddings": context,
        "initializer_range": width**-0.5,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    config = AutoConfig.for_model(model_type, **{**common, **small, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, architecture="llama", *, tokenizer=None, **settings):
    """Write `make_model(architecture, **settings)` and a tokenizer to `folder`. Returns the folder as text."""
    make_model(architecture, **settings).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(Path(folder).resolve())


def save_lora(folder, base, *, seed=0):
    """Write a LoRA adapter that changes the states of the Llama-like model in the folder `base`."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(load(base)[0], config).save_pretrained(folder)
    return str(Path(folder).resolve())


def load(name, **settings):
    """A model, in float32 unless told otherwise, and its tokenizer, as plain transformers loads them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, **{"dtype": "float32", **settings})
    return model.eval(), AutoTokenizer.from_pretrained(name)


def plain_pass(model, ids):
    """(tokens, layers, width) states of one text, from `output_hidden_states=True`."""
    import torch

    with torch.no_grad():
        ids = torch.tensor([[int(token) for token in ids]], device=model.device)
        hidden = model(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
    return torch.stack(hidden, dim=2)[0].float().cpu().numpy()


def plain_states(store, dataset, model, tokenizer, **tokenizing):
    """What a stored dataset's array should be, from a plain pass over each of its prompts."""
    where = f"WHERE dataset = '{dataset}'"
    prompts = store.sql(f"SELECT chain_id, prompt FROM chains {where}").to_pylist()
    states = {
        c["chain_id"]: plain_pass(model, tokenizer(c["prompt"], **tokenizing).input_ids) for c in prompts
    }
    rows = store.sql(f"SELECT chain_id, token_start, token_index FROM examples {where} ORDER BY row")
    return np.stack(
        [states[r["chain_id"]][r["token_start"] : r["token_index"] + 1].mean(0) for r in rows.to_pylist()]
    )


def relative_error(found, expected):
    """The largest relative L2 error of any row at any layer."""
    assert found.shape == expected.shape
    return float((np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def plain_logprobs(model, ids):
    """(tokens, vocabulary) log-probabilities of what follows each token of one text."""
    import torch

    with torch.no_grad():
        ids = torch.tensor([[int(token) for token in ids]], device=model.device)
        return model(input_ids=ids, use_cache=False).logits[0].double().log_softmax(-1).cpu().numpy()


def plain_confidence(logprobs, ids, tokens):
    """The sum, mean, least and first of these tokens' log-probabilities, and their mean entropy."""
    own = [logprobs[at - 1, ids[at]] for at in tokens]
    entropies = [-(np.exp(logprobs[at - 1]) * logprobs[at - 1]).sum() for at in tokens]
    return [sum(own), np.mean(own), min(own), own[0], np.mean(entropies)] if own else [np.nan] * 5


_ENCODERS = {
    "distilbert": {"hidden_dim": 48},
    "albert": {"embedding_size": 16},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 1},
    "convbert": {"embedding_size": 32},  # its convolutions reach the padding
}


def save_encoder(folder, model_type="bert", *, context=128, seed=0):
    """Write a two-layer masked language model, whose tokenizer adds a token at either end. Returns the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForMaskedLM

    config = AutoConfig.for_model(
        model_type,
        vocab_size=400,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=48,
        max_position_embeddings=context,
        initializer_range=0.2,
        pad_token_id=2,
        bos_token_id=0,
        eos_token_id=1,
        **_ENCODERS.get(model_type, {}),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    make_tokenizer(eos=True, chat_template=None).save_pretrained(folder)
    return str(Path(folder).resolve())


def load_encoder(name):
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
