"""`cot_generated` against a plain greedy decode, on a real model."""

import json
import re

import pytest
import torch
from support import SMOL
from tiny_models import load

import featurestore
import ingest
from ingest.datasets.builtin import cot_generated
from ingest.forward.decoding import Decoder


@pytest.fixture(scope="module")
def smol():
    return load(SMOL)


@torch.no_grad()
def test_results_are_the_models_own_and_labels_check_the_arithmetic(smol, tmp_path):
    model, tokenizer = smol
    ingest.run("cot_generated", store=tmp_path, model=model, tokenizer=tokenizer, n=10, layers=[2])
    store = featurestore.open(tmp_path)
    rows = store.sql("FROM examples JOIN chains USING (chain_id) WHERE step <= 4 ORDER BY row").to_pylist()
    assert {row["label"] for row in rows} == {0, 1}
    for row in rows:
        lhs, sign, rhs, _, stated = row["prompt"][: row["char_end"]].rpartition("\n")[2].split()
        truth = {"+": int(lhs) + int(rhs), "-": int(lhs) - int(rhs), "x": int(lhs) * int(rhs)}[sign]
        assert row["label"] == (int(stated) != truth)
    for row in rows[:8]:
        ids = tokenizer(row["prompt"][: row["char_end"]])["input_ids"]
        digits = row["char_end"] - row["char_start"]  # this tokenizer has a token for each
        logprobs = model(torch.tensor([ids])).logits[0, -digits - 1 : -1].log_softmax(-1)
        assert logprobs.argmax(-1).tolist() == ids[-digits:]
        assert json.loads(row["extra"])["logprob"] == pytest.approx(
            float(logprobs.max(-1).values.sum()), abs=1e-3
        )
    note = store.snapshot().datasets[0].metadata.notes[0]
    assert int(re.search(r"(\d+) of 10 chains were left out", note)[1]) == 10 - len(rows) // 4


@pytest.mark.slow
def test_sampling_is_seeded(smol):
    decode = Decoder(smol[0], None, print).run
    texts = [[c.text for c in cot_generated(decode, smol[1], 2, 0, heat).chains] for heat in (0.6, 0.6, 0)]
    assert texts[0] == texts[1] != texts[2]
