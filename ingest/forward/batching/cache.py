"""Keys and values for rows of unlike length, laid out so that attention reads them in place.

A page holds a few rows that have the same room: 64, 128, 192, 256, 384, 512… tokens. A row moves to a page with more
room when it outgrows its own, so a token is copied about three times in all, and at most a third of what is read is
padding. When a row leaves, one other takes its slot, so that only one page of each room is ever partly empty.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ingest.forward.batching.rows import Row

_LEAST_ROOM = 64


def room_for(n_tokens: int) -> int:
    step = max(2 ** ((n_tokens - 1).bit_length() - 2), _LEAST_ROOM)
    return int(-(-n_tokens // step) * step)


@dataclass(eq=False)
class Page:
    room: int
    n_slots: int
    rows: list[Row] = field(default_factory=list)  # by slot
    # (slots, heads, room, width), for the keys and the values of each layer in turn. A free slot is zero, since a
    # mask does not hide a NaN.
    tensors: list[Any] = field(default_factory=list)

    def tensor(self, index: int, like: Any) -> Any:
        """Made on first use, with the heads, width, dtype and device of `like`."""
        if index == len(self.tensors):
            self.tensors.append(like.new_zeros(self.n_slots, like.shape[1], self.room, like.shape[3]))
        return self.tensors[index]


class Cache:
    def __init__(self) -> None:
        self.page_of: dict[Row, Page] = {}
        self.n_tokens = 0  # that its pages have room for
        self._pages: defaultdict[int, list[Page]] = defaultdict(list)  # by room

    def reserve(self, row: Row, most_tokens: float, page_tokens: int, page_rows: int) -> bool:
        """Make room for all of a row's tokens, unless the cache would then be larger than `most_tokens`."""
        old, room = self.page_of.get(row), room_for(len(row.ids))
        if old and old.room >= room:
            return True
        pages = self._pages[room]
        is_full = not pages or len(pages[-1].rows) == pages[-1].n_slots
        n_new_slots = max(1, min(page_tokens // room, page_rows)) if is_full else 0
        if self.n_tokens + n_new_slots * room > most_tokens:
            return False
        if is_full:
            pages.append(Page(room, n_new_slots))
            self.n_tokens += n_new_slots * room
        if old:
            _copy(old, old.rows.index(row), pages[-1], len(pages[-1].rows), row.n_cached)
            self.release(row)
        pages[-1].rows.append(row)
        self.page_of[row] = pages[-1]
        return True

    def share(self, donor: Row, row: Row, n_tokens: int) -> None:
        source, target = self.page_of[donor], self.page_of[row]
        _copy(source, source.rows.index(donor), target, target.rows.index(row), n_tokens)
        row.n_cached = n_tokens

    def release(self, row: Row) -> None:
        page = self.page_of.pop(row)
        last = self._pages[page.room][-1]
        moved = last.rows.pop()
        if moved is not row:
            slot = page.rows.index(row)
            for tensor in page.tensors:
                tensor[slot, :, moved.n_cached :] = 0
            _copy(last, len(last.rows), page, slot, moved.n_cached)
            page.rows[slot], self.page_of[moved] = moved, page
        if last.rows:
            for tensor in last.tensors:
                tensor[len(last.rows)] = 0
        else:
            self._pages[page.room].pop()
            self.n_tokens -= last.n_slots * last.room


def _copy(source: Page, source_slot: int, target: Page, target_slot: int, n_tokens: int) -> None:
    for index, tensor in enumerate(source.tensors):
        target.tensor(index, tensor)[target_slot, :, :n_tokens] = tensor[source_slot, :, :n_tokens]
