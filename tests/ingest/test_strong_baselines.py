"""`ingest baselines` as a whole: repeats, conflicts, kills and workers."""

import json
import shutil
from signal import SIGKILL
from types import SimpleNamespace

import pytest
from answer_tools import rows_of
from baseline_tools import QUIZ, save_talker
from entailment_tools import save_entailment_model
from fork_server import ForkServer
from store_tools import command, files
from tiny_models import load, make_model, save_encoder

import featurestore
import ingest
from featurestore import ConflictError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
FIELDS = ("p_true", "agreement", "semantic_entropy")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A store of responses, and a copy with all baselines."""
    base = tmp_path_factory.mktemp("made")
    models = {
        "encoder": save_encoder(base / "encoder"),
        "entailment": save_entailment_model(base / "nli", ("contradiction", "entailment"), seed=2),
    }
    asked = {"name": "d", "model": save_talker(base / "model"), "max_new_tokens": 4, "temperature": 1}
    ingest.generate(QUIZ, store=base / "before", **asked)
    ingest.baselines("d", store=shutil.copytree(base / "before", base / "after"), **models)
    flags = [f"--{name}={folder}" for name, folder in models.items()]
    return SimpleNamespace(
        before=base / "before", after=base / "after", asked=asked, models=models, flags=flags
    )


def scores(path):
    return [row[name] for row in rows_of(path, "d") for name in FIELDS]


def test_the_command_adds_them_once_and_writes_no_state(made, tmp_path, monkeypatch):
    path = shutil.copytree(made.before, tmp_path / "store")
    result = json.loads(command("ingest", "baselines", "d", "--store", path, *made.flags, "--json").stdout)
    assert result["status"] == {"p_true": "unchanged", "consistency": "stored", "embedding": "stored"}
    assert scores(path) == scores(made.after) and min(result["cost"].values()) > 0
    assert not any("zarr" in name for name in files(path).keys() - files(made.before).keys())
    monkeypatch.delattr("ingest.models.loading.load_model")
    for flags in (made.flags, []):
        assert command("ingest", "baselines", "d", "--store", path, *flags).stdout.count("unchanged") == 3
    assert ingest.generate(QUIZ, store=path, **made.asked).status == "unchanged"
    other = [{**row, "answer": "Poland"} for row in QUIZ]
    assert ingest.generate(other, store=path, replace=True, **made.asked).status == "stored"
    assert scores(path) == scores(made.after)
    assert set(ingest.baselines("d", store=path).status.values()) == {"unchanged"}
    assert not any("unfinished" in item.reason for item in featurestore.open(path).gc(unfinished=True))


def test_other_settings_need_replace_and_other_responses_drop_the_scores(made, tmp_path):
    path = shutil.copytree(made.after, tmp_path / "store")
    with pytest.raises(ConflictError, match=r"other settings \(samples\)"):
        ingest.baselines("d", store=path, samples=2, **made.models)
    result = ingest.baselines("d", store=path, samples=2, replace=True, **made.models)
    assert result.status == {"p_true": "unchanged", "consistency": "stored", "embedding": "unchanged"}
    assert {row["agreement"] for row in rows_of(path, "d")} <= {0, 0.5, 1}
    ingest.generate(QUIZ[:3], store=path, replace=True, **made.asked)
    assert list(featurestore.open(path).snapshot().datasets[0].metadata.baselines) == ["p_true"]


@pytest.mark.slow
def test_added_confidence_and_new_labels_keep_the_scores(made, tmp_path):
    options = {"store": tmp_path, "model": made.asked["model"], "name": "d", "n": 4}
    ingest.run("capitals", **options)
    with pytest.raises(InputError, match="needs responses"):
        ingest.baselines("d", store=tmp_path, only="p_true,consistency")
    ingest.baselines("d", store=tmp_path, only="p_true")
    before = rows_of(tmp_path, "d")
    featurestore.open(tmp_path).relabel(
        "d", {"chain_id": [row["chain_id"] for row in before], "label": [1] * 4}
    )
    assert ingest.run("capitals", confidence=True, **options).status == "stored"
    after = rows_of(tmp_path, "d")
    assert [(row["p_true"], row["label"]) for row in after] == [(row["p_true"], 1) for row in before]
    assert "logprob" in after[0] and "own_p_true" not in after[0]
    assert ingest.run("capitals", **options).status == "unchanged"


@pytest.mark.slow
def test_a_loaded_model_must_have_the_weights_that_made_the_states(made, tmp_path):
    path, (model, tokenizer) = shutil.copytree(made.before, tmp_path / "store"), load(made.asked["model"])
    with pytest.raises(InputError, match="not made with this model"):
        ingest.baselines("d", store=path, model=make_model(seed=1), tokenizer=tokenizer)
    ingest.baselines("d", store=path, model=model, **made.models)
    assert scores(path) == scores(made.after)


@pytest.mark.slow
def test_a_killed_run_goes_on_where_it_stopped(made, tmp_path, capsys):
    path, forks = shutil.copytree(made.before, tmp_path / "store"), ForkServer()
    job = {"arguments": ["baselines", "d", "--store", path, *made.flags], "log": tmp_path / "log"}
    [(code, log)] = forks.run({**job, "kill": ("entries/", 8, 0, SIGKILL)})
    forks.close()
    assert code == -SIGKILL, log
    store = featurestore.open(path)
    store.gc()
    ingest.baselines("d", store=path, **made.models)
    assert "Resuming: 7 samples" in capsys.readouterr().err
    assert scores(path) == scores(made.after) and store.verify() == []


@pytest.mark.slow
def test_workers_give_the_same_scores(made, tmp_path):
    from distributed import LocalCluster

    path = shutil.copytree(made.before, tmp_path / "store")
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None) as cluster:
        ingest.baselines("d", store=path, scheduler=cluster.scheduler_address, **made.models)
    assert scores(path) == scores(made.after)
