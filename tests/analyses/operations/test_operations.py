"""sweep, matrix, ensemble, compare and controls: against scikit-learn, and on planted signals."""

import json
import re

import numpy as np
import oracle
import pytest
from oracle import Side
from sklearn.metrics import roc_auc_score
from store_tools import command
from support import add, shell

import analyses
import featurestore
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import LabelShuffler
from analyses.operations import OPERATIONS
from analyses.utils.execution import Execution
from featurestore.query import AucQuery

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture(scope="module")
def folds(planted):
    return analyses.auc(planted, layer=2, train="final", bootstrap=0).folds


def test_sweep(planted, folds):
    table = analyses.sweep(
        planted, train=["final", "facts"], test=["intermediate", "answer"], layers="1-4", interval="test"
    ).table
    assert len(table) == 16
    for cell in table.to_pylist():
        sides = (Side(planted, cell[side], cell["layer"]) for side in ("train", "test"))
        assert cell["auc"] == pytest.approx(
            oracle.auc(*sides, folds if cell["train"] == "final" else {}), abs=0.002
        )
    alone = analyses.auc(
        planted, layer=1, train="final", test="intermediate", interval="test"
    ).table.to_pylist()[0]
    assert table.to_pylist()[0] == alone
    assert analyses.sweep(planted, train=["final", "facts"], layers=2, bootstrap=0).table[
        "test"
    ].to_pylist() == [
        "final",
        "facts",
    ]


def test_sweep_over_models_by_relative_depth(tmp_path):
    rng, store, labels = np.random.default_rng(0), featurestore.open(tmp_path, create=True), np.arange(80) % 2
    for model, n_layers, width in (("small", 3, 8), ("large", 5, 12)):
        hidden = rng.normal(size=(80, n_layers, width))
        hidden[:, n_layers // 2, 0] += 4 * labels
        add(store, "d", hidden, model=model, label=labels, group_id=range(80))
    result = analyses.sweep(store, train="d", model=["small", "large"], bootstrap=0)
    assert [(cell.model, cell.depth) for cell in result.cells if cell.auc > 0.9] == [
        ("small", 0.5),
        ("large", 0.5),
    ]
    assert "Relative depth" in result.plot().to_json()
    with pytest.raises(featurestore.InputError, match="several models"):
        analyses.sweep(store, train="d")


def test_matrix_over_layers(planted, folds):
    result = analyses.matrix(planted, bootstrap=0, train="final", test="intermediate", layers="1-4")
    assert len(result.cells) == 16
    for cell in result.cells:
        sides = Side(planted, "final", cell.layer), Side(planted, "intermediate", cell.test_layer)
        assert cell.auc == pytest.approx(oracle.auc(*sides, folds), abs=0.002)
    assert (result.best_diagonal.layer, result.best_diagonal.test_layer) == (2, 2)
    assert {result.best_off_diagonal.layer, result.best_off_diagonal.test_layer} == {2, 3}
    assert {cell.layer for cell in analyses.matrix(planted, bootstrap=0, train="final", stride=2).cells} == {
        0,
        2,
        4,
    }


def test_matrix_over_slices(planted, folds):
    result = analyses.matrix(
        planted, bootstrap=0, over="slices", layer=3, train=["final", "answer"], test=["final", "facts"]
    )
    assert [cell.protocol for cell in result.cells] == ["cross-fit", "held-out"] * 2
    for cell in result.cells:
        sides = Side(planted, cell.train, 3), Side(planted, cell.test, 3)
        assert cell.auc == pytest.approx(oracle.auc(*sides, folds if cell.test == "final" else {}), abs=0.002)


@pytest.mark.parametrize("pca", [0, 30])
def test_ensembles(planted, pca):
    def scores(layers):
        sides = Side(planted, "facts", layers), Side(planted, "final", layers)
        return oracle.cross_fit(*sides, {}, lambda x, y: oracle.fitted(x, y, pca))

    expected = {
        "concat": ({"layers": "1-4"}, scores([1, 2, 3, 4])),
        "top": ({"top": 2}, scores([2, 3])),
        "mean": ({"layers": "1-4"}, np.mean([scores(layer) for layer in (1, 2, 3, 4)], axis=0)),
    }
    for method, (options, own) in expected.items():
        result = analyses.ensemble(
            planted, bootstrap=0, train="facts", test="final", method=method, pca=pca, **options
        )
        assert result.scores["score"].to_numpy() == pytest.approx(own, abs=2e-3), method


@pytest.mark.slow
def test_compare_is_paired(planted):
    result = analyses.compare(
        planted, train="facts", test="final", layer=3, versus="C=0.5", resample="rows", interval="test"
    )
    first, second = (
        analyses.auc(planted, train="facts", test="final", layer=3, C=C, bootstrap=0).scores for C in (1, 0.5)
    )
    labels, one, other = first["label"].to_numpy(), first["score"].to_numpy(), second["score"].to_numpy()
    draws = np.random.default_rng(0).integers(0, 120, (400, 120))
    gaps = [roc_auc_score(labels[i], one[i]) - roc_auc_score(labels[i], other[i]) for i in draws]
    assert result.paired == "rows"
    assert result.difference == pytest.approx(roc_auc_score(labels, one) - roc_auc_score(labels, other))
    assert [result.ci_low, result.ci_high] == pytest.approx(
        np.percentile(gaps, [2.5, 97.5]), abs=np.std(gaps) * 0.6
    )
    assert result.ci_high - result.ci_low < (result.first.ci_high - result.first.ci_low) / 5


@pytest.mark.slow
def test_compare_by_groups_and_unpaired(planted):
    grouped = analyses.compare(
        planted, train="intermediate", test=["final", "answer"], layer=2, resample="rows"
    )
    assert grouped.paired == "groups"
    assert grouped.ci_low > 0.25
    apart = analyses.compare(planted, train="intermediate", test=["final", "facts"], layer=3, interval="test")
    widths = [cell.ci_high - cell.ci_low for cell in (apart.first, apart.second)]
    assert apart.paired == "no"
    assert apart.ci_high - apart.ci_low == pytest.approx(np.hypot(*widths), rel=0.1)
    with pytest.raises(featurestore.InputError, match="are the same"):
        analyses.compare(planted, train="final", layer=2)


@pytest.mark.slow
def test_controls_on_signal_and_on_noise(planted):
    found = analyses.controls(
        planted, train="final", test="intermediate", layer=2, shuffles=39, interval="test"
    )
    by_name = {control.control: control for control in found.controls}
    assert by_name["shuffled labels"].p_value == 1 / 40
    assert by_name["random direction"].p_value < 0.02
    assert [control.auc for control in found.controls] == pytest.approx([0.5] * 4, abs=0.08)
    assert by_name["text only"].lead_low > 0.3
    assert (
        analyses.controls(planted, train="final", layer=1, shuffles=39, interval="test").controls[0].p_value
        > 0.05
    )


def test_the_baselines_see_text_and_confidence(tmp_path):
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path, create=True),
        np.arange(100) % 2,
    )
    logprobs, hidden = -rng.random(100) - labels / 2, rng.normal(size=(100, 6))
    texts = [
        f"TokenChain {row // 2} is {'badly' if label else 'truly'} done" for row, label in enumerate(labels)
    ]
    shared = {"label": labels, "group_id": np.arange(100) // 2, "text": texts}
    add(store, "told", hidden, logprob=logprobs, **shared)
    add(store, "later", hidden, char_end=[8] * 100, **shared)  # the telling word comes after the read point
    told, later = (
        analyses.controls(store, train=name, layer=0, shuffles=1, bootstrap=0, auc_method="pooled").controls
        for name in ("told", "later")
    )
    assert [(c.control, c.auc) for c in told[2::2]] == [
        ("text only", 1.0),
        ("model confidence", pytest.approx(roc_auc_score(labels, -logprobs))),
    ]
    assert [(c.control, c.auc) for c in later[2:]] == [("text only", 0.5), ("length", 0.5)]


def test_shuffles_keep_the_structure_of_groups(planted):
    def drawn(train, test):
        experiment = Experiment(planted.snapshot(), AucQuery(layer=2, train=train, test=test), Execution())
        labels = LabelShuffler(experiment.examples, experiment.pair).draw(np.random.default_rng(0))
        assert 0.3 < (labels != experiment.examples.target.values)[experiment.pair.train_rows].mean() < 0.7
        assert labels.sum() == experiment.examples.target.values.sum()
        return labels[experiment.pair.train_rows], labels[experiment.pair.rows]

    final, answer = drawn("final", "answer")
    assert (final == answer).all()
    assert (drawn("facts", "facts")[0].reshape(-1, 2).sum(axis=1) == 1).all()


def test_shuffles_move_labels_to_clean_chains_too(tmp_path):
    store, chains = featurestore.open(tmp_path, create=True), np.arange(400) // 4
    add(store, "d", np.ones((400, 2)), label=(np.arange(400) % 4 == 0) & (chains < 50), group_id=chains)
    experiment = Experiment(store.snapshot(), AucQuery(layer=0, train="d"), Execution())
    labels = LabelShuffler(experiment.examples, experiment.pair).draw(np.random.default_rng(0))
    assert 15 < labels[chains >= 50].sum() < 35


QUERIES = {
    "auc": {"layer": 2, "train": "final", "test": "answer", "metrics": True, "scores": True},
    "sweep": {"train": "final", "test": ["final", "facts"]},
    "matrix": {"over": "slices", "layer": 2, "train": ["final", "facts"]},
    "ensemble": {"train": "facts", "test": "final", "method": "top", "top": 2},
    "compare": {"train": "final", "layer": [2, 3]},
    "controls": {"train": "final", "layer": 2, "shuffles": 3},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "auc" else pytest.mark.slow) for name in QUERIES]
)
def test_the_shell_json_and_figures_agree_with_python(planted, name, tmp_path):
    asked = QUERIES[name] | {"interval": "test"}
    result, flags = getattr(analyses, name)(planted, **asked), []
    for option, value in asked.items():
        for item in value if isinstance(value, list) else [value]:
            flags += [f"--{option}"] if item is True else [f"--{option}", item]
    done = command(
        "featurestore", name, *flags, "--json", "--store", planted.location, "--plot", tmp_path / "f.svg"
    )
    assert json.loads(done.stdout) == result.to_dict()
    again = OPERATIONS[name].read(json.loads(done.stdout))
    assert (str(again), again.table) == (str(result), result.table)
    assert "AUC" in (tmp_path / "f.svg").read_text()
    assert "<table>" in result._repr_html_()


@pytest.mark.slow
def test_the_shell_refuses_a_flag_given_twice(planted):
    flags = [
        "--layer",
        2,
        "--train",
        "final",
        "--test",
        "final",
        "--test",
        "answer",
        "--store",
        planted.location,
    ]
    assert "--test is given 2 times" in shell("featurestore", "auc", *flags, ok=False).stderr


@pytest.mark.slow
def test_a_figure_as_a_page_holds_its_own_scripts(planted, tmp_path):
    command(
        "featurestore",
        "sweep",
        "--train",
        "facts",
        "--store",
        planted.location,
        "--plot",
        tmp_path / "f.html",
    )
    page = (tmp_path / "f.html").read_text(encoding="utf-8")
    assert "facts" in page and not re.search(r"<script[^>]* src=", page)


def test_versus_refuses_two_values_for_one_option(planted):
    with pytest.raises(featurestore.InputError, match="C twice"):
        analyses.compare(planted, train="facts", layer=2, versus=["C=0.1", "C=10"])


@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_list_means_what_commas_do(planted, sequence):
    texts = {
        "train": "final,facts",
        "test": "answer,intermediate",
        "dataset": "chains,facts",
        "flip": "chains,facts",
    }
    lists = {option: sequence(text.split(",")) for option, text in texts.items()}
    from_text, from_list = (analyses.auc(planted, layer=2, bootstrap=0, **asked) for asked in (texts, lists))
    assert from_list.to_dict() == from_text.to_dict()
    swept = analyses.sweep(planted, train=[lists["train"], "facts"], layers=[2], bootstrap=0)
    assert [cell.train for cell in swept.cells] == ["final,facts", "facts"]
