"""Writing a selection to a file, a batch at a time. docs/store.md describes each layout."""

import csv
import io
import json
import os
import unicodedata
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from featurestore.errors import ConflictError, InputError, listing

_META_ROWS = 1024  # of metadata, converted at once
_PADDED_CHARACTERS = 2**22  # of a NumPy array of text, made at once
_FORMULA_STARTS = ("=", "+", "-", "@")

_Writer = Callable[[Any, BinaryIO], None]


class Exportable(Protocol):
    """What an export needs of a selection."""

    meta: pa.Table
    layers: list[int]
    width: int

    def batches(self) -> Iterator[tuple[NDArray[np.float32], pa.Table]]: ...


def export(rows: Exportable | pa.Table, path: str | os.PathLike[str], replace: bool) -> Path:
    """Write a selection, or a table with no states. The file appears whole or not at all."""
    writers = TABLE_WRITERS if isinstance(rows, pa.Table) else _WRITERS
    path = writable(path, replace, writers)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            writers[path.suffix.lower()](rows, file)
            file.flush()
            os.fsync(file.fileno())
        _check_free(path, replace)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def writable(path: str | os.PathLike[str], replace: bool, suffixes: Collection[str]) -> Path:
    """Return the path, unless it is known beforehand that an export to it fails."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The format of {path} is not known. End its name in one of {listing(suffixes)}.")
    if path.is_dir() or not path.parent.is_dir():
        problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise InputError(f"{path} {problem}. Name a file in an existing folder.")
    _check_free(path, replace)
    return path


def _check_free(path: Path, replace: bool) -> None:
    if os.path.lexists(path) and not replace:
        raise ConflictError(f"{path} exists. Pass --replace (replace=True), or choose another name.")


def _shape(rows: Exportable) -> tuple[int, int, int]:
    return len(rows.meta), len(rows.layers), rows.width


def _states(rows: Exportable) -> Iterator[NDArray[Any]]:
    return (np.ascontiguousarray(states, dtype="<f4") for states, _ in rows.batches())


def _integers(rows: Exportable) -> dict[str, NDArray[Any]]:
    """`layers` and the whole-number columns, with -1 for null: these formats have no null."""
    names = [field.name for field in rows.meta.schema if pa.types.is_integer(field.type)]
    columns = {name: rows.meta[name].fill_null(-1).to_numpy().astype("<i8") for name in names}
    return {"layers": np.array(rows.layers, dtype="<i8"), **columns}


def _npz(rows: Exportable, file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str, dtype: str, shape: tuple[int, ...], parts: Iterable[NDArray[Any]]) -> None:
            info = zipfile.ZipInfo(f"{name}.npy")
            # Text is padded to its longest value, so it shrinks a great deal. States hardly do.
            info.compress_type = zipfile.ZIP_DEFLATED if "U" in dtype else zipfile.ZIP_STORED
            with archive.open(info, "w", force_zip64=True) as out:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(out, header)
                for part in parts:
                    out.write(part.reshape(-1).view(np.uint8).data)

        member("hidden", "<f4", _shape(rows), _states(rows))
        integers = _integers(rows)
        for name, values in integers.items():
            member(name, "<i8", values.shape, [values])
        for name in rows.meta.column_names:
            if name not in integers:
                lengths = (pc.max(pc.utf8_length(piece)).as_py() for piece in _strings(rows.meta[name]))
                longest = max(lengths, default=0) or 1
                pieces = _strings(rows.meta[name], max(1, min(_META_ROWS, _PADDED_CHARACTERS // longest)))
                arrays = (np.array(piece.to_pylist(), dtype=f"<U{longest}") for piece in pieces)
                member(name, f"<U{longest}", (len(rows.meta),), arrays)


def _strings(column: pa.ChunkedArray, size: int = _META_ROWS) -> Iterator[pa.ChunkedArray]:
    for start in range(0, len(column), size):
        yield column.slice(start, size).cast(pa.large_string()).fill_null("")


def _json_lines(table: pa.Table) -> Iterator[bytes]:
    for batch in table.to_batches(_META_ROWS):
        yield "".join(json.dumps(row) + "\n" for row in batch.to_pylist()).encode()


def _safetensors(rows: Exportable, file: BinaryIO) -> None:
    """Written by hand, since the library wants every tensor in memory."""
    integers = _integers(rows)

    # Wide types first keep each tensor aligned. The text is a tensor because a header holds at most 100 MB.
    tensors: list[tuple[str, str, int, tuple[int, ...]]] = [
        *((name, "I64", 8, values.shape) for name, values in integers.items()),
        ("hidden", "F32", 4, _shape(rows)),
        ("meta", "U8", 1, (sum(map(len, _json_lines(rows.meta))),)),
    ]
    header, offset = {}, 0
    for name, dtype, item_bytes, shape in tensors:
        end = offset + item_bytes * int(np.prod(shape))
        header[name], offset = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(values.tobytes() for values in integers.values())
    file.writelines(states.data for states in _states(rows))
    file.writelines(_json_lines(rows.meta))


def _parquet(rows: Exportable, file: BinaryIO) -> None:
    vector = pa.list_(pa.float32(), rows.width)
    fields = (f.with_type(pa.string()) if pa.types.is_dictionary(f.type) else f for f in rows.meta.schema)
    schema = pa.schema([*fields, *((f"layer_{layer}", vector) for layer in rows.layers)])
    with pq.ParquetWriter(file, schema, use_dictionary=rows.meta.column_names) as writer:
        for states, meta in rows.batches():
            layers = (states[:, index].reshape(-1) for index in range(len(rows.layers)))
            vectors = [pa.FixedSizeListArray.from_arrays(pa.array(flat), type=vector) for flat in layers]
            writer.write_table(pa.table([*meta.columns, *vectors], schema=schema))


def inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    if not isinstance(value, str):
        return value
    start = unicodedata.normalize("NFKC", value.lstrip()[:1])  # full-width signs count too
    return f"'{value}" if start in _FORMULA_STARTS or value.startswith(("\t", "\r")) else value


def _csv(table: pa.Table, file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    # All text is quoted, or a spreadsheet that splits on semicolons would find a formula in `a;=1+1`.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(table.column_names)
    for batch in table.to_batches(_META_ROWS):
        writer.writerows(map(inert, row.values()) for row in batch.to_pylist())
    text.detach()


TABLE_WRITERS: dict[str, _Writer] = {
    ".jsonl": lambda table, file: file.writelines(_json_lines(table)),
    ".csv": _csv,
    ".parquet": pq.write_table,
}
_WRITERS: dict[str, _Writer] = {
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".parquet": _parquet,
    ".csv": lambda rows, file: _csv(rows.meta, file),
}
