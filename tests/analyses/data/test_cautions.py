"""What datasets do not have in common is warned about, with codes, in a question and under a saved probe."""

import pytest
from tiny_models import save_model

import analyses
import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.mark.slow
def test_a_template_and_a_read_rule_differ(tmp_path):
    model, store = save_model(tmp_path / "model"), featurestore.open(tmp_path / "store", create=True)
    for name, settings in (("a", {}), ("b", {"template": "Q: {text}", "read": "mean"})):
        rows = [{"text": f"{name} {i} is 7", "label": i % 2} for i in range(30)]
        ingest.run(rows, store=store, name=name, model=model, **settings)
    codes = ["template_differs", "read_rule_differs"]
    assert analyses.auc(store, layer=1, train="a", test="b").warning_codes[:2] == codes

    for name in ("a", "a,b"):
        analyses.fit_probe(store, name.replace(",", ""), layer=1, train=name)
    assert analyses.apply_probe(store, "a", test="b").warning_codes[:2] == codes
    assert ingest.score("c 1 is 7", probe=store.probes["a"]).chains
    reworded = ["In other words."] * len(store.probes["ab"].warnings)
    with pytest.raises(featurestore.InputError, match="different ways"):
        ingest.score("c 1 is 7", probe=store.probes["ab"].model_copy(update={"warnings": reworded}))
