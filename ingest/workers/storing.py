"""From a plan to a committed dataset: its states, its confidence, and the commit."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import DamageError, InputError, NotFiniteError, NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import Origin, StatesRecord
from featurestore.store import Store
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say
from featurestore.writing.baseline_scores import Scores, held_scores, with_extras, without_scores
from featurestore.writing.dataset_writer import DatasetWriter, NewDataset
from ingest.forward.confidence import FIELDS, Confidence
from ingest.forward.recording import Recordings
from ingest.models.devices import choose_device
from ingest.prompts.plan import Plan
from ingest.prompts.request import Request
from ingest.workers import jobs, tasks
from ingest.workers.responding import Written, p_true_of


def store(
    request: Request, plan: Plan, states: StatesRecord, notes: dict[str, Any], written: Written | None
) -> tuple[str, int]:
    """The status, and how many chains went through the model. `written` is from `ingest generate`."""
    options, old, before = request.options, request.old, request.before
    if not options.scheduler:
        choose_device(options.device)
    new = _new_dataset(request, plan, states, notes)
    writer = DatasetWriter(Store(before.storage.url, create=True).storage, new, options.replace)
    was_stored = old is not None and writer.matches(old)
    was_whole = old is not None and was_stored and request.is_whole(old)
    confidence = _held_confidence(request, new.confidence)
    checkpoints, computed = None, 0
    if new.confidence and confidence is None:
        checkpoints = jobs.Checkpoints.claim(writer.storage, f"confidence of {new.name!r}", new.confidence)
    if not was_whole:
        computed, by_block = _fill(
            request, plan, writer, checkpoints, written.recordings if written else None
        )
        if by_block:
            confidence = np.concatenate([by_block[block] for block in sorted(by_block)])
    fields = {} if confidence is None else dict(zip(FIELDS, confidence.T, strict=True))
    examples = with_extras(new.examples, [], fields, kept=request.source.measured)
    scores = _held_scores(request, old, new) if old and not was_whole else {}
    if written and not was_whole and "p_true" not in scores:
        scores |= _p_true(request, plan, new, written, checkpoints)
    landed = writer.commit(examples, written.files(plan) if written else {}, scores)
    if checkpoints:
        checkpoints.release()
    return "stored" if landed else "repaired" if was_stored and not was_whole else "unchanged", computed


def _fill(
    request: Request,
    plan: Plan,
    writer: DatasetWriter,
    checkpoints: jobs.Checkpoints | None,
    recordings: Recordings | None,
) -> tuple[int, dict[int, Confidence]]:
    """Write the blocks that are lacking. Returns how many chains were run and, with `checkpoints`, the confidence."""
    array, states = writer.array, writer.new.states
    unwritten, damaged = writer.pending_blocks()
    saved = checkpoints.read() if checkpoints else {}
    measured = {
        int(name): np.frombuffer(data, "<f8").reshape(-1, len(FIELDS))
        for name, data in saved.items()
        if name.isdigit()
    }
    unmeasured = frozenset(range(array.n_blocks) if checkpoints else ()) - set(measured)
    pending = sorted({*unwritten, *damaged, *unmeasured})
    if not pending:
        return 0, measured
    if len(pending) < array.n_blocks:
        verb = "Resuming" if writer.is_new or checkpoints else "Repairing"
        say(f"{verb}: {array.n_blocks - len(pending)} of {array.n_blocks} blocks are already finished.")
    # Confidence needs a pass, whatever states the store holds.
    donors = [] if checkpoints else tasks.find_held(request.before, plan, states)
    held = [item for item in donors if item.dataset.states_id != array.entry]
    (longest,) = plan.items(np.flatnonzero(plan.chain_of == np.argmax(np.diff(plan.ids.edges))))
    filler = tasks.Filler(
        array.storage.url, array.entry, states, request.model, longest, checkpoints, recordings
    )
    work = partial(tasks.tasks, plan, array, pending, damaged, held, unmeasured - {*unwritten, *damaged})
    n_rows, first_rows = sum(len(array.rows_of(block)) for block in pending), []
    try:
        for computed, by_block in jobs.results(
            jobs.Work.of(request), filler, work, request.name, n_rows, "examples"
        ):
            first_rows += computed
            measured |= by_block
    except (InputError, NotFoundError) as error:
        # NaN would come again, so nothing is worth keeping. Any other fault leaves finished blocks to resume.
        if isinstance(error, NotFiniteError) or len(array.unwritten_blocks()) == array.n_blocks:
            writer.discard()
            if checkpoints:
                checkpoints.release()
        raise
    return len(np.unique(plan.chain_of[first_rows])), measured


def _new_dataset(request: Request, plan: Plan, states: StatesRecord, notes: dict[str, Any]) -> NewDataset:
    source, old, confidence = request.source, request.old, None
    skipped = [asdict(row) for row in source.bad]
    notes = {"request": request.key, "notes": request.told + plan.warnings, "skipped": skipped, **notes}
    notes |= {"target": source.target} if source.target else {}
    if plan.scored is not None:
        scored = hashlib.sha256(plan.scored.astype("<i8").tobytes()).hexdigest()
        confidence = digest(states.fingerprint, scored, source.measured)
    new = NewDataset(
        request.name,
        request.ref.name,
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
    notes |= {"judges": old.metadata.judges} if old.metadata.judges else {}
    return replace(
        new, examples=without_scores(request.before, old), label_means=old.metadata.label_means, notes=notes
    )


def _p_true(
    request: Request, plan: Plan, new: NewDataset, written: Written, checkpoints: jobs.Checkpoints | None
) -> dict[str, Scores]:
    """Responses that came without it are asked about, unless that alone would load the weights.

    `checkpoints` are those of the confidence, and None if the store held that.
    """
    for dataset in request.before.datasets:
        if held := _held_scores(request, dataset, new).get("p_true"):
            return {"p_true": held}
    asking, hashes, values = p_true_of(request), plan.chains["tokens_hash"].to_pylist(), dict(written.p_true)
    if asking is None:
        return {}
    missing = {key: np.append(plan.ids[at], asking.ids) for at, key in enumerate(hashes) if key not in values}
    if missing and not checkpoints:
        say(f"These responses have no p_true. `ingest baselines {new.name} --only p_true` adds it.")
        return {}
    if missing and checkpoints:
        values |= jobs.resumed(jobs.Work.of(request), asking, missing, checkpoints, "p_true", "responses")
    return {"p_true": asking.scores([values[hashes[chain]] for chain in plan.chain_of])}


def _held_scores(request: Request, old: Dataset, new: NewDataset) -> dict[str, Scores]:
    """Baselines see no labels, so they hold for any dataset that has the same rows."""
    before = request.before
    if old.states.fingerprint == new.states.fingerprint:
        with suppress(DamageError, NotFoundError):  # then they are lost
            if before.examples(old)["text_hash"].equals(new.examples["text_hash"]):
                return held_scores(before, old)
    return {}


def _held_confidence(request: Request, key: str | None) -> Confidence | None:
    """That of any stored dataset with the same states and scored tokens."""
    for dataset in request.before.datasets:
        if key and dataset.metadata.confidence == key:
            with suppress(DamageError, NotFoundError):  # then it is computed
                rows = map(json.loads, request.before.examples(dataset)["extra"].to_pylist())
                return np.array([[row[name] for name in FIELDS] for row in rows], dtype=np.float64)
    return None
