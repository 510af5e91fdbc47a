"""What holds for any text and any JSON at all."""

import json

import pytest
from hypothesis import given, settings, strategies as st
from source_tools import seeded, texts

from featurestore.errors import FeatureStoreError
from ingest.layouts.chains import Chain
from ingest.layouts.groups import sample
from ingest.layouts.registry import read
from ingest.options import ReadOptions

usual = ["messages", "input_ids", "spans", "id", "group"]
nested = ["start", "end", "role", "content", "message", "data", "columns"]
keys = st.sampled_from(["text", "label", "steps", "question", "mistake_index", "", "Text", *usual, *nested])
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(-2, 3), st.floats(), texts, st.just("\ud800")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read_bytes(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return read(folder / name, ReadOptions(**options))


@seeded
@given(texts, st.lists(texts, min_size=1, max_size=5), st.data())
def test_spans_cover_their_steps(question, steps, data):
    index = data.draw(st.integers(-1, len(steps) - 1))
    (chain,) = read(
        [{"input": question, "steps": steps, "mistake_index": index}], ReadOptions(steps_from=0)
    ).chains
    assert chain.text[: chain.reply_start] == question + "\n"
    assert chain.text[chain.reply_start :] == "\n".join(steps)
    assert [chain.text[span.start : span.end] for span in chain.spans] == [step.strip() for step in steps]
    expected = [0] * len(steps) if index < 0 else [0] * index + [1] + [None] * (len(steps) - index - 1)
    assert [span.label for span in chain.spans] == expected


@pytest.mark.slow
@settings(seeded, max_examples=200)
@given(
    st.lists(st.dictionaries(keys, values, max_size=5), max_size=3) | values, st.sampled_from([None, "none"])
)
def test_any_json_is_read_or_refused_with_a_message(folder, document, label):
    try:
        source = read_bytes(folder, "a.json", json.dumps(document).encode(), label=label)
    except FeatureStoreError as error:
        assert "a.json" in str(error) or "column" in str(error) or "--label" in str(error)
    else:
        assert source.chains or source.bad
        assert len({chain.id for chain in source.chains}) == len(source.chains)
        for chain in source.chains:
            stored = json.dumps([chain.text, chain.extra], ensure_ascii=False, allow_nan=False).encode()
            assert json.loads(stored) == [chain.text, chain.extra]


@seeded
@given(st.lists(st.integers(0, 15), min_size=1, max_size=40), st.integers(1, 50), st.integers(0, 9))
def test_samples_are_whole_groups_whatever_the_order(groups, n, seed):
    chains = [Chain(str(index), str(group)) for index, group in enumerate(groups)]
    picked = sample(chains, n, seed)
    chosen = {chain.group for chain in picked}
    assert picked == [chain for chain in chains if chain.group in chosen]
    assert min(n, len(chains)) <= len(picked) < n + max(map(groups.count, groups))
    assert sample(chains[::-1], n, seed) == picked[::-1]
    assert chosen <= {chain.group for chain in sample(chains, n + 5, seed)}
    grown = sample([*chains, Chain("new", "new")], n, seed)
    assert {chain.group for chain in grown} <= chosen | {"new"}
    assert len(chosen - {chain.group for chain in grown}) <= 1


def test_a_sample_follows_the_seed_and_is_not_the_first_rows():
    chains = [Chain(str(index), str(index)) for index in range(1000)]
    first, second = ({int(chain.id) for chain in sample(chains, 100, seed)} for seed in (0, 1))
    assert len(first & second) < 30
    assert 30 < sum(index < 500 for index in first) < 70


def test_copies_of_a_text_that_only_look_the_same_share_a_group():
    texts = ["Zürich?", " Zu\u0308rich?\n", "Zurich?"]
    for rows in (
        [{"text": text, "label": 1} for text in texts],
        [{"question": text, "steps": ["Yes."], "mistake_index": 0} for text in texts],
    ):
        first, second, third = (chain.group for chain in read(rows, ReadOptions()).chains)
        assert first == second != third


def test_a_column_name_or_a_synonym_says_what_one_means():
    def means(column, **options):
        return read([{"text": "a", column: 1}, {"text": "b", column: 0}], ReadOptions(**options)).label_means

    assert [means(column) for column in ("is_correct", "is_error", "label")] == ["true", "error", "unknown"]
    assert [means("label", label_means=words) for words in ("True", "wrong", "Toxic")] == [
        "true",
        "error",
        "Toxic",
    ]
