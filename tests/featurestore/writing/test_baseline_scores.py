"""Baselines' scores in a dataset's metadata: what adding them changes, and what they outlive."""

import numpy as np
import pytest
from store_tools import files, put

import featurestore
from featurestore import ConflictError, FeatureStoreWarning, InputError
from featurestore.writing.baseline_scores import Scores, add_scores, held_scores

P_TRUE = Scores({"model": "toy"}, 20.0, {"p_true": [0.25, None, 0.5, 1.0]})
EMBEDDING = Scores({"model": "encoder"}, 7.0, tensors=b"vectors")
LABELS = {"chain_id": ["0", "1", "2", "3"], "label": [1, 1, 0, 0]}


@pytest.fixture
def store(tmp_path):
    put(store := featurestore.open(tmp_path / "store", create=True), n=4, meta={"topic": list("abcd")})
    return store


def stored(store):
    return store.snapshot(), store.snapshot().datasets[0]


def test_scores_join_the_rows_and_no_state_is_written(store):
    (snapshot, old), before = stored(store), files(f"{store.location}/entries")
    add_scores(snapshot, old, "p_true", P_TRUE)
    rows = store.sql(
        "SELECT extra ->> 'topic' AS t, (extra ->> 'p_true')::DOUBLE AS p FROM examples ORDER BY row"
    )
    assert rows.to_pydict() == {"t": list("abcd"), "p": [0.25, None, 0.5, 1.0]}
    assert len(store.select("d", where="p_true > 0.3")) == 2
    new = stored(store)[1]
    assert new.states_id == old.states_id and new.metadata.fingerprint != old.metadata.fingerprint
    assert not any("zarr" in name for name in files(f"{store.location}/entries").keys() - before.keys())
    put(store, n=4, meta={"topic": list("abcd")})
    assert stored(store)[1].metadata_id == new.metadata_id


def test_writers_that_overlap_keep_each_others_work_in_any_order(store, tmp_path):
    other = featurestore.open(tmp_path / "other", create=True)
    store.copy_to(other.location)
    began = stored(store)
    add_scores(*began, "p_true", Scores({"model": "earlier"}, 1.0, {"p_true": [0.0] * 4}))
    add_scores(*began, "embedding", EMBEDDING)
    store.relabel("d", LABELS)
    add_scores(*began, "p_true", P_TRUE)
    other.relabel("d", LABELS)
    add_scores(*stored(other), "p_true", P_TRUE)
    add_scores(*stored(other), "embedding", EMBEDDING)
    assert held_scores(*stored(store)) == {"p_true": P_TRUE, "embedding": EMBEDDING}
    assert store.select("d").meta.equals(other.select("d").meta)
    assert store.datasets()[0]["fingerprint"] == other.datasets()[0]["fingerprint"]


def test_a_copy_has_them_after_gc(store, tmp_path):
    add_scores(*stored(store), "embedding", EMBEDDING)
    add_scores(*stored(store), "p_true", P_TRUE)
    store.gc()
    store.copy_to(tmp_path / "copy")
    copy = featurestore.open(tmp_path / "copy")
    assert not copy.verify() and held_scores(*stored(copy)) == {"p_true": P_TRUE, "embedding": EMBEDDING}


def test_scores_of_rows_that_were_replaced_are_refused(store):
    began = stored(store)
    put(store, n=4, seed=1, replace=True)
    with pytest.raises(ConflictError, match="replaced or removed"):
        add_scores(*began, "p_true", P_TRUE)


def test_a_column_of_the_same_name_is_kept_and_a_target_is_not_touched(store):
    put(store, n=4, meta={"p_true": list("abcd")}, replace=True)
    with pytest.warns(FeatureStoreWarning, match="own_p_true"):
        add_scores(*stored(store), "p_true", P_TRUE)
    assert len(store.select("d", where="own_p_true = 'a' AND p_true = 0.25")) == 1
    meta = {"p_true": [0.5, 1.5, 2.5, 3.5]}
    store.add("d", np.eye(4), meta, model="toy", task="number", target="p_true", replace=True)
    with pytest.raises(InputError, match="target"):
        add_scores(*stored(store), "p_true", P_TRUE)
