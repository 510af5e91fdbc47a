"""The defaults that a repeated ingest takes from the stored dataset, so that it changes nothing.

A dataset may lack a recorded date, the fields of its turns or the meaning of its labels, since each is optional in
the format. A repeat then lacks them too. `--replace` adds them, and reuses the states.
"""

from __future__ import annotations

import datetime
from dataclasses import replace
from typing import Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.utils.progress import say
from featurestore.writing.maintenance import entry_damage
from ingest.options import RunOptions
from ingest.prompts.chats.template import DEFAULT_DATE, date_formats, prints_date
from ingest.prompts.request import Request
from ingest.prompts.settings import TurnFields

# A repeated ingest reads a dataset up to this size back to check it. A larger one waits for --repair.
_ALWAYS_CHECKED_BYTES = 2**30
_DAYS_TRIED = (0, -1, 1, *range(-2, -31, -1))  # around the commit: for time zones, and for a long ingest


def is_whole(old: Dataset, before: Snapshot, options: RunOptions) -> bool:
    size = old.states.n_rows * len(old.layers) * old.states.width * 4
    thorough = options.repair or size <= _ALWAYS_CHECKED_BYTES
    entries = (old.states_id, old.metadata_id)
    return not any(entry_damage(before.storage, before.commit, entry, thorough) for entry in entries)


def settle(request: Request, tokenizer: Any, old: Dataset | None, before: Snapshot) -> Request:
    """The request with its date, the names of its turn fields, and the meaning of its labels."""
    options, source, settings = request.options, request.source, request.settings
    kept = None if options.replace else old
    if kept and kept.metadata.label_means == "unknown" and not options.label_means:
        source.label_means = "unknown"

    fields: TurnFields | None = None
    if (settings.chat and source.kind != "responses") or source.kind == "completions":
        fields = TurnFields.beside(source.chains)
        if kept and fields.role not in kept.metadata.extra_types:
            say(
                f"{kept.title} has no fields {' and '.join(fields)}. --replace adds them, and reuses its states."
            )
            fields = None
        elif fields != TurnFields():
            source.notes.append(
                f"The data's own columns keep their names, so a turn's fields are {' and '.join(fields)}."
            )

    date = recorded = None
    if prints_date(tokenizer, settings):
        stored = old and (old.states.prompt.get("date") or _printed_date(old, before, tokenizer, request))
        date = settings.date or stored or DEFAULT_DATE
        recorded = None if kept and "date" not in kept.states.prompt and date == stored else date
        source.notes.append(
            f"The chat template prints the date, which is fixed at {date}; --chat-date sets it."
        )
    elif settings.date:
        source.notes.append("The chat template does not ask for the date, so --chat-date has no effect.")
    has_ids = bool(source.chains) and all(chain.input_ids for chain in source.chains)
    token_ids = kept.states.prompt.get("token_ids") if kept else has_ids or None
    settings = replace(settings, date=recorded, token_ids=token_ids)
    return replace(request, settings=settings, date=date, turn_fields=fields)


def _printed_date(old: Dataset, before: Snapshot, tokenizer: Any, request: Request) -> str | None:
    """The day of an ingest that did not record it, as its first prompt shows it."""
    if not old.states.prompt.get("chat"):
        return None
    created = datetime.datetime.fromisoformat(old.metadata.created).date()
    days = [created + datetime.timedelta(days=shift) for shift in _DAYS_TRIED]
    formats = date_formats(tokenizer, request.settings)
    try:
        prompt = before.chains(old)["prompt"][0].as_py()
    except (DamageError, NotFoundError):  # --repair is about to write the table again
        prompt = ""
    return max(days, key=lambda day: sum(day.strftime(form) in prompt for form in formats)).isoformat()
