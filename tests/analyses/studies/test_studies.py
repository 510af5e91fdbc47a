"""Both studies, on planted signals and on real states."""

import csv
import json
import re

import numpy as np
import oracle
import pytest
from oracle import Side
from sklearn.metrics import roc_auc_score
from support import add, shell

import analyses
import featurestore
import ingest
from analyses.studies.report import PUBLISHED

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def rows(report, table, **where):
    return [row for row in report.tables[table].to_pylist() if all(row[key] == where[key] for key in where)]


@pytest.mark.slow
def test_cross_position_finds_what_was_planted(planted, tmp_path):
    report = analyses.study(planted, "cross-position", dataset="chains", bootstrap=200, out=tmp_path)
    folds = analyses.auc(planted, layer=2, train="final").folds
    assert len(report.table) == 8
    for row in rows(report, "headline", pca="per fold"):
        sides = [Side(planted, name, 2) for name in row["analysis"].split(" → ")]
        pooled = roc_auc_score(sides[1].labels, oracle.cross_fit(*sides, folds))
        assert (row["layer"], row["auc"]) == (2, pytest.approx(pooled, abs=0.002))
        assert row["default_auc"] == pytest.approx(oracle.auc(*sides, folds), abs=0.002)
    answer = {row["analysis"]: row["auc"] for row in rows(report, "answer_token")}
    assert answer["answer → answer"] > 0.88 > 0.65 > answer["final → answer"]
    assert len(rows(report, "single_steps")) == 6
    assert [row["layer"] for row in rows(report, "best_cells")[:2]] == [2, 2]
    plain, by_position, _ = rows(report, "centred", analysis="final → intermediate")
    assert by_position["auc_within_folds"] == pytest.approx(plain["auc_within_folds"], abs=1e-6)
    asked = {"layer": 2, "train": "final", "bootstrap": 200}
    papers = analyses.auc(planted, resample="rows", interval="test", auc_method="pooled", **asked)
    assert [report.table[key][0].as_py() for key in ("ci_low", "default_ci_low")] == [
        papers.ci_low,
        analyses.auc(planted, **asked).ci_low,
    ]
    (asymmetry,) = rows(report, "asymmetry")
    assert asymmetry["default_ci_low"] < asymmetry["default_difference"] < asymmetry["default_ci_high"]
    assert "--dataset chains --model toy" in repr(report) and "--confidence" in repr(report)
    assert PUBLISHED not in report.table.column_names  # these are not the paper's chains

    written = json.loads((tmp_path / "results.json").read_text())
    assert written["datasets"][0]["fingerprint"] == planted.datasets()[0]["fingerprint"]
    assert {path.stem for path in (tmp_path / "tables").iterdir()} == set(written["tables"])
    with (tmp_path / "tables" / "headline.csv").open(encoding="utf-8") as file:
        assert [float(row["auc"]) for row in csv.DictReader(file)] == report.table["auc"].to_pylist()
    for name in ("depth_profile", "single_steps", "positions", "layer_grid", "controls"):
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<link|src=\"(?!data:)", page)
    assert f"{report.table['auc'][0].as_py():.3f}" in page


@pytest.mark.slow
def test_cross_position_sets_confidence_beside_the_probe(tmp_path):
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    labels, positions = rng.integers(0, 2, 120), np.tile(["intermediate", "final"], 60)
    logprobs = rng.normal(-9, 1, 120) - 6 * labels * (positions == "final")
    meta = {"label": labels, "position": positions, "group_id": np.arange(120) // 2, "logprob": logprobs}
    add(store, "chains", rng.normal(size=(120, 1, 4)), **meta)
    report = analyses.study(store, "cross-position", dataset="chains", bootstrap=100)
    found = {row["analysis"]: row for row in rows(report, "confidence", interval="refit")}
    is_final = positions == "final"
    assert found["final: confidence"]["auc"] == roc_auc_score(labels[is_final], -logprobs[is_final]) == 1
    assert (
        found["final: probe"]["auc"] == rows(report, "headline", analysis="final → final")[0]["default_auc"]
    )
    assert found["intermediate: confidence"]["ci_low"] < 0.5


@pytest.mark.slow
def test_a_studys_reuse_of_probes_changes_no_number(planted):
    report = analyses.study(planted, "cross-position", dataset="chains", bootstrap=100, seed=2)
    for section in report.sections:
        if section.title == "Centring":
            for query, row in zip(section.queries, section.tables["centred"], strict=True):
                options = {key: value for key, value in query.items() if key != "operation"}
                alone = analyses.auc(planted, **options)
                assert (alone.auc, alone.ci_low) == (row["auc"], row["ci_low"])
    capped = analyses.auc(
        planted, layer=2, train="intermediate", test="final", max_train=320, seed=2, bootstrap=0
    )
    assert rows(report, "capped")[0]["auc"] == capped.auc_pooled


@pytest.mark.slow
def test_cross_format_chooses_on_the_source_and_leaves_out_the_last_state(tmp_path):
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path / "s", create=True),
        np.arange(200) % 2,
    )
    # By layer, the axis and strength of the label in each dataset. Layer 1 transfers best; the last does not at all.
    plans = {"<b>a": [(0, 0), (0, 2), (0, 3), (1, 8)], "=b": [(0, 0), (0, 4), (0, 1), (2, 8)]}
    for name, plan in plans.items():
        hidden = rng.normal(size=(200, 4, 12))
        for layer, (axis, strength) in enumerate(plan):
            hidden[:, layer, axis] += strength * labels
        add(store, name, hidden, label=labels, group_id=[f"{name}{row}" for row in range(200)])
    report = analyses.study(
        store, "cross-format", train="<b>a", test="=b", bootstrap=200, out=tmp_path / "out"
    )
    assert [row["layer"] for row in rows(report, "chosen_layers")[:3]] == [2, 3, 1]
    chosen = rows(report, "chosen_layers")[0]
    assert chosen["default_ci_low"] < chosen["ci_low"] < chosen["auc"] == chosen["default_auc"]
    for row in rows(report, "by_layer"):
        sides = [Side(store, name, row["layer"]) for name in plans]
        assert row["<b>a → =b"] == pytest.approx(oracle.auc(*sides, {}, pca=0), abs=0.002)
    whole, top = rows(report, "ensembles")[:2]
    assert whole["auc"] == pytest.approx(
        oracle.auc(*(Side(store, n, range(4)) for n in plans), {}, pca=0), abs=0.002
    )
    assert top["layers"] == "0-2"
    assert "ingest lens --dataset" in report.warnings[0]
    assert "<b>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert '"=' not in (tmp_path / "out" / "tables" / "chosen_layers.csv").read_text(encoding="utf-8")


@pytest.mark.slow
def test_missing_data_prints_the_commands(planted, tmp_path):
    done = shell(
        "featurestore",
        "study",
        "cross-format",
        "--out",
        tmp_path / "out",
        "--store",
        planted.location,
        ok=False,
    )
    for words in (
        "ingest run --dataset arithmetic --model toy --store",
        "ingest lens --dataset arithmetic,capitals",
    ):
        assert words in done.stderr
    assert not (tmp_path / "out").exists()
    absent = shell("featurestore", "study", "cross-position", "--out", "out", cwd=tmp_path, ok=False)
    assert "ingest run --dataset cot_chains" in absent.stderr


@pytest.mark.slow
def test_qwens_shape_goes_through_the_whole_product(tmp_path):
    from tiny_models import make_model, make_tokenizer

    shape = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    model = {
        "model": make_model("qwen2", decoder_layers=28, width=3584, **shape),
        "tokenizer": make_tokenizer(),
    }
    for name, n in (("cot_chains", 20), ("arithmetic", 30), ("capitals", 30)):
        ingest.run(name, store=tmp_path, n=n, **model)
    ingest.lens("arithmetic,capitals", store=tmp_path, **model)
    store = featurestore.open(tmp_path)
    assert store.select("final").array().shape == (20, 29, 3584)
    result = analyses.auc(store, layer=27, train="intermediate", test="answer")
    assert result.auc == pytest.approx(
        oracle.auc(Side(store, "intermediate", 27), Side(store, "answer", 27), result.folds), abs=0.002
    )
    assert (
        len(analyses.study(store, "cross-position", stride=14, bootstrap=100).tables["depth_profile"])
        == 4 * 29
    )
    formats = analyses.study(store, "cross-format", stride=14, bootstrap=100)
    assert [row["layer"] for row in rows(formats, "black_box")] == [28] * 4
    assert (formats.warnings, formats.table[PUBLISHED][0].as_py()) == ([], 0.96)
