"""`python -m benchmarks.judge TQ.json`: a judge against the verdicts of EVOUNA's annotators.

It takes a seeded sample of all responses, and one of those that the default grader leaves undecided. The judge is
asked as `ingest judge` asks it, with the references. Its verdicts are cached, so a larger `--n` goes on from a smaller.
"""

import argparse
import random
from pathlib import Path

from scipy.stats import binomtest

from benchmarks.grading import judged
from ingest.grading import graders, labels
from ingest.judges.choosing import choose_judge
from ingest.judges.rubrics import Case, Rubric
from ingest.layouts.questions import read_questions
from ingest.options import GenerateOptions


def share(hits: list[bool]) -> str:
    """With Wilson's 95% interval."""
    if not hits:
        return "none"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits) / len(hits):.1%} ({low:.1%} to {high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--judge", default="facebook/bart-large-mnli")
    parser.add_argument("--judge-model")
    parser.add_argument("--n", type=int, default=200, help="Responses in each sample.")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    questions = read_questions(list(judged(asked.file)), GenerateOptions(response="response"), True).chains
    for question, fields in zip(
        questions, labels.grade(questions, graders.choose_grader("auto", questions), False), strict=True
    ):
        question.extra |= fields
    random.Random(asked.seed).shuffle(questions)
    answered = [item for item in questions if item.extra["grade_note"] in (None, "undecided")]
    judge, rubric = (
        choose_judge(asked.judge, asked.judge_model, 8, None),
        Rubric(None, "error", asks_if_right=True),
    )
    print(
        "| Responses | Sample | Judged | Agrees with people | Always saying right | Called wrong, but right |"
    )
    print("|---|---|---|---|---|---|")
    for title, group in (("All", answered), ("Undecided", [item for item in answered if item.label is None])):
        sample = group[: asked.n]
        cases = [
            Case("response", item.extra["answer_text"], item.text, tuple(item.references)) for item in sample
        ]
        verdicts = judge.verdicts(cases, rubric)
        pairs = [
            (chance <= 0.5, item.extra["verdict"])
            for item, case in zip(sample, cases, strict=True)
            if (chance := verdicts[case].probability(rubric)) is not None
        ]
        print(
            f"| {title} | {len(sample):,} of {len(group):,} | {len(pairs):,} "
            f"| {share([ours == theirs for ours, theirs in pairs])} | {share([theirs for _, theirs in pairs])} "
            f"| {share([theirs for ours, theirs in pairs if not ours])} |"
        )


if __name__ == "__main__":
    main()
