"""In SQL, the fields of `extra` are typed columns of `examples`."""

import numpy as np
import pytest
from support import add

import featurestore
from featurestore import InputError
from featurestore.storage.tables import EXAMPLES


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = featurestore.open(tmp_path_factory.mktemp("fields"), create=True)
    hidden = np.random.default_rng(0).normal(size=(3, 1, 2))
    add(store, "a", hidden, label=[0, 1, 0], size=["10", "9", "-2"], answer=[1, 2, 3], topic=["x", "y", "x"])
    add(store, "b", hidden + 1, label=[0, 1, 0], size=[9.5, None, 100.0], answer=["one", "two", "3"])
    return store


@pytest.mark.parametrize(
    ("sql", "values"),
    [
        ("SELECT size FROM examples WHERE size > 0 ORDER BY size", [9, 9.5, 10, 100]),
        ("SELECT max(e.size) FROM examples e JOIN chains USING (dataset, model, chain_id)", [100]),
        ("SELECT topic FROM examples ORDER BY dataset, row", ["x", "y", "x", None, None, None]),
        ("SELECT extra ->> 'topic' AS topic FROM examples GROUP BY topic ORDER BY 1", ["x", "y", None]),
    ],
)
def test_a_field_is_a_column_of_its_type(store, sql, values):
    assert store.sql(sql).column(0).to_pylist() == values
    assert store.sql("FROM examples").column_names == EXAMPLES.names


def test_a_field_of_two_types_is_refused(store):
    with pytest.raises(InputError, match=r"differs in type.*TRY_CAST"):
        store.sql("SELECT max(answer) FROM examples")
    assert len(store.select("a", where="answer > 1")) == 2


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("sise > 1", "no column 'sise'. Did you mean 'size'"),
        ("topic = 'x'", "no column 'topic'"),  # which only the other dataset has
        ('answer = "one"', "single quotes"),
        ("size >", "syntax error"),
        ("answer > 1", "Cannot compare"),
    ],
)
def test_a_mistake_in_a_filter_is_told_in_its_own_terms(store, where, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        store.select("b", where=where)
    assert not any(word in str(refusal.value) for word in ("Binder", "Parser", "SELECT", "LINE"))
