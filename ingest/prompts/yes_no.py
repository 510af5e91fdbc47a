"""Putting a question to a model, and reading its yes or no from the next token."""

from typing import Any

from featurestore.errors import InputError
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import PromptSettings
from ingest.prompts.tokens import decode


def answer_tokens(tokenizer: Any) -> list[list[int]]:
    """The tokens with which the usual spellings of yes begin, and those of no."""
    yes, no = _first_tokens(tokenizer, "yes"), _first_tokens(tokenizer, "no")
    if yes <= no or no <= yes:
        raise InputError(
            "This tokenizer begins yes and no with the same tokens, so the answer cannot be read."
        )
    return [sorted(yes - no), sorted(no - yes)]


def _first_tokens(tokenizer: Any, word: str) -> set[int]:
    spellings = [space + form for space in ("", " ") for form in (word, word.title(), word.upper())]
    firsts = {tokenizer(text, add_special_tokens=False)["input_ids"][0] for text in spellings}
    whole = {token for token in firsts if decode(tokenizer, token).strip().lower() == word}
    return whole or {token for token in firsts if decode(tokenizer, token).strip()}


def answer_logprobs(logits: Any, answers: list[list[int]]) -> list[Any]:
    """Of yes and of no, given `answer_tokens` and the logits of the next token."""
    logprobs = logits.cpu().double().log_softmax(-1)
    return [logprobs[tokens].logsumexp(0) for tokens in answers]


def around_turns(tokenizer: Any, settings: PromptSettings, n_turns: int) -> list[str] | None:
    """What the chat template writes before each turn, the user's first. None if it has no such chat.

    The last piece leads to the very first word of a finished reply, past any empty reasoning.
    """
    *pieces, _ = ChatTemplate(tokenizer, settings).around(
        [("user", "assistant")[turn % 2] for turn in range(n_turns)],
        add_generation_prompt=False,
        continue_final_message=False,
        enable_thinking=False,
    )
    # Most tokenizers join a space to the word that follows it.
    return [*pieces[:-1], pieces[-1].rstrip(" ")] if len(pieces) == n_turns else None
