"""The text before each read point, as n-gram counts that take space in proportion to the text.

Where every token is read, neighbouring rows see nearly the same text. So rows are put in the order of the text, and
only the change in the counts from one row to the next is kept. A row's counts are the running sum of the changes.
"""

import re
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from analyses.data.examples import Examples
from analyses.utils.arrays import Array

_CONTEXT_CHARACTERS = 2000
_LINE_CHARACTERS = 200
_LONGEST_CHARACTER_NGRAM = 4
_WORD = re.compile(r"\w+|[^\w\s]")


class Contexts(NamedTuple):
    """What some rows see, as (rows, 2) starts and ends in one lower-case `text`. Both rise from row to row."""

    rows: Array
    text: str
    windows: Array  # the text up to the read point
    lines: Array  # the last line of that
    sizes: Array  # (rows, 4): the length and digit count of the whole prompt so far, and of the line

    @classmethod
    def of(cls, examples: Examples, rows: Array) -> Self | None:
        """None if the store lacks a row's text."""
        ends = examples.meta["char_end"].cast("int64").fill_null(2**62).to_numpy()
        rows = rows[np.lexsort([ends[rows], examples.chains[rows]])]
        if None in (prompts := examples.chain_texts(rows)):
            return None
        pieces, records, chain, total, before, digits = [], [], None, 0, 0, 0
        for key, prompt, end in zip(
            examples.chains[rows].tolist(), prompts, ends[rows].tolist(), strict=True
        ):
            if key != chain:
                chain, before, digits = key, 0, 0
            end = min(end, len(prompt))
            # A probe of a whole chain sees all of it, and so must its rival.
            window = prompt[0 if examples.sequences else max(0, end - _CONTEXT_CHARACTERS) : end]
            # Text that no row sees is left out, and a line break keeps apart what was not adjacent.
            pieces.append("\n" + window if end - before >= len(window) else prompt[before:end])
            total += len(pieces[-1])
            digits, before = digits + _digits(prompt[before:end]), end
            stripped = window.rstrip()
            line, start = stripped[-_LINE_CHARACTERS:].rpartition("\n")[2], total - len(window)
            bounds = start, total, start + len(stripped) - len(line), start + len(stripped)
            records.append((*bounds, end, digits, len(line), _digits(line)))
        table = np.array(records)
        text = "".join(pieces).replace("İ", "I").lower()  # the one letter that grows in lower case
        return cls(rows, text, table[:, :2], np.maximum.accumulate(table[:, 2:4]), table[:, 4:])


def _digits(text: str) -> int:
    return sum(map(str.isdigit, text))


def _rows_that_see(starts: Array, ends: Array, bounds: Array) -> tuple[Array, Array]:
    """For each span of the text, the first row whose bounds hold it, and the row after the last."""
    return np.searchsorted(bounds[:, 1], ends), np.searchsorted(bounds[:, 0], starts, "right")


def _changes(ngrams: Array, first: Array, stop: Array, n_rows: int) -> sparse.csc_array:
    """(rows + 1, distinct n-grams). Each occurrence counts from its `first` row until `stop`."""
    seen = first < stop
    distinct, columns = np.unique(ngrams[seen], return_inverse=True)
    places = np.concatenate([first[seen], stop[seen]], dtype=np.int32), np.tile(columns.astype(np.int32), 2)
    changes = sparse.csc_array((np.repeat([1.0, -1.0], len(columns)), places), (n_rows + 1, len(distinct)))
    changes.sum_duplicates()  # which SciPy 1.13.0 leaves
    changes.eliminate_zeros()
    return changes


def word_changes(contexts: Contexts) -> sparse.csc_array:
    """Of the words and pairs of words in each row's window."""
    text, windows, numbers = contexts.text, contexts.windows, {"": 0}

    def number(word: str) -> int:
        return numbers.setdefault(word, len(numbers))

    matches = ((*match.span(), number(match[0])) for match in _WORD.finditer(text))
    starts, ends, words = np.fromiter(matches, (np.int64, 3)).T
    previous, pair_starts = np.roll(words, 1), np.append(-1, starts)[:-1]
    occurrences = [
        (words, *_rows_that_see(starts, ends, windows)),
        (words + (previous << 32), *_rows_that_see(pair_starts, ends, windows)),
    ]
    # A row that is read inside a word sees the part of it so far.
    index = np.searchsorted(ends, windows[:, 1], "right")
    rows = np.flatnonzero(index < len(ends))
    rows = rows[(windows[rows, 0] <= starts[index[rows]]) & (starts[index[rows]] < windows[rows, 1])]
    index = index[rows]
    parts = np.array(
        [number(text[a:b]) for a, b in zip(starts[index], windows[rows, 1], strict=True)], np.int64
    )
    has_pair = pair_starts[index] >= windows[rows, 0]
    occurrences += [(parts, rows, rows + 1), (parts + (previous[index] << 32), rows, rows + has_pair)]
    ngrams, first, stop = map(np.concatenate, zip(*occurrences, strict=True))
    return _changes(ngrams, first, stop, len(windows))


def character_changes(contexts: Contexts) -> sparse.csc_array:
    """Of the runs of one to four characters in each row's line."""
    codes = np.frombuffer(contexts.text.encode("utf-32-le"), dtype=np.uint32)
    starts = np.arange(len(codes))
    starts = starts[np.less(*_rows_that_see(starts, starts + 1, contexts.lines))]
    ngrams, parts = np.zeros(len(starts), dtype=np.int64), []
    for length in range(1, _LONGEST_CHARACTER_NGRAM + 1):
        # From the number of the n-gram that is one shorter, and the 21 bits of the next character.
        ngrams = np.unique(
            (ngrams << 21) + codes.take(starts + length - 1, mode="clip"), return_inverse=True
        )[1]
        seen_by = _rows_that_see(starts, starts + length, contexts.lines)
        parts.append(_changes(ngrams, *seen_by, len(contexts.rows)))
    return sparse.hstack(parts, format="csc")


def counts_of(changes: sparse.csc_array, rows: Array) -> tuple[sparse.csr_array, bool]:
    """For some rising rows: their counts or their changes, whichever is quicker, and whether it is the changes."""
    places = np.searchsorted(rows, np.arange(changes.shape[0])).astype(changes.indices.dtype)[changes.indices]
    shape = (len(rows) + 1, changes.shape[1])
    # A count holds from one change until the next. A column's last change leaves it at 0.
    after = np.cumsum(changes.data, dtype=np.float32)
    lengths = np.diff(places, append=0) * (after > 0)
    ends = np.append(0, np.cumsum(lengths))
    if ends[-1] > 2 * changes.nnz * len(rows) / changes.shape[0]:
        fewer = sparse.csc_array((changes.data.copy(), places, changes.indptr.copy()), shape)
        fewer.sum_duplicates()
        fewer.eliminate_zeros()
        return fewer.tocsr(), True
    indices = (np.repeat(places - ends[:-1], lengths) + np.arange(ends[-1])).astype(np.int32)
    parts = np.repeat(after, lengths), indices, ends[changes.indptr].astype(np.int32)
    return sparse.csc_array(parts, (len(rows), shape[1])).tocsr(), False
