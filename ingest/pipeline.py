"""`ingest run`: from labelled text to a committed dataset."""

from __future__ import annotations

import time
import uuid
import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from featurestore import __version__
from featurestore.dataset import Dataset, check_name
from featurestore.disk import commits
from featurestore.disk.commits import Record
from featurestore.disk.storage import connect
from featurestore.disk.writing import DatasetWriter, NewDataset, states_record
from featurestore.errors import FeatureStoreWarning, InputError, NotFoundError, needs_extra
from featurestore.maintenance import entry_damage
from featurestore.opening import local_location
from featurestore.options import takes
from featurestore.progress import progress, say
from featurestore.snapshot import Snapshot
from featurestore.store import Store
from featurestore.util import digest, format_layers, versions
from ingest import identity, preview, sources
from ingest.chains import BadRow, Source, refuse
from ingest.identity import ModelRef
from ingest.options import RunOptions
from ingest.prompts import PromptSettings

if TYPE_CHECKING:
    from ingest.loading import Shape
    from ingest.plan import Plan

# A repeated ingest reads a dataset up to this size back to check it. A larger one waits for --repair.
_ALWAYS_CHECKED_BYTES = 2**30
_GENERATED_CHAINS = 400


@dataclass(frozen=True)
class IngestResult:
    dataset: str
    model: str
    status: str  # stored, unchanged, repaired or dry-run
    n_examples: int
    n_chains: int
    layers: list[int]
    width: int
    label_means: str
    computed_chains: int = 0
    reused_chains: int = 0  # held by the store, or finished by an interrupted run
    skipped: list[dict[str, str]] = field(default_factory=list)
    disk_bytes: int = 0  # an estimate
    tokens: list[dict[str, Any]] = field(default_factory=list, repr=False)  # of a dry run


@takes(RunOptions)
def run(
    dataset: Any, *, store: Any = None, model: Any = None, tokenizer: Any = None, **options: Any
) -> IngestResult:
    """Run a model over a dataset once, and store its states.

    `dataset` is a built-in name, a file, a list of dicts, a pandas or Arrow table, or a Hugging Face Dataset.
    `model` is a hub id, a folder, or a loaded transformers model, with its `tokenizer` if that is not found.
    """
    with needs_extra("ingest"):
        return _Ingest(dataset, local_location(store), RunOptions.of(options)).run(model, tokenizer)


class _Ingest:
    def __init__(self, data: Any, location: str, options: RunOptions) -> None:
        self.options = options
        self.storage = connect(location)
        # The store is not created until there is something to write to it.
        commit = commits.latest(self.storage) if commits.exists(self.storage) else commits.Commit()
        self.before = Snapshot(self.storage, commit)
        self.source: Source = sources.load_source(data, options)
        self.settings: PromptSettings = sources.prompt_settings(self.source, options)
        if not (options.name or self.source.name):
            raise InputError("Data from Python needs a name for its dataset. Pass name=.")
        self.name = check_name(options.name or self.source.name or "")
        self.loaded_model: Any = None

    def run(self, model: Any, tokenizer: Any) -> IngestResult:
        options = self.options
        ref = self._model(model, tokenizer)
        old = self.before.find(self.name, ref.name)
        dtype = self._dtype(ref, old)
        request = self._request(ref, dtype)
        if (
            old
            and request
            and old.metadata.get("request") == request
            and not options.dry_run
            and self._is_whole(old)
        ):
            if self.source.bad and not options.skip_bad:
                raise refuse(self.source.bad)
            Store(self.storage.url)._committed()  # its writer may have died just after the commit
            say(f"{old.title} is already stored, with the same content and settings. Nothing to do.")
            return self._result(ref, old.states, old.metadata["n_chains"], "unchanged")

        from ingest import loading

        shape = loading.shape_of(loading.load_config(ref))
        layers, tokenizer = self._layers(shape), loading.load_tokenizer(ref)
        if not self.source.chains:
            self._generate(ref, dtype, tokenizer)
        plan = self._plan(ref, tokenizer, shape)
        states = states_record(
            n_rows=len(plan.examples),
            layers=layers,
            width=shape.width,
            content=plan.content(),
            weights_id=ref.weights_id,
            dtype=dtype,
            site=options.site,
            prompt=self.settings.record(),
            last_layer=shape.n_blocks,
            source=ref.source,
            versions=versions("torch", "transformers"),
            **self._hooks(ref, old),
        )
        if options.dry_run:
            result = self._result(ref, states, len(plan.chains), "dry-run")
            return replace(result, tokens=preview.chosen_tokens(plan, tokenizer))
        result = self._store(ref, plan, states, request, old)
        del plan  # the catalog needs as much memory again
        Store(self.storage.url)._committed()
        return result

    def _model(self, model: Any, tokenizer: Any) -> ModelRef:
        options = self.options
        named = [item for item in self.before.datasets if isinstance(model, str) and item.model == model]
        # A name that only the store knows, such as one from --model-name, means what it meant before.
        alias = named and named[0].states["source"] and named[0].states["source"]["model"] != model
        if model is None or alias:
            if known := identity.store_model(named or self.before.datasets):
                say(f"Using {known.model}, the store's model.")
                ref = identity.recorded(options.model_name or known.model, known.states["source"])
                if not (options.revision or options.adapter):
                    return ref
                model = known.states["source"]["model"]
            else:
                model, reason = identity.default_model(options.device)
                say(f"Using {model}: {reason}.")
        return identity.identify(model, tokenizer, options.revision, options.adapter, options.model_name)

    def _dtype(self, ref: ModelRef, old: Dataset | None) -> str:
        """By default what the store has, so that a change of device alone changes nothing."""
        if ref.loaded:
            actual = str(ref.loaded[0].dtype).removeprefix("torch.")
            if self.options.dtype not in (None, actual) or self.options.device:
                raise InputError(
                    "A loaded model runs as it is. Move it with model.to(…), not dtype= or device=."
                )
            return actual
        peers = [old] if old else [item for item in self.before.datasets if item.model == ref.name]
        if dtype := self.options.dtype or next(
            (p.states["dtype"] for p in peers if p.states["source"]), None
        ):
            return str(dtype)
        from ingest.devices import default_dtype

        return default_dtype(self.options.device)

    def _request(self, ref: ModelRef, dtype: str) -> str | None:
        """A hash of all that was asked for, by which a repeat is known before torch is even imported."""
        if (tokenizer_id := ref.tokenizer_id()) is None:
            return None
        options, source = self.options, self.source
        content = (
            sources.source_hash(source) if source.chains else (options.n, options.seed, options.temperature)
        )
        asked = (options.site, sorted(options.layers or ()), options.skip_bad, self.settings.record())
        return digest(__version__, ref.weights_id, tokenizer_id, dtype, content, source.label_means, asked)

    def _hooks(self, ref: ModelRef, old: Dataset | None) -> dict[str, str]:
        """What a hook does cannot be hashed, so states made under one get a mark that no others share."""
        from ingest.anatomy import has_hooks

        is_hooked = ref.loaded is not None and has_hooks(ref.loaded[0])
        if old is None or self.options.replace:
            return {"hooks": uuid.uuid4().hex} if is_hooked else {}
        if is_hooked or "hooks" in old.states:
            warnings.warn(
                f"{old.title} is already stored, and whether the model had the same hooks then cannot be told. "
                "Pass replace=True to compute it again, or choose another name.",
                FeatureStoreWarning,
                stacklevel=4,
            )
        return {"hooks": old.states["hooks"]} if "hooks" in old.states else {}

    def _is_whole(self, old: Dataset) -> bool:
        thorough = (
            self.options.repair
            or old.states["n_rows"] * len(old.layers) * old.states["width"] * 4 <= _ALWAYS_CHECKED_BYTES
        )
        entries = (old.states_id, old.metadata_id)
        return not any(entry_damage(self.storage, self.before.commit, entry, thorough) for entry in entries)

    def _layers(self, shape: Shape) -> list[int]:
        possible = range(0 if self.options.site == "residual" else 1, shape.n_blocks + 1)
        layers = sorted(self.options.layers or possible)
        if absent := [layer for layer in layers if layer not in possible]:
            raise NotFoundError(
                f"The model has {self.options.site} layers {format_layers(possible)}, not layer "
                f"{format_layers(absent)}. Change --layers."
            )
        return layers

    def _generate(self, ref: ModelRef, dtype: str, tokenizer: Any) -> None:
        from ingest import loading
        from ingest.builtin.generated import cot_generated

        options, n = self.options, self.options.n or _GENERATED_CHAINS
        model = self.loaded_model = loading.load_model(ref, options.device, dtype)
        loading.require_head(model)
        with loading.evaluating(model), progress("Generating", n, "chains") as advance:
            self.source = cot_generated(model, tokenizer, n, options.seed, options.temperature, advance)
        if not self.source.chains:
            raise InputError(f"{self.source.notes[0]} None is left: choose a more capable model.")

    def _plan(self, ref: ModelRef, tokenizer: Any, shape: Shape) -> Plan:
        from ingest.plan import make_plan

        source = self.source
        plan = make_plan(source.chains, self.settings, tokenizer, shape, self.name, ref.name)
        source.bad = sorted(source.bad + plan.bad, key=BadRow.place)
        if source.bad and not (self.options.skip_bad and len(plan.examples)):
            raise refuse(source.bad)
        for note in source.notes:
            say(note)
        skipped = [f"Skipped {row.origin}: {row.reason}" for row in source.bad[:10]]
        if len(source.bad) > 10:
            skipped.append(
                f"Skipped {len(source.bad)} rows in all. `featurestore show {self.name}` lists them."
            )
        for message in source.warnings + skipped:
            warnings.warn(message, FeatureStoreWarning, stacklevel=4)
        labels = plan.examples["label"].to_numpy()
        meaning = (
            source.label_means if source.label_means != "unknown" else "unknown: say what with --label-means"
        )
        say(
            f"{self.name}: {len(labels)} examples in {len(plan.chains)} chains; {(labels == 1).sum()} labelled 1, "
            f"{(labels == 0).sum()} labelled 0. Label 1 means {meaning}."
        )
        return plan

    def _store(
        self, ref: ModelRef, plan: Plan, states: Record, request: str | None, old: Dataset | None
    ) -> IngestResult:
        from ingest.devices import choose_device
        from ingest.execution import fill

        if not self.options.scheduler:
            choose_device(self.options.device)
        began, source = time.monotonic(), self.source
        notes = {"request": request, "notes": source.notes, "skipped": [asdict(row) for row in source.bad]}
        new = NewDataset(self.name, ref.name, states, plan.examples, plan.chains, source.label_means, notes)
        Store(self.storage.url, create=True)
        writer = DatasetWriter(self.storage, new, self.options.replace)
        was_stored = old is not None and old.metadata["fingerprint"] == writer.fingerprint
        was_whole = old is not None and was_stored and self._is_whole(old)
        computed = 0 if was_whole else fill(writer, plan, ref, self.before, self.options, self.loaded_model)
        landed = writer.commit()

        n_chains, title = len(plan.chains), f"Dataset {self.name!r} of {ref.name}"
        status = "stored" if landed else "repaired" if was_stored and not was_whole else "unchanged"
        if status != "unchanged":
            say(
                f"{title} is {status}: {states['n_rows']} × {len(states['layers'])} × {states['width']} in "
                f"{time.monotonic() - began:.1f} s. Computed {computed} chains and reused {n_chains - computed}."
            )
        else:
            say(
                f"{title} is already stored" + (". Nothing to do." if was_stored else ", by another process.")
            )
        result = self._result(ref, states, n_chains, status)
        return replace(result, computed_chains=computed, reused_chains=n_chains - computed)

    def _result(self, ref: ModelRef, states: Record, n_chains: int, status: str) -> IngestResult:
        return IngestResult(
            dataset=self.name,
            model=ref.name,
            status=status,
            n_examples=states["n_rows"],
            n_chains=n_chains,
            layers=states["layers"],
            width=states["width"],
            label_means=self.source.label_means,
            reused_chains=n_chains if status == "unchanged" else 0,
            skipped=[asdict(row) for row in self.source.bad],
            disk_bytes=preview.disk_bytes(states),
        )
