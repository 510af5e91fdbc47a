"""Probes of whole chains: beside probelab on real conversations, and on a million tokens."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import analyses
import featurestore
from benchmarks.harness import FOLDER, Line, race, running, start, versus

_CHATS = FOLDER / "combined_deployment_22_04_25.jsonl"
_LAYER, _WIDTH = 12, 576
_CHAINS, _TOKENS = 4000, 1_000_000


def ours(store: str) -> Callable[[Any], Any]:
    ask = analyses.auc

    def run(task: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            found = ask(store, train="chats", layer=_LAYER, interval="test", **task).scores
        return lambda: {"scores": found["score"].to_numpy(), "labels": found["label"].to_numpy()}

    return run


def _auc(results: dict[str, Any]) -> float:
    return float(roc_auc_score(results["labels"], results["scores"]))


def _chats() -> tuple[str, str]:
    """A store, and a file of the same tokens and folds."""
    import ingest
    from benchmarks.data import MODEL

    path, tokens = FOLDER / "chats", FOLDER / "scratch" / "tokens.npz"
    columns = {"text": "inputs", "label": "labels", "positive": "high-stakes", "group": "pair_id"}
    ingest.run(
        _CHATS, store=path, name="chats", model=MODEL, read="every", roles="user", layers=[_LAYER], **columns
    )
    rows = featurestore.open(path).select("chats")
    chains = analyses.auc(path, train="chats", layer=_LAYER, pool="mean", bootstrap=0).scores.to_pydict()
    ids = np.array(rows.meta["chain_id"].to_pylist())
    members = [np.flatnonzero(ids == chain) for chain in chains["chain_id"]]
    states = rows.array()[np.concatenate(members), 0]
    np.savez(
        tokens, states=states, sizes=list(map(len, members)), labels=chains["label"], folds=chains["fold"]
    )
    return str(path), str(tokens)


def against_probelab() -> Iterator[Line]:
    if not _CHATS.exists():
        yield Line("Conversations", "skipped", note=f"Copy {_CHATS.name} from blandfort/tuberlens to .bench")
        return
    store, tokens = _chats()
    for probe in ("attention", "multimax"):
        own = start("ours", "conversations:ours", store=store)
        with running(own, start("probelab", "tools:probelab_chains", 1, tokens=tokens)) as both:
            race(both, {"probe": probe})
            auc, theirs = (_auc(each.results) for each in both)
            line = versus(f"Five folds of {probe}", *both, 3, f"AUC {auc:.3f} against {theirs:.3f}")
            line.met = line.met and auc >= theirs - 0.01
            yield line


class _Planted:
    """Noise with a shift in the `marked` rows, made as the store asks for it."""

    dtype, shape = "float32", (_TOKENS, _WIDTH)

    def __init__(self, marked: Any) -> None:
        self._marked, self._rng = marked, np.random.default_rng(0)

    def __getitem__(self, cut: slice) -> Any:
        is_marked = self._marked[cut]
        return (
            self._rng.standard_normal((len(is_marked), _WIDTH), np.float32)
            + np.float32(0.5) * is_marked[:, None]
        )


def at_scale() -> Iterator[Line]:
    """Chains of very unequal lengths, of which every other has a signal in about one token in a hundred."""
    rng, path = np.random.default_rng(0), FOLDER / "scratch" / "million"
    shares = rng.lognormal(sigma=0.8, size=_CHAINS)
    chains = np.repeat(np.arange(_CHAINS), 1 + rng.multinomial(_TOKENS - _CHAINS, shares / shares.sum()))
    marked = (chains % 2 == 1) & ((rng.random(_TOKENS) < 0.01) | (np.diff(chains, prepend=-1) > 0))
    meta = {"label": chains % 2, "chain_id": chains, "group_id": chains}
    featurestore.open(path, create=True).add("chats", _Planted(marked), meta, model="noise", layers=[_LAYER])
    for name, value in (("pool", "mean"), ("probe", "attention")):
        with running(start("ours", "conversations:ours", store=path)) as (own,):
            race((own,), {name: value}, 1)
            case, met = f"Five folds of {name}={value} on {_TOKENS:,} × {_WIDTH}", own.peak_bytes() < 2e9
            yield Line(case, own.summary(), target="under 2 GB", met=met, note=f"AUC {_auc(own.results):.3f}")
