"""A result's figure as an answer: Vega-Lite for the page, or a file to download."""

from __future__ import annotations

import re
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from analyses import charts
from analyses.results import Result, captions
from featurestore.options import Options
from featurestore.utils.hashing import digest

_TYPES = {"json": "application/json", "png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}
FILES: dict[int, Any] = {200: {"content": {kind: {} for name, kind in _TYPES.items() if name != "json"}}}


class FigureOptions(Options):
    format: Literal["json", "png", "svg", "pdf"] = Field(
        "json", description="Vega-Lite, or a file. A PNG carries its question, for `featurestore replay`."
    )


def _file_name(result: Result) -> str:
    """Different for each question and each version of its data."""
    plain = result.to_record()
    words = re.findall(r"[A-Za-z0-9_]+", " ".join([str(result.operation), *captions.subjects([plain])]))
    return f"{'-'.join(words)[:100]}-{digest(result.query, result.datasets, result.inputs)[:6]}"


def drawn(result: Result, format: str) -> bytes:
    """The file's name, a line break and its content, which is how it is cached."""
    return f"{_file_name(result)}.{format}\n".encode() + charts.rendered(result.plot(), format)


def figure_response(named: bytes, format: str) -> Response:
    name, _, content = named.partition(b"\n")
    headers = {} if format == "json" else {"Content-Disposition": f'attachment; filename="{name.decode()}"'}
    return Response(content, 200, headers, _TYPES[format])
