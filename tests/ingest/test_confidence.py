"""`--confidence` against plain transformers, and on a dataset that is already stored."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from answer_tools import FIELDS, confidence_of, interrupt, rows_of
from forward_tools import branching, expected, quick_only
from tiny_models import (
    ARCHITECTURES,
    load,
    make_model,
    make_tokenizer,
    plain_confidence,
    plain_logprobs,
    relative_error,
    save_model,
)

import featurestore
import ingest
from featurestore import ConflictError, FeatureStoreWarning
from ingest.forward import confidence
from ingest.forward.extractor import Extractor
from ingest.workers import tasks


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=make_tokenizer(bos=False))


@pytest.mark.parametrize("architecture", quick_only(ARCHITECTURES, "llama", "sliding", "bloom"))
def test_prefix_trees_give_the_models_own_log_probabilities(architecture, monkeypatch):
    monkeypatch.setattr(confidence, "_PANEL_TOKENS", 16)
    model = make_model(architecture, **{"final_logit_softcapping": 1.5} if architecture == "gemma2" else {})
    items = [
        replace(
            item,
            scored=np.stack(
                [np.maximum(item.starts, 1) * (item.ends > 0), (item.ends + 1) * (item.ends > 0)], 1
            ),
        )
        for item in branching()
    ]
    states, found = np.empty((3 * len(items), 1, 32), "f4"), np.empty((3 * len(items), 5))
    heights = []
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: heights.append(args[0].shape[1]))
    Extractor(model, [1], "residual", 64, print, confidence=True).run(items, states, confidence=found)
    assert max(heights) <= 16
    wanted = [
        plain_confidence(plain_logprobs(model, item.ids), item.ids, range(*bounds))
        for item in items
        for bounds in item.scored
    ]
    np.testing.assert_allclose(found, wanted, atol=2e-4)
    assert relative_error(states, expected(model, items)[:, [1]]) < 1e-4


@pytest.mark.parametrize(
    ("options", "covered"),
    [
        ({"read": "span"}, ["Lodz"]),
        ({"read": "mean", "site": "mlp"}, ["Lodz"]),
        ({"read": "step-end"}, ["Lodz is in Poland."]),
        ({"read": "regex:in (P.*)"}, ["Poland.", "Peru."]),
        ({"read": "last"}, ["The city of Lodz is in Poland.\nIt is not in Peru."]),
        (
            {"read": "last", "template": "Say {text} yes"},
            ["The city of Lodz is in Poland.\nIt is not in Peru."],
        ),
        ({"read": "every"}, None),
    ],
)
def test_what_each_rule_covers(tiny, tmp_path, options, covered):
    text = "The city of Lodz is in Poland.\nIt is not in Peru."
    data = [{"text": text, "spans": [{"start": 12, "end": 16, "label": 1}]}]
    ingest.run(data, store=tmp_path, model=tiny, name="d", confidence=True, layers=[1], **options)
    rows, (model, tokenizer) = rows_of(tmp_path, "d"), load(tiny)
    prompt = rows[0]["prompt"]
    encoded = tokenizer(prompt, return_offsets_mapping=True)
    bounds = [(prompt.index(piece), prompt.index(piece) + len(piece)) for piece in covered or ()]
    tokens = [
        [at for at, (a, b) in enumerate(encoded.offset_mapping) if at and a < end and b > start]
        for start, end in bounds or encoded.offset_mapping
    ]
    logprobs = plain_logprobs(model, encoded.input_ids)
    wanted = [plain_confidence(logprobs, encoded.input_ids, own) for own in tokens]
    np.testing.assert_allclose(confidence_of(rows), wanted, atol=2e-4)


def test_a_stored_dataset_only_gains_the_fields(tiny, tmp_path):
    def run(**options):
        return ingest.run("cot_chains", store=tmp_path, model=tiny, n=8, **options)

    def states_files():
        return {path: path.stat().st_ino for path in tmp_path.glob("entries/*/hidden.zarr/**/*")}

    run()
    before, files = rows_of(tmp_path, "cot_chains"), states_files()
    with pytest.raises(ConflictError):
        run(confidence=True, seed=1)
    assert run(confidence=True).status == "stored"
    after = rows_of(tmp_path, "cot_chains")
    assert states_files() == files
    for old, new in zip(before, after, strict=True):
        assert {key: new[key] for key in old} == {**old, "extra": new["extra"]}
        assert set(new) - set(old) == set(FIELDS)
    store = featurestore.open(tmp_path)
    assert len(store.select("cot_chains", where="logprob < 0 AND entropy > 0")) == len(after)
    for options in ({}, {"confidence": True}, {"replace": True}, {"layers": "0-3"}):
        result = run(**options)
        assert (result.status, result.computed_chains) == ("unchanged", 0)

    store.gc()
    next(tmp_path.glob("entries/*/examples.parquet")).write_bytes(b"broken")
    assert run(repair=True).status == "repaired"
    np.testing.assert_allclose(
        confidence_of(rows_of(tmp_path, "cot_chains")), confidence_of(after), atol=1e-4
    )
    next(tmp_path.glob("entries/*/hidden.zarr/hidden/c/0/1/0")).unlink()
    assert run(repair=True).status == "repaired" and store.verify() == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_relabelled_dataset_gains_the_fields_and_keeps_its_labels(tiny, tmp_path, is_loaded):
    data = [{"text": f"It is {n} in Peru.", "label": 0} for n in range(4)]
    model, tokenizer = load(tiny) if is_loaded else (tiny, None)

    def run(**options):
        status = ingest.run(
            data, store=tmp_path, model=model, tokenizer=tokenizer, name="d", **options
        ).status
        return status, [row["label"] for row in rows_of(tmp_path, "d")]

    run()
    featurestore.open(tmp_path).relabel("d", {"chain_id": ["2"], "label": [1]})
    assert run(confidence=True) == ("stored", [0, 1, 0, 0])
    measured = confidence_of(rows_of(tmp_path, "d"))
    assert run(confidence=True) == run() == ("unchanged", [0, 1, 0, 0])
    assert run(replace=True) == ("stored", [0, 0, 0, 0])
    np.testing.assert_array_equal(confidence_of(rows_of(tmp_path, "d")), measured)


@pytest.mark.slow
def test_an_interrupted_run_keeps_the_confidence_of_finished_blocks(tiny, tmp_path, monkeypatch):
    def run(name):
        return ingest.run("cot_chains", store=tmp_path / name, model=tiny, n=170, confidence=True, layers=[1])

    run("clean")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "_TASK_BYTES", 1)
        interrupt(patch, tasks.Filler, "compute", after=2)
        run("a")
    featurestore.open(tmp_path / "a").gc()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    next((tmp_path / "b").glob("entries/*/0.*")).write_bytes(b"damaged!" * 5 * 256)
    assert run("a").computed_chains < run("b").computed_chains < 170
    for name in "ab":
        found, wanted = (confidence_of(rows_of(tmp_path / each, "cot_chains")) for each in (name, "clean"))
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        assert featurestore.open(tmp_path / name).gc(unfinished=True) == []


def test_a_column_called_logprob_is_kept(tiny, tmp_path):
    data = [{"text": "It is in Peru.", "label": 1, "logprob": 5}]
    with pytest.warns(FeatureStoreWarning, match="own_logprob"):
        ingest.run(data, store=tmp_path, model=tiny, name="d", confidence=True)
    extra = json.loads(rows_of(tmp_path, "d")[0]["extra"])
    assert extra["own_logprob"] == 5 and extra["logprob"] < 0
