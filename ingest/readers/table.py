"""Rows from any source, with where each came from, and the search for their columns."""

import pickle
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from sys import getsizeof
from typing import Any, NamedTuple

from featurestore.errors import InputError, LimitError, listing, suggestion
from featurestore.options import comma_separated
from featurestore.utils.column_names import Names, Tiers, normal, several
from ingest.options import as_flags
from ingest.readers import limits
from ingest.readers.cells import RowError, brief, clean, is_empty, nested_or_text

_ROW_BYTES = 180  # a Row and its numbers, apart from its cells
_LONG_BYTES = (
    200  # of a value that may wait on disk; labels, ids and groups are shorter, and are read many times
)


class Ambiguity(InputError):
    """A file that can be read in several ways. `readings` has the options for each, the likeliest first."""

    def __init__(self, cause: str, *readings: Mapping[str, Any]) -> None:
        super().__init__(f"{cause} Pass {', or '.join(map(hint, readings))}." if readings else cause)
        self.readings = readings


def hint(reading: Mapping[str, Any]) -> str:
    """Return a reading's flags, each once."""
    return as_flags({name: comma_separated(value) for name, value in reading.items()})


def is_none(option: Names) -> bool:
    """Whether an option that names a column says that there is none."""
    return [name.lower() for name in several(option)] == ["none"]


class Row(NamedTuple):
    number: int  # among the data rows, from 1; bad rows count, so correcting one renumbers nothing
    line: int
    cells: Mapping[str, Any]


class _OnDisk(NamedTuple):
    """Stands in a row for a long value. The temporary database goes when the last of these does."""

    database: sqlite3.Connection
    rowid: int | None


def survey(read: Callable[[Row], Any], rows: Iterable[Row]) -> Iterator[Any]:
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
        if type(value) is _OnDisk:
            stored = value.database.execute("SELECT value FROM cells WHERE rowid = ?", [value.rowid])
            value = pickle.loads(stored.fetchone()[0])
        for part in self.path:
            value = _child(value, part)
        return value


def _child(value: Any, part: str) -> Any:
    """A field of an object, an item of a list, or that field of each of a list's items."""
    value = nested_or_text(value)
    if isinstance(value, dict):
        alike = (item for key, item in value.items() if normal(key) == normal(part))
        return value[part] if part in value else next(alike, None)
    if not isinstance(value, list):
        return None
    if re.fullmatch(r"-?[0-9]{1,9}", part):
        return value[int(part)] if -len(value) <= int(part) < len(value) else None
    items = [_child(item, part) for item in value]
    return items if any(item is not None for item in items) else None


@dataclass
class Table:
    expected: set[str]  # the column names by which a header or a single record is known
    is_sampled: bool = False  # only a sample is wanted, so the table may be larger
    given_header: list[str] = field(default_factory=list)  # from --columns, until a reader takes it
    title: str = "The data"
    name: str | None = None
    place: str = "row"  # what precedes a row's number in a message, such as "cities.csv line"
    rows: list[Row] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    repeated: set[str] = field(default_factory=set)  # names that the header has more than once
    ignored: set[str] = field(default_factory=set)  # columns that no usual name finds
    bad: list[tuple[int, str]] = field(default_factory=list)  # lines, and why they are bad
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def origin(self, line: int) -> str:
        return f"{self.place} {line}"

    def n_expected(self, names: Iterable[str]) -> int:
        return len(self.expected.intersection(map(normal, names)))

    def distinct(self, header: Iterable[Any]) -> list[str]:
        """Return a header's names, with a number after each repeat."""
        keys: dict[str, None] = {}
        for place, name in enumerate(map(str, header), 1):
            key = name
            while key in keys:
                self.repeated.add(normal(name))
                key = f"{key}_{place}" if name.strip() else f"Unnamed: {place}"
            keys[key] = None
        return list(keys)

    def keyed(self, header: Iterable[Any], rows: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Return rows of values as the records that `load` takes."""
        keys = self.distinct(header)
        uneven = RowError(f"it does not have one value for each of the {len(keys)} columns")
        return (dict(zip(keys, row, strict=True)) if len(row) == len(keys) else uneven for row in rows)

    def check_size(self, size: int, unit: str, sampled_limit: int) -> None:
        """Refuse more bytes than a table may have. A sampled one may have `sampled_limit`."""
        if self.is_sampled:
            remedy = "Split it into several datasets, or leave out columns that you do not need."
            limits.check(self.title, size, sampled_limit, unit, remedy)
        else:
            limits.check(self.title, size, limits.MAX_BYTES, unit, "Ingest a sample with --n, or split it.")

    def load(self, records: Iterable[tuple[int, Any]]) -> None:
        """Take `(line, record)` pairs. A record is a mapping, or the RowError met in parsing it."""
        shapes: dict[tuple[str, ...], None] = {}
        memory, spill = 0, _Spill(self)
        for line, record in records:
            number = len(self.rows) + len(self.bad) + 1
            limits.check(self.title, number, limits.MAX_ROWS, "rows", "Split it: --n has this limit too.")
            try:
                cells = _cleaned(record)
            except RowError as error:
                self.bad.append((line, str(error)))
                continue
            if all(map(is_empty, cells.values())):
                continue
            if self.is_sampled and memory > limits.SPILL_BYTES:
                cells = {key: spill.kept(value) for key, value in cells.items()}
            memory += _ROW_BYTES + getsizeof(cells) + sum(map(limits.memory_of, cells.values()))
            if memory > limits.MAX_BYTES:
                self.check_size(memory, "bytes in memory", limits.MAX_BYTES)
            shapes[tuple(cells)] = None
            self.rows.append(Row(number, line, cells))
        self._name_columns(shapes)

    def _name_columns(self, shapes: Collection[tuple[str, ...]]) -> None:
        """Give columns their normal names, unless two of one row would then share one. `shapes` are rows' keys."""
        clashes = {name for keys in shapes for name, count in Counter(map(normal, keys)).items() if count > 1}
        written = list(dict.fromkeys(key for keys in shapes for key in keys))
        names: dict[str, str] = {}
        for place, key in enumerate(written, 1):
            if not re.fullmatch(r"|unnamed:_\d+|__index_level_\d+__", normal(key)):
                names[key] = key if normal(key) in clashes else normal(key)
            elif not all(re.fullmatch(r"\s*\d*\s*", str(row.cells.get(key) or "")) for row in self.rows):
                names[key] = f"unnamed_{place}"  # and one with only row numbers is left out
        self.columns = list(dict.fromkeys(names.values()))
        if self.columns != written:
            self.notes.append(f"The columns are read as {listing(self.columns)}.")
            for index, (number, line, cells) in enumerate(self.rows):
                self.rows[index] = Row(number, line, {names[k]: cells[k] for k in cells if k in names})

    def _key(self, name: str) -> str | None:
        if normal(name) in self.repeated:
            raise InputError(f"{self.title} has more than one column called {name!r}. Rename all but one.")
        return next((key for key in (name, normal(name)) if key in self.columns), None)

    def named(self, name: str, option: str) -> Column:
        """Return the column or dotted path that the user gave for `option`."""
        parts = name.split(".")
        for cut in range(len(parts), 0, -1):  # a column's own name may have dots
            if (key := self._key(".".join(parts[:cut]))) is not None:
                column = Column(key, tuple(parts[cut:]))
                if not column.path or any(column.of(row) is not None for row in self.rows):
                    return column
        known = [column.dotted for column in self.fields()]
        raise InputError(
            f"--{option} names {name!r}, but there is no such column."
            f"{suggestion(name, known)} Choose among: {listing(known, 40)}."
        )

    def all_named(self, given: Names, option: str) -> list[Column]:
        """Return the columns of an option that takes several. A comma parts them, unless it is in a name."""
        items = [given] if isinstance(given, str) else given or []
        names = [name for item in items for name in ([item] if self._key(item) else several(item))]
        return [self.named(name, option) for name in names]

    def usual(self, tiers: Tiers, option: str = "") -> Column | None:
        """Return the column with one of the usual names. Where `option` could choose, two of a tier are refused."""
        for tier in tiers:
            keys = [key for key in map(self._key, tier) if key is not None and key not in self.ignored]
            if len(keys) > 1 and option:
                raise Ambiguity(
                    f"{self.title} has the columns {listing(keys)}, and it is not clear which to use.",
                    *({option: key} for key in keys),
                )
            if keys:
                return Column(keys[0])
        return None

    def present(self, *names: str) -> list[Column]:
        """Return the columns that have these names, in this order."""
        return [column for name in names if (column := self.usual([[name]]))]

    def find(self, given: str | None, tiers: Tiers, option: str) -> Column | None:
        """Return the column that `option` names, else any by a usual name. None if the option is `none`."""
        if given is None:
            return self.usual(tiers, option)
        return None if is_none(given) else self.named(given, option)

    def lacks(self, what: str, remedy: str, *readings: Mapping[str, Any]) -> Ambiguity:
        columns = listing(map(brief, self.columns), 40)
        return Ambiguity(
            f"{self.title} has no {what} column by a usual name. It has: {columns}. {remedy}", *readings
        )

    def ignore(self, given: Names) -> None:
        self.ignored = {column.dotted for column in self.all_named(given, "ignore")}

    def ignoring(self, *columns: Column) -> dict[str, Any]:
        """Return the option that ignores these columns too."""
        return {"ignore": [*sorted(self.ignored), *(column.dotted for column in columns)]}

    def fields(self) -> list[Column]:
        """Return the columns that are not ignored, and the fields of those that hold objects."""
        columns = [Column(key) for key in self.columns if key not in self.ignored]
        for column in columns[:]:
            if isinstance(value := column.of(self.rows[0]), dict):
                columns += [Column(column.key, (inner,)) for inner in value]
        return [column for column in columns if column.dotted not in self.ignored]

    def first(self, column: Column) -> Any:
        """Return the column's first value that is not empty."""
        return next((value for value in map(column.of, self.rows) if not is_empty(value)), None)

    def some_rows(self) -> list[Row]:
        """Return a few hundred rows, evenly spread, by which to tell what a column holds."""
        return self.rows[:: max(1, len(self.rows) // 200)]


def _cleaned(record: Any) -> dict[str, Any]:
    if isinstance(record, RowError):
        raise record
    if not isinstance(record, (dict, Mapping)):
        raise RowError(f"it is {brief(clean(record))}, not an object with named fields")
    return {_cleaned_key(key): clean(value, 1) for key, value in record.items()}


@lru_cache(maxsize=4096, typed=True)
def _cleaned_key(key: Any) -> str:
    """Cached, so that rows share their keys' memory too."""
    return str(clean(str(key)))


class _Spill:
    """The long values of a large table, in a temporary SQLite database."""

    def __init__(self, table: Table) -> None:
        self._table, self._n_bytes = table, 0
        self._database = sqlite3.connect("")  # which makes no file until it has to
        self._database.execute("CREATE TABLE cells (value)")

    def kept(self, value: Any) -> Any:
        """Return the value if it is short, and else what stands for it."""
        if limits.memory_of(value) <= _LONG_BYTES:
            return value
        data = pickle.dumps(value)
        self._n_bytes += len(data)
        self._table.check_size(self._n_bytes, "bytes", limits.MAX_SAMPLED_BYTES)
        try:
            return _OnDisk(
                self._database, self._database.execute("INSERT INTO cells VALUES (?)", [data]).lastrowid
            )
        except sqlite3.OperationalError as error:
            raise LimitError(
                f"A temporary copy of the data cannot be written ({error}). Set TMPDIR to a folder with room for it."
            ) from None
