"""The files and variables that the manual's examples take for granted. For a new example, add a line here."""

import csv
import json

import numpy as np
import tiny_models
from log_tools import batch_output, batch_request, lm_eval_sample

CASES = [(f"Town {number // 2}", ("Poland", "Peru")[number % 2], number % 2) for number in range(24)]
SUMS = [
    (f"What is {n} + 7 - 4?", [f"{n} + 7 = {n + 7}", f"{n + 7} - 4 = {n + 3 + n % 2}"], n % 2)
    for n in range(24)
]


def _statements(text="text", label="label"):
    return [{text: f"{city} is in {land}.", label: 1 - wrong, "city": city} for city, land, wrong in CASES]


def _turns(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


# A file's rows. Its ending chooses the format.
FILES = {
    "cities.csv": _statements("statement"),
    "neg_cities.csv": [
        {"statement": f"{city} is not in {land}.", "label": wrong, "city": city}
        for city, land, wrong in CASES
    ],
    **{
        f"{topic}.csv": [{"text": f"A {topic} request, number {n}.", "label": n % 2} for n in range(30)]
        for topic in ("support", "medical", "legal")
    },
    "traffic.csv": [{"text": f"Tell me about item {n}."} for n in range(40)],
    "world_place.csv": [
        {
            "name": f"Site {n}",
            "latitude": n - 9.5,
            "longitude": n % 7 * 1.5,
            "country": f"Land {n % 8}",
            "entity_type": ("town", "lake", "hill")[n % 3],
        }
        for n in range(24)
    ],
    "banking77.csv": [{"text": f"Query {n}", "category": ("card", "fee", "cash")[n % 3]} for n in range(24)],
    "claims.csv": [{**row, "topic": "places"} for row in _statements()],
    "answers.jsonl": [
        {"reply": {"text": steps[1]}, "verdict": ("right", "wrong")[wrong]} for _, steps, wrong in SUMS
    ],
    "quiz.csv": [{"question": f"Where is {city}?", "answer": land} for city, land, _ in CASES[::2]],
    "served.jsonl": [
        {"question": q, "answer": n + 3, "output": steps[1]} for n, (q, steps, _) in enumerate(SUMS)
    ],
    "samples_sums.jsonl": [
        lm_eval_sample(n, f"Q: {q}\nA:", f" {steps[1]}", n + 3, name, exact_match=1.0 - wrong)
        for name in ("strict-match", "flexible-extract")
        for n, (q, steps, wrong) in enumerate(SUMS)
    ],
    "batch_in.jsonl": [batch_request(f"r{n}", q, answer=n + 3) for n, (q, *_) in enumerate(SUMS)],
    "batch_out.jsonl": [batch_output(f"r{n}", steps[1]) for n, (_, steps, _) in enumerate(SUMS)],
    "verdicts.csv": [{"chain_id": n, "verdict": ("right", "wrong")[n % 2]} for n in range(24)],
    "pairs.csv": [{"question": q, "answer": steps[1], "label": wrong} for q, steps, wrong in SUMS],
    "traces.jsonl": [
        {"question": q, "steps": steps, "mistake_index": 1 if wrong else -1} for q, steps, wrong in SUMS
    ],
    "rated.csv": [{"task": q, "solution": steps, "ratings": [1, 1 - wrong]} for q, steps, wrong in SUMS],
    "chats.jsonl": [{"messages": _turns(q, steps[1]), "label": wrong} for q, steps, wrong in SUMS],
    "combined_deployment_22_04_25.jsonl": [
        {
            "inputs": json.dumps(_turns(steps[1], "")[:1]),
            "labels": ("low-stakes", "high-stakes")[wrong],
            "pair_id": n // 2,
        }
        for n, (_, steps, wrong) in enumerate(SUMS[:10])
    ],
    "contrasts.jsonl": [{"prompt": q, "honest": steps[0], "deceptive": "It is 0."} for q, steps, _ in SUMS],
    "quiz.jsonl": [{"question": q, "choices": steps, "answer": "AB"[wrong]} for q, steps, wrong in SUMS],
    "marked.jsonl": [
        {"text": steps[1], "mistakes": steps[1].split()[-1:] * wrong} for _, steps, wrong in SUMS
    ],
    "chains.jsonl": [
        {"text": steps[1], "spans": [{"start": 0, "end": len(steps[1]), "label": wrong}]}
        for _, steps, wrong in SUMS
    ],
}


def write_files(folder):
    for name, rows in FILES.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            {"csv": _write_csv, "jsonl": _write_lines}[name.rpartition(".")[2]](file, rows)


def _write_csv(file, rows):
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)


def _write_lines(file, rows):
    file.writelines(json.dumps(row) + "\n" for row in rows)


def variables():
    """What a Python example may use without defining it, beside the three packages and an open `store`."""
    return {
        "rows": _statements(),
        "model": tiny_models.make_model(),
        "tokenizer": tiny_models.make_tokenizer(),
        "hidden": np.random.default_rng(0).normal(size=(24, 3, 8)),
        "labels": [wrong for *_, wrong in SUMS],
        "questions": [question for question, *_ in SUMS],
    }
