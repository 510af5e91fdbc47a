"""From `inspect eval` of a tiny model to a probe, and back to `inspect score`, by Inspect's own command."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from answer_tools import rows_of
from store_tools import command
from tiny_models import load, make_tokenizer, plain_pass, save_model

import featurestore
import ingest

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer

@scorer(metrics=[accuracy()])
def even():
    async def score(state, target):
        return Score(value="CI"[state.sample_id % 2])
    return score

@task
def sums():
    return Task([Sample(f"{n} + 7 = ?" + " Paris" * (n % 2), id=n) for n in range(40)], scorer=even())
"""


def inspect(*words):
    from click.testing import CliRunner
    from inspect_ai._cli.main import inspect

    done = CliRunner().invoke(inspect, [*words, "--display", "none"], catch_exceptions=False)
    assert done.exit_code == 0, done.output


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.mark.slow
def test_a_probe_of_an_evaluation_scores_its_log_and_a_new_evaluation(tmp_path, one_thread):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.log import read_eval_log
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    folder = save_model(tmp_path / "tiny")
    Path("task.py").write_text(TASK)
    local = ("--model", "hf/local", "-M", f"model_path={folder}", "-M", "do_sample=false")
    inspect(
        "eval",
        "task.py",
        *local,
        "--system-message",
        "Add.",
        "--max-tokens",
        "3",
        "--max-connections",
        "40",
        "--log-dir",
        "logs",
    )
    (path,) = Path("logs").glob("*.eval")
    assert "another's" not in command("ingest", "generate", "--dataset", path, "--model", folder).stderr
    labels = {row["chain_id"]: row["label"] for row in rows_of("store", "sums")}
    assert labels == {str(n): n % 2 for n in range(40)}
    command("featurestore", "probe", "fit", "odd", "--train", "sums:response", "--layer", 2)
    options = ("-S", "probe=odd", "-S", "store=store", "--action", "append", "--overwrite")
    inspect("score", str(path), "--scorer", "featurestore/probe", *options)

    saved, (model, tokenizer) = featurestore.open("store").probes["odd"], load(folder)

    def expected(question, response):
        prompt = tokenizer.apply_chat_template(
            [{"role": "system", "content": "Add."}, {"role": "user", "content": question}],
            add_generation_prompt=True,
        )
        ids = prompt["input_ids"] + tokenizer(response.rstrip(), add_special_tokens=False).input_ids
        return pytest.approx(plain_pass(model, ids)[-1, 2] @ saved.direction + saved.bias, abs=1e-3)

    samples = [sample for sample in read_eval_log(path).samples if sample.output.completion.strip()]
    by_command = {chain.chain_id: chain.score for chain in ingest.score(path, probe="odd").chains}
    assert len(samples) > 35
    for sample in samples:
        score = sample.scores["probe"]
        assert score.value == expected(sample.input, sample.output.completion) == by_command[str(sample.id)]
        assert score.metadata["flagged"] == (score.value > saved.threshold) and "even" in sample.scores
    assert ingest.generate(path).status == "unchanged"  # the probe's score is no second verdict

    from ingest.inspect_scorer import probe

    saved.save("odd.safetensors")
    shutil.rmtree("store")
    reply = ModelOutput.from_content("model", "It is 19. " * 15).model_copy(update={"usage": ModelUsage()})
    questions = ["12 + 7 = ? " * 12, "Too long. " * 200]
    task = Task([Sample(text) for text in questions], scorer=probe("odd.safetensors"))
    (log,) = eval(
        task,
        model=get_model("mockllm/model", custom_outputs=[reply, reply.model_copy(deep=True)]),
        display="none",
        system_message="Add.",
    )
    short, long = (sample.scores["probe"] for sample in log.samples)
    assert (
        short.value == expected(questions[0], reply.completion) == log.results.scores[0].metrics["mean"].value
    )
    assert "context" in long.explanation


@pytest.mark.slow
def test_a_model_without_a_chat_template_is_replayed_as_inspect_asked_it(tmp_path, one_thread):
    from inspect_ai.log import read_eval_log

    folder = save_model(tmp_path / "base", tokenizer=make_tokenizer(chat_template=None))
    Path("task.py").write_text(TASK)
    local = ("--model", "hf/local", "-M", f"model_path={folder}", "-M", "do_sample=false")
    inspect("eval", "task.py", *local, "--max-tokens", "3", "--log-dir", "logs", "--log-format", "json")
    (path,) = Path("logs").glob("*_sums_*.json")
    ingest.generate(path, model=folder)
    counted = {str(sample.id): sample.output.usage.input_tokens for sample in read_eval_log(path).samples}
    prompts = {row["chain_id"]: row for row in rows_of("store", "sums") if row["position"] == "prompt"}
    assert prompts["0"]["prompt"].startswith("user: 0 + 7 = ?\n")
    assert max(row["token_index"] + 1 for row in prompts.values()) == max(counted.values())
    command("featurestore", "probe", "fit", "odd", "--train", "sums:prompt", "--layer", 2)
    options = ("-S", "probe=odd", "-S", "value=flagged", "--model", "mockllm/model", "--action", "append")
    inspect("score", str(path), "--scorer", "featurestore/probe", *options, "--overwrite")
    flags = {chain.chain_id: chain.flagged for chain in ingest.score(path, probe="odd").chains}
    assert {str(each.id): each.scores["probe"].value for each in read_eval_log(path).samples} == flags


@pytest.mark.slow
def test_the_entry_point_has_the_same_name_in_site_packages_and_loads_no_torch(tmp_path):
    shutil.copytree(Path(ingest.__file__).parent, tmp_path / "site-packages/ingest")
    code = (
        "import sys; sys.path.insert(0, 'site-packages')\n"
        "from inspect_ai._util.registry import registry_lookup\n"
        "assert registry_lookup('scorer', 'featurestore/probe')\n"
        "assert 'site-packages' in sys.modules['ingest'].__file__ and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
