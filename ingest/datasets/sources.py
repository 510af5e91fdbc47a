"""What `--dataset` names, and the settings under which it is read."""

import hashlib
import os
from dataclasses import fields
from typing import Any

from featurestore.errors import InputError, NotFoundError, listing, suggestion
from featurestore.utils.display import flag
from ingest.datasets.builtin import GENERATED, GENERATORS, HEADER, NAMES
from ingest.layouts import registry
from ingest.layouts.chains import Source
from ingest.options import ReadOptions, RunOptions
from ingest.readers.templates import field_names


def load_source(data: Any, options: RunOptions) -> Source:
    """Return the chains. For `cot_generated` there are none yet: the model writes them."""
    if options.temperature and not (isinstance(data, str) and data == GENERATED):
        raise InputError(f"--temperature applies only to {GENERATED}. Leave it out.")
    if isinstance(data, str) and data in NAMES:
        return _builtin(data, options)
    if isinstance(data, str | os.PathLike) and not os.path.exists(os.path.expanduser(data)):
        raise NotFoundError(
            f"{data} is neither a file nor a built-in dataset.{suggestion(str(data), NAMES)} "
            f"The built-in ones are {listing(NAMES)}."
        )
    return registry.read(data, options, n=options.n, seed=options.seed).or_refused()


def _builtin(name: str, options: RunOptions) -> Source:
    for_files = [key for key in ReadOptions.model_fields if key not in ("template", "skip_bad")]
    if given := [flag(key) for key in for_files if options.has(key)]:
        raise InputError(
            f"{name} is built in, with its own text, labels and groups. Leave out {listing(given)}."
        )
    if name == GENERATED:
        if options.chat or options.template or options.dry_run or options.workers or options.scheduler:
            raise InputError(
                f"The model writes {name} as plain text, in this process. Leave out --chat, --template, "
                "--dry-run, --workers and --scheduler."
            )
        return Source(name, "spans", [], "error", preamble=HEADER)
    generate, usual = GENERATORS[name]
    source = generate(options.n or usual, options.seed)
    wanted, known = field_names(options.template or "{text}"), ["text", *(source.chains[0].extra or ())]
    if "text" not in wanted or not set(wanted) <= set(known):
        raise InputError(f"A template for {name} needs {{text}}, and no field but these: {listing(known)}.")
    for chain in source.chains:
        chain.fields = {field: str((chain.extra or {})[field]) for field in wanted if field != "text"} or None
    return source


def source_hash(source: Source) -> str:
    """Return a hash of the chains, apart from where in the file they stood."""
    hasher = hashlib.sha256()
    for chain in source.chains:
        values = [getattr(chain, field.name) for field in fields(chain) if field.name != "origin"]
        hasher.update(ascii(values).encode())
    return hasher.hexdigest()
