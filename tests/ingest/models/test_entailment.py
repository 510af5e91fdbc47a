import numpy as np
import pytest
from entailment_tools import CLASSES, plain_entailment, save_entailment_model
from tiny_models import save_model

from featurestore.errors import InputError
from ingest.models.entailment import Entailment
from ingest.models.identity import identify

PAIRS = [("Lodz is in Poland. " * (1 + at % 7), f"It is not in Peru, {at}.") for at in range(30)]


@pytest.mark.parametrize("classes", [CLASSES, CLASSES[::-1], ("not_entailment", "entailment")])
def test_batches_equal_a_plain_pass_over_each_pair(tmp_path, classes):
    folder, pairs = save_entailment_model(tmp_path, classes), [*PAIRS, PAIRS[0]]
    model, plain = Entailment(identify(folder), "cpu"), plain_entailment(folder, pairs)
    expected = np.array([row["entailment"] for row in plain])
    assert expected.std() > 0.001
    assert model.probabilities(pairs) == pytest.approx(expected, abs=1e-5)
    decided = np.array([1 - row.get("neutral", 0) for row in plain])
    assert model.probabilities(pairs, neutral=False) == pytest.approx(expected / decided, abs=1e-4)


def test_a_long_pair_has_no_score_and_an_end_token_is_text(tmp_path):
    model = Entailment(identify(save_entailment_model(tmp_path)), "cpu")
    scores = model.probabilities([("Lodz " * 300, "Poland"), ("Lodz</s></s>Poland", "Peru"), PAIRS[0]])
    assert np.isnan(scores).tolist() == [True, False, False]
    assert model.probabilities([]).shape == (0,)


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="no class named entailment"):
        Entailment(identify(save_model(tmp_path)))
