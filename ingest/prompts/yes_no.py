"""Putting a question to a model, and reading its yes or no from the next token."""

import re
from typing import Any

from featurestore.errors import InputError
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import PromptSettings
from ingest.prompts.tokens import decode

_MARK = "5d1c7b"  # text that no template has of its own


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


def around_turns(tokenizer: Any, settings: PromptSettings, n_turns: int) -> list[str] | None:
    """What the chat template writes before each turn, the user's first. None if it has no such chat.

    The last piece leads to the very first word of a finished reply, past any empty reasoning.
    """
    roles = [("user", "assistant")[turn % 2] for turn in range(n_turns)]
    text = ChatTemplate(tokenizer, settings).attempt(
        {"messages": [{"role": role, "content": _MARK} for role in roles]},
        add_generation_prompt=False,
        continue_final_message=False,
        enable_thinking=False,
    )
    # Most tokenizers join a space to the word that follows it.
    pieces = re.sub(f" +({_MARK})(?!.*{_MARK})", r"\1", text, flags=re.DOTALL).split(_MARK)
    return pieces[:-1] if len(pieces) == n_turns + 1 else None
