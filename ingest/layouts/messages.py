"""A chat's messages and tools, from the forms in which files hold them to the one that chat templates take."""

import json
import re
from typing import Any

from ingest.readers.cells import RowError, as_list, brief, is_empty, keyword, nested_or_text, parse_nested

Message = dict[str, Any]

# The keys under which files give a turn's reasoning, and under which templates look for it.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
REASONING_PARTS = "reasoning_parts"  # reasoning that the file had among the parts of the content
CALL_ROLES = ("function_call", "tool_call")  # of a turn whose whole content is a tool call
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES = {
    **_SHAREGPT_ROLES,
    "prompter": "user",
    "developer": "system",
    **dict.fromkeys(["model", "ai", "chatbot", *CALL_ROLES], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython", "environment"], "tool"),
    **dict.fromkeys(["tool_response", "tool_result", "tool_output"], "tool"),
}
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")  # of messages and columns
MEDIA = "has_media"  # marks a message that had an image, a sound or a file, which no model here is given
_CALL_KEYS = ("tool_call", "function_call", "functionCall")  # of a part
_RESULT_TYPES = ("tool_result", "tool_response", "tool_output")
THINK_TAG = re.compile(r"<(/?)think(?:ing)?>")


def usual_role(role: str) -> str:
    """`system`, `user`, `assistant` or `tool` for the names that public files give them; else the role itself."""
    return _ROLES.get(role, role)


def holds_messages(value: Any) -> bool:
    value = nested_or_text(value)
    item = value[0] if isinstance(value, list) and value else value
    return isinstance(item, dict) and ("role" in item or "from" in item)


def as_messages(value: Any, what: str) -> list[Message]:
    """Messages with a role as the file names it, text content, and any tool calls in OpenAI's form."""
    messages = [_message(item, f"message {index}") for index, item in enumerate(_one_or_more(value, what))]
    if all(is_empty(m.get(key)) for m in messages for key in ("content", "tool_calls", REASONING_PARTS)):
        raise RowError(f"{what} has no message with any text")
    return messages


def as_reply(value: Message) -> Message:
    """An assistant's turn, which may be empty, with only its text, its calls and, under one key, its reasoning."""
    is_refusal = not value.get("content") and value.get("refusal")
    message = _message(
        {**value, "content": value.get("refusal" if is_refusal else "content") or ""}, "the response"
    )
    reasoning = next(filter(None, map(message.get, (REASONING_PARTS, *REASONING_KEYS))), None)
    parts = {REASONING_PARTS: reasoning, "tool_calls": message.get("tool_calls")}
    return {"role": "assistant", "content": message["content"], **{k: v for k, v in parts.items() if v}}


def transcript(messages: list[Message]) -> str:
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def as_functions(value: Any, what: str) -> list[dict[str, Any]]:
    """Return one or several tools, or calls of them, in OpenAI's form."""
    return [_function(parse_nested(item), what) for item in _one_or_more(value, what)]


def reasoning_ranges(text: str) -> list[tuple[int, int]]:
    """The parts of a reply that lie in think tags, with the tags.

    The first may lack its opening tag, which some templates write themselves. A reply that opens with a tag and
    never closes it was cut off while it reasoned.
    """
    ranges: list[tuple[int, int]] = []
    start = None
    for tag in THINK_TAG.finditer(text):
        if not tag[1]:
            start = tag.start() if start is None else start
        elif start is not None or not ranges:
            ranges.append((start or 0, tag.end()))
            start = None
    return [(start, len(text))] if start is not None and not text[:start].strip() else ranges


def _one_or_more(value: Any, what: str) -> list[Any]:
    parsed = parse_nested(value)
    return [parsed] if isinstance(parsed, dict) else as_list(parsed, what)


def _function(item: Any, what: str) -> dict[str, Any]:
    """A tool or a call of one, with its name and the rest under `function`."""
    if isinstance(item, dict) and isinstance(item.get("function", ""), str):  # in Inspect's form, the name
        inner = {"name" if k == "function" else k: v for k, v in item.items() if k not in ("id", "type")}
        item = {"type": "function", **({"id": item["id"]} if "id" in item else {}), "function": inner}
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} has no name: {brief(item)}")
    # Gemini's and Anthropic's names for what the others call arguments and parameters.
    usual = {"args": "arguments", "input_schema": "parameters"}
    return {**item, "function": {usual.get(key, key): value for key, value in function.items()}}


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"{what} is {brief(item)}, not an object with a role and content")
    # Arrow gives every message every key, and a template may act on a key merely being there.
    rest = {key: value for key, value in item.items() if value is not None}
    if "role" not in rest and rest.get("type") in ("function_call", "function_call_output"):
        rest = _from_response_item(rest)
    if "content" not in rest and isinstance(rest.get("refusal"), str):
        rest["content"] = rest.pop("refusal")
    is_sharegpt = "role" not in rest
    role = rest.pop("from" if is_sharegpt else "role", None)
    if not isinstance(role, str) or not role.strip():
        raise RowError(f"{what} has no role")
    role = _SHAREGPT_ROLES.get(keyword(role), keyword(role)) if is_sharegpt else keyword(role)
    key = next((key for key in ("content", "value", "parts") if key in rest), None)
    if key is None and not rest.keys() & {"tool_calls", "function_call", *REASONING_KEYS}:
        raise RowError(f"{what} has no content")
    content = rest.pop(key) if key else ""
    calls = as_functions(
        rest.pop("tool_calls", None) or rest.pop("function_call", None) or [], f"a call of {what}"
    )
    message = {"role": role, "content": content, **rest, **({"tool_calls": calls} if calls else {})}
    if any(rest.get(key) for key in MEDIA_KEYS):
        message[MEDIA] = True
    try:
        if isinstance(content, list):
            _join_parts(message, what)
        elif not isinstance(content, str):
            raise RowError(f"the content of {what} is {brief(content)}, which is not text")
    except RowError:
        if usual_role(role) != "tool" and role not in CALL_ROLES:
            raise
        message["content"] = json.dumps(content, ensure_ascii=False)  # a call or its result, as data
    return message


def _from_response_item(item: dict[str, Any]) -> Message:
    """OpenAI's Responses API gives a call and its result as items without a role."""
    call_id = item.get("call_id", "")
    if item["type"] == "function_call_output":
        return {"role": "tool", "tool_call_id": call_id, "content": item.get("output", "")}
    call = {"id": call_id, "name": item.get("name"), "arguments": item.get("arguments", {})}
    return {"role": "assistant", "tool_calls": [call]}


def _join_parts(message: Message, what: str) -> None:
    """Sort a content's parts into text, reasoning and tool calls. A turn of tool results alone is a tool's."""
    parts, texts, reasoning = message["content"], [], []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    for part, kind in zip(parts, kinds, strict=True):
        if kind in ("tool_use", *CALL_ROLES) or (isinstance(part, dict) and any(map(part.get, _CALL_KEYS))):
            message.setdefault("tool_calls", []).extend(as_functions(_call_in(part), f"a call of {what}"))
        elif str(kind).removeprefix("input_") in (*MEDIA_KEYS, "file", "document"):
            message[MEDIA] = True
        elif kind in _RESULT_TYPES:
            content = next((part[key] for key in ("content", "value", "output", "text") if part.get(key)), "")
            result = _message({"role": "tool", "content": content}, what)
            texts.append(result["content"] if part is parts[-1] else result["content"] + "\n")
            if MEDIA in result:
                message[MEDIA] = True
        elif kind in ("thinking", "reasoning", "reasoning_text") or (
            isinstance(part, dict) and part.get("thought") is True
        ):
            reasoning.append(_text_of(part, ("thinking", "reasoning", "text", "value"), what))
        elif kind != "redacted_thinking":  # which holds nothing that a model can read
            has_text = kind in (None, "text", "input_text", "output_text")
            keys = ("text", "value", "content") if has_text else ("text", "refusal")
            texts.append(_text_of(part, keys, what))
    message["content"] = "".join(texts)
    if reasoning:
        message[REASONING_PARTS] = "\n".join(reasoning)
    if kinds and all(kind in _RESULT_TYPES for kind in kinds):
        message["role"] = "tool"


def _call_in(part: dict[str, Any]) -> Any:
    """A part has a call's name and arguments itself, or under a key, as an object or as JSON."""
    if part.get("function"):
        return part
    if part.get("name"):
        arguments = part.get("input") or part.get("arguments") or part.get("args") or {}
        return {"id": part.get("id") or "", "name": part["name"], "arguments": arguments}
    return next((part[key] for key in (*_CALL_KEYS, "value", "text", "content") if part.get(key)), part)


def _text_of(part: Any, keys: tuple[str, ...], what: str) -> str:
    values = [part.get(key) for key in keys] if isinstance(part, dict) else [part]
    text = next((value for value in values if isinstance(value, str)), None)
    if text is None:
        raise RowError(f"{what} has a part that is not text: {brief(part)}")
    return text
