"""What `POST /v1/chat/completions` takes: OpenAI's parameters, and vLLM's for sampling."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from featurestore.options import Options

# Parameters that are not supported, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "function_call": ("none",),
    "functions": ([],),
    "logprobs": (False,),
    "metadata": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class StreamOptions(Options):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatRequest(Options):
    model_config = ConfigDict(defer_build=False)

    model: str = Field(description="An id from /v1/models.")
    messages: list[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello."}]])
    max_tokens: int | None = Field(None, ge=1, description="Default: until the model's context is full.")
    max_completion_tokens: int | None = Field(None, ge=1, description="The same.")
    stop: Annotated[list[_Stop], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = (
        Field([], max_length=16)
    )
    n: int = Field(1, ge=1, le=16)
    seed: int | None = Field(None, description="Of the first choice. Each later one has the next.")
    temperature: float | None = Field(None, ge=0, le=2, description="Default: the model's own, else 1.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    chat_template_kwargs: dict[Annotated[str, Field(pattern="^enable_thinking$")], bool] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = Field(None, description="As in OpenAI's API, it does not change the reply.")

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value for name, value in body.items() if value not in (None, *_UNSUPPORTED.get(name, ()))
        }

    @field_validator("messages")
    @classmethod
    def _are_text(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for message in messages:
            content = message.get("content")
            if message.get("role") not in _ROLES or (content is None and not message.get("tool_calls")):
                raise ValueError(f"each needs content, and one of the roles {', '.join(_ROLES)}")
            parts = content if isinstance(content, list) else []
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
                raise ValueError("each part of a content must have the type text")
        if messages[-1]["role"] == "assistant":
            raise ValueError("the last is the assistant's, so there is nothing to respond to")
        return messages

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one of them")
        return self

    def reply_options(self, index: int) -> dict[str, Any]:
        """Of one choice."""
        sampling = self.model_dump(include=_SAMPLING, exclude_none=True)

        return {
            "sampling": sampling,
            "max_tokens": self.max_tokens or self.max_completion_tokens,
            "seed": secrets.randbits(63) if self.seed is None else (self.seed + index) % 2**63,
            **self.model_dump(include={"stop", "frequency_penalty", "presence_penalty", "logit_bias"}),
        }
