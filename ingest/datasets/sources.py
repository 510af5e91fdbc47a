"""What `--dataset` names, and the settings under which it is read."""

from __future__ import annotations

import hashlib
import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, NotFoundError, listing, suggestion
from ingest import datasets as builtin
from ingest.layouts.chains import Source, refuse
from ingest.layouts.sampling import sample
from ingest.options import ReadOptions, RunOptions
from ingest.readers import templates

_FILE_ONLY = [name for name in ReadOptions.model_fields if name not in ("template", "skip_bad")]


def is_builtin(data: Any) -> bool:
    return isinstance(data, str) and data in builtin.NAMES


def load_source(data: Any, options: RunOptions) -> Source:
    """The chains. For `cot_generated` there are none yet: the model writes them."""
    if options.temperature and not (is_builtin(data) and data == builtin.GENERATED):
        raise InputError(f"--temperature applies only to {builtin.GENERATED}. Leave it out.")
    if is_builtin(data):
        return _builtin(data, options)
    if isinstance(data, str | os.PathLike) and not Path(data).expanduser().exists():
        raise NotFoundError(
            f"{data} is neither a file nor a built-in dataset.{suggestion(str(data), builtin.NAMES)} "
            f"The built-in ones are {listing(builtin.NAMES)}."
        )
    from ingest.layouts import registry as readers

    sampler = partial(sample, n=options.n, seed=options.seed) if options.n else None
    source = readers.read(data, options, sampler=sampler)
    if not source.chains:
        raise refuse(source.bad) if source.bad else InputError("There are no rows to ingest.")
    if sampler:
        source.chains = sampler(source.chains)
    return source


def _builtin(name: str, options: RunOptions) -> Source:
    if given := [f"--{key.replace('_', '-')}" for key in _FILE_ONLY if options.has(key)]:
        raise InputError(
            f"{name} is built in, with its own text, labels and groups. Leave out {listing(given)}."
        )
    if name == builtin.GENERATED:
        if options.chat or options.template or options.dry_run or options.workers or options.scheduler:
            raise InputError(
                f"The model writes {name} as plain text, in this process. Leave out --chat, --template, "
                "--dry-run, --workers and --scheduler."
            )
        from ingest.datasets.arithmetic import HEADER

        return Source(name, "spans", [], "error", preamble=HEADER)
    generate, usual = builtin.GENERATORS[name]
    source = generate(options.n or usual, options.seed)
    wanted = [field for field in templates.field_names(options.template or "") if field != "text"]
    for chain in source.chains if wanted else ():
        known = chain.extra or {}
        if unknown := [field for field in wanted if field not in known]:
            raise InputError(f"{name} has no field {{{unknown[0]}}}. It has: {listing(['text', *known])}.")
        chain.fields = {field: str(known[field]) for field in wanted}
    if options.template and "text" not in templates.field_names(options.template):
        raise InputError(f"A template for {name} needs a {{text}} field.")
    return source


def source_hash(source: Source) -> str:
    """A hash of the chains, apart from where in the file they stood."""
    hasher = hashlib.sha256()
    for chain in source.chains:
        values = [getattr(chain, field.name) for field in fields(chain) if field.name != "origin"]
        hasher.update(ascii(values).encode())
    return hasher.hexdigest()
