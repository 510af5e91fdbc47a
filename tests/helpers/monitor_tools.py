"""Monitors of a tiny model, with random probes that claim any training."""

from functools import cache

import torch
from chain_formulas import random_probe
from tiny_models import make_model, make_tokenizer

import ingest
from ingest.models import in_memory

LAYER = 2
CHAT = [
    {"role": "system", "content": "Solve step by step."},
    {"role": "user", "content": "Is Lodz in Peru? 😀"},
    {"role": "assistant", "content": "It is not."},
    {"role": "user", "content": "Capital of France?"},
]
ALL_ROLES = ["system", "user", "assistant"]


@cache
def _parts(architecture):
    model, like = make_model(architecture), random_probe("rows", 32)
    return model, like, in_memory.identify(model, make_tokenizer(), None, []).weights_id


def monitor_of(probe="attention", architecture="llama", tokenizer=None, fields=None, **prompt):
    """`prompt` is how the probe's data was read: by default, every token of every turn of chats."""
    model, like, weights_id = _parts(architecture)
    is_chat = prompt.get("kind", "chats") == "chats"
    usual = {"kind": "chats", "read": "every", "chat": is_chat, "roles": ALL_ROLES if is_chat else None}
    own = {
        "weights_id": weights_id,
        "layer": LAYER,
        "site": "residual",
        "prompt": {"template": None, "chat_args": None, "preamble": None, **usual, **prompt},
        "training": {**like.training, "has_line_breaks": True, "token_kinds": {}, "n_held_out": 100},
        "metrics": {"auc": {"value": 0.9, "ci_low": 0.8}},
        "threshold": 0.0,
        "live_threshold": 1e9,
        "warnings": [],
        "warning_codes": [],
    }
    saved = random_probe(probe, 32, like=like, **own | (fields or {}))
    return ingest.Monitor(saved, model=model, tokenizer=tokenizer or make_tokenizer())


def dictate(monitor, inputs, replies, **settings):
    """`model.generate`, made to write these texts, one for each row, and then the end token."""
    tokenizer, start = monitor.tokenizer, inputs["input_ids"].shape[1]
    wanted = [[*tokenizer(reply, add_special_tokens=False).input_ids, 1] for reply in replies]

    def allowed(row, ids):
        return [wanted[row][min(len(ids) - start, len(wanted[row]) - 1)]]

    settings = {"max_new_tokens": max(map(len, wanted)), "pad_token_id": 1, **settings}
    return monitor.model.generate(**inputs, prefix_allowed_tokens_fn=allowed, **settings)


def batch(rows, pad=1):
    width = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(row)) + list(row) for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
    }


def chat_ids(tokenizer, messages):
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=not text.startswith(tokenizer.bos_token)).input_ids


def passages(chain, scored):
    return [
        chain["prompt"][p["char_start"] : p["char_end"]] for p in chain["passages"] if p["scored"] == scored
    ]
