"""A text file's bytes as characters."""

from __future__ import annotations

import codecs
import re

from featurestore.errors import InputError
from ingest.readers.table import Table

_MARKS = [  # UTF-32's mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
]
# Western text has its accents one or two at a time. Longer runs are Cyrillic, Greek or East Asian.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]")
_REMEDY = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252, cp1251 or shift_jis."


def decode(raw: bytes, encoding: str | None, table: Table) -> tuple[str, str]:
    """The text without its byte-order mark, and the name of the encoding."""
    encoding = encoding or _wide_encoding(raw)
    try:
        text = raw.decode(encoding or "UTF-8")
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        if encoding:
            raise InputError(f"{table.title} is not valid {encoding} at line {line}. {_REMEDY}") from None
        text, encoding = _not_utf8(raw, line, table)
    return text.lstrip("\ufeff"), encoding or "UTF-8"


def _wide_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:200]  # a header is mostly ASCII, which UTF-16 pads with zeros
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 6:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return None


def _not_utf8(raw: bytes, line: int, table: Table) -> tuple[str, str]:
    readable = raw.decode("utf-8", "ignore")
    n_broken = len(raw) - len(readable.encode())
    n_sound = len(readable) - len(readable.encode("ascii", "ignore"))
    if n_sound >= n_broken:  # UTF-8 with some damage: the escapes make bad rows of just those lines
        return raw.decode("utf-8", "surrogateescape"), "UTF-8"
    if n_sound or _NOT_WESTERN.search(raw):
        raise InputError(
            f"{table.title} is not UTF-8 (see line {line}), and its encoding is unclear. {_REMEDY}"
        )
    text = raw.decode("cp1252")
    at = next(re.finditer(r"[^\x00-\x7f]", text)).start()
    table.warnings.append(
        f"{table.title} is not UTF-8, and was read as Windows-1252: line {line} has "
        f"{text[max(0, at - 15) : at + 15]!r}. If that looks wrong, pass --encoding."
    )
    return text, "Windows-1252"
