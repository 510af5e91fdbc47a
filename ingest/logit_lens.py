"""`ingest lens`: what the model would say next if each layer were its last."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, NotFiniteError, needs_extra
from featurestore.opening import StoreLike, open_local
from featurestore.options import comma_separated
from featurestore.storage.commits import now
from featurestore.storage.datasets import Dataset
from featurestore.storage.entries import to_parquet
from featurestore.storage.records import LensRecord
from featurestore.utils.progress import progress
from featurestore.writing.maintenance import entry_damage
from featurestore.writing.small_entries import write_derived
from ingest.models import identity, matching

if TYPE_CHECKING:
    from featurestore.storage.states import Floats

TOP = 50


def lens(
    dataset: str | list[str],
    *,
    store: StoreLike = None,
    model: Any = None,
    tokenizer: Any = None,
    device: str | None = None,
    replace: bool = False,
) -> dict[str, str]:
    """Store each example's 50 likeliest next tokens at each layer, from the stored states alone.

    Args:
        dataset: A stored dataset, or several.
        store: Where they are.
        model: Which of the store's models, or the loaded model that made the states.
        tokenizer: That of a loaded model.
        device: cpu, mps, cuda, cuda:N or spread. Default: best.
        replace: Compute a stored lens again.

    Returns:
        `stored` or `unchanged` for each dataset.

    Raises:
        InputError: If the states are not of the residual stream, or not of these weights.
    """
    repository = open_local(store)
    snapshot = repository.snapshot()
    given = None
    if not (model is None or isinstance(model, str)):
        known = [(item.states.weights_id, item.states.source) for item in snapshot.datasets]
        given = matching.matched(identity.identify(model, tokenizer), known)
    candidates = [d for d in snapshot.datasets if not given or d.states.weights_id == given.weights_id]
    if given and not candidates:
        raise InputError(
            "No dataset of the store was made with this model's weights. Ingest one with it first."
        )
    named = model if isinstance(model, str) else None
    datasets = [
        slices.one_dataset(candidates, name.strip(), named) for name in comma_separated(dataset).split(",")
    ]
    statuses, loaded = {}, {}
    for item in datasets:
        if item.states.site != "residual":
            raise InputError(
                f"{item.title} holds {item.states.site} outputs, and the output head reads the residual "
                "stream. Ingest it with --site residual."
            )
        held = snapshot.derived(LensRecord, item.states_id)
        is_held = held and not any(entry_damage(snapshot.storage, snapshot.commit, entry) for entry in held)
        statuses[item.name] = "unchanged" if is_held and not replace else "stored"
        if statuses[item.name] == "unchanged":
            continue
        ref = given or identity.recorded(item.model, item.states.source, item.states.weights_id)
        if ref.weights_id != item.states.weights_id:
            raise InputError(
                f"The weights of {item.model} have changed since {item.name} was stored. Ingest it again."
            )
        with needs_extra("ingest"):
            from ingest.models import inference, loading

            if (key := (ref.weights_id, item.states.dtype)) not in loaded:
                loaded = {key: loading.load_model(ref, device, item.states.dtype)}
            inference.require_head(loaded[key])
            with inference.evaluating(loaded[key]):
                _store(snapshot, item, loaded[key])
        repository.refresh()
    return statuses


def _reader(model: Any) -> Callable[[Floats, bool], Any]:
    """From states, and whether they have had the final norm, to logits."""
    import torch

    from ingest.models.anatomy import Anatomy
    from ingest.models.devices import device_of
    from ingest.models.head import output_head

    anatomy = Anatomy(model)
    norm, head = anatomy.part(anatomy.decoder, "final norm"), output_head(anatomy)
    device = device_of(model.get_output_embeddings())

    def logits(states: Floats, is_normed: bool) -> Any:
        hidden = torch.from_numpy(states).to(device, model.dtype)
        return head(hidden if is_normed else norm(hidden[None])[0])

    return logits


def _store(snapshot: Snapshot, dataset: Dataset, model: Any) -> None:
    array, read = snapshot.array(dataset), _reader(model)
    files, vocabulary = {}, 0
    with progress(f"Lens of {dataset.name}", array.n_rows * len(array.layers), "states") as advance:
        for layer in array.layers:
            ids, probabilities = [], []
            for block in range(array.n_blocks):
                states = np.empty((len(array.rows_of(block)), array.width), dtype=np.float32)
                array.read(np.array(array.rows_of(block)), layer, states)
                # Equal states, as at layer 0, are computed once, and so get exactly equal probabilities.
                _, first, inverse = np.unique(states.view(f"V{4 * array.width}")[:, 0], True, True)
                logits = read(states[first], layer == dataset.states.last_layer).float()
                vocabulary = logits.shape[1]
                top = logits.softmax(-1).topk(min(TOP, vocabulary))
                if not top.values.isfinite().all():
                    raise NotFiniteError(
                        f"The lens of layer {layer} is not finite. Ingest in bfloat16 or float32."
                    )
                ids.append(top.indices.cpu().numpy().astype(np.int32)[inverse])
                probabilities.append(top.values.cpu().numpy()[inverse])
                advance(len(states))
            columns = {
                name: pa.FixedSizeListArray.from_arrays(np.concatenate(parts).ravel(), parts[0].shape[1])
                for name, parts in (("ids", ids), ("probabilities", probabilities))
            }
            files[f"layer-{layer}.parquet"] = to_parquet(pa.table(columns))
    record = LensRecord(
        kind="lens", of=dataset.states_id, created=now(), top=min(TOP, vocabulary), vocabulary=vocabulary
    )
    write_derived(snapshot.storage, f"the logit lens of {dataset.name!r}", record, files)
