"""Rows that must lie on one side of a split, whatever their `group_id`: copies, and answers to one question.

A *key* is a column that such rows share, and that is null where nothing is known of a row. Groups that share a key
become one. Where that would make a group too large for a fold, the test rows that repeat a training row are dropped.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses.utils.arrays import Array
from featurestore.catalog.snapshot import Snapshot
from featurestore.storage.datasets import Dataset
from featurestore.storage.states import StatesArray
from featurestore.utils.hashing import text_hash
from featurestore.utils.machine import cpu_count

_LARGEST_SHARE = 0.2  # of a dataset's rows, in one joined group. A question that has more is a preamble.
_COMMON_SHARE, _COMMON_COUNT = 0.05, 10  # a state that more of a dataset's chains have may be a token's own


def codes(values: pa.Array | pa.ChunkedArray) -> tuple[Array, pa.Array]:
    """A number for each value, in the values' own order and -1 for null, and the distinct values."""
    distinct = pc.unique(values).drop_null()
    distinct = distinct.take(pc.sort_indices(distinct))
    return pc.index_in(values, distinct).fill_null(-1).to_numpy().astype(np.int64), distinct


def _questions(snapshot: Snapshot, dataset: Dataset, prompts: list[str | None], chains: Array) -> pa.Array:
    """For each row, a hash of what its chain answers: all that comes before the steps, or before the last reply."""
    rows, settings = snapshot.examples(dataset), dataset.states.prompt
    if "question" in dataset.metadata.extra_types:
        texts, chains = snapshot.evaluate(dataset, "question::VARCHAR").to_pylist(), np.arange(len(rows))
    else:
        marks = {
            "responses": (pc.field("position") == "prompt", "char_end"),
            "steps": (pc.field("step") == 1, "char_start"),
            **dict.fromkeys(["chats", "completions"], (pc.field("position") == "final", "char_start")),
        }
        if settings.get("kind") not in marks or "assistant" not in (settings.get("roles") or ["assistant"]):
            return pa.nulls(len(rows), pa.string())
        condition, column = marks[settings["kind"]]
        marked = rows.select(["row", "position", "step", column]).filter(condition).sort_by(column)
        answered, first = np.unique(chains[marked["row"].to_numpy()], return_index=True)
        ends = dict(zip(answered.tolist(), marked[column].take(first).to_pylist(), strict=True))
        texts = [(prompt or "")[: ends.get(chain, 0)] for chain, prompt in enumerate(prompts)]
    hashes = pa.array([text_hash(text.strip()) if text else None for text in texts], pa.string()).take(chains)
    numbers = codes(hashes)[0] + 1
    return pc.if_else(np.bincount(numbers)[numbers] > _LARGEST_SHARE * len(rows), None, hashes)


@lru_cache(maxsize=32)
def _state_hashes(array: StatesArray, layer: int) -> Array:
    """A multilinear hash of each state's bits, which is seven times as fast as SHA-256. Saved probes keep these."""
    factors = np.frombuffer(hashlib.shake_128().digest(8 * array.width), "<u8") | 1

    def of_block(block: int) -> Array:
        return np.einsum("ij,j->i", array.read_block(block, layer).view(np.uint32), factors)

    with ThreadPoolExecutor(cpu_count()) as pool:
        sums = np.concatenate(list(pool.map(of_block, range(array.n_blocks))))
    # A chain's hashes are added up, so they must not stay linear in the states.
    return ((sums ^ sums >> 32) * factors[0]).view(np.int64)


def _states(array: StatesArray, layer: int, chains: Array, targets: Array) -> dict[str, pa.Array]:
    """Hashes of each row's state, and of all the states of its chain.

    A state that many chains have, with different targets, is that of a token or a preamble and marks no copy.
    """
    hashes, n_chains = _state_hashes(array, layer), chains.max() + 1
    _, first, index, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    differs = (targets != targets[first[index]]).reshape(len(index), -1).any(axis=1)
    is_common = counts > min(n_chains / 2, max(_COMMON_SHARE * n_chains, _COMMON_COUNT))
    is_trivial = (is_common & (np.bincount(index, differs) > 0))[index]
    sums = np.zeros(n_chains, dtype=np.int64)
    np.add.at(sums, chains, hashes)
    is_all_trivial = np.bincount(chains, ~is_trivial)[chains] == 0
    return {"states": pa.array(sums[chains], mask=is_all_trivial), "state": pa.array(hashes, mask=is_trivial)}


def keys_of(snapshot: Snapshot, dataset: Dataset, targets: Array, layer: int | None) -> pa.Table:
    """A row for each of the dataset's. States are compared at `layer`, or else not at all."""
    rows, chains = snapshot.examples(dataset), snapshot.chains(dataset)
    index = pc.index_in(rows["chain_id"], chains["chain_id"].combine_chunks()).to_numpy()
    states = dict.fromkeys(["states", "state"], pa.nulls(len(rows), pa.int64()))
    # Layer 0 of a model knows only the token.
    if layer or (layer == 0 and rows["token"].null_count):
        states = _states(snapshot.array(dataset), layer, index, targets)
    question = _questions(snapshot, dataset, chains["prompt"].to_pylist(), index)
    tokens = chains["tokens_hash"].take(index)
    return pa.table({"text": rows["text_hash"], "tokens": tokens, "question": question, **states})


def joined_groups(groups: Array, keys: Sequence[Array], datasets: Array) -> Array:
    """Each row's group, where those that share a key have all taken the lowest of their numbers.

    Datasets that share only some rows are not joined, so that one stays a held-out test of the other.
    """
    sizes = np.bincount(datasets)
    for key in keys:
        rows = np.flatnonzero(key >= 0)
        is_shared = (
            np.bincount(key[rows], datasets[rows] != datasets[_firsts(rows, key[rows])])[key[rows]] > 0
        )
        is_repeated = (np.bincount(datasets[rows], is_shared, len(sizes)) > sizes / 2).any()
        partners = _firsts(rows, key[rows] if is_repeated else key[rows] * len(sizes) + datasets[rows])
        if (groups[rows] == groups[partners]).all():
            continue
        from scipy.sparse import coo_array, csgraph

        links = coo_array((np.ones(len(rows)), (groups[rows], groups[partners])), (groups.max() + 1,) * 2)
        parts = csgraph.connected_components(links.tocsr(), directed=False)[1]
        joined = _firsts(np.arange(len(parts)), parts)[groups]
        _, cells, counts = np.unique(joined * len(sizes) + datasets, return_inverse=True, return_counts=True)
        too_large = joined[counts[cells] > _LARGEST_SHARE * sizes[datasets]]
        groups = np.where(np.isin(joined, too_large), groups, joined)
    return groups


def _firsts(rows: Array, values: Array) -> Array:
    """For each of the rows, the first that has its value."""
    _, first, index = np.unique(values, return_index=True, return_inverse=True)
    return rows[first[index]]
