"""A tiny random-weight entailment model, and the plain pass that is its oracle."""

from pathlib import Path

from tiny_models import BOS, EOS, make_tokenizer

CLASSES = ("contradiction", "neutral", "entailment")


def save_entailment_model(folder, classes=CLASSES, *, seed=0, context=256):
    """Write a one-layer BART classifier and its tokenizer to `folder`. Returns the folder as text."""
    import torch
    from tokenizers import processors
    from transformers import BartConfig, BartForSequenceClassification

    tokenizer = make_tokenizer(chat_template=None)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing((EOS, 1), (BOS, 0))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = BartConfig(
        vocab_size=400,
        d_model=16,
        max_position_embeddings=context,
        init_std=0.5,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=tokenizer.pad_token_id,
        id2label=dict(enumerate(classes)),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        BartForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).resolve())


def plain_entailment(folder, pairs):
    """For each pair, taken alone, the probability of each class by its name."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer, names = AutoTokenizer.from_pretrained(folder), model.config.id2label
    with torch.no_grad():
        logits = [model(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in pairs]
    return [{names[at]: share for at, share in enumerate(row.softmax(0).tolist())} for row in logits]
