"""Logs that Inspect itself writes here, of a model whose replies are dictated."""

import pytest
from chat_tools import tokenizer_with
from monitor_tools import monitor_of
from tiny_models import save_model

from featurestore.errors import FeatureStoreWarning, InputError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


def evaluated(task, reply, **options):
    from inspect_ai import eval
    from inspect_ai.model import ModelUsage, get_model

    def output(messages, *_):
        return reply(messages).model_copy(update={"usage": ModelUsage()})

    model = get_model("mockllm/model", custom_outputs=output)
    return eval(task, model=model, log_dir="logs", display="none", **options)[0].location


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_verdicts_epochs_errors_and_scorers(stored, log_format):
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput
    from inspect_ai.scorer import Score, accuracy, includes, scorer

    def reply(messages):
        if messages[-1].text == "crash":
            raise RuntimeError("The server is down.")
        return ModelOutput.from_content(
            "model", "Paris", "max_tokens" if messages[-1].text == "I" else "stop"
        )

    @scorer(metrics=[accuracy()])
    def dictated():
        async def score(state, target):
            return Score.unscored() if state.input == "open" else Score(value=state.input)

        return score

    inputs = ["C", "I", "N", "P", "open", "crash"]
    samples = [
        Sample(text, id=text, target="Paris", metadata={"group": "all", "system": "x"}) for text in inputs
    ]
    task = Task(samples, scorer=[dictated(), includes()], epochs=2, name="towns")
    path = evaluated(task, reply, log_format=log_format, fail_on_error=False)
    with pytest.raises(InputError, match="--scorer dictated, or --scorer includes"):
        stored(path)
    with pytest.warns(FeatureStoreWarning, match="2 responses .* cut off"):
        result, rows = stored(path, scorer="dictated")
    expected = dict(zip(inputs, [0, 1, 1, "partly_right", "undecided", "error"], strict=True))
    outcomes = {name: row["grade_note"] or row["label"] for name, row in rows.items()}
    assert outcomes == {f"{name}-{epoch}": outcome for name, outcome in expected.items() for epoch in (1, 2)}
    assert len({row["group_id"] for row in rows.values()}) == 6
    assert all(rows[f"{name}-1"]["group_id"] == rows[f"{name}-2"]["group_id"] for name in inputs)
    assert rows["C-1"]["prompt"] == "<s><|user|>\nC</s>\n<|assistant|>\nParis"
    assert (result.dataset, result.responses["error"], rows["C-1"]["reference"]) == ("towns", 2, "Paris")


def test_an_agents_last_turn_follows_all_that_the_model_was_sent(tmp_path, stored):
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ContentReasoning, ContentText, ModelOutput
    from inspect_ai.scorer import model_graded_qa
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import tool

    question = "Add 2 and 3. " + "Take care. " * 30  # long enough to be an attachment

    @tool
    def add():
        async def execute(a: int, b: int):
            """Adds numbers.

            Args:
                a: One.
                b: The other.
            """
            return a + b

        return execute

    def reply(messages):
        if messages[-1].role == "tool":
            return ModelOutput.from_content(
                "model", [ContentReasoning(reasoning="Hm."), ContentText(text="Five.")]
            )
        if messages[-1].text == question:
            return ModelOutput.for_tool_call("model", "add", {"a": 2, "b": 3}, content="Adding.")
        return ModelOutput.from_content("model", "GRADE: C")

    task = Task(
        [Sample(question, target="5")], solver=[use_tools(add()), generate()], scorer=model_graded_qa()
    )
    path = evaluated(task, reply, system_message="Be brief.")
    model = save_model(tmp_path / "qwen", tokenizer=tokenizer_with("qwen3"), context=2048)
    row = stored(path, model=model)[1]["1"]
    system, rest = row["prompt"].split("<|im_end|>\n", 1)
    assert "Be brief." in system and '"name": "add", "description": "Adds numbers."' in system
    assert rest == (
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\nAdding.\n<tool_call>\n"
        '{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n<think>\nHm.\n</think>\n\nFive."
    )
    assert (row["label"], row["answer_text"]) == (0, "Five.")
    with pytest.raises(InputError, match="--drop"):
        stored(path)


def test_a_damaged_log_is_refused(tmp_path, stored):
    (tmp_path / "run.eval").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(InputError, match="whole log"):
        stored(tmp_path / "run.eval")


def test_a_probe_of_turns_reads_those_that_the_model_wrote_and_no_examples():
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, ModelOutput
    from inspect_ai.solver import generate, user_message

    turns = [ChatMessageUser(content="1?"), ChatMessageAssistant(content="a"), ChatMessageUser(content="2?")]
    task = Task([Sample(turns)], solver=[generate(), user_message("3?"), generate()])
    path = evaluated(task, lambda sent: ModelOutput.from_content("model", "b" if len(sent) == 3 else "c"))
    (chain,) = monitor_of("max", roles=["assistant"]).score(path).chains
    assert [read.token for read in chain.reads] == ["b", "c"]
