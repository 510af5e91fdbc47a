"""`ingest lens`: what the model would say next if each layer were its last."""

from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, NotFiniteError, needs_extra
from featurestore.opening import StoreLike, open_local
from featurestore.storage.commits import now
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import LensRecord
from featurestore.storage.tables import to_parquet
from featurestore.utils.progress import progress
from featurestore.writing.maintenance import entry_damage
from featurestore.writing.small_entries import write_derived
from ingest.models import resolver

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
    datasets, given = resolver.stored_datasets(snapshot.datasets, dataset, model, tokenizer)
    statuses = {}
    for item in datasets:
        if item.states.site != "residual":
            raise InputError(
                f"{item.title} holds {item.states.site} outputs, and the output head reads the residual "
                "stream. Ingest it with --site residual."
            )
        held = snapshot.derived(LensRecord, item.states_id)
        if held and not (replace or any(entry_damage(snapshot.storage, snapshot.commit, e) for e in held)):
            statuses[item.name] = "unchanged"
            continue
        ref = resolver.model_of(item, given)
        with needs_extra("ingest"):  # torch is imported only if there is work
            from ingest.models import anatomy
        weights = resolver.shared_weights(ref, item.states.dtype, device)
        with anatomy.evaluating(weights):
            _store(snapshot, item, weights)
        repository.refresh()
        statuses[item.name] = "stored"
    return statuses


def _store(snapshot: Snapshot, dataset: Dataset, model: Any) -> None:
    import torch

    from ingest.models import anatomy, devices

    array, parts, files = snapshot.array(dataset), anatomy.Anatomy(model), {}
    to_logits, norm = parts.head, parts.part(parts.decoder, "final norm")
    device = devices.device_of(model.get_output_embeddings())
    with progress(f"Lens of {dataset.name}", array.n_rows * len(array.layers), "states") as advance:
        for layer in array.layers:
            blocks = []
            for block in range(array.n_blocks):
                states = array.read_block(block, layer)
                # Equal states, as at layer 0, are computed once, and so get exactly equal probabilities.
                _, first, inverse = np.unique(states.view(f"V{4 * array.width}")[:, 0], True, True)
                hidden = torch.from_numpy(states[first]).to(device, model.dtype)
                logits = to_logits(hidden if layer == dataset.states.last_layer else norm(hidden[None])[0])
                probabilities, ids = logits.float().softmax(-1).topk(min(TOP, logits.shape[1]))
                if not probabilities.isfinite().all():
                    raise NotFiniteError(
                        f"The lens of layer {layer} is not finite. Ingest in bfloat16 or float32."
                    )
                columns = [
                    pa.FixedSizeListArray.from_arrays(top.cpu().numpy()[inverse].ravel(), top.shape[1])
                    for top in (ids.int(), probabilities)
                ]
                blocks.append(pa.table(columns, ["ids", "probabilities"]))
                advance(len(states))
            files[f"layer-{layer}.parquet"] = to_parquet(pa.concat_tables(blocks))
    record = LensRecord(
        kind="lens", of=dataset.states_id, created=now(), top=ids.shape[1], vocabulary=logits.shape[1]
    )
    write_derived(snapshot.storage, f"the logit lens of {dataset.name!r}", record, files)
