"""The one loop that writes tokens. What is written, and when it ends, is up to each row's writer."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from featurestore.errors import InputError
from featurestore.utils.progress import show_detail
from ingest.forward import attention, self_check
from ingest.forward.batching.continuous import Continuous
from ingest.forward.batching.lockstep import Lockstep
from ingest.forward.batching.rows import Batcher, Hook, Limits, Output, Rewind, Row, T, Tap, Writer
from ingest.models.anatomy import Anatomy, evaluating, require_head
from ingest.models.devices import cache_budget, is_out_of_memory
from ingest.models.shapes import rescaled_past, why_not_packed

__all__ = ["Decoder", "Hook", "Rewind", "Tap", "Writer"]


# Not cuDNN's, which plans anew for each shape, and is reported to corrupt decoding on Hopper (pytorch#193893).
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder:
    """One thread calls `step`, and any may `add` a row or cancel one. `run` does both, for rows known at once.

    Nothing stays on the model between steps, so it may be used for other work meanwhile.

    Args:
        batch_tokens: The most prompt tokens in one pass, and the most rows.
        cache_bytes: The most memory for keys and values. By default a share of what the device has free.
    """

    def __init__(
        self, model: Any, batch_tokens: int | None, say: Callable[[str], None], cache_bytes: int | None = None
    ) -> None:
        require_head(model)
        self.model, self.say, self._anatomy = model, say, Anatomy(model)
        most_rows, usual_tokens = (128, 768) if self._anatomy.device.type == "cpu" else (512, 4096)
        tokens = batch_tokens or usual_tokens
        self.limits = Limits(cache_bytes or cache_budget(model), min(most_rows, tokens), tokens)
        self._continuous = Continuous(self._anatomy, self.limits)
        self._batchers = (self._continuous, Lockstep(self._anatomy, self.limits))
        self._usual_limits = self.limits.rows, self.limits.prompt_tokens
        self._added: deque[Row] = deque()
        self._ended: deque[Future[Any]] = deque()

    def add(self, writer: Writer[T], hooks: Sequence[Hook] = (), tap: Tap | None = None) -> Future[T]:
        """Queue a row. Its future gets what its writer returns, or its fault. Cancelling it frees the row's place."""
        row = Row(writer, list(next(writer)), hooks, tap)  # type: ignore[arg-type]
        row.future.add_done_callback(self._ended.append)
        self._added.append(row)
        return row.future

    @property
    def n_rows(self) -> int:
        """How many are running or waiting."""
        return len(self._added) + sum(len(each.running) + len(each.waiting) for each in self._batchers)

    def run(self, writers: Sequence[Writer[T]], taps: Sequence[Tap | None] = ()) -> Iterator[tuple[int, T]]:
        """Each writer's place and what it returns, as they finish. Those with a common prefix are run together."""
        places = {
            self.add(writer, tap=tap): at for at, (writer, tap) in enumerate(zip_longest(writers, taps))
        }
        self._added = deque(sorted(self._added, key=lambda row: row.ids))
        try:
            while places:
                yield from [(places.pop(done), done.result()) for done in self.step() if done in places]
                show_detail(f"{sum(batcher.n_tokens for batcher in self._batchers):,} tokens with prompts")
        finally:
            for future in places:
                future.cancel()
            self._drop_ended()

    def step(self) -> list[Future[Any]]:
        """Make one pass, and send the writers their logits. Returns the futures of the rows that ended."""
        with evaluating(self.model), sdpa_kernel(_KERNELS):
            while self._added:
                row = self._added.popleft()
                if not row.future.done():
                    self._batcher_of(row).waiting.append(row)
            ended = self._drop_ended()
            for batcher in self._batchers:
                for output in self._pass(batcher):
                    if not output.row.future.done():
                        self._send(batcher, *output)
            return ended + self._drop_ended()

    def _drop_ended(self) -> list[Future[Any]]:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        may_be_waiting = any(future.cancelled() or future.exception() for future in ended)
        for batcher in self._batchers:
            batcher.running = [row for row in batcher.running if not row.future.done()]
            if may_be_waiting:
                batcher.waiting = deque(row for row in batcher.waiting if not row.future.done())
            if not (batcher.running or batcher.waiting):
                batcher.forget()
        return ended

    def _pass(self, batcher: Batcher) -> Iterable[Output]:
        try:
            return batcher.step() if batcher.running or batcher.waiting else []
        except BaseException as error:
            rows = batcher.running
            batcher.restart()  # the cache may be half written
            if not is_out_of_memory(error):
                raise
        if len(rows) <= 1 and self.limits.prompt_tokens == 1:
            row = batcher.waiting[0]
            row.end(
                InputError(
                    f"The device runs out of memory on a single prompt of {len(row.ids)} tokens. Try --dtype "
                    "bfloat16, --device spread or a lower --max-new-tokens. Finished responses are kept."
                )
            )
            self.limits.rows, self.limits.prompt_tokens = self._usual_limits
            return []
        self.limits.rows = max(1, len(rows) // 2)
        self.limits.prompt_tokens = max(1, self.limits.prompt_tokens // 4)
        self.say(f"Out of memory. Going on with {self.limits.rows} responses at a time, in smaller passes.")
        return []

    def _send(self, batcher: Batcher, row: Row, logits: Any, states: Any) -> None:
        try:
            if row.tap and states is not None:
                row.tap.listener(len(row.ids) - 1, states)
            tokens = row.writer.send(logits)
        except Exception as outcome:
            row.end(outcome)
            return
        n_kept, tokens = tokens if isinstance(tokens, Rewind) else (len(row.ids), tokens)
        row.ids[n_kept:] = tokens
        batcher.rewound(row, min(n_kept, len(row.ids) - 1))
        if batcher is self._continuous and self._batcher_of(row) is not batcher:
            batcher.running.remove(row)
            self._batcher_of(row).waiting.append(row)

    def _batcher_of(self, row: Row) -> Batcher:
        return self._batchers[len(row.ids) > self._longest_continuous]

    @cached_property
    def _longest_continuous(self) -> float:
        if self._is_continuous_right():
            return rescaled_past(self._anatomy.config) or math.inf
        self.say("This model cannot be batched continuously, so its responses are written in lockstep.")
        return 0

    def _is_continuous_right(self) -> bool:
        """Whether nothing rules it out, and two short rows get the states of a plain pass through it."""
        if not attention.can_tile(self._anatomy) or why_not_packed(self._anatomy.config, math.inf):
            return False
        anatomy, heard = self._anatomy, list[Any]()
        ids = torch.linspace(0.1, 0.9, 8).mul(anatomy.config.vocab_size).long().tolist()
        trial = Continuous(anatomy, Limits(2**40, 8, 64))
        hook = Hook(anatomy.last_layer, "residual", lambda _, states: heard.append(states))
        no_writer: Any = None
        rows = [Row(no_writer, ids[::-1]), Row(no_writer, ids[:4], [hook])]
        trial.waiting.extend(rows)
        try:
            for token in ids[4:]:
                for row in rows:
                    row.ids.append(token)
                trial.step()
        except Exception as error:  # each architecture refuses in its own way
            if is_out_of_memory(error):
                raise
            return False
        plain = anatomy.body(input_ids=torch.tensor([ids], device=self._anatomy.device), use_cache=False)[0]
        self._continuous.token_bytes = trial.token_bytes
        # Rounding can move a token of nonsense far, whereas a fault moves all of the prompt, or all steps.
        errors = self_check.errors(torch.cat(heard)[:, None], plain[0, :, None])
        return bool(errors.sort().values[-3] <= self_check.tolerance(self.model))
