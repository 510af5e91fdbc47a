"""The command that makes a dataset again, which `featurestore show` prints. It is no part of a fingerprint."""

import hashlib
import os
from pathlib import Path
from typing import Any

from ingest.datasets import builtin
from ingest.options import IngestOptions, as_flags
from ingest.prompts.request import Request

# These say where and how a run goes, and not what it stores.
_LEFT_OUT = {"device", "batch_tokens", "workers", "scheduler", "replace", "repair", "dry_run", "show_prompt"}


def _text(value: Any) -> str:
    """A path may hold bytes that are not text."""
    return os.fsencode(value).decode(errors="replace")


def made_by(request: Request, verb: str, data: Any, asked: IngestOptions) -> dict[str, Any]:
    """The command and its files. The commit, dtype, `n` and seed are spelt out, as their defaults may change."""
    is_named, source = isinstance(data, str | os.PathLike), request.ref.source or {}
    is_builtin = isinstance(data, str) and data in builtin.NAMES
    options = {
        "dataset": _text(data) if is_named else "<data from Python>",
        "model": source.get("model", "<a model in memory>"),
        "revision": source.get("revision"),
        "adapter": source.get("adapter"),
        "name": request.name,
        "dtype": request.dtype,
        "n": asked.n or (builtin.GENERATORS.get(data, (None, None))[1] if is_builtin else None),
        "seed": asked.seed,
    }
    for name, field in type(asked).model_fields.items():
        if name not in {*options, *_LEFT_OUT} and (value := getattr(asked, name)) != field.default:
            options[name] = value
    if request.ref.name != options["model"]:
        options["model_name"] = request.ref.name
    files = []
    for given in filter(None, (data if is_named and not is_builtin else None, options.get("requests"))):
        if (path := Path(given).expanduser()).is_file():  # not a pipe
            with path.open("rb") as file:
                files.append(
                    {"path": _text(given), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
                )
    flags = as_flags({name: value for name, value in options.items() if value is not None})
    return {"command": f"ingest {verb} {flags}", "files": files}
