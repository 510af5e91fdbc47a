"""From a plan to a committed dataset: its states, its confidence, and the commit."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import FeatureStoreWarning
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import Origin, StatesRecord
from featurestore.store import Store
from featurestore.utils.hashing import digest
from featurestore.writing.dataset_writer import DatasetWriter, NewDataset
from ingest.prompts.confidence_fields import held_confidence, with_confidence
from ingest.prompts.plan import Plan
from ingest.prompts.repeats import is_whole
from ingest.prompts.request import Request
from ingest.workers.checkpoints import Checkpoints
from ingest.workers.fill import fill


def store(
    request: Request,
    plan: Plan,
    states: StatesRecord,
    before: Snapshot,
    weights: Any,
    files: Mapping[str, bytes],
) -> tuple[str, int]:
    """The status, and how many chains went through the model. `files` go into the states' entry."""
    options, old = request.options, before.find(request.name, request.model.name)
    new = _new_dataset(request, plan, states, old, before)
    writer = DatasetWriter(Store(before.storage.url, create=True).storage, new, options.replace)
    was_stored = old is not None and writer.matches(old)
    was_whole = old is not None and was_stored and is_whole(old, before, options)
    confidence = held_confidence(before, new.confidence) if new.confidence else None
    checkpoints = None
    if new.confidence and confidence is None:
        checkpoints = Checkpoints.claim(writer.storage, f"confidence of {new.name!r}", new.confidence)
    computed = 0
    if not was_whole:
        computed, measured = fill(writer, plan, request.model, before, options, weights, checkpoints)
        confidence = measured if checkpoints else confidence
    examples = new.examples
    if confidence is not None:
        examples, cautions = with_confidence(examples, confidence, request.source.measured)
        for message in cautions:
            warnings.warn(message, FeatureStoreWarning, stacklevel=4)
    landed = writer.commit(examples, files)
    if checkpoints:
        checkpoints.release()
    return "stored" if landed else "repaired" if was_stored and not was_whole else "unchanged", computed


def _new_dataset(
    request: Request, plan: Plan, states: StatesRecord, old: Dataset | None, before: Snapshot
) -> NewDataset:
    source, confidence = request.source, None
    notes: dict[str, Any] = {
        "request": request.key,
        "made_by": request.made_by,
        "notes": source.notes + plan.warnings,
        "skipped": [asdict(row) for row in source.bad],
    }
    notes |= {"responses": request.outcomes, "generation": request.generation} if request.outcomes else {}
    notes |= {"target": source.target} if source.target else {}
    if plan.scored is not None:
        scored = hashlib.sha256(plan.scored.astype("<i8").tobytes()).hexdigest()
        confidence = digest(states.fingerprint, scored, source.measured)
    new = NewDataset(
        request.name,
        request.model.name,
        states,
        plan.examples,
        plan.chains,
        source.label_means,
        notes,
        confidence,
    )
    if old is None or old.metadata.confidence or not confidence or request.options.replace:
        return new
    origin = old.metadata.relabelled
    if origin is None or origin.fingerprint != new.fingerprint(with_confidence=False):
        return new
    # The fields are added to the rows as `relabel` left them, and a repeat of this request still finds them stored.
    origin = Origin(fingerprint=new.fingerprint(), request=request.key)
    notes = notes | {"request": None, "notes": old.metadata.notes, "relabelled": origin}
    return replace(new, examples=before.examples(old), label_means=old.metadata.label_means, notes=notes)
