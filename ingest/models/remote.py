"""A model behind an OpenAI-compatible server. Its key goes into requests' headers, and nowhere else."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from featurestore.errors import FeatureStoreError, InputError, NotFoundError, listing
from featurestore.utils.display import visible

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 5
_LONGEST_WAIT_SECONDS = 120  # past this the library does not try again
_OUTAGE = 8  # requests in a row that fail, each after its retries
_SHOWN_CHARACTERS = 300
_KEPT = "Verdicts so far are cached, and the same command goes on from them."


class RequestFailedError(Exception):
    """One request got no reply, although others may."""


class RejectedError(RequestFailedError):
    """The server does not take a request's settings or its text."""


class _Stopped(BaseException):
    """Ends a request's retries. The library would try again after any `Exception`."""


class Reply(NamedTuple):
    text: str
    is_refusal: bool
    is_cut_off: bool
    tokens: list[
        tuple[str, dict[str, float]]
    ]  # each with the log-probabilities of the likeliest, if it gives any
    n_tokens: int  # read and written


class ChatServer:
    """Any thread may call `complete`. The library retries, and while one request is told to wait, none is sent.

    Args:
        url: The base URL, such as http://localhost:8080/v1.
        model: Its name there. Default: the only one that the server lists.
    """

    def __init__(self, url: str, model: str | None) -> None:
        self.url, self._key = _base_url(url), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
        self._stopped, self._paused_until, self._n_failing = threading.Event(), 0.0, 0
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",  # the library insists on one, and many local servers need none
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [self._wait], "response": [self._pause]}
            ),
        )
        self.model = model or self._only_model()

    def stop(self) -> None:
        """Requests that are under way end, and none is tried again."""
        self._stopped.set()

    def _wait(self, _: Any) -> None:
        while not self._stopped.wait(max(0.0, self._paused_until - time.monotonic())):
            if time.monotonic() >= self._paused_until:
                return
        raise _Stopped

    def _pause(self, response: Any) -> None:
        with suppress(ValueError):  # no such header, or a date, for which the library holds back this request
            seconds = float(response.headers.get("retry-after", ""))
            if response.status_code in (429, 503) and seconds <= _LONGEST_WAIT_SECONDS:
                self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _only_model(self) -> str:
        names = []
        with suppress(RequestFailedError, NotFoundError), self._errors():
            names = [self._redacted(model.id) for model in self._client.models.list().data]
        if len(names) != 1:
            raise InputError(
                f"Name the server's model with --judge-model. It lists: {listing(map(visible, names))}."
            )
        return names[0]

    def complete(self, messages: Any, settings: dict[str, Any]) -> Reply | None:
        """Return the reply, or None if the server's content filter stops the request.

        Raises:
            RequestFailedError: If the fault may be this request's alone.
            FeatureStoreError: If no other request would get a reply either.
        """
        with self._errors():
            try:
                completion = self._client.chat.completions.create(
                    model=self.model, messages=messages, **settings
                )
            except openai.BadRequestError as error:
                if error.code in ("content_filter", "content_policy_violation", "invalid_prompt"):
                    return None
                raise
            choice, self._n_failing = completion.choices[0], 0
            text = self._redacted(choice.message.content or "")
            tokens = [
                (token.token, {item.token: float(item.logprob) for item in token.top_logprobs or ()})
                for token in getattr(choice.logprobs, "content", None) or ()
            ]
            # Where a server does not count, a token is about four characters.
            n_tokens = (
                getattr(completion.usage, "total_tokens", None) or (len(str(messages)) + len(text)) // 4
            )
            is_refusal = bool(choice.message.refusal) or choice.finish_reason == "content_filter"
            return Reply(text, is_refusal, choice.finish_reason == "length", tokens, n_tokens)

    def _redacted(self, text: str) -> str:
        """A stand-in key such as "no" or "EMPTY" is no secret, and may be a word of the reply."""
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """None is chained to the library's, whose text is the server's and may quote the key."""
        try:
            yield
        except openai.AuthenticationError:  # its text often has a part of the key
            fault = (
                f"does not accept the key in {KEY_VARIABLE}. Correct it"
                if self._key
                else f"needs a key. Set {KEY_VARIABLE}"
            )
            raise InputError(f"{self.url} {fault}.") from None
        except openai.APIStatusError as error:
            status = error.status_code
            said = f"HTTP {status}, {visible(self._redacted(str(error.body))[:_SHOWN_CHARACTERS])}."
            if status in (400, 403, 413, 422, 501):
                raise RejectedError(said) from None
            if status in (404, 405):
                raise NotFoundError(
                    f"{self.url} answers {said} Check the address, which often ends in /v1, and --judge-model."
                ) from None
            if status < 500:
                remedy = "Check the account's quota, or wait and lower --concurrency."
                raise FeatureStoreError(f"{self.url} answers {said} {remedy} {_KEPT}") from None
            raise self._failure(said) from None
        except openai.APIConnectionError as error:
            raise FeatureStoreError(
                f"{self.url} does not answer ({type(error.__cause__ or error).__name__}). Check the address, and that "
                f"the server is running. {_KEPT}"
            ) from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            raise self._failure("its reply is not a chat completion.") from None

    def _failure(self, said: str) -> Exception:
        self._n_failing += 1
        if self._n_failing < _OUTAGE:
            return RequestFailedError(said)
        return FeatureStoreError(f"{self.url} keeps failing: {said} {_KEPT}")


def _base_url(url: str) -> str:
    """The address is stored and printed, so one that could hold a key is refused, and not repeated."""
    with suppress(ValueError):
        parts = urlsplit(url := url.strip())
        is_plain = url.isprintable() and not ("@" in parts.netloc or parts.query or parts.fragment)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return url.rstrip("/").removesuffix("/chat/completions")
    raise InputError(
        "--judge is not a base URL such as http://localhost:8080/v1, with no user, password or query. "
        f"A key goes in {KEY_VARIABLE}."
    )
