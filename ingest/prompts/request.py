"""What one ingest was asked for, and what the store already has under its name. Nothing here needs torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, InputError
from featurestore.storage import commits
from featurestore.storage.datasets import Dataset, check_name
from featurestore.storage.objects import connect
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say
from featurestore.utils.version import __version__
from featurestore.writing.maintenance import entry_damage
from ingest.datasets.sources import source_hash
from ingest.layouts.chains import Source
from ingest.models.defaults import choose_dtype, choose_model
from ingest.models.handle import ModelHandle
from ingest.models.identity import TOKENIZER_FILES
from ingest.options import RunOptions
from ingest.prompts.settings import PromptSettings

# A repeated ingest reads a dataset up to this size back to check it. A larger one waits for --repair.
_ALWAYS_CHECKED_BYTES = 2**30


@dataclass(frozen=True)
class Request:
    name: str
    source: Source
    settings: PromptSettings
    model: ModelHandle
    options: RunOptions
    before: Snapshot
    old: Dataset | None
    key: str | None  # a hash by which a repeat is known without tokenising; None if that cannot be
    told: list[str] = field(default_factory=list)

    def tell(self) -> None:
        """Say the source's new notes, and keep them for the dataset's record."""
        while self.source.notes:
            self.told.append(self.source.notes.pop(0))
            say(self.told[-1])

    def is_whole(self, old: Dataset) -> bool:
        size = old.states.n_rows * len(old.layers) * old.states.width * 4
        thorough = self.options.repair or size <= _ALWAYS_CHECKED_BYTES
        storage, commit = self.before.storage, self.before.commit
        return not any(
            entry_damage(storage, commit, entry, thorough) for entry in (old.states_id, old.metadata_id)
        )


def make_request(
    source: Source, settings: PromptSettings, location: str, model: Any, tokenizer: Any, options: RunOptions
) -> Request:
    if options.show_prompt and not options.dry_run:
        raise InputError("--show-prompt is part of a dry run. Add --dry-run, or leave it out.")
    if not (options.name or source.name):
        raise InputError("Data from Python needs a name for its dataset. Pass name=.")
    name, storage = check_name(options.name or source.name or ""), connect(location)
    # The store is not created until there is something to write to it.
    before = Snapshot(storage, commits.latest(storage) if commits.exists(storage) else commits.Commit())
    ref = choose_model(model, tokenizer, options, before.datasets, name)
    old = before.find(name, ref.name)
    if old and ref.is_hooked and not options.replace:
        raise ConflictError(
            f"{old.title} is already stored, and whether the model had the same hooks then cannot be told. "
            "Pass replace=True to compute it again, or choose another name."
        )
    if old and old.metadata.confidence:  # once a dataset has it, it keeps it
        options = options.model_copy(update={"confidence": True})
    dtype = choose_dtype(
        ref, options, [old] if old else [item for item in before.datasets if item.model == ref.name]
    )
    content = source_hash(source) if source.chains else (options.n, options.seed, options.temperature)
    labels = (source.label_means, source.target and source.target.stored())
    asked = (
        options.site,
        sorted(options.layers or ()),
        options.skip_bad,
        options.confidence,
        settings.record(),
    )
    files = ref.files_id(TOKENIZER_FILES)
    key = files and digest(__version__, ref.weights_id, files, dtype, content, labels, asked)
    handle = ModelHandle(ref, dtype, options.device, options.attention, options.batch_tokens)
    return Request(name, source, settings, handle, options, before, old, key)
