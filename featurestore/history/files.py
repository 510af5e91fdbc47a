"""The answers that a user points to: by a history id, a result's JSON, or a PNG that carries them."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pydantic import ValidationError

from featurestore.errors import InputError
from featurestore.history.answer import Answer, Row


@runtime_checkable
class Recordable(Protocol):
    """The result of a query."""

    def to_record(self) -> Row: ...


Source = str | os.PathLike[str] | Mapping[str, Any] | Recordable

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_KEYWORD = b"featurestore\0"
_AFTER_HEADER = 33  # the signature and the IHDR chunk
_MOST_BYTES = 2**28
_REMEDY = "Give an id from `featurestore history`, a query's --json output, or a PNG from --plot or a study."


def with_answers(png: bytes, answers: str) -> bytes:
    """The image with a zTXt chunk that holds this ASCII JSON."""
    chunk = b"zTXt" + _KEYWORD + b"\0" + zlib.compress(answers.encode("ascii"))
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:_AFTER_HEADER] + framed + png[_AFTER_HEADER:]


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    place = len(_SIGNATURE)
    while place + 8 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, place)
        yield kind, png[place + 8 : place + 8 + size]
        place += size + 12


def _carried(png: bytes, name: str) -> bytes:
    """An editor that keeps the text may store it in any of PNG's three kinds of text chunk."""
    for kind, body in _chunks(png):
        if kind in (b"zTXt", b"tEXt", b"iTXt") and body.startswith(_KEYWORD):
            rest = body.removeprefix(_KEYWORD)
            if kind == b"tEXt":
                return rest
            text = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
            if kind == b"iTXt" and rest[:1] == b"\0":
                return text
            try:
                return zlib.decompressobj().decompress(text, _MOST_BYTES)
            except zlib.error:
                raise InputError(f"The query in {name} is damaged. Get the file again.") from None
    raise InputError(
        f"{name} carries no query. A screenshot has none, and editors and chat programs often strip it. {_REMEDY}"
    )


def _parsed(path: Path) -> Any:
    if path.is_dir():  # a study's
        path = path / "results.json"
    data = path.read_bytes()
    try:
        return json.loads(_carried(data, str(path)) if data.startswith(_SIGNATURE) else data)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is neither a PNG nor whole JSON ({error}). {_REMEDY}") from None


def answers_of(source: Source, recorded: Callable[[str], Row]) -> list[Answer]:
    """`recorded` gives a history's row for an id. A study and its plots hold several answers."""
    if isinstance(source, Mapping | Recordable):
        content, name = source.to_record() if isinstance(source, Recordable) else dict(source), "This"
    elif not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        content, name = _parsed(Path(source).expanduser()), os.fspath(source)
    else:
        content, name = recorded(source), f"Answer {source}"
    if isinstance(content, dict):
        content = content.get("answers", [content.get("result", content)])
    try:
        if isinstance(content, list) and content:
            return [Answer.model_validate(item) for item in content]
        why = "it holds no answer"
    except ValidationError as error:
        first = error.errors()[0]
        why = f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
    raise InputError(f"{name} is not the result of a query ({why}). {_REMEDY}")
