"""One ingest: what was asked for, what the store has under its name, and the plan that follows from both."""

from __future__ import annotations

import hashlib
import os
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, InputError, NotFoundError, emit
from featurestore.storage import commits, datasets, objects, records
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import say
from featurestore.utils.version import __version__, versions
from featurestore.writing.dataset_writer import states_record
from featurestore.writing.maintenance import entry_damage
from ingest.datasets import builtin
from ingest.datasets.sources import source_hash
from ingest.layouts.chains import BadRow, Source, refuse
from ingest.models.identity import TOKENIZER_FILES
from ingest.models.resolver import choose_dtype, choose_model
from ingest.options import IngestOptions, RunOptions, as_flags
from ingest.prompts.chats.template import DEFAULT_DATE, prints_date
from ingest.prompts.plan import Plan, make_plan
from ingest.prompts.settings import PromptSettings, TurnFields

if TYPE_CHECKING:
    from ingest.models.loading import Model

# A repeated ingest reads a dataset up to this size back to check it. A larger one waits for --repair.
_ALWAYS_CHECKED_BYTES = 2**30
_CALLER = 5  # frames from a warning in `plan` to the caller of `run`


class Request:
    """Making one imports no torch, so a repeat of a stored ingest is known at once.

    Attributes:
        before: The store as it was when the ingest began.
        old: Its dataset of this name and model, if there is one.
        key: A hash by which a repeat is known without tokenising, or None if that cannot be.
    """

    def __init__(
        self,
        source: Source,
        settings: PromptSettings,
        location: str,
        model: Any,
        tokenizer: Any,
        options: RunOptions,
    ) -> None:
        if options.show_prompt and not options.dry_run:
            raise InputError("--show-prompt is part of a dry run. Add --dry-run, or leave it out.")
        if not (options.name or source.name):
            raise InputError("Data from Python needs a name for its dataset. Pass name=.")
        self.name, storage = datasets.check_name(options.name or source.name or ""), objects.connect(location)
        # The store is not created until there is something to write to it.
        self.before = Snapshot(
            storage, commits.latest(storage) if commits.exists(storage) else commits.Commit()
        )
        self.ref = ref = choose_model(model, tokenizer, options, self.before.datasets, self.name)
        self.old = old = self.before.find(self.name, ref.name)
        if old and ref.is_hooked and not options.replace:
            raise ConflictError(
                f"{old.title} is already stored, and whether the model had the same hooks then cannot be told. "
                "Pass replace=True to compute it again, or choose another name."
            )
        if old and old.metadata.confidence:  # once a dataset has it, it keeps it
            options = options.model_copy(update={"confidence": True})
        self.source, self.settings, self.options, self.told = source, settings, options, list[str]()
        peers = [old] if old else [item for item in self.before.datasets if item.model == ref.name]
        self.dtype = choose_dtype(ref, options, peers)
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
        self.key = files and digest(__version__, ref.weights_id, files, self.dtype, content, labels, asked)

    @cached_property
    def model(self) -> Model:
        from ingest.models.loading import Model

        options = self.options
        return Model(self.ref, self.dtype, options.device, options.attention, options.batch_tokens)

    def is_whole(self, old: datasets.Dataset) -> bool:
        size = old.states.n_rows * len(old.layers) * old.states.width * 4
        thorough = self.options.repair or size <= _ALWAYS_CHECKED_BYTES
        storage, commit = self.before.storage, self.before.commit
        return not any(
            entry_damage(storage, commit, entry, thorough) for entry in (old.states_id, old.metadata_id)
        )

    def tell(self) -> None:
        """Say the source's new notes, and keep them for the dataset's record."""
        for note in self.source.notes[len(self.told) :]:
            self.told.append(note)
            say(note)

    def settle(self) -> None:
        """Fill in the layers and the date, which depend on the model and its tokenizer."""
        site, chains, given_date = self.options.site, self.source.chains, self.settings.date
        if self.model.shape.is_encoder:
            self._settle_encoder()
        possible = range(0 if site == "residual" else 1, self.model.shape.last_layer + 1)
        self.layers = sorted(self.options.layers or possible)
        if absent := [layer for layer in self.layers if layer not in possible]:
            raise NotFoundError(
                f"The model has {site} layers {format_layers(possible)}, not layer {format_layers(absent)}. "
                "Change --layers."
            )
        has_ids = bool(chains) and all(chain.input_ids for chain in chains)
        self.settings = replace(self.dated(self.settings), token_ids=has_ids or None)
        if date := self.settings.date:
            self.source.notes.append(
                f"The chat template prints the date, which is fixed at {date}; --chat-date sets it."
            )
        elif given_date:
            self.source.notes.append(
                "The chat template does not ask for the date, so --chat-date has no effect."
            )

    def _settle_encoder(self) -> None:
        if self.options.confidence or self.options.site != "residual":
            raise InputError(
                f"{self.ref.name} is an encoder, so it writes nothing, and only its hidden states can be read. "
                "Use `ingest run` without --confidence and --site, or choose a decoder."
            )
        self.source.notes.append("The model is an encoder, so each state has seen its chain's whole text.")

    def dated(self, settings: PromptSettings) -> PromptSettings:
        """With the day that the chat template is told, if it asks."""
        date = settings.date or (self.old and self.old.states.prompt.get("date")) or DEFAULT_DATE
        return replace(settings, date=date if prints_date(self.model.tokenizer, settings) else None)

    def plan(self) -> Plan:
        """Takes the source's chains, and adds those that cannot be read to its bad rows."""
        source, name, model, settings = self.source, self.name, self.model, self.settings
        has_turns = (settings.chat and source.kind != "responses") or source.kind == "completions"
        turn_fields = TurnFields.beside(source.chains) if has_turns else None
        if turn_fields and turn_fields != TurnFields():
            source.notes.append(
                f"The data's own columns keep their names, so a turn's fields are {' and '.join(turn_fields)}."
            )
        # Each chain leaves the source as it is used, so that no text is held both there and in the plan.
        source.chains.reverse()
        chains = (source.chains.pop() for _ in range(len(source.chains)))
        plan = make_plan(
            chains,
            settings,
            model.tokenizer,
            model.shape,
            name,
            self.ref.name,
            turn_fields,
            self.options.confidence,
        )
        source.bad = sorted(source.bad + plan.bad, key=BadRow.place)
        # Before a refusal too, whose cause one of them may name.
        emit(source.warnings + plan.warnings, _CALLER)
        if source.bad and not (self.options.skip_bad and len(plan.examples)):
            raise refuse(source.bad)
        self.tell()
        emit([f"Skipped {row.origin}: {row.reason}" for row in source.bad[:10]], _CALLER)
        if len(source.bad) > 10:
            emit([f"Skipped {len(source.bad)} rows in all. `featurestore show {name}` lists them."], _CALLER)
        labels = plan.examples["label"].to_numpy()
        meaning = (
            source.label_means if source.label_means != "unknown" else "unknown: say what with --label-means"
        )
        counts = (
            f"; {(labels == 1).sum()} labelled 1, {(labels == 0).sum()} labelled 0. Label 1 means {meaning}"
        )
        say(f"{name}: {len(labels)} examples in {len(plan.chains)} chains{'' if source.target else counts}.")
        return plan

    def states(self, plan: Plan, **more: str) -> records.StatesRecord:
        """The record of the plan's states."""
        if self.ref.is_hooked:  # what a hook does cannot be hashed, so they get a mark that no others share
            more["hooks"] = uuid.uuid4().hex
        return states_record(
            n_rows=len(plan.examples),
            layers=self.layers,
            width=self.model.shape.width,
            content=plan.content(),
            weights_id=self.ref.weights_id,
            dtype=self.dtype,
            site=self.options.site,
            prompt=self.settings.record(),
            last_layer=self.model.shape.last_layer,
            source=self.ref.source,
            versions=versions("torch", "transformers"),
            **more,
        )


# These say where and how a run goes, and not what it stores.
_LEFT_OUT = {"device", "batch_tokens", "workers", "scheduler", "replace", "repair", "dry_run", "show_prompt"}


def _text(value: Any) -> str:
    """A path may hold bytes that are not text."""
    return os.fsencode(value).decode(errors="replace")


def command_of(request: Request, verb: str, data: Any, asked: IngestOptions) -> dict[str, Any]:
    """The command that makes the dataset again, and its files. They are no part of a fingerprint.

    The commit, dtype, `n` and seed are spelt out, as their defaults may change.
    """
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
