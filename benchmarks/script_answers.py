"""The contenders of `answers`. The script is a batched `model.generate`, then a pass for the states."""

import itertools
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import FOLDER
from benchmarks.pools import mapper

_BATCH = 32
_CONTINUOUS_ROWS = 8
_loaded = {}


def _load(name, stop="\n"):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    # Its own `stop_strings` would scan the vocabulary again for each batch.
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends = [tokenizer.eos_token_id, *(token for token, text in enumerate(texts) if stop and stop in text)]
    _loaded.update(model=model, tokenizer=tokenizer, ends=ends)
    _batch(2, ["Warm up the threads."] * 4)


def _batch(max_new_tokens, prompts):
    """Each prompt's response, and the states at its last token and at the response's first and last."""
    model, tokenizer, ends = _loaded["model"], _loaded["tokenizer"], _loaded["ends"]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=ends)
    return _read(prompts, output[:, inputs.input_ids.shape[1] :].tolist())


def _read(prompts, new):
    import torch

    model, tokenizer, ends = _loaded["model"], _loaded["tokenizer"], _loaded["ends"]
    responses = [ids[: next((at for at, token in enumerate(ids) if token in ends), None)] for ids in new]
    chains = [prompt + own for prompt, own in zip(tokenizer(prompts).input_ids, responses, strict=True)]
    padded = tokenizer.pad({"input_ids": chains}, padding_side="right", return_tensors="pt")
    with torch.inference_mode():
        hidden = model.base_model(**padded, output_hidden_states=True, use_cache=False).hidden_states
    found = []
    for row, (chain, own) in enumerate(zip(chains, responses, strict=True)):
        first = len(chain) - len(own)
        tokens = [first - 1, first, len(chain) - 1] if own else [first - 1]
        text = tokenizer.decode(own, clean_up_tokenization_spaces=False)
        found.append((text, torch.stack([layer[row, tokens] for layer in hidden], dim=1).numpy()))
    return found


def _continuously(max_new_tokens, prompts):
    """As `_batch`, with transformers' continuous batching. Its attention on a CPU is quadratic in the rows."""
    import transformers

    model, tokenizer = _loaded["model"], _loaded["tokenizer"]
    outputs = model.generate_batch(
        tokenizer(prompts).input_ids,
        transformers.GenerationConfig(
            max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id
        ),
        transformers.ContinuousBatchingConfig(
            max_requests_per_batch=_CONTINUOUS_ROWS, max_batch_tokens=256, num_blocks=8 * _CONTINUOUS_ROWS
        ),
    )
    new = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return [item for text in prompts for item in _read([text], [new[tuple(tokenizer(text).input_ids)]])]


def generate(model, processes=1, stop="\n", continuous=False):
    each = mapper(processes, _load, model, stop)

    def run(task):
        if not (prompts := task.get("prompts")):
            rows = json.loads(Path(task["questions"]).read_text())[: task.get("n")]
            prompts = [task["template"].format(text=row["question"]) for row in rows]
        order, share = (
            sorted(range(len(prompts)), key=lambda at: len(prompts[at])),
            -(-len(prompts) // processes),
        )
        size, answer = (share, _continuously) if continuous else (min(share, _BATCH), _batch)
        batches = [
            [prompts[at] for at in order[start : start + size]] for start in range(0, len(order), size)
        ]
        answered = (
            item for batch in each(partial(answer, task["max_new_tokens"]), batches) for item in batch
        )
        found = [item for _, item in sorted(zip(order, answered, strict=True))]
        states = np.concatenate([states for _, states in found])
        with tempfile.TemporaryFile() as file:
            np.save(file, states)
        texts, n_rows = [text for text, _ in found], [len(part) for _, part in found]
        return lambda: {"responses": texts, "states": states, "n_rows": n_rows}

    return run


def _samples(max_new_tokens, prompts):
    """The lengths of five samples of each prompt."""
    model, tokenizer, ends = _loaded["model"], _loaded["tokenizer"], _loaded["ends"]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        eos_token_id=ends,
        do_sample=True,
        top_k=0,
        num_return_sequences=5,
    )
    new = output[:, inputs.input_ids.shape[1] :].tolist()
    return [next((at for at, token in enumerate(ids) if token in ends), len(ids)) for ids in new]


def sample(model, processes=1):
    each = mapper(processes, _load, model)

    def run(task):
        rows = json.loads(Path(task["questions"]).read_text())[: task.get("n")]
        prompts = sorted((task["template"].format(text=row["question"]) for row in rows), key=len)
        batches = [prompts[start : start + _BATCH // 2] for start in range(0, len(rows), _BATCH // 2)]
        lengths = np.concatenate(each(partial(_samples, task["max_new_tokens"]), batches))
        return lambda: {"lengths": lengths}

    return run


def consistency(model):
    """The first call also stores the responses. A grader compares the samples, as the rival compares none."""
    import ingest
    from benchmarks.ours import remember_the_model

    remember_the_model()
    path, seeds = tempfile.mkdtemp(dir=FOLDER / "scratch"), itertools.count()

    def run(task):
        options, seed = dict(task), next(seeds)
        if not seed:
            settings = {
                "model": model,
                "dtype": "float32",
                "name": "answers",
                "stop": "\n",
                "grade": "choice",
            }
            ingest.generate(options.pop("questions"), store=path, **settings, **options)
        result = ingest.baselines("answers", store=path, only="consistency", seed=seed, replace=True)
        return lambda: {"mean_length": result.cost["consistency"] / 5}

    return run


def p_true(model, wanted):
    import featurestore
    import ingest
    from benchmarks.ours import remember_the_model
    from ingest.workers import responding, storing

    remember_the_model()
    if not wanted:  # no option leaves it out
        responding.p_true_of = storing.p_true_of = lambda request: None

    def run(task):
        path, options = tempfile.mkdtemp(dir=FOLDER / "scratch"), dict(task)
        ingest.generate(
            options.pop("questions"), store=path, model=model, dtype="float32", name="d", **options
        )

        def results():
            snapshot = featurestore.open(path).snapshot()
            [dataset] = snapshot.datasets
            chains = snapshot.table(dataset.states_id, "responses.parquet", "").to_pydict()
            query = (
                "SELECT extra ->> 'p_true' AS p FROM examples WHERE position = 'prompt' ORDER BY row LIMIT 4"
            )
            values = [float(row["p"]) for row in _stored(path, query)[1]] if wanted else []
            question = wanted and dataset.metadata.baselines["p_true"].settings["question"]
            expected = [_plain_p_true(ids, question) for ids in chains["input_ids"][: len(values)]]
            return {"p_true": values, "expected": expected, "n_tokens": np.mean(chains["n_response_tokens"])}

        return results

    run({"questions": [{"question": "Warm up the threads.", "answer": "no"}], "max_new_tokens": 2})()
    return run


def _plain_p_true(ids, question):
    import torch

    from ingest.models import loading
    from ingest.prompts.yes_no import answer_tokens

    model, tokenizer = loading.load_model(), loading.load_tokenizer()  # as remembered
    with torch.inference_mode():
        chances = model(torch.tensor([ids + tokenizer(question).input_ids])).logits[0, -1].softmax(-1)
    yes, no = (float(chances[tokens].sum()) for tokens in answer_tokens(tokenizer))
    return yes / (yes + no)


def _stored(path, query):
    import featurestore

    store = featurestore.open(path)
    found = store.select().array(), store.sql(query).to_pylist()
    shutil.rmtree(path)
    return found


def ours(model, stop="\n"):
    import ingest
    from benchmarks.ours import remember_the_model

    remember_the_model()
    settings = {"model": model, "dtype": "float32", "name": "answers", "stop": stop}

    def run(task):
        path, options = tempfile.mkdtemp(dir=FOLDER / "scratch"), dict(task)
        ingest.generate(options.pop("questions"), store=path, **settings, **options)

        def results():
            query = "FROM examples JOIN chains USING (chain_id) WHERE position = 'prompt' ORDER BY row"
            states, rows = _stored(path, query)
            extras = [json.loads(row["extra"]) for row in rows]
            return {
                "prompts": [row["prompt"][: row["char_end"]] for row in rows],
                "responses": [extra["response_text"] for extra in extras],
                "cut_off": [extra["cut_off"] for extra in extras],
                "n_tokens": [row["n_tokens"] - row["token_index"] - 1 for row in rows],
                "states": states,
                "n_rows": np.diff([*(row["row"] for row in rows), len(states)]),
            }

        return results

    run({"questions": [{"question": "Warm up the threads.", "answer": "no"}], "max_new_tokens": 2})()
    return run


def confidence(model, wanted):
    import ingest
    from benchmarks.ours import remember_the_model

    remember_the_model()

    def run(task):
        path = tempfile.mkdtemp(dir=FOLDER / "scratch")
        ingest.run(task["dataset"], store=path, model=model, dtype="float32", n=task["n"], confidence=wanted)

        def results():
            query = "FROM examples JOIN chains USING (chain_id) ORDER BY row LIMIT 8"
            states, rows = _stored(path, query)
            rows = rows if wanted else []
            logprobs = [json.loads(row["extra"])["logprob"] for row in rows]
            return {"states": states, "logprobs": logprobs, "expected": list(map(_plain_logprob, rows))}

        return results

    run({"dataset": "arithmetic", "n": 16})()
    return run


def _plain_logprob(row):
    """Of a stored row's span, or of its statement, by transformers alone."""
    import torch

    from ingest.models import loading

    model, tokenizer = loading.load_model(), loading.load_tokenizer()  # as remembered
    start, end = row["char_start"], row["char_end"]
    if row["position"] == "last":
        start = row["prompt"].rindex(row["text"])
        end = start + len(row["text"])
    encoded = tokenizer(row["prompt"], return_offsets_mapping=True)
    with torch.inference_mode():
        logprobs = model(torch.tensor([encoded.input_ids])).logits[0].log_softmax(-1)
    inside = [at for at, (a, b) in enumerate(encoded.offset_mapping) if at and a < end and b > start]
    return sum(float(logprobs[at - 1, encoded.input_ids[at]]) for at in inside)
