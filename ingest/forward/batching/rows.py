"""A text that is being written, and what a way of batching such texts has to do."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

from ingest.models.anatomy import Anatomy
from ingest.models.devices import is_out_of_memory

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
    With `only_reads` the states are float32 on the CPU, and a part of one copy that all such listeners share.
    """

    layer: int
    site: str
    listener: Callable[[int, Any], Any]
    only_reads: bool = False


class Tap(NamedTuple):
    """Reads many layers at a row's last token, before its writer is sent the logits.

    `listener` is given that token's position and its (layers, width) states, which it must copy to keep. It is not
    called if a layer does not have one vector of the model's width for each token. Unlike a hook, a tap lets its row
    share a prefix and guess ahead.
    """

    layers: tuple[int, ...]  # rising
    site: str
    listener: Callable[[int, Any], None]


@dataclass(eq=False)
class Row:
    writer: Writer[Any]
    ids: list[int]
    hooks: Sequence[Hook] = ()
    tap: Tap | None = None
    n_cached: int = 0
    future: Future[Any] = field(default_factory=Future)

    def end(self, outcome: Exception) -> None:
        """With its writer's `StopIteration`, or with a fault, which is this row's alone."""
        if not self.future.done() and self.future.set_running_or_notify_cancel():
            if isinstance(outcome, StopIteration):
                self.future.set_result(outcome.value)
            else:
                self.future.set_exception(outcome)


class Span(NamedTuple):
    """The tokens of one row in a pass."""

    row: Row
    position: int  # of the first, in the row
    places: slice  # in the flattened input
    n_guessed: int = 0  # of its tokens, at the end

    @property
    def outputs(self) -> range:
        """The places of the row's own last token and of the guesses."""
        return range(self.places.stop - self.n_guessed - 1, self.places.stop)


class Output(NamedTuple):
    """What the model makes of a row's last token."""

    row: Row
    logits: Any
    states: Any  # for its tap, or None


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
        self.n_tokens = 0  # that the model has taken

    @abstractmethod
    def step(self) -> Iterable[Output]:
        """Make one pass, for the rows whose tokens are then all cached. Each is answered before the next is taken."""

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
    def hooked(self, spans: Sequence[Span]) -> Iterator[dict[tuple[Row, int], Any]]:
        """For a pass. Afterwards the dict has the states for each tap, by its row and the place of an output."""
        n_tokens, states = max(span.places.stop for span in spans), dict[tuple[Row, int], Any]()
        with ExitStack() as stack:
            for layer, site in {(hook.layer, hook.site) for span in spans for hook in span.row.hooks}:
                stack.enter_context(self.anatomy.listening([layer], site, partial(_call_hooks, spans, site)))
            for layers, site in {span.row.tap[:2] for span in spans if span.row.tap}:
                tapped = (span for span in spans if span.row.tap and span.row.tap[:2] == (layers, site))
                wanted = [(span.row, place) for span in tapped for place in span.outputs]
                stack.enter_context(self._tapped(layers, site, n_tokens, wanted, states))
            yield states
        self.n_tokens += n_tokens

    @contextmanager
    def _tapped(
        self,
        layers: Sequence[int],
        site: str,
        n_tokens: int,
        wanted: list[tuple[Row, int]],
        out: dict[Any, Any],
    ) -> Iterator[None]:
        places, heard = torch.tensor([place for _, place in wanted]), []

        def gather(_: int, states: Any) -> None:
            if states.numel() == n_tokens * self.anatomy.shape.width:
                heard.append(states.reshape(n_tokens, -1)[places].cpu())

        with self.anatomy.listening(layers, site, gather):
            yield
        if len(heard) == len(layers):
            out.update(zip(wanted, torch.stack(heard, dim=1), strict=True))


def _call_hooks(spans: Sequence[Span], site: str, layer: int, states: Any) -> Any:
    flat = states.reshape(-1, states.shape[-1])
    on_host, changes = cache(partial(flat.to, "cpu", torch.float32, copy=True)), cache(flat.clone)
    is_changed = False
    for row, position, places, _ in spans:
        for hook in row.hooks:
            if (hook.layer, hook.site) != (layer, site):
                continue
            try:
                if hook.only_reads:
                    hook.listener(position, on_host()[places])
                elif (changed := hook.listener(position, changes()[places].clone())) is not None:
                    changes()[places], is_changed = changed, True
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                row.end(error)
    return changes().view(states.shape) if is_changed else None
