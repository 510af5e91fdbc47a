"""A chat's messages, as chat templates take them."""

from __future__ import annotations

from typing import Any

from ingest.readers.cells import RowError, as_list, brief, keyword

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


def as_messages(value: Any, what: str) -> list[dict[str, Any]]:
    messages = [_message(item, f"message {index}") for index, item in enumerate(as_list(value, what))]
    if not any(message["content"].strip() for message in messages):
        raise RowError(f"{what} has no message with any text")
    return messages


def render(messages: list[dict[str, Any]]) -> str:
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def _message(item: Any, what: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise RowError(f"{what} is {brief(item)}, not an object with a role and content")
    # Arrow gives every message every key, and a template may act on a key merely being there.
    rest = {key: value for key, value in item.items() if value is not None}
    sharegpt = "role" not in rest
    role = rest.pop("from" if sharegpt else "role", None)
    if not isinstance(role, str) or not role.strip():
        raise RowError(f"{what} has no role")
    role = keyword(role)
    content = rest.pop("content" if "content" in rest else "value", "" if "tool_calls" in rest else None)
    if content is None:
        raise RowError(f"{what} has no content")
    if isinstance(content, list):
        content = "".join(_part(part, what) for part in content)
    if not isinstance(content, str):
        raise RowError(f"the content of {what} is {brief(content)}, which is not text")
    return {"role": _SHAREGPT_ROLES.get(role, role) if sharegpt else role, "content": content, **rest}


def _part(part: Any, what: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise RowError(f"{what} has a part that is not text: {brief(part)}")
    return text
