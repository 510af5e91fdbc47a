"""`store.add` finds its columns by the names that `ingest` reads."""

import numpy as np
import pytest

import analyses
import featurestore
from featurestore import InputError

LABELS = [0, 1, 1, 0]
PAIRS = ["a", "a", "b", "b"]


@pytest.fixture
def add(tmp_path):
    store = featurestore.open(tmp_path, create=True)

    def added(meta, **options):
        store.add("d", np.eye(4), meta, model="m", **options)
        rows = store.sql(
            "SELECT e.*, text, label_means FROM examples e JOIN chains USING (chain_id), datasets ORDER BY row"
        )
        return rows.to_pydict()

    return added


def test_random_labels_of_groups_cannot_be_predicted(tmp_path):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(100), 4)
    hidden = rng.normal(size=(100, 128))[groups] + rng.normal(size=(400, 128)) / 10
    store = featurestore.open(tmp_path, create=True)
    store.add("d", hidden, {"label": rng.integers(0, 2, 100)[groups], "group": groups}, model="m")
    assert analyses.auc(store, train="d", layer=0, bootstrap=0).auc < 0.7


@pytest.mark.parametrize(
    ("meta", "options"),
    [
        ({"group": PAIRS}, {}),
        ({" Group ID": PAIRS, "chain_id": range(4)}, {}),
        ({"group": PAIRS, "group_id": [1, 1, 2, 2]}, {}),
        ({"group": list("xyxy"), "group_id": PAIRS}, {"group": "group_id"}),
        ({"city": PAIRS, "year": [1] * 4}, {"group": ["city", "year"]}),
        ({"id": PAIRS}, {}),
        ({"id": range(4), "statement": PAIRS}, {}),
        ({"question": PAIRS, "text": list("wxyz"), "chain_id": range(4)}, {}),
        ({"prompt": PAIRS, "completion": list("wxyz")}, {}),
        ({"prompt": ["Be brief."] * 4, "text": PAIRS}, {}),
        ({"messages": [[{"content": q}, {"content": a}] for q, a in zip(PAIRS, "wxyz", strict=True)]}, {}),
    ],
)
def test_related_rows_share_a_group(add, meta, options):
    first, second, third, fourth = add({"label": LABELS, **meta}, **options)["group_id"]
    assert first == second != third == fourth


def test_other_usual_names_are_read(add):
    meta = {
        "Is Correct": LABELS,
        "ID": list("wxyz"),
        "Question": PAIRS,
        "response": list("1234"),
        "Format": PAIRS,
    }
    rows = add(meta | {"token_start": [1, 2, 3, 4], "dataset": PAIRS})
    assert (rows["label"], rows["label_means"][0]) == (LABELS, "true")
    assert (rows["chain_id"], rows["format"], rows["token_start"]) == (list("wxyz"), PAIRS, [1, 2, 3, 4])
    assert rows["text"][0] == "a\n1" and '"dataset": "a"' in rows["extra"][0]


def test_a_chain_keeps_the_texts_of_all_its_rows(add):
    rows = add({"label": LABELS, "chain_id": PAIRS, "text": ["one", "one two", "three", "four"]})
    seen = [text[:end] for text, end in zip(rows["text"], rows["char_end"], strict=True)]
    assert seen == ["one", "one two", "three", "three\nfour"]


@pytest.mark.parametrize(
    ("meta", "options", "cause"),
    [
        ({"label": LABELS, "group": PAIRS, "group_id": range(4)}, {}, "group="),
        ({"label": LABELS, "Label": LABELS}, {}, "label, Label"),
        ({"correct": LABELS, "is_error": LABELS}, {}, "target="),
        ({"is_correct": LABELS}, {"label_means": "error"}, "reads as true"),
        ({"label": LABELS, "statement": PAIRS, "claim": PAIRS}, {}, "`text`"),
        ({"label": LABELS}, {"group": "city"}, "city"),
        ({"label": ["cat", "Cat", "dog", "dog"]}, {"task": "classes"}, "only in case"),
        ({"label": ["1,500", "2,250", "7", "8"]}, {"task": "number"}, "thousands"),
    ],
)
def test_what_has_two_readings_is_refused(add, meta, options, cause):
    with pytest.raises(InputError, match=cause):
        add(meta, **options)
