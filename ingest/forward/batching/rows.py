"""A text that is being written, and what a way of batching such texts has to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ingest.models.anatomy import Anatomy

T = TypeVar("T")


class Rewind(NamedTuple):
    """Yielded by a writer to go on from an earlier token, with the cache of what is kept."""

    n_kept: int  # tokens, counted from the start of the prompt
    tokens: Sequence[int]


# Yields the tokens that the model is to take next, first the prompt, and is sent the float32 logits after them.
Writer = Generator[Sequence[int] | Rewind, Any, T]


class Hook(NamedTuple):
    """Reads or changes one row's states at a layer, before its writer is sent the logits.

    `listener` is given the position of the first token and a copy of the (tokens, width) states, and may return states
    to use in their place. A long prompt comes in parts, and a row that had to give up its cache is heard again from 0.
    """

    layer: int
    site: str
    listener: Callable[[int, Any], Any]


@dataclass(eq=False)
class Row:
    writer: Writer[Any]
    ids: list[int]
    hooks: Sequence[Hook] = ()
    n_cached: int = 0
    future: Future[Any] = field(default_factory=Future)


class Span(NamedTuple):
    """The tokens of one row in a pass."""

    row: Row
    position: int  # of the first, in the row
    places: slice  # in the flattened input


@dataclass
class Limits:
    cache_bytes: int
    rows: int
    prompt_tokens: int  # in one pass


class Batcher(ABC):
    def __init__(self, anatomy: Anatomy, limits: Limits) -> None:
        self.anatomy, self.limits = anatomy, limits
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []  # oldest first

    @abstractmethod
    def step(self) -> list[tuple[Row, Any]]:
        """Make one pass. Returns the rows whose tokens are now all cached, each with its next logits."""

    @abstractmethod
    def forget(self) -> None:
        """Free the cache."""

    @abstractmethod
    def rewound(self, row: Row, n_kept: int) -> None:
        """The cache of a running row holds only for this many of its tokens."""

    def restart(self) -> None:
        """The running rows wait again. They keep their tokens, so their writers notice nothing."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self.forget()

    @contextmanager
    def hooked(self, spans: Sequence[Span]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, site in {(hook.layer, hook.site) for span in spans for hook in span.row.hooks}:
                stack.enter_context(self.anatomy.listening([layer], site, partial(_call_hooks, spans, site)))
            yield


def _call_hooks(spans: Sequence[Span], site: str, layer: int, states: Any) -> Any:
    flat = states.reshape(-1, states.shape[-1]).clone()
    for row, position, places in spans:
        for hook in row.hooks:
            if (hook.layer, hook.site) == (layer, site):
                changed = hook.listener(position, flat[places].clone())
                if changed is not None:
                    flat[places] = changed
    return flat.view(states.shape)
