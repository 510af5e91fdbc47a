"""`python -m benchmarks.grading FILE …`: the default grader against the verdicts that a public file has.

It reads GSM8K's `example_model_solutions.jsonl` and EVOUNA's `TQ.json` as their authors saved them, through the
reader of `ingest generate`. No model runs.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ingest.grading import graders, labels
from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions


def judged(path: Path) -> Iterator[dict]:
    """A row for each response that has a verdict. EVOUNA's authors ask to leave out the `improper` questions."""
    text = path.read_text(encoding="utf-8")
    for row in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
        shared = {key: row[key] for key in ("question", "ground_truth", "golden_answer") if key in row}
        for key, value in row.items():
            if isinstance(value, dict):
                yield shared | {"response": value["solution"], "verdict": value["is_correct"]}
            elif key.startswith("judge_") and isinstance(value, bool) and not row["improper"]:
                yield shared | {"response": row[key.replace("judge_", "answer_")], "verdict": value}


def main() -> None:
    print("| File | Grader | Responses | Graded | Agrees | Called wrong, but right | Seconds for 10,000 |")
    print("|---|---|---|---|---|---|---|")
    for path in map(Path, sys.argv[1:]):
        questions = read_questions(list(judged(path)), GenerateOptions(response="response"), True).chains
        began = time.perf_counter()
        grader = graders.choose_grader("auto", questions)
        for question in questions:
            question.references = [*map(graders.final_answer, question.references)]
        labels.grade(questions, grader, starts_in_reasoning=False)
        seconds = (time.perf_counter() - began) * 10_000 / len(questions)
        graded = [(item.label == 0, item.extra["verdict"]) for item in questions if item.label is not None]
        agrees = sum(ours == theirs for ours, theirs in graded) / len(graded)
        called_wrong = [theirs for ours, theirs in graded if not ours]
        print(
            f"| {path.name} | {grader.name} | {len(questions):,} | {len(graded) / len(questions):.1%} | {agrees:.1%} "
            f"| {sum(called_wrong) / len(called_wrong):.1%} | {seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
