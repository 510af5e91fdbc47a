"""What one ingest was asked for, with every default settled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from featurestore.utils.hashing import digest
from featurestore.utils.version import __version__
from ingest.datasets.sources import source_hash
from ingest.layouts.chains import Source
from ingest.models.identity import TOKENIZER_FILES, ModelRef
from ingest.options import RunOptions
from ingest.prompts.settings import PromptSettings, TurnFields


@dataclass(frozen=True)
class Request:
    name: str
    source: Source
    settings: PromptSettings
    model: ModelRef
    dtype: str
    options: RunOptions
    key: str | None  # a hash by which a repeat is known without tokenising; None for a model in memory
    # These two depend on the tokenizer and on what is stored, and are set by `repeats.settle`.
    date: str | None = None  # the one to render with, which `settings` has too unless it goes unrecorded
    turn_fields: TurnFields | None = None
    outcomes: dict[str, int] | None = None  # of grading, for `generate`
    generation: dict[str, Any] | None = None  # its grader and defaults
    made_by: dict[str, Any] | None = None  # the command, and the hashes of its files

    @classmethod
    def of(
        cls,
        name: str,
        source: Source,
        settings: PromptSettings,
        model: ModelRef,
        dtype: str,
        options: RunOptions,
    ) -> Request:
        key = None
        if (tokenizer_id := model.files_id(TOKENIZER_FILES)) is not None:
            content: object = (
                source_hash(source) if source.chains else (options.n, options.seed, options.temperature)
            )
            asked = (options.site, sorted(options.layers or ()), options.skip_bad, settings.record())
            content = (content, source.target.stored()) if source.target else content
            key = digest(
                __version__, model.weights_id, tokenizer_id, dtype, content, source.label_means, asked
            )
        return cls(name, source, settings, model, dtype, options, key)
