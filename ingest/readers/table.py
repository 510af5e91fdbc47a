"""Rows from any source, with where each came from, and the search for their columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from sys import getsizeof, intern
from typing import Any, NamedTuple, TypeVar

from featurestore.errors import InputError, listing, suggestion
from ingest.readers import limits
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, brief, clean, is_empty, nested_or_text
from ingest.readers.names import Tiers, normal, several
from ingest.readers.spill import Spill, Spilled

_UNNAMED = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
_ROW_BYTES = 180  # a Row and its numbers, apart from its cells

Sampler = Callable[[Iterable[Any]], list[Any]]  # of what the rows become
Value = TypeVar("Value")


class Row(NamedTuple):
    number: int  # among the data rows, from 1; bad rows count, so correcting one renumbers nothing
    line: int
    cells: Mapping[str, Any]


def survey(read: Callable[[Row], Value], rows: Iterable[Row]) -> Iterator[Value]:
    """Yield what `read` gives for each row that is not bad. Those are reported later, when they become chains."""
    for row in rows:
        with suppress(RowError):
            yield read(row)


@dataclass(frozen=True)
class Column:
    """A column, or a field that a dotted path reaches inside one."""

    key: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return repr(self.dotted)

    @property
    def dotted(self) -> str:
        """As an option names it."""
        return ".".join((self.key, *self.path))

    @property
    def name(self) -> str:
        """The last part of its path."""
        return (self.key, *self.path)[-1]

    def of(self, row: Row) -> Any:
        value = row.cells.get(self.key)
        if type(value) is Spilled:
            value = value.load()
        for part in self.path:
            value = _child(value, part)
        return value


def _child(value: Any, part: str) -> Any:
    """A field of an object, an item of a list, or that field of each of a list's items."""
    value = nested_or_text(value)
    if isinstance(value, dict):
        if part in value:
            return value[part]
        return next((item for key, item in value.items() if normal(key) == normal(part)), None)
    if not isinstance(value, list):
        return None
    if re.fullmatch(r"-?[0-9]{1,9}", part):
        return value[int(part)] if -len(value) <= int(part) < len(value) else None
    items = [_child(item, part) for item in value]
    return items if any(item is not None for item in items) else None


@dataclass
class Table:
    title: str = "The data"
    name: str | None = None
    place: str = "row"  # what precedes a row's number in a message, such as "cities.csv line"
    rows: list[Row] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    repeated: set[str] = field(default_factory=set)  # names that the header has more than once
    bad: list[tuple[int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    header: list[str] = field(default_factory=list)  # the names from --columns, until a reader takes them
    ignored: set[str] = field(default_factory=set)  # columns that no usual name finds
    sampler: Sampler | None = None  # given where only a sample is wanted, so that the table may be larger
    spill: Spill | None = None
    _memory: int = 0

    def origin(self, line: int) -> str:
        return f"{self.place} {line}"

    def distinct(self, header: Iterable[str]) -> list[str]:
        """A header's names, with a number after each repeat."""
        keys: dict[str, None] = {}
        for place, name in enumerate(header, 1):
            key = name
            while key in keys:
                self.repeated.add(normal(name))
                key = f"{key}_{place}" if name.strip() else f"Unnamed: {place}"
            keys[key] = None
        return list(keys)

    def load(self, records: Iterable[tuple[int, Any]]) -> None:
        """Take `(line, record)` pairs. A record is a mapping, or the RowError met in parsing it."""
        shapes: dict[tuple[str, ...], None] = {}
        for line, record in records:
            number = len(self.rows) + len(self.bad) + 1
            limits.check_rows(number, self.title)
            try:
                if isinstance(record, RowError):
                    raise record
                if not isinstance(record, dict | Mapping):
                    raise RowError(f"it is {brief(clean(record))}, not an object with named fields")
                cells = {intern(clean(str(key))): clean(value, 1) for key, value in record.items()}
                if not all(map(is_empty, cells.values())):
                    shapes[tuple(cells)] = None
                    self.rows.append(Row(number, line, self._held(cells)))
            except RowError as error:
                self.bad.append((line, str(error)))
        self._name_columns(shapes)

    def _held(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Count a row against the limits. Past some size, a sampled table keeps its long values on disk."""
        if self.sampler and self._memory > limits.SPILL_BYTES:
            self.spill = self.spill or Spill()
            cells = {key: self.spill.keep(value) for key, value in cells.items()}
            limits.check_bytes(self.spill.n_bytes, self.title, sampled=True)
        self._memory += _ROW_BYTES + getsizeof(cells) + sum(map(limits.memory_of, cells.values()))
        limits.check_memory(self._memory, self.title, limits.SPLIT if self.sampler else limits.SAMPLE)
        return cells

    def _name_columns(self, shapes: Collection[tuple[str, ...]]) -> None:
        """Give columns their normal names, unless two of one row would then share one. `shapes` are rows' keys."""
        clashes = {name for keys in shapes for name, count in Counter(map(normal, keys)).items() if count > 1}
        written = list(dict.fromkeys(key for keys in shapes for key in keys))
        names: dict[str, str] = {}
        for place, key in enumerate(written, 1):
            if not _UNNAMED.fullmatch(normal(key)):
                names[key] = key if normal(key) in clashes else normal(key)
            elif not all(re.fullmatch(r"\s*\d*\s*", str(row.cells.get(key) or "")) for row in self.rows):
                names[key] = f"unnamed_{place}"  # and one with only row numbers is left out
        self.columns = list(dict.fromkeys(names.values()))
        if self.columns != written:
            self.notes.append(f"The columns are read as {listing(self.columns)}.")
            for index, (number, line, cells) in enumerate(self.rows):
                self.rows[index] = Row(
                    number, line, {names[key]: cells[key] for key in cells if key in names}
                )

    def _key(self, name: str) -> str | None:
        if normal(name) in self.repeated:
            raise InputError(f"{self.title} has more than one column called {name!r}. Rename all but one.")
        return next((key for key in (name, normal(name)) if key in self.columns), None)

    def named(self, name: str, option: str) -> Column:
        """The column or dotted path that the user gave for `option`."""
        parts = name.split(".")
        for cut in range(len(parts), 0, -1):  # a column's own name may have dots
            if (key := self._key(".".join(parts[:cut]))) is not None:
                column = Column(key, tuple(parts[cut:]))
                if not column.path or any(column.of(row) is not None for row in self.rows):
                    return column
        known = [column.dotted for column in self.fields()]
        raise InputError(
            f"{option} names {name!r}, but there is no such column."
            f"{suggestion(name, known)} Choose among: {listing(known, 40)}."
        )

    def ignore(self, given: str | Sequence[str] | None) -> None:
        self.ignored = {self.named(name, "--ignore").dotted for name in several(given)}

    def ignoring(self, *columns: Column) -> dict[str, Any]:
        """The option that ignores these columns too."""
        return {"ignore": [*sorted(self.ignored), *(column.dotted for column in columns)]}

    def fields(self) -> list[Column]:
        """The columns that are not ignored, and the fields of those that hold objects."""
        columns = [Column(key) for key in self.columns if key not in self.ignored]
        for column in columns[:]:
            if isinstance(value := column.of(self.rows[0]), dict):
                columns += [Column(column.key, (inner,)) for inner in value]
        return [column for column in columns if column.dotted not in self.ignored]

    def usual(self, tiers: Tiers, option: str = "") -> Column | None:
        """The column with one of the usual names. Where `option` could choose, two are refused."""
        for tier in tiers:
            keys = [key for key in map(self._key, tier) if key is not None and key not in self.ignored]
            if len(keys) > 1 and option:
                raise Ambiguity(
                    f"{self.title} has the columns {listing(keys)}, and it is not clear which to use.",
                    *({option.removeprefix("--"): key} for key in keys),
                )
            if keys:
                return Column(keys[0])
        return None

    def find(self, name: str | None, tiers: Tiers, option: str) -> Column | None:
        return self.usual(tiers, option) if name is None else self.named(name, option)

    def first(self, column: Column) -> Any:
        """The column's first value that is not empty."""
        return next((value for value in map(column.of, self.rows) if not is_empty(value)), None)

    def some_rows(self) -> list[Row]:
        """A few hundred rows, evenly spread, by which to tell what a column holds."""
        return self.rows[:: max(1, len(self.rows) // 200)]

    def lacks(self, what: str, remedy: str, *readings: Mapping[str, Any]) -> InputError:
        columns = listing(map(brief, self.columns), 40)
        return Ambiguity(
            f"{self.title} has no {what} column by a usual name. It has: {columns}. {remedy}", *readings
        )
