"""Models for the tests of `ingest baselines`, and P(True) by plain transformers."""

import json

import numpy as np
from tiny_models import plain_logprobs, save_model

QUESTION = "Is that correct? Answer yes or no."
QUIZ = [{"question": f"Where is {n**3}?", "answer": "Peru"} for n in range(6)]


def save_talker(folder, architecture="llama", **settings):
    """With many end tokens, so that responses differ in length."""
    model = save_model(folder, architecture, **settings)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(340, 400)]}))
    return model


def plain_p_true(model, tokenizer, ids):
    """From every token of the vocabulary that spells yes or no."""
    chances = np.exp(plain_logprobs(model, ids)[-1])
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    spellings = [
        {space + form for space in ("", " ") for form in (word, word.title(), word.upper())}
        for word in ("yes", "no")
    ]
    yes, no = (sum(chances[at] for at, text in enumerate(texts) if text in forms) for forms in spellings)
    return yes / (yes + no)
