"""Continuous batching: each pass takes the next token of every running row, and as much of new prompts as fits.

The model is given these as one flat sequence, and keeps no cache. Its attention function is called for the rows
of each page of our cache in turn, so soft caps, sinks and sliding windows apply as usual.

On a CPU, a row that repeats itself also gives a guess at its next tokens. For as long as its writer then chooses just
those, it is sent their logits with no further pass, so its keys and values are read once for many tokens.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ingest.forward import attention
from ingest.forward.batching.cache import Cache, Page
from ingest.forward.batching.rows import Batcher, Limits, Output, Row, Span
from ingest.forward.packing import shared_length
from ingest.models.anatomy import Anatomy
from ingest.models.shapes import rescaled_past

_PAGES = 32  # a page takes at most one part in this many of the budget
_LEAST_SLOTS = 8  # of a page, so that rows which arrive one by one share it
_IDLE_SCORES = 512  # queries × keys that cost about as much as one more call of attention
_FULL = 0.8  # of the budget. Past this no row is let in, so that those inside can grow
_WORTH_A_PASS = 8  # tokens: a row waits for a prefix of this length that another is about to compute


class Continuous(Batcher):
    def __init__(self, anatomy: Anatomy, limits: Limits) -> None:
        super().__init__(anatomy, limits)
        self.token_bytes = 1  # measured in each pass
        self.forget()

    def forget(self) -> None:
        self.cache = Cache()
        self._prompts: dict[Row, Any] = {}  # of the rows whose cache others may copy

    def step(self) -> Iterator[Output]:
        counts = self._schedule()
        for row in self._departed():
            self._release(row)
        if not counts:
            return iter(())
        guesses, device = self._guesses(counts), self.anatomy.device
        tiles = _Tiles({row: count + len(guesses[row]) for row, count in counts.items()}, self.cache)
        spans = [
            span._replace(n_guessed=len(guesses[span.row])) for tile in tiles.tiles for span in tile.spans
        ]
        ids = [token for row, at, *_ in spans for token in row.ids[at : at + counts[row]] + guesses[row]]
        positions = np.concatenate([tile.positions.ravel() for tile in tiles.tiles])
        places = [(span.row, place) for span in spans for place in span.outputs]
        with self.hooked(spans) as states, attention.replaced(self.anatomy.model, tiles.mask):
            logits = self.anatomy.model(
                input_ids=torch.tensor([ids], device=device),
                position_ids=torch.from_numpy(positions).to(device)[None],
                # Without a mask, transformers takes positions that start again for separate texts.
                attention_mask=torch.ones(1, len(ids), dtype=torch.bool, device=device),
                logits_to_keep=torch.tensor([place for _, place in places]),
                use_cache=False,
            ).logits[0]
        self.token_bytes = sum(tensor[0, :, 0].nbytes for tensor in tiles.tiles[0].page.tensors)
        outputs: dict[Row, list[Output]] = {row: [] for row in counts}
        for (row, place), row_logits in zip(places, logits.float(), strict=True):
            outputs[row].append(Output(row, row_logits, states.get((row, place))))
        for row, count in counts.items():
            row.n_cached += count
        ready = [row for row in counts if row.n_cached == len(row.ids)]
        return itertools.chain.from_iterable(_while_right(outputs[row], guesses[row]) for row in ready)

    def _guesses(self, counts: dict[Row, int]) -> defaultdict[Row, list[int]]:
        """For rows that are writing and have no hooks, within their room, the context and the size of a pass."""
        guesses = defaultdict[Row, list[int]](list)
        if self.anatomy.device.type != "cpu" or rescaled_past(self.anatomy.config):
            return guesses
        spare = min(self.limits.rows, self.limits.prompt_tokens - sum(counts.values()))
        for row, count in counts.items():
            is_writing = len(row.ids) > len(self._prompts.get(row, row.ids))
            if spare > 0 and is_writing and count == len(row.ids) - row.n_cached == 1:
                room = self.cache.page_of[row].room
                n_free = min(room, self.anatomy.shape.context or room) - len(row.ids)
                guesses[row] = guess(row.ids)[: max(0, min(spare, n_free))]
                spare -= len(guesses[row])
        return guesses

    def _schedule(self) -> dict[Row, int]:
        """How many tokens each row gives to the next pass."""
        counts: dict[Row, int] = {}
        index, spare = 0, self.limits.prompt_tokens
        while index < len(self.running) or (spare and self._admit()):
            row = self.running[index]
            if not self._reserve(row, 1.0):
                self._evict()
                continue
            index += 1
            if not row.n_cached and not (spare and self._take_prefix(row)):
                continue
            if len(row.ids) - row.n_cached == 1:
                counts[row] = 1
            elif spare:
                counts[row] = min(len(row.ids) - row.n_cached, spare)
                spare -= counts[row]
            if row not in self._prompts and not row.hooks:
                self._prompts[row] = np.array(row.ids)
        return counts

    def _reserve(self, row: Row, share: float) -> bool:
        """A row that is alone always gets its room."""
        budget = self.limits.cache_bytes // self.token_bytes
        is_alone = all(other is row for other in self.cache.page_of)
        n_rows = min(max(len(self.running) + len(self.waiting), _LEAST_SLOTS), self.limits.rows // 4)
        return self.cache.reserve(row, math.inf if is_alone else share * budget, budget // _PAGES, n_rows)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.rows:
            return False
        row = self.waiting[0]
        row.n_cached = 0
        if not self._reserve(row, _FULL):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _departed(self) -> list[Row]:
        """They are kept until the next pass is planned, since those that replace them may share their prefix."""
        running = set(self.running)
        return [row for row in self.cache.page_of if row not in running]

    def _evict(self) -> None:
        """The newest row gives way, and is computed again when there is room."""
        if not self._departed():
            self.waiting.appendleft(self.running.pop())
        self._release(self._departed()[0])

    def _release(self, row: Row) -> None:
        self.cache.release(row)
        self._prompts.pop(row, None)

    def _take_prefix(self, row: Row) -> bool:
        """Copy the longest prefix that is cached. False if the row had better wait for a longer one."""
        ids = np.array([] if row.hooks else row.ids[:-1])
        shared = {other: shared_length(ids, prompt) for other, prompt in self._prompts.items()}
        cached = {other: min(length, other.n_cached) for other, length in shared.items()}
        longest = max(cached.values(), default=0)
        if max(shared.values(), default=0) >= longest + _WORTH_A_PASS:
            return False
        if longest:
            self.cache.share(max(cached, key=cached.__getitem__), row, longest)
        return True

    def rewound(self, row: Row, n_kept: int) -> None:
        row.n_cached = min(row.n_cached, n_kept)
        if row in self._prompts:
            self._prompts[row] = self._prompts[row][:n_kept]


def _while_right(outputs: list[Output], guessed: list[int]) -> Iterator[Output]:
    """A row's output, and that after each guess for as long as its writer adds that token and no more."""
    row = outputs[0].row
    first = row.n_cached
    yield outputs[0]
    for position, (token, output) in enumerate(zip(guessed, outputs[1:], strict=True), first):
        if row.n_cached != position or row.ids[position:] != [token]:
            return
        row.n_cached += 1
        yield output


class _Tile:
    """One call of attention: rising slots of a page, with `count` new tokens each, from `start` in the pass.

    A slot in between whose row has no part in it repeats a query, and the result is dropped.
    """

    def __init__(self, page: Page, slots: Sequence[int], count: int, start: int) -> None:
        self.page, self.count = page, count
        self.spans = [
            Span(page.rows[slot], page.rows[slot].n_cached, slice(first, first + count))
            for first, slot in zip(itertools.count(start, count), slots)
        ]
        self.places, self.slots = slice(start, self.spans[-1].places.stop), slice(slots[0], slots[-1] + 1)
        self.positions = np.array([span.position for span in self.spans])[:, None] + np.arange(count)
        self.has_gaps = len(slots) <= slots[-1] - slots[0]
        span_of_slot = np.searchsorted(slots, np.arange(slots[0], slots[-1] + 1))
        arrays = (np.repeat(slots, count), self.positions.ravel(), np.subtract(slots, slots[0]), span_of_slot)
        # On each device that asks, since a model may be spread over several.
        self.indices = functools.cache(
            lambda device: [torch.from_numpy(array).to(device) for array in arrays]
        )


class _Tiles:
    """Attention for one pass, whose tokens lie in the order of the tiles."""

    def __init__(self, counts: dict[Row, int], cache: Cache) -> None:
        self.tiles: list[_Tile] = []
        for page in dict.fromkeys(cache.page_of[row] for row in counts):
            runs = defaultdict[int, list[list[int]]](list)  # of slots, by their rows' number of new tokens
            for slot, row in enumerate(page.rows):
                if count := counts.get(row):
                    if not runs[count] or (slot - runs[count][-1][-1] - 1) * count * page.room > _IDLE_SCORES:
                        runs[count].append([])
                    runs[count][-1].append(slot)
            for count, of_count in runs.items():
                for slots in of_count:
                    self.tiles.append(
                        _Tile(page, slots, count, self.tiles[-1].places.stop if self.tiles else 0)
                    )
        self._n_calls = 0

    def mask(self, asked: dict[str, Any]) -> attention.Attend:
        masks = []
        for tile in self.tiles:
            _, positions, _, span_of_slot = tile.indices(asked["device"])
            first, stop = int(tile.positions.min()), int(tile.positions.max()) + 1
            start = max(first - (asked.get("local_size") or first), 0)
            keys = torch.arange(start, stop, device=asked["device"])
            queries = positions.view(-1, 1, tile.count, 1)[span_of_slot]
            masks.append((slice(start, stop), attention.additive_mask(asked, queries, keys, keys <= queries)))
        return functools.partial(self._attend, masks)

    def _attend(self, masks: list[tuple[slice, Any]], kernel: Any, query: Any, key: Any, value: Any) -> Any:
        sizes = [tile.places.stop - tile.places.start for tile in self.tiles]
        # Tokens first. CUDA's kernels need each tile's queries to be aligned.
        parts = (part[0].transpose(0, 1).contiguous().split(sizes) for part in (query, key, value))
        outputs = []
        for tile, (seen, mask), queries, keys, values in zip(self.tiles, masks, *parts, strict=True):
            slots, positions, used, span_of_slot = tile.indices(query.device)
            page_keys = tile.page.tensor(2 * self._n_calls, key)
            page_values = tile.page.tensor(2 * self._n_calls + 1, value)
            page_keys[slots, :, positions] = keys
            page_values[slots, :, positions] = values
            by_row = queries.unflatten(0, (-1, tile.count))
            output = kernel(
                (by_row[span_of_slot] if tile.has_gaps else by_row).transpose(1, 2),
                page_keys[tile.slots, :, seen],
                page_values[tile.slots, :, seen],
                mask.to(query.device),
            )
            outputs.append((output[used] if tile.has_gaps else output).flatten(0, 1))
        self._n_calls += 1
        return torch.cat(outputs)[None]


_WINDOW = 1024  # tokens that are searched
_MATCHES = (8, 16, 32, 64)


def guess(ids: Sequence[int]) -> list[int]:
    """What followed the last time that the text ended so. A longer match earns a longer guess, and none earns none.

    A text that repeats itself is likely to go on doing so, as a response that runs to its limit mostly does.
    """
    text, tokens = "".join(map(chr, ids[-_WINDOW:])), []  # as characters, for the speed of `rfind`
    for length in _MATCHES:
        if (start := text.rfind(text[-length:], 0, -1)) < 0:
            break
        tokens = list(itertools.islice(itertools.cycle(map(ord, text[start + length :])), length // 2 - 1))
    return tokens
