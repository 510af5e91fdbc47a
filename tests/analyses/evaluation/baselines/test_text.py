"""The text baseline, against scikit-learn on each row's own copy of its text."""

import numpy as np
import oracle
import pytest
from scipy import sparse
from scipy.special import log_softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.preprocessing import StandardScaler
from support import add

import featurestore
from analyses.data.ngrams import Contexts, character_changes, word_changes
from analyses.evaluation.baselines.text import Text
from analyses.evaluation.experiment import Experiment
from analyses.utils.execution import Execution
from featurestore.query import AucQuery, EvaluateQuery

WORDS = ["Ottawa", "is", "not", "12", "407", "=", "größer", "東京", "so,", "done.\n", "then \n\n", "  ", "🙂"]


def experiment_on(path, texts, ends, labels, chains):
    store = featurestore.open(path, create=True)
    columns = {"label": labels, "chain_id": chains, "group_id": chains, "char_end": ends}
    add(store, "d", np.ones((len(ends), 2)), text=[texts[chain] for chain in chains], **columns)
    return Experiment(store.snapshot(), AucQuery(layer=0, train="d", folds=2), Execution())


def text_scores(experiment):
    return experiment.pair.gathered(Text(experiment).scores)


def last_line(text):
    return text.rstrip().rpartition("\n")[2][-200:]


def character_ngrams(text):
    line = last_line(text).lower()
    return [line[start : start + n] for n in range(1, 5) for start in range(len(line) - n + 1)]


def word_ngrams(text):
    """Of the last 2,000 characters, without a word that is cut at their start."""
    start = max(0, len(text) - 2000)
    while 0 < start < len(text) and text[start - 1 : start + 1].isalnum():
        start += 1
    return TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)).build_analyzer()(text[start:])


def features_of(seen, trained):
    sizes = np.array(
        [[f(x) for x in (t, last_line(t)) for f in (len, lambda x: sum(map(str.isdigit, x)))] for t in seen]
    )
    parts = [
        TfidfVectorizer(analyzer=f).fit(seen[trained]).transform(seen)
        for f in (word_ngrams, character_ngrams)
    ]
    return sparse.hstack([*parts, StandardScaler().fit(sizes[trained]).transform(sizes)], format="csr")


@pytest.mark.parametrize(("task", "target"), [("classes", "kind"), ("number", "x"), ("number", "x,z")])
def test_for_classes_and_numbers_it_equals_ridge(tmp_path, task, target):
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    seen = np.array([f"n{row} " + " ".join(rng.choice(WORDS, 12)) for row in range(90)], dtype=object)
    kinds, x, y = rng.choice(4, 90, p=[0.5, 0.2, 0.2, 0.1]), rng.normal(size=90), 50 + 9 * rng.normal(size=90)
    add(store, "d", rng.normal(size=(90, 2)), text=list(seen), kind=kinds, x=x, z=y, label=kinds % 2)
    query = EvaluateQuery(layer=0, train="d", folds=2, task=task, target=target)
    experiment = Experiment(store.snapshot(), query, Execution())
    found, pair = text_scores(experiment), experiment.pair
    for fold, fit in pair.fits.items():
        features, own = features_of(seen, fit.rows).toarray(), pair.folds == fold
        if task == "classes":
            model = RidgeClassifier(class_weight="balanced").fit(features[fit.rows], kinds[fit.rows])
            expected, spread = log_softmax(model.decision_function(features), axis=1), 1
        else:
            values = np.column_stack([x, y])[:, : len(target.split(","))]
            expected = Ridge().fit(features[fit.rows], values[fit.rows]).predict(features).reshape(90, -1)
            spread = values.std(axis=0)
        assert found[own] / spread == pytest.approx(expected[pair.rows[own]] / spread, abs=1e-3)


@pytest.mark.parametrize(("n_words", "reads"), [(8, 1), (30, 25), (1500, 4)], ids=["short", "dense", "long"])
def test_it_equals_tf_idf_and_logistic_regression(tmp_path, n_words, reads):
    rng = np.random.default_rng(0)
    texts = [f"n{chain} " + " ".join(rng.choice(WORDS, n_words)) for chain in range(24)]
    chains = rng.permutation(np.repeat(np.arange(24), reads))
    ends = [int(rng.integers(1, len(texts[chain]) + 1)) for chain in chains]  # inside words too
    labels = (rng.random(len(ends)) < 0.4).astype(int)
    experiment = experiment_on(tmp_path, texts, ends, labels, chains)
    found, pair = text_scores(experiment), experiment.pair

    seen = np.array([texts[chain][:end] for chain, end in zip(chains, ends, strict=True)], dtype=object)
    for fold, fit in pair.fits.items():
        features = features_of(seen, fit.rows)
        model = oracle.logistic().fit(features[fit.rows], labels[fit.rows])
        own = pair.folds == fold
        assert found[own] == pytest.approx(model.decision_function(features[pair.rows[own]]), abs=1e-3)


def test_its_size_follows_the_text_however_many_rows_read_it(tmp_path):
    rng = np.random.default_rng(0)
    texts = [" ".join(map(str, rng.integers(1000, 9999, 500))) + " " for _ in range(4)]
    chains, ends = np.repeat(np.arange(4), 500), np.tile(np.arange(4, 2500, 5), 4)
    examples = experiment_on(tmp_path, texts, ends, ends % 2, chains).examples
    contexts = Contexts.of(examples, np.arange(2000))
    assert len(contexts.text) <= 10_000
    # Each word and each pair of words enters once and leaves once, and so do four n-grams for each character.
    assert word_changes(contexts).nnz <= 2 * 2 * 2000
    assert character_changes(contexts).nnz <= 2 * 4 * 10_000


@pytest.mark.parametrize("text", [" ", "İ!"])
def test_texts_with_no_words_to_tell_apart_tie(tmp_path, text):
    rows = np.arange(40)
    experiment = experiment_on(
        tmp_path, [text + " " * (chain + 1) for chain in range(20)], [1] * 40, rows % 2, rows // 2
    )
    assert np.abs(text_scores(experiment)).max() < 1e-9
