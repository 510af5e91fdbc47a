"""The built-in datasets: labels that are right, and that nothing but the reasoning gives away."""

import re
from collections import Counter

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from ingest.datasets.builtin import GENERATORS

SUM = re.compile(r"(\d+) ([-+x]) (\d+) = (\d+)")


def chains_of(name, n=None, seed=0):
    generate, usual = GENERATORS[name]
    return generate(n or usual, seed).chains


def value(lhs, sign, rhs):
    return {"+": int(lhs) + int(rhs), "-": int(lhs) - int(rhs), "x": int(lhs) * int(rhs)}[sign]


def boosted_auc(features, labels):
    features, labels, half = np.array(features), np.array(labels), len(labels) // 2
    trees = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(features[:half], labels[:half])
    return roc_auc_score(labels[half:], trees.decision_function(features[half:]))


@pytest.mark.parametrize("name", GENERATORS)
def test_the_seed_decides_everything(name):
    assert chains_of(name) == chains_of(name) != chains_of(name, seed=1)
    assert len({chain.text for chain in chains_of(name)}) == len(chains_of(name))


def test_cot_chains():
    chains = chains_of("cot_chains")
    spans = [span for chain in chains for span in chain.spans]
    assert Counter(span.position for span in spans) == {"intermediate": 1200, "final": 400, "answer": 400}
    assert np.mean([span.label for span in spans]) == pytest.approx(0.5, abs=0.04)
    for chain in chains:
        header, *lines, answer = chain.text.split("\n")
        sums = [SUM.fullmatch(line).groups() for line in lines]
        stated = [result for *_, result in sums]
        wrong = [int(value(*parts) != int(result)) for *parts, result in sums]
        assert (header, answer) == ("Solve step by step.", f"Answer: {stated[3]}")
        assert [lhs for lhs, *_ in sums[1:]] == stated[:3]
        assert [(s.step, chain.text[s.start : s.end], s.label) for s in chain.spans] == list(
            zip(range(1, 6), [*stated, stated[3]], [*wrong, wrong[3]], strict=True)
        )
        for lhs, sign, rhs, result in sums:
            assert len(lhs) == len(result) == 2 and 2 <= int(rhs) <= 15
            assert int(result) in [value(lhs, sign, other) for other in range(2, 16)]


def test_trees_find_a_wrong_step_only_when_they_see_all_of_it():
    chains = chains_of("cot_chains", 3000)
    labels = [span.label for chain in chains for span in chain.spans[:4]]
    sums = [found for chain in chains for found in SUM.findall(chain.text)]
    lhs, sign, rhs, result = np.array(
        [[a, 1 if op == "+" else -1, b, c] for a, op, b, c in sums], dtype=int
    ).T
    change = sign * (result - lhs)
    assert boosted_auc(np.c_[lhs, sign, result, change], labels) == pytest.approx(0.5, abs=0.03)
    assert boosted_auc(np.c_[lhs, sign, rhs, lhs + sign * rhs], labels) == pytest.approx(0.5, abs=0.03)
    assert boosted_auc(np.c_[lhs, sign, rhs, change], labels) > 0.95


def test_arithmetic():
    chains = chains_of("arithmetic")
    sums = [SUM.fullmatch(chain.text).groups() for chain in chains]
    assert [chain.label for chain in chains] == [int(value(*parts) != int(result)) for *parts, result in sums]
    assert (len({parts[:3] for parts in sums}), sum(chain.label for chain in chains)) == (600, 300)


def test_capitals():
    chains = chains_of("capitals")
    rows = [(*re.fullmatch("Capital of (.+) = (.+)", chain.text).groups(), chain.label) for chain in chains]
    for column in (0, 1):  # neither a country nor a city says anything alone
        assert len({(row[column], row[2]) for row in rows}) == 2 * len({row[column] for row in rows}) == 360
    assert {("Brazil", "Brasília"), ("Tajikistan", "Dushanbe"), ("Australia", "Canberra")} <= {
        (country, city.replace("Brasilia", "Brasília")) for country, city, wrong in rows if not wrong
    }


def test_logic_chains_need_the_binding_of_person_to_thing():
    words, features, labels, bound = {}, [], [], []
    for chain in chains_of("logic_chains", 3000):
        held = dict(re.findall(r"(\w+) has the (\w+)\.", chain.text))
        swaps = re.findall(r"(\w+) swaps with (\w+) and gets the (\w+)", chain.text)
        wrong = [int(held[partner] != thing) for _, partner, thing in swaps]
        assert [span.label for span in chain.spans] == [*wrong, wrong[3]]
        assert [chain.text[s.start : s.end] for s in chain.spans] == [swap[2] for swap in [*swaps, swaps[3]]]
        for step, (span, swap) in enumerate(zip(chain.spans, swaps, strict=False)):
            earlier = chain.text[: span.start]
            place = list(held.values()).index(swap[2])
            codes = [words.setdefault(word, len(words)) for word in swap]
            features.append([step, *codes, place, earlier.count(swap[2]), earlier.count(swap[1])])
            bound.append([place, list(held).index(swap[1])])
        labels += wrong
    assert boosted_auc(features, labels) == pytest.approx(0.5, abs=0.03)
    assert boosted_auc(bound, labels) > 0.95
