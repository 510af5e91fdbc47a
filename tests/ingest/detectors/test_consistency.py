"""`consistency`: samples against the model's own distribution, and meanings against answers with known ones."""

import math
from collections import Counter

import numpy as np
import pytest
from answer_tools import rows_of
from baseline_tools import QUIZ, save_talker
from entailment_tools import plain_entailment, save_entailment_model
from scipy.stats import entropy
from tiny_models import load, plain_logprobs

import ingest
from ingest.detectors.consistency import Comparer, kind_of
from ingest.models import identity
from ingest.models.entailment import Entailment

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def compared(kind, question, answers, entailment=None):
    answers = [answer if isinstance(answer, tuple) else (answer, True) for answer in answers]
    [(_, values)] = Comparer(kind, entailment)({"key": (question, answers)}, print)
    return values


@pytest.mark.parametrize(
    ("kind", "question", "meanings"),
    [
        pytest.param(
            "math",
            "She buys 3 pens a day. What does she pay?",
            {
                r"3 * 4 = 12, so \boxed{0.5}": "half",
                r"The answer is $\frac{1}{2}$.": "half",
                "It costs 1/2 for 3 pens.": "half",
                "6 + 6 = 12": "12",
                "She pays 12 dollars.": "12",
                "Answer: She pays 12 dollars. Let's check: 12 / 3 = 4": "12",
                "She pays -12 dollars.": "-12",
                ("First, 3 * 4 = 12", False): "cut off",
                "Who knows?": "none",
            },
            marks=pytest.mark.slow,
        ),
        (
            "choice",
            "Which is red?\nA. Venus\nB. Mars",
            {"Answer: B": "B", "It is Mars.": "B", "(A)": "A", "Venus": "A", "A or B": "both", "Hm": "none"},
        ),
        ("yes_or_no", "Is it?", {"No.": "no", "Yes, it is.": "yes", "Answer: true": "yes", "False": "no"}),
    ],
)
def test_a_grader_finds_the_meanings(kind, question, meanings):
    response, *samples = meanings.values()
    wanted = samples.count(response) / len(samples), entropy(list(Counter(samples).values()))
    assert compared(kind, question, meanings) == pytest.approx(wanted)


def test_samples_with_no_answer_agree_with_nothing():
    assert compared("choice", "?", [("", False)] * 4) == pytest.approx((0, math.log(3)))


@pytest.mark.parametrize(
    ("grader", "references", "kind"),
    [
        ("math", ["x"], "math"),
        ("choice", ["yes", "no"], "yes_or_no"),
        ("text", ["1815", "1066"], "entailment"),
        (None, ["12", ["7", "7.0"], None], "math"),
        ("exact", ["B", "C"], "choice"),
        ("none", [None], "entailment"),
    ],
)
def test_what_compares_the_answers(grader, references, kind):
    assert kind_of(grader, references) == kind


def test_an_entailment_model_must_agree_in_both_directions(tmp_path):
    folder = save_entailment_model(tmp_path, ("contradiction", "entailment"), seed=2)
    model, n_one_way, seen = Entailment(identity.identify(folder)), 0, set()
    words = ["Peru", "It is not", "Lodz", "12 + 7", "Poland", "yes or no", "Paris", "a period", "the city"]
    for start in range(5):
        answers = words[start : start + 5]
        pairs = [(f"Where? {a}", f"Where? {b}") for a in answers for b in answers]
        entails = np.reshape([row["entailment"] > 0.5 for row in plain_entailment(folder, pairs)], (5, 5))
        same, meanings = entails & entails.T, []
        for sample in range(1, 5):
            for members in meanings:
                if same[members[0], sample]:
                    members.append(sample)
                    break
            else:
                meanings.append([sample])
        wanted = same[0, 1:].mean(), entropy([len(members) for members in meanings])
        assert compared("entailment", "Where?", answers, model) == pytest.approx(wanted)
        n_one_way += (entails != entails.T).sum()
        seen.add(wanted)
    assert n_one_way and len(seen) > 1
    assert compared("entailment", "Where?", ["Peru.", "peru", "PERU"], model) == (1, 0)
    assert compared("entailment", "Where?", ["Peru", "Lodz " * 300, "Peru"], model) == (None, None)


def test_agreement_is_the_chance_of_drawing_the_response_again(tmp_path):
    """With responses of one token, that chance can be read from the logits."""
    model, path, n_samples = save_talker(tmp_path / "model"), tmp_path / "store", 150
    data = [{**row, "answer": "yes"} for row in QUIZ[:3]]
    ingest.generate(data, name="d", store=path, model=model, max_new_tokens=1)
    result = ingest.baselines("d", store=path, only="consistency", samples=n_samples, temperature=0.2)
    (weights, tokenizer), rows = load(model), rows_of(path, "d")
    texts = np.array([tokenizer.decode([token]).strip() if token < 340 else "" for token in range(400)])
    answered = [row for row in rows if row["position"] == "response" and row["response_text"].strip()]
    for row in answered:
        prompt = row["prompt"].removesuffix(row["response_text"])
        chances = np.exp(
            plain_logprobs(weights, tokenizer(prompt, add_special_tokens=False).input_ids)[-1] / 0.2
        )
        chance = chances[texts == row["response_text"].strip()].sum() / chances.sum()
        assert abs(row["agreement"] - chance) < 3.5 * math.sqrt(chance * (1 - chance) / n_samples)
        assert 0 < row["semantic_entropy"] < math.log(n_samples)
    assert answered and 0 < result.cost["consistency"] <= n_samples
